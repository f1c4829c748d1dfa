"""A cohort on a GPU: tasks of like size share a launch of trials.cu."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitforbit.brain.engine.cohort.cuda_source import POSITION_BITS, THREADS, ring_stride, source
from bitforbit.brain.engine.cohort.tables import PAD, Launch, Of, Readouts, Results, Tables, Task, Total
from bitforbit.brain.engine.cuda.subgraph import graph_on_device
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.synapses import Graph
from bitforbit.core.cuda import Kernel
from bitforbit.core.sizes import ceil_div

# These decide speed alone.
SPARE_SPIKES = 96  # A window's queue holds one for each cell, and these.
DRAWN_WORDS = 1024  # events that are drawn at a time, unless one window has more
BLOCK_OVERHEAD_BYTES = 1536  # of shared memory: the driver's, and the kernel's own variables
MIN_WARPS = 2  # One counts spikes while the other delivers them.


class _Shape(NamedTuple):
    """A launch for the tasks of up to so many cells."""

    cells: int
    drawn: int  # words of events
    has_state: bool  # whether that fits into shared memory too
    shared_bytes: int
    resident: int  # blocks on a multiprocessor


class Cuda:
    max_cost = 1 << 27  # well under 100 ms
    max_launch_cost = 1 << 62  # The kernel watches the time itself.

    def __init__(
        self,
        graph: Graph,
        plan: Plan,
        tables: Tables,
        readouts: Readouts,
        latencies: bool,
        g_row: int,
        index: int,
    ) -> None:
        self._plan, self._tables, self._readouts, self._latencies = plan, tables, readouts, latencies
        self._shift, self._g_row, self._device_graph = graph.shift, g_row, graph_on_device(graph, index)
        self._gpu, self._memory = self._device_graph.gpu, self._device_graph.memory
        self._source = functools.partial(source, plan.model, plan.window, graph.edges.dtype)
        with self._gpu.current():
            self._room = self._kernel(has_state=True).most_shared_bytes
        self._cell_bytes = 4 * (plan.windows_in_delay * ring_stride(plan.window) + 2)
        fitting = (self._room - 4 * (2 + SPARE_SPIKES + DRAWN_WORDS)) // (self._cell_bytes + 4)
        self.max_cells = min(fitting, 1 << POSITION_BITS) // PAD * PAD or -1
        self.slots = self._gpu.multiprocessors

    def _kernel(self, has_state: bool) -> Kernel:
        return self._gpu.module(self._source(not has_state)).trials

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._gpu.current():
            arrays = self._tables.integers, self._tables.reals, self._readouts.members, self._readouts.windows
            self._fixed = [self._memory.upload(array) for array in arrays]
            try:
                yield
            finally:
                del self._fixed
            self._device_graph.trim()

    def _shape(self, cells: int, driven: int) -> _Shape:
        model, cells = self._plan.model, max(1, ceil_div(cells, PAD)) * PAD
        drawn = max(DRAWN_WORDS, min(ceil_div(driven, 2) * 2, cells))
        shared_bytes = cells * self._cell_bytes + 4 * (2 + SPARE_SPIKES + drawn)
        with_state = shared_bytes + cells * model.rows * model.dtype.itemsize
        if has_state := with_state <= self._room:
            shared_bytes = with_state
        resident = (self._gpu.shared_bytes + BLOCK_OVERHEAD_BYTES) // (shared_bytes + BLOCK_OVERHEAD_BYTES)
        return _Shape(cells, drawn, has_state, shared_bytes, min(resident, THREADS // 32 // MIN_WARPS))

    def _classes(self, sizes: np.ndarray, driven: int) -> Iterator[tuple[int, int, _Shape]]:
        """Cuts tasks of descending size wherever enough smaller ones would fit more to a multiprocessor."""
        distinct, starts = np.unique(-ceil_div(sizes, PAD) * PAD, return_index=True)
        first, shape = 0, self._shape(int(sizes[0]), driven)
        for size, start in zip(distinct.tolist(), starts.tolist(), strict=True):
            smaller = self._shape(-size, driven)
            is_better = 2 * smaller.resident >= 3 * shape.resident or smaller.has_state > shape.has_state
            if is_better and sizes.size - first > 2 * shape.resident * self.slots:
                start = max(start, first + shape.resident * self.slots)  # Idle blocks cost nothing.
                if start < sizes.size - self.slots:
                    yield first, start, shape
                    first, shape = start, self._shape(int(sizes[start]), driven)
        yield first, sizes.size, shape

    def run(self, launch: Launch) -> Results:
        plan, memory, gpu, tasks = self._plan, self._memory, self._gpu, launch.tasks
        sizes, width = launch.conditions[tasks[:, Task.CONDITION], Of.CELL_COUNT], len(self._readouts.windows)
        order = np.argsort(-sizes, kind="stable").astype(np.int32)
        classes = list(self._classes(sizes[order], int(launch.conditions[:, Of.DRIVEN_COUNT].max())))
        arrays = launch.conditions, *launch.networks, tasks, order
        conditions, table, initial, edges, on_device, ordered = map(memory.upload, arrays)
        integers, reals, members, windows = self._fixed
        totals, counts = (memory.zeros((len(tasks), columns), np.int32) for columns in (len(Total), width))
        first_steps = memory.empty((len(tasks), width * self._latencies), np.uint32)
        gpu.fill(first_steps.pointer, 0xFF, first_steps.nbytes)
        peaks, taken = memory.empty(int(sizes.sum()), np.float32), memory.zeros(len(classes), np.int32)

        left = np.array([last - first for first, last, _ in classes])
        while left.any():
            for index in np.flatnonzero(left).tolist():
                first, last, shape = classes[index]
                blocks = min(int(left[index]), shape.resident * self.slots)
                warps = THREADS // 32 // ceil_div(blocks, self.slots)
                warps = max(MIN_WARPS, ceil_div(shape.cells // 32, ceil_div(shape.cells // 32, warps)))
                rows = blocks * plan.model.rows
                spare = None if shape.has_state else memory.empty((rows, shape.cells), plan.model.dtype)
                self._kernel(shape.has_state)(
                    blocks, 32 * warps,
                    conditions, integers, reals, table, initial, table.shape[1], edges, self._shift,
                    members, windows, width, plan.delay, plan.steps, self._g_row, *plan.key,
                    on_device, totals, counts, first_steps if first_steps.size else None, peaks,
                    ordered.at(first), last - first, taken.at(index), plan.tuning.cohort_launch_cycles,
                    shape.cells, shape.cells + SPARE_SPIKES, shape.drawn, spare,
                    shared_bytes=shape.shared_bytes,
                )  # fmt: skip
            left = np.maximum([last - first for first, last, _ in classes] - gpu.download(taken), 0)
        return Results(*map(gpu.download, (totals, counts, first_steps, peaks)))
