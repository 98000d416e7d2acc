"""Solves one problem for a sequence of penalties, warm-starting each fit from earlier solutions."""

import math
from typing import NamedTuple

import numpy as np

from optuna_nrga._utils import Array, borrow_buffer, parallel_map, raise_if_cancelled, split_range
from optuna_nrga.svm.formulation import NU_SVC, NU_SVR, ONE_CLASS, Penalties
from optuna_nrga.svm.kernels.cache import KernelCache
from optuna_nrga.svm.kernels.functions import Kernel
from optuna_nrga.svm.model import Model
from optuna_nrga.svm.solver import _compiled as compiled
from optuna_nrga.svm.solver._compiled.records import (
    CONVERGED,
    FLOAT32_ERROR,
    MAX_RELATIVE_ERROR,
    NOT_CONVERGED,
    Limits,
    Progress,
    Solution,
    get_block_buffer_size,
)
from optuna_nrga.svm.solver.decomposition import DecompositionSolver
from optuna_nrga.svm.solver.problem import Problem
from optuna_nrga.svm.solver.warm_start import (
    CachedSolution,
    CrossFoldWarmStart,
    enforce_nu_sums,
    make_feasible_coef,
    make_initial_solution,
)

_MIN_MARGIN_FACTOR = 10  # Times tol. With a smaller margin, the model depends on the solver.
_MIN_BOUNDED_FRACTION = 0.1  # Of the rows, to measure the decision scale of a one-class SVM.
_BOUNDARY_OFFSET_FACTOR = 0.1  # Times tol: the minimum decision value on a one-class boundary.
_MAX_NU_FRACTION = 1 - 1e-9  # Of `Problem.max_nu`.
# A classifier's intercept below this is rounding error, but could outweigh a small kernel sum.
_INTERCEPT_TOLERANCE = 1e-13
_NEGLIGIBLE_TERM_FACTOR = 1e-6  # Times min(tol, C): a gradient term that is lost to rounding.
_VARIABLES_PER_TASK = 3000  # A smaller task does not amortize the dispatch to a thread.
_LIBSVM_EXTRA_ITERATIONS = 2000  # On few rows, LIBSVM needs more iterations per row.
_BYTES_PER_VARIABLE = 16  # A float64 in each array of a `Solution`.
_NO_INDICES = np.arange(0)


def get_max_iterations(n_variables: int) -> int:
    """Return the limit on the SMO steps of one dual. LIBSVM counts them in a 32-bit integer."""
    return min(max(2_000_000, 3000 * n_variables), 2**31 - 1)


class FitResult(NamedTuple):
    """A fitted model with the solver's diagnostics.

    Attributes:
        model: `None` if nu is infeasible or leaves almost no margin. The error or the model then
            depends on LIBSVM's implementation, so `converged` is `True`.
        is_precise: Whether the fit converged and meets the float32 error bound.
        step_counts: The SMO steps of each dual, shape (n_duals,).
        estimated_cost: The operation count, in approximate nanoseconds.
        intercept_radii: How far from the model's intercepts LIBSVM's can lie, shape (n_duals,).
            `None` if each is determined to within the tolerance.
    """

    model: Model | None
    converged: bool
    is_precise: bool
    step_counts: Array
    estimated_cost: float
    intercept_radii: Array | None = None

    @classmethod
    def create_without_model(cls, progress: Progress) -> FitResult:
        return cls(
            model=None,
            converged=True,
            is_precise=False,
            step_counts=progress.step_counts,
            estimated_cost=float(progress.estimated_cost.sum()),
        )


