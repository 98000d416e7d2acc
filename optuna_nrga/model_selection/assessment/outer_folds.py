"""Chooses the folds of both levels of a nested cross-validation so that neither level leaks."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import PredefinedSplit

from optuna_nrga.model_selection.evaluation import (
    DEFAULT_FOLD_COUNT,
    BlockKFold,
    Dataset,
    DefaultFolds,
    EstimatorInfo,
    GroupTimeSeriesSplit,
    get_named_metrics,
)
from optuna_nrga.model_selection.search import NRGASearchCV


def prepare_nested_cv(
    search: Any, model: EstimatorInfo, X: Any, y: Any, cv: Any, groups: Any, sample_weight: Any
) -> tuple[Any, Dataset]:
    """Return a clone of `search` for the outer training sets, and the data with the outer folds."""
    inner_cv = search.cv
    inner_time_gap = None
    if _is_fold_count(inner_cv):
        # No fold count gives folds in time order or splits a group, so any count can be checked.
        data = Dataset(X, y, model, DefaultFolds(2), groups, sample_weight)
    elif isinstance(inner_cv, PredefinedSplit) or not hasattr(inner_cv, "split"):
        raise ValueError(
            f"The search's cv, a {type(inner_cv).__name__}, has row indices of the full data, "
            "which are invalid in an outer training set. Use a splitter or a number of folds."
        )
    else:
        data = Dataset(X, y, model, inner_cv, groups, sample_weight)
        inner_time_gap = _compute_time_gap(data)
    _check_splits_are_disjoint(data, "the search's cv")

    if isinstance(cv, Integral):
        if inner_time_gap is None:
            cv = DefaultFolds(int(cv))
        else:
            cv = GroupTimeSeriesSplit(int(cv), gap=inner_time_gap)
    data.set_folds(cv)
    outer_time_gap = _compute_time_gap(data)
    if inner_time_gap is not None and outer_time_gap is None:
        raise ValueError(
            "The search's cv is in time order, but the outer cv trains on rows that come after "
            "its test rows."
        )
    if len(data.splits) < 2:
        raise ValueError(
            f"A confidence interval needs at least two outer folds, but cv has {len(data.splits)}."
        )
    _check_splits_are_disjoint(data, "the outer cv")
    return _clone_for_outer_folds(search, data, outer_time_gap, groups is not None), data


def _clone_for_outer_folds(
    search: Any, data: Dataset, outer_time_gap: int | None, has_groups: bool
) -> Any:
    """Return a clone that refits, has no storage, and respects the time order and the groups."""
    # Without `refit`, use the first of several metrics, or `True` for a single metric.
    refit = search.refit or next(iter(get_named_metrics(search.scoring) or [True]))
    overrides = {"refit": refit}
    if _is_fold_count(search.cv):
        fold_count = search.cv.fold_count if isinstance(search.cv, DefaultFolds) else search.cv
        fold_count = fold_count or DEFAULT_FOLD_COUNT
        if outer_time_gap is not None:
            overrides["cv"] = GroupTimeSeriesSplit(fold_count, gap=outer_time_gap)
        elif has_groups and not isinstance(search, NRGASearchCV):
            overrides["cv"] = BlockKFold(fold_count, stratify=data.has_classes)
    if isinstance(search, NRGASearchCV):  # The user's study is reserved for the search on all rows.
        overrides |= {"storage": None, "study_name": None, "verbose": 0}
    return clone(search).set_params(**overrides)


def _is_fold_count(cv: Any) -> bool:
    """Return whether `cv` specifies at most the number of folds, and no splitter."""
    return isinstance(cv, Integral | DefaultFolds | None)


def _compute_time_gap(data: Dataset) -> int | None:
    """Return the minimum number of rows between the training and the test rows of a split.

    Return `None` unless all test rows come after the training rows in every split.
    """
    gap = min(split.test.min() - split.train.max() for split in data.splits) - 1
    return int(gap) if gap >= 0 else None


def _check_splits_are_disjoint(data: Dataset, cv_description: str) -> None:
    """Raise `ValueError` if a split has the same group, or row, in its training and test sets."""
    unit_name = "row" if data.groups is None else "group"
    units = np.arange(len(data.y)) if data.groups is None else np.asarray(data.groups)
    _, unit_codes = np.unique(units, return_inverse=True)
    for fold, split in enumerate(data.splits):
        if np.isin(unit_codes[split.test], unit_codes[split.train]).any():
            raise ValueError(
                f"Fold {fold} of {cv_description} has a {unit_name} in both the training and the "
                "test set. Pass a number of folds, or a splitter that keeps the sets disjoint."
            )
