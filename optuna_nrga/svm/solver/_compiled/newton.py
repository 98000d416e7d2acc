"""A Newton step d on the free variables, which stops at their bounds:

    maximize g'd - d'Hd / 2  subject to  sum(d) = 0,  lower <= dual_coef + d <= upper.

With two equality constraints, d sums to zero on the variables of each. `factor` is a flattened
(size + 3, width) array, where `width` is a multiple of `LANES`. It holds the upper triangle of
[H | g | u | v], where u and v are the indicator vectors of the two constraints. Its last three
rows are padding. All other entries are finite and do not affect the result.
"""

import math

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.svm.solver._compiled.jit import compile_helper
from optuna_nrga.svm.solver._compiled.records import LANES
from optuna_nrga.svm.solver._compiled.simd import broadcast, load, load_scalar, reduce_sum, store

_MAX_VISITED_ELEMENTS = 600_000_000  # Of the factor, per step. It bounds the latency of Ctrl-C.
_BAND_ROWS = 32  # Finished rows that stay in the CPU cache while they update all later rows.


@compile_helper
def estimate_costs(size: int, block_size: int, cost_unit: float) -> tuple[float, float]:
    """Return the cost of one pass over the factor, and of a one-pass step, in `cost_unit`s.

    The coefficients are nanoseconds, fitted to timings on one core. Only their ratios matter.
    """
    pass_cost = size * (15.0 + 0.15 * size)
    factorization_cost = size * (0.005 * size * size + 0.3 * size + 0.1 * block_size + 40.0)
    return pass_cost / cost_unit, (factorization_cost + pass_cost) / cost_unit


@compile_helper
def factorize_cholesky(factor: Array, size: int, width: int) -> bool:
    """Turn [H | v] into [R | R^-T v] with R'R = H. Return `False` unless H is positive definite."""
    for band_start in range(0, size, _BAND_ROWS):
        for panel_start in range(band_start, size, 4):
            first_column = panel_start - panel_start % LANES
            # A panel of four rows stays in registers while the band's rows are subtracted from it.
            for j in range(first_column, width, LANES):
                offset = panel_start * width + j
                row_0 = load(factor, offset)
                row_1 = load(factor, offset + width)
                row_2 = load(factor, offset + 2 * width)
                row_3 = load(factor, offset + 3 * width)
                for k in range(band_start, min(panel_start, band_start + _BAND_ROWS)):
                    row = load(factor, k * width + j)
                    multiplier_offset = k * width + panel_start
                    row_0 = row_0 - load_scalar(factor, multiplier_offset) * row
                    row_1 = row_1 - load_scalar(factor, multiplier_offset + 1) * row
                    row_2 = row_2 - load_scalar(factor, multiplier_offset + 2) * row
                    row_3 = row_3 - load_scalar(factor, multiplier_offset + 3) * row
                store(factor, offset, row_0)
                store(factor, offset + width, row_1)
                store(factor, offset + 2 * width, row_2)
                store(factor, offset + 3 * width, row_3)
            for i in range(panel_start, min(min(panel_start + 4, band_start + _BAND_ROWS), size)):
                pivot = load_scalar(factor, i * width + i)
                for k in range(panel_start, i):
                    multiplier = load_scalar(factor, k * width + i)
                    pivot -= multiplier * multiplier
                if not pivot > 0.0:
                    return False
                scale = 1.0 / math.sqrt(pivot)
                for j in range(first_column, width, LANES):
                    row = load(factor, i * width + j)
                    for k in range(panel_start, i):
                        row = row - load_scalar(factor, k * width + i) * load(factor, k * width + j)
                    store(factor, i * width + j, row * scale)
    return True


@compile_helper
def _orthogonalize_column(factor: Array, size: int, width: int, column: int, basis: int) -> None:
    """Subtract from `column` its projection on the column `basis`, unless that is zero."""
    dot_product = squared_norm = 0.0
    for row_start in range(0, size * width, width):
        value = load_scalar(factor, row_start + basis)
        dot_product += load_scalar(factor, row_start + column) * value
        squared_norm += value * value
    if squared_norm > 0.0:
        for row_start in range(0, size * width, width):
            value = load_scalar(factor, row_start + basis)
            factor[row_start + column] -= dot_product / squared_norm * value


