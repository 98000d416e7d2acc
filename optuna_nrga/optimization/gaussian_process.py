"""Gaussian process regression with a Matern 5/2 kernel, whose parameters are fitted.

The model of a target y at features x is

    y(x) = f(x) + noise(x) + known(x),    f ~ GP(0, signal_variance * matern(|x - x'| / l)),

with one length scale l per group of features. The noise is tied to the point, since a
cross-validated score is irregular but repeatable. `known` is a further term of given covariance.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from optuna_nrga._utils import Array
from optuna_nrga.optimization.search_space import SearchSpace

# Medians and deviations of the log-normal priors. Targets have a variance of about 1.
PRIOR_SIGNAL_VARIANCE = 1.0
PRIOR_NOISE_VARIANCE = 0.03
LENGTH_SCALE_LOG_DEVIATION = 0.6
SIGNAL_LOG_DEVIATION = 0.3
NOISE_LOG_DEVIATION = 2.0
MAX_LIKELIHOOD_EVALUATIONS = 12
_MAX_LOG_CHANGE = 5.0  # From a prior's median. It keeps the covariance well conditioned.
_JITTER = 1e-6


class KernelParams(NamedTuple):
    """`length_scales` has shape (n_features,)."""

    length_scales: Array
    signal_variance: float
    noise_variance: float


def compute_squared_distances(first: Array, second: Array) -> Array:
    """Return shape (n, m) for rows of shapes (n, d) and (m, d)."""
    squared = first @ (-2 * second.T)
    squared += np.einsum("ij,ij->i", first, first)[:, None]
    squared += np.einsum("ij,ij->i", second, second)
    return np.asarray(np.maximum(squared, 0.0, out=squared))


def compute_matern(squared_distances: Array) -> Array:
    """Return the Matern 5/2 correlation."""
    scaled = np.sqrt(5 * squared_distances)
    return np.asarray((1 + scaled + (5 / 3) * squared_distances) * np.exp(-scaled))


def invert_cholesky_factor(covariance: Array) -> Array:
    """Return the inverse of L, where L L' is `covariance` plus a jitter. Shapes are (n, n)."""
    factor, _ = lapack.dpotrf(covariance + _JITTER * np.eye(len(covariance)), lower=True)
    return np.asarray(lapack.dtrtri(factor, lower=True)[0])


def make_prior_params(space: SearchSpace) -> KernelParams:
    length_scales = space.prior_length_scales[space.feature_groups]
    return KernelParams(length_scales, PRIOR_SIGNAL_VARIANCE, PRIOR_NOISE_VARIANCE)


def fit_kernel_params(
    features: Array,
    targets: Array,
    feature_groups: Array,
    prior_length_scales: Array,
    known_covariance: Array | float = 0.0,
) -> KernelParams:
    """Maximise the marginal likelihood times the priors, with a few L-BFGS steps.

    Args:
        features: Shape (n, n_features).
        targets: Shape (n,), less their prior mean.
        feature_groups: Each feature's index in `prior_length_scales`, shape (n_features,).
        known_covariance: Shape (n, n).
    """
    medians = np.append(prior_length_scales, [PRIOR_SIGNAL_VARIANCE, PRIOR_NOISE_VARIANCE])
    deviations = np.full(len(medians), LENGTH_SCALE_LOG_DEVIATION)
    deviations[-2:] = SIGNAL_LOG_DEVIATION, NOISE_LOG_DEVIATION
    identity = np.eye(len(targets))

    def make_params(log_changes: Array) -> KernelParams:
        values = medians * np.exp(log_changes)
        return KernelParams(values[feature_groups], values[-2], values[-1])

    def compute_loss_and_gradient(log_changes: Array) -> tuple[float, Array]:
        params = make_params(log_changes)
        scaled = features / params.length_scales
        squared = compute_squared_distances(scaled, scaled)
        distances = np.sqrt(5 * squared)
        decay = params.signal_variance * np.exp(-distances)
        signal = (1 + distances + (5 / 3) * squared) * decay
        covariance = signal + params.noise_variance * identity + known_covariance
        inverse_factor = invert_cholesky_factor(covariance)
        precision = inverse_factor.T @ inverse_factor
        weights = precision @ targets
        loss = targets @ weights / 2 - np.log(inverse_factor.diagonal()).sum()

        # The derivative of the loss by the covariance is `residual` / 2.
        residual = precision - np.outer(weights, weights)
        slopes = residual * (5 / 3) * (1 + distances) * decay
        by_feature = slopes.sum(axis=1) @ scaled**2 - np.einsum("ij,ij->j", slopes @ scaled, scaled)
        gradient = np.bincount(feature_groups, by_feature, len(medians))
        gradient[-2] = np.vdot(residual, signal) / 2
        gradient[-1] = params.noise_variance * residual.trace() / 2
        standardized = log_changes / deviations
        return loss + standardized @ standardized / 2, gradient + standardized / deviations

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(len(medians)),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-_MAX_LOG_CHANGE, _MAX_LOG_CHANGE)] * len(medians),
        options={"maxfun": MAX_LIKELIHOOD_EVALUATIONS, "ftol": 1e-3},
    )
    return make_params(result.x)


class GaussianProcess:
    """The posterior given n observations. The arguments are as in `fit_kernel_params`."""

    def __init__(
        self,
        features: Array,
        targets: Array,
        params: KernelParams,
        known_covariance: Array | float = 0.0,
    ) -> None:
        self.params = params
        self._scaled_features = features / params.length_scales
        signal = params.signal_variance * compute_matern(self.compute_distances(features))
        covariance = signal + params.noise_variance * np.eye(len(targets)) + known_covariance
        self._inverse_factor = invert_cholesky_factor(covariance).T
        self._whitened_targets = targets @ self._inverse_factor

    def compute_distances(self, features: Array) -> Array:
        """Return the squared distances to the observations in length scales, shape (m, n)."""
        scaled = features / self.params.length_scales
        return compute_squared_distances(scaled, self._scaled_features)

    def whiten(self, cross_covariance: Array) -> Array:
        """Return W, shape (..., n). The observations explain a covariance of W W'."""
        return np.asarray(cross_covariance @ self._inverse_factor)

    def compute_mean(self, whitened: Array) -> Array:
        return np.asarray(whitened @ self._whitened_targets)

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Return the posterior mean and variance of f, each of shape (m,)."""
        correlation = compute_matern(self.compute_distances(features))
        whitened = self.whiten(self.params.signal_variance * correlation)
        variance = self.params.signal_variance - np.einsum("ij,ij->i", whitened, whitened)
        return self.compute_mean(whitened), np.maximum(variance, math.ulp(1.0))
