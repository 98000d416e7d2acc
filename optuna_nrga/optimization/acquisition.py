"""Acquisition functions. Each maps features (m, n_features) to log values (m,); higher is better.

Logarithms keep the order of candidates where the values themselves would underflow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from optuna_nrga._utils import Array
from optuna_nrga.optimization.gaussian_process import (
    GaussianProcess,
    compute_matern,
    compute_squared_distances,
)
from optuna_nrga.optimization.search_space import SearchSpace
from optuna_nrga.optimization.warping import LossWarping

Acquisition = Callable[[Array], Array]

_MONTE_CARLO_SAMPLES = 24
_DIRECTION_COUNT = 24
_REFERENCE_MARGIN = 0.3  # The reference point lies this share of the front's extent beyond it.
_MIN_FACTOR = 1e-12
# With 1, most trials near an optimum on the boundary would be just outside it.
_FEASIBILITY_EXPONENT = 3.0
_CATEGORY_LOG_BONUS = 20.0
MIN_TRIES_PER_CATEGORY = 2


def compute_log_improvement(margin: Array, deviation: Array) -> Array:
    """Return log E[max(margin + deviation * Z, 0)] for a standard normal Z."""
    z = np.clip(margin / deviation, -1e3, 30.0)
    # E = deviation * pdf(z) * (1 + z * cdf(z) / pdf(z)). erfcx gives that ratio without underflow.
    cdf_over_pdf = math.sqrt(math.pi / 2) * special.erfcx(-z / math.sqrt(2))
    log_pdf = -(z**2) / 2 - math.log(2 * math.pi) / 2
    return np.asarray(np.log(deviation) + log_pdf + np.log1p(z * cdf_over_pdf))


@dataclass(frozen=True)
class ExpectedImprovement:
    """The expected decrease of one objective's target below the incumbent's."""

    process: GaussianProcess
    incumbent_target: float

    def __call__(self, features: Array) -> Array:
        mean, variance = self.process.predict(features)
        return compute_log_improvement(self.incumbent_target - mean, np.sqrt(variance))


@dataclass(frozen=True)
class FeasibilityProbability:
    """A power of the probability that a constraint's target is below `threshold`.

    See Gardner et al., "Bayesian optimization with inequality constraints".
    """

    process: GaussianProcess
    threshold: float

    def __call__(self, features: Array) -> Array:
        mean, variance = self.process.predict(features)
        deviation = np.sqrt(variance + self.process.params.noise_variance)
        return np.asarray(
            _FEASIBILITY_EXPONENT * special.log_ndtr((self.threshold - mean) / deviation)
        )


class HypervolumeImprovement:
    """The expected growth of the region that the Pareto front dominates, by Monte Carlo.

    That volume is proportional to the mean, over random directions from the reference point, of the
    k-th power of the distance to the front, for k objectives. See Zhang and Golovin, "Random
    hypervolume scalarizations for provable multi-objective black box optimization".

    Args:
        losses: Those of the feasible observations, shape (n, k).
    """

    def __init__(
        self,
        processes: Sequence[GaussianProcess],
        warpings: Sequence[LossWarping],
        losses: Array,
        rng: np.random.Generator,
    ) -> None:
        self._processes, self._warpings = processes, warpings
        is_no_better = (losses[:, None] >= losses).all(axis=2)
        front = losses[~(is_no_better & ~is_no_better.T).any(axis=1)]
        # A front of one point has no extent, so the other observations set a minimum.
        worst = np.maximum(front.max(axis=0), np.median(losses, axis=0))
        extent = worst - front.min(axis=0)
        self._scale = np.where(extent > 0, extent, 1.0)
        self._reference = worst + _REFERENCE_MARGIN * self._scale
        directions = abs(rng.standard_normal((_DIRECTION_COUNT, len(processes))))
        self._directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self._front_volumes = self._compute_volumes(front).max(axis=0)
        self._normal_draws = rng.standard_normal((_MONTE_CARLO_SAMPLES, 1, len(processes)))

    def _compute_volumes(self, losses: Array) -> Array:
        """Return shape (..., n_directions) for `losses` of shape (..., k)."""
        improvements = np.maximum(self._reference - losses, 0.0) / self._scale
        distances = improvements[..., 0, None] / self._directions[:, 0]
        for objective in range(1, improvements.shape[-1]):
            along = improvements[..., objective, None] / self._directions[:, objective]
            distances = np.minimum(distances, along)
        return np.asarray(distances ** improvements.shape[-1])

    def __call__(self, features: Array) -> Array:
        samples = np.empty((_MONTE_CARLO_SAMPLES, len(features), len(self._processes)))
        for objective, process in enumerate(self._processes):
            mean, variance = process.predict(features)
            targets = mean + np.sqrt(variance) * self._normal_draws[..., objective]
            samples[..., objective] = self._warpings[objective].to_losses(targets)
        growth = np.maximum(self._compute_volumes(samples) - self._front_volumes, 0.0)
        return np.asarray(np.log(growth.mean(axis=(0, 2)) + _MIN_FACTOR))


@dataclass(frozen=True)
class PendingPenalty:
    """Keeps new points away from those that are being evaluated.

    A pending evaluation is expected to take the share of the improvement that it correlates with.
    """

    pending_features: Array
    length_scales: Array

    def __call__(self, features: Array) -> Array:
        scaled, pending = features / self.length_scales, self.pending_features / self.length_scales
        correlation = compute_matern(compute_squared_distances(scaled, pending))
        return np.asarray(np.log(np.maximum(1 - correlation, _MIN_FACTOR)).sum(axis=1))


class CategoryBonus:
    """Puts a category first until it was tried at `MIN_TRIES_PER_CATEGORY` distinct outer points.

    The model cannot predict a new category, whose optimum can lie elsewhere than the others'.

    Args:
        tried_features: Shape (n, n_features).
    """

    def __init__(self, space: SearchSpace, tried_features: Array) -> None:
        self._outer_columns = space.outer_features
        self._outer_points, first_rows = np.unique(
            tried_features[:, self._outer_columns].round(9), axis=0, return_index=True
        )
        columns = space.one_hot_features
        counts = np.count_nonzero(tried_features[first_rows][:, columns], axis=0)
        is_tried = tried_features[:, columns].any(axis=0)
        self._untried_columns = columns[~is_tried]
        is_outer = np.isin(columns, self._outer_columns)
        self._rare_columns = columns[is_outer & (counts < MIN_TRIES_PER_CATEGORY)]

    def __call__(self, features: Array) -> Array:
        distances = compute_squared_distances(features[:, self._outer_columns], self._outer_points)
        is_new_outer_point = distances.min(axis=1) > _MIN_FACTOR
        has_bonus = is_new_outer_point & features[:, self._rare_columns].any(axis=1)
        has_bonus |= features[:, self._untried_columns].any(axis=1)
        return np.asarray(_CATEGORY_LOG_BONUS * has_bonus)
