"""The final step of solving a dual: the float32 error bound, and the intercept."""

import math

import numpy as np

from optuna_nrga.svm.solver._compiled.jit import compile_entry_point, compile_helper
from optuna_nrga.svm.solver._compiled.records import (
    CONVERGED,
    FLOAT32_ERROR,
    IMPRECISE,
    MAX_RELATIVE_ERROR,
    NOT_CONVERGED,
    Dual,
    Float64Array,
)
from optuna_nrga.svm.solver._compiled.selection import select_block

# A distance to a bound below this fraction of the largest variable is rounding error.
_BOUND_TOLERANCE = 1e-12


@compile_helper
def check_precision(dual: Dual, error_scales: Float64Array, intercept: float) -> int:
    """Return the best status that the float32 error bound allows for `dual`.

    The errors of the kernel values are modelled as independent, so they add in quadrature. If
    their sum is not small even relative to the targets, further steps would only fit the errors.
    """
    squared_error = target_sum = decision_sum = 0.0
    has_targets = dual.targets.any()  # A one-class dual has none; its intercept sets the scale.
    for k in range(len(dual.dual_coef)):
        error = dual.dual_coef[k] * error_scales[np.uint64(dual.points[k])]
        target = dual.targets[k]
        target_size = abs(target if has_targets else intercept)
        squared_error += error * error
        target_sum += target_size
        decision_sum += min(abs(target - dual.gradient[k] + intercept), target_size)
    min_sum = FLOAT32_ERROR * math.sqrt(squared_error) * len(dual.dual_coef) / MAX_RELATIVE_ERROR
    if min_sum <= decision_sum:
        return CONVERGED
    return IMPRECISE if min_sum <= target_sum else NOT_CONVERGED


@compile_helper
def _get_nearest_bound(dual: Dual, k: int) -> float:
    """Return the bound of variable `k` or zero, whichever is nearer to its value."""
    bound = dual.upper[k] if dual.dual_coef[k] > 0.0 else dual.lower[k]
    return float(bound if 2.0 * abs(dual.dual_coef[k]) > abs(bound) else 0.0)


@compile_helper
def _compute_intercept_width(dual: Dual, epsilon: float, has_two_equalities: bool) -> float:
    """Return the width of the interval of optimal intercepts, if LIBSVM's choice is arbitrary.

    With no free variable, the KKT conditions only bound the intercept from above and below, and
    LIBSVM takes the midpoint. But if the bounds differ or the sums depend on nu, its rounding
    errors can leave one variable just off its bound, which moves the intercept to an endpoint.
    """
    box_size = dual.upper[0] - dual.lower[0]
    is_exact = not has_two_equalities and dual.targets.any()
    width = 0.0
    for constraint in range(2 if has_two_equalities else 1):
        low, high = -np.inf, np.inf
        for k in range(len(dual.dual_coef)):
            if has_two_equalities and (dual.lower[k] < 0.0) != (constraint == 1):
                continue
            dual_coef, gradient = dual.dual_coef[k], dual.gradient[k]
            is_exact = is_exact and dual.upper[k] - dual.lower[k] == box_size
            if dual_coef < dual.upper[k]:
                low = max(low, gradient + (epsilon if dual_coef < 0.0 else -epsilon))
            if dual_coef > dual.lower[k]:
                high = min(high, gradient + (-epsilon if dual_coef > 0.0 else epsilon))
        width = max(width, high - low)
    return 0.0 if is_exact else width


@compile_entry_point
def finalize_dual(
    dual: Dual,
    error_scales: Float64Array,
    epsilon: float,
    intercept: float,
    has_two_equalities: bool,
) -> tuple[int, float, float, float]:
    """Return the status, intercept, margin and intercept width of a dual that meets `tol`.

    With no free variable, the intercept is the midpoint of an interval. But the rounding error in
    sum(dual_coef) can keep a variable off its bound, which would pin the intercept to an endpoint,
    so such variables are first rounded to their bounds. With two equality constraints, the margin
    is the first target, as `select_block` has shifted it.
    """
    coef_sum = max_coef = distance_to_bounds = 0.0
    for k in range(len(dual.dual_coef)):
        coef_sum += dual.dual_coef[k]
        max_coef = max(max_coef, abs(dual.dual_coef[k]))
        distance_to_bounds += abs(dual.dual_coef[k] - _get_nearest_bound(dual, k))
    # A one-class dual has no targets, and its sum is not constrained to zero.
    sum_error = abs(coef_sum) if dual.targets.any() else 0.0
    if 0.0 < distance_to_bounds <= 2.0 * sum_error + _BOUND_TOLERANCE * max_coef:
        for k in range(len(dual.dual_coef)):
            dual.dual_coef[k] = _get_nearest_bound(dual, k)
        # With an infinite tol nothing is selected, so `dual.points` is not overwritten.
        _, _, intercept = select_block(
            dual, has_two_equalities, epsilon, np.inf, 0, 0, False, dual.points
        )
    intercept_width = _compute_intercept_width(dual, epsilon, has_two_equalities)
    status = check_precision(dual, error_scales, intercept)
    return status, intercept, dual.targets[0], intercept_width
