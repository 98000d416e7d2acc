"""Selection, crossover and mutation in the unit hypercube."""

import numpy as np

from optuna_nrga._utils import Array


def compute_selection_probabilities(fitness: Array, *, shift: bool = False) -> Array:
    """Return probabilities proportional to `fitness`, shape (n_members,), for roulette selection.

    The minimum is subtracted first if `shift` is true, or if any fitness is not positive.
    """
    if shift or fitness.min() <= 0:
        fitness = fitness - fitness.min()
    total = fitness.sum()
    if total > 0:
        return np.asarray(fitness / total)
    return np.full(len(fitness), 1 / len(fitness))


def select_by_roulette(probabilities: Array, uniform_draws: Array) -> Array:
    """Return the index of the member that each of `uniform_draws`, in [0, 1), selects."""
    indices = np.searchsorted(probabilities.cumsum(), uniform_draws, side="right")
    # The cumulative sum can be below 1 because of rounding.
    return np.asarray(np.minimum(indices, len(probabilities) - 1))


def _compute_crossover_bounds(first: Array, second: Array) -> tuple[Array, Array]:
    """Return `min - d/2` and `max + d/2` for each gene, where d is the parents' distance."""
    half_distance = np.abs(first - second) / 2
    return np.minimum(first, second) - half_distance, np.maximum(first, second) + half_distance


def apply_end_point_crossover(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the two children `min - d/2` and `max + d/2`, clipped to [0, 1]."""
    low, high = _compute_crossover_bounds(first, second)
    return np.maximum(low, 0.0), np.minimum(high, 1.0)


def apply_blend_crossover(first: Array, second: Array, uniform_draws: Array) -> Array:
    """Return a child between `min - d/2` and `max + d/2` (BLX-0.5), clipped to [0, 1]."""
    low, high = _compute_crossover_bounds(first, second)
    return np.asarray(low + uniform_draws * (high - low)).clip(0.0, 1.0)


def mutate_genes(genes: Array, is_mutated: Array, rng: np.random.Generator) -> Array:
    """Resample, uniformly in [0, 1), the genes that `is_mutated` selects and those that are NaN."""
    return np.where(is_mutated | np.isnan(genes), rng.random(genes.shape), genes)


def fill_missing_genes(first: Array, second: Array) -> tuple[Array, Array]:
    """Replace the NaN genes of each parent with those of the other parent."""
    return np.where(np.isnan(first), second, first), np.where(np.isnan(second), first, second)
