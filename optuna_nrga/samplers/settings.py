"""The arguments of `NRGASampler`, as its strategies read them."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from optuna_nrga.optimization import GeneticSettings, OptimizerSettings
from optuna_nrga.samplers.param_names import get_default_inner_names

_DEFAULT_PARENT_COUNT = 8
_DEFAULT_INNER_PARENT_COUNT = 4
# Outer, then inner. The inner level has few dimensions, so it converges in fewer generations.
_GENERATION_COUNTS = 3, 2
# A raced search decides after every fit, and a small fit takes no longer than a generation.
_RACED_GENERATION_COUNTS = 2, 1


@dataclass(frozen=True)
class SamplerSettings:
    """See `NRGASampler`. `as_published` selects the generational strategy."""

    inner_params: tuple[str, ...] | None
    population_size: int | None
    inner_population_size: int | None
    n_inner_trials: int | None
    crossover_prob: float
    mutation_prob: float
    seed: int
    as_published: bool = False

    def select_inner_names(self, names: Collection[str]) -> set[str]:
        """Return the inner parameters among `names`."""
        if self.inner_params is None:
            return get_default_inner_names(names) & set(names)
        return set(self.inner_params) & set(names)

    def make_inner_settings(self, seed: int) -> SamplerSettings:
        """Return the settings of an inner study, which has a single level."""
        return replace(self, inner_params=(), population_size=self.inner_population_size, seed=seed)

    def make_optimizer_settings(self, is_raced: bool = False) -> OptimizerSettings:
        outer_count = self.population_size or _DEFAULT_PARENT_COUNT
        inner_count = self.inner_population_size or _DEFAULT_INNER_PARENT_COUNT
        outer_generations, inner_generations = (
            _RACED_GENERATION_COUNTS if is_raced else _GENERATION_COUNTS
        )
        probabilities = self.crossover_prob, self.mutation_prob
        return OptimizerSettings(
            outer=GeneticSettings(outer_count, outer_generations, *probabilities),
            inner=GeneticSettings(inner_count, inner_generations, *probabilities),
        )
