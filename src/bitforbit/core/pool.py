"""The one pool of threads, and the floating-point mode that work runs in."""

import collections
import concurrent.futures
import contextlib
import ctypes
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from bitforbit.core import machine
from bitforbit.core.errors import Error
from bitforbit.core.jit import kernel, routine

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 1024
_SPINS = 400  # A few microseconds. A thread that takes longer has probably been preempted.


@kernel
def _exchange_float_mode(mode: int) -> int:
    return machine.exchange_float_mode(mode)


@contextlib.contextmanager
def default_float_mode() -> Iterator[None]:
    """Undo, for the block, any flushing or rounding that another library left set on this thread."""
    previous = _exchange_float_mode(machine.DEFAULT_FLOAT_MODE)
    try:
        yield
    finally:
        _exchange_float_mode(previous)


@functools.cache
def _quota() -> int:
    """The CPU quota of this process's container, in cores."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return MAX_THREADS


def thread_count(threads: int | None = None) -> int:
    """The requested number of threads, or else one for each usable core."""
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, _quota(), MAX_THREADS)
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer):
        raise Error(f"threads is {threads!r}. Give a whole number, or None to use every core.")
    if not 1 <= threads <= MAX_THREADS:
        raise Error(f"threads is {threads}. Give 1 to {MAX_THREADS}, or None to use every core.")
    return int(threads)


@functools.cache
def _executor(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """Keyed on the process, since a fork copies the pool but none of its threads."""
    return concurrent.futures.ThreadPoolExecutor(MAX_THREADS, "bitforbit")


@functools.cache
def _core_finder() -> Callable[[], int] | None:
    """`sched_getcpu`, called with the GIL held: releasing it could run the thread that is being moved."""
    return getattr(ctypes.PyDLL(None), "sched_getcpu", None) if hasattr(os, "sched_setaffinity") else None


def _core() -> int | None:
    return finder() if (finder := _core_finder()) else None


def _leave_if_on(core: int | None) -> None:
    """Move this thread from that core to another, and pin it to none.

    Linux may keep waking a thread on its waker's core while other cores idle. Once moved, it stays there.
    """
    if core is None or _core() != core:
        return
    with contextlib.suppress(OSError):
        if others := (allowed := os.sched_getaffinity(0)) - {core}:
            os.sched_setaffinity(0, others)
            os.sched_setaffinity(0, allowed)


def for_each(task: Callable[[int], object], count: int, threads: int) -> None:
    """Call `task(0)` to `task(count - 1)` on up to `threads` threads, the caller's among them."""
    numbers = itertools.count()
    stopped = False

    def work() -> None:
        with default_float_mode():
            while not stopped and (number := next(numbers)) < count:
                task(number)

    def assist(caller_core: int | None) -> None:
        _leave_if_on(caller_core)
        work()

    workers = [_executor(os.getpid()).submit(assist, _core()) for _ in range(min(threads, count) - 1)]
    try:
        work()
    finally:
        stopped = True
        for worker in workers:
            worker.result()


def ahead(task: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, with up to `threads` other threads working on the next items while the caller uses a result."""

    def work(item: T, caller_core: int | None) -> R:
        _leave_if_on(caller_core)
        with default_float_mode():
            return task(item)

    pending: collections.deque[concurrent.futures.Future[R]] = collections.deque()
    try:
        for item in items:
            pending.append(_executor(os.getpid()).submit(work, item, _core()))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        concurrent.futures.wait(pending)


@routine
def wait_for(counters: np.ndarray, index: int, value: int) -> None:
    """Inside a kernel, wait until other threads have raised a counter to `value`."""
    spins = 0
    while machine.acquire(counters, index) < value:
        spins += 1
        if spins < _SPINS:
            machine.pause()
        else:
            machine.give_way()
