"""The GPU back end: which of the kernels in `kernels/` steps a group, and how far in one launch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.engine.cuda.quiet_trial import quiet_layout
from bitforbit.brain.engine.cuda.resident_edges import EdgeLists, ResidentEdges
from bitforbit.brain.engine.cuda.source import ALARM, QUIET_THREADS, TILE_THREADS
from bitforbit.brain.engine.cuda.subgraph import BLOCK, PAD, Draws, Group, Projection, Subgraphs
from bitforbit.brain.engine.cuda.teams import team_layout
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import Chunk, Span
from bitforbit.brain.engine.synapses import Graph
from bitforbit.core.cuda import Array
from bitforbit.core.sizes import ceil_div

# These decide speed and memory alone, as those of tuning.py do.
MAX_SPARSE_SPIKES = 512  # in a window of a single trial; every block of `step_sparse` handles them all
UNSPLIT_CELLS = 256  # One block steps them faster than several can exchange their spikes.
SMALLEST_PART = 128  # a warp for each of a multiprocessor's schedulers
SMALLEST_TILE = 256
STATES = 4  # copies of a batch's state that exist at once while cells are added
MAX_EVENT_RUN = 16  # windows whose events one thread draws
EXPOSED_SPIKES = 2 << 20  # of a trial's last chunk, whose download no kernel hides; more are split
EVENTS_IN_LAUNCH = 1 << 26  # for a multiprocessor, at worst: well under 100 ms


class _Layout(NamedTuple):
    """How `step_sparse`, `step_dense` or `step_teams` divides the cells."""

    is_dense: bool
    part_size: int
    parts: int
    shared_bytes: int
    teams: int = 0  # trials in a launch of `step_teams`


class _Events(NamedTuple):
    words: Array  # [draw, window, driven]
    draws: Draws


def _spikes_in_window(chunk: Chunk | None) -> int:
    return chunk.records.size // (len(chunk.span.trials) * chunk.span.windows) if chunk else 0


class Cuda(Subgraphs):
    speculative_steps = 20_000

    def __init__(self, graph: Graph, plan: Plan, index: int) -> None:
        super().__init__(graph, plan, index)
        self._tuning = tuning = plan.tuning
        self.device_history_bytes = tuning.device_history_bytes
        self.warms_up, self.look_ahead = tuning.cuda_warm_up, tuning.cuda_look_ahead
        self._resident_edges = ResidentEdges(self._device_graph, self._kernels, plan, graph.shift)
        self._efficacy_words = 2 * (1 if plan.fires_once else plan.window) * plan.model.has_efficacy  # a cell
        self._burst_stop = -1  # the step on which a burst of spikes last ended `step_quiet`
        self._quiet_layout = quiet_layout(plan, self._gpu.multiprocessors, self._most_quiet_bytes)

    def batch_cells(self) -> int:
        plan, tuning = self._plan, self._tuning
        fixed_bytes = 2 * tuning.input_bytes + tuning.device_history_bytes
        fixed_bytes += 2 * tuning.log_records * plan.model.record_dtype.itemsize
        cell_bytes = STATES * plan.model.rows * plan.model.dtype.itemsize + 4 * self._efficacy_words
        cell_bytes += plan.window * self._graph.edges.itemsize
        return min(
            tuning.cuda_batch_cells, max(0, self._memory.room_bytes() - fixed_bytes) // (4 * cell_bytes)
        )

    def _layout(self, group: Group, trials: int, spikes_in_window: int) -> _Layout:
        plan, padded, multiprocessors = self._plan, group.padded, self._gpu.multiprocessors
        if padded <= self._tuning.max_sparse_cells and (spikes_in_window <= MAX_SPARSE_SPIKES or trials > 2):
            queue_bytes, cell_bytes = 8 * padded, 4 * plan.windows_in_delay * plan.window
            fitting = (self._kernels.step_sparse.most_shared_bytes - queue_bytes) // cell_bytes
            largest = min(self._block_threads, fitting) // 32 * 32
            if largest > 0 and (min_parts := ceil_div(padded, largest)) <= multiprocessors:
                max_parts = 1 if padded <= UNSPLIT_CELLS else ceil_div(padded, SMALLEST_PART)
                size = ceil_div(padded, 32 * max(min_parts, min(max_parts, multiprocessors // trials))) * 32
                return _Layout(False, size, ceil_div(padded, size), queue_bytes + size * cell_bytes)

        room = self._kernels.step_teams.most_shared_bytes if trials >= self._tuning.min_team_trials else 0
        if teams := team_layout(plan, padded, trials, multiprocessors, room):
            return _Layout(True, *teams)

        # The tiles fill whole rounds of the multiprocessors.
        edge_bytes = self._graph.edges.itemsize
        min_parts = ceil_div(padded, self._kernels.step_dense.most_shared_bytes // edge_bytes // 32 * 32 - 32)
        filling = ceil_div(min_parts * plan.window, multiprocessors) * multiprocessors // plan.window
        size = ceil_div(padded, 32 * max(min_parts, min(filling, padded // SMALLEST_TILE))) * 32
        return _Layout(True, size, ceil_div(padded, size), (size + 32) * edge_bytes)

    def _launch_windows(self, projection: Projection, layout: _Layout, span: Span) -> int:
        """How far one launch may go, if all cells fire."""
        plan, multiprocessors, trials = self._plan, self._gpu.multiprocessors, len(span.trials)
        padded, worst = projection.targets.padded, plan.max_spikes(projection.targets.padded)
        work = (self._edge_count(projection) + plan.window * padded) * worst // padded
        if layout.is_dense:
            work //= layout.parts if layout.teams else multiprocessors
        else:
            work = work * ceil_div(trials, multiprocessors) if layout.parts == 1 else work // layout.parts
        return min(EVENTS_IN_LAUNCH // max(1, work), self._event_windows(span))

    def _log_windows(
        self, projection: Projection, layout: _Layout, trials: int, spikes_in_window: int
    ) -> int:
        """How far one chunk goes. What its log will hold is an estimate."""
        quarters = 5 if trials == 1 or layout.teams else 8  # Quiet trials differ more from their mean.
        return min(
            self._tuning.max_launch_windows * (1 if layout.is_dense or trials > 1 else 4),
            2**30 // self._plan.max_spikes(projection.targets.padded),  # Kernels count spikes in 32 bits.
            self._tuning.log_records // (trials * (1 + spikes_in_window * quarters // 4)),
        )

    def _event_windows(self, span: Span) -> int:
        """For how many windows the stimuli's events fit in memory."""
        words = self._draws(span.trials).trials.size * max(1, self._plan.drive.cells.size)
        return self._tuning.input_bytes // (4 * words)

    def checks_bounds(self, group: Group, trials: int, before: Chunk | None) -> bool:
        return self._can_check_bounds(group, trials, self._layout(group, trials, _spikes_in_window(before)))

    def _can_check_bounds(self, group: Group, trials: int, layout: _Layout) -> bool:
        return (
            trials == 1
            and group.cells.size < self._plan.cells
            and not (layout.is_dense or self._oversubscribed)
        )

    def lets_cells_sleep(self, group: Group, trials: int, before: Chunk | None) -> bool:
        return (
            trials == 1
            and self._quiet_layout is not None
            and self._tuning.max_sparse_cells < group.cells.size == self._plan.cells
            and 2 * _spikes_in_window(before) < self._tuning.max_quiet_spikes
            and not (before and before.span.stop == self._burst_stop)
        )

    def _advance_quiet(
        self,
        projection: Projection,
        state: Array,
        before: Chunk | None,
        span: Span,
        meanwhile: Callable[[], None],
    ) -> tuple[Array, Chunk]:
        plan, tuning, memory, layout = self._plan, self._tuning, self._memory, self._quiet_layout
        assert layout is not None
        group, report = projection.targets, self._device_graph.report
        span = span.cut(max(1, min(tuning.max_launch_windows, self._event_windows(span))))
        full = min(tuning.log_records, span.windows * tuning.max_quiet_spikes)
        starts = memory.empty((1, span.windows + 1), np.int64)
        records = memory.empty((1, full + plan.max_spikes(group.padded)), plan.model.record_dtype)
        mailboxes = memory.zeros((2, layout.blocks, layout.mailbox_words), np.int64)
        cuts = self._cuts(projection, tuning.quiet_blocks_in_part * layout.block_cells)
        after, events = memory.clone(state), self._events(span)
        self._kernels.step_quiet(
            layout.blocks, QUIET_THREADS,
            *self._stepping(group, after, span, events, 0), plan.cells, layout.block_cells,
            *self._silencing(span.trials.start, alone=True),
            projection.edges, self._graph.shift, cuts, tuning.quiet_blocks_in_part,
            *((before.starts.at(before.span.windows - 1), before.records) if before else (None, None)),
            mailboxes, layout.mailbox_words, tuning.max_quiet_spikes, starts, records, full,
            report.ctypes.data, shared_bytes=layout.shared_bytes, cooperative=True,
        )  # fmt: skip
        meanwhile()
        self._gpu.synchronize()
        windows, _, last_spikes = report.tolist()
        if windows < span.windows:
            span, starts = span.cut(windows), memory.clone(starts, shape=(1, windows + 1))
        self._burst_stop = span.stop if last_spikes > tuning.max_quiet_spikes else -1
        return after, self._packed(span, starts, records, report[1:2])

    def advance(
        self,
        projection: Projection,
        state: Array,
        before: Chunk | None,
        span: Span,
        meanwhile: Callable[[], None],
        quiet: np.ndarray | None = None,
    ) -> tuple[Array, Chunk]:
        plan, memory, trials = self._plan, self._memory, len(span.trials)
        if self.lets_cells_sleep(projection.targets, trials, before):
            return self._advance_quiet(projection, state, before, span, meanwhile)
        recent_spikes = _spikes_in_window(before)
        layout = self._layout(projection.targets, trials, recent_spikes)
        checks_bounds = self._can_check_bounds(projection.targets, trials, layout)
        interval = max(self._tuning.check_windows, plan.windows_in_delay) if checks_bounds else 0
        windows = self._log_windows(projection, layout, trials, recent_spikes)
        worst, were_new = plan.max_spikes(projection.targets.padded), not projection.resident_edges
        is_alone = layout.is_dense and not layout.teams
        lists = self._resident_edges.lists(projection, state, span.windows) if is_alone else None
        if lists or not is_alone:  # Only `step_dense` takes several launches for a chunk.
            windows = min(windows, self._launch_windows(projection, layout, span))
        if not layout.teams and 0 < projection.dense_windows < windows:
            windows = max(int(projection.dense_windows), self._tuning.min_resident_windows)
        left = ceil_div(plan.last_stop - span.start, plan.window)
        if is_alone and trials == 1 and plan.records_all and left * recent_spikes > EXPOSED_SPIKES:
            windows = min(windows, 2 * left // 3)
        while True:
            span = span.cut(max(windows, plan.windows_in_delay))
            capacity = min(
                span.windows * worst, max(self._tuning.log_records // trials, plan.windows_in_delay * worst)
            )
            starts = memory.zeros((trials, span.windows + 1), np.int64)
            records = memory.empty((trials, capacity), plan.model.record_dtype)
            after = memory.clone(state)
            checks = memory.zeros(ceil_div(span.windows, interval), np.int32) if interval else None
            monitoring = self._monitoring(projection.targets, state, interval, checks)
            windows_done = self._launch(
                lists or layout, projection, after, before, span, starts, records, monitoring
            )
            if is_alone and trials == 1 and projection.targets.cells.size < plan.cells:
                self._queue_levels(projection.targets, after)  # The scheduler will ask for them next.
            meanwhile()
            if windows_done and (windows := int(self._gpu.download(windows_done).min())) < span.windows:
                self._resident_edges.discard(projection, windows, were_new)
                if trials > 1:  # Those that went further have to end there too.
                    continue
                span = span.cut(windows)
                starts = memory.clone(starts, shape=(1, span.windows + 1))
            if checks and (failed := np.flatnonzero(self._gpu.download(checks) >= ALARM)).size:
                span = span.cut(max(1, int(failed[0])) * interval)
                starts = memory.clone(starts, shape=(1, span.windows + 1))
            sizes = self._gpu.download_columns(starts, slice(span.windows, span.windows + 1))
            if sizes.max() <= capacity:
                projection.dense_windows -= 0 if lists else span.windows
                return after, self._packed(span, starts, records, sizes)
            # The kernels count the spikes that do not fit, so the next try takes only the windows that fit.
            windows = int((self._gpu.download(starts)[:, 1:] <= capacity).sum(axis=1).min())

    def _stepping(
        self, group: Group, state: Array, span: Span, events: _Events | None, trial: int | None = None
    ) -> list[Any]:
        """The arguments that `neuron.cuh` calls STEPPING: for all trials, or for one alone."""
        plan, driven = self._plan, self._plan.drive.cells.size
        draw = 0 if events is None or trial is None else events.draws.indices[trial]
        return [
            state.at((trial or 0) * plan.model.rows * group.padded), group.padded, group.drive_indices,
            events and events.words.at(draw * span.windows * driven), events and events.draws.on_device,
            driven, span.start, span.stop, plan.refractory, *self.constants,
        ]  # fmt: skip

    def _monitoring(self, group: Group, state: Array, interval: int, checks: Array | None) -> list[Any]:
        """The arguments that `bounds.cu` calls MONITORING."""
        graph, bound = self._device_graph, self._plan.bound
        scale, sums = (bound.scale, self._bounds(group, state)) if bound and interval else (0.0, None)
        return [interval, graph.rows, graph.edges, group.local, scale, sums, checks]

    def _launch(
        self,
        layout: _Layout | EdgeLists,
        projection: Projection,
        state: Array,
        before: Chunk | None,
        span: Span,
        starts: Array,
        records: Array,
        monitoring: list[Any],
    ) -> Array | None:
        """`step_resident` may end early, so it returns the windows that each trial has taken."""
        plan, memory, kernels, group = self._plan, self._memory, self._kernels, projection.targets
        trials, padded, multiprocessors = len(span.trials), group.padded, self._gpu.multiprocessors
        cuts = projection.rows if isinstance(layout, EdgeLists) else self._cuts(projection, layout.part_size)
        # Whether each trial has a launch of its own.
        alone = isinstance(layout, EdgeLists) or (layout.is_dense and not layout.teams)
        ring = memory.empty((trials, plan.windows_in_delay, plan.window * padded), projection.edges.dtype)
        kernels.clear_ring(
            ceil_div(ring.size, BLOCK), BLOCK, ring, ring.size, padded, plan.windows_in_delay, plan.delay
        )
        self._scatter(projection, before, ring, span.start, span.start + plan.delay, lanes=32)
        efficacies = memory.zeros((trials, self._efficacy_words * padded), np.int32)

        # After an even number of turns of its ring, `step_dense` can go on in another launch.
        stage, turns = span, 2 * plan.windows_in_delay
        if alone and not isinstance(layout, EdgeLists):
            stage = span.cut(max(1, self._launch_windows(projection, layout, span) // turns) * turns)
        events, done = self._events(stage), 0

        def arguments(trial: int) -> list[Any]:
            return [
                *self._stepping(group, state, stage, events, trial if alone else None),
                group.on_device, *self._silencing(span.trials[trial], alone), plan.delay,
                projection.edges, self._graph.shift, cuts, layout.parts, layout.part_size,
                starts.at(trial * starts.shape[1] + done), records.at(trial * records.shape[1]),
                records.shape[1], efficacies.at(trial * efficacies.shape[1]),
                ring.at(trial * ring.size // trials), plan.windows_in_delay,
            ]  # fmt: skip

        if isinstance(layout, EdgeLists):
            return self._resident_edges.launch(
                layout, group.cells.size, [arguments(trial) for trial in range(trials)]
            )
        if layout.teams:
            headers = memory.zeros((trials, 2, layout.parts), np.int64)
            room = min(plan.max_spikes(layout.part_size), plan.window * layout.part_size)
            mailboxes = memory.empty((layout.teams, 2, layout.parts, room), records.dtype)
            for first in range(0, trials, layout.teams):
                kernels.step_teams(
                    min(layout.teams, trials - first) * layout.parts, TILE_THREADS,
                    *arguments(0), first, headers, mailboxes, room,
                    shared_bytes=layout.shared_bytes, cooperative=True,
                )  # fmt: skip
        elif layout.is_dense:
            blocks = min(plan.window * layout.parts, multiprocessors, padded // 32)
            masks, logged = memory.zeros((2, plan.window, padded // 32), "u8"), memory.zeros(trials, "u4")
            while True:
                for trial in range(trials):
                    kernels.step_dense(
                        blocks, TILE_THREADS,
                        *arguments(trial), masks, 1 + trials * done + trial * stage.windows, logged.at(trial),
                        shared_bytes=layout.shared_bytes, cooperative=True,
                    )  # fmt: skip
                if stage.stop == span.stop:
                    break
                done += stage.windows
                stage = Span(span.trials, stage.stop, span.stop, span.window).cut(stage.windows)
                del events  # Its memory serves the next.
                events = self._events(stage)
                self._gpu.fill(efficacies.pointer, 0, efficacies.nbytes)
        elif layout.parts == 1:
            threads = max(layout.part_size, BLOCK)
            kernels.step_sparse(
                trials, threads, *arguments(0), None, 0, *monitoring, shared_bytes=layout.shared_bytes
            )
        else:
            exchange, together = memory.zeros((trials, 2, padded), np.int32), multiprocessors // layout.parts
            words = padded // 4 if plan.fires_once else padded
            threads = min(self._block_threads, max(layout.part_size, BLOCK, ceil_div(words, 128) * 32))
            for first in range(0, trials, together):
                kernels.step_sparse(
                    min(together, trials - first) * layout.parts, threads,
                    *arguments(0), exchange, first, *monitoring,
                    shared_bytes=layout.shared_bytes, cooperative=True,
                )  # fmt: skip
        return None

    def _packed(self, span: Span, starts: Array, records: Array, sizes: np.ndarray) -> Chunk:
        """The trials' logs, joined without their spare capacity."""
        memory, trials = self._memory, len(span.trials)
        packed = memory.empty(int(sizes.sum()), records.dtype)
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
        run = min(1 + words.size // self._tuning.event_threads, MAX_EVENT_RUN)
        threads = draws.trials.size * ceil_div(span.windows, run) * driven
        self._kernels.stimulate(
            ceil_div(threads, BLOCK), BLOCK,
            words, threads, draws.trials, span.windows, run, driven, span.start, span.stop,
            drive.id_low, drive.id_high, drive.columns, drive.stops, drive.stops.size,
            drive.limits, drive.limits.shape[1], drive.events, drive.events.size, *self._plan.key,
        )  # fmt: skip
        return _Events(words, draws)

    def _scatter(
        self, projection: Projection, chunk: Chunk | None, inputs: Array, start: int, stop: int, lanes: int
    ) -> None:
        """Add to inputs[trial, window, ...] what a chunk delivers from `start` up to `stop`."""
        if chunk is None or chunk.records.size == 0:
            return
        plan, span, trials = self._plan, chunk.span, len(chunk.span.trials)
        first = max(0, (start - plan.delay - span.start) // plan.window)
        windows = min(span.windows, ceil_div(stop - plan.delay - span.start, plan.window)) - first
        if windows <= 0:
            return
        threads = lanes * chunk.records.size // (trials * span.windows)
        splits = min(1 + threads // BLOCK, ceil_div(64 * self._gpu.multiprocessors, trials * windows))
        self._kernels.scatter(
            (trials * windows, splits), BLOCK,
            inputs, projection.targets.padded, inputs.shape[1], start, stop,
            chunk.starts, chunk.records, span.start, span.windows, first, windows,
            projection.sources.local, projection.rows, projection.edges, self._graph.shift,
            *self._silencing(span.trials.start), plan.delay, lanes,
        )  # fmt: skip

    def replay(
        self,
        projection: Projection,
        state: Array,
        before: Chunk | None,
        chunk: Chunk,
        traces: np.ndarray | None = None,
        variable: int = 0,
    ) -> Array:
        plan, memory, group, all_steps = self._plan, self._memory, projection.targets, chunk.span
        state, trials, count = memory.clone(state), len(all_steps.trials), group.cells.size
        windows = max(
            1,
            self._tuning.input_bytes
            // (trials * plan.window * group.padded * projection.edges.dtype.itemsize),
        )
        lanes = 4 if 16 * count < plan.cells else 16  # A projection to a few cells has short rows.
        for start in range(all_steps.start, all_steps.stop, windows * plan.window):
            span = Span(all_steps.trials, start, all_steps.stop, plan.window).cut(windows)
            inputs = memory.zeros((trials, span.windows, plan.window * group.padded), projection.edges.dtype)
            for part in before, chunk:
                self._scatter(projection, part, inputs, span.start, span.stop, lanes)
            # Driven cells are always simulated, so they are replayed only to be traced.
            events = None if traces is None else self._events(span)
            v = None if traces is None else memory.empty((trials, span.stop - start, count), state.dtype)
            grid = trials * group.padded // PAD
            self._kernels.replay(
                grid, PAD, *self._stepping(group, state, span, events), count, inputs, v, variable
            )
            del inputs
            if traces is not None and v is not None:
                traces[:, start - all_steps.start : span.stop - all_steps.start] = self._gpu.download(v)
        return state

    def spikes_by_window(self, chunk: Chunk) -> np.ndarray:
        return np.diff(self._gpu.download(chunk.starts).ravel()).reshape(-1, chunk.span.windows)

    def to_host(self, chunk: Chunk) -> Chunk:
        starts, records = (self._gpu.download(part, finished=True) for part in (chunk.starts, chunk.records))
        return Chunk(chunk.span, starts.ravel(), records)

    def to_device(self, chunk: Chunk) -> Chunk:
        return Chunk(chunk.span, self._memory.upload(chunk.starts), self._memory.upload(chunk.records))
