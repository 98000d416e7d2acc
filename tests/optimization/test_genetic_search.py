import numpy as np
import pytest

from optuna_nrga.optimization import (
    Dimension,
    GeneticSettings,
    SearchSpace,
    genetic_search,
    make_initial_point,
)

LINE = SearchSpace([Dimension()])
PLANE = SearchSpace([Dimension(), Dimension()])
SETTINGS = GeneticSettings(parent_count=4, generation_count=6, crossover_prob=1, mutation_prob=0)


def sample_children(parents, immigrant_count=0):
    """Return the children of 100 seeds on a line, shape (100, CHILD_COUNT)."""
    parents = np.array(parents)[:, None]
    return np.array(
        [
            genetic_search.breed_children(parents, LINE, SETTINGS, immigrant_count, rng)[:, 0]
            for rng in map(np.random.default_rng, range(100))
        ]
    )


def test_children_stay_within_blend_bounds_without_mutation(monkeypatch):
    monkeypatch.setattr(genetic_search, "MAX_MUTATION_SIGMA", 0.0)
    children = sample_children([0.3, 0.5])
    assert 0.2 <= children.min() < 0.21
    assert 0.59 < children.max() <= 0.6 + 1e-12


def test_children_of_one_parent_include_neighbors_and_immigrants():
    children = sample_children([0.05], immigrant_count=16)
    assert 0.3 < np.mean((abs(children - 0.05) < 0.1) & (children != 0.05)) < 0.9
    assert (children.max(axis=1) > 0.7).mean() > 0.95
    assert ((children >= 0) & (children <= 1)).all()


def test_gaussian_mutation_keeps_children_near_single_parent():
    assert 0.01 < np.median(abs(sample_children([0.5]) - 0.5)) < 0.2


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("fixed", "expected"), [([np.nan, np.nan], [0.8, 0.3]), ([0.1, np.nan], [0.1, 0.3])]
)
def test_evolution_finds_the_maximum_over_the_free_coordinates(seed, fixed, expected):
    def evaluate(points):
        return -((points - [0.8, 0.3]) ** 2).sum(axis=1)

    start, rng = np.array([[0.1, 0.9]]), np.random.default_rng(seed)
    points = genetic_search.evolve_points(evaluate, start, np.array(fixed), PLANE, SETTINGS, rng)
    assert points[0] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("size", [3, 6, 9])
def test_initial_design_has_the_center_and_covers_every_stratum(size):
    points = np.array([make_initial_point(PLANE, i, size, [[1], [2]]) for i in range(size)])
    assert points[0].tolist() == [0.5, 0.5]
    for strata in (points[1:] * (size - 1)).astype(int).T:
        assert sorted(strata) == [*range(size - 1)]
