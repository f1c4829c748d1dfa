"""The one timing loop. A time is a median over rounds, in which all implementations run in shuffled order."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from bitforbit import audit
from bitforbit.audit.checks import confidence

T = TypeVar("T")

MIN_ROUNDS = 8  # the fewest that give a 99% interval


@dataclass(frozen=True)
class Timing:
    """One implementation's seconds a call, with a sample for each round."""

    DERIVED: ClassVar[tuple[str, ...]] = ("wall_s",)

    implementation: str
    samples_s: tuple[float, ...] = field(repr=False)

    @property
    def wall_s(self) -> float:
        """The median of the samples."""
        return statistics.median(self.samples_s)


def timed(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """The result of one call, and its wall-clock seconds."""
    started = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - started


def looped(call: Callable[[], T], times: int) -> Callable[[], T]:
    """A function that calls `call` so many times in a row, and returns the last result."""

    def loop() -> T:
        for _ in range(times - 1):
            call()  # Its result is dropped, so every call gets the same memory.
        return call()

    return loop


def rounds(
    sample: Callable[[T], float], names: Sequence[T], count: int, seed: int = 0, budget_s: float = math.inf
) -> Mapping[T, tuple[float, ...]]:
    """Take `sample(name)` once a round for each name. Shuffling spreads a change in load over all alike.

    There are `count` rounds. Once `budget_s` is spent, `MIN_ROUNDS` are enough.
    """
    order, deadline = random.Random(seed), time.monotonic() + budget_s
    samples_s: dict[T, list[float]] = {name: [] for name in names}
    for done in range(count):
        if done >= MIN_ROUNDS and time.monotonic() >= deadline:
            break
        for name in order.sample(names, len(names)):
            samples_s[name].append(sample(name))
    return {name: tuple(samples) for name, samples in samples_s.items()}


def repeated(call: Callable[[], T], repeats: int) -> tuple[T, tuple[float, ...]]:
    """Time one implementation after a warm-up. Returns its last result, and the seconds of each call."""
    latest = [call()]

    def sample(_: None) -> float:
        latest.clear()  # Freed first, so that it adds to neither this call's time nor its peak memory.
        result, seconds = timed(call)
        latest.append(result)
        return seconds

    samples_s = rounds(sample, [None], repeats)[None]
    return latest[0], samples_s


def speedup(baseline_s: Sequence[float], ours_s: Sequence[float]) -> audit.Speedup:
    """The median over the rounds of the baseline's time divided by ours, with the sign test's interval."""
    return confidence.paired([baseline_s], [ours_s])[0]
