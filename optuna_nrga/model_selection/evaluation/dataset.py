"""The validated data of a search, with its folds and subsamples."""

import copy
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.model_selection import check_cv
from sklearn.utils import check_array, get_tags, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from optuna_nrga._utils import Array, get_final_step, get_preprocessing_steps, take_rows
from optuna_nrga.model_selection.evaluation.estimator_inspection import (
    EstimatorInfo,
    is_svm_pipeline,
)
from optuna_nrga.model_selection.evaluation.features import check_features, to_canonical_csr
from optuna_nrga.model_selection.evaluation.splitters import (
    MIN_PRECISE_ROWS,
    DefaultFolds,
    StoredFolds,
    accepts_groups,
    make_sklearn_kfold,
)

REDUCTION_FACTOR = 4  # Each fidelity level divides the number of training rows by this factor.
_MIN_SUBSAMPLE_ROWS = 1500  # With fewer rows, the error of the score outweighs the saved time.
_MIN_SUBSAMPLE_ROWS_PER_CLASS = 50  # So that a model can resample or split it, as it can a fold.


@dataclass(frozen=True, eq=False)
class Split:
    """A fold, or a subsample of one.

    Attributes:
        train: The indices of the training rows.
        test: The indices of the held-out rows.
        classes: The codes of the classes in the training rows. Empty if there are no classes.
        fidelity_level: 0 for a fold. A subsample has `REDUCTION_FACTOR ** -fidelity_level` of the
            fold's training rows.
    """

    train: Array
    test: Array
    classes: Array
    fidelity_level: int = 0


class Metadata(NamedTuple):
    """Additional keyword arguments for fitting and scoring.

    Attributes:
        fit: The arguments for the model's `fit`.
        score: The arguments for each scorer, by its name.
        is_routed: Whether scikit-learn's metadata routing is enabled.
    """

    fit: Mapping[str, Any]
    score: Mapping[str, Mapping[str, Any]]
    is_routed: bool


class RareClassError(ValueError):
    """A fold has too few rows of some classes.

    Args:
        template: The message, with the field `{labels}`.
        labels: The labels of those classes. The command line replaces its codes by their names.
    """

    def __init__(self, template: str, labels: Sequence[Any]) -> None:
        super().__init__(template, labels)
        self.template = template
        self.labels = labels

    def __str__(self) -> str:
        return self.template.format(labels=", ".join(map(repr, self.labels)))