@compile_helper
def take_bounded_step(
    factor: Array,
    size: int,
    width: int,
    dual_coef: Array,
    lower: Array,
    upper: Array,
    has_two_equalities: bool,
) -> int:
    """Update `dual_coef` in place, and return the number of passes over the Cholesky factor.

    This is an active-set method: a variable that reaches its bound is fixed there and removed from
    the factor, and the next pass continues with the others.
    """
    direction = np.empty(width, np.float64)
    removed_row = np.empty(width, np.float64)
    is_fixed = np.empty(width, np.float64)
    # The sum of `direction` and the number of its free entries, for each equality constraint.
    sums, counts = np.empty(2, np.float64), np.empty(2, np.float64)
    for j in range(0, width, LANES):
        store(is_fixed, j, broadcast(0.0))
    max_passes = min(size - 1 - has_two_equalities, _MAX_VISITED_ELEMENTS // (size * size))
    for n_fixed in range(max_passes):
        # 1. Eliminate the Lagrange multipliers, and find the direction by back substitution.
        if has_two_equalities:
            _orthogonalize_column(factor, size, width, size + 2, size + 1)
            _orthogonalize_column(factor, size, width, size, size + 2)
        _orthogonalize_column(factor, size, width, size, size + 1)
        for j in range(0, width, LANES):
            store(direction, j, broadcast(0.0))
        sums[0] = sums[1] = counts[0] = counts[1] = 0.0
        for i in range(size - 1, -1, -1):
            if not is_fixed[i]:
                row_start = i * width
                # The newest entries are loaded as scalars, to avoid a store-forwarding stall.
                vector_start = i - i % LANES + LANES
                products = broadcast(0.0)
                for j in range(vector_start, size, LANES):
                    products = products + load(factor, row_start + j) * load(direction, j)
                value = load_scalar(factor, row_start + size) - reduce_sum(products)
                for j in range(min(vector_start, size) - 1, i, -1):
                    value -= load_scalar(factor, row_start + j) * load_scalar(direction, j)
                direction[i] = value * (1.0 / load_scalar(factor, row_start + i))
                constraint = int(has_two_equalities and lower[i] < 0.0)
                sums[constraint] += direction[i]
                counts[constraint] += 1.0

        # 2. Move along the direction as far as the bounds allow.
        step_length = 1.0
        blocking = -1  # The variable that reaches its bound first.
        for i in range(size):
            if not is_fixed[i]:
                constraint = int(has_two_equalities and lower[i] < 0.0)
                # Rounding error must not violate the equality constraint.
                direction[i] -= sums[constraint] / counts[constraint]
                distance_to_bound = (upper[i] if direction[i] > 0.0 else lower[i]) - dual_coef[i]
                if abs(distance_to_bound) < step_length * abs(direction[i]):
                    step_length = abs(distance_to_bound / direction[i])
                    blocking = i
        for i in range(size):
            dual_coef[i] = min(max(dual_coef[i] + step_length * direction[i], lower[i]), upper[i])
            factor[i * width + size] *= 1.0 - step_length
        if blocking < 0:
            return n_fixed + 1
        dual_coef[blocking] = upper[blocking] if direction[blocking] > 0.0 else lower[blocking]
        is_fixed[blocking] = 1.0

        # 3. Remove the blocking variable: Givens rotations merge its row into the rows below.
        for j in range(blocking - blocking % LANES, width, LANES):
            store(removed_row, j, load(factor, blocking * width + j))
        for i in range(blocking + 1, size):
            if not is_fixed[i]:
                pivot = load_scalar(factor, i * width + i)
                eliminated = load_scalar(removed_row, i)
                inverse_norm = 1.0 / math.sqrt(pivot * pivot + eliminated * eliminated)
                cos, sin = pivot * inverse_norm, eliminated * inverse_norm
                for j in range(i - i % LANES, width, LANES):
                    row, removed = load(factor, i * width + j), load(removed_row, j)
                    store(factor, i * width + j, cos * row + sin * removed)
                    store(removed_row, j, cos * removed - sin * row)
        for column in range(size, size + 3):
            factor[blocking * width + column] = 0.0
    return max_passes
