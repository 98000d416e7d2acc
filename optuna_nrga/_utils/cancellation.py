"""Cooperative cancellation of long computations, at a deadline or after a failure in a thread."""

import time
from contextvars import ContextVar
from dataclasses import dataclass


class DeadlineExceededError(BaseException):
    """The deadline has passed.

    Like `KeyboardInterrupt`, it is not an `Exception`, so it is not handled as a failed fit.
    """


class _CancelledError(BaseException):
    """Another thread in the same cancellation scope has failed."""


@dataclass
class CancellationScope:
    """A computation that is cancelled as a unit. Cancelling it also cancels the nested scopes.

    Attributes:
        deadline: The value of `time.monotonic()` after which the scope is cancelled.
        parent: The enclosing scope.
        failure: The exception that cancelled the scope, if any.
    """

    deadline: float
    parent: CancellationScope | None
    failure: BaseException | None = None


current_cancellation_scope: ContextVar[CancellationScope | None] = ContextVar(
    "optuna_nrga.cancellation_scope", default=None
)


def raise_if_cancelled() -> None:
    """Raise if the current scope or an enclosing one is cancelled. Long loops poll this."""
    scope = current_cancellation_scope.get()
    while scope is not None:
        if scope.failure is not None:
            raise _CancelledError
        if time.monotonic() > scope.deadline:
            raise DeadlineExceededError
        scope = scope.parent


def is_past_deadline() -> bool:
    """Return whether the deadline of the current scope or of an enclosing one has passed."""
    try:
        raise_if_cancelled()
    except DeadlineExceededError:
        return True
    return False
