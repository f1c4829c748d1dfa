"""A GPU as an engine. The kernels are in `kernels/`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.brain.cuda_source import SCATTER_LANES, TILE_THREADS, source
from bitforbit.brain.graph import Graph
from bitforbit.brain.log import Chunk, Span
from bitforbit.brain.models import ROWS
from bitforbit.brain.plan import Plan
from bitforbit.core import cuda, rng
from bitforbit.core.cuda import Array

# These decide speed and memory alone.
MOST_BLOCK_CELLS = 2048  # Beyond it one multiprocessor is slower than the tiles' trips to L2.
SMALLEST_PART = 256
LOG_RECORDS = 1 << 24  # room for the worst case
INPUT_BYTES = 32 << 20  # of the cells that follow a log
WORKSPACE_BYTES = 272 << 20
MOST_WINDOWS = 1024
EVENTS_IN_LAUNCH = 1 << 26  # for a multiprocessor, at worst: well under 100 ms

_PAD = 64  # Tiles read two words of a mask at once.
_BLOCK = 256


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


class Resident:
    """A graph on a GPU, with the memory that its runs work in: asking the driver for some is slow."""

    def __init__(self, graph: Graph, index: int) -> None:
        self.gpu = cuda.gpu(index)
        with self.gpu.current():
            self.memory = cuda.Memory(self.gpu)
            self.rows, self.edges = self.memory.upload(graph.rows), self.memory.upload(graph.edges)
            self._workspace_bytes = min(WORKSPACE_BYTES, (4 << 20) + 2048 * len(graph.rows))
            self._most_bytes = self.memory.held_bytes + WORKSPACE_BYTES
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


@dataclass(eq=False)
class Wiring:
    sources: Group
    targets: Group
    rows: Array
    edges: Array
    tally: Array | None  # see `induce`
    edge_count: int | None = None
    cuts: Array | None = None  # for tiles, [source, parts + 1]
    part_size: int = 0


class Cuda:
    batch_cells = 1 << 20
    resident_bytes = 96 << 20

    def __init__(self, graph: Graph, plan: Plan, index: int) -> None:
        self._graph, self._plan, self._resident = graph, plan, resident(graph, index)
        self._gpu, self._memory = self._resident.gpu, self._resident.memory

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        plan, upload = self._plan, self._memory.upload
        with self._gpu.current():
            self._kernels = self._gpu.module(source(plan.model, plan.window, self._graph.edges.dtype))
            self._constants, self._silences = upload(plan.constants), upload(plan.silences)
            self._drive: Any = plan.drive._make(map(upload, plan.drive))  # type: ignore[arg-type]
            try:
                yield
            finally:
                del self._constants, self._silences, self._drive
            self._resident.trim()

    def device_bytes(self) -> int:
        return self._memory.held_bytes

    def group(self, cells: np.ndarray) -> Group:
        memory, padded, driven = self._memory, max(1, _ceil(cells.size, _PAD)) * _PAD, self._drive.cells
        place, numbers = memory.empty(self._plan.cells, np.int32), memory.empty(padded, np.int32)
        on_device = memory.upload(cells)
        self._gpu.fill(place.pointer, 0xFF, place.nbytes)
        self._kernels.enrol(
            _ceil(padded, _BLOCK), _BLOCK, on_device, cells.size, padded, driven, driven.size, place, numbers
        )
        return Group(cells, padded, on_device, place, numbers)

    def connect(self, sources: Group, targets: Group) -> Wiring:
        whole, memory, count = self._resident, self._memory, sources.cells.size
        if count == targets.cells.size == self._plan.cells:
            return Wiring(sources, targets, whole.rows, whole.edges, None, whole.edges.size)
        rows, tally = memory.empty((count, 2), np.int32), memory.zeros((1, 2), np.int32)
        edges = memory.empty(int(self._graph.lengths.take(sources.cells).sum()), whole.edges.dtype)
        self._kernels.induce(
            _ceil(32 * count, _BLOCK), _BLOCK,
            whole.rows, whole.edges, self._graph.shift, sources.on_device, count, targets.place, rows, edges, tally,
        )  # fmt: skip
        return Wiring(sources, targets, rows, edges, tally)

    def at_rest(self, group: Group, trials: int) -> Array:
        state = self._memory.empty((trials, ROWS, group.padded), self._plan.model.dtype)
        self._kernels.rest(
            _ceil(trials * group.padded, _BLOCK), _BLOCK, state, trials, group.cells.size, group.padded, self._constants
        )  # fmt: skip
        return state

    def merge(self, whole: Group, one: Group, one_state: Array, other: Group, other_state: Array) -> Array:
        state = self.at_rest(whole, one_state.shape[0])
        rows = state.shape[0] * ROWS
        for group, part in (one, one_state), (other, other_state):
            self._kernels.embed(
                _ceil(rows * group.cells.size, _BLOCK), _BLOCK,
                state, whole.padded, whole.place, part, group.padded, group.on_device, group.cells.size, rows,
            )  # fmt: skip
        return state

    def read(self, group: Group, state: Array, rows: slice) -> np.ndarray:
        host = self._gpu.download_columns(state, slice(rows.start * group.padded, rows.stop * group.padded))
        return host.reshape(len(host), -1, group.padded)[:, :, : group.cells.size]

    def _block_bytes(self, group: Group) -> int:
        """The shared memory of `blocks`, or 0 if the group is for `tiles`."""
        plan = self._plan
        size = group.padded * (12 + ROWS * plan.model.dtype.itemsize + 4 * plan.windows_in_delay * plan.window)
        return size if group.padded <= MOST_BLOCK_CELLS and size <= self._kernels.blocks.most_shared_bytes else 0

    def most_windows(self, wiring: Wiring, trials: int) -> int:
        spikes, multiprocessors = self._plan.spikes_in_window, self._gpu.multiprocessors
        if wiring.edge_count is None:
            assert wiring.tally is not None
            wiring.edge_count = int(self._gpu.download(wiring.tally)[0, 1])
        if self._block_bytes(wiring.targets):
            events = wiring.edge_count * _ceil(trials, multiprocessors)
        else:
            events = wiring.edge_count // multiprocessors
        by_log = LOG_RECORDS // (trials * wiring.targets.padded * spikes)
        return min(by_log, EVENTS_IN_LAUNCH // (1 + events * spikes), MOST_WINDOWS)

    def advance(
        self, wiring: Wiring, state: Array, before: Chunk | None, span: Span, meanwhile: Callable[[], None]
    ) -> tuple[Array, Chunk]:
        plan, memory, group, trials = self._plan, self._memory, wiring.targets, len(span.trials)
        room = span.windows * group.cells.size * plan.spikes_in_window
        records, starts = memory.empty((trials, room), np.uint32), memory.zeros((trials, span.windows + 1), np.int64)
        state, events = memory.clone(state), self._events(span)
        ring = memory.zeros((trials, plan.windows_in_delay * plan.window, group.padded), wiring.edges.dtype)
        self._scatter(wiring, before, ring, span.start, span.start + plan.delay)

        def arguments(trial: int) -> tuple[Any, ...]:
            driven = plan.drive.cells.size
            return (
                state.at(trial * ROWS * group.padded), group.padded, group.on_device, group.numbers,
                events.at(trial * span.windows * driven), driven, self._constants,
                self._silences, self._silences.size, span.start, span.stop, plan.delay, plan.refractory,
                wiring.edges, self._graph.shift,
            )  # fmt: skip

        if shared_bytes := self._block_bytes(group):
            rounds = _ceil(group.padded, 1024)
            self._kernels.blocks(
                trials, _ceil(group.padded, 32 * rounds) * 32,
                *arguments(0), wiring.rows, ring, plan.windows_in_delay, starts, records, room,
                shared_bytes=shared_bytes,
            )  # fmt: skip
        else:
            self._tiles(wiring, span, arguments, ring, starts, records)
        meanwhile()
        chunk = self._packed(span, starts, records)
        self._gpu.synchronize()  # `to_host` reads it on another stream.
        return state, chunk

    def _tiles(
        self,
        wiring: Wiring,
        span: Span,
        arguments: Callable[[int], tuple[Any, ...]],
        ring: Array,
        starts: Array,
        records: Array,
    ) -> None:
        plan, padded, trials = self._plan, wiring.targets.padded, len(span.trials)
        parts = self._cuts(wiring).shape[1] - 1
        blocks = min(plan.window * parts, self._gpu.multiprocessors, padded // 32)
        masks = self._memory.zeros((2, plan.window, padded // 32), np.uint64)
        logged = self._memory.zeros(trials, np.uint32)
        ring_rows = ring.shape[1]
        for trial in range(trials):
            # The rows beyond one delay have yet to arrive, so they start with the other lap's tag.
            unwritten = (ring_rows - plan.delay) * padded * ring.dtype.itemsize
            self._gpu.fill(ring.at((trial * ring_rows + plan.delay) * padded), 1, unwritten)
            self._kernels.tiles(
                blocks, TILE_THREADS,
                *arguments(trial), wiring.cuts, parts, wiring.part_size,
                ring.at(trial * ring_rows * padded), plan.windows_in_delay, masks, 1 + trial * span.windows,
                logged.at(trial), starts.at(trial * starts.shape[1]), records.at(trial * records.shape[1]),
                shared_bytes=wiring.part_size * ring.dtype.itemsize, cooperative=True,
            )  # fmt: skip

    def _cuts(self, wiring: Wiring) -> Array:
        """Split the targets so that the tiles fill whole rounds of the multiprocessors."""
        if wiring.cuts is None:
            count, padded = wiring.targets.cells.size, wiring.targets.padded
            window, multiprocessors = self._plan.window, self._gpu.multiprocessors
            largest = self._kernels.tiles.most_shared_bytes // wiring.edges.dtype.itemsize // 32 * 32
            fewest = _ceil(padded, largest)
            rounds = _ceil(fewest * window, multiprocessors)
            parts = max(fewest, min(rounds * multiprocessors // window, padded // SMALLEST_PART))
            wiring.part_size = _ceil(padded, 32 * parts) * 32
            parts = _ceil(padded, wiring.part_size)
            wiring.cuts = self._memory.empty((count, parts + 1), np.int32)
            self._kernels.cut(
                _ceil(wiring.cuts.size, _BLOCK), _BLOCK,
                wiring.rows, wiring.edges, self._graph.shift, count, parts, wiring.part_size, wiring.cuts,
            )  # fmt: skip
        return wiring.cuts

    def _packed(self, span: Span, starts: Array, records: Array) -> Chunk:
        """The log without its spare room. This waits for the kernel that writes it."""
        memory, trials = self._memory, len(span.trials)
        sizes = self._gpu.download_columns(starts, slice(span.windows, span.windows + 1))
        packed = memory.empty(int(sizes.sum()), np.uint32)
        if trials == 1:
            self._gpu.copy(packed.pointer, records.pointer, packed.nbytes)
            return Chunk(span, starts, packed)
        offsets = memory.upload(np.append(0, np.cumsum(sizes)))
        packed_starts = memory.empty(trials * span.windows + 1, np.int64)
        self._kernels.pack(
            trials, _BLOCK, starts, records, records.shape[1], span.windows, offsets, packed_starts, packed
        )
        return Chunk(span, packed_starts, packed)

    def _events(self, span: Span) -> Array:
        drive, driven = self._drive, self._plan.drive.cells.size
        events = self._memory.empty((len(span.trials), span.windows, driven), np.uint32)
        self._kernels.stimulate(
            _ceil(events.size, _BLOCK), _BLOCK,
            events, events.size, span.trials.start, span.windows, driven, span.start, span.stop,
            drive.id_low, drive.id_high, drive.columns, drive.stops, drive.stops.size,
            drive.limits, drive.limits.shape[1], drive.events, drive.events.size,
            *map(int, rng.halves(self._plan.request.seed)),
        )  # fmt: skip
        return events

    def _scatter(self, wiring: Wiring, chunk: Chunk | None, inputs: Array, start: int, stop: int) -> None:
        """Add to inputs[trial, step - start, target] what a chunk delivers from `start` up to `stop`."""
        if chunk is None or chunk.records.size == 0:
            return
        plan, span = self._plan, chunk.span
        first = max(0, (start - plan.delay - span.start) // plan.window)
        windows = min(span.windows, _ceil(stop - plan.delay - span.start, plan.window)) - first
        if windows <= 0:
            return
        trials, spikes = len(span.trials), chunk.records.size // (len(span.trials) * span.windows)
        splits = min(1 + spikes * SCATTER_LANES // _BLOCK, _ceil(64 * self._gpu.multiprocessors, trials * windows))
        self._kernels.scatter(
            (trials * windows, splits), _BLOCK,
            inputs, inputs.shape[2], inputs.shape[1], start, stop,
            chunk.starts, chunk.records, span.start, span.windows, first, windows,
            wiring.sources.place, wiring.rows, wiring.edges, self._graph.shift,
            self._silences, self._silences.size, plan.delay,
        )  # fmt: skip

    def follow(
        self, wiring: Wiring, state: Array, before: Chunk | None, chunk: Chunk, traces: np.ndarray | None = None
    ) -> Array:
        plan, memory, group, whole = self._plan, self._memory, wiring.targets, chunk.span
        state, trials, count = memory.clone(state), len(whole.trials), group.cells.size
        windows = max(1, INPUT_BYTES // (trials * plan.window * group.padded * wiring.edges.dtype.itemsize))
        for start in range(whole.start, whole.stop, windows * plan.window):
            span = Span(whole.trials, start, min(start + windows * plan.window, whole.stop), plan.window)
            inputs = memory.zeros((trials, span.windows * plan.window, group.padded), wiring.edges.dtype)
            for each in before, chunk:
                self._scatter(wiring, each, inputs, span.start, span.stop)
            # Driven cells are always kept, so they follow only to be traced.
            events = None if traces is None else self._events(span)
            v = None if traces is None else memory.empty((trials, span.stop - start, count), state.dtype)
            self._kernels.follow(
                trials * group.padded // _PAD, _PAD,
                state, group.padded, count, group.numbers, events, plan.drive.cells.size, self._constants,
                span.start, span.stop, plan.refractory, inputs, v,
            )  # fmt: skip
            del inputs
            if traces is not None and v is not None:
                traces[:, start - whole.start : span.stop - whole.start] = self._gpu.download(v)
        return state

    def levels(self, group: Group, state: Array) -> np.ndarray:
        whole, cells, bound = self._resident, self._plan.cells, self._plan.bound
        assert bound is not None
        sums, found = self._memory.zeros(cells, np.uint64), self._memory.empty(cells, np.uint8)
        self._kernels.bounds(
            _ceil(32 * group.cells.size, _BLOCK), _BLOCK,
            whole.rows, whole.edges, self._graph.shift, group.on_device, group.cells.size, group.place,
            state, state.shape[0], group.padded, bound.scale, sums,
        )  # fmt: skip
        self._kernels.levels(_ceil(cells, _BLOCK), _BLOCK, sums, cells, found)
        return self._gpu.download(found)

    def to_host(self, chunk: Chunk) -> Chunk:
        starts, records = (self._gpu.download(each, finished=True) for each in (chunk.starts, chunk.records))
        return Chunk(chunk.span, starts.ravel(), records)

    def to_device(self, chunk: Chunk) -> Chunk:
        return Chunk(chunk.span, self._memory.upload(chunk.starts), self._memory.upload(chunk.records))
