"""A GPU as an engine: which kernel takes a group through time, and how far. The kernels are in `kernels/`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine.backend import Foresight
from bitforbit.brain.engine.cuda.resident_edges import MIN_WINDOWS, Lists, Sweeping
from bitforbit.brain.engine.cuda.source import ALARM, TILE_THREADS
from bitforbit.brain.engine.cuda.subgraph import BLOCK, PAD, Draws, Group, Wiring, ceil
from bitforbit.brain.engine.spike_log import Chunk, Span
from bitforbit.brain.engine.voltage_bound import THRESHOLD_LEVEL
from bitforbit.brain.models import ROWS
from bitforbit.core.cuda import Array

# These decide speed and memory alone.
MAX_BLOCK_CELLS = 8192  # Every block hears from each.
MAX_BLOCK_SPIKES = 512  # in a window of a lone trial; every block handles them all
UNSPLIT_CELLS = 256  # One block steps them faster than several exchange their spikes.
THIN_PART = 128  # a warp for each scheduler
SMALLEST_TILE = 256
LOG_RECORDS = 5 << 20
INPUT_BYTES = 48 << 20  # of the cells that follow a log, and of the stimuli's events
STATES = 4  # of a batch, that are held at once while it widens
MAX_WINDOWS = 2048  # in a launch; a lone quiet trial's are four times as quick
LEG_WINDOWS = 256  # between two checks of the bounds within a launch
EVENTS_IN_LAUNCH = 1 << 26  # for a multiprocessor, at worst: well under 100 ms


class _Layout(NamedTuple):
    """How one of the two kernels divides the cells."""

    tiles: bool
    part_size: int
    parts: int
    shared_bytes: int


class _Events(NamedTuple):
    words: Array  # [draw, window, driven]
    draws: Draws


def _spikes_in_window(chunk: Chunk | None) -> int:
    return chunk.records.size // (len(chunk.span.trials) * chunk.span.windows) if chunk else 0


class Cuda(Sweeping):
    batch_cells = 1 << 20
    resident_bytes = 64 << 20
    at_risk_steps = 16_384
    scouts = True
    foresight = Foresight(THRESHOLD_LEVEL * 5 // 8, THRESHOLD_LEVEL // 2, 4096)

    def fitting_cells(self) -> int:
        plan, fixed_bytes = self._plan, 2 * INPUT_BYTES + 8 * LOG_RECORDS + self.resident_bytes
        cell_bytes = STATES * ROWS * plan.model.dtype.itemsize + plan.window * self._graph.edges.itemsize
        return min(self.batch_cells, max(0, self._memory.room_bytes() - fixed_bytes) // (4 * cell_bytes))

    def _layout(self, group: Group, trials: int, spikes_in_window: int) -> _Layout:
        plan, padded, multiprocessors = self._plan, group.padded, self._gpu.multiprocessors
        if padded <= MAX_BLOCK_CELLS and (spikes_in_window <= MAX_BLOCK_SPIKES or trials > 2):
            queue_bytes, cell_bytes = 8 * padded, 4 * plan.windows_in_delay * plan.window
            fitting = (self._kernels.blocks.most_shared_bytes - queue_bytes) // cell_bytes
            largest = min(self._block_threads, fitting) // 32 * 32
            if largest > 0 and (fewest := ceil(padded, largest)) <= multiprocessors:
                thin = 1 if padded <= UNSPLIT_CELLS else ceil(padded, THIN_PART)
                size = ceil(padded, 32 * max(fewest, min(thin, multiprocessors // trials))) * 32
                return _Layout(False, size, ceil(padded, size), queue_bytes + size * cell_bytes)

        # The tiles fill whole rounds of the multiprocessors.
        edge_bytes = self._graph.edges.itemsize
        fewest = ceil(padded, self._kernels.tiles.most_shared_bytes // edge_bytes // 32 * 32 - 32)
        filling = ceil(fewest * plan.window, multiprocessors) * multiprocessors // plan.window
        size = ceil(padded, 32 * max(fewest, min(filling, padded // SMALLEST_TILE))) * 32
        return _Layout(True, size, ceil(padded, size), (size + 32) * edge_bytes)

    def _most_windows(self, wiring: Wiring, layout: _Layout, span: Span, spikes_in_window: int) -> int:
        """How far one launch goes. The log's limit is a guess; the others suppose that all cells fire."""
        plan, multiprocessors, trials = self._plan, self._gpu.multiprocessors, len(span.trials)
        padded, worst = wiring.targets.padded, plan.most_spikes(wiring.targets.padded)
        work = (self._edge_count(wiring) + plan.window * padded) * worst // padded
        if layout.tiles:
            work //= multiprocessors
        else:
            work = work * ceil(trials, multiprocessors) if layout.parts == 1 else work // layout.parts
        return min(
            MAX_WINDOWS * (1 if layout.tiles or trials > 1 else 4),
            EVENTS_IN_LAUNCH // max(1, work),
            INPUT_BYTES // (4 * self._draws(span.trials).trials.size * max(1, plan.drive.cells.size)),
            2**30 // worst,  # Kernels count spikes in 32 bits.
            LOG_RECORDS // (trials * (1 + spikes_in_window * (5 if trials == 1 else 8) // 4)),
        )

    def watches(self, group: Group, trials: int, before: Chunk | None) -> bool:
        return self._can_watch(group, trials, self._layout(group, trials, _spikes_in_window(before)))

    def _can_watch(self, group: Group, trials: int, layout: _Layout) -> bool:
        return trials == 1 and group.cells.size < self._plan.cells and not (layout.tiles or self._crowded)

    def advance(
        self, wiring: Wiring, state: Array, before: Chunk | None, span: Span, meanwhile: Callable[[], None]
    ) -> tuple[Array, Chunk]:
        plan, memory, trials = self._plan, self._memory, len(span.trials)
        usual = _spikes_in_window(before)
        layout = self._layout(wiring.targets, trials, usual)
        watched = self._can_watch(wiring.targets, trials, layout)
        leg = max(LEG_WINDOWS, plan.windows_in_delay) if watched else 0
        windows = self._most_windows(wiring, layout, span, usual)
        worst, fresh = plan.most_spikes(wiring.targets.padded), not wiring.lists
        lists = self._lists(wiring, state, span.windows) if layout.tiles else None
        if 0 < wiring.pause < windows:
            windows = max(int(wiring.pause), MIN_WINDOWS)
        while True:
            span = span.cut(max(windows, plan.windows_in_delay))
            room = min(span.windows * worst, max(LOG_RECORDS // trials, plan.windows_in_delay * worst))
            starts = memory.zeros((trials, span.windows + 1), np.int64)
            records = memory.empty((trials, room), np.uint32)
            after = memory.clone(state)
            verdicts = memory.zeros(ceil(span.windows, leg), np.int32) if leg else None
            watching = self._watching(wiring.targets, state, leg, verdicts)
            swept = self._launch(lists or layout, wiring, after, before, span, starts, records, watching)
            meanwhile()
            if swept and (windows := int(self._gpu.download(swept).min())) < span.windows:
                self._unlist(wiring, windows, fresh)
                if trials > 1:  # Those that went further have to end there too.
                    continue
                span = span.cut(windows)
                starts = memory.clone(starts, shape=(1, span.windows + 1))
            if verdicts and (alarms := np.flatnonzero(self._gpu.download(verdicts) >= ALARM)).size:
                span = span.cut(max(1, int(alarms[0])) * leg)
                starts = memory.clone(starts, shape=(1, span.windows + 1))
            sizes = self._gpu.download_columns(starts, slice(span.windows, span.windows + 1))
            if sizes.max() <= room:
                wiring.pause -= 0 if lists else span.windows
                return after, self._packed(span, starts, records, sizes)
            # The kernels count the spikes that find no room, so the next try takes only the windows that fit.
            windows = int((self._gpu.download(starts)[:, 1:] <= room).sum(axis=1).min())

    def _stepping(
        self, group: Group, state: Array, span: Span, events: _Events | None, trial: int | None = None
    ) -> list[Any]:
        """The arguments that `cell.cuh` calls STEPPING: for all trials, or for one alone."""
        plan, driven = self._plan, self._plan.drive.cells.size
        draw = 0 if events is None or trial is None else events.draws.numbers[trial]
        return [
            state.at((trial or 0) * ROWS * group.padded), group.padded, group.numbers,
            events and events.words.at(draw * span.windows * driven), events and events.draws.on_device,
            driven, span.start, span.stop, plan.refractory, *plan.constants,
        ]  # fmt: skip

    def _watching(self, group: Group, state: Array, leg: int, verdicts: Array | None) -> list[Any]:
        """The arguments that `bounds.cu` calls WATCHING."""
        whole, bound = self._resident, self._plan.bound
        scale, sums = (bound.scale, self._bounds(group, state)) if bound and leg else (0.0, None)
        return [leg, whole.rows, whole.edges, group.place, scale, sums, verdicts]

    def _launch(
        self,
        layout: _Layout | Lists,
        wiring: Wiring,
        state: Array,
        before: Chunk | None,
        span: Span,
        starts: Array,
        records: Array,
        watching: list[Any],
    ) -> Array | None:
        """Sweeps may end early, and return the windows that each trial has taken."""
        plan, memory, kernels, group = self._plan, self._memory, self._kernels, wiring.targets
        trials, padded, multiprocessors = len(span.trials), group.padded, self._gpu.multiprocessors
        events = self._events(span)
        cuts = wiring.rows if isinstance(layout, Lists) else self._cuts(wiring, layout.part_size)
        alone = isinstance(layout, Lists) or layout.tiles  # Each trial has a launch of its own.
        ring = memory.empty((trials, plan.windows_in_delay, plan.window * padded), wiring.edges.dtype)
        kernels.blank(
            ceil(ring.size, BLOCK), BLOCK, ring, ring.size, padded, plan.windows_in_delay, plan.delay
        )
        self._scatter(wiring, before, ring, span.start, span.start + plan.delay, lanes=32)

        def arguments(trial: int) -> list[Any]:
            return [
                *self._stepping(group, state, span, events, trial if alone else None),
                group.on_device, *self._silencing(span.trials[trial], alone), plan.delay,
                wiring.edges, self._graph.shift, cuts, layout.parts, layout.part_size,
                starts.at(trial * starts.shape[1]), records.at(trial * records.shape[1]), records.shape[1],
                ring.at(trial * ring.size // trials), plan.windows_in_delay,
            ]  # fmt: skip

        if isinstance(layout, Lists):
            return self._sweep(layout, group.cells.size, [arguments(trial) for trial in range(trials)])
        if layout.tiles:
            blocks = min(plan.window * layout.parts, multiprocessors, padded // 32)
            masks, logged = memory.zeros((2, plan.window, padded // 32), "u8"), memory.zeros(trials, "u4")
            for trial in range(trials):
                kernels.tiles(
                    blocks, TILE_THREADS,
                    *arguments(trial), masks, 1 + trial * span.windows, logged.at(trial),
                    shared_bytes=layout.shared_bytes, cooperative=True,
                )  # fmt: skip
        elif layout.parts == 1:
            threads = max(layout.part_size, BLOCK)
            kernels.blocks(
                trials, threads, *arguments(0), None, 0, *watching, shared_bytes=layout.shared_bytes
            )
        else:
            exchange, together = memory.zeros((trials, 2, padded), np.int32), multiprocessors // layout.parts
            words = padded // 4 if plan.fires_once else padded
            threads = min(self._block_threads, max(layout.part_size, BLOCK, ceil(words, 128) * 32))
            for first in range(0, trials, together):
                kernels.blocks(
                    min(together, trials - first) * layout.parts, threads,
                    *arguments(0), exchange, first, *watching,
                    shared_bytes=layout.shared_bytes, cooperative=True,
                )  # fmt: skip
        return None

    def _packed(self, span: Span, starts: Array, records: Array, sizes: np.ndarray) -> Chunk:
        """The log without its spare room."""
        memory, trials = self._memory, len(span.trials)
        packed = memory.empty(int(sizes.sum()), np.uint32)
        if trials == 1:
            self._gpu.copy(packed.pointer, records.pointer, packed.nbytes)
            packed_starts = starts
        else:
            offsets = memory.upload(np.append(0, np.cumsum(sizes)))
            packed_starts = memory.empty(trials * span.windows + 1, np.int64)
            self._kernels.pack(
                trials, BLOCK, starts, records, records.shape[1], span.windows, offsets, packed_starts, packed
            )
        self._gpu.synchronize()  # `to_host` reads it on another stream.
        return Chunk(span, packed_starts, packed)

    def _events(self, span: Span) -> _Events:
        memory, drive, driven = self._memory, self._drive, self._plan.drive.cells.size
        draws = self._draws(span.trials)
        words = memory.empty((draws.trials.size, span.windows, driven), np.uint32)
        self._kernels.stimulate(
            ceil(words.size, BLOCK), BLOCK,
            words, words.size, draws.trials, span.windows, driven, span.start, span.stop,
            drive.id_low, drive.id_high, drive.columns, drive.stops, drive.stops.size,
            drive.limits, drive.limits.shape[1], drive.events, drive.events.size, *self._plan.key,
        )  # fmt: skip
        return _Events(words, draws)

    def _scatter(
        self, wiring: Wiring, chunk: Chunk | None, inputs: Array, start: int, stop: int, lanes: int
    ) -> None:
        """Add to inputs[trial, window, ...] what a chunk delivers from `start` up to `stop`."""
        if chunk is None or chunk.records.size == 0:
            return
        plan, span, trials = self._plan, chunk.span, len(chunk.span.trials)
        first = max(0, (start - plan.delay - span.start) // plan.window)
        windows = min(span.windows, ceil(stop - plan.delay - span.start, plan.window)) - first
        if windows <= 0:
            return
        threads = lanes * chunk.records.size // (trials * span.windows)
        splits = min(1 + threads // BLOCK, ceil(64 * self._gpu.multiprocessors, trials * windows))
        self._kernels.scatter(
            (trials * windows, splits), BLOCK,
            inputs, wiring.targets.padded, inputs.shape[1], start, stop,
            chunk.starts, chunk.records, span.start, span.windows, first, windows,
            wiring.sources.place, wiring.rows, wiring.edges, self._graph.shift,
            *self._silencing(span.trials.start), plan.delay, lanes,
        )  # fmt: skip

    def follow(
        self,
        wiring: Wiring,
        state: Array,
        before: Chunk | None,
        chunk: Chunk,
        traces: np.ndarray | None = None,
    ) -> Array:
        plan, memory, group, whole = self._plan, self._memory, wiring.targets, chunk.span
        state, trials, count = memory.clone(state), len(whole.trials), group.cells.size
        windows = max(1, INPUT_BYTES // (trials * plan.window * group.padded * wiring.edges.dtype.itemsize))
        lanes = 4 if 16 * count < plan.cells else 16  # The wiring to a few cells has short rows.
        for start in range(whole.start, whole.stop, windows * plan.window):
            span = Span(whole.trials, start, whole.stop, plan.window).cut(windows)
            inputs = memory.zeros((trials, span.windows, plan.window * group.padded), wiring.edges.dtype)
            for each in before, chunk:
                self._scatter(wiring, each, inputs, span.start, span.stop, lanes)
            # Driven cells are always kept, so they follow only to be traced.
            events = None if traces is None else self._events(span)
            v = None if traces is None else memory.empty((trials, span.stop - start, count), state.dtype)
            grid = trials * group.padded // PAD
            self._kernels.follow(grid, PAD, *self._stepping(group, state, span, events), count, inputs, v)
            del inputs
            if traces is not None and v is not None:
                traces[:, start - whole.start : span.stop - whole.start] = self._gpu.download(v)
        return state

    def spikes_by_window(self, chunk: Chunk) -> np.ndarray:
        return np.diff(self._gpu.download(chunk.starts).ravel()).reshape(-1, chunk.span.windows)

    def to_host(self, chunk: Chunk) -> Chunk:
        starts, records = (self._gpu.download(each, finished=True) for each in (chunk.starts, chunk.records))
        return Chunk(chunk.span, starts.ravel(), records)

    def to_device(self, chunk: Chunk) -> Chunk:
        return Chunk(chunk.span, self._memory.upload(chunk.starts), self._memory.upload(chunk.records))
