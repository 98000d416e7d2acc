"""Progress messages from long fits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ProgressCallback = Callable[[str], object]

_current_callback: ContextVar[ProgressCallback | None] = ContextVar(
    "optuna_nrga.progress_callback", default=None
)


@contextmanager
def progress_callback(callback: ProgressCallback) -> Iterator[None]:
    """Pass each message of `report_progress` in this context to `callback`, in any thread."""
    token = _current_callback.set(callback)
    try:
        yield
    finally:
        _current_callback.reset(token)


def report_progress(message: str) -> None:
    """Pass `message` to the current progress callback, if there is one."""
    callback = _current_callback.get()
    if callback is not None:
        callback(message)
