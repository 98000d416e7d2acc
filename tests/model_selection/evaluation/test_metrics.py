import numpy as np
import pytest
from sklearn.metrics import get_scorer

from optuna_nrga.model_selection.evaluation import metrics


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", metrics.ALL_METRICS)
def test_fast_metric_matches_sklearn(name):
    scorer = get_scorer(name)
    defined_count = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        row_count = rng.integers(2, 40)
        max_class_count = rng.integers(2, 6) if name in metrics.MULTICLASS_METRICS else 2
        min_class_count = 2 if seed > 5 else 1
        y_true = rng.integers(rng.integers(min_class_count, max_class_count + 1), size=row_count)
        y_pred = rng.integers(rng.integers(min_class_count, max_class_count + 1), size=row_count)
        if name in metrics.REGRESSION_METRICS | metrics.RANKING_METRICS:
            y_pred = rng.normal(size=row_count).round(1)
        weights = np.ones(row_count)
        if seed % 2:
            weights[1:] = rng.choice([0.0, 1.0, 2.5], row_count - 1)
        actual = metrics.ALL_METRICS[name](y_true, y_pred, weights)
        if not np.isnan(actual):
            expected = scorer._score_func(y_true, y_pred, sample_weight=weights, **scorer._kwargs)
            assert actual == pytest.approx(scorer._sign * expected, abs=1e-12), seed
            defined_count += 1
    assert defined_count > 25
