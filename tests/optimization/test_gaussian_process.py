"""The Gaussian process against scikit-learn's, and the acquisition functions against integrals."""

import numpy as np
import pytest
from scipy import integrate, optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from optuna_nrga.optimization import GaussianProcess, LossWarping, gaussian_process
from optuna_nrga.optimization.acquisition import compute_log_improvement


def make_observations(seed):
    """Return features (40, 3), and targets that depend only on the first feature."""
    rng = np.random.default_rng(seed)
    features = rng.random((40, 3))
    return features, 1.4 * np.sin(12 * features[:, 0]) + 0.05 * rng.standard_normal(40)


@pytest.mark.parametrize("seed", range(3))
def test_posterior_equals_sklearn(seed):
    features, targets = make_observations(seed)
    params = gaussian_process.KernelParams(np.array([0.2, 0.5, 1.0]), 1.3, 0.05)
    kernel = params.signal_variance * kernels.Matern(params.length_scales, nu=2.5)
    reference = GaussianProcessRegressor(kernel, alpha=params.noise_variance, optimizer=None)
    queries = np.random.default_rng(9).random((20, 3))
    expected_mean, expected_deviation = reference.fit(features, targets).predict(queries, True)
    mean, variance = GaussianProcess(features, targets, params).predict(queries)
    assert mean == pytest.approx(expected_mean, abs=1e-4)
    assert variance == pytest.approx(expected_deviation**2, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_fit_shortens_only_the_length_scale_of_the_relevant_feature(seed):
    params = gaussian_process.fit_kernel_params(
        *make_observations(seed), np.arange(3), np.full(3, 0.5)
    )
    assert params.length_scales[0] < 0.4
    assert params.length_scales[1:].min() > 1


def test_likelihood_gradient_equals_finite_differences(monkeypatch):
    errors = []

    def check_and_minimize(function, start, **options):
        point = start + np.linspace(-0.3, 0.4, len(start))
        expected = optimize.approx_fprime(point, lambda x: function(x)[0], 1e-6)
        errors.append(abs(function(point)[1] - expected).max())
        return optimize.minimize(function, start, **options)

    monkeypatch.setattr(gaussian_process, "minimize", check_and_minimize)
    groups, known_covariance = np.array([0, 1, 1]), 0.1 * np.ones((40, 40))
    gaussian_process.fit_kernel_params(
        *make_observations(0), groups, np.full(2, 0.5), known_covariance
    )
    (error,) = errors
    assert error < 1e-3


@pytest.mark.parametrize("margin", [-9.0, -1.0, 0.0, 4.0])
def test_log_improvement_equals_its_integral(margin):
    density = stats.norm(margin, 2).pdf
    expected, _ = integrate.quad(
        lambda improvement: improvement * density(improvement), 0, 30, epsabs=0
    )
    log_improvement = compute_log_improvement(np.array(margin), np.array(2.0))
    assert log_improvement == pytest.approx(np.log(expected))


def test_log_improvement_keeps_its_order_where_the_improvement_underflows():
    log_improvements = compute_log_improvement(np.array([-900.0, -200.0, -50.0]), np.ones(3))
    assert np.isfinite(log_improvements).all()
    assert (np.diff(log_improvements) > 0).all()


def test_warping_is_invertible_and_independent_of_units():
    losses = np.random.default_rng(0).lognormal(size=30)
    warping = LossWarping.from_losses(losses)
    targets = warping.to_targets(losses)
    rescaled = 1e6 * losses - 7
    assert warping.to_losses(targets) == pytest.approx(losses)
    assert LossWarping.from_losses(rescaled).to_targets(rescaled) == pytest.approx(targets)
    assert targets.max() < warping.to_targets(np.inf) < np.inf


@pytest.mark.parametrize("best", [0.0, 0.05])
def test_warping_treats_the_next_float_as_a_tie(best):
    tied = best + np.array([0, 0, 0, 0, 0.02, 0.15, 0.5])
    stored = tied.copy()
    stored[1:4] += max(np.spacing(best), np.finfo(float).tiny)
    expected = LossWarping.from_losses(tied).to_targets(tied)
    assert LossWarping.from_losses(stored).to_targets(stored) == pytest.approx(expected)
