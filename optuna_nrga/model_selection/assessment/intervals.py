"""Confidence intervals for cross-validated scores and for their differences.

The problem: from the scores of m models on the same k folds, estimate each model's score on new
data, and the tuned model's gain over it, with 95% intervals. An interval is the union of

- the corrected resampled t-interval over the folds, and
- for classification, a binomial interval at the metric's effective sample size, because a few
  folds can have a variance of zero,

clipped to the metric's range.
"""

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import get_scorer

from optuna_nrga._utils import Array, ScorerParts, get_scorer_parts
from optuna_nrga.model_selection.evaluation import Dataset, Scorer, get_named_metrics
from optuna_nrga.model_selection.score_table import infer_max_score

_TAIL_PROBABILITY = 0.025  # On each side of an interval.
_NORMAL_QUANTILE = float(stats.norm.isf(_TAIL_PROBABILITY))
# The "rule of three": the 95% upper bound of an expected error count if no error is observed.
_ZERO_COUNT_BOUND = -math.log(2 * _TAIL_PROBABILITY)

# Metrics are identified by the name of their function in scikit-learn.
_ROW_PROPORTIONS = {"accuracy_score", "top_k_accuracy_score", "zero_one_loss", "hamming_loss"}
_ROW_MEANS = _ROW_PROPORTIONS | {"mean_absolute_error", "mean_squared_error"}
_PER_CLASS_METRICS = {"recall_score", "precision_score", "f1_score", "fbeta_score", "jaccard_score"}
_RANKING_METRICS = {"roc_auc_score", "average_precision_score"}
_PROPORTIONS = (
    _ROW_PROPORTIONS | _PER_CLASS_METRICS | _RANKING_METRICS | {"balanced_accuracy_score"}
)
_CORRELATIONS = {"matthews_corrcoef", "cohen_kappa_score"}
_SKILL_PREFIXES = ("r2_score", "explained_variance_score", "d2_")


class _Estimate(NamedTuple):
    """The scores of m models, shape (m,), and replicates for their variance, shape (k, m)."""

    scores: pd.Series
    replicates: pd.DataFrame


def build_table(
    scores: pd.DataFrame,
    predictions_by_model: Mapping[str, Sequence[Array]],
    data: Dataset,
    scorer: Scorer,
) -> pd.DataFrame:
    """Return `Assessment.table`.

    Args:
        scores: Shape (k folds, m models), with the columns "tuned" and "constant".
        predictions_by_model: The result of `predict` on each fold. It is read only if
            `scorer.uses_predict`.
    """
    metric = _get_primary_metric(scorer)
    # A model that failed on some fold has no score.
    is_complete = scores.notna().all()
    predictions_by_model = {
        name: predictions for name, predictions in predictions_by_model.items() if is_complete[name]
    }
    score, replicates = _estimate_scores(scores, predictions_by_model, data, metric)
    gain = score["tuned"] - score
    gain_replicates = replicates.rsub(replicates["tuned"], axis=0)
    margin = _compute_t_margin(replicates, data)
    gain_margin = _compute_t_margin(gain_replicates, data)
    low, high = score - margin, score + margin

    minimum, maximum = _get_metric_range(metric, scores, data)
    width = maximum - minimum
    if data.has_classes and math.isfinite(width):
        sizes = _compute_sample_sizes(scores.columns, predictions_by_model, data, metric)
        binomial_low, binomial_high = _compute_binomial_interval((score - minimum) / width, sizes)
        low = low.clip(upper=minimum + width * binomial_low)
        high = high.clip(lower=minimum + width * binomial_high)
        paired_sizes = sizes.clip(upper=sizes["tuned"])
        gain_margin = gain_margin.clip(width * _compute_paired_margin(gain / width, paired_sizes))

    # Up to this much of a model's deficit against the constant can be an artefact of the folds.
    max_bias = _compute_prior_shift_bias(score["constant"], data, metric)
    bias = (score["constant"] - score).clip(0, max_bias).fillna(0)
    table = pd.DataFrame({"score": score, "low": low, "high": high + bias, "gain": gain})
    table["gain_low"] = gain - gain_margin - bias
    table["gain_high"] = gain + gain_margin + bias["tuned"]
    table.loc["tuned", ["gain_low", "gain_high"]] = 0.0
    table[["low", "high"]] = table[["low", "high"]].clip(minimum, maximum)
    table[["gain_low", "gain_high"]] = table[["gain_low", "gain_high"]].clip(-width, width)
    table["beyond_chance"] = (table["gain_low"] > 0) | (table["gain_high"] < 0)
    return table


def _get_primary_metric(scorer: Scorer) -> ScorerParts | None:
    """Return the metric that is optimized, or `None` if it is a function of the estimator."""
    scorings = get_named_metrics(scorer.scoring) or {scorer.key: scorer.scoring}
    return get_scorer_parts(get_scorer(scorings[scorer.key]))


def _get_function_name(metric: ScorerParts | None) -> str:
    return getattr(metric.function, "__name__", "") if metric else ""


