"""Working set selection: the variables of a dual that form the next block."""

import math

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.svm.solver._compiled.block import INFEASIBLE_OFFSET
from optuna_nrga.svm.solver._compiled.jit import compile_entry_point, compile_helper
from optuna_nrga.svm.solver._compiled.records import LANES, Dual, Int64Array
from optuna_nrga.svm.solver._compiled.simd import (
    broadcast,
    compare_greater,
    count_set_bits,
    load,
    load_masked,
    maximum,
    reduce_max,
    reduce_sum,
    select_if_less,
    store,
    to_float32,
)

# A small jitter, different for each variable, breaks ties such as those of a cold start. The
# multipliers make it a low-discrepancy sequence, so the selected variables are evenly distributed.
_MAX_JITTER = 0.01
_LANE_JITTER = 7.0 * np.arange(2 * LANES) % LANES
_FIBONACCI_MULTIPLIER = 40503  # 2^16 divided by the golden ratio.
_FLOAT32_PRECISION_BITS = 24
# When sampling, derivatives that are further than this fraction of the gap from the intercept tie.
_SAMPLING_CLIP_FRACTION = 0.02
_CONSTRAINT_TOL_FACTOR = 1e-6  # Times tol, for the variables of one of two equality constraints.


@compile_helper
def _find_threshold(values: Array, max_count: int) -> np.float32:
    """Bisect for a threshold that nearly `max_count` of `values`, all at most 1, exceed.

    Repeated counting is faster than sorting.
    """
    low, high = np.float32(0.0), np.float32(1.0)
    threshold = np.float32(0.0)
    for _ in range(_FLOAT32_PRECISION_BITS):
        count = 0
        for k in range(0, len(values), LANES):
            count += count_set_bits(compare_greater(load(values, k), threshold))
        if count > max_count:
            low = threshold
        elif threshold == 0 or 4 * count >= 3 * max_count:
            return threshold
        else:
            high = threshold
        threshold = (low + high) * np.float32(0.5)
    return low


