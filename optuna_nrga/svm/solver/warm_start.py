"""Feasible initial points for a fit, constructed from earlier solutions where there are any."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.svm.formulation import Penalties
from optuna_nrga.svm.solver._compiled.records import Dual, Solution
from optuna_nrga.svm.solver.problem import Problem

_MAX_LOG_C_DISTANCE = math.log(64)  # A more distant solution is no better than a cold start.
_EPSILON_NU_WEIGHT = 4.0  # The weight of a relative change in epsilon or nu against one in log C.
_BOUND_FRACTION = 1 - 1e-13  # A variable above this fraction of its bound is off it by rounding.
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples modulo 1 are a low-discrepancy sequence.


class CachedSolution(NamedTuple):
    """A solution that is kept as a warm start.

    Attributes:
        min_C: The smallest C whose bounds contain each dual's coefficients, shape (n_duals,).
    """

    penalties: Penalties
    solution: Solution
    min_C: Array


class CrossFoldWarmStart(NamedTuple):
    """The solution for the same parameters on other rows: a subsample, or another fold.

    Most of its variables at a bound stay there, so a fit moves far fewer than from a cold start.

    Attributes:
        rows: The row of X for each column of `dual_coef`, or -1 if X does not contain it.
    """

    rows: Array
    dual_coef: Array

    def map_to_problem(self, problem: Problem) -> Array:
        """Return `dual_coef` in the layout of `problem`. It may violate the constraints."""
        dual_coef = np.zeros(problem.shape)
        if len(self.dual_coef) == len(dual_coef):  # Otherwise the two have different classes.
            shared_columns = np.flatnonzero(np.isin(self.rows, problem.order))
            points = problem.matrix.rows.inverse_order[self.rows[shared_columns]]
            dual_coef[:, points] = self.dual_coef[:, shared_columns]
        return dual_coef


def make_initial_solution(
    problem: Problem, cached_solutions: Sequence[CachedSolution], penalties: Penalties
) -> Solution:
    """Return an initial point within the bounds, from the cached solutions nearest to `penalties`.

    `kernel_dot_coef` is linear in `dual_coef`, so this needs no kernel values.
    """
    C = penalties.C
    below = _find_nearest([item for item in cached_solutions if item.penalties.C <= C], penalties)
    above = _find_nearest([item for item in cached_solutions if item.penalties.C > C], penalties)
    if below and above:
        # The solution is piecewise linear in C, so interpolation approximates it well.
        low, high = below.solution, above.solution
        weight = (C - low.C) / (high.C - low.C)
        dual_coef = (1 - weight) * low.dual_coef + weight * high.dual_coef
        kernel_dot_coef = (1 - weight) * low.kernel_dot_coef + weight * high.kernel_dot_coef
    elif nearest := below or above:
        # A dual with no variable at its bound has the same solution for every C >= min_C.
        needs_scaling = nearest.min_C >= min(_BOUND_FRACTION * nearest.solution.C, C)
        scales = problem.broadcast_to_variables(C / np.where(needs_scaling, nearest.min_C, C))
        dual_coef = scales * nearest.solution.dual_coef
        kernel_dot_coef = scales * nearest.solution.kernel_dot_coef
    else:
        return Solution(C, penalties.epsilon, np.zeros(problem.shape), np.zeros(problem.shape))
    bounds = C * problem.duals.upper
    is_at_bound = np.abs(dual_coef) > _BOUND_FRACTION * bounds
    np.copysign(bounds, dual_coef, out=dual_coef, where=is_at_bound)
    return Solution(C, penalties.epsilon, dual_coef, kernel_dot_coef)


def _find_nearest(
    candidates: Sequence[CachedSolution], penalties: Penalties
) -> CachedSolution | None:
    """Return the candidate nearest to `penalties`, among those within `_MAX_LOG_C_DISTANCE`."""
    nearest = None
    min_distance = math.inf
    epsilon_or_nu = penalties.epsilon + penalties.nu  # At least one of the two is 0.
    for candidate in candidates:
        log_C_distance = abs(math.log(candidate.penalties.C / penalties.C))
        candidate_epsilon_or_nu = candidate.penalties.epsilon + candidate.penalties.nu
        difference = abs(candidate_epsilon_or_nu - epsilon_or_nu)
        scale = (candidate_epsilon_or_nu + epsilon_or_nu) or 1.0
        distance = log_C_distance + _EPSILON_NU_WEIGHT * difference / scale
        if log_C_distance <= _MAX_LOG_C_DISTANCE and distance < min_distance:
            nearest = candidate
            min_distance = distance
    return nearest


def enforce_nu_sums(problem: Problem, initial: Solution, nu: float, error_scales: Array) -> Array:
    """Return a copy of `initial.dual_coef` that meets the equality constraints for `nu`.

    Variables are moved to their bound or to zero, in order of their gradient. A cold start has no
    gradient, so it takes a uniform sample. That sample avoids outliers, whose large kernel values
    would destroy the precision of the gradient.
    """
    duals = problem.duals
    dual_coef = initial.dual_coef.copy()
    is_warm_start = dual_coef.any()
    coef_rows = np.arange(len(dual_coef))[:, None]
    required_sums = problem.broadcast_to_variables(initial.C * nu * problem.sums_per_nu)
    for class_code, (start, stop) in enumerate(itertools.pairwise(duals.class_starts)):
        # Each row of these arrays is one dual of the class: shape (n_classes - 1, class_size).
        points = slice(start, stop)
        signs = np.where(coef_rows < class_code, -1.0, 1.0)
        abs_coef = abs(dual_coef[:, points])
        deficits = required_sums[:, points][:, :1] - abs_coef.sum(axis=1, keepdims=True)
        if is_warm_start:
            gradients = duals.targets[points] - signs * initial.kernel_dot_coef[:, points]
            priorities = np.sign(deficits) * gradients
        else:
            uniform_sequence = np.arange(1, 1 + stop - start) * _INVERSE_GOLDEN_RATIO % 1
            priorities = (uniform_sequence / error_scales[points])[None]
        order = coef_rows, np.argsort(-priorities, axis=1)
        extremes = np.where(deficits > 0, initial.C * duals.upper[points], 0.0)[order]
        max_changes = abs(extremes - abs_coef[order])
        remaining_deficits = abs(deficits) - (max_changes.cumsum(axis=1) - max_changes)
        partly_moved = abs_coef[order] + np.sign(deficits) * remaining_deficits.clip(0)
        abs_coef[order] = np.where(remaining_deficits >= max_changes, extremes, partly_moved)
        dual_coef[:, points] = signs * abs_coef
    return dual_coef


def make_feasible_coef(dual: Dual) -> Array:
    """Return `dual.dual_coef` clipped to its bounds, with variables zeroed until it sums to 0."""
    dual_coef = dual.dual_coef.clip(dual.lower, dual.upper)
    excess_sign, excess = np.sign(dual_coef.sum()), abs(dual_coef.sum())
    reducible = np.flatnonzero(excess_sign * dual_coef > 0)
    reducible = reducible[np.argsort(reducible * _INVERSE_GOLDEN_RATIO % 1)]
    abs_coef = abs(dual_coef[reducible])
    dual_coef[reducible] = excess_sign * (abs_coef.cumsum() - excess).clip(0, abs_coef)
    return dual_coef
