"""The default folds of searches, assessments, comparisons and calibration.

Shuffled folds leak where adjacent rows are correlated, as in recordings. Contiguous folds
extrapolate where rows are sorted by a feature. Two contiguous blocks per fold do neither.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import model_selection
from sklearn.model_selection import BaseCrossValidator, PredefinedSplit, TimeSeriesSplit

from optuna_nrga._utils import Array

DEFAULT_FOLD_COUNT = 5
# A held-out set separates good candidates if it has this many rows, and this many independent
# units (rows or groups) of each class.
MIN_PRECISE_ROWS = 8000
MIN_PRECISE_UNITS = 500


class BlockKFold(BaseCrossValidator):  # type: ignore[misc]
    """K-fold splitter that holds out two contiguous blocks of each class in each fold.

    With `groups`, the blocks consist of whole groups, in order of their first row.

    Example:
        >>> from optuna_nrga import BlockKFold
        >>> rows = list(range(12))
        >>> [test.tolist() for _, test in BlockKFold(3, stratify=False).split(rows)]
        [[2, 3, 8, 9], [4, 5, 10, 11], [0, 1, 6, 7]]

    Args:
        n_splits: The number of folds that the rows are divided into.
        stratify: Whether `y` holds class labels. Use `False` for regression.
        max_splits: Yield only this many of the folds. By default all are yielded.
    """

    __module__ = "optuna_nrga"  # Pickles and model files must not depend on this file's name.
    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(
        self,
        n_splits: int = DEFAULT_FOLD_COUNT,
        *,
        stratify: bool = True,
        max_splits: int | None = None,
    ) -> None:
        if not isinstance(n_splits, int | np.integer) or n_splits < 2:
            raise ValueError(f"n_splits must be an integer of at least 2, not {n_splits!r}.")
        self.n_splits = n_splits
        self.stratify = stratify
        self.max_splits = max_splits

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of splits that `split` yields."""
        return min(self.n_splits, self.max_splits or self.n_splits)

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        """Yield the training indices and the held-out indices of each fold."""
        row_count = X.shape[0] if hasattr(X, "shape") else len(X)
        if self.stratify and y is None:
            raise ValueError("BlockKFold(stratify=True) requires y, but y is None.")
        class_codes = _factorize(y) if self.stratify else np.zeros(row_count, int)
        unit_codes = np.arange(row_count) if groups is None else _factorize(groups)
        unit_count = unit_codes.max() + 1
        if unit_count < self.n_splits:
            unit_name = "n_samples" if groups is None else "n_groups"
            raise ValueError(
                f"Cannot make n_splits={self.n_splits} folds of {unit_name}={unit_count}."
            )
        fold_of_row = _assign_folds(class_codes, unit_codes, self.n_splits)[unit_codes]
        for fold in range(self.get_n_splits()):
            yield np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold)


def _factorize(values: Any) -> Array:
    """Return a code for each value. Codes count from 0 in order of first occurrence."""
    return np.asarray(pd.factorize(np.ravel(values), use_na_sentinel=False)[0])


def _get_units_by_class(class_codes: Array, unit_codes: Array) -> list[Array]:
    """Return, for each class, the ascending codes of the units that have a row of it."""
    units_by_class = pd.Series(unit_codes).groupby(class_codes).unique()
    return [np.sort(units) for units in units_by_class]