@compile_helper
def _select_in_range(
    dual: Dual,
    start: int,
    stop: int,
    epsilon: float,
    tol: float,
    n_violators: int,
    max_free: int,
    samples_violators: bool,
    selected: Array,
) -> tuple[int, float, float]:
    """Run `select_block` on the variables `start:stop`, which share one equality constraint."""
    # 1. Compute the upward and downward derivatives, which are equal for a free variable.
    dual_coef, gradient = dual.dual_coef[start:stop], dual.gradient[start:stop]
    lower, upper = dual.lower[start:stop], dual.upper[start:stop]
    padded_size = len(dual_coef) + -len(dual_coef) % LANES
    derivatives = np.empty(2 * padded_size, np.float64)
    lane_max_up = lane_negated_min_down = broadcast(-INFEASIBLE_OFFSET)
    free_sums = free_counts = broadcast(0.0)
    for k in range(0, padded_size, LANES):
        remaining = len(dual_coef) - k  # The lanes beyond it get the bounds [0, 0].
        b, g = load_masked(dual_coef, k, remaining), load_masked(gradient, k, remaining)
        up = g + select_if_less(b, 0.0, epsilon, -epsilon)
        up = select_if_less(b, load_masked(upper, k, remaining), up, -INFEASIBLE_OFFSET)
        down = g + select_if_less(broadcast(0.0), b, -epsilon, epsilon)
        down = select_if_less(load_masked(lower, k, remaining), b, down, INFEASIBLE_OFFSET)
        store(derivatives, k, up)
        store(derivatives, padded_size + k, down)
        lane_max_up = maximum(lane_max_up, up)
        lane_negated_min_down = maximum(lane_negated_min_down, 0.0 - down)
        free_sums = free_sums + select_if_less(up, down, 0.0, up)
        free_counts = free_counts + select_if_less(up, down, 0.0, 1.0)
    max_up, min_down = reduce_max(lane_max_up), -reduce_max(lane_negated_min_down)
    n_free = reduce_sum(free_counts)
    gap = max_up - min_down
    intercept = reduce_sum(free_sums) / n_free if n_free else (max_up + min_down) / 2
    if gap < tol:
        return 0, gap, intercept

    # 2. Score the KKT violations: 1 for the maximal one, -1 for a free variable that is kept.
    up_scores, down_scores = np.empty(padded_size, np.float32), np.empty(padded_size, np.float32)
    clip_radius = _SAMPLING_CLIP_FRACTION * gap if samples_violators else gap
    high, low = intercept + clip_radius, intercept - clip_radius
    # The offset depends on the gap, so that successive samples take different variables.
    jitter_offset = int(math.log(gap) * _FIBONACCI_MULTIPLIER) % LANES if samples_violators else 0
    for k in range(0, padded_size, LANES):
        up, down = load(derivatives, k), load(derivatives, padded_size + k)
        vector_jitter = (k // LANES * _FIBONACCI_MULTIPLIER & 0xFFFF) / 0x10000
        jitter = load(_LANE_JITTER, jitter_offset) + vector_jitter
        scale = (1.0 - (_MAX_JITTER / LANES) * jitter) * (1.0 / gap)
        up_score = select_if_less(up, max_up, select_if_less(up, high, up, high), up) - min_down
        down_score = max_up - select_if_less(broadcast(min_down), down, maximum(down, low), down)
        up_score = maximum(scale * up_score, 0.0)
        down_score = maximum(scale * down_score, 0.0)
        if n_free <= max_free:
            up_score = select_if_less(up, down, up_score, -1.0)
            down_score = select_if_less(up, down, down_score, 0.0)
        store(up_scores, k, to_float32(up_score))
        store(down_scores, k, to_float32(down_score))

    # 3. Collect the variables whose score is negative or exceeds the threshold of its direction.
    if n_free > max_free:
        n_violators = max(n_violators, max_free // 2)  # Use the capacity reserved for free ones.
    up_threshold = _find_threshold(up_scores, n_violators)
    down_threshold = _find_threshold(down_scores, n_violators)
    size = 0
    for k in range(0, padded_size, LANES):
        mask = compare_greater(load(up_scores, k), up_threshold)
        mask |= compare_greater(0.0 - load(up_scores, k), 0.0)
        mask |= compare_greater(load(down_scores, k), down_threshold)
        while mask and size < len(selected):
            selected[size] = start + k + count_set_bits(~mask & (mask - 1))  # The lowest set bit.
            mask &= mask - 1
            size += 1
    return size, gap, intercept


@compile_entry_point
def select_block(
    dual: Dual,
    has_two_equalities: bool,
    epsilon: float,
    tol: float,
    n_violators: int,
    max_free: int,
    samples_violators: bool,
    selected: Int64Array,
) -> tuple[int, float, float]:
    """Write the indices of the free variables and of the worst KKT violators to `selected`.

    With two equality constraints, each gets half of the block. Their targets are shifted in
    opposite directions until both give the same intercept; the total shift is the Lagrange
    multiplier of the second constraint.

    Args:
        n_violators: The number of violators to select in each direction.
        max_free: If more variables are free, they are ranked by violation like the others.
        samples_violators: Select the maximal violators and a uniform sample of all clear
            violators. In a large dual the worst violators are neighbouring points, and few of them
            can move.

    Returns:
        The size of the block, which is 0 if the gap is below `tol`; the KKT gap; and the
        intercept, which is the mean derivative of the free variables, or else the gap's midpoint.
    """
    n_variables = len(dual.dual_coef)
    if not has_two_equalities:
        return _select_in_range(
            dual, 0, n_variables, epsilon, tol, n_violators, max_free, samples_violators, selected
        )
    n_positive = 0
    while n_positive < n_variables and dual.lower[n_positive] == 0.0:
        n_positive += 1
    # Variables that already meet tol still have to adjust to those of the other constraint.
    options = (
        epsilon,
        _CONSTRAINT_TOL_FACTOR * tol,
        n_violators // 2,
        max_free // 2,
        samples_violators,
    )
    first_size, first_gap, first_intercept = _select_in_range(
        dual, 0, n_positive, *options, selected
    )
    second_size, second_gap, second_intercept = _select_in_range(
        dual, n_positive, n_variables, *options, selected[first_size:]
    )
    for k in range(n_variables):
        if k < n_positive:
            shift = (second_intercept - first_intercept) / 2
        else:
            shift = (first_intercept - second_intercept) / 2
        dual.targets[k] += shift
        dual.gradient[k] += shift
    gap = max(first_gap, second_gap)
    size = first_size + second_size if gap >= tol else 0
    return size, gap, (first_intercept + second_intercept) / 2
