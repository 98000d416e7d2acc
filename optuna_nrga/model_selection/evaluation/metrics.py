"""Common metrics without scikit-learn's input validation, which costs more than a warm-started fit.

Each metric takes the true values, the responses and the sample weights, all of shape (n_rows,).
Classes are codes from 0, and code 1 is the positive class. A metric returns NaN where it is
undefined, and the caller then falls back to scikit-learn.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from optuna_nrga._utils import Array

Metric = Callable[[Array, Array, Array], float]


def _compute_mean(values: Array, weights: Array) -> float:
    return float(weights @ values / weights.sum())


def _compute_r2(y_true: Array, y_pred: Array, weights: Array) -> float:
    if not np.ptp(y_true[weights > 0]):
        return math.nan
    variance = _compute_mean((y_true - _compute_mean(y_true, weights)) ** 2, weights)
    return 1 - _compute_mean((y_true - y_pred) ** 2, weights) / variance


def _compute_negated_mae(y_true: Array, y_pred: Array, weights: Array) -> float:
    return -_compute_mean(abs(y_true - y_pred), weights)


def _compute_negated_mse(y_true: Array, y_pred: Array, weights: Array) -> float:
    return -_compute_mean((y_true - y_pred) ** 2, weights)


def _compute_negated_rmse(y_true: Array, y_pred: Array, weights: Array) -> float:
    return -math.sqrt(_compute_mean((y_true - y_pred) ** 2, weights))


def _compute_accuracy(y_true: Array, y_pred: Array, weights: Array) -> float:
    return _compute_mean(y_true == y_pred, weights)


def _compute_class_average(
    name: str, average: str, y_true: Array, y_pred: Array, weights: Array
) -> float:
    """Return an average of a per-class metric.

    Args:
        name: "precision", "recall" or "f1".
        average: "binary", "macro" or "weighted" as in scikit-learn, or "balanced" for the
            unweighted mean over the classes in `y_true`.
    """
    class_count = max(y_true.max(), y_pred.max(), 1) + 1
    true_totals = np.bincount(y_true, weights, class_count)
    predicted_totals = np.bincount(y_pred, weights, class_count)
    true_positives = np.bincount(y_true, weights * (y_true == y_pred), class_count)
    denominators = {
        "precision": predicted_totals,
        "recall": true_totals,
        "f1": (true_totals + predicted_totals) / 2,
    }[name]
    class_weights = {
        "binary": np.arange(class_count) == 1,
        "macro": np.bincount(np.append(y_true, y_pred), None, class_count) > 0,
        "weighted": true_totals,
        "balanced": true_totals > 0,
    }[average]
    class_scores = true_positives / np.where(denominators > 0, denominators, 1)
    return _compute_mean(class_scores, class_weights)


def _compute_matthews_corrcoef(y_true: Array, y_pred: Array, weights: Array) -> float:
    class_count = max(y_true.max(), y_pred.max()) + 1
    normalized_weights = weights / weights.sum()
    true_fractions = np.bincount(y_true, normalized_weights, class_count)
    predicted_fractions = np.bincount(y_pred, normalized_weights, class_count)
    if min(np.count_nonzero(true_fractions), np.count_nonzero(predicted_fractions)) < 2:
        return 0.0
    true_variance = 1 - true_fractions @ true_fractions
    predicted_variance = 1 - predicted_fractions @ predicted_fractions
    covariance = normalized_weights @ (y_true == y_pred) - true_fractions @ predicted_fractions
    return float(covariance) / math.sqrt(true_variance * predicted_variance)


def _compute_ranking_metric(name: str, y_true: Array, decisions: Array, weights: Array) -> float:
    """Return the metric `name`, which is "roc_auc" or "average_precision"."""
    # Each distinct decision value is a threshold. The arrays below are in descending order of it.
    _, threshold_indices = np.unique(-decisions, return_inverse=True)
    positive_weights = np.bincount(threshold_indices, weights * (y_true == 1))
    negative_weights = np.bincount(threshold_indices, weights * (y_true == 0))
    if not (positive_weights.any() and negative_weights.any() and np.isfinite(decisions).all()):
        return math.nan
    true_positives = positive_weights.cumsum()
    if name == "roc_auc":
        positives_ranked_higher = true_positives - positive_weights / 2  # A tie counts half.
        return _compute_mean(positives_ranked_higher, negative_weights) / float(true_positives[-1])
    predicted_positives = (positive_weights + negative_weights).cumsum()
    precisions = true_positives / np.where(predicted_positives > 0, predicted_positives, 1)
    return _compute_mean(precisions, positive_weights)


_PER_CLASS_NAMES = "precision", "recall", "f1"

REGRESSION_METRICS: dict[str, Metric] = {
    "r2": _compute_r2,
    "neg_mean_absolute_error": _compute_negated_mae,
    "neg_mean_squared_error": _compute_negated_mse,
    "neg_root_mean_squared_error": _compute_negated_rmse,
}
MULTICLASS_METRICS: dict[str, Metric] = {
    "accuracy": _compute_accuracy,
    "balanced_accuracy": functools.partial(_compute_class_average, "recall", "balanced"),
    "matthews_corrcoef": _compute_matthews_corrcoef,
    **{f"{name}_micro": _compute_accuracy for name in _PER_CLASS_NAMES},
    **{
        f"{name}_{average}": functools.partial(_compute_class_average, name, average)
        for name in _PER_CLASS_NAMES
        for average in ("macro", "weighted")
    },
}
RANKING_METRICS: dict[str, Metric] = {
    name: functools.partial(_compute_ranking_metric, name)
    for name in ("roc_auc", "average_precision")
}
# scikit-learn's scorers of these names use `pos_label=1`.
POSITIVE_CLASS_METRICS: dict[str, Metric] = {
    name: functools.partial(_compute_class_average, name, "binary") for name in _PER_CLASS_NAMES
}
ALL_METRICS = REGRESSION_METRICS | MULTICLASS_METRICS | RANKING_METRICS | POSITIVE_CLASS_METRICS
