"""The GPU back end's data: groups of cells, the projections between them, states and voltage bounds."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine.cuda.source import source
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.synapses import Graph
from bitforbit.core import cuda
from bitforbit.core.cuda import Array
from bitforbit.core.sizes import ceil_div

PAD = 64  # `step_dense` reads two words of a mask at once.
BLOCK = 256
WORKSPACE_BYTES = 256 << 20


class DeviceGraph:
    """A graph on a GPU, with the memory that its runs work in: asking the driver for some is slow."""

    def __init__(self, graph: Graph, index: int) -> None:
        self.gpu = cuda.gpu(index)
        with self.gpu.current():
            self.memory = cuda.Memory(self.gpu)
            self.rows, self.edges = self.memory.upload(graph.rows), self.memory.upload(graph.edges)
            self.cells = self.memory.upload(np.arange(len(graph.rows), dtype=np.int32))
            self.cuts: dict[int, Array] = {}  # of the whole graph, by the size of a part
            self.initial: tuple[weakref.ref[Any], Array] | None = None  # a definition, and its `Plan.initial`
            self.report = self.gpu.mapped(3, np.int64)  # of `step_quiet`
            self._workspace_bytes = min(WORKSPACE_BYTES, (4 << 20) + 2048 * len(graph.rows))
            self._max_bytes = 2 * self.memory.held_bytes + WORKSPACE_BYTES
            self.memory.empty(self._workspace_bytes, np.uint8)

    def trim(self) -> None:
        """Free the memory that an unusually large run took."""
        if self.memory.held_bytes > self._max_bytes:
            self.memory.release()
            self.memory.empty(self._workspace_bytes, np.uint8)


def graph_on_device(graph: Graph, index: int) -> DeviceGraph:
    if index not in graph.on_devices:
        graph.on_devices[index] = DeviceGraph(graph, index)
    return graph.on_devices[index]


@dataclass(frozen=True, eq=False)
class Group:
    cells: np.ndarray
    padded: int
    on_device: Array
    local: Array  # [cell] int32: its index in the group, or -1
    drive_indices: Array  # [padded] int32: its index among the driven cells, or -1
    graph: Graph

    @cached_property
    def outgoing(self) -> int:
        """The capacity for all its edges."""
        is_all = self.cells.size == self.graph.lengths.size
        return self.graph.edges.size if is_all else int(self.graph.lengths.take(self.cells).sum())


@dataclass(eq=False)
class Projection:
    sources: Group
    targets: Group
    rows: Array
    edges: Array
    edge_counter: Array | int  # see `induce`; or the number of edges, once the host knows it
    cuts: dict[int, Array] = field(default_factory=dict)  # for the sizes of part last used
    # What resident_edges.py keeps about a group's projection to itself.
    fired: Any = False  # [cell] bool, in any trial so far
    resident_edges: Any = None
    dense_windows: float = 0  # for which `step_dense` takes over


class Draws(NamedTuple):
    """The random input of a batch's trials. Variants of one trial share a draw."""

    batch: range
    trials: Array  # [draw] int64: the request's
    indices: np.ndarray  # [trial of the batch] int64: its draw
    on_device: Array | None  # the same, for variants


def _silence_table(plan: Plan) -> np.ndarray:
    """The keys, and after them the pairs that CHOOSE_SILENCES reads."""
    if not plan.variants:
        return plan.silences
    begins, ends = plan.variants.silences.T
    pairs = np.stack([begins - plan.silences.size - 2 * np.arange(plan.trials), ends - begins], axis=1)
    return np.append(plan.silences, pairs)


