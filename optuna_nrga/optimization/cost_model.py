"""Predicts the cost of an evaluation. Its logarithm is a linear trend plus a Gaussian process."""

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.optimization.gaussian_process import (
    compute_matern,
    compute_squared_distances,
    invert_cholesky_factor,
)

_NOISE_VARIANCE = 0.3  # Of the log cost at one point, since a fit starts warm or cold.


class CostModel:
    """Costs are normalised to one fold. A subsample's level corrects that normalisation.

    Args:
        features: In units of their length scales, shape (n, n_features).
        levels: The fidelity level of each observation, shape (n,).
        costs: Shape (n,).
    """

    def __init__(self, features: Array, levels: Array, costs: Array) -> None:
        self._centre, self._mean_level = features.mean(axis=0), levels.mean()
        self._features, centred_levels = features - self._centre, levels - self._mean_level
        covariance = self._compute_covariance(self._features)
        covariance += np.outer(centred_levels, centred_levels) + _NOISE_VARIANCE * np.eye(
            len(costs)
        )
        self._inverse_factor = invert_cholesky_factor(covariance).T
        log_costs = np.log(costs)
        self._mean = log_costs.mean()
        self._weights = self._inverse_factor @ ((log_costs - self._mean) @ self._inverse_factor)
        self._level_slope = centred_levels @ self._weights

    def predict(self, features: Array, levels: Array) -> Array:
        """Return the cost of each point at each level, shape (m, n_levels).

        An uncertain cost counts for more, so that expensive regions are approached in steps.
        """
        centred = features - self._centre
        cross_covariance = self._compute_covariance(centred)
        explained = ((cross_covariance @ self._inverse_factor) ** 2).sum(axis=1)
        variance = 1 + (centred**2).sum(axis=1) - explained
        log_costs = self._mean + cross_covariance @ self._weights + variance
        level_terms = (levels - self._mean_level) * self._level_slope
        return np.asarray(np.exp(log_costs[:, None] + level_terms))

    def _compute_covariance(self, centred: Array) -> Array:
        smooth = compute_matern(compute_squared_distances(centred, self._features))
        return np.asarray(smooth + centred @ self._features.T)
