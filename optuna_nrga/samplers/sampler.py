"""The Optuna sampler."""

import dataclasses
import threading
import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, Trial, TrialState

from optuna_nrga._utils import TrialScope, get_all_trials, get_enqueued_params, unwrap_sampler
from optuna_nrga.samplers.bayesian import BayesianStrategy
from optuna_nrga.samplers.generational import GenerationalStrategy
from optuna_nrga.samplers.history import History, InnerContext, get_internal_params
from optuna_nrga.samplers.nested_search import NestedSearch, SearchProblem
from optuna_nrga.samplers.settings import SamplerSettings
from optuna_nrga.samplers.transform import InternalParams, ParamTransform, denormalize_value

DEFAULT_INNER_TRIALS = 10
_PUBLISHED_POPULATION_SIZE = 200
_PAPER_INNER_GENERATIONS = 5
_MIN_TRIALS_TO_WARN = 10  # Finished trials before a possibly conditional name counts as missing.
_PICKLED_SETTINGS = (
    "population_size",
    "inner_population_size",
    "crossover_prob",
    "mutation_prob",
    "seed",
    "as_published",
)


class Strategy(Protocol):
    """Chooses the parameters of one study's trials, in Optuna's internal representation."""

    def sample_relative(self, number: int, enqueued: InternalParams) -> InternalParams:
        """Return a value for each known parameter of trial `number`. It will keep `enqueued`."""

    def sample_independent(
        self, number: int, params: InternalParams, name: str, distribution: BaseDistribution
    ) -> float:
        """Return a value of `distribution` for trial `number`, which already has `params`."""


