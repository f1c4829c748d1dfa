"""In a worker: the contenders of one race, each made ready and judged, then timed in shuffled rounds."""

import functools
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitforbit.audit.data.frameworks import FRAMEWORKS, dtype_named
from bitforbit.audit.gpu import driver, graph_capture
from bitforbit.core.devices import index_of
from bitforbit.studies.harness.timing import timed
from bitforbit.studies.softmax import implementations as contenders
from bitforbit.studies.softmax import workloads as cases
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.checks.outputs import Setting, digest
from bitforbit.studies.softmax.results import COPY, INDUCTOR, NUMPY, OURS, Entry, Lap, Unavailable, Work
from bitforbit.studies.softmax.workloads import Case

_DISTINCT_ROWS = 16  # Later rows repeat them, which spares the host and changes no time.
_GRAPH_ELEMENTS = 1 << 28  # A graph of larger calls has fewer of them.
_COPIES = 7  # of the input that a race holds: its own, four results and a rival's temporaries
_HOST_CALLS = 200
_TURN_S = 0.01
_SETTLE_S = 0.025  # OpenMP's threads spin for a while after their work, on the next contender's cores.


class _Lane(NamedTuple):
    run: Callable[[], Any]
    calls: int  # in one run
    right: bool
    row_digest: str
    kept: Any


def _repeated(call: Callable[[], Any], times: int) -> Callable[[], Any]:
    def run() -> Any:
        for _ in range(times - 1):
            call()  # Its result is dropped, so every call gets the same memory.
        return call()

    return run


