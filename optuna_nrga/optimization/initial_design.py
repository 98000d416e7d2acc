"""The points that start a search: the centre, and then a Latin hypercube sample."""

from collections.abc import Sequence

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.optimization.search_space import Dimension, SearchSpace


def make_initial_point(
    space: SearchSpace, index: int, size: int, seeds: Sequence[Sequence[int]]
) -> Array:
    """Return point `index` of a design of `size` points, shape (n_dims,). Later ones are random.

    Args:
        seeds: One for each dimension, so that a coordinate does not depend on the other dimensions,
            which a define-by-run objective reveals one by one.
    """
    pairs = zip(space.dimensions, seeds, strict=True)
    point = np.array([_make_coordinate(dimension, index, size, seed) for dimension, seed in pairs])
    return np.asarray(space.snap(point[None])[0])


def _make_coordinate(dimension: Dimension, index: int, size: int, seed: Sequence[int]) -> float:
    if index >= size:
        return np.random.default_rng([*seed, index]).random()
    rng = np.random.default_rng(seed)
    if dimension.is_categorical:  # Categories have no centre, and each should occur equally often.
        categories = rng.permutation(int(dimension.value_count))
        category = categories[rng.permutation(size)[index] % len(categories)]
        return float((category + 0.5) / len(categories))
    if index == 0:
        return 0.5
    stratum = rng.permutation(size - 1)[index - 1]
    return float((stratum + rng.random(size)[index]) / (size - 1))
