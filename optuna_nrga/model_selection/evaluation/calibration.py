"""The folds of a `CalibratedClassifierCV` inside the searched model."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import Pipeline

from optuna_nrga._utils import Array
from optuna_nrga.model_selection.evaluation.dataset import Dataset, RareClassError
from optuna_nrga.model_selection.evaluation.splitters import (
    DEFAULT_FOLD_COUNT,
    BlockKFold,
    accepts_groups,
)


def find_calibrator(model: Any) -> Any:
    """Return the calibrator that cross-validates exactly the rows of `model.fit`, or `None`."""
    while type(model) in (Pipeline, FixedThresholdClassifier):
        model = model.steps[-1][1] if isinstance(model, Pipeline) else model.estimator
    is_calibrator = isinstance(model, CalibratedClassifierCV)
    return model if is_calibrator and not isinstance(model.estimator, FrozenEstimator) else None


def check_calibration_rows(model: Any, data: Dataset) -> None:
    """Raise if some fold trains on too few rows or groups of a class to calibrate it."""
    calibrator = find_calibrator(model)
    if calibrator is None or not data.has_classes:
        return
    cv: Any = calibrator.cv or DEFAULT_FOLD_COUNT
    min_row_count: Any = cv if isinstance(cv, Integral) else getattr(cv, "n_splits", 0)
    groups = None
    if data.groups is not None:
        _, groups = np.unique(data.groups, return_inverse=True)
    for fold_index, split in enumerate(data.splits):
        for class_code in split.classes:
            rows = split.train[data.targets[split.train] == class_code]
            if len(rows) < min_row_count:
                shortage = f"{len(rows)} of its rows, and calibration requires {min_row_count}"
            elif groups is not None and len(data.classes) == 2 and not np.ptp(groups[rows]):
                shortage = "1 of its groups, and calibration requires 2"
            else:
                continue
            raise RareClassError(
                f"Class {{labels}} is too rare to calibrate: "
                f"fold {fold_index} trains on {shortage}.",
                data.classes[[class_code]].tolist(),
            )


@contextmanager
def group_calibration_folds(model: Any, data: Dataset, rows: Array) -> Iterator[None]:
    """Keep each group in one calibration fold while `model` is fitted on `rows` of `data`.

    scikit-learn passes `groups` to a calibrator's splitter only under metadata routing.
    """
    calibrator = find_calibrator(model)
    is_routed = data.metadata is not None and "groups" in data.metadata.fit
    if calibrator is None or data.groups is None or is_routed:
        yield
        return
    original_cv = splitter = calibrator.cv
    groups = np.asarray(data.groups)[rows]
    if isinstance(splitter, Integral | BlockKFold | None):
        fold_count: Any = getattr(splitter, "n_splits", splitter) or DEFAULT_FOLD_COUNT
        group_count = len(np.unique(groups))
        splitter = BlockKFold(max(min(fold_count, group_count), 2))
    if hasattr(splitter, "split") and accepts_groups(splitter):
        calibrator.cv = list(splitter.split(rows, data.y[rows], groups))
    try:
        yield
    finally:
        calibrator.cv = original_cv
