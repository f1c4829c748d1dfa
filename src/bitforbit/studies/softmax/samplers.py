"""The worker's side of a benchmark: it checks each implementation, then times all in shuffled rounds."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bitforbit.audit.data.frameworks import FRAMEWORKS, dtype_named
from bitforbit.audit.gpu import driver, graph_capture
from bitforbit.core.devices import index_of
from bitforbit.studies.harness.isolation import Unavailable
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import looped, rounds, timed
from bitforbit.studies.softmax import implementations, language, workloads
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.implementations import launch
from bitforbit.studies.softmax.results import COPY, INDUCTOR, NUMPY, Entry, EntryTiming, Workload
from bitforbit.studies.softmax.workloads import Case, Setting, digest

_DISTINCT_ROWS = 16  # Later rows repeat them, which spares the host and changes no time.
_GRAPH_ELEMENTS = 1 << 28  # A graph of larger calls has fewer of them.
_COPIES = 7  # of the input that a benchmark holds: its own, four results and a baseline's temporaries
_HOST_CALLS = 200
_SAMPLE_S = 0.01
_SETTLE_S = 0.025  # OpenMP's threads spin for a while after their work, on the next implementation's cores.


class _Prepared(NamedTuple):
    run: Callable[[], Any]
    calls: int  # in one run
    timing: EntryTiming  # without its samples
    keep_alive: Any  # what a captured graph points to


class _Sampler:
    def __init__(self, setting: Setting, workload: Workload) -> None:
        self._sizes, self._workload = setting.sizes, workload
        self._device = "cpu" if workload.clock == "CPU" else setting.device
        rows = Case("normal", min(workload.rows, _DISTINCT_ROWS), workload.columns).drawn(setting.seed)
        self._host = rows.astype(dtype_named(workload.dtype))
        self._inputs: dict[str, Any] = {}
        self.prepared: dict[Entry, _Prepared] = {}

    def _library(self, name: str) -> str:
        """The array library to use. Ours takes PyTorch's if it can, so that both pay for one allocator."""
        if name not in (OURS, COPY):
            return implementations.library(name, self._device)
        try:
            return implementations.library(INDUCTOR, self._device)
        except Unavailable:
            if self._workload.dtype != "float32" or self._workload.operator in language.OURS:
                raise
            return implementations.library(NUMPY, self._device)

    def input(self, arrays: str) -> Any:
        if arrays not in self._inputs:
            workload, rows = self._workload, implementations.upload(self._host, arrays, self._device)
            if arrays == "torch":
                if self._device != "cpu":
                    self._require_memory()
                x = rows.new_empty((workload.rows, workload.columns))
            else:
                x = FRAMEWORKS[arrays].module.empty((workload.rows, workload.columns), rows.dtype)
            for start in range(0, workload.rows, len(rows)):
                x[start : start + len(rows)] = rows[: workload.rows - start]
            self._inputs[arrays] = x
        return self._inputs[arrays]

    def _require_memory(self) -> None:
        cuda, workload = implementations.pytorch(self._device).cuda, self._workload
        cuda.empty_cache()
        needed = _COPIES * workload.rows * workload.columns * self._host.itemsize
        if needed > cuda.mem_get_info()[0]:
            raise Unavailable(f"It needs {needed / 1e9:.3g} GB of free GPU memory.")

    @functools.cached_property
    def _out(self) -> Any:
        """The output of all entries that take CuPy's arrays."""
        return FRAMEWORKS["cupy"].module.empty((self._workload.rows, self._workload.columns), np.float32)

    def _call(self, name: str, arrays: str) -> Callable[[], Any]:
        x, module = self.input(arrays), FRAMEWORKS[arrays].module
        if name == COPY and arrays == "cupy":
            return functools.partial(launch.copy, self._out, x)
        if name == COPY:
            return functools.partial(module.multiply, x, 2, out=module.empty_like(x))
        function = implementations.function(name, self._workload.operator, self._device)
        if self._workload.operator in language.OURS:
            numbers = implementations.upload(np.arange(self._workload.rows), arrays, self._device)
            return functools.partial(function, x, numbers)
        if arrays == "cupy":
            return functools.partial(function, x, out=self._out)
        return functools.partial(function, x)

    def _as_graph(self, entry: Entry, arrays: str, calls: int) -> tuple[Callable[[], Any], Any, Any]:
        """Capture a CUDA graph. Returns its launcher, its output, and the objects that must stay alive."""
        if entry.implementation in VARIANTS:
            x, variant = self.input(arrays), VARIANTS[entry.implementation]
            launches = launch.Launches(variant, entry.tile, x, self._out)
            return launches.runner(calls), self._out, None
        call = self._call(entry.implementation, arrays)
        call()  # Compiling and tuning come first.
        driver.synchronize()
        if arrays == "cupy":
            return launch.Graph(index_of(self._device), call, calls), self._out, None
        replay, (result, _) = graph_capture.captured(arrays, looped(call, calls))
        return replay, result, (call, result)

    @functools.cached_property
    def _expected(self) -> np.ndarray:
        return workloads.expected(self._host, self._workload.operator)

    def _checked(self, result: Any, arrays: str) -> tuple[bool, str]:
        """Whether the first row and the last few are correct, and the first one's digest."""
        if isinstance(result, tuple):
            results = list(map(FRAMEWORKS[arrays].to_host, result))
            return language.is_right(self._workload.operator, self._host, results), digest(results[0][:1])
        rows, count = self._workload.rows, len(self._host)
        first, last = (FRAMEWORKS[arrays].to_host(part) for part in (result[:1], result[rows - count :]))
        wanted = self._expected[[0, *(row % count for row in range(rows - count, rows))]]
        got = np.concatenate([first, last])
        if self._workload.dtype == "float32":
            return workloads.Errors.of(got, wanted).ok, digest(first)
        return workloads.excess(got, wanted, relative=2.0**-7) <= 1, digest(first)  # one step of bfloat16

    def prepare(self, entry: Entry) -> None:
        if entry in self.prepared:
            return
        name, workload = entry.implementation, self._workload
        arrays, kept = self._library(name), None
        if workload.clock == "GPU":
            calls = max(1, min(self._sizes.calls, _GRAPH_ELEMENTS // (workload.rows * workload.columns)))
            run, result, kept = self._as_graph(entry, arrays, calls)
            for array in result if isinstance(result, tuple) else [result]:
                implementations.poison(array)
            run()
        else:
            call = self._call(name, arrays)
            call()
            calls = _HOST_CALLS if workload.clock == "host" else math.ceil(_SAMPLE_S / timed(call)[1])
            run = looped(call, calls)
            result = call()
        driver.synchronize()
        verdict = (True, "") if name == COPY else self._checked(result, arrays)
        self.prepared[entry] = _Prepared(run, calls, EntryTiming(name, (), entry.tile, *verdict), kept)

    def sample(self, entry: Entry) -> float:
        """The seconds of one call. An untimed run comes first, and warms the caches."""
        prepared, clock = self.prepared[entry], self._workload.clock
        if clock == "CPU":
            time.sleep(_SETTLE_S)
        queueing_s = timed(prepared.run)[1]
        driver.synchronize()
        if clock != "GPU":
            seconds = timed(prepared.run)[1]
            driver.synchronize()
            return seconds / prepared.calls
        # The stream is stalled until everything is queued, so that the events do not time Python.
        context = next(gpu for gpu in driver.contexts() if gpu.index == index_of(self._device))
        context.delay(1 + int(2000 * queueing_s))
        context.mark(0)
        prepared.run()
        context.mark(1)
        return context.marked_s() / prepared.calls


_sampler = functools.lru_cache(1)(_Sampler)


def prepare(setting: Setting, workload: Workload, entry: Entry) -> None:
    _sampler(setting, workload).prepare(entry)


def timings(setting: Setting, workload: Workload, entries: Sequence[Entry]) -> tuple[EntryTiming, ...]:
    sampler = _sampler(setting, workload)
    for entry in entries:  # The worker may have restarted since they were prepared.
        sampler.prepare(entry)
    times_s, ready = rounds(sampler.sample, entries, setting.sizes.rounds, setting.seed), sampler.prepared
    return tuple(replace(ready[entry].timing, samples_s=times_s[entry]) for entry in entries)


def compile_ahead(setting: Setting, workload: Workload) -> None:
    """Fill the compilers' caches on disk."""
    x = _Sampler(setting, workload).input("torch")
    for name in INDUCTOR, OURS:
        implementations.function(name, workload.operator, setting.device)(x)
    driver.synchronize()
