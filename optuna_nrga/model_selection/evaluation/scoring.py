"""Scores a model on held-out rows."""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import sklearn
from sklearn.base import ClassifierMixin, RegressorMixin, is_outlier_detector
from sklearn.metrics import check_scoring, get_scorer, make_scorer

from optuna_nrga._utils import Array, ScorerParts, get_final_step, get_scorer_parts
from optuna_nrga.model_selection.evaluation import metrics
from optuna_nrga.model_selection.evaluation.dataset import Dataset, Split
from optuna_nrga.model_selection.evaluation.estimator_inspection import (
    EstimatorInfo,
    is_svm_pipeline,
)
from optuna_nrga.model_selection.evaluation.responses import CachedResponses, make_svm_methods
from optuna_nrga.svm import get_class_pairs

_PROBABILITY_ADVICE = "Search a calibrated model: CalibratedClassifierCV(SVC(), ensemble=False)"

BINARY_METRICS = "f1", "precision", "recall", "average_precision", "jaccard"
"""The scorers that describe only the positive class."""


class Scorer:
    """The primary metric, which the search optimizes, and secondary ones, which it only records.

    Args:
        scoring: As in scikit-learn's searches. The first of several metrics is the primary one.

    Attributes:
        key: The key of the primary metric in the result of `compute_scores`.
        name: The name of the primary metric, as in `sklearn.metrics.get_scorer_names`.
        positive_code: The code of the class that the primary metric treats as positive.
        is_negated: Whether the primary metric is a negated error.
        uses_predict: Whether the primary metric requires only the result of `predict`.
        needs_model: Whether any scorer requires the fitted model, and not only its responses.
        needs_probabilities: Whether the preferred response of any scorer is `predict_proba`.
    """

    def __init__(self, scoring: Any, model: EstimatorInfo, data: Dataset) -> None:
        if scoring is None:
            scoring = _get_default_scoring(model)
        self.scoring = scoring
        self._data = data
        self._model = model
        scorings = get_named_metrics(scoring) or {"score": scoring}
        self._scorers = {
            key: check_scoring(model.estimator, value) for key, value in scorings.items()
        }
        self.key = next(iter(scorings))
        all_parts = [get_scorer_parts(scorer) for scorer in self._scorers.values()]
        primary_parts = all_parts[0]
        self.is_negated = bool(primary_parts and primary_parts.is_negated)
        self.name = _get_metric_name(scorings[self.key], primary_parts)
        self.positive_code = 1
        binary_metric = _find_binary_metric(self._scorers[self.key], data)
        if binary_metric:
            self.name, self.positive_code = binary_metric
        self.uses_predict = bool(primary_parts and primary_parts.methods[0] == "predict")
        self.needs_model = None in all_parts
        if any(all_parts) and not data.has_labels:
            raise ValueError(
                "A one-class search requires y, with 1 for inliers and -1 for outliers, or else a "
                "function scoring(model, X)."
            )
        self.needs_probabilities = any(
            parts and parts.methods[0] == "predict_proba" for parts in all_parts
        )
        if self.needs_probabilities and not hasattr(model.estimator, "predict_proba"):
            raise ValueError(f"scoring={scoring!r} requires probabilities. {_PROBABILITY_ADVICE}")
        self._score_params = {key: self._get_score_params(key) for key in self._scorers}
        fast_metrics = _get_fast_metrics(data)
        self._fast_metric_names = {
            key: value
            for key, value in scorings.items()
            if isinstance(value, str) and value in fast_metrics
        }
        if binary_metric and fast_metrics and self.name in metrics.ALL_METRICS:
            self._fast_metric_names[self.key] = self.name

    def compute_scores(
        self, model: Any, responses: CachedResponses, X: Any, rows: Array
    ) -> dict[str, float]:
        """Return each metric on `rows`, or NaN where it is undefined for `responses`."""
        scores = {}
        for key in self._scorers:
            try:
                scores[key] = self._compute_score(key, model, responses, X, rows)
            except ValueError as error:
                warnings.warn(f"A candidate cannot be scored by {self.name}: {error}", stacklevel=2)
                scores[key] = math.nan
        return scores

    def get_predicted_codes(self, responses: CachedResponses) -> frozenset[int]:
        """Return the codes of the classes that are predicted for at least one row."""
        if not self._data.has_classes:
            return frozenset()
        predicted_labels = set(responses.predict(None).ravel().tolist())
        labels = self._data.classes.tolist()
        return frozenset(code for code, label in enumerate(labels) if label in predicted_labels)

    def check_folds(self) -> None:
        """Raise if a metric is undefined on some fold even for accurate predictions."""
        needs_fitted_estimator = self.needs_model or self.needs_probabilities
        if is_svm_pipeline(self._model.estimator) and not needs_fitted_estimator:
            for fold_index, split in enumerate(self._data.splits):
                self._check_fold(fold_index, split)

    def _check_fold(self, fold_index: int, split: Split) -> None:
        responses = self._make_accurate_responses(split)
        for key in self._scorers:
            metric_name = self.name if key == self.key else key
            message = f"scoring={metric_name!r} cannot score fold {fold_index}"
            with warnings.catch_warnings(record=True, action="always") as caught_warnings:
                try:
                    score = self._compute_score(key, None, responses, None, split.test)
                except (AttributeError, TypeError, ValueError) as error:
                    raise ValueError(f"{message}: {error}") from error
            if math.isnan(score):
                cause = caught_warnings[0].message if caught_warnings else "the score is NaN."
                raise ValueError(f"{message}, which holds out {len(split.test)} sample(s): {cause}")

    def _make_accurate_responses(self, split: Split) -> CachedResponses:
        """Return synthetic responses of an accurate SVM on the held-out rows of `split`."""
        data = self._data
        y_true = data.targets[split.test]
        if not data.has_classes:
            return CachedResponses(
                self._model.svm, None, {"predict": lambda: 0.9 * y_true + 0.1 * y_true.mean()}
            )
        classes = data.classes[split.classes]
        is_true_class = split.classes[:, None] == y_true  # Shape (n_classes, n_rows).
        first_class_of_pair = get_class_pairs(len(classes))[0]
        methods = make_svm_methods(
            lambda: np.where(is_true_class[first_class_of_pair].T, 1.0, -1.0),
            lambda: is_true_class.argmax(axis=0),
            classes,
            self._model.get_svm_params({}),
        )
        return CachedResponses(self._model.svm, classes, methods)

    def _get_score_params(self, key: str) -> Mapping[str, Any]:
        """Return the keyword arguments of the scorer `key`, for all rows."""
        data = self._data
        scorer = self._scorers[key]
        params = dict(data.metadata.score.get(key, {})) if data.metadata else {}
        parts = get_scorer_parts(scorer)
        signature = inspect.signature(parts.function if parts else scorer)
        accepts_weights = any(
            parameter.name == "sample_weight" or parameter.kind == parameter.VAR_KEYWORD
            for parameter in signature.parameters.values()
        )
        if accepts_weights and data.is_weighted:
            params["sample_weight"] = data.weights
        return params

    def _compute_score(
        self, key: str, model: Any, responses: CachedResponses, X: Any, rows: Array
    ) -> float:
        if key in self._fast_metric_names:
            score = self._compute_fast_score(key, responses, rows)
            if not math.isnan(score):
                return score
        scorer = self._scorers[key]
        params = self._data.select_param_rows(self._score_params[key], rows)
        estimator = responses if get_scorer_parts(scorer) else model
        with sklearn.config_context(skip_parameter_validation=True):
            if self._data.has_labels:
                return float(scorer(estimator, X, self._data.y[rows], **params))
            return float(scorer(estimator, X, **params))

    def _compute_fast_score(self, key: str, responses: CachedResponses, rows: Array) -> float:
        """Return a score from the `metrics` module, or NaN to fall back to scikit-learn."""
        data = self._data
        name = self._fast_metric_names[key]
        is_ranking_metric = name in metrics.RANKING_METRICS
        if not is_ranking_metric:
            response = np.ravel(responses.predict(None))
            if data.has_classes:
                response = data.classes.searchsorted(response)
        elif hasattr(responses, "decision_function"):
            response = responses.decision_function(None)
        else:
            return math.nan
        y_true = data.targets[rows]
        if key == self.key and self.positive_code == 0:  # `metrics` treats code 1 as positive.
            y_true = 1 - y_true
            response = -response if is_ranking_metric else 1 - response
        return metrics.ALL_METRICS[name](y_true, response, data.weights[rows])


