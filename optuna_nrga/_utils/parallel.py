"""A nestable parallel map on one thread pool, which all jobs of the process share.

A job is an outermost `parallel_context`, with all the contexts and maps that are nested in it.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from numbers import Integral
from typing import Any

import joblib

from optuna_nrga._utils.buffer_pool import pool_buffers
from optuna_nrga._utils.cancellation import (
    CancellationScope,
    current_cancellation_scope,
    raise_if_cancelled,
)
from optuna_nrga._utils.process_settings import limit_blas_to_one_thread

# The `thread_limit` of the innermost `parallel_context`, or `None` outside any.
_current_thread_limit: ContextVar[int | None] = ContextVar("optuna_nrga.thread_limit", default=None)


class _ThreadPool:
    """The executor of one process, and the number of threads that its jobs keep busy."""

    def __init__(self) -> None:
        self.core_count: int = joblib.cpu_count()
        self.executor = ThreadPoolExecutor(max(2 * self.core_count, 8), thread_name_prefix="nrga")
        self._lock = threading.Lock()
        self._busy_count = 0

    def adjust_busy_count(self, delta: int) -> None:
        with self._lock:
            self._busy_count += delta

    def reserve_threads(self, requested_count: int, thread_limit: int) -> int:
        """Mark up to `requested_count` threads as busy within `thread_limit`. Return how many."""
        with self._lock:
            reserved_count = max(min(thread_limit - self._busy_count, requested_count), 0)
            self._busy_count += reserved_count
        return reserved_count


@functools.cache
def _get_thread_pool(pid: int) -> _ThreadPool:
    # Keyed by process ID, because threads do not survive a fork.
    return _ThreadPool()


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the number of threads that `n_jobs` specifies, by scikit-learn's convention."""
    if n_jobs is None:
        return 1
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a non-zero integer, not {n_jobs!r}.")
    if n_jobs > 0:
        return int(n_jobs)
    core_count = _get_thread_pool(os.getpid()).core_count
    # joblib and Dask set this variable to the number of cores of each worker process.
    worker_core_count = os.environ.get("OMP_NUM_THREADS", "")
    if worker_core_count.isdigit():
        core_count = min(core_count, int(worker_core_count))
    return max(core_count + 1 + int(n_jobs), 1)


@contextmanager
def parallel_context(thread_limit: int | None = None, deadline: float = math.inf) -> Iterator[None]:
    """Enable threads in `parallel_map`, and limit BLAS to one thread.

    Args:
        thread_limit: `parallel_map` adds threads only while fewer than this many are busy in the
            process. The default is the limit of the enclosing context, or else the core count.
        deadline: The value of `time.monotonic()` after which `raise_if_cancelled` raises
            `DeadlineExceededError`.
    """
    enclosing_limit = _current_thread_limit.get()
    thread_limit = thread_limit or enclosing_limit or resolve_thread_count(-1)
    scope = CancellationScope(deadline, current_cancellation_scope.get())
    limit_token = _current_thread_limit.set(thread_limit)
    scope_token = current_cancellation_scope.set(scope)
    try:
        with _acquire_job_resources() if enclosing_limit is None else nullcontext():
            yield
    finally:
        current_cancellation_scope.reset(scope_token)
        _current_thread_limit.reset(limit_token)


@contextmanager
def _acquire_job_resources() -> Iterator[None]:
    """Count the calling thread as busy, pool buffers, and limit BLAS to one thread."""
    pool = _get_thread_pool(os.getpid())
    pool.adjust_busy_count(1)
    try:
        with pool_buffers(), limit_blas_to_one_thread():
            yield
    finally:
        pool.adjust_busy_count(-1)


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each item, computed by the calling thread and any idle ones.

    Calls can be nested. The first exception cancels the other items, and is raised again here.
    Outside a `parallel_context`, the map is sequential.
    """
    thread_limit = _current_thread_limit.get()
    if thread_limit is None or len(items) < 2:
        return [function(item) for item in items]
    pool = _get_thread_pool(os.getpid())
    scope = CancellationScope(math.inf, current_cancellation_scope.get())
    results: list[Any] = [None] * len(items)
    pending_indices = iter(range(len(items)))

    def process_items() -> None:
        current_cancellation_scope.set(scope)
        try:
            for index in pending_indices:
                raise_if_cancelled()
                results[index] = function(items[index])
        except BaseException as error:
            scope.failure = scope.failure or error
        finally:
            pool.adjust_busy_count(-1)  # Other maps can use this core while the last items finish.

    reserved_count = pool.reserve_threads(len(items) - 1, thread_limit)
    futures = []
    with suppress(RuntimeError):  # An executor rejects tasks after the main thread has exited.
        for _ in range(reserved_count):
            futures.append(pool.executor.submit(copy_context().run, process_items))
    copy_context().run(process_items)
    started_futures = [future for future in futures if not future.cancel()]
    pool.adjust_busy_count(len(started_futures) - reserved_count)  # Release unused reservations.
    try:
        for future in started_futures:
            future.result()
    except KeyboardInterrupt as error:
        scope.failure = error
        wait(started_futures)
    pool.adjust_busy_count(1)  # The calling thread resumes.
    if scope.failure is not None:
        raise scope.failure
    return results


def split_range(start: int, stop: int, size: int) -> list[slice]:
    """Split `range(start, stop)` into slices of `size` elements. The last one can be shorter."""
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
