"""The kernels and solutions that accelerated SVMs reuse between fits, keyed by data content."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from optuna_nrga._utils import Array, get_current_scope, get_default_memory_limit
from optuna_nrga.svm.formulation import get_formulation
from optuna_nrga.svm.kernels.functions import Kernel
from optuna_nrga.svm.kernels.matrix import KernelMatrix
from optuna_nrga.svm.memory_budget import MemoryBudget, get_cache_size_limit
from optuna_nrga.svm.solver.problem import Problem
from optuna_nrga.svm.solver.regularization_path import FitResult, RegularizationPath
from optuna_nrga.svm.solver.warm_start import CrossFoldWarmStart

_MAX_PROBLEMS = 128  # Enough for ten folds of a dozen labels.
_MAX_DEFAULT_BYTES = 2 * 10**9  # Bounds the memory of a script that makes new splits in each trial.
_EXPECTED_FOLDS = 5  # Each training set gets the memory limit divided by this.
_MAX_RECENT_ITEMS = 2  # The number of kernels, and of held-out sets, kept per training set.
# A single fit of up to this many rows gets this limit, without querying the available memory.
_SMALL_DATA_ROWS = 3000
_SMALL_DATA_BYTES = 10**9


class _Activation(NamedTuple):
    """The cache and the store of the innermost `FitCache.activate`."""

    fit_cache: FitCache
    path_store: PathStore


_activation: ContextVar[_Activation | None] = ContextVar("optuna_nrga.fit_cache", default=None)


class _ArraySnapshot:
    """A copy of dense or CSR arrays, used as a cache key."""

    def __init__(self, *arrays: Any) -> None:
        self._buffers = [buffer.copy() for buffer in self._list_buffers(arrays)]
        self.n_bytes: int = sum(buffer.nbytes for buffer in self._buffers)

    def is_equal_to(self, *arrays: Any) -> bool:
        buffers = self._list_buffers(arrays)
        if len(buffers) != len(self._buffers):
            return False
        pairs = list(zip(buffers, self._buffers, strict=True))
        # Different data usually differs in its first or last row, which are cheap to compare.
        return (
            all(new.shape == old.shape and (new[:1] == old[:1]).all() for new, old in pairs)
            and all((new[-1:] == old[-1:]).all() for new, old in pairs)
            and all((new == old).all() for new, old in pairs)
        )

    @staticmethod
    def _list_buffers(arrays: tuple[Any, ...]) -> list[Array]:
        buffers = []
        for array in arrays:
            if sparse.issparse(array):
                buffers += [array.indptr, array.indices, array.data, np.array(array.shape)]
            else:
                buffers.append(array)
        return buffers


@dataclass(eq=False)
class _CacheEntry:
    """One training set. Its list is replaced and never mutated, so threads need no lock."""

    key: _ArraySnapshot
    problem: Problem
    held_out_sets: list[tuple[_ArraySnapshot, KernelMatrix]] = field(default_factory=list)

    @property
    def n_bytes(self) -> int:
        held_out_bytes = sum(key.n_bytes + matrix.n_bytes for key, matrix in self.held_out_sets)
        return self.key.n_bytes + self.problem.matrix.n_bytes + held_out_bytes


def _move_to_front[T](item: T, items: list[T]) -> list[T]:
    """Return a new list that starts with `item`, whether or not `items` contains it."""
    return [item, *(other for other in items if other is not item)]


class PathStore:
    """The regularization paths of cached problems: those of the most recent kernels of each.

    Threads and `FitCache` objects can share a store. It drops the paths of an evicted problem.
    """

    def __init__(self) -> None:
        # The most recently used path is first. A list is replaced and never mutated.
        self._paths_by_entry: weakref.WeakKeyDictionary[_CacheEntry, list[RegularizationPath]]
        self._paths_by_entry = weakref.WeakKeyDictionary()

    def get_path(self, entry: _CacheEntry, kernel: Kernel) -> RegularizationPath:
        """Return the path of `entry` for `kernel`, which is created on first use."""
        paths = self._paths_by_entry.get(entry, [])
        path = next((cached for cached in paths if cached.kernel == kernel), None)
        if path is None:
            path = RegularizationPath(entry.problem, kernel)
        self._paths_by_entry[entry] = _move_to_front(path, paths)[:_MAX_RECENT_ITEMS]
        return path

    def count_bytes(self, entry: _CacheEntry) -> int:
        """Return the size of the solutions that are stored for `entry`."""
        return sum(path.n_bytes for path in self._paths_by_entry.get(entry, []))


class FitCache:
    """A thread-safe LRU cache of the problems that were fitted, within a memory limit.

    The limit covers the problems, their kernels, and their solutions in the current `PathStore`.

    Args:
        memory_limit: In bytes. The default is derived from the available memory.
        is_reused: If `False`, nothing is cached.
        search_solver: The `solver` of the search that uses this cache, if any. A fit then stops
            at an iteration limit, and is counted as not converged without a warning.

    Attributes:
        estimated_cost: The total of all fits.
        n_fits: The number of fits.
        unconverged_count: The number of fits that did not converge.
        ambiguous_count: The number of fits without a unique intercept.
    """

    def __init__(
        self,
        memory_limit: int | None = None,
        *,
        is_reused: bool = True,
        search_solver: str | None = None,
    ) -> None:
        self._explicit_limit = memory_limit
        self._is_reused = is_reused
        self.search_solver = search_solver
        self._entries: list[_CacheEntry] = []  # The most recently used is first.
        self._default_path_store = PathStore()
        self._entry_by_estimator: weakref.WeakKeyDictionary[Any, weakref.ref[_CacheEntry]]
        self._entry_by_estimator = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self.estimated_cost = 0.0
        self.n_fits = 0
        self.unconverged_count = 0
        self.ambiguous_count = 0

    @functools.cached_property
    def _memory_limit(self) -> int:
        return self._explicit_limit or get_default_memory_limit()

    @contextmanager
    def activate(self, path_store: PathStore | None = None) -> Iterator[None]:
        """Make this the cache of all fits inside the `with` block.

        Args:
            path_store: Provides and receives their solutions. The default is this cache's own.
        """
        token = _activation.set(_Activation(self, path_store or self._default_path_store))
        try:
            yield
        finally:
            _activation.reset(token)

    def _get_path_store(self) -> PathStore:
        """Return the store that this cache was activated with, or else its default store."""
        activation = _activation.get()
        if activation is not None and activation.fit_cache is self:
            return activation.path_store
        return self._default_path_store

    def on_fit_start(self, estimator: Any, X: Any, y: Any, sample_weight: Any) -> None:
        """Handle the start of `estimator.fit`, whichever solver will run it."""
        self.unregister_estimator(estimator)

    def unregister_estimator(self, estimator: Any) -> None:
        """Make `estimator` predict from its own support vectors, without a cached kernel."""
        with self._lock:
            self._entry_by_estimator.pop(estimator, None)

    def get_path(
        self, estimator: Any, kernel: Kernel, X: Any, targets: Array, weights: Array
    ) -> RegularizationPath:
        """Return the path for this data and kernel, with any cached values and solutions."""
        options: dict[str, Any] = {
            "formulation": get_formulation(type(estimator)),
            "precomputed": kernel.name == "precomputed",
        }
        cache_size_limit = get_cache_size_limit(estimator.cache_size)
        if not self._is_reused:
            is_small = self._explicit_limit is None and len(targets) <= _SMALL_DATA_ROWS
            max_bytes = _SMALL_DATA_BYTES if is_small else self._memory_limit
            budget = MemoryBudget.from_limit(min(max_bytes, cache_size_limit))
            problem = Problem(X, targets, weights, budget, is_reused=False, **options)
            return RegularizationPath(problem, kernel)

        key = np.array([repr([options, cache_size_limit])]), targets, weights, X
        entry = next((cached for cached in self._entries if cached.key.is_equal_to(*key)), None)
        if entry is None:
            bytes_per_fold = self._memory_limit / _EXPECTED_FOLDS
            budget = MemoryBudget.from_limit(min(bytes_per_fold, cache_size_limit))
            problem = Problem(X, targets, weights, budget, **options)
            entry = _CacheEntry(_ArraySnapshot(*key), problem)
        path = self._get_path_store().get_path(entry, kernel)
        with self._lock:
            self._entry_by_estimator[estimator] = weakref.ref(entry)
            self._entries = _move_to_front(entry, self._entries)
        return path

    def count_fit(self, converged: bool) -> None:
        """Count a finished fit, whichever solver ran it."""
        with self._lock:
            self.n_fits += 1
            if not converged:
                self.unconverged_count += 1

    def record_result(self, result: FitResult) -> None:
        """Add the cost of a fit on this package's solver, and evict entries beyond the limit."""
        with self._lock:
            self.estimated_cost += result.estimated_cost
            if result.intercept_radii is not None:
                self.ambiguous_count += 1
            if self._entries:
                max_bytes = self._explicit_limit or min(self._memory_limit, _MAX_DEFAULT_BYTES)
                path_store = self._get_path_store()
                entries = self._entries[:_MAX_PROBLEMS]
                sizes = [entry.n_bytes + path_store.count_bytes(entry) for entry in entries]
                n_within_limit = int(np.cumsum(sizes).searchsorted(max_bytes, "right"))
                self._entries = self._entries[: max(n_within_limit, 1)]

    def get_held_out_matrix(self, estimator: Any, X: Any) -> KernelMatrix | None:
        """Return the kernel between the training set of `estimator`, if it is cached, and X."""
        entry_reference = self._entry_by_estimator.get(estimator)
        entry = entry_reference() if entry_reference else None
        if entry is None:
            return None
        for key, matrix in entry.held_out_sets:
            if key.is_equal_to(X):
                return matrix
        matrix = entry.problem.make_held_out_matrix(X)
        held_out_sets = [(_ArraySnapshot(X), matrix), *entry.held_out_sets]
        entry.held_out_sets = held_out_sets[:_MAX_RECENT_ITEMS]
        return matrix