def _get_metric_range(
    metric: ScorerParts | None, scores: pd.DataFrame, data: Dataset
) -> tuple[float, float]:
    """Return the minimum and maximum score. For an unknown metric, infer them from `scores`."""
    name = _get_function_name(metric)
    if name in _CORRELATIONS:
        return -1.0, 1.0
    if metric and metric.is_negated:
        return (-1.0 if name in _PROPORTIONS else -math.inf), 0.0
    if metric and name == "balanced_accuracy_score" and metric.kwargs.get("adjusted"):
        return -1 / (len(data.classes) - 1), 1.0
    if name in _PROPORTIONS:
        return 0.0, 1.0
    if name.startswith(_SKILL_PREFIXES):
        return -math.inf, 1.0
    if name == "positive_likelihood_ratio":
        return 0.0, math.inf
    maximum = max(infer_max_score(scores.to_numpy()), 1.0)
    lowest_score = scores.min().min()
    if not data.has_classes or lowest_score < -maximum:
        return -math.inf, maximum
    return (0.0 if lowest_score >= 0 else -maximum), maximum


def _estimate_scores(
    scores: pd.DataFrame,
    predictions_by_model: Mapping[str, Sequence[Array]],
    data: Dataset,
    metric: ScorerParts | None,
) -> _Estimate:
    """Return the mean over the folds, unless the metric is degenerate on single folds."""
    if metric and _needs_pooling(data, metric):
        # Jackknife pseudo-values have the variance that independent fold scores would have.
        folds = range(len(scores))
        pooled = pd.Series(np.nan, scores.columns)
        pseudo_values = pd.DataFrame(np.nan, scores.index, scores.columns)
        for name, predictions in predictions_by_model.items():
            pooled[name] = _score_folds(predictions, folds, data, metric)
            subsets = ([fold for fold in folds if fold != omitted] for omitted in folds)
            subset_scores = np.array(
                [_score_folds(predictions, subset, data, metric) for subset in subsets]
            )
            pseudo_values[name] = len(folds) * pooled[name] - (len(folds) - 1) * subset_scores
        return _Estimate(pooled, pseudo_values)
    if data.has_classes and _get_function_name(metric) in _RANKING_METRICS:
        # Decision values of different folds have different scales and cannot be pooled.
        scores = scores[_count_classes_by_fold(data) > 1]
    return _Estimate(scores.mean(skipna=False), scores)


def _count_classes_by_fold(data: Dataset) -> Array:
    """Return the number of held-out classes with a positive weight, shape (k,)."""
    rows_by_fold = (split.test[data.weights[split.test] > 0] for split in data.splits)
    return np.array([len(np.unique(data.targets[rows])) for rows in rows_by_fold])


def _get_unit_codes(data: Dataset) -> Array:
    """Return the index of each row's independent unit (its group, or itself), shape (n,)."""
    units = np.arange(len(data.y)) if data.groups is None else np.asarray(data.groups)
    return np.unique(units, return_inverse=True)[1]


def _needs_pooling(data: Dataset, metric: ScorerParts) -> bool:
    """Return whether fold scores misrepresent the metric, as recall does without a positive row."""
    if metric.methods[0] != "predict" or _get_function_name(metric) in _ROW_MEANS:
        return False
    if data.has_classes:
        return bool((_count_classes_by_fold(data) < len(data.classes)).any())
    units = _get_unit_codes(data)
    return any(len(np.unique(units[split.test])) == 1 for split in data.splits)


def _score_folds(
    predictions: Sequence[Array], folds: Sequence[int], data: Dataset, metric: ScorerParts
) -> float:
    """Return the metric on the concatenated `predictions` of `folds`."""
    rows = np.concatenate([data.splits[fold].test for fold in folds])
    predicted = np.concatenate([predictions[fold] for fold in folds])
    options = dict(metric.kwargs)
    if data.is_weighted and "sample_weight" in inspect.signature(metric.function).parameters:
        options["sample_weight"] = data.weights[rows]
    # The scoring of each fold has already issued any warning about an undefined metric.
    with warnings.catch_warnings(action="ignore"):
        score = float(metric.function(data.y[rows], predicted, **options))
    return -score if metric.is_negated else score


def _compute_t_margin(replicates: pd.DataFrame, data: Dataset) -> pd.Series:
    """Return the half-width of the corrected resampled t-interval, shape (m,).

    Folds share training rows, so the uncorrected standard error is too small (Nadeau and Bengio,
    "Inference for the generalization error").
    """
    if len(replicates) < 2:
        return pd.Series(math.inf, replicates.columns)
    test_train_ratio = np.mean([len(split.test) / len(split.train) for split in data.splits])
    quantile = stats.t.isf(_TAIL_PROBABILITY, len(replicates) - 1)
    return quantile * math.sqrt(1 / len(replicates) + test_train_ratio) * replicates.std()


