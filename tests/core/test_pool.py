import contextlib
import multiprocessing
import os
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bitforbit import Error
from bitforbit.core import jit, machine, pool

TIMEOUT_S = 60  # Only a deadlock uses it up.


def on_every_thread(threads, task):
    """The results of tasks that can only end if they all run at once."""
    barrier, results = threading.Barrier(threads, timeout=TIMEOUT_S), [None] * threads

    def together(number):
        barrier.wait()
        results[number] = task()

    pool.for_each(together, threads, threads)
    return results


@pytest.mark.parametrize(("count", "threads"), [(0, 3), (1, 3), (100, 1), (100, 7)])
def test_each_task_runs_once_on_no_more_threads_than_asked(count, threads):
    done = []
    pool.for_each(lambda number: done.append((number, threading.get_ident())), count, threads)
    assert sorted(number for number, _ in done) == list(range(count))
    assert len({thread for _, thread in done}) <= threads


def test_threads_run_at_once_and_the_callers_is_one():
    threads = set(on_every_thread(5, threading.get_ident))
    assert len(threads) == 5 and threading.get_ident() in threads


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_reaches_the_caller_and_the_pool_lives_on(in_caller):
    caller = threading.get_ident()

    def task():
        if (threading.get_ident() == caller) == in_caller:
            raise KeyError("from a task")

    with pytest.raises(KeyError, match="from a task"):
        on_every_thread(3, task)
    assert on_every_thread(3, lambda: 1) == [1, 1, 1]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system has no affinities")
def test_a_thread_that_wakes_beside_its_caller_moves_and_stays_unpinned(monkeypatch):
    allowed, masks, pin = os.sched_getaffinity(0), [], os.sched_setaffinity
    monkeypatch.setattr(pool, "_core_finder", lambda: lambda: min(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda who, mask: masks.append(mask) or pin(who, mask))
    assert on_every_thread(2, lambda: os.sched_getaffinity(0)) == [allowed, allowed]
    assert masks == ([allowed - {min(allowed)}, allowed] if len(allowed) > 1 else [])


def test_two_python_threads_share_the_pool():
    barrier = threading.Barrier(6, timeout=TIMEOUT_S)
    with ThreadPoolExecutor(2) as callers:
        both = [callers.submit(on_every_thread, 3, barrier.wait) for _ in range(2)]
    assert sorted(both[0].result() + both[1].result()) == list(range(6))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_process_has_threads_of_its_own():
    on_every_thread(3, os.getpid)
    child = multiprocessing.get_context("fork").Process(target=on_every_thread, args=(3, os.getpid))
    child.start()
    child.join(TIMEOUT_S)
    status = child.exitcode
    child.kill()
    assert status == 0


@jit.kernel
def exchange(mode):
    return machine.exchange_float_mode(mode)


@contextlib.contextmanager
def flushing():
    """What loading a library that was linked with -ffast-math leaves behind."""
    modes = {"x86_64": 0x9FC0, "amd64": 0x9FC0, "aarch64": 1 << 24, "arm64": 1 << 24}
    if (mode := modes.get(platform.machine().lower())) is None:
        pytest.skip("this processor's floating-point mode is not known")
    before = exchange(mode)
    try:
        yield
    finally:
        exchange(before)


def keeps_subnormals():
    smallest = np.array([1], np.uint32).view(np.float32)
    return bool((smallest + smallest).view(np.uint32)[0] == 2)


def test_a_callers_flushing_is_undone_for_tasks_and_then_restored():
    pool.for_each(int, 1, 1)  # The compiler should not run in that mode.
    with flushing():
        assert not keeps_subnormals()
        assert on_every_thread(12, keeps_subnormals) == [True] * 12
        assert not keeps_subnormals()
        with pytest.raises(ZeroDivisionError):
            pool.for_each(lambda number: 1 // number, 1, 1)
        assert not keeps_subnormals()
    assert keeps_subnormals()


@jit.kernel
def take_turns(counter, order, thread, threads):
    for turn in range(thread, order.size, threads):
        pool.wait_for(counter, 0, turn)
        order[machine.fetch_add(counter, 0, 1)] = turn


def test_kernels_wait_for_each_other_with_more_threads_than_cores():
    threads, counter, order = pool.thread_count() + 2, np.zeros(1, np.int64), np.full(200, -1)
    pool.for_each(lambda thread: take_turns(counter, order, thread, threads), threads, threads)
    assert order.tolist() == list(range(200))


def test_the_default_is_the_cores_that_may_be_used(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 2, 4}, raising=False)
    for quota, expected in (8, 3), (2, 2):
        monkeypatch.setattr(pool, "_quota", lambda quota=quota: quota)
        assert pool.thread_count() == expected
    assert pool.thread_count(np.int32(9)) == 9


@pytest.mark.parametrize("threads", [0, -1, pool.MAX_THREADS + 1, 2.0, "2", True])
def test_a_bad_thread_count_is_an_error(threads):
    with pytest.raises(Error, match=r"threads is .*Give"):
        pool.thread_count(threads)


@pytest.mark.parametrize("threads", [0, 3])
def test_work_ahead_comes_in_order_and_stays_within_its_lead(threads):
    started = []
    for used, result in enumerate(pool.ahead(lambda n: started.append(n) or n * n, range(20), threads)):
        assert result == used * used
        assert len(started) <= used + 1 + threads
    assert sorted(started) == list(range(20))
    with pytest.raises(ZeroDivisionError):
        list(pool.ahead(lambda n: 1 / n, [2, 1, 0, 4], threads))