class RefitCache(FitCache):
    """The cache for the refit of a search.

    Args:
        shared_problem: The problem on all rows whose kernel the folds have shared, if any.
        warm_start: The solution of one fold for the same parameters, if any.
    """

    def __init__(
        self,
        memory_limit: int,
        solver: str,
        shared_problem: Problem | None,
        warm_start: CrossFoldWarmStart | None,
    ) -> None:
        super().__init__(memory_limit, is_reused=False, search_solver=solver)
        self._shared_problem = shared_problem
        self._warm_start = warm_start

    def get_path(
        self, estimator: Any, kernel: Kernel, X: Any, targets: Array, weights: Array
    ) -> RegularizationPath:
        shared_problem = self._shared_problem
        if shared_problem is None:
            problem = super().get_path(estimator, kernel, X, targets, weights).problem
        else:
            problem = shared_problem.copy_with_weights(weights, shared_problem.memory_budget)
        return RegularizationPath(problem, kernel, self._warm_start)


class _FitIntercepted(BaseException):
    """Aborts a fit. It is not an `Exception`, so that meta-estimators do not catch it."""


class FitInterceptor(FitCache):
    """Captures the arguments of `fit` of one SVM inside a model, without solving it."""

    # The `cache_size` that identifies that SVM. Only a parameter survives `clone`.
    MARKER_CACHE_SIZE = 200.0 + 2.0**-20

    def on_fit_start(self, estimator: Any, X: Any, y: Any, sample_weight: Any) -> None:
        if estimator.cache_size == self.MARKER_CACHE_SIZE:
            raise _FitIntercepted(estimator, X, y, sample_weight)

    def intercept(self, fit: Callable[[], Any]) -> tuple[Any, ...]:
        """Call `fit`, and return the marked SVM with its X, y and sample_weight."""
        try:
            with self.activate():
                fit()
        except _FitIntercepted as interception:
            return interception.args
        raise ValueError("Fitting the estimator did not fit the SVM inside it.")


def get_current_fit_cache() -> FitCache:
    """Return the active cache, or else that of the running trial, or else a disabled one."""
    if activation := _activation.get():
        return activation.fit_cache
    if scope := get_current_scope():
        fit_cache: FitCache = scope.shared.get(__name__) or FitCache()
        return scope.shared.setdefault(__name__, fit_cache)  # type: ignore[no-any-return]
    return FitCache(is_reused=False)
