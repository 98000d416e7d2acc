import numpy as np
import pytest
from numpy.testing import assert_allclose

from optuna_nrga.optimization import operators


@pytest.mark.parametrize(
    ("first", "second", "children"),
    [
        (0.4, 0.6, (0.3, 0.7)),
        (0.6, 0.4, (0.3, 0.7)),
        (0.1, 0.5, (0.0, 0.7)),
        (0.5, 0.9, (0.3, 1.0)),
    ],
)
def test_end_point_crossover_returns_clipped_bounds(first, second, children):
    assert_allclose(
        operators.apply_end_point_crossover(np.array(first), np.array(second)), children
    )


def test_blend_crossover_interpolates_between_end_points():
    children = operators.apply_blend_crossover(np.array(0.4), np.array(0.6), np.array([0, 0.25, 1]))
    assert_allclose(children, [0.3, 0.4, 0.7])


@pytest.mark.parametrize(
    ("fitness", "shift", "expected"),
    [
        ([0.9, 0.6, 0.5], False, [0.45, 0.3, 0.25]),
        ([0.9, 0.6, 0.5], True, [0.8, 0.2, 0.0]),
        ([-1.0, 0.0, 2.0], False, [0.0, 0.25, 0.75]),
        ([-2.0, -2.0], False, [0.5, 0.5]),
    ],
)
def test_selection_probabilities_are_proportional_to_fitness(fitness, shift, expected):
    assert_allclose(
        operators.compute_selection_probabilities(np.array(fitness), shift=shift), expected
    )


def test_roulette_never_selects_zero_probability_member():
    indices = operators.select_by_roulette(
        np.array([0.0, 0.25, 0.75]), np.array([0.0, 0.24, 0.26, 0.999])
    )
    assert indices.tolist() == [1, 1, 2, 2]


def test_mutation_resamples_uniformly():
    is_mutated = np.arange(100_000) % 20 == 0
    genes = operators.mutate_genes(np.full(100_000, 0.5), is_mutated, np.random.default_rng(0))
    resampled = genes[genes != 0.5]
    assert len(resampled) == pytest.approx(5000, rel=0.05)
    assert_allclose(np.quantile(resampled, [0.1, 0.9]), [0.1, 0.9], atol=0.02)
