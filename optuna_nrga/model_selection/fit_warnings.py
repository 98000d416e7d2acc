"""Warnings about candidates whose fits failed or did not converge."""

import warnings

from sklearn.exceptions import ConvergenceWarning, FitFailedWarning

SCALING_ADVICE = (
    "Scale the features, as in make_pipeline(StandardScaler(), SVC()), or narrow the range of C."
)


class FitWarnings:
    """Issues the warnings of one objective.

    Attributes:
        last_error: The error message of the last candidate that failed, if any.
    """

    def __init__(self) -> None:
        self.last_error: str | None = None
        self._has_warned_not_converged = False

    def warn_fit_failed(self, error_message: str) -> None:
        self.last_error = error_message
        warnings.warn(f"A candidate failed: {error_message}", FitFailedWarning, stacklevel=3)

    def warn_not_converged(self) -> None:
        """Issue a `ConvergenceWarning`, on the first call only."""
        if self._has_warned_not_converged:
            return
        self._has_warned_not_converged = True
        warnings.warn(
            "Some fits did not converge. Their candidates are marked as infeasible, and are ranked "
            f"last. {SCALING_ADVICE}",
            ConvergenceWarning,
            stacklevel=3,
        )
