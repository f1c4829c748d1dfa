"""Times calls that take turns, so that a change in the machine's load falls on all alike."""

import importlib
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitforbit.audit.gpu import graph_capture
from bitforbit.core import pool
from bitforbit.core.arrays import CUPY, TORCH, Library

_ROUNDS = 7
_STEADY = 1.5
_CALLS_A_GRAPH = 10  # Launching a graph takes as long as a small kernel.
_SETTLE_S = 0.005  # OpenMP's threads spin for a while after their work, on the next contender's cores.

Call = Callable[[], Any]


@dataclass(frozen=True)
class Stopwatch:
    library: Library
    device: str
    threads: int
    seconds: float  # For each contender.
    unsteady: set[str] = field(default_factory=set)  # Calls whose rounds have lain far apart.

    def wait(self) -> None:
        if self.library is CUPY:
            importlib.import_module("cupy").cuda.Device().synchronize()
        elif self.device != "cpu":
            importlib.import_module("torch").cuda.synchronize()

    def _each_s(self, call: Call, count: int) -> float:
        self.wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        self.wait()
        return (time.perf_counter() - start) / count

    def as_stream(self, calls: Mapping[str, Call]) -> dict[str, float]:
        """Each one's best round: other programs only ever add time, and most of all to OpenMP's barriers."""
        counts, times = {}, {name: list[float]() for name in calls}
        for name, call in calls.items():
            call()
            counts[name] = max(1, int(self.seconds / _ROUNDS / self._each_s(call, 2)))
        for _ in range(_ROUNDS):
            for name, call in calls.items():
                if self.device == "cpu":
                    time.sleep(_SETTLE_S)
                call()
                times[name].append(self._each_s(call, counts[name]))
        self.unsteady.update(
            name for name, each in times.items() if statistics.median(each) > _STEADY * min(each)
        )
        return {name: min(each) for name, each in times.items()}

    def as_graph(self, calls: Mapping[str, Call]) -> dict[str, float]:
        """Leaves out what cannot be captured, and everything on a CPU."""
        if self.device == "cpu":
            return {}
        replays, kept = {}, []
        for name, call in calls.items():

            def repeated(call: Call = call) -> None:
                for _ in range(_CALLS_A_GRAPH):
                    call()

            try:
                replays[name], memory = graph_capture.captured(
                    "torch" if self.library is TORCH else "cupy", repeated
                )
            except RuntimeError:
                self.wait()  # Raises if the failure has left CUDA unusable.
            else:
                kept.append(memory)
        return {name: each / _CALLS_A_GRAPH for name, each in self.as_stream(replays).items()}

    def copy_s(self, bytes_moved: int) -> float:
        """The fastest copy at hand that moves as many bytes, and so has as much help from caches."""
        host = np.ones(max(1, bytes_moved // 16), np.int64)
        source, target = (self.library.upload(host.copy(), self.device) for _ in range(2))

        def whole() -> None:
            target[...] = source

        if self.device != "cpu":
            return min(
                [*self.as_graph({"whole": whole}).values(), *self.as_stream({"whole": whole}).values()]
            )
        parts = list(
            zip(*(np.array_split(np.asarray(each), self.threads) for each in (target, source)), strict=True)
        )

        def shared_out() -> None:
            pool.for_each(lambda part: np.copyto(*parts[part]), self.threads, self.threads)

        return min(self.as_stream({"whole": whole, "shared out": shared_out}).values())
