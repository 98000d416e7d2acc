"""The method as published: a generational genetic algorithm at each level."""

import hashlib
import zlib
from dataclasses import dataclass, field

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection

from optuna_nrga.optimization import ConstrainedLoss, GenerationalOperators, Population
from optuna_nrga.samplers.history import History, InnerContext, TrialResult
from optuna_nrga.samplers.settings import SamplerSettings
from optuna_nrga.samplers.transform import InternalParams, ParamTransform, SearchSpaceTransform


@dataclass
class _InnerRun:
    """The trials of a flat study that share one member of the outer population."""

    outer_index: int
    population: Population = field(default_factory=Population)


class GenerationalStrategy:
    """Arranges the trials of a study as populations, and breeds their next member."""

    def __init__(
        self, settings: SamplerSettings, history: History, context: InnerContext | None
    ) -> None:
        if len(history.directions) > 1:
            raise ValueError(
                "NRGASampler.paper() supports one objective, but study.directions has "
                f"{len(history.directions)}."
            )
        self._settings, self._history = settings, history
        self._run_length = settings.n_inner_trials or 1
        self._space: dict[str, BaseDistribution] | None = None
        if context:
            # The choices of a categorical parameter can differ between inner studies.
            excluded = {*context.outer_params, *history.fixed_names}
            for name, distribution in context.space.items():
                if name not in excluded and not hasattr(distribution, "choices"):
                    history.add_distribution(name, distribution)

    def sample_relative(self, number: int, enqueued: InternalParams) -> InternalParams:
        self._update_populations()
        previous_number = self._history.advance_worker(number)
        if not self._space:
            return {}
        if not self._inner_transform:
            return self._breed_outer(number)
        outer_params = self._find_open_outer_params(previous_number) or self._breed_outer(number)
        return outer_params | self._breed_inner(number, outer_params)

    def sample_independent(
        self, number: int, params: InternalParams, name: str, distribution: BaseDistribution
    ) -> float:
        """Return a uniform draw that depends only on the seed, `number` and `name`."""
        key = self._settings.seed, number, 1 + zlib.crc32(name.encode())
        bit_generator = np.random.PCG64(0)
        state = bit_generator.state
        state["state"]["state"] = int.from_bytes(
            hashlib.blake2s(repr(key).encode(), digest_size=16).digest()
        )
        bit_generator.state = state
        return ParamTransform(distribution).denormalize(np.random.Generator(bit_generator).random())

    def _update_populations(self) -> None:
        history = self._history
        if history.space != self._space:
            self._space = space = dict(history.space)
            inner_names = self._settings.select_inner_names(history.param_names) & set(space)
            if history.is_nested or len(inner_names) == len(space):
                inner_names = set()  # The search is then a single-level genetic algorithm.
            self._outer_transform = SearchSpaceTransform(
                {name: space[name] for name in space if name not in inner_names}
            )
            self._inner_transform = SearchSpaceTransform(
                {name: space[name] for name in space if name in inner_names}
            )
            self._outer_population = Population()
            self._latest_runs: dict[frozenset[tuple[str, float]], _InnerRun] = {}
            self._result_count = 0
        for result in history.results[self._result_count :]:
            self._add_result(result)
        self._result_count = len(history.results)

    def _add_result(self, result: TrialResult) -> None:
        outer_params = self._outer_transform.select_params(result.params)
        inner_params = self._inner_transform.select_params(result.params)
        loss = _get_constrained_loss(result)
        run = self._find_open_run(outer_params) if inner_params else None
        if run is None:
            outer_point = self._outer_transform.encode(outer_params)
            run = _InnerRun(self._outer_population.add_member(outer_point))
        if inner_params:
            self._latest_runs[frozenset(outer_params.items())] = run
            inner_index = run.population.add_member(self._inner_transform.encode(inner_params))
            run.population.report_loss(inner_index, loss)
        self._outer_population.report_loss(run.outer_index, loss)

    def _find_open_run(self, outer_params: InternalParams) -> _InnerRun | None:
        """Return the latest run at `outer_params`, unless it has had all its trials."""
        run = self._latest_runs.get(frozenset(outer_params.items()))
        return run if run and len(run.population) < self._run_length else None

    def _find_running(self, outer_params: InternalParams) -> list[InternalParams]:
        running = self._history.running.values()
        select_outer = self._outer_transform.select_params
        return [params for params in running if select_outer(params) == outer_params]

    def _find_open_outer_params(self, previous_number: int) -> InternalParams | None:
        """Return the outer parameters of this worker's previous trial, if their run goes on."""
        result = self._history.finished.get(previous_number)
        params = result.params if result else self._history.running.get(previous_number, {})
        if not self._inner_transform.select_params(params):
            return None
        outer_params = self._outer_transform.select_params(params)
        run = self._find_open_run(outer_params)
        trial_count = (len(run.population) if run else 0) + len(self._find_running(outer_params))
        return outer_params if 0 < trial_count < self._run_length else None

    def _breed_outer(self, number: int) -> InternalParams:
        running = self._history.running
        running_outer = map(self._outer_transform.select_params, running.values())
        started = {frozenset(params.items()): params for params in running_outer if params}
        new_run_count = sum(not self._find_open_run(params) for params in started.values())
        # Workers that started earlier, and have not stored a parameter yet.
        starting_count = sum(other < number and not params for other, params in running.items())
        index = len(self._outer_population) + new_run_count + starting_count
        size = self._settings.population_size
        return self._breed(number, self._outer_transform, self._outer_population, size, index, 0)

    def _breed_inner(self, number: int, outer_params: InternalParams) -> InternalParams:
        transform, run = self._inner_transform, self._find_open_run(outer_params)
        run = run or _InnerRun(len(self._outer_population))
        running = self._find_running(outer_params)
        index = len(run.population) + sum(bool(transform.select_params(other)) for other in running)
        size = self._settings.inner_population_size
        return self._breed(number, transform, run.population, size, index, 1 + run.outer_index)

    def _breed(
        self,
        number: int,
        transform: SearchSpaceTransform,
        population: Population,
        population_size: int | None,
        index: int,
        random_stream: int,
    ) -> InternalParams:
        """Return member `index` of `population`, for trial `number`."""
        assert population_size is not None
        settings = self._settings
        operators = GenerationalOperators(
            population_size, settings.crossover_prob, settings.mutation_prob, transform.unordered
        )
        is_minimizing = self._history.directions[0] == StudyDirection.MINIMIZE
        # Concurrent workers can count the same index, so they differ by trial number.
        seed = settings.seed, random_stream, number if self._history.running else 0
        return transform.decode(operators.make_child(population, index, is_minimizing, seed))


def _get_constrained_loss(result: TrialResult) -> ConstrainedLoss | None:
    (loss,) = result.losses
    if result.is_extrapolated or loss == np.inf:
        return None
    return sum(max(value, 0.0) for value in result.constraints.values()), loss
