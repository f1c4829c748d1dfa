"""Wall-clock times of calls, here or in a process that has done nothing else."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet

T = TypeVar("T")


def timed(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    began = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - began


def repeated(
    call: Callable[[], T], repeats: int, label: str = "", progress: Progress = quiet
) -> tuple[T, tuple[float, ...]]:
    """The last result, and the seconds of each call after a warm-up."""
    walls_s, result = [], None
    for done in range(1 + repeats):
        progress(label, done, 1 + repeats)
        del result  # Its memory is neither in the next one's peak nor freed on its time.
        result, wall_s = timed(call)
        walls_s.append(wall_s)
    assert result is not None
    return result, tuple(walls_s[1:])


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(function, *arguments).result()
        except BrokenExecutor:
            raise Error("A measuring process died, perhaps out of memory. Measure a smaller size.") from None
