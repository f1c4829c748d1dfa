"""The time loop: simulate only the cells that might fire, and prove after each chunk that no other did.

When the proof fails for a cell, it is added to the simulated set, along with all that came near threshold.
The added cells are brought up to date by replaying the spikes so far. If none of them fired, the chunk is
accepted; otherwise it is run again.

While activity is spreading that happens at every chunk, and a warm-up is cheaper: simulate all cells until
the activity is steady, and then drop those far from threshold. A GPU starts that way.

To test for ignition, the trials go on past their end without stimuli, until no cell can fire any more.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bitforbit.brain.engine.backend import Engine, Group
from bitforbit.brain.engine.batch import Batch, Counting, recording
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import Chunk, Span, Store
from bitforbit.brain.engine.voltage_bound import THRESHOLD_LEVEL
from bitforbit.brain.models.stepping import SPIKES
from bitforbit.core.progress import Progress
from bitforbit.core.sizes import ceil_div

# These decide speed alone, as those of tuning.py do.
GROWTH = 3  # of a chunk's length over the last one's
FAST_GROWTH = 64  # the same, after a batch that needed no new cell
LATER_NEAR_LEVEL = THRESHOLD_LEVEL * 7 // 8  # `near_level`, once a trial has shown how far bounds creep
MAX_LOOK_AHEAD = 1.25  # times the cells that are near threshold, once those are many
SPREADING = 4  # new edges for each cell of the brain, at which an expansion costs more than a warm-up
STEADY = 1.15  # the growth in spikes within a chunk at which a warm-up ends
AFTER_CHUNK_STEPS = 108  # in the first chunks after a trial's end


class _TooManyTrials(Exception):
    """The batch no longer fits, since far more cells or spikes came than in the trials before it."""


class _Forgotten(Exception):
    """Cells had to be added to a batch that keeps no history, so it has to start again."""


@functools.lru_cache(1)
def _all_indices(size: int) -> np.ndarray:
    return np.arange(size, dtype=np.int32)


def _indices(mask: np.ndarray) -> np.ndarray:
    return _all_indices(mask.size) if mask.all() else np.flatnonzero(mask).astype(np.int32)


class _Subnetwork:
    """The simulated cells and their edges. All trials share it, and after a warm-up it only grows."""

    def __init__(self, engine: Engine, plan: Plan, mask: np.ndarray, warming_up: bool = False) -> None:
        cells, self.skipped = _indices(mask), ~mask
        self.is_complete, self.warming_up = cells.size == plan.cells, warming_up
        self.needs_history = warming_up or not self.is_complete
        self.group = engine.group(cells)
        self.projection = engine.connect(self.group, self.group)
        self.traced = engine.group(plan.traced) if plan.traced.size else None
        self.to_traced = self.traced and engine.connect(self.group, self.traced)


class _Trials:
    """One batch of trials, from rest to the end."""

    def __init__(
        self, engine: Engine, plan: Plan, store: Store, network: _Subnetwork, trials: range, forgets: bool
    ) -> None:
        """`forgets`: no history is kept, so no cell can be added."""
        self.forgets = forgets
        self.engine, self.plan, self.store, self.network, self.trials = engine, plan, store, network, trials
        self.numbers, self.variables = plan.trial_numbers(trials), plan.request.traced_variables
        self.now, self.state = 0, engine.at_rest(network.group, self.numbers)
        self.traced_state = network.traced and engine.at_rest(network.traced, self.numbers)
        self.traces = np.empty(
            (len(trials), len(self.variables), plan.steps, plan.traced.size), plan.model.dtype
        )
        self.late_spikes = np.zeros(len(trials), np.int64)
        self.last: Chunk | None = None  # on the device
        self.last_is_saved = self.within_trial = True
        self.recorded: list[Chunk] = []
        self.history: list[tuple[Chunk, bool]] = []  # and whether it is still on the device
        self.history_bytes = self.expansions = 0
        self.may_warm_up = trials == range(1)

    def run(self, progress: Progress, growth: int, counting: Counting) -> Batch:
        plan = self.plan
        if plan.last_stop == plan.steps:
            self._advance_to(plan.steps, growth, progress)
            return self._batch(counting)

        # A chunk starts on a window's first step, and a trial seldom ends on one. So its last steps are
        # simulated twice from the same state: for the result, and again on the way past its end.
        self._advance_to(plan.steps // plan.window * plan.window, growth, progress)
        self._save_last()
        state, before, accepted = self.state, self.last, len(self.history)
        if self.now < plan.steps:
            while not self._prove(*(tail := self._advance(plan.steps, plan.steps)), roll_back=True):
                state = self.state
            self._accept(tail[1])
        batch = self._batch(counting)
        self.state, self.last = state, before
        del self.history[accepted:]
        self._test_ignition(progress)
        return replace(batch, recounts=self._counts(counting)) if plan.recount else batch

    def _advance(self, stop: int, windows: int, quiet: np.ndarray | None = None) -> tuple[Any, Chunk]:
        """The state after at most so many windows, and their spikes. Both have yet to be proved."""
        plan = self.plan
        span = Span(self.trials, self.now, stop, plan.window).cut(max(windows, plan.windows_in_delay))
        return self.engine.advance(
            self.network.projection, self.state, self.last, span, self._save_last, quiet
        )

    def _advance_to(self, stop: int, growth: int, progress: Progress) -> None:
        """If more is to come, it may end a little sooner: a chunk that another follows must cover a delay."""
        engine, plan, trials = self.engine, self.plan, self.trials
        windows = shortest = ceil_div(plan.tuning.first_chunk_steps, plan.window)
        while stop - self.now >= (1 if stop == plan.last_stop else plan.delay):
            if sleeps := engine.lets_cells_sleep(self.network.group, len(trials), self.last):
                is_long = self.network.warming_up and stop > 2 * plan.tuning.max_warm_up_steps
                windows = ceil_div(plan.tuning.max_warm_up_steps - self.now if is_long else stop, plan.window)
            elif self.network.warming_up:
                windows = ceil_div(plan.tuning.warm_up_chunk_steps, plan.window)
            elif engine.checks_bounds(self.network.group, len(trials), self.last):
                windows = plan.steps
            elif not self.network.is_complete:
                windows = min(windows, max(engine.speculative_steps, self.now // 6) // plan.window)
            state, chunk = self._advance(stop, windows)
            if self._prove(state, chunk):
                is_warm = self.network.warming_up and self._is_warm(chunk, stop, sleeps)
                self._accept(chunk)
                self._count_late_spikes(chunk)
                self.now, windows = chunk.span.stop, chunk.span.windows * growth
                if sleeps:  # A burst may have ended it, and may soon be over.
                    windows = ceil_div(plan.tuning.warm_up_chunk_steps, plan.window)
                elif self.network.is_complete:  # No proof can fail.
                    windows *= GROWTH
                if is_warm:
                    self._end_warm_up()
                    windows = plan.steps
            else:
                windows, growth = max(shortest, chunk.span.windows // GROWTH), GROWTH
            done = trials.start * plan.steps + len(trials) * self.now
            progress("Simulating", done, plan.trials * plan.steps)

    def _batch(self, counting: Counting) -> Batch:
        self._save_last()
        plan, cells, counts = self.plan, self.network.group.cells, self._counts(counting)
        if (final_state := self._final_state() if plan.request.final_state else None) is not None:
            final_state[:, 0] = plan.reported(final_state[:, 0], 0)
        for index, variable in enumerate(self.variables if plan.traced.size else ()):
            self.traces[:, index] = plan.reported(self.traces[:, index], variable)
        trial_bytes = self.history_bytes // len(self.trials)
        return Batch(self.recorded, counts, self.traces, final_state, cells, self.late_spikes, trial_bytes)

    def _counts(self, counting: Counting) -> np.ndarray:
        group = self.network.group
        return counting(self.trials, group.cells, self._integers(group, self.state, SPIKES))

    def _test_ignition(self, progress: Progress) -> None:
        """Simulate past the trials' end, recording nothing, until the test is over or nothing can fire."""
        engine, plan = self.engine, self.plan
        self.within_trial = self.may_warm_up = False
        quiet = None
        while self.now < plan.last_stop:
            progress("Simulating", self.trials.stop * plan.steps, plan.trials * plan.steps)
            steps = max(AFTER_CHUNK_STEPS, (self.now - plan.steps) // 2)
            state, chunk = self._advance(plan.last_stop, ceil_div(steps, plan.window), quiet)
            if not chunk.records.size:  # Without a spike no bound has risen.
                self._move_to(state)
            elif not self._prove(state, chunk):
                continue
            self.last, self.last_is_saved, self.now = chunk, False, chunk.span.stop
            self._count_late_spikes(chunk)
            if self.now > plan.steps and plan.safe_g:
                # The bounds of the skipped cells already cover all that the spikes so far will do.
                in_flight = engine.spikes_by_window(chunk)[:, -plan.windows_in_delay :].any(axis=1)
                if (
                    quiet := ~(in_flight | engine.excited(self.network.group, self.state, *plan.safe_g))
                ).all():
                    return

    def _count_late_spikes(self, chunk: Chunk) -> None:
        late, span = self.plan.ignition_window, chunk.span
        if not late or span.stop <= late.start:
            return
        first, offset = divmod(max(0, late.start - span.start), span.window)
        spikes = self.engine.spikes_by_window(chunk)
        self.late_spikes += spikes[:, first:].sum(axis=1)
        if offset and (trials := np.flatnonzero(spikes[:, first])).size:  # The test begins within a window.
            on_host = self.engine.to_host(chunk)
            for trial in trials.tolist():
                at = trial * span.windows + first
                self.late_spikes[trial] -= np.count_nonzero(on_host.decode(at, at + 1)[1] < late.start)

    def _should_warm_up(self, added: np.ndarray, chunk: Chunk) -> bool:
        plan, simulated = self.plan, self.network.group.cells.size
        spreads = added.size * plan.edges > SPREADING * plan.cells**2 and 2 * added.size > simulated
        is_early = self.may_warm_up and 2 * chunk.span.start < plan.tuning.max_warm_up_steps
        return spreads and is_early and simulated + added.size < plan.cells

    def _is_warm(self, chunk: Chunk, stop: int, slept: bool) -> bool:
        if chunk.span.stop == stop:
            return self.plan.trials > 1
        if chunk.span.stop >= self.plan.tuning.max_warm_up_steps:
            return True
        if slept or not (third := chunk.span.windows // 3):
            return False
        spikes = self.engine.spikes_by_window(chunk)[0]
        return bool(spikes[-third:].sum() <= STEADY * spikes[-2 * third : -third].sum())

    def _end_warm_up(self) -> None:
        """Drop the cells that never came near threshold. Any that fired is driven, or has a high bound."""
        plan, all_cells = self.plan, self.network.group
        near = self._near_threshold(self.engine.levels(all_cells, self.state))
        near[plan.required] = True
        if np.count_nonzero(near) > plan.tuning.max_simulated_share * plan.cells:
            self.network.warming_up = self.network.needs_history = False
            self.history.clear()
        else:
            self.network = _Subnetwork(self.engine, plan, near)
            self.state = self.engine.merge(self.network.group, (all_cells, self.state))

    def _near_threshold(self, levels: np.ndarray) -> np.ndarray:
        """A mask of the cells whose bound is near threshold, or may soon be."""
        plan = self.plan
        near = levels >= (LATER_NEAR_LEVEL if self.trials.start or plan.variants else plan.tuning.near_level)
        firing_level, added_level, max_cells = self.engine.look_ahead
        max_cells //= plan.trials
        if (count := int(np.count_nonzero(near))) >= max_cells:
            # Among many cells, some are one rare spike from firing. Each would have a chunk run again.
            firing_level = added_level = THRESHOLD_LEVEL
            max_cells = int(count * MAX_LOOK_AHEAD)
        firing = self.engine.group(_indices(levels >= firing_level))
        ahead = np.add(levels, self.engine.levels(firing, None), dtype="u2")
        for level in range(added_level, THRESHOLD_LEVEL + 1, THRESHOLD_LEVEL // 8):
            if np.count_nonzero(wider := near | (ahead >= level)) <= max_cells:
                return wider
        return near

    def _prove(self, state: Any, chunk: Chunk, roll_back: bool = False) -> bool:
        """Whether the whole brain gives this chunk too. `self.state` moves to its end only if so.

        With `roll_back`, a chunk is rejected whenever cells have to be added.
        """
        engine, old_group = self.engine, self.network.group
        if (cells := self._cells_to_add(state)) is None:
            self._move_to(state)
            return True

        if self.forgets:
            mask = ~self.network.skipped
            mask[cells] = True
            del self.network.projection
            self.network = _Subnetwork(engine, self.plan, mask)
            raise _Forgotten
        if warming_up := self._should_warm_up(cells, chunk):
            self.may_warm_up, cells = False, _indices(self.network.skipped)
        added = engine.group(cells)
        projection = engine.connect(old_group, added)
        at_start = self._replay_history(added, projection)
        at_end = engine.replay(projection, at_start, self.last, chunk)
        holds = not (roll_back or self._integers(added, at_end, SPIKES).any())
        del projection, self.network.projection  # Their memory serves the larger projection.

        mask = ~self.network.skipped
        mask[cells] = True
        self.network = _Subnetwork(engine, self.plan, mask, warming_up)
        old_state, added_state = (state, at_end) if holds else (self.state, at_start)
        self._move_to(engine.merge(self.network.group, (old_group, old_state), (added, added_state)))
        if not self.network.needs_history:
            self.history.clear()
        return holds

    def _move_to(self, state: Any) -> None:
        """Adopt a state that has been proved, unless a cell's variables are no longer finite."""
        self.state, group, model = state, self.network.group, self.plan.model
        # Read as a float, any integer above 0 is at least this. So the row need not leave a GPU.
        least = float(np.finfo(model.dtype).smallest_subnormal)
        if model.watches and self.engine.excited(group, state, model.row["FAULT"], least).any():
            self.plan.check_faults(
                self._integers(group, state, model.row["FAULT"]), group.cells, self.numbers
            )

    def _cells_to_add(self, state: Any) -> np.ndarray | None:
        """The skipped cells that have to be simulated from here on, if any."""
        if self.network.is_complete:
            return None
        group, skipped, tuning = self.network.group, self.network.skipped, self.plan.tuning
        levels = self.engine.levels(group, state)
        too_long = self.history_bytes > tuning.max_history_bytes and not (
            self.plan.records_all or self.forgets
        )
        if not (too_long or ((levels >= THRESHOLD_LEVEL) & skipped).any()):
            return None
        self.expansions += 1
        cells, trials = _indices(self._near_threshold(levels) & skipped), len(self.trials)
        skips_few = group.cells.size + cells.size > tuning.max_simulated_share * self.plan.cells
        if too_long or skips_few or self.expansions > tuning.max_expansions:
            cells = _indices(skipped)
        if trials > 1 and (
            too_long or trials * (group.cells.size + cells.size) > 4 * self.engine.batch_cells()
        ):
            raise _TooManyTrials
        return cells

    def _replay_history(self, group: Group, projection: Any) -> Any:
        """The state that some skipped cells have after the accepted chunks."""
        state, before = self.engine.at_rest(group, self.numbers), None
        for stored, on_device in self.history:
            chunk = stored if on_device else self.engine.to_device(stored.loaded())
            state, before = self.engine.replay(projection, state, before, chunk), chunk
        return state

    def _accept(self, chunk: Chunk) -> None:
        if self.network.traced:
            projection, state = self.network.to_traced, self.traced_state
            for index, variable in enumerate(self.variables):
                traces = self.traces[:, index, chunk.span.start : chunk.span.stop]
                self.traced_state = self.engine.replay(projection, state, self.last, chunk, traces, variable)
        self.last, self.last_is_saved = chunk, False

    def _save_last(self) -> None:
        """Record the last chunk and add it to the history. A GPU computes the next one meanwhile."""
        if self.last is None or self.last_is_saved:
            return
        self.last_is_saved = True
        self.history_bytes += self.last.nbytes
        needed, chunk = self.network.needs_history and not self.forgets, self.last
        stays = self.history_bytes <= self.engine.device_history_bytes
        records = self.within_trial and (self.plan.records_all or self.plan.recorded is not None)
        if records or (needed and not stays):
            chunk = self.engine.to_host(chunk)
        if records:
            self.recorded += recording(self.plan, self.store, chunk)
        if needed:
            on_host = self.recorded[-1] if records and self.plan.records_all else chunk
            self.history.append((self.last if stays else on_host, stays))

    def _integers(self, group: Group, state: Any, row: int) -> np.ndarray:
        return self.engine.read(group, state, slice(row, row + 1))[:, 0].view(self.plan.model.int_dtype)

    def _final_state(self) -> np.ndarray:
        engine, group, rows = self.engine, self.network.group, self.plan.model.variables
        if self.network.is_complete:
            return engine.read(group, self.state, rows)
        final = np.empty((len(self.trials), rows.stop - rows.start, self.plan.cells), self.plan.model.dtype)
        final[:, :, group.cells] = engine.read(group, self.state, rows)
        skipped = engine.group(_indices(self.network.skipped))
        state = self._replay_history(skipped, engine.connect(group, skipped))
        final[:, :, skipped.cells] = engine.read(skipped, state, rows)
        return final


def _batch_size(engine: Engine, plan: Plan, last: Batch, forgets: bool = False) -> int:
    cells = plan.cells if plan.request.final_state else last.simulated.size
    by_cells = engine.batch_cells() // ((cells + plan.traced.size + 32) * plan.windows_in_delay)
    by_history = by_cells if forgets else plan.tuning.max_history_bytes // 2 // max(1, last.trial_bytes)
    return max(1, min(by_cells, by_history))


def batches(
    engine: Engine, plan: Plan, store: Store, progress: Progress, control: Batch | None, counting: Counting
) -> Iterator[Batch]:
    """The first trial finds most of the cells to simulate; the others then go as many at a time as fit.

    Variants start from the cells of their `control`, and return to those after a silencing that set many
    others firing.

    Moving spikes to the host takes a GPU as long as simulating them. So after a batch that needed no new
    cell, the next keeps no history unless it fits on the device, and starts again if it does need one.
    """

    def initial_network() -> _Subnetwork:
        few_are_required = plan.required.size <= plan.tuning.max_simulated_share * plan.cells
        skips = plan.bound is not None and few_are_required
        warms_up = skips and engine.warms_up and control is None
        mask = np.full(plan.cells, warms_up or not skips)
        if skips and not warms_up:
            mask[plan.required if control is None else control.simulated] = True
        return _Subnetwork(engine, plan, mask, warms_up)

    network, left, growth = initial_network(), range(plan.trials), GROWTH
    size = _batch_size(engine, plan, control) if control else 1
    needs_spikes = plan.request.final_state or (plan.recorded is None and plan.request.record == "spikes")
    forgets, may_forget = False, engine.device_history_bytes > 0 and not needs_spikes
    while left:
        if (
            control
            and left.start
            and network.group.cells.size > plan.tuning.outgrown * control.simulated.size
        ):
            last_silencing = plan.silenced(left.start - 1)
            if alike := sum(plan.silenced(trial) == last_silencing for trial in left[:size]):
                size = alike
            else:
                network, size = initial_network(), min(size, plan.request.trials)
        trials = _Trials(engine, plan, store, network, left[:size], forgets)
        try:
            yield (batch := trials.run(progress, growth, counting))
        except _TooManyTrials:
            size = len(trials.trials) // 2
        except _Forgotten:
            size, forgets = _batch_size(engine, plan, batch), False
        else:
            left = left[size:]
            is_settled = not (trials.expansions or trials.network.warming_up)
            history_bytes = batch.trial_bytes * min(len(left), _batch_size(engine, plan, batch, True))
            forgets = may_forget and is_settled and history_bytes > engine.device_history_bytes
            size = _batch_size(engine, plan, batch, forgets) if left else 0
        network, growth = trials.network, GROWTH if trials.expansions else FAST_GROWTH
