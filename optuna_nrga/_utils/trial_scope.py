"""Gives the code in a trial access to a per-sampler scope, in which trials share caches.

The sampler writes to this module and the SVMs read from it, so neither imports the other.
"""

import weakref
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple


class TrialScope:
    """The running trials of one sampler.

    Attributes:
        shared: The objects that the trials share. They are freed with the sampler.
    """

    def __init__(self) -> None:
        self.shared: dict[str, Any] = {}
        self._running_trials: set[Hashable] = set()

    def enter_trial(self, trial_key: Hashable) -> None:
        """Record that the calling thread runs the trial `trial_key`."""
        self._running_trials.add(trial_key)
        running_entries = [entry for entry in _trial_stack.get() if entry.is_running()]
        _trial_stack.set((*running_entries, _StackEntry(weakref.ref(self), trial_key)))

    def exit_trial(self, trial_key: Hashable) -> None:
        """Record that the trial `trial_key` has finished. Any thread can call this."""
        self._running_trials.discard(trial_key)


class _StackEntry(NamedTuple):
    scope_ref: weakref.ref[TrialScope]
    trial_key: Hashable

    def is_running(self) -> bool:
        scope = self.scope_ref()
        return scope is not None and self.trial_key in scope._running_trials


# The trials that this thread has entered, outermost first. Some may have finished.
_trial_stack: ContextVar[tuple[_StackEntry, ...]] = ContextVar("optuna_nrga.trials", default=())


def get_current_scope() -> TrialScope | None:
    """Return the scope of the outermost trial that the calling thread is running."""
    for entry in _trial_stack.get():
        if entry.is_running():
            return entry.scope_ref()
    return None
