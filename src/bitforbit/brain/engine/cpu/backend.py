"""The CPU as an engine: vectors within a part of the cells, threads across parts and trials."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bitforbit.brain.engine.backend import Foresight
from bitforbit.brain.engine.cpu import subgraph
from bitforbit.brain.engine.cpu.input_events import stimulate
from bitforbit.brain.engine.cpu.update import CLAIMED, LINE, Clock, Driven, Log, Wires, kernel_for
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import Chunk, Span
from bitforbit.brain.engine.synapses import Graph
from bitforbit.brain.engine.voltage_bound import THRESHOLD_LEVEL
from bitforbit.brain.models import NEVER, PEAK, READY, ROWS, G, V
from bitforbit.core import pool
from bitforbit.core.lanes.vectors import WIDTH
from bitforbit.core.sizes import ceil_div

# These decide speed alone.
LARGEST_PART = 16_384  # cells; smaller parts fit the caches better, but cut rows into more pieces
SMALLEST_PART = 384  # cells that repay a thread's wait at the end of each window
MAX_PARTS = 4  # unless there are more threads: each part reads every spike
LOG_RECORDS = 1 << 25  # room for the worst case; pages that no spike reaches cost nothing
DOUBTFUL_LEVEL = THRESHOLD_LEVEL * 3 // 4  # from which a skipped cell's bound is summed trial by trial
MAX_DOUBTS = 1 << 22  # such cells times trials
MAX_SHARED_EVENTS = 1 << 24  # words
_EDGES_FOR_A_THREAD = 1 << 16
_EVENTS_FOR_A_THREAD = _ROWS_FOR_A_THREAD = 1 << 13

_NO_LOG = Log(np.zeros(1, np.int64), np.zeros(0, np.uint32))


@dataclass(frozen=True, eq=False)
class Group:
    cells: np.ndarray
    place: np.ndarray  # [cell] int32: its number in the group, or -1
    driven: Driven

    @property
    def padded(self) -> int:
        return max(1, ceil_div(self.cells.size, WIDTH)) * WIDTH


@dataclass(frozen=True, eq=False)
class Wiring:
    targets: Group
    wires: Wires

    @property
    def parts(self) -> int:
        return len(self.wires.cuts) - 1


def _log_of(chunk: Chunk | None, trial: int) -> Log:
    if chunk is None:
        return _NO_LOG
    windows = chunk.span.windows
    return Log(chunk.starts[trial * windows : (trial + 1) * windows + 1], chunk.records)


class Cpu:
    batch_cells = 1 << 17
    resident_bytes = 0
    at_risk_steps = 8192
    scouts = False
    foresight = Foresight(THRESHOLD_LEVEL, THRESHOLD_LEVEL * 3 // 4, 4096)

    def __init__(self, graph: Graph, plan: Plan, threads: int) -> None:
        self._graph, self._plan, self._threads = graph, plan, threads
        self._sums = np.zeros(plan.cells, np.uint32)
        self._shared_events: np.ndarray | None = None
        self._kernel = kernel_for(plan.model)
        self._constants = tuple(plan.constants[:-4]), tuple(plan.constants[-4:])

    def running(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def device_bytes(self) -> int:
        return 0

    def fitting_cells(self) -> int:
        return self.batch_cells

    def group(self, cells: np.ndarray) -> Group:
        drive = self._plan.drive
        place = np.full(self._plan.cells, -1, np.int32)
        place[cells] = np.arange(cells.size, dtype=np.int32)
        numbers = np.flatnonzero(place[drive.cells] >= 0).astype(np.int32)
        return Group(cells, place, Driven(place[drive.cells[numbers]], numbers))

    def connect(self, sources: Group, targets: Group) -> Wiring:
        graph, threads = self._graph, self._threads
        if targets.cells.size == self._plan.cells:
            rows, edges = graph.rows.take(sources.cells, axis=0), graph.edges
        else:
            rows, edges = self._induced(sources, targets)

        parts = min(ceil_div(targets.padded, LARGEST_PART), MAX_PARTS)
        parts = max(1, min(ceil_div(parts, threads) * threads, targets.padded // SMALLEST_PART))
        part = ceil_div(targets.padded, parts * WIDTH) * WIDTH
        cuts = np.empty((ceil_div(targets.padded, part) + 1, len(rows)), np.int32)
        shares = min(threads, 1 + len(rows) // _ROWS_FOR_A_THREAD)

        def cut(share: int) -> None:
            first, last = (each * len(rows) // shares for each in (share, share + 1))
            subgraph.cut(rows, edges, graph.shift, part, cuts, first, last)

        pool.for_each(cut, shares, threads)
        return Wiring(targets, Wires(sources.place, cuts, edges, graph.shift, part, self._plan.silences))

    def _induced(self, sources: Group, targets: Group) -> tuple[np.ndarray, np.ndarray]:
        """Each thread writes where its rows would begin if no edge were dropped."""
        graph = self._graph
        begins = np.concatenate([[0], np.cumsum(graph.lengths[sources.cells])])
        rows, edges = np.empty((sources.cells.size, 2), np.int32), np.empty(begins[-1], graph.edges.dtype)
        shares = int(min(self._threads, 1 + edges.size // _EDGES_FOR_A_THREAD))
        bounds = [*np.searchsorted(begins, np.arange(shares) * edges.size // shares), len(rows)]

        members = np.packbits(targets.place >= 0, bitorder="little")

        def induce(share: int) -> None:
            some = slice(bounds[share], bounds[share + 1])
            whole = graph.rows, graph.edges, graph.shift
            cells, begin = sources.cells[some], begins[some.start]
            subgraph.induce(*whole, cells, members, targets.place, begin, rows[some], edges)

        pool.for_each(induce, shares, self._threads)
        return rows, edges

    def at_rest(self, group: Group, trials: int) -> np.ndarray:
        state = np.zeros((trials, ROWS, group.padded), self._plan.model.dtype)
        state[:, V] = self._plan.constants[0]
        state.view(self._plan.model.whole)[:, READY, group.cells.size :] = NEVER
        return state

    def merge(self, group: Group, *others: tuple[Group, np.ndarray]) -> np.ndarray:
        state = self.at_rest(group, len(others[0][1]))
        for other, its_state in others:
            places = group.place[other.cells]
            shared = np.flatnonzero(places >= 0)
            state[:, :, places[shared]] = its_state[:, :, shared]
        return state

    def read(self, group: Group, state: np.ndarray, rows: slice) -> np.ndarray:
        return state[:, rows, : group.cells.size].copy()

    def write(self, group: Group, rows: np.ndarray) -> np.ndarray:
        state = self.at_rest(group, len(rows))
        state[:, :, : group.cells.size] = rows
        return state

    def watches(self, group: Group, trials: int, before: Chunk | None) -> bool:
        return False

    def advance(
        self,
        wiring: Wiring,
        state: np.ndarray,
        before: Chunk | None,
        span: Span,
        meanwhile: Callable[[], None],
    ) -> tuple[np.ndarray, Chunk]:
        meanwhile()
        state, trials = state.copy(), len(span.trials)
        worst = self._plan.most_spikes(wiring.targets.padded)
        span = span.cut(max(LOG_RECORDS // (trials * worst), self._plan.windows_in_delay))
        room = span.windows * worst
        starts, records = np.zeros((trials, span.windows + 1), np.int64), np.empty((trials, room), np.uint32)
        counters = np.zeros((trials, CLAIMED + LINE * wiring.parts), np.int64)
        crew, events = max(1, min(self._threads // trials, wiring.parts)), self._events(wiring.targets, span)

        def work(job: int) -> None:
            trial, home = job // crew, job % crew * wiring.parts // crew
            log = Log(starts[trial], records[trial])
            logs = _log_of(before, trial), log
            self._work(wiring, state, trial, events[trial], span, *logs, counters[trial], home)

        pool.for_each(work, trials * crew, self._threads)
        sizes = starts[:, -1]
        offsets = np.cumsum(sizes) - sizes
        packed = np.concatenate([its[:size] for its, size in zip(records, sizes, strict=True)])
        return state, Chunk(span, np.append(starts[:, :-1] + offsets[:, None], packed.size), packed)

    def follow(
        self,
        wiring: Wiring,
        state: np.ndarray,
        before: Chunk | None,
        chunk: Chunk,
        traces: np.ndarray | None = None,
    ) -> np.ndarray:
        state, span, unused = state.copy(), chunk.span, np.zeros(0, np.int64)
        events = self._events(wiring.targets, span)

        def work(job: int) -> None:
            trial, part = divmod(job, wiring.parts)
            logs = _log_of(before, trial), _log_of(chunk, trial)
            its_traces = None if traces is None else traces[trial]
            self._work(wiring, state, trial, events[trial], span, *logs, unused, part, its_traces)

        pool.for_each(work, len(state) * wiring.parts, self._threads)
        return state

    def _events(self, group: Group, span: Span) -> Sequence[np.ndarray]:
        """For each trial, [window, driven]. Variants share those of the request's trials, if they fit."""
        plan = self._plan
        if not group.driven.places.size:
            return [np.zeros((span.windows, 0), np.uint32)] * len(span.trials)
        if not plan.variants:
            return list(self._drawn(span.trials, span))
        trials = plan.variants.trials[span.trials.start : span.trials.stop].tolist()
        whole = Span(range(plan.request.trials), 0, plan.last_stop, plan.window)
        if len(whole.trials) * whole.windows * (plan.drive.cells.size + WIDTH) > MAX_SHARED_EVENTS:
            return list(self._drawn(trials, span))
        if self._shared_events is None:
            self._shared_events = self._drawn(whole.trials, whole)
        return [self._shared_events[trial, span.start // span.window :] for trial in trials]

    def _drawn(self, trials: Sequence[int], span: Span) -> np.ndarray:
        """Events depend on no cell, so threads can share even one quiet trial's."""
        drive, key = self._plan.drive, self._plan.key
        shape = len(trials), span.windows, ceil_div(drive.cells.size, WIDTH) * WIDTH
        events = np.full(shape, self._plan.model.stimulated, np.uint32)
        shares = max(1, min(self._threads // len(trials), events.size // _EVENTS_FOR_A_THREAD))
        windows = ceil_div(span.windows, shares)

        def draw(job: int) -> None:
            trial, first = job // shares, job % shares * windows
            start = span.start + first * span.window
            stop = min(span.stop, start + windows * span.window)
            stimulate(drive, key, trials[trial], start, stop, span.window, events[trial, first:])

        pool.for_each(draw, len(trials) * shares, self._threads)
        return events

    def _work(
        self,
        wiring: Wiring,
        states: np.ndarray,
        trial: int,
        events: np.ndarray,
        span: Span,
        before: Log,
        log: Log,
        counters: np.ndarray,
        home: int,
        traces: np.ndarray | None = None,
    ) -> None:
        plan, state, wires = self._plan, states[trial], wiring.wires
        if plan.variants:
            wires = wires._replace(silences=plan.silences[plan.silenced(span.trials[trial])])
        clock = Clock(span.start, span.stop, span.window, plan.delay, plan.refractory)
        self._kernel(
            state, state.view(plan.model.whole), self._constants, wiring.targets.cells, wires,
            wiring.targets.driven, events, clock, before, log, counters, home,
            np.empty((0, 0), state.dtype) if traces is None else traces,
        )  # fmt: skip

    def levels(self, group: Group, state: np.ndarray | None) -> np.ndarray:
        graph, bound, cells = self._graph, self._plan.bound, group.cells
        assert bound is not None
        peaks = np.full((1, cells.size), bound.lone_peak) if state is None else state[:, PEAK, : cells.size]
        peaks = np.multiply(peaks.T, bound.scale, dtype=np.float64, order="C")  # [cell, trial]
        whole = graph.rows, graph.edges, graph.shift, cells
        found = subgraph.levels(*whole, peaks.max(axis=1), self._sums)
        if peaks.shape[1] > 1:
            doubtful = np.flatnonzero((found >= DOUBTFUL_LEVEL) & (group.place < 0))
            if doubtful.size * peaks.shape[1] <= MAX_DOUBTS:
                subgraph.lower(*whole, peaks, doubtful, self._sums, found)
        return found

    def excited(self, group: Group, state: np.ndarray) -> bool:
        return not float(state[:, G].max()) < self._plan.safe_g

    def spikes_by_window(self, chunk: Chunk) -> np.ndarray:
        return np.diff(chunk.starts).reshape(-1, chunk.span.windows)

    def to_host(self, chunk: Chunk) -> Chunk:
        return chunk

    def to_device(self, chunk: Chunk) -> Chunk:
        return chunk
