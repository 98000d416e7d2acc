"""Working set selection."""

import numpy as np
import pytest

from optuna_nrga.svm.solver._compiled.records import Dual
from optuna_nrga.svm.solver._compiled.selection import select_block


def make_dual(dual_coef, gradient, lower, upper):
    size = len(dual_coef)
    return Dual(
        run_starts=np.array([0, size]),
        points=np.arange(size),
        targets=np.zeros(size),
        dual_coef=dual_coef,
        gradient=gradient,
        lower=lower,
        upper=upper,
    )


def select_variables(dual, n_violators, max_free, samples_violators):
    selected = np.empty(1024, np.int64)
    size, _, _ = select_block(
        dual, False, 0.0, 1e-3, n_violators, max_free, samples_violators, selected
    )
    return selected[:size]


def select_with_free_variables(n_free, max_free):
    """Select from a random dual, and assert that the maximal violating pair is included."""
    dual_coef = np.where(np.arange(3000) < n_free, 0.5, 0.0)
    gradient = np.random.default_rng(0).normal(size=3000)
    dual = make_dual(dual_coef, gradient, np.zeros(3000), np.ones(3000))
    selected = select_variables(dual, n_violators=32, max_free=max_free, samples_violators=False)
    assert {gradient.argmax(), gradient[:n_free].argmin()} <= set(selected)
    return selected


def sample_violators(gradient_scale):
    """Select by sampling from 4000 violators whose gradient increases linearly."""
    gradient = gradient_scale * np.linspace(-1, 1, 4000)
    dual = make_dual(np.zeros(4000), gradient, -1.0 * (gradient < 0), 1.0 * (gradient >= 0))
    return select_variables(dual, n_violators=200, max_free=0, samples_violators=True)


def test_block_contains_all_free_variables_up_to_max_free():
    assert set(range(900)) < set(select_with_free_variables(900, max_free=900))


@pytest.mark.parametrize("n_free", [901, 3000])
def test_block_stays_large_when_free_variables_exceed_max_free(n_free):
    assert 600 < len(select_with_free_variables(n_free, max_free=900)) <= 900


def test_sampled_block_is_uniform_and_contains_maximal_violators():
    selected = sample_violators(gradient_scale=1.0)
    assert {0, 3999} <= set(selected)
    bin_counts, _ = np.histogram(selected, 8, (0, 4000))
    assert bin_counts.min() > len(selected) / 12


def test_sampled_block_changes_with_kkt_gap():
    all_selected = set()
    for gradient_scale in np.linspace(1, 2, 20):
        all_selected.update(sample_violators(gradient_scale))
    assert len(all_selected) > 2000  # One sample has at most 400.
