"""The surrogate of objectives and constraints that are evaluated in one piece."""

from collections.abc import Sequence

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.optimization.acquisition import (
    Acquisition,
    ExpectedImprovement,
    FeasibilityProbability,
    HypervolumeImprovement,
)
from optuna_nrga.optimization.gaussian_process import (
    GaussianProcess,
    KernelParams,
    fit_kernel_params,
)
from optuna_nrga.optimization.observations import Observations, Request, select_training_indices
from optuna_nrga.optimization.search_space import SearchSpace
from optuna_nrga.optimization.warping import LossWarping

_RANKING_DIRECTIONS = 16  # With several objectives, points are ranked along so many directions.


class SingleFidelitySurrogate:
    """One Gaussian process for each objective and each constraint.

    Attributes:
        points: Those that are modelled, best first.
        resumable_points: None, since every evaluation is complete.
    """

    def __init__(self, space: SearchSpace, observations: Observations) -> None:
        self._space = space
        ranking = rank_observations(observations)
        modelled = ranking[np.isin(ranking, select_training_indices(ranking), kind="table")]
        self._observed = observations.select(modelled)
        self._is_truncated = len(modelled) < observations.size
        self.points, self.resumable_points = self._observed.points, self._observed.points[:0]
        self._features = space.make_features(self.points)
        self._losses = self._observed.losses
        self._is_feasible = np.isfinite(self._losses).all(axis=1)
        self._is_feasible &= ~(self._observed.constraints > 0).any(axis=1)
        self._warpings = [
            LossWarping.from_losses(losses, observations.size) for losses in self._losses.T
        ]
        self.process_count = len(self._warpings) + observations.constraints.shape[1]
        self._terms: list[Acquisition] = []

    def fit_kernel_params(self) -> list[KernelParams]:
        """Return those of each objective, and then those of each constraint."""
        space = self._space
        all_targets = self._get_objective_targets()
        all_targets += [targets for targets, _ in self._get_constraint_targets()]
        return [
            fit_kernel_params(
                self._features, targets, space.feature_groups, space.prior_length_scales
            )
            for targets in all_targets
        ]

    def build_acquisition(self, params: Sequence[KernelParams], rng: np.random.Generator) -> None:
        """Prepare `evaluate`: the expected improvement times the probability of feasibility."""
        objective_count = len(self._warpings)
        for (targets, threshold), kernel in zip(
            self._get_constraint_targets(), params[objective_count:], strict=True
        ):
            if threshold < np.inf:
                process = GaussianProcess(self._features, targets, kernel)
                self._terms.append(FeasibilityProbability(process, threshold))
        if self._terms and not self._is_feasible.any():
            return  # There is no incumbent to improve on, so only feasibility counts.
        processes = [
            GaussianProcess(self._features, targets, kernel)
            for targets, kernel in zip(self._get_objective_targets(), params, strict=False)
        ]
        feasible_losses = self._losses[self._is_feasible]
        if objective_count > 1 and len(feasible_losses):
            self._terms.append(
                HypervolumeImprovement(processes, self._warpings, feasible_losses, rng)
            )
        else:
            self._terms.append(ExpectedImprovement(processes[0], self._get_incumbent(processes[0])))

    def _get_incumbent(self, process: GaussianProcess) -> float:
        """Return the target to improve on.

        The best observation is partly noise, so it is hard to beat nearby, which favours
        exploration. Once the model is full, the best posterior mean makes the search converge.
        """
        if self._is_truncated and self._is_feasible.any():
            return float(process.predict(self._features[self._is_feasible])[0].min())
        best_loss = self._losses[self._is_feasible].min(initial=np.inf)
        return float(self._warpings[0].to_targets(best_loss))

    def evaluate(self, features: Array) -> Array:
        return np.asarray(np.sum([term(features) for term in self._terms], axis=0))

    def make_request(self, point: Array, features: Array, log_value: float) -> Request:
        return Request(point, log_value)

    def _get_objective_targets(self) -> list[Array]:
        pairs = zip(self._warpings, self._losses.T, strict=True)
        return [warping.to_targets(losses) for warping, losses in pairs]

    def _get_constraint_targets(self) -> list[tuple[Array, float]]:
        return [_warp_constraint(values) for values in self._observed.constraints.T]


def _warp_constraint(values: Array) -> tuple[Array, float]:
    """Return standardised targets (n,), and the target at the boundary of the feasible region.

    That boundary is infinite if no observation violates the constraint.
    """
    is_known = ~np.isnan(values)
    if not (values[is_known] > 0).any():
        return np.zeros(len(values)), np.inf
    # An infinite value counts as twice the largest finite one.
    limit = 2 * abs(values[np.isfinite(values)]).max(initial=0.0) or 1.0
    known = values[is_known].clip(-limit, limit)
    # A constraint that is 0 wherever it holds would otherwise give feasible points even odds.
    boundary = known[known > 0].min() / 2 if known.min() == 0 else 0.0
    levels = np.arcsinh((known - boundary) / np.median(abs(known - boundary)).clip(1e-300))
    targets = np.zeros(len(values))
    deviation = levels.std() or abs(levels.mean())
    targets[is_known] = (levels - levels.mean()) / deviation
    return targets, float(-levels.mean() / deviation)


def rank_observations(observations: Observations) -> Array:
    """Return all indices, best first: by constraint violation, and then by loss.

    With several objectives, a point has its best rank among some Chebyshev scalarizations, which
    puts points from all parts of the Pareto front first.
    """
    losses = observations.losses
    violations = np.fmax(observations.constraints, 0.0).sum(axis=1)
    violations[np.isinf(losses).any(axis=1)] = np.inf
    if losses.shape[1] == 1:
        return np.lexsort((losses[:, 0], violations))
    quantiles = (1 + losses.argsort(axis=0, kind="stable").argsort(axis=0)) / len(losses)
    weights = np.random.default_rng(0).dirichlet(np.ones(losses.shape[1]), _RANKING_DIRECTIONS)
    scalarized = np.max([np.outer(w, q) for w, q in zip(weights.T, quantiles.T, strict=True)], 0)
    orders = np.argsort(scalarized + 2.0 * (violations > 0), axis=1)
    ranks = np.empty_like(orders)
    np.put_along_axis(ranks, orders, np.arange(len(losses)), axis=1)
    return np.lexsort((ranks.min(axis=0), violations))