class RegularizationPath:
    """Fits one problem with one kernel for any C, epsilon and nu. It is thread-safe.

    Unlike an exact path algorithm, it solves only for the requested values. Each fit starts from
    the nearest cached solutions.

    Args:
        warm_start: The initial point for the large duals of the first fit.
    """

    _max_cached_solutions = 6

    def __init__(
        self, problem: Problem, kernel: Kernel, warm_start: CrossFoldWarmStart | None = None
    ) -> None:
        self.problem = problem
        self.kernel = kernel
        self._warm_start = warm_start
        self._cached_solutions: list[CachedSolution] = []  # The newest is first.
        self._bytes_per_solution = _BYTES_PER_VARIABLE * math.prod(problem.shape)
        self._solution_capacity = min(
            self._max_cached_solutions,
            problem.memory_budget.solution_bytes // self._bytes_per_solution,
        )
        error_scales = problem.matrix.compute_error_scales(kernel)
        self._duals = problem.duals._replace(error_scales=error_scales)
        self._is_in_float32_range = problem.matrix.is_in_float32_range(kernel)

    @property
    def n_bytes(self) -> int:
        return self._bytes_per_solution * len(self._cached_solutions)

    def fit(self, penalties: Penalties, tol: float) -> FitResult:
        """Solve all duals for `penalties`, to a KKT gap below `tol`."""
        problem = self.problem
        progress = Progress.create_initial(len(problem.dual_sizes))
        if penalties.nu >= _MAX_NU_FRACTION * problem.max_nu:
            return FitResult.create_without_model(progress)

        solution = make_initial_solution(problem, self._cached_solutions, penalties)
        if self._is_in_float32_range:
            limits = self._make_limits(penalties, tol)
            if penalties.nu:
                error_scales = self._duals.error_scales
                dual_coef = enforce_nu_sums(problem, solution, penalties.nu, error_scales)
                solution = self._replace_dual_coef(solution, dual_coef, limits, progress)
            self._solve_duals(limits, solution, progress)
            if self._compute_decision_scale(solution, progress) < _MIN_MARGIN_FACTOR * tol:
                return FitResult.create_without_model(progress)

        worst_status = progress.status.max()
        converged = self._is_in_float32_range and bool(worst_status != NOT_CONVERGED)
        if converged:
            newest = CachedSolution(penalties, solution, progress.min_C)
            self._cached_solutions = [newest, *self._cached_solutions][: self._solution_capacity]
            if problem.formulation is ONE_CLASS:
                self._include_boundary_rows(solution, progress, tol)
        return FitResult(
            model=self._make_model(solution.dual_coef, progress.intercepts, progress.margins),
            converged=converged,
            is_precise=worst_status == CONVERGED,
            step_counts=progress.step_counts,
            estimated_cost=float(progress.estimated_cost.sum()),
            intercept_radii=self._compute_intercept_radii(progress, tol) if converged else None,
        )

    def get_libsvm_iteration_limit(self, C: float) -> int:
        """Return the `max_iter` with which a search retries an unconverged fit on LIBSVM, or 0.

        A few outliers do not slow LIBSVM down. But if the typical row violates the float32 error
        bound, a retry is useless, because LIBSVM's kernel cache is float32 too.
        """
        duals = self._duals
        n_rows = self.problem.max_dual_size
        median_error_scale = np.median(duals.error_scales * duals.upper)
        error = FLOAT32_ERROR * C * median_error_scale * math.sqrt(n_rows)
        target_scale = abs(duals.targets).mean() or 1.0
        if error <= MAX_RELATIVE_ERROR * target_scale:
            return 2 * n_rows + _LIBSVM_EXTRA_ITERATIONS
        return 0

    def _make_limits(self, penalties: Penalties, tol: float) -> Limits:
        return Limits(
            tol=tol,
            negligible_term=_NEGLIGIBLE_TERM_FACTOR * min(tol, penalties.C),
            max_steps=float(get_max_iterations(self.problem.max_dual_size)),
            max_block_size=self.problem.memory_budget.max_block_size,
            has_two_equalities=self.problem.formulation.has_two_equalities,
        )

    def _compute_decision_scale(self, solution: Solution, progress: Progress) -> float:
        """Return the typical decision value where the data determines it, and else infinity."""
        if self.problem.formulation is NU_SVC:
            return float(progress.margins.min())
        if self.problem.formulation is ONE_CLASS:
            dual_coef, upper = solution.dual_coef[0], self._duals.upper
            is_at_bound = ((dual_coef == 0) | (dual_coef == upper)) & (upper > 0)
            # With a narrow kernel nearly all rows are on the boundary, yet the model is unique.
            if is_at_bound.sum() > _MIN_BOUNDED_FRACTION * np.count_nonzero(upper):
                decisions = solution.kernel_dot_coef[0, is_at_bound] + progress.intercepts[0]
                return float(np.median(abs(decisions)))
        return math.inf

    def _include_boundary_rows(self, solution: Solution, progress: Progress, tol: float) -> None:
        """Raise a one-class intercept until the rows on the boundary are inliers.

        Otherwise rounding error would decide the label of such a row and of all its duplicates.
        """
        is_below_bound = solution.dual_coef[0] < self._duals.upper
        min_kernel_sum = solution.kernel_dot_coef[0, is_below_bound].min()
        min_intercept = _BOUNDARY_OFFSET_FACTOR * tol - min_kernel_sum
        progress.intercepts[0] = max(progress.intercepts[0], min_intercept)

    def _compute_intercept_radii(self, progress: Progress, tol: float) -> Array | None:
        if progress.intercept_widths.max() > 2 * tol:
            scales = progress.margins if self.problem.formulation is NU_SVC else 1.0
            return progress.intercept_widths / 2 / scales
        return None

    def _make_model(self, dual_coef: Array, intercepts: Array, margins: Array) -> Model:
        problem = self.problem
        if problem.formulation is NU_SVC:  # Its margin is scaled to 1.
            dual_coef = dual_coef / problem.broadcast_to_variables(margins)
            intercepts = intercepts / margins
        elif problem.formulation is NU_SVR:  # Each row has a positive and a negative variable.
            positive_coef, negative_coef = np.hsplit(dual_coef, 2)
            dual_coef = positive_coef + negative_coef
        if problem.formulation.has_classes:
            intercepts[np.abs(intercepts) < _INTERCEPT_TOLERANCE] = 0.0
        support = np.flatnonzero(dual_coef.any(axis=0))
        model = Model(
            kernel=self.kernel,
            support=support,
            class_starts=support.searchsorted(problem.duals.class_starts),
            dual_coef=dual_coef.take(support, axis=1),
            intercepts=intercepts + problem.target_offset,
        )
        if self.kernel.name == "linear" and len(support):  # The solver's points are centred.
            centre_products = problem.matrix.rows.centre_products[support]
            model.intercepts[:] -= model.compute_weighted_sums(centre_products)
        return model

    def _replace_dual_coef(
        self, initial: Solution, dual_coef: Array, limits: Limits, progress: Progress
    ) -> Solution:
        """Return `initial` with a new `dual_coef`. Its `kernel_dot_coef` is updated in place."""
        cache = self.problem.matrix.get_cache(self.kernel)
        solution = initial._replace(dual_coef=dual_coef)
        cache.cache_rows(np.flatnonzero((dual_coef != initial.dual_coef).any(axis=0)))
        for index in range(len(self.problem.dual_sizes)):
            dual = compiled.extract_dual(self._duals, index, initial)
            new_coef = compiled.extract_dual(self._duals, index, solution).dual_coef
            solver = DecompositionSolver(dual, cache, self.kernel.gamma, limits)
            solver.update_variables(new_coef)
            progress.estimated_cost[index] += solver.estimated_cost
            compiled.store_dual(dual, self._duals, index, solution)
        return solution

    def _solve_duals(self, limits: Limits, solution: Solution, progress: Progress) -> None:
        """Solve all duals, updating `solution` and `progress` in place."""
        dual_sizes = self.problem.dual_sizes
        cache = self.problem.matrix.get_cache(self.kernel)
        large_duals = np.flatnonzero(dual_sizes > cache.max_undecomposed_size).tolist()
        warm_start = self._warm_start
        self._warm_start = None  # Only the first fit uses it.
        cross_fold_start = None
        if warm_start and large_duals and not solution.dual_coef.any():
            cross_fold_start = solution._replace(dual_coef=warm_start.map_to_problem(self.problem))

        # The largest duals start first, to balance the load of the threads.
        large_duals.sort(key=lambda index: -dual_sizes[index])
        parallel_map(
            lambda index: self._solve_large_dual(
                index, cache, cross_fold_start, limits, solution, progress
            ),
            large_duals,
        )
        if len(large_duals) < len(dual_sizes):
            self._solve_small_duals(cache, limits, solution, progress)

    def _solve_large_dual(
        self,
        index: int,
        cache: KernelCache,
        cross_fold_start: Solution | None,
        limits: Limits,
        solution: Solution,
        progress: Progress,
    ) -> None:
        """Solve dual `index` by decomposition, starting from `cross_fold_start`, if any."""
        duals = self._duals
        dual = compiled.extract_dual(duals, index, solution)
        with cache.open_for_dual(dual.points) as dual_cache:
            solver = DecompositionSolver(dual, dual_cache, self.kernel.gamma, limits)
            if cross_fold_start is not None:
                initial_dual = compiled.extract_dual(duals, index, cross_fold_start)
                solver.update_variables(make_feasible_coef(initial_dual))
            max_bytes = self.problem.memory_budget.scratch_bytes
            result = solver.solve_dual(duals.error_scales, solution.epsilon, max_bytes)
        progress.step_counts[index] = result.n_steps
        progress.status[index] = result.status
        progress.intercepts[index] = result.intercept
        progress.margins[index] = result.margin
        progress.intercept_widths[index] = result.intercept_width
        progress.estimated_cost[index] += solver.estimated_cost + dual_cache.estimated_cost
        progress.min_C[index] = compiled.store_dual(dual, duals, index, solution)

    def _solve_small_duals(
        self, cache: KernelCache, limits: Limits, solution: Solution, progress: Progress
    ) -> None:
        """Solve the duals that are still RUNNING, in parallel batches and without decomposition."""
        problem = self.problem
        source = cache.get_view(self.kernel.gamma, _NO_INDICES, _NO_INDICES).source
        block_size = min(limits.max_block_size, problem.max_dual_size)

        def solve_batch(batch: slice) -> None:
            index = batch.start
            with borrow_buffer("block", get_block_buffer_size(source, block_size)) as buffer:
                while index < batch.stop:
                    raise_if_cancelled()
                    index = compiled.run_smo(
                        source, self._duals, index, batch.stop, limits, solution, progress, buffer
                    )

        batch_size = math.ceil(_VARIABLES_PER_TASK / problem.mean_dual_size)
        parallel_map(solve_batch, split_range(0, len(problem.dual_sizes), batch_size))
