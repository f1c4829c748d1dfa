"""The GPU baseline: two kernels a step, captured in a CUDA graph. Importing it needs CuPy."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver

from bitforbit.brain import Connectome
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.brain.models.stepping import NEVER
from bitforbit.core import cuda, rng
from bitforbit.core.sizes import ceil_div
from bitforbit.studies.brain.baselines.cuda_graph_source import source
from bitforbit.studies.brain.workloads import PARAMETERS, Load, Spikes
from bitforbit.studies.harness.timing import repeated

INITIAL_CAPACITY = 1 << 22  # spikes; a run that has more is repeated with a larger log

_QUEUES = PARAMETERS.delay_steps + 1
_STEPS_IN_GRAPH = 16 * _QUEUES
_PAD = 2048  # The most cells of a block, and the most blocks that deliver.


class Shape(NamedTuple):
    """How the kernels are launched. It changes the speed, and no spike."""

    cells_per_thread: int
    update_threads: int
    deliver_blocks: int
    deliver_threads: int


class StepGraph:
    """One load on one GPU. Memory and graphs are made before the clock starts, which favours the baseline."""

    def __init__(self, cns: Connectome, load: Load, index: int) -> None:
        graph, gpu = graph_of(cns), cuda.gpu(index)
        self._gpu, self._shift = gpu, graph.shift
        self._draws = (load.threshold, *map(int, rng.halves(load.seed)))
        self._padded = padded = ceil_div(cns.n_neurons, _PAD) * _PAD
        at_rest, driven = np.zeros((4, padded), np.float32), np.zeros(padded, bool)
        at_rest[0], at_rest[2].view(np.int32)[cns.n_neurons :] = PARAMETERS.rest_mv, NEVER
        driven[cns.indices(load.ids)] = True
        with gpu.current():
            self._kernels, memory = gpu.module(source(graph.edges.dtype)), cuda.Memory(gpu)
            self._rows, self._edges, self._ids = map(memory.upload, (graph.rows, graph.edges, cns.ids))
            self._at_rest, self._state, self._driven = map(memory.upload, (at_rest, at_rest, driven))
            self._queues = memory.zeros((_QUEUES, padded, 2), np.int32)
            self._queued, self._clock = memory.zeros(_QUEUES, np.int32), memory.zeros(2, np.int64)
            self._memory, self._records = memory, memory.empty(INITIAL_CAPACITY, np.uint32)

    @property
    def device_bytes(self) -> int:
        return self._memory.held_bytes

    def fastest_shape(self, steps: int) -> Shape:
        """Try shapes for one kernel and then for the other, on the first steps of the load."""
        multiprocessors = self._gpu.multiprocessors

        def seconds(shape: Shape) -> float:
            return min(self.run(steps, shape, 2)[0])

        best = Shape(2, 256, min(4 * multiprocessors, _PAD), 256)
        updates = [(cells, threads) for cells in (1, 2, 4) for threads in (128, 256, 512)]
        best = min((Shape(*update, *best[2:]) for update in updates), key=seconds)
        blocks = [min(count, _PAD) for count in (8, *(n * multiprocessors - 1 for n in (1, 2, 4, 8)))]
        deliveries = [(count, threads) for count in blocks for threads in (128, 256, 512)]
        return min((Shape(*best[:2], *delivery) for delivery in deliveries), key=seconds)

    def run(self, steps: int, shape: Shape, repeats: int) -> tuple[tuple[float, ...], Spikes]:
        """After a warm-up, the seconds from rest until every spike is on the host; and the last spikes."""
        gpu = self._gpu
        with gpu.current():
            starts = self._memory.zeros(steps + 1, np.int64)
            while True:
                with self._launches(steps, shape, starts) as launches:
                    self._simulate(launches)
                    if (needed := int(gpu.download(starts)[-1])) <= self._records.size:
                        return self._timed(launches, starts, repeats)
                self._records = self._memory.empty(needed, np.uint32)
                self._memory.release()

    def _timed(
        self, launches: list[Any], starts: cuda.Array, repeats: int
    ) -> tuple[tuple[float, ...], Spikes]:
        gpu, records = self._gpu, self._records
        cells = np.frombuffer(cupy.cuda.alloc_pinned_memory(records.nbytes), np.uint32, records.size)

        def until_on_host() -> tuple[np.ndarray, int]:
            self._simulate(launches)
            on_host = gpu.download(starts)
            count = min(int(on_host[-1]), records.size)
            gpu.copy(cells.ctypes.data, records.pointer, count * cells.itemsize)
            gpu.synchronize()
            return on_host, count

        (on_host, count), samples_s = repeated(until_on_host, repeats)
        return samples_s, Spikes(on_host, cells[:count].copy())

    def _simulate(self, launches: list[Any]) -> None:
        gpu = self._gpu
        gpu.copy(self._state.pointer, self._at_rest.pointer, self._state.nbytes)
        for array in self._queued, self._clock:
            gpu.fill(array.pointer, 0, array.nbytes)
        for graph in launches:
            cuda.call("cuGraphLaunch", graph, gpu.stream.handle)

    @contextlib.contextmanager
    def _launches(self, steps: int, shape: Shape, starts: cuda.Array) -> Iterator[list[Any]]:
        """The graphs that, launched in order, take so many steps."""
        full, remainder = divmod(steps, _STEPS_IN_GRAPH)
        launches = []
        with contextlib.ExitStack() as stack:
            for length, times in (_STEPS_IN_GRAPH, full), (remainder, 1):
                if length and times:
                    graph = self._captured(length, shape, starts)
                    stack.callback(driver.cuGraphExecDestroy, graph)
                    launches += [graph] * times
            yield launches

    def _captured(self, steps: int, shape: Shape, starts: cuda.Array) -> Any:
        update, deliver = getattr(self._kernels, f"update_{shape.cells_per_thread}"), self._kernels.deliver
        stream, padded, queues, queued = self._gpu.stream.handle, self._padded, self._queues, self._queued
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # A first launch loads its kernel.
        cuda.call("cuStreamBeginCapture", stream, mode)
        try:
            for step in range(steps):
                now, after, due = (t % _QUEUES for t in (step, step + 1, step + 1 - PARAMETERS.delay_steps))
                update(
                    padded // (shape.cells_per_thread * shape.update_threads), shape.update_threads,
                    self._state, padded, self._driven, self._ids, *self._draws, self._rows,
                    queues.at(2 * padded * now), queued.at(now), self._clock,
                    self._records, self._records.size,
                )  # fmt: skip
                deliver(
                    shape.deliver_blocks + 1, shape.deliver_threads,
                    queues.at(2 * padded * due), queued.at(due), self._edges, self._shift,
                    self._state.at(3 * padded), queued.at(now), queued.at(after), self._clock, starts,
                )  # fmt: skip
        finally:
            graph = cuda.call("cuStreamEndCapture", stream)
        try:
            return cuda.call("cuGraphInstantiate", graph, 0)
        finally:
            driver.cuGraphDestroy(graph)