class Subgraphs:
    """The methods of `Engine` that advance no time."""

    def __init__(self, graph: Graph, plan: Plan, index: int) -> None:
        self._graph, self._plan, self._device_graph = graph, plan, graph_on_device(graph, index)
        self._gpu, self._memory = self._device_graph.gpu, self._device_graph.memory
        self._queued_levels: tuple[Array | None, Array | None] = None, None  # a state, and its levels
        # A single trial's blocks are small, and gain from twice the registers.
        self._block_threads = 512 if plan.trials == 1 else 1024
        self._oversubscribed = plan.trials > self._gpu.multiprocessors
        shape = plan.window, graph.edges.dtype, plan.fires_once, self._block_threads
        with self._gpu.current():
            self._kernels = self._gpu.module(
                source(plan.model, *shape, plan.variants is not None, self._oversubscribed)
            )
            self._most_quiet_bytes: int = self._kernels.step_quiet.most_shared_bytes
            self._initial, upload = self._uploaded_initial(), self._memory.upload
            stops, self.currents = (
                upload(table) if plan.model.has_current else None for table in plan.currents[2:]
            )
        # The arguments that `neuron.cuh` calls CONSTANT_PARAMETERS.
        self.constants = [*plan.constants, stops, self.currents, *plan.currents.table.shape, *plan.key]

    def _uploaded_initial(self) -> Array:
        """Parameters by cell make it megabytes, so the last model's is kept. Only currents change it."""
        plan, graph = self._plan, self._device_graph
        if plan.model.has_current:
            return self._memory.upload(plan.initial)
        if graph.initial is None or graph.initial[0]() is not plan.request.neuron:
            graph.initial = weakref.ref(plan.request.neuron), self._memory.upload(plan.initial)
        return graph.initial[1]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        plan = self._plan
        with self._gpu.current():
            self._silences, *tables = self._memory.upload_all(_silence_table(plan), *plan.drive)
            self._last_draws: Draws | None = None
            self._drive = SimpleNamespace(**dict(zip(plan.drive._fields, tables, strict=True)))
            try:
                yield
            finally:
                del self._silences, self._last_draws, self._drive
            self._device_graph.trim()

    def _draws(self, batch: range) -> Draws:
        if self._last_draws is None or self._last_draws.batch != batch:
            trials, indices = np.arange(batch.start, batch.stop), np.arange(len(batch))
            if variants := self._plan.variants:
                trials, indices = np.unique(variants.trials[trials], return_inverse=True)
            upload = self._memory.upload
            self._last_draws = Draws(batch, upload(trials), indices, variants and upload(indices))
        return self._last_draws

    def _silencing(self, trial: int, alone: bool = False) -> tuple[int, int]:
        """A kernel's `silences` and `silence_count`: for the trials from this one on, or for it alone."""
        plan, keys = self._plan, self._plan.silenced(trial)
        if plan.variants and not alone:
            return self._silences.at(plan.silences.size + 2 * trial), 0
        return self._silences.at(keys.start), keys.stop - keys.start

    def device_bytes(self) -> int:
        return self._memory.held_bytes

    def group(self, cells: np.ndarray) -> Group:
        memory, padded, driven = self._memory, max(1, ceil_div(cells.size, PAD)) * PAD, self._drive.cells
        on_device = local = self._device_graph.cells
        drive_indices = memory.empty(padded, np.int32)
        if cells.size < self._plan.cells:
            on_device, local = memory.upload(cells), memory.empty(self._plan.cells, np.int32)
            self._gpu.fill(local.pointer, 0xFF, local.nbytes)
        self._kernels.index_cells(
            ceil_div(padded, BLOCK),
            BLOCK,
            on_device,
            cells.size,
            padded,
            driven,
            driven.size,
            None if local is on_device else local,
            drive_indices,
        )
        return Group(cells, padded, on_device, local, drive_indices, self._graph)

    def connect(self, sources: Group, targets: Group) -> Projection:
        graph, memory, count = self._device_graph, self._memory, sources.cells.size
        if count == targets.cells.size == self._plan.cells:
            return Projection(sources, targets, graph.rows, graph.edges, graph.edges.size, graph.cuts)
        rows, edge_counter = memory.empty((count, 2), np.int32), memory.zeros(2, np.int32)
        edges = memory.empty(sources.outgoing, graph.edges.dtype)
        self._kernels.induce(
            ceil_div(32 * count, BLOCK), BLOCK,
            graph.rows, graph.edges, self._graph.shift, sources.on_device, count, targets.local,
            rows, edges, edge_counter,
        )  # fmt: skip
        return Projection(sources, targets, rows, edges, edge_counter)

    def _edge_count(self, projection: Projection) -> int:
        if isinstance(projection.edge_counter, Array):
            projection.edge_counter = int(self._gpu.download(projection.edge_counter)[1])
        return projection.edge_counter

    def _cuts(self, projection: Projection, part_size: int) -> Array:
        """[part, source, 2] of a projection within a group: each row's edges that end in each part."""
        count, padded = projection.targets.cells.size, projection.targets.padded
        if (parts := ceil_div(padded, part_size)) == 1:
            return projection.rows
        if part_size not in projection.cuts:
            for older in list(projection.cuts)[:-1]:
                del projection.cuts[older]
            cuts = self._memory.empty((parts, padded, 2), np.int32)
            self._kernels.cut(
                ceil_div(count * (parts + 1), BLOCK), BLOCK,
                projection.rows, projection.edges, self._graph.shift, count, padded, parts, part_size, cuts,
            )  # fmt: skip
            projection.cuts[part_size] = cuts
        return projection.cuts[part_size]

    def at_rest(self, group: Group, trials: np.ndarray) -> Array:
        model, initial = self._plan.model, self._initial
        state = self._memory.empty((trials.size, model.rows, group.padded), model.dtype)
        self._kernels.reset_to_rest(
            ceil_div(trials.size * group.padded, BLOCK), BLOCK,
            state, trials.size, group.on_device, group.cells.size, group.padded, initial, initial.shape[1],
            self._memory.upload(trials.astype(np.int64)) if model.has_noise else None,
        )  # fmt: skip
        return state

    def merge(self, group: Group, *others: tuple[Group, Array]) -> Array:
        state = self.at_rest(group, np.zeros(others[0][1].shape[0], np.int64))
        rows = state.shape[0] * state.shape[1]
        for other, other_state in others:
            self._kernels.embed(
                ceil_div(rows * other.cells.size, BLOCK), BLOCK,
                state, group.padded, group.local,
                other_state, other.padded, other.on_device, other.cells.size, rows,
            )  # fmt: skip
        return state

    def read(self, group: Group, state: Array, rows: slice) -> np.ndarray:
        host = self._gpu.download_columns(state, slice(rows.start * group.padded, rows.stop * group.padded))
        return host.reshape(len(host), -1, group.padded)[:, :, : group.cells.size]

    def write(self, group: Group, trials: np.ndarray, rows: np.ndarray) -> Array:
        state = self._gpu.download(self.at_rest(group, trials))
        state[:, : rows.shape[1], : group.cells.size] = rows
        return self._memory.upload(state)

    def _bounds(self, group: Group, state: Array | None) -> Array:
        graph, bound, sums = (
            self._device_graph,
            self._plan.bound,
            self._memory.zeros(self._plan.cells, np.uint64),
        )
        assert bound is not None
        trials, min_peak = (0, bound.single_spike_peak) if state is None else (state.shape[0], 0.0)
        self._kernels.bounds(
            ceil_div(32 * group.cells.size, BLOCK), BLOCK,
            graph.rows, graph.edges, self._graph.shift, group.on_device, group.cells.size,
            state, trials, group.padded, min_peak, bound.scale, sums,
        )  # fmt: skip
        return sums

    def _queue_levels(self, group: Group, state: Array | None) -> Array:
        sums, levels = self._bounds(group, state), self._memory.empty(self._plan.cells, np.uint8)
        self._kernels.levels(ceil_div(sums.size, BLOCK), BLOCK, sums, sums.size, levels)
        self._queued_levels = state, levels
        return levels

    def levels(self, group: Group, state: Array | None) -> np.ndarray:
        queued_state, levels = self._queued_levels
        if state is None or state is not queued_state or levels is None:
            levels = self._queue_levels(group, state)
        self._queued_levels = None, None
        return self._gpu.download(levels)

    def excited(self, group: Group, state: Array, row: int, level: float) -> np.ndarray:
        trials, count = state.shape[0], group.cells.size
        grid, flags = ceil_div(trials * group.padded, BLOCK), self._memory.zeros(trials, np.int32)
        self._kernels.excited(grid, BLOCK, state, trials, count, group.padded, row, level, flags)
        return self._gpu.download(flags) != 0
