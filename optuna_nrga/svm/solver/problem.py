"""A training set in the solver's layout. It is independent of the kernel and the penalties."""

import copy
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from optuna_nrga._utils import Array
from optuna_nrga.svm.formulation import EPSILON_SVR, Formulation
from optuna_nrga.svm.kernels.matrix import MAX_ON_THE_FLY_FEATURES, KernelMatrix
from optuna_nrga.svm.kernels.points import Points
from optuna_nrga.svm.memory_budget import MemoryBudget
from optuna_nrga.svm.solver._compiled.records import LANES, Duals

_TRAINING_FRACTION = 0.75  # Of the kernel memory. The remainder is for held-out rows.
_MIN_ROWS_FOR_SPATIAL_SORT = 1000
# The dual sizes up to which computing the full Gram matrix beats computing rows on demand.
_MAX_FULL_GRAM_SINGLE_FIT = 3000
_MAX_FULL_GRAM_REUSED = 6000
_MAX_FULL_GRAM_SHARED_BY_FOLDS = 20_000


class Problem:
    """The rows of positive weight, sorted by class, with their duals and their kernel matrix.

    Args:
        X: Dense or CSR features, or with `precomputed` the Gram matrix. It is not modified.
        targets: Regression targets, or consecutive class codes from 0. A one-class SVM ignores
            them.
        weights: The multiplier of C for each row, shape (n_rows,).
        is_reused: Whether many fits will follow.
        sections: For a problem that several folds share, a sort key for each row. Rows with the
            same class and key become adjacent points.

    Attributes:
        order: The row of X of each point, shape (n_points,). `NuSVR` has each row twice, as two
            classes.
        shape: The shape of the arrays of a `Solution`.
        dual_sizes: The number of variables of each dual, shape (n_duals,).
        sums_per_nu: The sum that each equality constraint fixes, divided by nu * C, shape
            (n_duals,).
        max_nu: From this nu on, some equality constraint is infeasible or forces all its
            variables to their bounds.
        target_offset: The median that was subtracted from regression targets.
    """

    def __init__(
        self,
        X: Any,
        targets: Array,
        weights: Array,
        memory_budget: MemoryBudget,
        formulation: Formulation,
        *,
        precomputed: bool = False,
        is_reused: bool = True,
        sections: Array | None = None,
    ) -> None:
        self.formulation = formulation
        self.memory_budget = memory_budget
        if formulation.has_classes:
            class_codes = targets.astype(int)
        else:
            class_codes = np.zeros(len(weights), int)
        order = np.arange(len(weights)) if precomputed else _sort_spatially(X)
        order = order[weights[order] > 0]
        sort_keys = [class_codes] if sections is None else [sections, class_codes]
        order = order[np.lexsort([key[order] for key in sort_keys])]
        self._set_duals(order, class_codes[order], targets)
        self._set_weights(weights)

        if sections is not None:
            max_full_gram_size = _MAX_FULL_GRAM_SHARED_BY_FOLDS
        elif is_reused:
            max_full_gram_size = _MAX_FULL_GRAM_REUSED
        else:
            max_full_gram_size = _MAX_FULL_GRAM_SINGLE_FIT
        kernel_bytes = memory_budget.kernel_bytes
        points = Points(X, self.order, precomputed=precomputed, max_dense_bytes=kernel_bytes / 2)
        self.matrix = KernelMatrix(
            points,
            points,
            int(_TRAINING_FRACTION * kernel_bytes),
            is_reused=is_reused,
            prefers_full_gram=self.max_dual_size <= max_full_gram_size,
        )

    def _set_duals(self, order: Array, point_classes: Array, targets: Array) -> None:
        """Set the points and the duals, without bounds, for the rows `order` of X."""
        self.target_offset = 0.0
        if self.formulation.is_regression:
            self.target_offset = float(np.sort(targets[order])[len(order) // 2])
            dual_targets = targets[order] - self.target_offset
            if self.formulation.has_two_equalities:
                point_classes = np.arange(2).repeat(len(order))
                order = np.tile(order, 2)
                dual_targets = np.append(dual_targets, -dual_targets)
        else:
            dual_targets = np.full(len(order), 0.0 if self.formulation.nu_fraction else 1.0)
        self.order = order
        self._point_classes = point_classes
        self.class_sizes = np.bincount(point_classes, minlength=2)
        self.shape = len(self.class_sizes) - 1, len(order)
        first_class, second_class = get_class_pairs(len(self.class_sizes))
        self.duals = Duals(
            class_starts=np.append(0, self.class_sizes.cumsum()),
            first_class=first_class.copy(),  # Compiled code needs contiguous arrays.
            second_class=second_class.copy(),
            targets=dual_targets,
            lower=np.empty(0),
            upper=np.empty(0),
            error_scales=np.empty(0),
        )

    def _set_weights(self, weights: Array) -> None:
        """Set the bounds of the duals, and the attributes that depend on them."""
        upper = weights[self.order].astype(np.float64)
        lower = -upper if self.formulation is EPSILON_SVR else np.zeros(len(upper))
        self.duals = self.duals._replace(lower=lower, upper=upper)
        first_class, second_class = self.duals.first_class, self.duals.second_class
        n_classes = len(self.class_sizes)

        active_counts = np.bincount(self._point_classes[upper > 0], minlength=n_classes)
        self.dual_sizes = active_counts[first_class] + active_counts[second_class]
        self.max_dual_size = int(self.dual_sizes.max())
        self.mean_dual_size = self.dual_sizes.mean()

        class_weights = np.bincount(self._point_classes, upper, n_classes)
        pair_weights = np.array([class_weights[first_class], class_weights[second_class]])
        self.sums_per_nu = self.formulation.nu_fraction * pair_weights.sum(axis=0)
        max_sums = pair_weights.min(axis=0, where=pair_weights > 0, initial=np.inf)
        inverse_max_nu = (self.sums_per_nu / max_sums).max()
        self.max_nu = 1 / inverse_max_nu if inverse_max_nu else np.inf

    def copy_with_weights(self, weights: Array, memory_budget: MemoryBudget) -> Problem:
        """Return a problem that shares the kernel matrix. Fits ignore its points of weight zero."""
        problem = copy.copy(self)
        problem.memory_budget = memory_budget
        problem._set_weights(weights)
        return problem

    def broadcast_to_variables(self, dual_values: Array) -> Array:
        """Broadcast `dual_values`, shape (n_duals,), to the layout of a `Solution`."""
        first_class, second_class = self.duals.first_class, self.duals.second_class
        n_classes = len(self.class_sizes)
        class_values = np.empty((n_classes - 1, n_classes))
        class_values[second_class - 1, first_class] = dual_values
        class_values[first_class, second_class] = dual_values
        return class_values.repeat(self.class_sizes, axis=1)

    def make_held_out_matrix(self, X: Any) -> KernelMatrix:
        """Return the kernel between the training points and X, for repeated predictions."""
        training_points = self.matrix.rows
        new_points = Points(X, np.arange(X.shape[0]), reference=training_points)
        max_bytes = int((1 - _TRAINING_FRACTION) * self.memory_budget.kernel_bytes)
        return KernelMatrix(training_points, new_points, max_bytes, is_reused=True)


def get_class_pairs(n_classes: int) -> tuple[Array, ...]:
    """Return the first and the second class of each dual, in LIBSVM's order."""
    class_codes = np.arange(n_classes)
    return np.nonzero(np.less.outer(class_codes, class_codes))


def _sort_spatially(X: Any) -> Array:
    """Return a row order in which neighbours are adjacent, if an on-the-fly kernel benefits."""
    has_few_features = isinstance(X, np.ndarray) and X.shape[1] <= MAX_ON_THE_FLY_FEATURES
    if has_few_features and len(X) >= _MIN_ROWS_FOR_SPATIAL_SORT:
        tree = KDTree(X, leafsize=2 * LANES, balanced_tree=False, compact_nodes=False)
        return np.asarray(tree.indices)
    return np.arange(X.shape[0])