def _get_default_scoring(model: EstimatorInfo) -> Any:
    """Return the name of the metric for `scoring=None`, or `None` for a custom `score` method."""
    _, final_step = get_final_step(model.estimator)
    score_method = getattr(type(final_step), "score", None)
    if score_method in (ClassifierMixin.score, RegressorMixin.score):
        return "accuracy" if model.is_classifier else "r2"
    return put_primary_metric_first(model.estimator, None)


def _get_metric_name(scoring: Any, parts: ScorerParts | None) -> str:
    """Return `scoring` if it is a string, and otherwise a name based on its function."""
    if isinstance(scoring, str):
        return scoring
    function_name = getattr(parts.function if parts else scoring, "__name__", "score")
    return f"neg_{function_name}" if parts and parts.is_negated else function_name


def make_binary_scorer(name: str, positive_label: Any) -> Any:
    """Return the scorer of one of the `BINARY_METRICS`, for the class `positive_label`."""
    builtin = get_scorer_parts(get_scorer(name))
    assert builtin is not None
    return make_scorer(builtin.function, response_method=builtin.methods, pos_label=positive_label)


def _find_binary_metric(scorer: Any, data: Dataset) -> tuple[str, int] | None:
    """Return the name and the positive class code of a scorer like `make_binary_scorer`'s."""
    parts = get_scorer_parts(scorer)
    if parts is None or parts.is_negated or parts.kwargs.keys() - {"pos_label", "average"}:
        return None
    positive_label = parts.kwargs.get("pos_label", 1)
    labels = data.classes.tolist() if data.has_classes else []
    if (
        len(labels) != 2
        or positive_label not in labels
        or parts.kwargs.get("average", "binary") != "binary"
    ):
        return None
    for name in BINARY_METRICS:
        builtin = get_scorer_parts(get_scorer(name))
        if builtin and (parts.function, parts.methods) == (builtin.function, builtin.methods):
            return name, labels.index(positive_label)
    return None


