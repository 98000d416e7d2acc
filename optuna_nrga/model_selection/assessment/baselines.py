"""The baseline models that `assess` compares with the tuned SVM."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

from optuna_nrga._utils import get_preprocessing_steps
from optuna_nrga.model_selection.evaluation import Dataset, EstimatorInfo, Scorer
from optuna_nrga.svm import clone_accelerated

_MAX_DENSE_COLUMNS = 1000  # With more columns, boosting would take far longer than the search.


class _FrequentColumnDensifier(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Converts the sparse columns with the most nonzeros to the dense input that boosting needs."""

    def fit(self, X: Any, y: Any = None) -> _FrequentColumnDensifier:
        if sparse.issparse(X):
            columns, nonzero_counts = np.unique(X.tocsr().indices, return_counts=True)
            columns_by_frequency = columns[np.argsort(-nonzero_counts, kind="stable")]
            self.columns_ = np.sort(columns_by_frequency[:_MAX_DENSE_COLUMNS])
        return self

    def transform(self, X: Any) -> Any:
        return X.tocsr()[:, self.columns_].toarray() if sparse.issparse(X) else X


def _make_constant_classifier(data: Dataset, scorer: Scorer) -> Any:
    """Return a classifier that predicts the same class in every fold.

    A training set's majority class is anti-correlated with the held-out rows: with one subject per
    fold and balanced classes, it is always wrong. Folds in time order do not have that bias, and
    must not use later labels.
    """
    if scorer.name in ("f1", "precision", "jaccard"):
        # Predicting the negative class scores 0, which even random predictions would exceed.
        positive_label = data.classes[[scorer.positive_code]]
        return DummyClassifier(strategy="constant", constant=positive_label)
    if all(split.train.max() < split.test.min() for split in data.splits):
        return DummyClassifier()
    return FrozenEstimator(DummyClassifier().fit(data.X, data.y, sample_weight=data.weights))


def _collect_transformers(model: EstimatorInfo) -> list[Any]:
    """Return the transformers that precede the SVM, including those inside meta-estimators."""
    params = model.estimator.get_params()
    svm_path = model.prefix.split("__")[:-1]
    enclosing_estimators = [model.estimator]
    for depth in range(1, len(svm_path)):
        enclosing_estimators.append(params["__".join(svm_path[:depth])])
    # The steps of a nested pipeline are found at several depths.
    steps_by_id = {
        id(step): step
        for estimator in enclosing_estimators
        for step in get_preprocessing_steps(estimator)
    }
    return [step for step in steps_by_id.values() if hasattr(step, "transform")]


def build_baselines(model: EstimatorInfo, data: Dataset, scorer: Scorer) -> dict[str, Any]:
    """Return the baselines by name. A precomputed kernel or several targets exclude boosting."""
    if data.has_classes or model.is_classifier:
        is_balanced = model.get_svm_params({}).get("class_weight") == "balanced"
        class_weight = "balanced" if is_balanced else None
        constant = _make_constant_classifier(data, scorer)
        boosting = HistGradientBoostingClassifier(class_weight=class_weight, random_state=0)
    else:
        constant = DummyRegressor()
        boosting = HistGradientBoostingRegressor(random_state=0)

    baselines = {"untuned": clone_accelerated(model.estimator), "constant": constant}
    has_single_target = data.y.size == len(data.y)
    if has_single_target and not data.pairwise:
        transformers = _collect_transformers(model)
        baselines["boosting"] = make_pipeline(*transformers, _FrequentColumnDensifier(), boosting)
    return baselines