class NRGASampler(BaseSampler):
    """Bayesian optimization whose acquisition function two nested genetic algorithms maximise.

    The outer algorithm may change any parameter. The inner one keeps those of an expensive stage,
    such as an SVM's gamma, and evolves the inexpensive ones, such as C. The sampler follows the
    inner one while its expected improvement is nearly as high, so that the objective can reuse that
    stage. It supports conditional spaces, several objectives, constraints, pruners and batches.

    Example:
        >>> import optuna
        >>> from optuna_nrga import NRGASampler
        >>> def objective(trial):
        ...     gamma = trial.suggest_float("gamma", 0, 1)
        ...     return (gamma - 0.3) ** 2 + (trial.suggest_float("C", 0, 1) - 0.6) ** 2
        >>> study = optuna.create_study(sampler=NRGASampler(seed=0))
        >>> study.optimize(objective, n_trials=100)
        >>> study.best_value < 0.01
        True

    Args:
        inner_params: The inner parameters. The default is each name that is `C` or ends in `_C` or
            `_c`, with the `epsilon` of the same estimator, and each name that is `nu` or ends in
            `_nu`. With `()`, every trial may change every parameter.
        population_size: The number of parents in the outer algorithm, by default 8. In a flat or
            `nested` study it is also the number of initial outer points. By default, the first 5
            trials are initial ones.
        inner_population_size: The number of parents in the inner algorithm, by default 4.
        n_inner_trials: A fixed number of evaluations per outer point. By default the acquisition
            function decides, except in `nested`, which runs 10.
        crossover_prob: The probability that crossover is applied to two parents.
        mutation_prob: The probability that a gene is resampled uniformly from its range.
        seed: With a seed, a trial depends only on its number and on the preceding trials.
    """

    __module__ = "optuna_nrga"  # Pickles refer to the class by its public path.

    _evaluation_history: History | None
    _has_warned: bool

    def __init__(
        self,
        *,
        inner_params: Sequence[str] | None = None,
        population_size: int | None = None,
        inner_population_size: int | None = None,
        n_inner_trials: int | None = None,
        crossover_prob: float = 0.9,
        mutation_prob: float = 0.05,
        seed: int | None = None,
    ) -> None:
        if isinstance(inner_params, str):
            raise TypeError(f"inner_params must be a list of names, such as [{inner_params!r}].")
        check_count("population_size", population_size, 2)
        check_count("inner_population_size", inner_population_size, 2)
        check_count("n_inner_trials", n_inner_trials, 1)
        check_count("seed", seed, 0)
        for name, value in (("crossover_prob", crossover_prob), ("mutation_prob", mutation_prob)):
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {value!r}.")
        if seed is None:
            seed = int(np.random.default_rng().integers(2**32))
        self.settings = SamplerSettings(
            None if inner_params is None else tuple(inner_params),
            population_size,
            inner_population_size,
            n_inner_trials,
            crossover_prob,
            mutation_prob,
            int(seed),
        )
        self._reset_runtime_state()

    @classmethod
    def paper(cls, **overrides: Any) -> NRGASampler:
        """Return a sampler with the published method. `overrides` are constructor arguments.

        The method is generational, with roulette selection on raw fitness, end-point crossover and
        populations of 200. The paper has no stopping rule, so an inner search runs 5 generations.
        """
        for name in ("population_size", "inner_population_size"):
            if overrides.get(name) is None:
                overrides[name] = _PUBLISHED_POPULATION_SIZE
        if overrides.get("n_inner_trials") is None:
            overrides["n_inner_trials"] = (
                _PAPER_INNER_GENERATIONS * overrides["inner_population_size"]
            )
        sampler = cls(**overrides)
        sampler.settings = dataclasses.replace(sampler.settings, as_published=True)
        return sampler

    @property
    def inner_params(self) -> tuple[str, ...] | None:
        return self.settings.inner_params

    @property
    def n_inner_trials(self) -> int | None:
        return self.settings.n_inner_trials

    def __getstate__(self) -> dict[str, Any]:
        # These keys are the pickle format, and must stay compatible with earlier releases.
        return {
            "inner_params": self.inner_params,
            "n_inner_trials": self.n_inner_trials,
            "_settings": {name: getattr(self.settings, name) for name in _PICKLED_SETTINGS},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.settings = SamplerSettings(
            inner_params=state["inner_params"],
            n_inner_trials=state["n_inner_trials"],
            **{name: state["_settings"][name] for name in _PICKLED_SETTINGS},
        )
        self._reset_runtime_state()

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        if (study.study_name, trial.number) in self._outer_coordinates:
            return {}  # The objective's ranges depend on its other parameters.
        with self._lock:
            history = self._update_history(study, trial)
            if self.settings.as_published:
                return dict(history.space)
            return {n: d for n, d in history.space.items() if n not in history.disjoint_names}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if (study.study_name, trial.number) in self._outer_coordinates:
            return {}
        enqueued = {
            name: float(search_space[name].to_internal_repr(value))
            for name, value in get_enqueued_params(trial).items()
            if name in search_space
        }
        with self._lock:
            # Optuna infers the search space just before it samples, so this saves a storage read.
            if self._last_read != (study.study_name, trial.number):
                self._update_history(study, trial)
            params = self._strategy.sample_relative(trial.number, enqueued)
        return {
            name: distribution.to_external_repr(params[name])
            for name, distribution in search_space.items()
            if name in params
        }

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        if coordinates := self._outer_coordinates.get((study.study_name, trial.number)):
            return denormalize_value(param_distribution, coordinates.get(param_name, 0.5))
        with self._lock:
            history = self._update_history(study, trial)
            params = get_internal_params(trial, history.fixed_names)
            value = self._strategy.sample_independent(
                trial.number, params, param_name, param_distribution
            )
        return param_distribution.to_external_repr(value)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._scope.enter_trial((study.study_name, trial.number))

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._scope.exit_trial((study.study_name, trial.number))
        self._outer_coordinates.pop((study.study_name, trial.number), None)
        if not self.inner_params or self._has_warned or state != TrialState.COMPLETE:
            return
        with self._lock:
            history = self._update_history(study, trial)
            suggested_names = history.param_names | set(trial.params)
        missing_names = sorted(set(self.inner_params) - suggested_names)
        # Another parameter may be conditional on a discrete one, and appear only in a later trial.
        has_discrete_params = any(
            ParamTransform(distribution).step and not distribution.single()
            for distribution in trial.distributions.values()
        )
        may_appear_later = has_discrete_params and len(history.finished) < _MIN_TRIALS_TO_WARN
        if missing_names and not may_appear_later:
            self._has_warned = True
            warnings.warn(
                f"inner_params contains {missing_names}, which the objective has not suggested. "
                f"The suggested parameters are {sorted(suggested_names)}.",
                stacklevel=2,
            )

    def chooses_outer_params(self, study: Study) -> bool:
        """Return whether `start_search` chooses the outer parameters of `study`."""
        return unwrap_sampler(study.sampler)[0] is self and not self.settings.as_published

    def start_search(self, trial: Trial, problem: SearchProblem) -> NestedSearch:
        """Return the search of an outer trial whose objective can evaluate single folds.

        If this is the study's sampler, `trial` then suggests the outer parameters that it chose.
        """
        chooses_outer = self.chooses_outer_params(trial.study)
        search = NestedSearch(self.settings, problem, trial.number, chooses_outer)
        if chooses_outer:
            key = trial.study.study_name, trial.number
            self._outer_coordinates[key] = search.choose_outer_coordinates()
        return search

    def derive_inner_seed(self, trial: Trial) -> int:
        """Return the seed of the inner study of the outer `trial`."""
        seed_sequence = np.random.SeedSequence([self.settings.seed, trial.number])
        return int(seed_sequence.generate_state(1)[0])

    def create_inner_sampler(self, trial: Trial, evaluations: Sequence[FrozenTrial]) -> NRGASampler:
        """Return the inner sampler of the outer `trial`, warm-started from `evaluations`."""
        outer_params = get_internal_params(trial)
        outer_distributions = trial.distributions
        with self._lock:
            history = self._evaluation_history
            if history is None or not history.is_prefix_of(evaluations):
                history = self._evaluation_history = History(trial.study.directions, ())
            history.read_trials(evaluations)
            space = {name: outer_distributions[name] for name in outer_params} | history.space
            context = InnerContext(outer_params, space, list(history.results))
        sampler = NRGASampler()
        sampler.settings = self.settings.make_inner_settings(self.derive_inner_seed(trial))
        sampler._context = context
        return sampler

    def _reset_runtime_state(self) -> None:
        """Initialize the attributes that are not pickled."""
        self._lock = threading.RLock()
        self._scope = TrialScope()
        self._has_warned = False
        self._context: InnerContext | None = None
        self._history: History | None = None
        self._study_key: tuple[object, ...] = ()
        self._last_read: tuple[str, int] | None = None
        self._evaluation_history = None
        # The choices of the running nested searches, by study name and trial number.
        self._outer_coordinates: dict[tuple[str, int], dict[str, float]] = {}

    def _update_history(self, study: Study, trial: FrozenTrial) -> History:
        """Return the history of `study` without `trial`. The caller must hold the lock."""
        fixed_names = frozenset(unwrap_sampler(study.sampler)[1])
        study_key = (study.study_name, tuple(study.directions), fixed_names)
        trials = get_all_trials(study)
        history = self._history
        if history is None or self._study_key != study_key or not history.is_prefix_of(trials):
            history = History(study.directions, fixed_names)
            strategy_class = (
                GenerationalStrategy if self.settings.as_published else BayesianStrategy
            )
            self._strategy: Strategy = strategy_class(self.settings, history, self._context)
            self._history, self._study_key = history, study_key
        history.read_trials(trials, excluded_number=trial.number)
        self._last_read = study.study_name, trial.number
        return history


def get_inner_level_sampler(study: Study, seed: int) -> NRGASampler:
    """Return the sampler of `study`, or for any other kind a new `NRGASampler` with `seed`."""
    sampler, _ = unwrap_sampler(study.sampler)
    return sampler if isinstance(sampler, NRGASampler) else NRGASampler(seed=seed)


def check_count(name: str, value: object, minimum: int) -> None:
    """Raise `ValueError` unless `value` is `None` or an integer of at least `minimum`."""
    if value is not None and not (isinstance(value, Integral) and int(value) >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
