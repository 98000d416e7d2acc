"""A two-level SMO solver for the dual that all formulations share:

    maximize    t'b - b'Kb / 2 - epsilon |b|_1
    subject to  sum(b) = constant,  C lower <= b <= C upper,

where b is `dual_coef`, t is `targets` and K is the kernel matrix. A nu problem has two equality
constraints: the positive variables and the negative variables each keep their own sum.
`svm/formulation.py` lists t and the bounds of each formulation.

With the gradient g = t - Kb, each variable has a one-sided derivative g +- epsilon for moving up
and another for moving down. The KKT gap is the largest upward derivative minus the smallest
downward one. The solver stops when it is below `tol`, which is LIBSVM's stopping criterion.

This is the outer level. It selects a block of free and KKT-violating variables, solves it with
`block.solve_block`, and updates the float64 gradient with the kernel rows of those that changed.
"""

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.svm.solver._compiled.block import (
    Block,
    estimate_step_cost,
    get_down_offset,
    get_up_offset,
    solve_block,
)
from optuna_nrga.svm.solver._compiled.jit import compile_entry_point, compile_helper
from optuna_nrga.svm.solver._compiled.records import (
    CONVERGED,
    GAP_REDUCTION,
    INNER_TOL_FACTOR,
    LANES,
    NOT_CONVERGED,
    RUNNING,
    SELECTION_COST,
    VALUES,
    Dual,
    Duals,
    Float32Array,
    KernelSource,
    Limits,
    Progress,
    Solution,
)
from optuna_nrga.svm.solver._compiled.rows import add_rows
from optuna_nrga.svm.solver._compiled.selection import select_block
from optuna_nrga.svm.solver._compiled.simd import get_alignment_offset
from optuna_nrga.svm.solver._compiled.termination import check_precision, finalize_dual

_MAX_FREE_VARIABLES = 512  # A block with more free variables does not fit in a core's cache.
# A block takes n_variables // _VIOLATOR_DIVISOR KKT violators per direction, within these limits.
_VIOLATOR_DIVISOR = 12
_MIN_VIOLATORS = 32
_MAX_VIOLATORS = 256
_PRECISION_CHECK_STEPS = 20  # Steps per variable after which rounding may be blocking convergence.
_KERNEL_FILL_COST = 0.5  # Approximate nanoseconds per value of a block's kernel.
_MAX_COST_PER_CALL = 5e7  # About 50 ms, after which Python can handle Ctrl-C.


@compile_entry_point
def extract_dual(duals: Duals, dual_index: int, solution: Solution) -> Dual:
    """Return a contiguous copy of one dual, with its variables and gradient at `solution`."""
    i, j = duals.first_class[dual_index], duals.second_class[dual_index]
    starts = duals.class_starts
    capacity = starts[i + 1] - starts[i] + starts[j + 1] - starts[j]
    run_starts = np.empty(capacity + 1, np.int64)
    points = np.empty(capacity, np.int64)
    dual_coef = np.empty(capacity, np.float64)
    gradient = np.empty(capacity, np.float64)
    lower = np.empty(capacity, np.float64)
    upper = np.empty(capacity, np.float64)
    targets = np.empty(capacity, np.float64)
    size = 0
    n_runs = 0
    next_in_run = -1
    for class_code, coef_row, sign in ((i, j - 1, 1.0), (j, i, -1.0)):
        for point in range(starts[class_code], starts[class_code + 1]):
            # Unsigned indices skip numba's negative-index check, here and in the other modules.
            column, k = np.uint64(point), np.uint64(size)
            low, high = solution.C * duals.lower[column], solution.C * duals.upper[column]
            if low == high:
                continue
            if point != next_in_run:
                run_starts[n_runs] = size
                n_runs += 1
            coefficient = solution.dual_coef[np.uint64(coef_row), column]
            points[k] = point
            dual_coef[k] = coefficient
            targets[k] = sign * duals.targets[column]
            gradient[k] = targets[k] - solution.kernel_dot_coef[np.uint64(coef_row), column]
            lower[k], upper[k] = (low, high) if sign > 0.0 else (-high, -low)
            size += 1
            next_in_run = point + 1
    run_starts[n_runs] = size
    return Dual(
        run_starts[: n_runs + 1],
        points[:size],
        targets[:size],
        dual_coef[:size],
        gradient[:size],
        lower[:size],
        upper[:size],
    )


