"""The population and the reproduction of the published, generational genetic algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.optimization import operators

ConstrainedLoss = tuple[float, float]
"""The constraint violation and the loss, compared lexicographically. Lower is better."""


class Population:
    """Points in the unit hypercube, in insertion order, with NaN for missing genes.

    Attributes:
        losses: The best result of each member, or `None` if it has no result.
    """

    def __init__(self) -> None:
        self.points: list[Array] = []
        self.losses: list[ConstrainedLoss | None] = []

    def __len__(self) -> int:
        return len(self.points)

    def add_member(self, point: Array) -> int:
        """Append `point` with no result, and return its index."""
        self.points.append(point)
        self.losses.append(None)
        return len(self.points) - 1

    def report_loss(self, index: int, loss: ConstrainedLoss | None) -> None:
        """Store `loss` if it is the best of member `index`. `None` denotes a failed evaluation."""
        self.losses[index] = min(filter(None, (self.losses[index], loss)), default=None)


@dataclass(frozen=True)
class GenerationalOperators:
    """The reproduction settings of one level of the search, outer or inner.

    Attributes:
        unordered: A mask of the categorical genes, shape (n_genes,). Crossover copies these from
            one parent, and never interpolates them.
    """

    population_size: int
    crossover_prob: float
    mutation_prob: float
    unordered: Array

    def make_child(
        self, population: Population, index: int, is_minimizing: bool, seed: Sequence[int]
    ) -> Array:
        """Return member `index` by the published method, from the previous generation.

        Two consecutive members are siblings: they draw the same parents from `seed`. Members that
        have no result yet are excluded from selection.
        """
        generation, index_in_generation = divmod(index, self.population_size)
        pair_index, sibling_index = divmod(index_in_generation, 2)
        rng = np.random.default_rng([*seed, generation, pair_index])
        start = max(generation - 1, 0) * self.population_size
        previous_losses = population.losses[start : generation * self.population_size]
        feasible_losses = {
            member_index: loss[1]
            for member_index, loss in enumerate(previous_losses, start)
            if loss is not None and loss[0] == 0
        }
        if not feasible_losses:
            return np.asarray(rng.random((2, len(self.unordered)))[sibling_index])

        fitness = -np.array(list(feasible_losses.values()))
        probabilities = operators.compute_selection_probabilities(fitness, shift=is_minimizing)
        selected = operators.select_by_roulette(probabilities, rng.random(2))
        first, second = (population.points[i] for i in np.array(list(feasible_losses))[selected])
        parents = np.array(operators.fill_missing_genes(first, second))
        children = parents
        if rng.random() < self.crossover_prob:
            end_points = operators.apply_end_point_crossover(*parents)
            children = np.where(self.unordered, parents, end_points)
        mutated_children = [
            operators.mutate_genes(child, rng.random(len(child)) < self.mutation_prob, rng)
            for child in children
        ]
        return mutated_children[sibling_index]
