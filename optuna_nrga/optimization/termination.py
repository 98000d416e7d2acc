"""When a search stops: when every expected improvement is small beside the standard error.

Beyond that, a better cross-validated score mostly fits the noise of the folds. See Makarova et al.,
"Automatic termination for hyperparameter optimization".
"""

import math
from typing import NamedTuple

import numpy as np

from optuna_nrga._utils import Array
from optuna_nrga.optimization import observations

# The minimum expected improvement at the reference cost, as a fraction of the standard error.
MAX_ERROR_FRACTION = 0.6
# A mean error changes smoothly with the parameters, so smaller differences are real.
MEAN_ERROR_FACTOR = 0.25
# If the reference cost is far below this (in nanoseconds), the fraction shrinks, since a longer
# search then costs the user almost nothing.
COST_THRESHOLD = 2.5e7
# The minimum of any other evaluation scales with this power of its cost.
COST_EXPONENT = 0.8
# The minimum improvement rises by this power beyond MAX_OBSERVATIONS, so that every search ends.
_OVERFLOW_EXPONENT = 8
_MIN_LOSS = 1e-9


class TerminationRule(NamedTuple):
    """The smallest improvement that justifies an evaluation.

    Attributes:
        sample_size: The number of held-out rows behind a complete score.
        is_error_rate: Whether the loss is a proportion of those rows, and not a mean error.
        loss_offset: What the objective adds to every loss, to keep it positive.
    """

    sample_size: float
    is_error_rate: bool
    loss_offset: float

    def compute_relative_error(self, incumbent_loss: float) -> float:
        """Return the standard error of the incumbent's loss, as a fraction of that loss.

        The spread of five fold scores would be too noisy an estimate, and one fold has none.
        """
        loss = max(incumbent_loss - self.loss_offset, _MIN_LOSS * incumbent_loss)
        if self.is_error_rate and loss < 1:
            return math.sqrt(max(1 - loss, 0.5) / (loss * self.sample_size))
        # A squared normal error has a deviation of sqrt(2) times its mean. Real tails are heavier.
        return 2 * incumbent_loss / loss / math.sqrt(self.sample_size)

    def compute_log_min_improvement(
        self, costs: Array, reference_cost: float, incumbent_loss: float, observation_count: int
    ) -> Array:
        """Return, for each cost, the log of the minimum expected relative decrease of the loss.

        Args:
            reference_cost: That of a complete evaluation of the first point.
        """
        fraction = MAX_ERROR_FRACTION * (reference_cost / (reference_cost + COST_THRESHOLD)) ** 3
        if not self.is_error_rate:
            fraction *= MEAN_ERROR_FACTOR
        overflow = 1 + (observation_count / observations.MAX_OBSERVATIONS) ** _OVERFLOW_EXPONENT
        at_reference = fraction * overflow * self.compute_relative_error(incumbent_loss)
        return np.asarray(math.log(at_reference) + COST_EXPONENT * np.log(costs / reference_cost))
