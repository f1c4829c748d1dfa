"""The half of the GPU engine in which no time passes: groups of cells, their wiring, states and bounds."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine.cuda.source import source
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.synapses import Graph
from bitforbit.brain.models import ROWS
from bitforbit.core import cuda
from bitforbit.core.cuda import Array
from bitforbit.core.sizes import ceil_div

PAD = 64  # Tiles read two words of a mask at once.
BLOCK = 256
WORKSPACE_BYTES = 256 << 20


def ceil(count: int, unit: int) -> int:
    return ceil_div(count, unit)


class Resident:
    """A graph on a GPU, with the memory that its runs work in: asking the driver for some is slow."""

    def __init__(self, graph: Graph, index: int) -> None:
        self.gpu = cuda.gpu(index)
        with self.gpu.current():
            self.memory = cuda.Memory(self.gpu)
            self.rows, self.edges = self.memory.upload(graph.rows), self.memory.upload(graph.edges)
            self.cells = self.memory.upload(np.arange(len(graph.rows), dtype=np.int32))
            self._workspace_bytes = min(WORKSPACE_BYTES, (4 << 20) + 2048 * len(graph.rows))
            self._most_bytes = 2 * self.memory.held_bytes + WORKSPACE_BYTES
            self.memory.empty(self._workspace_bytes, np.uint8)

    def trim(self) -> None:
        """Give back what an unusually large run took."""
        if self.memory.held_bytes > self._most_bytes:
            self.memory.release()
            self.memory.empty(self._workspace_bytes, np.uint8)


def resident(graph: Graph, index: int) -> Resident:
    if index not in graph.on_devices:
        graph.on_devices[index] = Resident(graph, index)
    return graph.on_devices[index]


@dataclass(frozen=True, eq=False)
class Group:
    cells: np.ndarray
    padded: int
    on_device: Array
    place: Array  # [cell] int32: its number in the group, or -1
    numbers: Array  # [padded] int32: its number in the drive, or -1
    outgoing: int  # room for all its edges


@dataclass(eq=False)
class Wiring:
    sources: Group
    targets: Group
    rows: Array
    edges: Array
    tally: Array | int  # see `induce`; or the number of edges, once the host knows it
    cuts: dict[int, Array] = field(default_factory=dict)  # for the size of part last used
    # What cuda_sweeps.py knows of a group's own wiring.
    fired: Any = False  # [cell] bool, in any trial so far
    lists: Any = None
    pause: float = 0  # windows for which the tiles take over


class Draws(NamedTuple):
    """Whose random input the trials of a batch get. Variants of one trial share a draw."""

    batch: range
    trials: Array  # [draw] int64: the request's
    numbers: np.ndarray  # [trial of the batch] int64: its draw
    on_device: Array | None  # the same, for variants


def _silence_table(plan: Plan) -> np.ndarray:
    """The keys, and after them the pairs that CHOOSE_SILENCES reads."""
    if not plan.variants:
        return plan.silences
    begins, ends = plan.variants.silences.T
    pairs = np.stack([begins - plan.silences.size - 2 * np.arange(plan.trials), ends - begins], axis=1)
    return np.append(plan.silences, pairs)


class Groups:
    def __init__(self, graph: Graph, plan: Plan, index: int) -> None:
        self._graph, self._plan, self._resident = graph, plan, resident(graph, index)
        self._gpu, self._memory = self._resident.gpu, self._resident.memory
        # A lone trial's blocks are small, and gain from twice the registers.
        self._block_threads = 512 if plan.trials == 1 else 1024
        self._crowded = plan.trials > self._gpu.multiprocessors

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        plan, upload = self._plan, self._memory.upload
        with self._gpu.current():
            shape = plan.window, self._graph.edges.dtype, plan.fires_once, self._block_threads
            self._kernels = self._gpu.module(
                source(plan.model, *shape, plan.variants is not None, self._crowded)
            )
            self._silences = upload(_silence_table(plan))
            self._last_draws: Draws | None = None
            self._drive = SimpleNamespace(
                **{name: upload(each) for name, each in plan.drive._asdict().items()}
            )
            try:
                yield
            finally:
                del self._silences, self._last_draws, self._drive
            self._resident.trim()

    def _draws(self, batch: range) -> Draws:
        if self._last_draws is None or self._last_draws.batch != batch:
            trials, numbers = np.arange(batch.start, batch.stop), np.arange(len(batch))
            if variants := self._plan.variants:
                trials, numbers = np.unique(variants.trials[trials], return_inverse=True)
            upload = self._memory.upload
            self._last_draws = Draws(batch, upload(trials), numbers, variants and upload(numbers))
        return self._last_draws

    def _silencing(self, trial: int, alone: bool = False) -> tuple[int, int]:
        """A kernel's `silences` and `silence_count`: for the trials from this one on, or for it alone."""
        plan, own = self._plan, self._plan.silenced(trial)
        if plan.variants and not alone:
            return self._silences.at(plan.silences.size + 2 * trial), 0
        return self._silences.at(own.start), own.stop - own.start

    def device_bytes(self) -> int:
        return self._memory.held_bytes

    def group(self, cells: np.ndarray) -> Group:
        memory, padded, driven = self._memory, max(1, ceil(cells.size, PAD)) * PAD, self._drive.cells
        place, numbers = memory.empty(self._plan.cells, np.int32), memory.empty(padded, np.int32)
        whole = cells.size == self._plan.cells
        on_device = self._resident.cells if whole else memory.upload(cells)
        self._gpu.fill(place.pointer, 0xFF, place.nbytes)
        self._kernels.enrol(
            ceil(padded, BLOCK), BLOCK, on_device, cells.size, padded, driven, driven.size, place, numbers
        )
        outgoing = self._graph.edges.size if whole else int(self._graph.lengths.take(cells).sum())
        return Group(cells, padded, on_device, place, numbers, outgoing)

    def connect(self, sources: Group, targets: Group) -> Wiring:
        whole, memory, count = self._resident, self._memory, sources.cells.size
        if count == targets.cells.size == self._plan.cells:
            return Wiring(sources, targets, whole.rows, whole.edges, whole.edges.size)
        rows, tally = memory.empty((count, 2), np.int32), memory.zeros(2, np.int32)
        edges = memory.empty(sources.outgoing, whole.edges.dtype)
        self._kernels.induce(
            ceil(32 * count, BLOCK), BLOCK,
            whole.rows, whole.edges, self._graph.shift, sources.on_device, count, targets.place,
            rows, edges, tally,
        )  # fmt: skip
        return Wiring(sources, targets, rows, edges, tally)

    def _edge_count(self, wiring: Wiring) -> int:
        if isinstance(wiring.tally, Array):
            wiring.tally = int(self._gpu.download(wiring.tally)[1])
        return wiring.tally

    def _cuts(self, wiring: Wiring, part_size: int) -> Array:
        """[part, source, 2] of a group's own wiring: the edges of each row that end in each part."""
        count, padded = wiring.targets.cells.size, wiring.targets.padded
        if (parts := ceil(padded, part_size)) == 1:
            return wiring.rows
        if part_size not in wiring.cuts:
            wiring.cuts = {part_size: self._memory.empty((parts, padded, 2), np.int32)}
            self._kernels.cut(
                ceil(count * (parts + 1), BLOCK), BLOCK,
                wiring.rows, wiring.edges, self._graph.shift, count, padded, parts, part_size,
                wiring.cuts[part_size],
            )  # fmt: skip
        return wiring.cuts[part_size]

    def at_rest(self, group: Group, trials: int) -> Array:
        state = self._memory.empty((trials, ROWS, group.padded), self._plan.model.dtype)
        grid, v = ceil(trials * group.padded, BLOCK), float(self._plan.constants[0])
        self._kernels.rest(grid, BLOCK, state, trials, group.cells.size, group.padded, v)
        return state

    def merge(self, group: Group, *others: tuple[Group, Array]) -> Array:
        state = self.at_rest(group, others[0][1].shape[0])
        rows = state.shape[0] * ROWS
        for other, its_state in others:
            self._kernels.embed(
                ceil(rows * other.cells.size, BLOCK), BLOCK,
                state, group.padded, group.place,
                its_state, other.padded, other.on_device, other.cells.size, rows,
            )  # fmt: skip
        return state

    def read(self, group: Group, state: Array, rows: slice) -> np.ndarray:
        host = self._gpu.download_columns(state, slice(rows.start * group.padded, rows.stop * group.padded))
        return host.reshape(len(host), -1, group.padded)[:, :, : group.cells.size]

    def write(self, group: Group, rows: np.ndarray) -> Array:
        state = self._gpu.download(self.at_rest(group, len(rows)))
        state[:, :, : group.cells.size] = rows
        return self._memory.upload(state)

    def _bounds(self, group: Group, state: Array | None) -> Array:
        whole, bound, sums = self._resident, self._plan.bound, self._memory.zeros(self._plan.cells, np.uint64)
        assert bound is not None
        trials, least_peak = (0, bound.lone_peak) if state is None else (state.shape[0], 0.0)
        self._kernels.bounds(
            ceil(32 * group.cells.size, BLOCK), BLOCK,
            whole.rows, whole.edges, self._graph.shift, group.on_device, group.cells.size,
            state, trials, group.padded, least_peak, bound.scale, sums,
        )  # fmt: skip
        return sums

    def levels(self, group: Group, state: Array | None) -> np.ndarray:
        sums, found = self._bounds(group, state), self._memory.empty(self._plan.cells, np.uint8)
        self._kernels.levels(ceil(sums.size, BLOCK), BLOCK, sums, sums.size, found)
        return self._gpu.download(found)

    def excited(self, group: Group, state: Array) -> bool:
        trials, count, flag = state.shape[0], group.cells.size, self._memory.zeros(1, np.int32)
        grid = ceil(trials * group.padded, BLOCK)
        self._kernels.excited(grid, BLOCK, state, trials, count, group.padded, self._plan.safe_g, flag)
        return bool(self._gpu.download(flag)[0])