class Dataset:
    """Data for the cross-validation of `model`. The constructor rejects invalid input.

    Attributes:
        y: The labels or targets. All are 1 in a one-class search without labels.
        has_labels: Whether the user passed `y`.
        has_classes: Whether each row has one class, unlike in regression or multilabel data.
        classes: The sorted class labels, if `has_classes`.
        targets: Class codes (indices into `classes`), or float targets.
        weights: The sample weights, shape (n_rows,). All are 1 unless `is_weighted`.
        pairwise: Whether `X` is a precomputed kernel, shape (n_rows, n_rows).
        cv: The splitter in use.
        default_folds: The specification of that splitter, or `None` if the user passed `cv`.
        splits: The folds.
        fidelities: The folds, followed by subsamples of fold 0 in order of decreasing size.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        model: EstimatorInfo,
        cv: Any,
        groups: Any = None,
        sample_weight: Any = None,
        metadata: Metadata | None = None,
    ) -> None:
        self.has_labels = y is not None
        self._is_outlier_detector = model.is_outlier_detector
        X, y = _check_inputs(X, y, model)
        self.X, self.y, self.groups = indexable(to_canonical_csr(X), y, groups)
        has_outlier_labels = model.is_outlier_detector and self.has_labels
        if has_outlier_labels:
            _check_outlier_labels(y)
        self.has_classes = (model.is_classifier or has_outlier_labels) and y.size == len(y)
        self.pairwise = get_tags(model.estimator).input_tags.pairwise
        if self.pairwise:
            self._check_precomputed_kernel()
        self.is_weighted = sample_weight is not None
        self.metadata = metadata
        self.weights = self._check_weights(sample_weight)
        final_prefix, _ = get_final_step(model.estimator)
        self._weight_param_name = final_prefix + "sample_weight"
        if self.has_classes:
            check_classification_targets(y)
            self.classes, self.targets = np.unique(y.ravel(), return_inverse=True)
            self._check_classes()
        elif not model.is_classifier:
            self.targets = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self.set_folds(DefaultFolds() if cv is None else cv)

    def set_folds(self, cv: Any) -> None:
        """Create the folds and the subsamples from `cv`."""
        self.default_folds = cv if isinstance(cv, DefaultFolds) else None
        self._stored_folds: StoredFolds | None = None
        if self.default_folds:
            self._apply_default_folds(self.default_folds)
        else:
            self._apply_splitter(self._make_splitter(cv), is_user_splitter=True)

    def restore_folds(self, stored: StoredFolds | None) -> bool:
        """Use the default folds of a stored study, or with `None` those of a new one.

        Returns whether the splitter has changed. A `cv` that the user passed never does.
        """
        if not self.default_folds or stored == self._stored_folds:
            return False
        self._stored_folds = stored
        if stored == StoredFolds.from_splitter(self.cv, len(self.splits)):
            return False
        self._apply_default_folds(self.default_folds)
        return True

    def _apply_default_folds(self, folds: DefaultFolds) -> None:
        class_codes = self.targets if self.has_classes else None
        splitter = folds.make_splitter(class_codes, self.groups, self.weights, self._stored_folds)
        self._apply_splitter(splitter)

    def _apply_splitter(self, splitter: Any, is_user_splitter: bool = False) -> None:
        self.cv = splitter
        # scikit-learn warns if a splitter ignores `groups`. That matters only for the user's `cv`.
        groups = self.groups if is_user_splitter or accepts_groups(splitter) else None
        self.splits = [
            self._make_split(fold_index, train, test)
            for fold_index, (train, test) in enumerate(splitter.split(self.X, self.y, groups))
        ]
        if not self.splits:
            raise ValueError("cv yielded no splits. A generator of splits can be used only once.")
        self.fidelities = [*self.splits, *self._make_subsamples(self.splits[0])]

    def get_features(self, rows: Array, train: Array) -> Any:
        """Return a copy of `X[rows]`. A precomputed kernel keeps only the columns in `train`."""
        features = take_rows(self.X, rows)
        return take_rows(features, train, axis=1) if self.pairwise else features

    def get_fit_targets(self, rows: Array) -> Array | None:
        """Return the `y` for fitting on `rows`. Outlier labels are used only for scoring."""
        return None if self._is_outlier_detector else self.y[rows]

    def get_fit_params(self, rows: Array) -> dict[str, Any]:
        """Return the keyword arguments for fitting the model on `rows`."""
        fit_params: dict[str, Any] = {}
        if self.is_weighted:
            fit_params[self._weight_param_name] = self.weights
        if self.metadata:
            fit_params.update(self.metadata.fit)
        return self.select_param_rows(fit_params, rows)

    def select_param_rows(self, params: Mapping[str, Any], rows: Array) -> dict[str, Any]:
        """Return `params`, with each value that has one entry per row indexed by `rows`."""
        return {
            name: take_rows(value, rows) if np.shape(value)[:1] == (len(self.y),) else value
            for name, value in params.items()
        }

    def _check_precomputed_kernel(self) -> None:
        if sparse.issparse(self.X):
            raise TypeError("Sparse precomputed kernels are not supported.")
        if np.shape(self.X) != (len(self.y), len(self.y)):
            raise ValueError(
                f"A precomputed kernel must be square, but X has shape {np.shape(self.X)}."
            )

    def _check_weights(self, sample_weight: Any) -> Array:
        if sample_weight is None:
            return np.ones(len(self.y))
        weights: Array = check_array(
            sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
        )
        if weights.shape != self.y.shape[:1]:
            raise ValueError(f"sample_weight has shape {weights.shape}, but y has {self.y.shape}.")
        if weights.min() < 0 or not weights.any():
            raise ValueError(
                "sample_weight must not be negative, nor zero for all rows, "
                f"but it ranges from {weights.min()} to {weights.max()}."
            )
        return weights

    def _check_classes(self) -> None:
        labels = self.classes.tolist()
        if len(labels) < 2:
            raise ValueError(f"y has only one class, {labels[0]!r}; at least two are required.")
        class_weights = np.bincount(self.targets, self.weights)
        for label, total_weight in zip(labels, class_weights, strict=True):
            if total_weight == 0:
                # SVC would fit without an error, and then predict the wrong labels.
                raise ValueError(
                    f"Class {label!r} has zero weight in sample_weight. Remove its rows."
                )

    def _make_splitter(self, cv: Any) -> Any:
        """Return a deterministic splitter for the user's `cv`, without modifying `cv`."""
        if self.groups is not None and isinstance(cv, Integral):
            return make_sklearn_kfold(cv, self.has_classes, has_groups=True)
        splitter = copy.deepcopy(check_cv(cv, self.y, classifier=self.has_classes))
        if getattr(splitter, "random_state", 0) is None and getattr(splitter, "shuffle", True):
            splitter.random_state = 0  # Other workers and later runs must get the same folds.
        return splitter

    def _make_split(self, fold_index: int, train: Any, test: Any) -> Split:
        for role, rows in (("training", train), ("held-out", test)):
            if not len(rows) or not self.weights[rows].any():
                raise ValueError(f"Fold {fold_index} has no {role} rows with a positive weight.")
        all_rows = np.arange(len(self.y))
        train, test = all_rows[train], all_rows[test]  # Converts lists and masks to index arrays.
        if not self.has_classes:
            return Split(train, test, np.empty(0, np.int64))
        if self._is_outlier_detector:
            return Split(train, test, np.arange(2))
        class_codes = np.unique(self.targets[train[self.weights[train] > 0]])
        if len(class_codes) < 2:
            raise RareClassError(
                f"Fold {fold_index} trains on one class only: it lacks class {{labels}}. "
                "Use a stratified splitter, fewer folds, or more rows of that class.",
                np.delete(self.classes, class_codes).tolist(),
            )
        return Split(train, test, class_codes)

    def _make_subsamples(self, fold: Split) -> list[Split]:
        """Return a subsample of `fold` for each fidelity level from 1."""
        max_level = int(math.log(len(fold.train) / _MIN_SUBSAMPLE_ROWS, REDUCTION_FACTOR))
        subsamples = []
        for level in range(1, max_level + 1):
            train = self._subsample_rows(fold.train, REDUCTION_FACTOR**-level)
            test = self._subsample_rows(fold.test, MIN_PRECISE_ROWS / len(fold.test))
            subsamples.append(Split(train, test, fold.classes, level))
        return subsamples

    def _subsample_rows(self, rows: Array, fraction: float) -> Array:
        """Return a stratified `fraction` of `rows`, in order. Smaller fractions are subsets."""
        rows = rows[self.weights[rows] > 0]
        permutation = np.random.default_rng(0).permutation(len(rows))
        class_codes = self.targets[rows[permutation]] if self.has_classes else np.zeros(len(rows))
        selected_indices = []
        for class_code in np.unique(class_codes):
            class_indices = permutation[class_codes == class_code]
            row_count = max(round(fraction * len(class_indices)), _MIN_SUBSAMPLE_ROWS_PER_CLASS)
            selected_indices.append(class_indices[:row_count])
        return np.asarray(rows[np.sort(np.concatenate(selected_indices))])


def _check_inputs(X: Any, y: Any, model: EstimatorInfo) -> tuple[Any, Any]:
    """Return `X` and `y`, validated as far as the type of `model` determines their format."""
    if y is None:
        if not model.is_outlier_detector:
            raise ValueError("The search requires y to be passed, but the target y is None.")
        y = np.ones(X.shape[0] if hasattr(X, "shape") else len(X))
    ends_in_svm = is_svm_pipeline(model.estimator)
    is_svm_alone = ends_in_svm and not get_preprocessing_steps(model.estimator)
    if is_svm_alone and not callable(model.svm.kernel):
        checked_X = check_features(X)
        # A data frame is not converted, so that the refitted model gets `feature_names_in_`.
        if not hasattr(X, "columns"):
            X = checked_X
    if sparse.issparse(y):
        y = y.toarray()
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
    if ends_in_svm:
        y = column_or_1d(y, warn=True)
    return X, y


def _check_outlier_labels(y: Array) -> None:
    labels = set(y.ravel().tolist())
    if labels != {-1, 1}:
        raise ValueError(
            "A one-class search requires y to label inliers 1 and outliers -1, "
            f"but y has the labels {reprlib.repr(labels)}."
        )
