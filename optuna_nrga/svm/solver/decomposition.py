"""Solves a large dual by decomposition into working sets, each of which is a small dual.

A variable moves many times within a working set, and its full kernel row is needed only once, to
update the gradient. Those rows dominate the cost; each thread adds them for a range of columns.

The subproblems nest: a dual contains working sets, a working set contains blocks, and a block is
solved by SMO steps on pairs of variables. `select_block` selects both working sets and blocks.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optuna_nrga._utils import (
    Array,
    borrow_buffer,
    parallel_map,
    raise_if_cancelled,
    report_progress,
    split_range,
)
from optuna_nrga.svm.kernels.cache import KernelCache
from optuna_nrga.svm.solver import _compiled as compiled
from optuna_nrga.svm.solver._compiled.records import (
    GAP_REDUCTION,
    INNER_TOL_FACTOR,
    LANES,
    NOT_CONVERGED,
    RUNNING,
    SELECTION_COST,
    Dual,
    Duals,
    KernelSource,
    Limits,
    Progress,
    Solution,
    get_block_buffer_size,
)

_VALUES_PER_TASK = 2**20  # A smaller task does not amortize the dispatch to a thread.
_MIN_COLUMNS_PER_TASK = 64 * LANES  # Each task first scans all its rows.
_MIN_PARALLEL_WORKING_SET_SIZE = 8192  # Shorter kernel rows are not split among threads.
_MIN_WORKING_SET_CAPACITY = 2048  # Smaller ones converge too slowly, whatever memory they save.
# A working set has at least n_variables // _VIOLATOR_DIVISOR KKT violators per direction, within
# these limits. With fewer, successive working sets undo each other's progress.
_VIOLATOR_DIVISOR = 16
_MIN_VIOLATORS = 256
_MAX_VIOLATORS = 16_384


class DualResult(NamedTuple):
    """The outcome for one dual. `Progress` documents the fields."""

    n_steps: float
    status: int
    intercept: float
    margin: float = 0.0
    intercept_width: float = 0.0


@dataclass
class DecompositionSolver:
    """Optimizes `dual` in place, and accumulates the `estimated_cost` of doing so."""

    dual: Dual
    cache: KernelCache
    gamma: float
    limits: Limits
    estimated_cost: float = 0.0

    def update_variables(self, dual_coef: Array, variables: Array | slice = slice(None)) -> int:
        """Set `variables` to `dual_coef`, update the gradient, and return how many changed."""
        dual, cache = self.dual, self.cache
        decrements = dual.dual_coef[variables] - dual_coef
        changed = np.flatnonzero(decrements)
        dual.dual_coef[variables] = dual_coef
        rows = dual.points[variables][changed]
        weights = decrements[changed]

        # A variable that has reached its bound seldom moves again.
        abs_coef = abs(dual_coef[changed])
        bounds = np.maximum(dual.upper[variables], -dual.lower[variables])[changed]
        is_free = (abs_coef > 0) & (abs_coef < bounds)
        cache.cache_rows(rows if cache.is_persistent else rows[is_free])

        def update_gradient(columns: slice) -> float:
            view = cache.get_view(self.gamma, rows, dual.points[columns])
            return compiled.add_rows(
                view.source,
                view.rows,
                weights,
                int(view.columns[0]),
                self.limits.negligible_term,
                dual.gradient[columns],
            )

        column_ranges = _split_columns(len(rows), dual.run_starts.tolist())
        self.estimated_cost += sum(parallel_map(update_gradient, column_ranges))
        return len(rows)

    def solve_dual(self, error_scales: Array, epsilon: float, max_bytes: int) -> DualResult:
        """Solve working sets until the KKT gap is below `tol` or a limit is reached.

        The first working set of a cold start is a uniform sample, and later ones are uniform
        samples of the violators. But cached kernel values are expensive, so with those the worst
        violators are selected as long as they fit.

        Args:
            max_bytes: The memory limit for the kernel of a working set.
        """
        dual, limits = self.dual, self.limits
        n_variables = len(dual.dual_coef)
        min_violators = min(max(n_variables // _VIOLATOR_DIVISOR, _MIN_VIOLATORS), _MAX_VIOLATORS)
        n_violators = min_violators
        capacity = max(self.cache.get_max_submatrix_size(max_bytes), _MIN_WORKING_SET_CAPACITY)
        selected = np.empty(capacity, np.int64)
        has_failed = False
        max_gap = 0.0
        n_steps = 0.0
        size = 0
        while True:
            # 1. Select a working set.
            n_violators = min(n_violators, capacity // 3)
            max_free = capacity - 2 * n_violators
            samples_violators = not self.cache.stores_values or 2 * size > capacity
            size, gap, intercept = compiled.select_block(
                dual,
                limits.has_two_equalities,
                epsilon,
                limits.tol,
                n_violators,
                max_free,
                samples_violators,
                selected,
            )

            # 2. Stop at convergence, or if more steps cannot reach it.
            if gap < limits.tol:
                status, intercept, margin, intercept_width = compiled.finalize_dual(
                    dual, error_scales, epsilon, intercept, limits.has_two_equalities
                )
                return DualResult(n_steps, status, intercept, margin, intercept_width)
            if size == 0 or has_failed or n_steps >= limits.max_steps:
                return DualResult(n_steps, NOT_CONVERGED, intercept)
            max_gap = max(max_gap, gap)
            fraction_solved = math.log(max_gap / gap) / (math.log(max_gap / limits.tol) or 1.0)
            report_progress(f"{n_variables:,} rows {fraction_solved:.0%} solved")

            # 3. Solve the working set, and update the full gradient.
            variables = selected[:size]
            working_set_limits = limits._replace(
                tol=max(INNER_TOL_FACTOR * limits.tol, GAP_REDUCTION * gap),
                max_steps=limits.max_steps - n_steps,
                is_full_dual=False,
            )
            subproblem, solution = _extract_working_set(dual, variables, error_scales, epsilon)
            # Rounded up, so that the buffer is seldom reallocated.
            padded_size = min(size + -size % _MIN_WORKING_SET_CAPACITY, capacity)
            buffer_size = padded_size**2 if self.cache.stores_values else 0
            with borrow_buffer("submatrix", buffer_size) as buffer:
                progress = _solve_working_set(
                    self.cache.get_submatrix(self.gamma, dual.points[variables], buffer),
                    subproblem,
                    working_set_limits,
                    solution,
                )
            n_changed = self.update_variables(solution.dual_coef[0], variables)
            n_violators = max(min_violators, n_changed // 2)
            n_steps += max(progress.step_counts[0], 1.0)
            has_failed = progress.status[0] == NOT_CONVERGED
            self.estimated_cost += progress.estimated_cost[0] + SELECTION_COST * n_variables


def _extract_working_set(
    dual: Dual, variables: Array, error_scales: Array, epsilon: float
) -> tuple[Duals, Solution]:
    """Return `variables` as a problem with one class and C = 1, and its current solution."""
    targets = dual.targets[variables]
    subproblem = Duals(
        class_starts=np.array([0, len(variables), len(variables)]),
        first_class=np.array([0]),
        second_class=np.array([1]),
        targets=targets,
        lower=dual.lower[variables],
        upper=dual.upper[variables],
        error_scales=error_scales[dual.points[variables]],
    )
    solution = Solution(
        C=1.0,
        epsilon=epsilon,
        dual_coef=dual.dual_coef[variables][None],
        kernel_dot_coef=(targets - dual.gradient[variables])[None],
    )
    return subproblem, solution


def _solve_working_set(
    source: KernelSource, subproblem: Duals, limits: Limits, solution: Solution
) -> Progress:
    """Optimize `solution` in place. A large working set updates its gradient in parallel."""
    dual_coef, kernel_dot_coef = solution.dual_coef[0], solution.kernel_dot_coef[0]
    size = len(dual_coef)
    progress = Progress.create_initial(n_duals=1)
    limits = limits._replace(updates_gradient=size < _MIN_PARALLEL_WORKING_SET_SIZE)

    def add_rows(rows: Array, weights: Array, columns: slice) -> float:
        return compiled.add_rows(
            source, rows, weights, columns.start, limits.negligible_term, kernel_dot_coef[columns]
        )

    buffer_size = get_block_buffer_size(source, min(limits.max_block_size, size))
    with borrow_buffer("block", buffer_size) as buffer:
        while progress.status[0] == RUNNING:
            raise_if_cancelled()
            previous_coef = dual_coef.copy()
            compiled.run_smo(source, subproblem, 0, 1, limits, solution, progress, buffer)
            if limits.updates_gradient:
                continue
            changed = np.flatnonzero(dual_coef != previous_coef)
            if len(changed):
                increments = dual_coef[changed] - previous_coef[changed]
                task = functools.partial(add_rows, changed, increments)
                costs = parallel_map(task, _split_columns(len(changed), [0, size]))
                progress.estimated_cost[0] += sum(costs)
    return progress


def _split_columns(n_rows: int, run_starts: Sequence[int]) -> list[slice]:
    """Split each run of columns into equal tasks.

    The split does not depend on the number of threads, so neither do the floating-point sums.
    """
    max_width = max(_VALUES_PER_TASK // max(n_rows, 1), _MIN_COLUMNS_PER_TASK)
    column_ranges = []
    for start, stop in itertools.pairwise(run_starts):
        n_tasks = math.ceil((stop - start) / max_width)
        width = LANES * math.ceil((stop - start) / n_tasks / LANES)
        column_ranges += split_range(start, stop, width)
    return column_ranges