@compile_entry_point
def store_dual(dual: Dual, duals: Duals, dual_index: int, solution: Solution) -> float:
    """Write `dual` into `solution`, and return the smallest C whose bounds contain it."""
    max_bound_fraction = 0.0
    second_class_start = duals.class_starts[duals.second_class[dual_index]]
    for k in range(len(dual.dual_coef)):
        is_first = dual.points[k] < second_class_start
        point = np.uint64(dual.points[k])
        coef_row = np.uint64(
            duals.second_class[dual_index] - 1 if is_first else duals.first_class[dual_index]
        )
        solution.dual_coef[coef_row, point] = dual.dual_coef[k]
        solution.kernel_dot_coef[coef_row, point] = dual.targets[k] - dual.gradient[k]
        bound_fraction = abs(dual.dual_coef[k]) / max(dual.upper[k], -dual.lower[k])
        max_bound_fraction = max(max_bound_fraction, bound_fraction)
    return solution.C * max_bound_fraction


@compile_helper
def _make_block(
    source: KernelSource,
    dual: Dual,
    selected: Array,
    intercept: float,
    epsilon: float,
    buffer: Array,
) -> Block:
    """Copy the `selected` variables of `dual` into a block whose float32 arrays use `buffer`."""
    size = len(selected)
    padded_size = size + -size % LANES
    n_features = len(source.transposed_features)
    points = np.empty(padded_size, np.int64)
    is_row_filled = np.empty(padded_size, np.int64)
    dual_coef = np.empty(padded_size, np.float64)
    lower = np.empty(padded_size, np.float64)
    upper = np.empty(padded_size, np.float64)
    # The float32 arrays are slices of one buffer, so that each starts on a cache line.
    buffer = buffer[get_alignment_offset(buffer) :]
    gradient = buffer[:padded_size]
    diagonal = buffer[padded_size:]
    up_offsets = buffer[2 * padded_size :]
    down_offsets = buffer[3 * padded_size :]
    signs = buffer[4 * padded_size :]
    transposed_features = buffer[5 * padded_size :]
    kernel = buffer[(6 + n_features) * padded_size :]
    for k in range(padded_size):
        variable = selected[min(k, size - 1)]
        mask = 1.0 if k < size else 0.0  # It sets the bounds of the padding to [0, 0].
        point = dual.points[variable]
        is_row_filled[k] = 0
        points[k], dual_coef[k] = point, mask * dual.dual_coef[variable]
        lower[k], upper[k] = mask * dual.lower[variable], mask * dual.upper[variable]
        gradient[k] = dual.gradient[variable] - intercept  # Float32 is most precise near zero.
        diagonal[k] = source.matrix[point, point] if source.representation == VALUES else 1.0
        signs[k] = -1.0 if lower[k] < 0.0 else 1.0
        up_offsets[k] = get_up_offset(dual_coef[k], upper[k], epsilon)
        down_offsets[k] = get_down_offset(dual_coef[k], lower[k], epsilon)
        squared_norm = 0.0
        for feature in range(n_features):
            x = source.matrix[np.uint64(point), np.uint64(feature)]
            squared_norm = squared_norm + x * x
            transposed_features[np.uint64(feature * padded_size + k)] = x
        transposed_features[n_features * padded_size + k] = squared_norm
    return Block(
        points,
        dual_coef,
        lower,
        upper,
        gradient,
        diagonal,
        up_offsets,
        down_offsets,
        signs,
        kernel,
        is_row_filled,
        transposed_features,
    )


@compile_helper
def _apply_block(
    source: KernelSource, dual: Dual, block: Block, selected: Array, size: int, limits: Limits
) -> float:
    """Copy a solved block into `dual`, and return the estimated cost of the kernel rows used."""
    changed_points = np.empty(size + 1, np.int64)
    decrements = np.empty(size + 1, np.float64)
    n_changed = 0
    estimated_cost = 0.0
    for k in range(size):
        estimated_cost += _KERNEL_FILL_COST * size * block.is_row_filled[k]
        decrement = dual.dual_coef[selected[k]] - block.dual_coef[k]
        changed_points[n_changed] = block.points[k]
        decrements[n_changed] = decrement
        n_changed += decrement != 0.0  # Branch-free compaction.
        dual.dual_coef[selected[k]] = block.dual_coef[k]
    n_runs = len(dual.run_starts) - 1 if limits.updates_gradient else 0
    for run in range(n_runs):
        start, stop = dual.run_starts[run], dual.run_starts[run + 1]
        estimated_cost += add_rows(
            source,
            changed_points[:n_changed],
            decrements[:n_changed],
            dual.points[start],
            limits.negligible_term,
            dual.gradient[start:stop],
        )
    return estimated_cost


