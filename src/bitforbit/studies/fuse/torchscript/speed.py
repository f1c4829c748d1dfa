"""Call times, as a stream of calls from Python and as a replayed CUDA graph."""

import importlib
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.audit.gpu import graph_capture
from bitforbit.core import pool
from bitforbit.core.arrays import CUPY, TORCH, Library
from bitforbit.studies.harness.timing import looped, rounds, timed

_ROUNDS = 7
_STEADY = 1.5  # the most that a median may exceed the fastest round
_CALLS_PER_GRAPH = 10  # Launching a graph takes as long as a small kernel.
_SETTLE_S = 0.005  # OpenMP's threads spin for a while after their work, on the next implementation's cores.

Call = Callable[[], Any]


@dataclass
class Timer:
    library: Library
    device: str
    threads: int
    seconds: float  # for each implementation
    seed: int
    unsteady: bool = False  # whether some call's rounds have lain far apart

    def wait(self) -> None:
        if self.library is CUPY:
            importlib.import_module("cupy").cuda.Device().synchronize()
        elif self.device != "cpu":
            importlib.import_module("torch").cuda.synchronize()

    def timed(self, call: Call) -> tuple[Any, float]:
        """A call's result, and the seconds from an idle device until it is idle again."""
        self.wait()
        result, calling_s = timed(call)
        return result, calling_s + timed(self.wait)[1]

    def as_stream(self, calls: Mapping[str, Call]) -> dict[str, float]:
        """The median seconds of each call."""

        def sample(name: str, count: int) -> float:
            if self.device == "cpu":
                time.sleep(_SETTLE_S)
            calls[name]()
            return self.timed(looped(calls[name], count))[1] / count

        counts = {name: max(1, int(self.seconds / _ROUNDS / sample(name, 2))) for name in calls}
        samples_s = rounds(lambda name: sample(name, counts[name]), list(calls), _ROUNDS, self.seed)
        medians_s = {name: statistics.median(samples) for name, samples in samples_s.items()}
        self.unsteady |= any(medians_s[name] > _STEADY * min(samples_s[name]) for name in calls)
        return medians_s

    def as_graph(self, calls: Mapping[str, Call]) -> dict[str, float]:
        """Leaves out what cannot be captured, and everything on a CPU."""
        captures, library = {}, "torch" if self.library is TORCH else "cupy"
        for name in calls if self.device != "cpu" else ():
            try:
                captures[name] = graph_capture.captured(library, looped(calls[name], _CALLS_PER_GRAPH))
            except RuntimeError:
                self.wait()  # Raises if the failure has left CUDA unusable.
        medians_s = self.as_stream({name: replay for name, (replay, _) in captures.items()})
        return {name: seconds / _CALLS_PER_GRAPH for name, seconds in medians_s.items()}

    def copy_s(self, bytes_moved: int) -> float:
        """The fastest copy at hand that moves as many bytes, and so has as much help from caches."""
        host = np.ones(max(1, bytes_moved // 16), np.int64)
        source, target = (self.library.upload(host.copy(), self.device) for _ in range(2))
        copies: dict[str, Call] = {"whole": lambda: target.__setitem__(..., source)}
        if self.device == "cpu":
            n = self.threads
            targets, sources = (np.array_split(np.asarray(array), n) for array in (target, source))
            copies["threaded"] = lambda: pool.for_each(lambda i: np.copyto(targets[i], sources[i]), n, n)
        return min([*self.as_graph(copies).values(), *self.as_stream(copies).values()])
