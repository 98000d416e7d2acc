"""One outer trial of an objective that lets the optimizer choose the folds and subsamples too."""

import math
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.optimization import Fidelities, Observations, Optimizer, Request, make_point_key
from optuna_nrga.samplers.settings import SamplerSettings
from optuna_nrga.samplers.transform import SearchSpaceTransform

# The outer parameters are kept while their best request has this fraction of the best request's
# value. It is lower than in a flat study, because new ones also lose the warm starts.
RACED_KEEP_OUTER_FRACTION = 0.5
_MIN_VALUE = 1e-12


class SearchProblem(NamedTuple):
    """The state of a multi-fidelity search at the start of an outer trial.

    Attributes:
        inner_names: The parameters that the objective can change within an outer trial.
        observations: Those of the earlier outer trials.
        pending: Outer points that are running elsewhere, or have failed.
        initial_point: A point that must get a complete evaluation now, such as a default. Where it
            is NaN, it gets random values.
        fixed_for_study: The coordinates that the user has fixed for all trials, or NaN.
        fixed_for_trial: Likewise, also with those that were enqueued for this trial.
    """

    transform: SearchSpaceTransform
    inner_names: Collection[str]
    fidelities: Fidelities
    observations: Observations | None
    pending: Sequence[Array]
    initial_point: Array | None
    fixed_for_study: Array
    fixed_for_trial: Array


class Evaluator(Protocol):
    def __call__(self, request: Request, /) -> tuple[Array, Observations]:
        """Evaluate the fidelities that the point lacks.

        Returns:
            The point, with NaN for its inactive parameters, and every observation that has changed.
        """


class NestedSearch:
    """Asks and tells the optimizer for one outer trial.

    Args:
        chooses_outer: With `False`, another sampler chooses the outer parameters.
    """

    def __init__(
        self, settings: SamplerSettings, problem: SearchProblem, number: int, chooses_outer: bool
    ) -> None:
        self._problem, self.chooses_outer = problem, chooses_outer
        inner_names = settings.select_inner_names(problem.inner_names)
        outer_names = problem.transform.axes.keys() - set(problem.inner_names)
        if misplaced := sorted(outer_names.intersection(settings.inner_params or ())):
            warnings.warn(
                f"inner_params contains {misplaced}, which change the kernel and stay outer.",
                stacklevel=2,
            )
        space = problem.transform.make_search_space(inner_names)
        self._optimizer = Optimizer(
            space, settings.make_optimizer_settings(is_raced=True), problem.fidelities
        )
        if problem.observations:
            self._optimizer.tell(problem.observations)
        self._rng = np.random.default_rng([settings.seed, number])
        self._evaluated: dict[bytes, Array] = {}
        self._next_log_value = -math.inf
        self._first_request: Request | None = None
        if problem.initial_point is not None:
            self._first_request = self._request_random(problem.initial_point)

    def choose_outer_coordinates(self) -> dict[str, float]:
        """Return the coordinate of each parameter of this trial's first request."""
        problem = self._problem
        if self._first_request is None:
            fixed = problem.fixed_for_trial
            self._first_request = self._ask(fixed) or self._request_random(fixed)
        point = np.nan_to_num(self._first_request.point, nan=0.5)
        return dict(zip(problem.transform.axes, point.tolist(), strict=True))

    def run(self, evaluate: Evaluator, shared: Array, min_count: int, max_count: int) -> None:
        """Evaluate points until the termination rule stops, or other outer parameters are better.

        Args:
            shared: The coordinates that all points of this trial have, and NaN for the others.
            min_count: The minimum number of points, unless the space has fewer.
        """
        request = self._first_request or self._ask(shared) or self._request_random(shared)
        request = request._replace(point=np.where(np.isnan(shared), request.point, shared))
        anchor = np.where(self._optimizer.space.is_inner, shared, request.point)
        fixed = self._problem.fixed_for_study if self.chooses_outer and not min_count else anchor
        while True:
            self._evaluate(evaluate, request)
            if len(self._evaluated) < max_count:
                pending = self._problem.pending
                best, inner_best = self._optimizer.ask_nested(self._rng, fixed, anchor, pending)
            else:
                best = inner_best = self._ask_to_resume()
            self._next_log_value = best.log_value if best else -math.inf
            threshold = max(0.0, self._next_log_value + math.log(RACED_KEEP_OUTER_FRACTION))
            if len(self._evaluated) < min_count:
                threshold = -math.inf
            if inner_best is None or inner_best.log_value <= threshold:
                return
            request = inner_best

    def race(self, evaluate: Evaluator, point: Array) -> None:
        """Evaluate another sampler's point, on as many fidelities as it justifies."""
        fixed = np.nan_to_num(point, nan=0.5)
        request = self._ask(fixed) if self._problem.fidelities.allows_pruning else None
        request = request or self._request_all(point)
        while request:
            self._evaluate(evaluate, request)
            request = self._ask(fixed) if request.is_raced else None
            if request and request.log_value <= 0:
                return

    def compute_next_acquisition_value(self) -> float:
        """Return the best acquisition value for another outer trial.

        Below 1 the termination rule stops the search, and 0 means that the space is exhausted.
        """
        if self._next_log_value <= 0:
            request = self._ask(self._problem.fixed_for_study)
            if request is None:
                return 0.0
            self._next_log_value = request.log_value
        return max(math.exp(self._next_log_value), _MIN_VALUE)

    def _ask(self, fixed: Array) -> Request | None:
        if not self._optimizer.observations:
            return None
        return self._optimizer.ask(self._rng, fixed, self._problem.pending)

    def _ask_to_resume(self) -> Request | None:
        """Return the best request among the points that this trial has already begun."""
        if not self._problem.fidelities.allows_pruning:
            return None
        points = np.array([*self._evaluated.values()])
        return self._optimizer.ask_to_resume(self._rng, points)

    def _request_all(self, point: Array) -> Request:
        return Request(point, fidelities=tuple(self._problem.fidelities.order))

    def _request_random(self, fixed: Array) -> Request:
        return self._request_all(next(self._optimizer.space.enumerate_points(fixed, self._rng)))

    def _evaluate(self, evaluate: Evaluator, request: Request) -> None:
        point, observations = evaluate(request)
        self._optimizer.tell(observations)
        self._evaluated[make_point_key(point)] = point