@compile_entry_point
def run_smo(
    source: KernelSource,
    duals: Duals,
    start: int,
    stop: int,
    limits: Limits,
    solution: Solution,
    progress: Progress,
    buffer: Float32Array,
) -> int:
    """Run SMO on the duals `start:stop` until their estimated cost reaches `_MAX_COST_PER_CALL`.

    It updates `solution` and `progress` in place, and returns the index of the first unfinished
    dual, or `stop`. `buffer` is scratch memory of the size that `get_block_buffer_size` returns.
    """
    selected = np.empty(limits.max_block_size, np.int64)
    epsilon = solution.epsilon
    has_two_equalities = limits.has_two_equalities
    total_cost = 0.0
    for index in range(start, stop):
        if progress.status[index] != RUNNING:
            continue
        dual = extract_dual(duals, index, solution)
        estimated_cost = 0.0
        n_variables = len(dual.dual_coef)
        samples_violators = n_variables > len(selected)
        n_violators = min(max(n_variables // _VIOLATOR_DIVISOR, _MIN_VIOLATORS), _MAX_VIOLATORS)
        while progress.status[index] == RUNNING and estimated_cost < _MAX_COST_PER_CALL:
            # 1. Select a block. Small blocks are fastest unless the dual is ill-conditioned.
            n_steps = progress.step_counts[index]
            max_free = min(
                len(selected) - 3 * n_violators,
                len(selected) if n_steps > n_variables else _MAX_FREE_VARIABLES,
            )
            size, gap, intercept = select_block(
                dual,
                has_two_equalities,
                epsilon,
                limits.tol,
                n_violators,
                max_free,
                samples_violators,
                selected,
            )
            estimated_cost += SELECTION_COST * n_variables

            # 2. Stop at convergence, or if more steps cannot reach it.
            if gap < limits.tol:
                status, intercept, margin, intercept_width = (
                    finalize_dual(dual, duals.error_scales, epsilon, intercept, has_two_equalities)
                    if limits.is_full_dual
                    else (CONVERGED, intercept, 0.0, 0.0)
                )
                progress.status[index] = status
                progress.intercepts[index] = intercept
                progress.margins[index] = margin
                progress.intercept_widths[index] = intercept_width
                break
            is_fitting_rounding_error = (
                n_steps > _PRECISION_CHECK_STEPS * n_variables
                and check_precision(dual, duals.error_scales, intercept) == NOT_CONVERGED
            )
            if size == 0 or is_fitting_rounding_error or n_steps >= limits.max_steps:
                progress.status[index] = NOT_CONVERGED
                progress.intercepts[index] = intercept
                break

            # 3. Solve the block, and update the full gradient.
            block = _make_block(source, dual, selected[:size], intercept, epsilon, buffer)
            step_cost = estimate_step_cost(size)
            block_tol = max(INNER_TOL_FACTOR * limits.tol, GAP_REDUCTION * gap)
            max_steps = min(limits.max_steps - n_steps, 2.0 * _MAX_COST_PER_CALL / step_cost)
            n_block_steps = solve_block(
                source, block, epsilon, block_tol, max_steps, has_two_equalities
            )
            progress.step_counts[index] += max(n_block_steps, 1.0)
            estimated_cost += n_block_steps * step_cost + _apply_block(
                source, dual, block, selected, size, limits
            )
            if not limits.updates_gradient:
                break
        progress.min_C[index] = store_dual(dual, duals, index, solution)
        progress.estimated_cost[index] += estimated_cost
        total_cost += estimated_cost
        if total_cost >= _MAX_COST_PER_CALL or not limits.updates_gradient:
            return index if progress.status[index] == RUNNING else index + 1
    return stop