def _get_fast_metrics(data: Dataset) -> dict[str, metrics.Metric]:
    """Return the metrics of the `metrics` module that equal scikit-learn's scorers on `data`."""
    if data.y.ndim > 1 or data.metadata is not None:
        return {}
    if not data.has_classes:
        return metrics.REGRESSION_METRICS
    fast_metrics = dict(metrics.MULTICLASS_METRICS)
    if len(data.classes) == 2:
        fast_metrics["roc_auc"] = metrics.RANKING_METRICS["roc_auc"]
        if data.classes.tolist()[1] == 1:  # The other binary scorers use `pos_label=1`.
            fast_metrics |= metrics.POSITIVE_CLASS_METRICS | metrics.RANKING_METRICS
    return fast_metrics


def get_named_metrics(scoring: Any) -> dict[str, Any] | None:
    """Return several metrics by their names, or `None` if `scoring` is a single one."""
    if isinstance(scoring, set):
        scoring = sorted(scoring)
    if isinstance(scoring, list | tuple):
        return {name: name for name in scoring}
    return dict(scoring) if isinstance(scoring, Mapping) else None


def put_primary_metric_first(estimator: Any, scoring: Any, refit: Any = None) -> Any:
    """Return a search's `scoring`, with the metric that `refit` names as the first one."""
    if scoring is None and is_outlier_detector(estimator) and not hasattr(estimator, "score"):
        return "balanced_accuracy"  # Outliers are rare, and a ranking would leave nu untuned.
    named_metrics = get_named_metrics(scoring)
    if named_metrics and isinstance(refit, str):
        return {refit: named_metrics[refit]} | named_metrics
    return named_metrics or scoring
