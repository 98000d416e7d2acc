import threading
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from optuna_nrga._utils import (
    DeadlineExceededError,
    borrow_buffer,
    parallel_context,
    parallel_map,
    raise_if_cancelled,
    resolve_thread_count,
)


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_nested_maps_preserve_item_order():
    with parallel_context(2):
        rows = parallel_map(lambda i: parallel_map(lambda j: (i, j), range(3)), range(4))
    assert rows == [[(i, j) for j in range(3)] for i in range(4)]


def test_single_item_map_leaves_all_threads_to_nested_map():
    barrier = threading.Barrier(4, timeout=60)

    def run_inner_map(_):
        return parallel_map(lambda _: barrier.wait(), range(4))

    with parallel_context(4):
        (arrival_indices,) = parallel_map(run_inner_map, [0])
    assert sorted(arrival_indices) == [0, 1, 2, 3]


def test_concurrent_jobs_share_the_thread_limit():
    entered = threading.Event()
    done = threading.Event()

    def get_thread_id(_):
        time.sleep(0.01)
        return threading.get_ident()

    def run_other_job():
        with parallel_context(2):
            entered.set()
            done.wait(60)

    thread = threading.Thread(target=run_other_job)
    thread.start()
    entered.wait(60)
    with parallel_context(2):
        thread_ids = parallel_map(get_thread_id, range(6))
    done.set()
    thread.join()
    assert set(thread_ids) == {threading.get_ident()}


def test_blas_is_limited_to_one_thread_until_outermost_context_exits():
    original_counts = get_blas_thread_counts()
    with parallel_context(2):
        with parallel_context(2):
            pass
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == original_counts


def test_failure_in_one_thread_cancels_the_other_threads():
    loop_started = threading.Event()
    loop_timed_out = threading.Event()

    def run_task(index):
        if index == 1:
            assert loop_started.wait(60)
            raise KeyError(index)
        loop_started.set()
        timeout_time = time.monotonic() + 10
        while time.monotonic() < timeout_time:
            raise_if_cancelled()
            time.sleep(0.001)
        loop_timed_out.set()

    # The context has no deadline, so only the failure of task 1 can cancel task 0.
    with parallel_context(2), pytest.raises(KeyError):
        parallel_map(run_task, range(2))
    assert not loop_timed_out.is_set()


def test_map_raises_when_deadline_has_passed():
    with parallel_context(2, time.monotonic() - 1), pytest.raises(DeadlineExceededError):
        parallel_map(abs, range(2))


def test_omp_num_threads_limits_only_negative_n_jobs(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert resolve_thread_count(-1) == 1
    assert resolve_thread_count(None) == 1
    assert resolve_thread_count(np.int64(3)) == 3


def test_buffers_are_exclusive_and_reused_only_within_a_job():
    with parallel_context(2):
        with borrow_buffer("block", 100) as first, borrow_buffer("block", 100) as second:
            assert first is not second
        with (
            parallel_context(),
            borrow_buffer("block", 50) as reused,
            borrow_buffer("block", 500) as larger,
        ):
            assert reused is first
            assert len(larger) >= 500
    with parallel_context(2), borrow_buffer("block", 100) as buffer_of_next_job:
        assert buffer_of_next_job is not first
