"""The CPU back end: SIMD within a part of the cells, and threads across parts and trials."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bitforbit.brain.engine.cpu import subgraph
from bitforbit.brain.engine.cpu.delivery import FEW_PARTS, Fanout
from bitforbit.brain.engine.cpu.input_events import stimulate
from bitforbit.brain.engine.cpu.integration import Inputs
from bitforbit.brain.engine.cpu.update import CLAIMED, LINE, Clock, Driven, Log, kernel_for
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import Chunk, Span
from bitforbit.brain.engine.synapses import Graph
from bitforbit.brain.engine.voltage_bound import THRESHOLD_LEVEL
from bitforbit.brain.models.stepping import NEVER, PEAK, REFRACTORY_END, VARIABLES
from bitforbit.core import pool
from bitforbit.core.lanes.vectors import WIDTH
from bitforbit.core.sizes import ceil_div

# These decide speed alone.
LARGEST_PART = 16_384  # cells; smaller parts fit the caches better, but cut rows into more pieces
SMALLEST_PART = 384  # cells that repay a thread's wait at the end of each window
LOG_RECORDS = 1 << 25  # capacity for the worst case; pages that no spike reaches cost nothing
BORDERLINE_LEVEL = THRESHOLD_LEVEL * 3 // 4  # from which a skipped cell's bound is summed trial by trial
MAX_BORDERLINE = 1 << 22  # such cells times trials
MAX_BOUND_THREADS = 8  # Each has sums of its own for all cells.
_SOURCES_FOR_A_THREAD = 1 << 10
_UNCOPIED_RECORDS = 1 << 18
_EDGES_FOR_A_THREAD = 1 << 16
_EVENTS_FOR_A_THREAD = _ROWS_FOR_A_THREAD = 1 << 13


@dataclass(frozen=True, eq=False)
class Group:
    cells: np.ndarray
    local: np.ndarray  # [cell] int32: its index in the group, or -1
    driven: Driven

    @property
    def padded(self) -> int:
        return max(1, ceil_div(self.cells.size, WIDTH)) * WIDTH


@dataclass(frozen=True, eq=False)
class Projection:
    targets: Group
    fanout: Fanout

    @property
    def parts(self) -> int:
        return len(self.fanout.pieces)


def _log_of(chunk: Chunk | None, trial: int, dtype: np.dtype) -> Log:
    if chunk is None:
        return Log(np.zeros(1, np.int64), np.zeros(0, dtype))
    windows = chunk.span.windows
    return Log(chunk.starts[trial * windows : (trial + 1) * windows + 1], chunk.records)


class Cpu:
    device_history_bytes = 0
    speculative_steps = 8192
    warms_up = False

    def __init__(self, graph: Graph, plan: Plan, threads: int) -> None:
        self._graph, self._plan, self._threads = graph, plan, threads
        self.look_ahead = plan.tuning.cpu_look_ahead
        self._sums = np.zeros((min(threads, MAX_BOUND_THREADS), plan.cells), np.uint32)
        self._shared_events: np.ndarray | None = None
        self._kernel = kernel_for(plan.model, threads > FEW_PARTS)
        self._constants = tuple(plan.constants[:-4]), tuple(plan.constants[-4:])
        self.inputs = Inputs(plan.currents.stops, plan.currents.table, *plan.key)

    def running(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def device_bytes(self) -> int:
        return 0

    def batch_cells(self) -> int:
        return self._plan.tuning.cpu_batch_cells

    def group(self, cells: np.ndarray) -> Group:
        drive = self._plan.drive
        local = np.full(self._plan.cells, -1, np.int32)
        local[cells] = np.arange(cells.size, dtype=np.int32)
        drive_indices = np.flatnonzero(local[drive.cells] >= 0).astype(np.int32)
        return Group(cells, local, Driven(local[drive.cells[drive_indices]], drive_indices))

    def connect(self, sources: Group, targets: Group) -> Projection:
        graph, threads = self._graph, self._threads
        if targets.cells.size == self._plan.cells:
            rows, edges = graph.rows.take(sources.cells, axis=0), graph.edges
        else:
            rows, edges = self._induced(sources, targets)

        parts = min(ceil_div(targets.padded, LARGEST_PART), FEW_PARTS)  # Each part reads every spike.
        parts = max(1, min(ceil_div(parts, threads) * threads, targets.padded // SMALLEST_PART))
        part = ceil_div(targets.padded, parts * WIDTH) * WIDTH
        pieces = np.empty((ceil_div(targets.padded, part), len(rows)), np.int64)
        tasks = min(threads, 1 + len(rows) // _ROWS_FOR_A_THREAD)

        def cut(task: int) -> None:
            first, last = (index * len(rows) // tasks for index in (task, task + 1))
            subgraph.cut(rows, edges, graph.shift, part, pieces, first, last)

        pool.for_each(cut, tasks, threads)
        if len(pieces) > FEW_PARTS and sources is targets and edges is not graph.edges:
            edges = self._by_part(pieces, edges)
        return Projection(
            targets, Fanout(sources.local, pieces, edges, graph.shift, part, self._plan.silences)
        )

    def _by_part(self, pieces: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Short pieces fill few of the cache lines that they touch. Joined, a part's fit a core's cache."""
        totals = pieces.view(np.int32).reshape(len(pieces), -1)
        begins = np.cumsum([0, *(totals[:, 1::2] - totals[:, ::2]).sum(axis=1)])
        gathered = np.empty(begins[-1] + WIDTH, edges.dtype)
        pool.for_each(
            lambda part: subgraph.gather(pieces[part], edges, begins[part], gathered),
            len(pieces),
            self._threads,
        )
        return gathered

    def _induced(self, sources: Group, targets: Group) -> tuple[np.ndarray, np.ndarray]:
        """Each thread writes where its rows would begin if no edge were dropped."""
        graph = self._graph
        begins = np.concatenate([[0], np.cumsum(graph.lengths[sources.cells])])
        rows, edges = (
            np.empty((sources.cells.size, 2), np.int32),
            np.empty(begins[-1] + WIDTH, graph.edges.dtype),
        )
        tasks = int(min(self._threads, 1 + edges.size // _EDGES_FOR_A_THREAD))
        bounds = [*np.searchsorted(begins, np.arange(tasks) * begins[-1] // tasks), len(rows)]

        members = np.packbits(targets.local >= 0, bitorder="little")

        def induce(task: int) -> None:
            chosen = slice(bounds[task], bounds[task + 1])
            full = graph.rows, graph.edges, graph.shift
            cells, begin = sources.cells[chosen], begins[chosen.start]
            subgraph.induce(*full, cells, members, targets.local, begin, rows[chosen], edges)

        pool.for_each(induce, tasks, self._threads)
        return rows, edges

    def at_rest(self, group: Group, trials: np.ndarray) -> np.ndarray:
        model, initial, count = self._plan.model, self._plan.initial, group.cells.size
        state = np.zeros((trials.size, model.rows, group.padded), model.dtype)
        state[:, VARIABLES:] = initial[:, :1]
        if initial.shape[1] > 1:
            state[:, VARIABLES:, :count] = initial.take(group.cells, axis=1)
        state.view(model.int_dtype)[:, REFRACTORY_END, count:] = NEVER
        if model.has_noise:
            state.view(model.int_dtype)[:, model.row["TRIAL"]] = trials[:, None]
        return state

    def merge(self, group: Group, *others: tuple[Group, np.ndarray]) -> np.ndarray:
        state = self.at_rest(group, np.zeros(len(others[0][1]), np.int64))
        for other, other_state in others:
            local_indices = group.local[other.cells]
            shared = np.flatnonzero(local_indices >= 0)
            places = local_indices.take(shared).astype(np.intp)
            if len(state) == 1:  # NumPy indexes flat arrays several times faster.
                for row, other_row in zip(state[0], other_state[0], strict=True):
                    row[places] = other_row.take(shared)
            else:
                state[:, :, places] = other_state[:, :, shared]
        return state

    def read(self, group: Group, state: np.ndarray, rows: slice) -> np.ndarray:
        return state[:, rows, : group.cells.size].copy()

    def write(self, group: Group, trials: np.ndarray, rows: np.ndarray) -> np.ndarray:
        state = self.at_rest(group, trials)
        state[:, : rows.shape[1], : group.cells.size] = rows
        return state

    def checks_bounds(self, group: Group, trials: int, before: Chunk | None) -> bool:
        return False

    def lets_cells_sleep(self, group: Group, trials: int, before: Chunk | None) -> bool:
        return False

    def advance(
        self,
        projection: Projection,
        state: np.ndarray,
        before: Chunk | None,
        span: Span,
        meanwhile: Callable[[], None],
        quiet: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Chunk]:
        meanwhile()
        state, trials, record = state.copy(), len(span.trials), self._plan.model.record_dtype
        worst = self._plan.max_spikes(projection.targets.padded)
        span = span.cut(max(LOG_RECORDS // (trials * worst), self._plan.windows_in_delay))
        capacity = span.windows * worst
        starts, records = np.zeros((trials, span.windows + 1), np.int64), np.empty((trials, capacity), record)
        counters = np.zeros((trials, CLAIMED + LINE * projection.parts), np.int64)
        workers, events = (
            max(1, min(self._threads // trials, projection.parts)),
            self._events(projection.targets, span),
        )

        def work(job: int) -> None:
            trial, home_part = job // workers, job % workers * projection.parts // workers
            if quiet is not None and quiet[trial]:
                return
            log = Log(starts[trial], records[trial])
            logs = _log_of(before, trial, record), log
            self._work(projection, state, trial, events[trial], span, *logs, counters[trial], home_part)

        pool.for_each(work, trials * workers, self._threads)
        sizes = starts[:, -1]
        offsets = np.cumsum(sizes) - sizes
        if trials == 1 and sizes[0] >= _UNCOPIED_RECORDS:  # Copying would keep all other threads waiting.
            (packed := records).resize(sizes[0], refcheck=False)
        else:
            packed = np.concatenate([row[:size] for row, size in zip(records, sizes, strict=True)])
        return state, Chunk(span, np.append(starts[:, :-1] + offsets[:, None], packed.size), packed)

    def replay(
        self,
        projection: Projection,
        state: np.ndarray,
        before: Chunk | None,
        chunk: Chunk,
        traces: np.ndarray | None = None,
        variable: int = 0,
    ) -> np.ndarray:
        state, span, unused = state.copy(), chunk.span, np.zeros(0, np.int64)
        events, record = self._events(projection.targets, span), self._plan.model.record_dtype

        def work(job: int) -> None:
            trial, part = divmod(job, projection.parts)
            logs = _log_of(before, trial, record), _log_of(chunk, trial, record)
            trial_traces = None if traces is None else traces[trial]
            self._work(
                projection, state, trial, events[trial], span, *logs, unused, part, trial_traces, variable
            )

        pool.for_each(work, len(state) * projection.parts, self._threads)
        return state

    def _events(self, group: Group, span: Span) -> Sequence[np.ndarray]:
        """For each trial, [window, driven]. Variants share those of the request's trials, if they fit."""
        plan = self._plan
        if not group.driven.local_indices.size:
            return [np.zeros((span.windows, 0), np.uint32)] * len(span.trials)
        if not plan.variants:
            return list(self._draw_events(span.trials, span))
        trials = plan.variants.trials[span.trials.start : span.trials.stop].tolist()
        full = Span(range(plan.request.trials), 0, plan.last_stop, plan.window)
        if len(full.trials) * full.windows * (plan.drive.cells.size + WIDTH) > plan.tuning.max_shared_events:
            return list(self._draw_events(trials, span))
        if self._shared_events is None:
            self._shared_events = self._draw_events(full.trials, full)
        return [self._shared_events[trial, span.start // span.window :] for trial in trials]

    def _draw_events(self, trials: Sequence[int], span: Span) -> np.ndarray:
        """Events depend on no cell, so threads can share even one quiet trial's."""
        drive, key = self._plan.drive, self._plan.key
        shape = len(trials), span.windows, ceil_div(drive.cells.size, WIDTH) * WIDTH
        events = np.full(shape, self._plan.model.stimulated, np.uint32)
        tasks = max(1, min(self._threads // len(trials), events.size // _EVENTS_FOR_A_THREAD))
        windows = ceil_div(span.windows, tasks)

        def draw(job: int) -> None:
            trial, first = job // tasks, job % tasks * windows
            start = span.start + first * span.window
            stop = min(span.stop, start + windows * span.window)
            stimulate(drive, key, trials[trial], start, stop, span.window, events[trial, first:])

        pool.for_each(draw, len(trials) * tasks, self._threads)
        return events

    def _work(
        self,
        projection: Projection,
        states: np.ndarray,
        trial: int,
        events: np.ndarray,
        span: Span,
        before: Log,
        log: Log,
        counters: np.ndarray,
        home_part: int,
        traces: np.ndarray | None = None,
        variable: int = 0,
    ) -> None:
        plan, state, fanout = self._plan, states[trial], projection.fanout
        if plan.variants:
            fanout = fanout._replace(silences=plan.silences[plan.silenced(span.trials[trial])])
        clock = Clock(span.start, span.stop, span.window, plan.delay, plan.refractory)
        self._kernel(
            state, state.view(plan.model.int_dtype), self._constants, self.inputs, projection.targets.cells,
            fanout, projection.targets.driven, events, clock, before, log, counters, home_part,
            np.empty((0, 0), state.dtype) if traces is None else traces, variable,
        )  # fmt: skip

    def levels(self, group: Group, state: np.ndarray | None) -> np.ndarray:
        graph, bound, cells = self._graph, self._plan.bound, group.cells
        assert bound is not None
        peaks = (
            np.full((1, cells.size), bound.single_spike_peak)
            if state is None
            else state[:, PEAK, : cells.size]
        )
        peaks = np.multiply(peaks.T, bound.scale, dtype=np.float64, order="C")  # [cell, trial]
        full, highest = (graph.rows, graph.edges, graph.shift), peaks.max(axis=1)
        fired, levels = np.flatnonzero(highest), np.empty(self._plan.cells, np.uint8)
        sums = self._sums[: 1 + fired.size // _SOURCES_FOR_A_THREAD]

        def add(task: int) -> None:
            some = fired[task :: len(sums)]
            subgraph.add_bounds(*full, cells[some], highest[some], sums[task])

        pool.for_each(add, len(sums), self._threads)
        subgraph.move_levels(sums, levels)
        if peaks.shape[1] > 1:
            borderline = np.flatnonzero((levels >= BORDERLINE_LEVEL) & (group.local < 0))
            if borderline.size * peaks.shape[1] <= MAX_BORDERLINE:
                subgraph.tighten_levels(*full, cells, peaks, borderline, sums[0], levels)
        return levels

    def excited(self, group: Group, state: np.ndarray, row: int, level: float) -> np.ndarray:
        return ~(state[:, row].max(axis=1).astype(np.float64) < level)

    def spikes_by_window(self, chunk: Chunk) -> np.ndarray:
        return np.diff(chunk.starts).reshape(-1, chunk.span.windows)

    def to_host(self, chunk: Chunk) -> Chunk:
        return chunk

    def to_device(self, chunk: Chunk) -> Chunk:
        return chunk
