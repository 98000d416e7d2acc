"""The reference solver for `SVC` and `SVR`: libsvm-official, run on the cached kernel."""

import ctypes
import functools
from typing import Any

import numpy as np

from optuna_nrga._utils import Array, import_extra, raise_if_cancelled
from optuna_nrga.svm.solver import _compiled as compiled
from optuna_nrga.svm.solver._compiled.records import (
    CONVERGED,
    NOT_CONVERGED,
    VALUES,
    Dual,
    KernelSource,
    Limits,
    Progress,
    Solution,
)
from optuna_nrga.svm.solver.regularization_path import RegularizationPath

# The dual's Gram matrix, LIBSVM's `svm_node` array for it, and LIBSVM's own cache.
LIBSVM_BYTES_PER_VALUE = 4 + 16 + 4
# LIBSVM only prints that it reached its iteration limit. A KKT gap of this times tol reveals it.
_MAX_GAP_FACTOR = 10
_COST_PER_VALUE = 2.0  # Approximate nanoseconds that LIBSVM spends per value of the Gram matrix.


class LibsvmRegularizationPath(RegularizationPath):
    """A path whose fits use no warm start, and cannot be interrupted within a dual."""

    _max_cached_solutions = 0

    def _solve_duals(self, limits: Limits, solution: Solution, progress: Progress) -> None:
        duals = self.problem.duals
        cache = self.problem.matrix.get_cache(self.kernel)
        for index in range(len(progress.status)):
            raise_if_cancelled()
            dual = compiled.extract_dual(duals, index, solution)
            buffer = np.empty(len(dual.points) ** 2, np.float32)
            source = cache.get_submatrix(self.kernel.gamma, dual.points, buffer)
            gram = self._compute_gram_matrix(source, dual.points)
            options = self._format_options(dual, solution, limits.tol, gram.nbytes)
            # At the cold start, the gradient equals the targets.
            dual_coef, intercept = _train_libsvm(gram, dual.gradient, options)
            dual.dual_coef[:] = dual_coef
            dual.gradient[:] -= np.einsum("ij,j->i", gram, dual.dual_coef)
            # With an infinite tol nothing is selected, so `dual.points` is not overwritten.
            _, gap, _ = compiled.select_block(
                dual, False, solution.epsilon, np.inf, 0, 0, False, dual.points
            )
            has_converged = gap < _MAX_GAP_FACTOR * limits.tol
            progress.status[index] = CONVERGED if has_converged else NOT_CONVERGED
            progress.intercepts[index] = intercept
            progress.min_C[index] = compiled.store_dual(dual, duals, index, solution)
            progress.estimated_cost[index] = _COST_PER_VALUE * gram.size

    def _format_options(self, dual: Dual, solution: Solution, tol: float, gram_bytes: int) -> str:
        """Return the `svm-train` options for `dual`, with a precomputed kernel."""
        if self.problem.formulation.has_classes:
            options = f"-s 0 -c 1 -w1 {dual.upper.max():.17g} -w-1 {-dual.lower.min():.17g}"
        else:
            options = f"-s 3 -p {solution.epsilon} -c {solution.C!r}"
        return f"{options} -t 4 -e {tol!r} -m {gram_bytes / 2**20 + 1} -q"

    def _compute_gram_matrix(self, source: KernelSource, rows: Array) -> Array:
        if source.representation == VALUES:
            return np.asarray(source.matrix)
        points = self.problem.matrix.rows
        has_features = len(source.transposed_features) > 0
        distances = points.compute_distances(rows, points, rows) if has_features else source.matrix
        return np.asarray(np.exp2(np.float32(-source.decay_rate) * distances))


def _train_libsvm(gram: Array, targets: Array, options: str) -> tuple[Array, float]:
    """Return LIBSVM's `dual_coef`, shape (n_rows,), and intercept for a Gram matrix."""
    svm = import_extra("libsvm.svm", "libsvm")
    n_rows = len(gram)
    # A precomputed row is its one-based index, its values, and a terminator. The nodes are built
    # here because the constructor of `svm_problem` copies them one at a time.
    nodes = np.empty((n_rows, n_rows + 2), dtype=svm.svm_node)
    nodes["index"] = np.append(np.arange(n_rows + 1), -1)
    nodes["value"][:, 0] = np.arange(1, n_rows + 1)
    nodes["value"][:, 1:-1] = gram
    row_pointers = (nodes.ctypes.data + nodes.strides[0] * np.arange(n_rows)).astype(np.uintp)
    problem: Any = svm.svm_problem([], [])
    problem.l = n_rows
    problem.y = targets.ctypes.data_as(ctypes.POINTER(ctypes.c_double))
    problem.x = row_pointers.ctypes.data_as(ctypes.POINTER(ctypes.POINTER(svm.svm_node)))
    parameters = svm.svm_parameter(options)
    svm.libsvm.svm_set_print_string_function(_get_silent_print_callback(svm))
    model = svm.toPyModel(svm.libsvm.svm_train(problem, parameters))
    dual_coef = np.zeros(n_rows)
    dual_coef[np.array(model.get_sv_indices(), int) - 1] = model.sv_coef[0][: model.l]
    return dual_coef, -model.rho[0]


@functools.cache
def _get_silent_print_callback(svm: Any) -> Any:
    """Return a no-op callback. It must outlive every fit, since all threads share LIBSVM's."""
    return svm.PRINT_STRING_FUN(lambda text: None)
