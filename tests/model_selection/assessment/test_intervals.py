import numpy as np
import pandas as pd
import pytest
from sklearn import metrics, model_selection
from sklearn.base import clone
from sklearn.svm import SVC, SVR

from optuna_nrga import GridSearchCV, assess
from optuna_nrga.model_selection.assessment.intervals import build_table
from optuna_nrga.model_selection.evaluation.dataset import Dataset
from optuna_nrga.model_selection.evaluation.estimator_inspection import EstimatorInfo
from optuna_nrga.model_selection.evaluation.scoring import Scorer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RARE_LABELS = np.repeat([0, 1], [490, 10])


def build_table_from_scores(scoring, y, fold_scores, groups=None, weights=None):
    """Return the table for the given scores of the tuned model, without fitting any model."""
    model = EstimatorInfo(SVR() if y.dtype == float else SVC())
    data = Dataset(np.zeros((len(y), 1)), y, model, 5, groups, weights)
    scores = pd.DataFrame({"tuned": fold_scores, "constant": 0.0}, range(5))
    return build_table(scores, {}, data, Scorer(scoring, model, data))


def draw_rare_class_rows(rng, negative_count, positive_count):
    y = np.repeat([0, 1], [negative_count, positive_count])
    return rng.normal(size=(len(y), 2)) + 2.3 * y[:, None], y


def assess_by_subject(X, y, groups, scoring=None, model=None, C=1.0):
    search = GridSearchCV(model or SVC(), {"C": [C]}, cv=2, scoring=scoring)
    return assess(search, X, y, groups=groups, cv=model_selection.LeaveOneGroupOut())


def draw_subjects(seed, signal=0.0):
    """Return X, y and groups for 10 subjects with 3 rows each and one label per subject."""
    rng = np.random.default_rng(seed)
    groups = np.arange(10).repeat(3)
    y = rng.permutation(np.arange(10) % 2)[groups]
    X = rng.normal(size=(10, 4))[groups] + 0.5 * rng.normal(size=(30, 4))
    return X + signal * y[:, None], y, groups


@pytest.mark.parametrize("scoring", ["recall", "f1", "balanced_accuracy", "roc_auc"])
def test_interval_covers_true_score_with_ten_positives(scoring):
    rng = np.random.default_rng(0)
    model = SVC(class_weight="balanced", gamma=0.1)
    test_set = draw_rare_class_rows(rng, 4750, 250)
    covered_count = 0
    for _ in range(20):
        X, y = draw_rare_class_rows(rng, 190, 10)
        fold_scores = model_selection.cross_val_score(model, X, y, scoring=scoring)
        tuned = build_table_from_scores(scoring, y, fold_scores).loc["tuned"]
        true_score = metrics.get_scorer(scoring)(clone(model).fit(X, y), *test_set)
        covered_count += tuned.low <= true_score <= tuned.high
    assert covered_count >= 18


@pytest.mark.parametrize(
    ("scoring", "y", "expected_low"),
    [
        ("accuracy", RARE_LABELS, 0.994),
        ("f1_micro", RARE_LABELS, 0.994),
        ("recall", RARE_LABELS, 0.722),
        ("recall", RARE_LABELS + 1, 0.994),
        ("average_precision", RARE_LABELS, 0.722),
        ("balanced_accuracy", RARE_LABELS, 0.924),
        ("roc_auc", RARE_LABELS, 0.850),
        ("matthews_corrcoef", RARE_LABELS, 0.700),
        ("f1_macro", np.repeat([0, 1, 2], [245, 245, 10]), 0.964),
        (metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label=0), 1 - RARE_LABELS, 0.722),
    ],
)
def test_perfect_score_has_interval_of_effective_sample_size(scoring, y, expected_low):
    tuned = build_table_from_scores(scoring, y, 1.0).loc["tuned"]
    assert (tuned.low, tuned.high) == pytest.approx((expected_low, 1), abs=0.001)


def test_groups_and_weights_reduce_effective_sample_size():
    y = np.repeat([0, 1], [460, 40])
    grouped = build_table_from_scores("recall", y, 1.0, groups=np.arange(500) // 4)
    weighted = build_table_from_scores("recall", y, 1.0, weights=np.arange(500) % 4 == 0)
    assert [grouped.low["tuned"], weighted.low["tuned"]] == pytest.approx([0.722] * 2, abs=0.001)


@pytest.mark.parametrize(
    ("scoring", "y", "fold_scores", "expected_range"),
    [
        ("recall", RARE_LABELS, [0, 1, 0, 1, 0.5], (0, 1)),
        ("matthews_corrcoef", RARE_LABELS, [-1, 1, -1, 1, 0], (-1, 1)),
        ("r2", np.arange(50.0), [1, 1, 1, 1, -1], (-np.inf, 1)),
        ("neg_mean_squared_error", np.arange(50.0), [0, 0, 0, 0, -9], (-np.inf, 0)),
    ],
)
def test_bounds_are_clipped_to_metric_range(scoring, y, fold_scores, expected_range):
    table = build_table_from_scores(scoring, y, fold_scores)
    minimum, maximum = expected_range
    assert table.high["tuned"] == maximum
    assert table.low.min() >= minimum
    assert table[["gain_low", "gain_high"]].abs().max(axis=None) <= maximum - minimum


@pytest.mark.parametrize(
    ("seed", "scoring", "C"), [(0, "accuracy", 1e-3), (1, "balanced_accuracy", 100)]
)
def test_noise_is_not_significant_with_one_subject_per_fold(seed, scoring, C):
    table = assess_by_subject(*draw_subjects(seed), scoring, C=C).table
    assert table.score["constant"] == 0.5
    assert not table.beyond_chance.any()
    assert table.low.between(0, 0.5).all()
    assert table.high.between(0.5, 1).all()


@pytest.mark.parametrize("scoring", ["recall", "balanced_accuracy", "matthews_corrcoef"])
def test_signal_is_significant_with_one_subject_per_fold(scoring):
    table = assess_by_subject(*draw_subjects(0, signal=10), scoring).table
    assert table.score["tuned"] == 1
    assert table.gain["constant"] >= 0.5
    assert table.beyond_chance["constant"]


def test_r2_is_pooled_with_one_subject_per_fold():
    X, _, groups = draw_subjects(0)
    result = assess_by_subject(X, X[:, 0], groups, model=SVR())
    expected = metrics.r2_score(result.predictions["true"], result.predictions["predicted"])
    assert result.table.score["tuned"] == pytest.approx(expected)
    assert result.table.low["tuned"] < expected < result.table.high["tuned"]


def test_ranking_metric_ignores_folds_with_one_class():
    y = np.repeat([0, 1], [497, 3])
    splits = model_selection.StratifiedKFold(5).split(y, y)
    fold_scores = [float(y[test].any()) for _, test in splits]
    assert build_table_from_scores("average_precision", y, fold_scores).score["tuned"] == 1


def test_constant_baseline_of_f1_predicts_the_positive_class():
    y = (np.arange(60) % 4 == 0).astype(int)
    X = np.random.default_rng(0).normal(size=(60, 2))
    table = assess(GridSearchCV(SVC(), {"C": [1]}, scoring="f1"), X, y).table
    assert table.score["constant"] == pytest.approx(0.4)
