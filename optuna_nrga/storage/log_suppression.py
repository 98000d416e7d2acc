"""Suppresses Optuna's log messages about internal studies."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from optuna_nrga._utils import OPTUNA_LOGGER_NAMES


class _ThreadState(threading.local):
    suppression_depth = 0


_thread_state = _ThreadState()


def _should_emit(record: logging.LogRecord) -> bool:
    return _thread_state.suppression_depth == 0 or record.levelno >= logging.ERROR


@contextmanager
def suppress_study_logs() -> Iterator[None]:
    """Drop the current thread's study and trial messages below `ERROR`. Exceptions propagate."""
    for name in OPTUNA_LOGGER_NAMES:
        logging.getLogger(name).addFilter(_should_emit)  # `addFilter` is idempotent.
    _thread_state.suppression_depth += 1
    try:
        yield
    finally:
        _thread_state.suppression_depth -= 1
