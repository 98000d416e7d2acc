"""The solutions from which the fits of a cross-validation start.

A fit can start from three sources:

1. Solutions of the same fold and kernel at other values of C, epsilon or nu. They are in a
   `RegularizationPath`.
2. The solution of the same candidate on another fold or subsample.
3. For the refit, the solution of the same candidate on fold 0.

The first two are limited to a `WarmStartSession`. Results depend on the start within the solver's
tolerance, so they depend only on the earlier fits of the same session.
"""

import heapq
import operator
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optuna_nrga.svm import CrossFoldWarmStart, PathStore, RegularizationPath

_MAX_REFIT_SOLUTIONS = 4  # The number of best candidates whose solution on fold 0 is kept.


class CandidateSolution(NamedTuple):
    """The solution and the score of one candidate on one split."""

    params: Mapping[str, Any]
    score: float
    warm_start: CrossFoldWarmStart


@dataclass(eq=False)
class WarmStartSession:
    """The warm starts of a sequence of candidates, typically those of one outer trial.

    The caller holds the session, and so controls the lifetime of its solutions.

    Attributes:
        paths: The regularization path of each pair of a `KernelFold` and a kernel.
        path_store: The regularization paths of the SVMs that `ModelFold` objects fit.
        latest_solution: The most recent solution that another split can start from.
    """

    paths: dict[tuple[Hashable, Hashable], RegularizationPath] = field(default_factory=dict)
    path_store: PathStore = field(default_factory=PathStore)
    latest_solution: CandidateSolution | None = None

    def get_cross_fold_start(self, params: Mapping[str, Any]) -> CrossFoldWarmStart | None:
        """Return the warm start of `latest_solution` if it is a solution for `params`."""
        solution = self.latest_solution
        if solution is not None and are_params_equal(solution.params, params):
            return solution.warm_start
        return None


class WarmStartCache:
    """The warm starts of one `CrossValidation`. Threads can share an instance."""

    def __init__(self) -> None:
        self._thread_state = threading.local()
        self._refit_solutions: list[CandidateSolution] = []  # In descending order of score.

    def create_session(self) -> WarmStartSession:
        """Return an empty session. The cache holds no reference to it."""
        return WarmStartSession()

    def get_thread_session(self, outer_params: Mapping[str, Any]) -> WarmStartSession:
        """Return the calling thread's session, which is replaced when `outer_params` changes."""
        state = self._thread_state
        if not are_params_equal(getattr(state, "outer_params", None), outer_params):
            state.outer_params = outer_params
            state.session = self.create_session()
        session: WarmStartSession = state.session
        return session

    def add_refit_solution(self, solution: CandidateSolution) -> None:
        """Keep a solution on fold 0 if its score is among the best. Newer ones win ties."""
        solutions = [solution, *self._refit_solutions]
        self._refit_solutions = heapq.nlargest(
            _MAX_REFIT_SOLUTIONS, solutions, key=operator.attrgetter("score")
        )

    def get_refit_start(self, params: Mapping[str, Any]) -> CrossFoldWarmStart | None:
        """Return the warm start for the refit with `params`, if one was kept."""
        for solution in self._refit_solutions:
            if are_params_equal(solution.params, params):
                return solution.warm_start
        return None


def are_params_equal(first: Any, second: Any) -> bool:
    """Compare two containers of parameters. Arrays in them are equal only if they are identical."""
    try:
        return bool(first == second)
    except ValueError:  # The truth value of an elementwise comparison is ambiguous.
        return False
