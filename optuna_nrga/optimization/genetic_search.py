"""The real-valued genetic algorithm that maximises an acquisition function, at either level."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.optimization import operators
from optuna_nrga.optimization.search_space import SearchSpace

CHILD_COUNT = 64
IMMIGRANT_SHARE = 0.25  # Of the first generation. Random points keep every region within reach.
MAX_MUTATION_SIGMA = 0.3  # Of a range. Most children move far less.
_MAX_BOUND_MARGIN = 0.01


class GeneticSettings(NamedTuple):
    """`mutation_prob` is the probability that a gene is redrawn over its whole range."""

    parent_count: int
    generation_count: int
    crossover_prob: float
    mutation_prob: float


def breed_children(
    parents: Array,
    space: SearchSpace,
    settings: GeneticSettings,
    immigrant_count: int,
    rng: np.random.Generator,
) -> Array:
    """Return shape (CHILD_COUNT, n_dims) from `parents` (n, n_dims), which are sorted best first.

    The first `immigrant_count` children are random.
    """
    shape = CHILD_COUNT, len(space)
    # Roulette selection on rank: raw accuracies of 0.95 and 0.96 would get almost equal shares.
    probabilities = operators.compute_selection_probabilities(1 / np.arange(1.0, len(parents) + 1))
    selected = operators.select_by_roulette(probabilities, rng.random((2, CHILD_COUNT)))
    first, second = operators.fill_missing_genes(*parents[selected])

    # Numbers are blended, and a category is inherited from either parent.
    blend_draws, mutation_draws = rng.random((2, *shape))
    crossover_draws, sigma_draws = rng.random((2, CHILD_COUNT, 1))
    blended = operators.apply_blend_crossover(first, second, blend_draws)
    crossed = np.where(space.is_categorical, np.where(blend_draws < 0.5, first, second), blended)
    children = np.where(crossover_draws < settings.crossover_prob, crossed, first)

    steps = MAX_MUTATION_SIGMA * sigma_draws**2 * rng.standard_normal(shape)
    # A child beyond a bound lands at a random distance from it. Otherwise workers that decide
    # simultaneously would choose the same corner.
    margins = _MAX_BOUND_MARGIN * rng.random(shape) ** 2
    children = (children + steps * ~space.is_categorical).clip(margins, 1 - margins)
    # A category has no neighbouring value, so about one per child is redrawn.
    category_prob = 1 / (1 + space.is_categorical.sum())
    redraw_probs = settings.mutation_prob + category_prob * space.is_categorical
    is_redrawn = mutation_draws < redraw_probs
    is_redrawn[:immigrant_count] = True
    return space.snap(operators.mutate_genes(children, is_redrawn, rng))


def evolve_points(
    evaluate: Callable[[Array], Array],
    ranked_points: Array,
    fixed: Array,
    space: SearchSpace,
    settings: GeneticSettings,
    rng: np.random.Generator,
) -> Array:
    """Maximise `evaluate`. Return the children of all generations, best first, shape (m, n_dims).

    Args:
        evaluate: Maps points (m, n_dims) to their values (m,).
        ranked_points: The observed points, best first. They are the first parents.
        fixed: The coordinates that all children have, and NaN for the free ones. Shape (n_dims,).
    """
    parents = ranked_points[: settings.parent_count]
    points, values = np.empty((0, len(space))), np.empty(0)
    for generation in range(settings.generation_count):
        immigrant_count = int(IMMIGRANT_SHARE * CHILD_COUNT) if generation == 0 else 0
        children = breed_children(parents, space, settings, immigrant_count, rng)
        children = np.where(np.isnan(fixed), children, fixed)
        points, values = np.vstack([points, children]), np.append(values, evaluate(children))
        order = np.argsort(-values, kind="stable")
        points, values = points[order], values[order]
        parents = points[: settings.parent_count]
    return points
