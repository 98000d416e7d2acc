"""Warns when the best value of a parameter is at a bound of its range."""

import warnings
from collections import deque
from typing import Any, NamedTuple

from optuna_nrga._utils import Array
from optuna_nrga.model_selection.param_space.space import SearchSpace
from optuna_nrga.model_selection.trial_record import compute_standard_error
from optuna_nrga.samplers import ParamTransform, is_nu

_AT_BOUND_DISTANCE = 0.05  # A value within this fraction of the range from a bound is at the bound.
_INTERIOR_DISTANCE = 0.2  # The best score is compared with those at least this far from the bound.
_MIN_RELATIVE_IMPROVEMENT = 0.002  # As a fraction of the best score.
_MIN_VALUE_COUNT = 4  # A discrete range with fewer values is not checked.
_MAX_OBSERVATION_COUNT = 1000
_MIN_OBSERVATION_COUNT = 80  # With fewer, a best value at a bound is likely to be temporary.


class _Observation(NamedTuple):
    """One evaluation. If it was pruned, `mean_score` is an estimate and `fold_scores` is `None`."""

    mean_score: float
    params: dict[str, Any]
    fold_scores: Array | None


class BoundMonitor:
    """Collects converged evaluations, and warns at most once for each parameter."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._observations: deque[_Observation] = deque(maxlen=_MAX_OBSERVATION_COUNT)
        self._reported_names: set[str] = set()

    def add_observation(
        self, mean_score: float, params: dict[str, Any], fold_scores: Array | None
    ) -> None:
        self._observations.append(_Observation(mean_score, params, fold_scores))

    def check_bounds_during_study(self) -> None:
        """Check the bounds after a trial, since an objective is not notified when a study ends."""
        if _MIN_OBSERVATION_COUNT <= len(self._observations) < _MAX_OBSERVATION_COUNT:
            self.check_bounds()

    def check_bounds(self) -> None:
        """Warn about each parameter whose score is significantly better at a bound than inside."""
        observations = list(self._observations)  # Other threads can append during the check.
        completed = [entry for entry in observations if entry.fold_scores is not None]
        if not completed:
            return
        best = max(completed, key=lambda entry: entry.mean_score)
        min_improvement = _compute_min_improvement(best)

        for name, distribution in self._space.get_distributions(best.params).items():
            transform = ParamTransform(distribution)
            is_range = not hasattr(distribution, "choices")
            if name in self._reported_names or not is_range:
                continue
            if transform.value_count < _MIN_VALUE_COUNT:
                continue
            bound = _find_extensible_bound(transform, best.params[name])
            if bound is None or (is_nu(name) and bound == 1):
                continue
            interior_scores = [
                entry.mean_score
                for entry in observations
                if self._space.has_same_range(name, entry.params, best.params)
                and _compute_distance(transform, entry.params[name], bound) >= _INTERIOR_DISTANCE
            ]
            if interior_scores and best.mean_score - max(interior_scores) > min_improvement:
                self._reported_names.add(name)
                low, high = _extend_range(transform, bound)
                warnings.warn(
                    f"The best {name} is at a bound of its range [{transform.low:.3g}, "
                    f"{transform.high:.3g}], and the score is still improving there. "
                    f"Try [{low:.3g}, {high:.3g}].",
                    stacklevel=3,
                )


def _compute_min_improvement(best: _Observation) -> float:
    """Return the smallest significant improvement. Less than one standard error is a plateau."""
    standard_error = 0.0
    if best.fold_scores is not None and len(best.fold_scores) > 1:
        standard_error = compute_standard_error(best.fold_scores)
    return max(standard_error, _MIN_RELATIVE_IMPROVEMENT * abs(best.mean_score))


def _find_extensible_bound(transform: ParamTransform, value: float) -> float | None:
    """Return the bound that `value` is at, unless no valid values lie beyond that bound."""
    for bound in (transform.low, transform.high):
        if _compute_distance(transform, value, bound) <= _AT_BOUND_DISTANCE:
            is_min_count = bound == 1 and transform.step == 1 and transform.low == 1
            return None if bound == 0 or is_min_count else bound
    return None


def _compute_distance(transform: ParamTransform, value: float, bound: float) -> float:
    """Return the distance from `value` to `bound` as a fraction of the range."""
    return abs(transform.normalize(value) - transform.normalize(bound))


def _extend_range(transform: ParamTransform, bound: float) -> tuple[float, float]:
    """Return the range extended beyond `bound`."""
    low, high = transform.low, transform.high
    width = high - low
    if bound == high:
        return low, (high * 100 if transform.log else high + width)
    if low < 0:
        return low - width, high
    return (1 if transform.step == 1 else low / 100), high
