"""Maps losses of any unit to targets that a Gaussian process can model."""

import math
from typing import NamedTuple

import numpy as np

from optuna_nrga._utils import Array

# The warping turns from linear to logarithmic at this multiple of this quantile of the gaps to the
# best loss.
GAP_FACTOR = 1.5
GAP_QUANTILE = 0.25
# An unexplored point is expected to be this many deviations worse than the average observation,
# because a search observes mostly good points.
PRIOR_MEAN_OFFSET = 0.7
# Beyond EXPLORATION_COUNT observations, each doubling adds PRIOR_OFFSET_GROWTH to that. A long
# search then refines its best region, and avoids bad ones that are no longer in the model.
EXPLORATION_COUNT = 40
PRIOR_OFFSET_GROWTH = 0.7
_TIE_TOLERANCE = 1e-14
FAILURE_MARGIN = 0.5  # A failure counts as this much worse than the worst result, after the warp.


class LossWarping(NamedTuple):
    """target = (asinh((loss - best) / gap_scale) - prior_mean) / deviation.

    It is linear near the best loss and logarithmic far from it, so that very bad losses do not
    hide the differences among good ones.
    """

    best: float
    gap_scale: float
    prior_mean: float
    deviation: float
    failure_level: float

    @classmethod
    def from_losses(cls, losses: Array, total_count: int = 0) -> LossWarping:
        """Derive the scales from `losses` (n,), in which infinity marks a failure.

        Args:
            total_count: The number of all observations, if `losses` are a selection.
        """
        finite = losses[np.isfinite(losses)]
        best = float(finite.min()) if len(finite) else 0.0
        gaps = np.sort(finite) - best
        # A study stores a tie as the next worse float, which is no gap.
        gaps = gaps[gaps > _TIE_TOLERANCE * max(abs(best), gaps.max(initial=1e-290))]
        gap_scale = GAP_FACTOR * float(gaps[int(GAP_QUANTILE * len(gaps))]) if len(gaps) else 1.0
        failure_level = np.arcsinh(gaps.max(initial=0.0) / gap_scale) + FAILURE_MARGIN
        levels = np.minimum(np.arcsinh((losses - best) / gap_scale), failure_level)
        deviation = float(levels.std()) or 1.0
        doubling_count = math.log2(max(total_count / EXPLORATION_COUNT, 1))
        offset = PRIOR_MEAN_OFFSET + PRIOR_OFFSET_GROWTH * doubling_count
        prior_mean = float(levels.mean()) + offset * deviation
        return cls(best, gap_scale, prior_mean, deviation, failure_level)

    def to_targets(self, losses: Array | float) -> Array:
        levels = np.minimum(np.arcsinh((losses - self.best) / self.gap_scale), self.failure_level)
        return np.asarray((levels - self.prior_mean) / self.deviation)

    def to_losses(self, targets: Array) -> Array:
        levels = targets * self.deviation + self.prior_mean
        return np.asarray(self.best + self.gap_scale * np.sinh(levels))