class _Track:
    def __init__(self, setting: Setting, work: Work) -> None:
        self._extent, self._work = setting.extent, work
        self._device = "cpu" if work.clock == "CPU" else setting.device
        rows = Case("normal", min(work.rows, _DISTINCT_ROWS), work.columns).drawn(setting.seed)
        self._host = rows.astype(dtype_named(work.dtype))
        self._inputs: dict[str, Any] = {}
        self.lanes: dict[Entry, _Lane] = {}

    def _library(self, name: str) -> str:
        """Ours takes the rivals' tensors where there are any, so that all pay for the same allocator."""
        if name not in (OURS, COPY):
            return contenders.library(name, self._device)
        try:
            return contenders.library(INDUCTOR, self._device)
        except Unavailable:
            if self._work.dtype != "float32":
                raise
            return contenders.library(NUMPY, self._device)

    def input(self, arrays: str) -> Any:
        if arrays not in self._inputs:
            work, rows = self._work, contenders.upload(self._host, arrays, self._device)
            if arrays == "torch":
                if self._device != "cpu":
                    self._require_room()
                x = rows.new_empty((work.rows, work.columns))
            else:
                x = FRAMEWORKS[arrays].module.empty((work.rows, work.columns), rows.dtype)
            for start in range(0, work.rows, len(rows)):
                x[start : start + len(rows)] = rows[: work.rows - start]
            self._inputs[arrays] = x
        return self._inputs[arrays]

    def _require_room(self) -> None:
        cuda, work = contenders.pytorch(self._device).cuda, self._work
        cuda.empty_cache()
        if (needed := _COPIES * work.rows * work.columns * self._host.itemsize) > cuda.mem_get_info()[0]:
            raise Unavailable(f"It needs {needed / 1e9:.3g} GB of free GPU memory.")

    @functools.cached_property
    def _out(self) -> Any:
        """Shared by all who take CuPy's arrays."""
        return FRAMEWORKS["cupy"].module.empty((self._work.rows, self._work.columns), np.float32)

    def _call(self, name: str, arrays: str) -> Callable[[], Any]:
        x, module = self.input(arrays), FRAMEWORKS[arrays].module
        if name == COPY and arrays == "cupy":
            return functools.partial(contenders.launching().copy, self._out, x)
        if name == COPY:
            return functools.partial(module.multiply, x, 2, out=module.empty_like(x))
        function = contenders.function(name, self._work.operator, self._device)
        if arrays == "cupy":
            return functools.partial(function, x, out=self._out)
        return functools.partial(function, x)

    def _as_graph(self, entry: Entry, arrays: str, calls: int) -> tuple[Callable[[], Any], Any, Any]:
        """The replay, the array that it fills, and what must outlive it."""
        if entry.contender in VARIANTS:
            x, variant = self.input(arrays), VARIANTS[entry.contender]
            launches = contenders.launching().Launches(variant, entry.tile, x, self._out)
            return launches.as_studied(calls), self._out, None
        call = self._call(entry.contender, arrays)
        call()  # Compiling and tuning come first.
        driver.synchronize()
        if arrays == "cupy":
            return contenders.launching().Graph(index_of(self._device), call, calls), self._out, None
        replay, (result, _) = graph_capture.captured(arrays, _repeated(call, calls))
        return replay, result, (call, result)

    @functools.cached_property
    def _expected(self) -> np.ndarray:
        return cases.expected(self._host, self._work.operator)

    def _judged(self, result: Any, arrays: str) -> tuple[bool, str]:
        """The first row and the last few."""
        rows, count = self._work.rows, len(self._host)
        first, last = (FRAMEWORKS[arrays].to_host(each) for each in (result[:1], result[rows - count :]))
        wanted = self._expected[[0, *(row % count for row in range(rows - count, rows))]]
        got = np.concatenate([first, last])
        if self._work.dtype == "float32":
            return cases.Errors.of(got, wanted).ok, digest(first)
        return cases.excess(got, wanted, relative=2.0**-7) <= 1, digest(first)  # one step of bfloat16

    def enter(self, entry: Entry) -> None:
        if entry in self.lanes:
            return
        work, arrays, kept = self._work, self._library(entry.contender), None
        if work.clock == "GPU":
            calls = max(1, min(self._extent.calls, _GRAPH_ELEMENTS // (work.rows * work.columns)))
            run, result, kept = self._as_graph(entry, arrays, calls)
            contenders.poison(result)
            run()
        else:
            call = self._call(entry.contender, arrays)
            call()
            calls = _HOST_CALLS if work.clock == "host" else math.ceil(_TURN_S / timed(call)[1])
            run = _repeated(call, calls)
            result = call()
        driver.synchronize()
        verdict = (True, "") if entry.contender == COPY else self._judged(result, arrays)
        self.lanes[entry] = _Lane(run, calls, *verdict, kept)

    def turn(self, entry: Entry) -> float:
        """The seconds of one call. An untimed run comes first, and warms the caches."""
        lane, clock = self.lanes[entry], self._work.clock
        if clock == "CPU":
            time.sleep(_SETTLE_S)
        queueing_s = timed(lane.run)[1]
        driver.synchronize()
        if clock != "GPU":
            seconds = timed(lane.run)[1]
            driver.synchronize()
            return seconds / lane.calls
        # The stream is held up until everything is queued, so that Python's time counts against nobody.
        context = next(each for each in driver.contexts() if each.index == index_of(self._device))
        context.delay(1 + int(2000 * queueing_s))
        context.mark(0)
        lane.run()
        context.mark(1)
        return context.marked_s() / lane.calls


_track = functools.lru_cache(1)(_Track)


def enter(setting: Setting, work: Work, entry: Entry) -> None:
    _track(setting, work).enter(entry)


def rounds(setting: Setting, work: Work, entries: Sequence[Entry]) -> tuple[Lap, ...]:
    track, order = _track(setting, work), random.Random(setting.seed)
    for entry in entries:  # Another's failure may have cost the worker that had them.
        track.enter(entry)
    times_s: dict[Entry, list[float]] = {entry: [] for entry in entries}
    for _ in range(setting.extent.rounds):
        for entry in order.sample(entries, len(entries)):
            times_s[entry].append(track.turn(entry))
    lanes = track.lanes
    return tuple(
        Lap(*each, tuple(times_s[each]), lanes[each].right, lanes[each].row_digest) for each in entries
    )


def compile_ahead(setting: Setting, work: Work) -> None:
    """Fills the compilers' caches on disk."""
    x = _Track(setting, work).input("torch")
    for name in INDUCTOR, OURS:
        contenders.function(name, work.operator, setting.device)(x)
    driver.synchronize()