def _assign_folds(class_codes: Array, unit_codes: Array, fold_count: int) -> Array:
    """Return the fold of each unit, shape (n_units,). A unit is a group, or else a row.

    Classes are distributed from the rarest, since a group can hold several of them.

    Args:
        class_codes: The class of each row, shape (n_rows,).
        unit_codes: The unit of each row, shape (n_rows,).
    """
    unit_sizes = np.bincount(unit_codes)
    fold_of_unit = np.full(len(unit_sizes), -1)
    fold_sizes = np.zeros(fold_count)
    # Fold 0 gets interior blocks, because large data holds out no other fold.
    block_order = np.roll(np.arange(fold_count), fold_count // 2)
    for units in sorted(_get_units_by_class(class_codes, unit_codes), key=len):
        has_class = np.isin(np.arange(fold_count), fold_of_unit[units])
        new_units = units[fold_of_unit[units] < 0]
        # The remainder goes to the folds that lack this class, and then to the smallest.
        quotient, remainder = divmod(len(new_units), fold_count)
        unit_counts = np.full(fold_count, quotient)
        unit_counts[np.lexsort((fold_sizes, has_class))[:remainder]] += 1
        second_block_sizes = unit_counts[block_order] // 2
        first_block_sizes = unit_counts[block_order] - second_block_sizes
        folds = np.append(
            block_order.repeat(first_block_sizes), block_order.repeat(second_block_sizes)
        )
        fold_of_unit[new_units] = folds
        fold_sizes += np.bincount(folds, unit_sizes[new_units], fold_count)
    return fold_of_unit


class GroupTimeSeriesSplit(TimeSeriesSplit):  # type: ignore[misc]
    """`TimeSeriesSplit` whose folds end between groups, such as the rows of one date.

    Rows must be sorted by time. With few groups it yields fewer than `n_splits` folds.
    """

    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        if groups is None:
            return int(self.n_splits)
        # The first fold trains on two groups if it can, so that a nested search can split them.
        return int(np.clip(len(pd.unique(np.ravel(groups))) - 2, 1, self.n_splits))

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        if groups is None:
            yield from super().split(X, y)
            return
        group_codes = _factorize(groups)
        group_offsets = np.flatnonzero(np.diff(group_codes, prepend=-1, append=-1))
        group_count = len(group_offsets) - 1
        if group_count < 2:
            raise ValueError("Time-ordered folds require at least 2 distinct times, but got 1.")
        split_count = self.get_n_splits(groups=groups)
        test_group_count = group_count // (split_count + 1)
        first_test_group = group_count - split_count * test_group_count
        for group in range(first_test_group, group_count, test_group_count):
            test_start = group_offsets[group]
            test_stop = group_offsets[group + test_group_count]
            yield np.arange(test_start - self.gap), np.arange(test_start, test_stop)


class StoredFolds(NamedTuple):
    """The splitter record that a study stores, so that it resumes on the same default folds.

    Attributes:
        block_folds: The number of splits, if they came from a splitter of this module.
        few_folds: Whether release 0.3 held out only some of its five shuffled folds.
    """

    block_folds: int | None = None
    few_folds: bool = False

    @classmethod
    def from_splitter(cls, splitter: Any, split_count: int) -> StoredFolds | None:
        """Return the record of a splitter of this module, and `None` for any other."""
        return cls(split_count) if isinstance(splitter, BlockKFold | GroupTimeSeriesSplit) else None


class DefaultFolds(NamedTuple):
    """A value of `cv` that leaves the choice of the splitter to this module.

    Attributes:
        fold_count: By default 5, of which large data holds out only 1 or 2.
        is_time_ordered: Whether each fold may train only on the rows before it.
        legacy_seed: The seed with which the command line of release 0.3 shuffled these folds.
    """

    fold_count: int | None = None
    is_time_ordered: bool = False
    legacy_seed: int | None = None

    def make_splitter(
        self, class_codes: Array | None, groups: Any, weights: Array, stored: StoredFolds | None
    ) -> Any:
        """Return the splitter.

        Args:
            class_codes: The class of each row, or `None` if the target has no classes.
            stored: The record of the study that is resumed, if there is one.
        """
        if stored and stored.block_folds is None:
            return self._make_legacy_splitter(class_codes, groups, weights, stored.few_folds)
        fold_count = self.fold_count or DEFAULT_FOLD_COUNT
        if self.is_time_ordered:
            return GroupTimeSeriesSplit(fold_count)
        splitter = BlockKFold(fold_count, stratify=class_codes is not None)
        if self.fold_count is None and stored:
            splitter.max_splits = stored.block_folds
        elif self.fold_count is None:
            is_used = weights > 0
            codes = np.zeros(len(weights), int) if class_codes is None else class_codes
            unit_codes = np.arange(len(weights)) if groups is None else _factorize(groups)
            units_by_class = _get_units_by_class(codes[is_used], unit_codes[is_used])
            splitter.max_splits = _count_precise_folds(is_used, min(map(len, units_by_class)))
        return splitter

    def _make_legacy_splitter(
        self, class_codes: Array | None, groups: Any, weights: Array, has_few_folds: bool
    ) -> Any:
        """Return the splitter of a study that release 0.3 or earlier stored.

        Args:
            has_few_folds: Whether the study held out only some of its folds.
        """
        fold_count = self.fold_count or DEFAULT_FOLD_COUNT
        has_classes = class_codes is not None
        has_groups = groups is not None
        if self.is_time_ordered:
            return TimeSeriesSplit(fold_count)
        if self.fold_count or not has_few_folds:
            return make_sklearn_kfold(fold_count, has_classes, has_groups, self.legacy_seed)
        is_used = weights > 0
        unit_counts = [math.inf]
        if class_codes is not None:
            unit_counts.append(int(np.bincount(class_codes[is_used]).min()))
        if has_groups:
            unit_counts.append(len(np.unique(groups)))
        split_count = _count_precise_folds(is_used, min(unit_counts))
        splitter = make_sklearn_kfold(fold_count, has_classes and not has_groups, has_groups, 0)
        fold_of_row = np.full(len(weights), -1)
        splits = list(splitter.split(fold_of_row, class_codes, groups))
        for fold, (_, test) in enumerate(splits[:split_count]):
            fold_of_row[test] = fold
        return PredefinedSplit(fold_of_row)


def _count_precise_folds(is_used: Array, min_unit_count: float) -> int | None:
    """Return the number of default folds that a precise score requires, or `None` if over half."""
    row_count = np.count_nonzero(is_used)
    held_out_fraction = max(MIN_PRECISE_ROWS / row_count, MIN_PRECISE_UNITS / min_unit_count)
    fold_count = math.ceil(DEFAULT_FOLD_COUNT * held_out_fraction)
    return fold_count if fold_count <= DEFAULT_FOLD_COUNT / 2 else None


def make_sklearn_kfold(
    fold_count: Any, has_classes: bool, has_groups: bool, seed: int | None = None
) -> Any:
    """Return the scikit-learn splitter that an integer `cv` specifies. A seed shuffles it."""
    if has_groups and has_classes:
        splitter_class = model_selection.StratifiedGroupKFold
    elif has_groups:
        splitter_class = model_selection.GroupKFold
    elif has_classes:
        splitter_class = model_selection.StratifiedKFold
    else:
        splitter_class = model_selection.KFold
    return splitter_class(fold_count, shuffle=seed is not None, random_state=seed)


def accepts_groups(splitter: Any) -> bool:
    """Return whether a splitter uses `groups`. One that does not declare it is assumed to."""
    if not hasattr(splitter, "get_metadata_routing"):
        return True
    return bool(splitter.get_metadata_routing().consumes("split", ["groups"]))
