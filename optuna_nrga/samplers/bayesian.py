"""The default strategy: it tells the optimizer each finished trial, and asks it for the next."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
from optuna.distributions import BaseDistribution

from optuna_nrga._utils import Array
from optuna_nrga.optimization import Observations, Optimizer, PointSet, make_initial_point
from optuna_nrga.samplers.history import History, InnerContext, TrialResult
from optuna_nrga.samplers.settings import SamplerSettings
from optuna_nrga.samplers.transform import (
    Distributions,
    InternalParams,
    ParamTransform,
    SearchSpaceTransform,
)

STARTUP_TRIALS = 5
# The outer parameters are kept while their best child has this fraction of the best child's
# expected improvement. Keeping them lets the objective reuse its expensive stage.
KEEP_OUTER_FRACTION = 0.8


class _Search:
    """An optimizer over fixed distributions, which takes parameters by name.

    Attributes:
        scored: The points that have a finite loss.
        outer_counts: The number of results at each outer point, by `make_outer_key`.
    """

    def __init__(
        self,
        settings: SamplerSettings,
        space: Distributions,
        inner_names: set[str],
        constraint_names: set[str],
    ) -> None:
        self.transform = SearchSpaceTransform(space)
        self.optimizer = Optimizer(
            self.transform.make_search_space(inner_names), settings.make_optimizer_settings()
        )
        self.scored = PointSet()
        self.outer_counts = Counter[frozenset[tuple[str, float]]]()
        self._inner_names, self._constraint_names = inner_names, sorted(constraint_names)

    def make_outer_key(self, params: InternalParams) -> frozenset[tuple[str, float]]:
        return frozenset(item for item in params.items() if item[0] not in self._inner_names)

    def tell(self, results: Sequence[TrialResult]) -> None:
        if not results:
            return
        points = np.array([self.transform.encode(result.params) for result in results])
        losses = np.array([result.losses for result in results])
        names = self._constraint_names
        constraints = [
            [result.constraints.get(name, np.nan) for name in names] for result in results
        ]
        self.optimizer.tell(
            Observations(points, losses, np.array(constraints), np.zeros(len(points)))
        )
        for point in points[np.isfinite(losses[:, 0])]:
            self.scored.add(point)
        self.outer_counts.update(self.make_outer_key(result.params) for result in results)


class BayesianStrategy:
    """Chooses the trials of a flat study, or of one level of a `nested` study.

    A *plan* holds the values that were chosen for a running trial. It also has those that the
    objective has not suggested yet, so that the other trials of a batch avoid them.
    """

    def __init__(
        self, settings: SamplerSettings, history: History, context: InnerContext | None
    ) -> None:
        self._settings, self._history = settings, history
        self._context = context or InnerContext({}, {}, [])
        self._plans: dict[int, InternalParams] = {}
        self._search_key: object = None
        self._told_count = 0

    def sample_relative(self, number: int, enqueued: InternalParams) -> InternalParams:
        history = self._history
        self._plans = {n: plan for n, plan in self._plans.items() if n in history.running}
        previous_number = history.advance_worker(number)
        if not history.space:
            return {}
        finished = history.finished.get(previous_number)
        previous = finished.params if finished else self._get_pending().get(previous_number, {})
        self._plans[number] = self._choose_params(self._update_search(), number, enqueued, previous)
        return self._plans[number]

    def sample_independent(
        self, number: int, params: InternalParams, name: str, distribution: BaseDistribution
    ) -> float:
        """Choose a parameter that is new or has another range, given the trial's other `params`."""
        self._history.add_distribution(name, distribution)
        if self._get_space()[name] == distribution:
            search = self._update_search()
        else:
            search = self._make_search_in_range(name, distribution)
        stream = zlib.crc32(name.encode())
        plan = self._choose_params(
            search, number, params, {}, required_name=name, random_stream=stream
        )
        self._plans[number] = plan
        return plan[name]

    def _get_space(self) -> dict[str, BaseDistribution]:
        fixed_names = self._history.fixed_names
        space = self._context.space | self._history.space
        return {
            name: distribution for name, distribution in space.items() if name not in fixed_names
        }

    def _get_results(self, start: int) -> list[TrialResult]:
        """Return this study's results from index `start`, with the context's outer parameters."""
        outer_params = self._context.outer_params
        results = self._history.results[start:]
        return [result._replace(params=outer_params | result.params) for result in results]

    def _get_pending(self) -> dict[int, InternalParams]:
        running = self._history.running.items()
        return {number: self._plans.get(number, {}) | params for number, params in running}

    def _make_search(self, space: Distributions) -> _Search:
        history = self._history
        inner_names = self._settings.select_inner_names(history.param_names | set(space))
        if history.is_nested or inner_names >= set(space):
            inner_names = set()
        return _Search(self._settings, space, inner_names, history.constraint_names)

    def _update_search(self) -> _Search:
        """Return the search over the whole space, having told it the new results."""
        space, history = self._get_space(), self._history
        key = space, len(history.constraint_names), history.is_nested
        if key != self._search_key:
            self._search, self._search_key, self._told_count = self._make_search(space), key, 0
            self._search.tell(self._context.results)
        self._search.tell(self._get_results(self._told_count))
        self._told_count = len(history.results)
        return self._search

    def _make_search_in_range(self, name: str, distribution: BaseDistribution) -> _Search:
        """Return a search in which `name` has `distribution`, with the results in that range."""
        search = self._make_search(self._get_space() | {name: distribution})
        axis = ParamTransform(distribution)
        results = [*self._context.results, *self._get_results(0)]
        search.tell([r for r in results if axis.low <= r.params.get(name, math.nan) <= axis.high])
        return search

    def _choose_params(
        self,
        search: _Search,
        number: int,
        params: InternalParams,
        previous: InternalParams,
        required_name: str | None = None,
        random_stream: int = 0,
    ) -> InternalParams:
        """Return a value for every parameter of `search`, for trial `number`.

        Args:
            params: The values that the trial already has.
            previous: The parameters of this worker's previous trial.
            required_name: Running trials that lack this parameter do not count as pending.
        """
        transform, outer_params = search.transform, self._context.outer_params
        rng = np.random.default_rng([self._settings.seed, number, random_stream])
        fixed = transform.encode(outer_params | params)
        running = [other for other in self._get_pending().values() if other]
        pending = [
            transform.encode(outer_params | other)
            for other in running
            if required_name is None or required_name in other
        ]
        point = self._ask(search, number, rng, fixed, previous, pending)
        if point is None:
            point = _choose_repeat(search, rng, fixed, pending)
        # A round trip could change the last digits of a value that is kept.
        plan = transform.decode(point)
        kept = transform.encode(previous) == point
        return (
            plan
            | {name: previous[name] for name, is_kept in zip(plan, kept, strict=True) if is_kept}
            | params
        )

    def _ask(
        self,
        search: _Search,
        number: int,
        rng: np.random.Generator,
        fixed: Array,
        previous: InternalParams,
        pending: list[Array],
    ) -> Array | None:
        """Return a point that was not tried, or `None` if there is none."""
        optimizer, is_inner = search.optimizer, search.optimizer.space.is_inner
        anchor = search.transform.encode(previous)
        has_anchor = not np.isnan(anchor[is_inner]).all()
        anchor[is_inner] = np.nan
        index = len(self._context.results) + number
        run_length = self._settings.n_inner_trials if is_inner.any() else None

        if (
            has_anchor
            and run_length
            and self._count_trials_at_outer_point(search, previous) % run_length
        ):
            anchored = np.where(np.isnan(fixed), anchor, fixed)
            point = self._ask_level(search, rng, anchored, pending, index, STARTUP_TRIALS, True)
            if point is not None:
                return point
        startup_count = self._settings.population_size or STARTUP_TRIALS
        if self._settings.population_size:
            index //= run_length or 1
        if run_length or not has_anchor or index < startup_count or not optimizer.observations:
            return self._ask_level(search, rng, fixed, pending, index, startup_count, False)

        best, anchored_best = optimizer.ask_nested(rng, fixed, anchor, pending)
        threshold = best.log_value + math.log(KEEP_OUTER_FRACTION) if best else -math.inf
        request = anchored_best if anchored_best and anchored_best.log_value >= threshold else best
        return request.point if request else None

    def _ask_level(
        self,
        search: _Search,
        rng: np.random.Generator,
        fixed: Array,
        pending: list[Array],
        index: int,
        startup_count: int,
        is_inner: bool,
    ) -> Array | None:
        """Return point `index` of the initial design, or after that the optimizer's choice."""
        optimizer = search.optimizer
        if index < startup_count or not optimizer.observations:
            seeds = [
                (self._settings.seed, zlib.crc32(name.encode())) for name in search.transform.axes
            ]
            point = make_initial_point(optimizer.space, index, startup_count, seeds)
            return optimizer.find_new_point(
                np.where(np.isnan(fixed), point, fixed), rng, fixed, pending
            )
        request = optimizer.ask(rng, fixed, pending, is_inner=is_inner)
        return request.point if request else None

    def _count_trials_at_outer_point(self, search: _Search, params: InternalParams) -> int:
        """Return the number of finished and running trials with the outer values of `params`."""
        key = search.make_outer_key(params)
        running_count = sum(
            search.make_outer_key(other) == key for other in self._get_pending().values()
        )
        return search.outer_counts[key] + running_count


def _choose_repeat(
    search: _Search, rng: np.random.Generator, fixed: Array, pending: list[Array]
) -> Array:
    """Return a point of an exhausted space.

    One that failed comes first, and then one that is running, since its worker may have died.
    """
    running = PointSet(pending)
    points = search.optimizer.space.enumerate_points(fixed, rng)
    return min(points, key=lambda point: (point in search.scored, point in running))