def _compute_sample_sizes(
    model_names: pd.Index,
    predictions_by_model: Mapping[str, Sequence[Array]],
    data: Dataset,
    metric: ScorerParts | None,
) -> pd.Series:
    """Return each model's effective sample size n, shape (m,).

    The score, rescaled to a proportion p, has a variance of about p (1 - p) / n.
    """
    units = _get_unit_codes(data)

    def count_units(rows: Array) -> float:
        """Return Kish's effective number of units, (sum w)^2 / sum w^2, or 0 with no weight."""
        rows = np.unique(rows)
        totals = np.bincount(units[rows], data.weights[rows])
        return float(totals.sum() ** 2 / (totals**2).sum()) if totals.any() else 0.0

    test_rows = np.concatenate([split.test for split in data.splits])
    class_codes = data.targets[test_rows]
    total_size = count_units(test_rows)
    class_sizes = np.array(
        [count_units(test_rows[class_codes == code]) for code in range(len(data.classes))]
    )
    name = _get_function_name(metric)
    is_binary = len(data.classes) == 2
    kwargs = metric.kwargs if metric else {}
    average = kwargs.get("average", "binary")
    selected_labels = kwargs.get("labels")
    positive_label = kwargs.get("pos_label", 1)
    if name in _PER_CLASS_METRICS and average != "binary" and selected_labels is not None:
        class_sizes = class_sizes[np.isin(data.classes, selected_labels)]
        total_size = min(total_size, class_sizes.sum())
    has_positive_class = (name in _PER_CLASS_METRICS and average == "binary") or (
        name == "average_precision_score" and is_binary
    )

    if has_positive_class:
        size = count_units(test_rows[data.y[test_rows].ravel() == positive_label])
    elif name == "roc_auc_score" and is_binary:
        size = 2 * class_sizes.min()  # The limit of Hanley and McNeil's variance for a high AUC.
    elif name in _ROW_PROPORTIONS or average in ("micro", "weighted"):
        size = total_size
    elif name in _PROPORTIONS:
        # The mean of c proportions has the variance p (1 - p) sum(1 / n_i) / c^2.
        present_sizes = class_sizes[class_sizes > 0]
        size = len(present_sizes) ** 2 / max((1 / present_sizes).sum(), np.finfo(float).tiny)
    else:
        # Correlations and unknown metrics are limited by the units outside the largest class.
        size = 2 * (class_sizes.sum() - class_sizes.max())
    sizes = pd.Series(min(size, total_size), model_names, dtype=float)
    if has_positive_class and name == "precision_score":
        for model, predictions in predictions_by_model.items():
            is_positive = np.concatenate(predictions).ravel() == positive_label
            sizes[model] = count_units(test_rows[is_positive])
    sizes["constant"] = total_size  # Its score depends only on the class proportions.
    return sizes.clip(lower=1)


def _compute_binomial_interval(
    proportions: pd.Series, sizes: pd.Series
) -> tuple[pd.Series, pd.Series]:
    """Return the bounds of Wilson's score interval. All shapes are (m,)."""
    correction = _NORMAL_QUANTILE**2 / sizes
    variances = (proportions * (1 - proportions)).clip(lower=0)
    centres = (proportions + correction / 2) / (1 + correction)
    margins = (correction * variances + correction**2 / 4) ** 0.5 / (1 + correction)
    # At a proportion of 0 or 1 the interval is one-sided, and the rule of three can be tighter.
    margin_limits = (_ZERO_COUNT_BOUND / sizes).where(variances == 0, math.inf)
    return (
        (centres - margins).clip(lower=proportions - margin_limits),
        (centres + margins).clip(upper=proportions + margin_limits),
    )


def _compute_paired_margin(differences: pd.Series, sizes: pd.Series) -> pd.Series:
    """Return the minimum half-width for a difference d of paired proportions, shape (m,).

    The models disagree on at least |d| of the n units, so the variance is at least
    |d| (1 - |d|) / n.
    """
    variances = (differences.abs() * (1 - differences.abs())).clip(lower=0) / sizes
    return (_NORMAL_QUANTILE * variances**0.5).clip(lower=_ZERO_COUNT_BOUND / sizes)


def _compute_prior_shift_bias(
    constant_score: float, data: Dataset, metric: ScorerParts | None
) -> float:
    """Return the score that a model loses by predicting the majority class of each training set.

    In unstratified folds, holding out rows of a class makes that class rarer in training. A model
    with no signal then scores below chance: 0 with one subject per fold and balanced classes.
    """
    if not data.has_classes or metric is None or metric.methods[0] != "predict":
        return 0.0
    predictions = []
    for split in data.splits:
        majority = np.bincount(data.targets[split.train], data.weights[split.train]).argmax()
        predictions.append(data.classes[np.full(len(split.test), majority)])
    folds = range(len(data.splits))
    subsets: list[Sequence[int]] = [folds]
    if not _needs_pooling(data, metric):
        subsets = [[fold] for fold in folds]
    majority_scores = [_score_folds(predictions, subset, data, metric) for subset in subsets]
    return float(np.fmax(constant_score - np.mean(majority_scores), 0.0))
