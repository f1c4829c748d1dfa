"""Simulate only the cells that might fire, and prove after each chunk that no other did.

When the proof fails for a cell, it joins the kept cells, along with all that came near. The newcomers are
brought up to date from the spikes so far. If none fired, the chunk stands; otherwise it is run again.

While activity is spreading that happens at every chunk, and it is cheaper to scout: to simulate all cells
until the activity has settled, and then drop those far from threshold. A GPU starts that way.

To test for ignition, the trials go on past their end without stimuli, until no cell can fire any more.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bitforbit.brain.engine.backend import Engine, Group
from bitforbit.brain.engine.batch import Batch, Counting, counts_of, recording
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import MEMORY_BYTES, Chunk, Span, Store
from bitforbit.brain.engine.voltage_bound import THRESHOLD_LEVEL
from bitforbit.brain.models import SPIKES, G, V
from bitforbit.core.progress import Progress
from bitforbit.core.sizes import ceil_div

# These decide speed alone.
FIRST_STEPS = 256
AFTER_STEPS = 180  # in the first chunks after a trial's end
GROWTH = 3  # of a chunk's length over the last one's
SURE_GROWTH = 64  # the same, after a batch that needed no new cell
NEAR_LEVEL = THRESHOLD_LEVEL * 5 // 8  # Bounds creep up as a run goes on, and each widening replays it.
LATER_NEAR_LEVEL = THRESHOLD_LEVEL * 7 // 8  # once a trial has shown how far they creep
MAX_FORESEEN = 1.25  # times the cells that are near, once those are many
MAX_KEPT = 0.7  # of the cells; beyond it skipping saves less than it costs
MAX_WIDENINGS = 64
SCOUT_STEPS = 1024  # in a chunk
MAX_SCOUT_STEPS = 16_384  # The cells that join late have to be replayed from the start.
SPREADING = 4  # new edges for each cell of the brain, at which rewiring costs more than scouting
SETTLED = 1.15  # the growth in spikes from one chunk to the next at which scouting ends
OUTGROWN = 1.5  # times the cells that suffice without silencing, at which the next silencing starts afresh
MAX_HISTORY_BYTES = MEMORY_BYTES  # of spikes that are held for the proof alone


class _TooManyTrials(Exception):
    """The batch no longer fits, since far more cells or spikes came than in the trials before it."""


def _marked(marks: np.ndarray) -> np.ndarray:
    return np.arange(marks.size, dtype=np.int32) if marks.all() else np.flatnonzero(marks).astype(np.int32)


class _Circuit:
    """The kept cells and their wiring. All trials share it, and after scouting it only grows."""

    def __init__(self, engine: Engine, plan: Plan, marks: np.ndarray, scouting: bool = False) -> None:
        cells, self.outside = _marked(marks), ~marks
        self.whole, self.scouting = cells.size == plan.cells, scouting
        self.needs_history = scouting or not self.whole
        self.kept = engine.group(cells)
        self.wiring = engine.connect(self.kept, self.kept)
        self.traced = engine.group(plan.traced) if plan.traced.size else None
        self.to_traced = self.traced and engine.connect(self.kept, self.traced)


class _Trials:
    """One batch of trials, from rest to the end."""

    def __init__(self, engine: Engine, plan: Plan, store: Store, circuit: _Circuit, trials: range) -> None:
        self.engine, self.plan, self.store, self.circuit, self.trials = engine, plan, store, circuit, trials
        self.state = engine.at_rest(circuit.kept, len(trials))
        self.traced_state = circuit.traced and engine.at_rest(circuit.traced, len(trials))
        self.traces = np.empty((len(trials), plan.steps, plan.traced.size), plan.model.dtype)
        self.last: Chunk | None = None  # on the device
        self.last_is_saved = self.recording = True
        self.recorded: list[Chunk] = []
        self.history: list[tuple[Chunk, bool]] = []  # and whether it is still on the device
        self.history_bytes = self.widenings = 0
        self.now, self.late_spikes = 0, np.zeros(len(trials), np.int64)
        self.may_scout = trials == range(1)
        self.records_all = plan.recorded is None and plan.request.record == "spikes"

    def run(self, progress: Progress, growth: int, counting: Counting) -> Batch:
        plan = self.plan
        if plan.last_stop == plan.steps:
            self._advance_to(plan.steps, growth, progress)
            return self._batch(counting)

        # A chunk starts on a window's first step, and a trial seldom ends on one. So its last steps are
        # simulated twice from the same state: for the result, and again on the way past its end.
        self._advance_to(plan.steps // plan.window * plan.window, growth, progress)
        self._save_last()
        state = self.state
        before, accepted = self.last, len(self.history)
        if self.now < plan.steps:
            while not self._stands(*(tail := self._advance(plan.steps, plan.steps)), rewind=True):
                state = self.state
            self._accept(tail[1])
        batch = self._batch(counting)
        self.state, self.last = state, before
        del self.history[accepted:]
        self._carry_on(progress)
        return replace(batch, recounts=self._counts(counting)) if plan.recount else batch

    def _counts(self, counting: Counting) -> np.ndarray:
        kept = self.circuit.kept
        return counting(self.trials, kept.cells, self._spikes(kept, self.state))

    def _advance(self, stop: int, windows: int) -> tuple[Any, Chunk]:
        """The state after at most so many windows, and their spikes. Both have yet to be proved."""
        plan = self.plan
        span = Span(self.trials, self.now, stop, plan.window).cut(max(windows, plan.windows_in_delay))
        return self.engine.advance(self.circuit.wiring, self.state, self.last, span, self._save_last)

    def _advance_to(self, stop: int, growth: int, progress: Progress) -> None:
        """If more is to come, it may end a little sooner: a chunk that another follows must cover a delay."""
        engine, plan, trials = self.engine, self.plan, self.trials
        windows = shortest = ceil_div(FIRST_STEPS, plan.window)
        while stop - self.now >= (1 if stop == plan.last_stop else plan.delay):
            if self.circuit.scouting:
                windows = ceil_div(SCOUT_STEPS, plan.window)
            elif engine.watches(self.circuit.kept, len(trials), self.last):
                windows = plan.steps
            elif not self.circuit.whole:
                windows = min(windows, max(engine.at_risk_steps, self.now // 6) // plan.window)
            state, chunk = self._advance(stop, windows)
            if self._stands(state, chunk):
                narrows = self.circuit.scouting and self._has_scouted(chunk, stop)
                self._accept(chunk)
                self._count_late_spikes(chunk)
                if narrows:
                    self._narrow()
                self.now, windows = chunk.span.stop, chunk.span.windows * growth
            else:
                windows, growth = max(shortest, chunk.span.windows // GROWTH), GROWTH
            progress(
                "Simulating", trials.start * plan.steps + len(trials) * self.now, plan.trials * plan.steps
            )

    def _batch(self, counting: Counting) -> Batch:
        self._save_last()
        plan, kept = self.plan, self.circuit.kept
        counts = self._counts(counting)
        if (final_state := self._final_state() if plan.request.final_state else None) is not None:
            final_state[:, V] = plan.in_mv(final_state[:, V])
        traces, trial_bytes = plan.in_mv(self.traces), self.history_bytes // len(self.trials)
        return Batch(self.recorded, counts, traces, final_state, kept.cells, self.late_spikes, trial_bytes)

    def _carry_on(self, progress: Progress) -> None:
        """Simulate past the trials' end, recording nothing, until the test is over or nothing can fire."""
        engine, plan = self.engine, self.plan
        self.recording = False
        while self.now < plan.last_stop:
            progress("Simulating", self.trials.stop * plan.steps, plan.trials * plan.steps)
            steps = max(AFTER_STEPS, (self.now - plan.steps) // 2)
            state, chunk = self._advance(plan.last_stop, ceil_div(steps, plan.window))
            if not self._stands(state, chunk):
                continue
            self.last, self.last_is_saved, self.now = chunk, False, chunk.span.stop
            self._count_late_spikes(chunk)
            # The voltage bound of the other cells already covers all that the spikes so far will do.
            under_way = engine.spikes_by_window(chunk)[:, -plan.windows_in_delay :].any()
            if self.now > plan.steps and not (under_way or engine.excited(self.circuit.kept, self.state)):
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
            for trial, at in zip(trials, trials * span.windows + first, strict=True):
                self.late_spikes[trial] -= np.count_nonzero(on_host.decode(at, at + 1)[1] < late.start)

    def _should_scout(self, newcomers: np.ndarray, chunk: Chunk) -> bool:
        plan, kept = self.plan, self.circuit.kept.cells.size
        spreads = newcomers.size * plan.edges > SPREADING * plan.cells**2 and 2 * newcomers.size > kept
        early = self.may_scout and self.recording and 2 * chunk.span.start < MAX_SCOUT_STEPS
        return spreads and early and kept + newcomers.size < plan.cells

    def _has_scouted(self, chunk: Chunk, stop: int) -> bool:
        if chunk.span.stop == stop:
            return self.plan.trials > 1
        last = self.last
        settled = (
            last
            and chunk.records.size * last.span.windows <= SETTLED * last.records.size * chunk.span.windows
        )
        return bool(settled) or chunk.span.stop >= MAX_SCOUT_STEPS

    def _narrow(self) -> None:
        """Drop the cells that never came near threshold. One that fired is driven, or its bound is over."""
        everyone = self.circuit.kept
        near = self._near(self.engine.levels(everyone, self.state))
        near[self.plan.drive.cells] = True
        if np.count_nonzero(near) > MAX_KEPT * self.plan.cells:
            self.circuit.scouting = self.circuit.needs_history = False
            self.history.clear()
        else:
            self.circuit = _Circuit(self.engine, self.plan, near)
            self.state = self.engine.merge(self.circuit.kept, (everyone, self.state))

    def _near(self, levels: np.ndarray) -> np.ndarray:
        """Marks the cells near threshold, and those that may soon be."""
        near = levels >= (LATER_NEAR_LEVEL if self.trials.start or self.plan.variants else NEAR_LEVEL)
        firing_level, kept_level, most_cells = self.engine.foresight
        most_cells //= self.plan.trials
        if (count := int(np.count_nonzero(near))) >= most_cells:
            # Among many cells, some are one rare spike from firing. Each would have a chunk run again.
            firing_level, kept_level, most_cells = (
                THRESHOLD_LEVEL,
                THRESHOLD_LEVEL,
                int(count * MAX_FORESEEN),
            )
        firing = self.engine.group(_marked(levels >= firing_level))
        ahead = np.add(levels, self.engine.levels(firing, None), dtype="u2")
        for level in range(kept_level, THRESHOLD_LEVEL + 1, THRESHOLD_LEVEL // 8):
            if np.count_nonzero(foreseen := near | (ahead >= level)) <= most_cells:
                return foreseen
        return near

    def _stands(self, state: Any, chunk: Chunk, rewind: bool = False) -> bool:
        """Whether the whole brain gives this chunk too. `self.state` moves to its end only if so.

        With `rewind`, a chunk is rejected whenever cells have to be added.
        """
        engine, kept = self.engine, self.circuit.kept
        if (cells := self._newcomers(state)) is None:
            self.state = state
            return True

        if scouting := self._should_scout(cells, chunk):
            self.may_scout, cells = False, self._others()
        newcomers = engine.group(cells)
        wiring = engine.connect(kept, newcomers)
        at_start = self._replay(newcomers, wiring)
        at_end = engine.follow(wiring, at_start, self.last, chunk)
        stands = not (rewind or self._spikes(newcomers, at_end).any())
        del wiring, self.circuit.wiring  # Their memory serves the wider wiring.

        wider = ~self.circuit.outside
        wider[cells] = True
        self.circuit = _Circuit(engine, self.plan, wider, scouting)
        old, new = (state, at_end) if stands else (self.state, at_start)
        self.state = engine.merge(self.circuit.kept, (kept, old), (newcomers, new))
        if not self.circuit.needs_history:
            self.history.clear()
        return stands

    def _newcomers(self, state: Any) -> np.ndarray | None:
        """The cells that have to be kept from here on, if any."""
        if self.circuit.whole:
            return None
        kept, outside, trials = self.circuit.kept, self.circuit.outside, len(self.trials)
        levels = self.engine.levels(kept, state)
        too_long = self.history_bytes > MAX_HISTORY_BYTES and not self.records_all
        if not (too_long or ((levels >= THRESHOLD_LEVEL) & outside).any()):
            return None
        self.widenings += 1
        cells = _marked(self._near(levels) & outside)
        most_are_kept = kept.cells.size + cells.size > MAX_KEPT * self.plan.cells
        if too_long or most_are_kept or self.widenings > MAX_WIDENINGS:
            cells = self._others()
        if trials > 1 and (
            too_long or trials * (kept.cells.size + cells.size) > 4 * self.engine.fitting_cells()
        ):
            raise _TooManyTrials
        return cells

    def _others(self) -> np.ndarray:
        return _marked(self.circuit.outside)

    def _replay(self, group: Group, wiring: Any) -> Any:
        """The state that cells outside the circuit have after the accepted chunks."""
        state, before = self.engine.at_rest(group, len(self.trials)), None
        for held, on_device in self.history:
            chunk = held if on_device else self.engine.to_device(held.loaded())
            state, before = self.engine.follow(wiring, state, before, chunk), chunk
        return state

    def _accept(self, chunk: Chunk) -> None:
        if self.circuit.traced:
            traces = self.traces[:, chunk.span.start : chunk.span.stop]
            wiring = self.circuit.to_traced
            self.traced_state = self.engine.follow(wiring, self.traced_state, self.last, chunk, traces)
        self.last, self.last_is_saved = chunk, False

    def _save_last(self) -> None:
        if self.last is None or self.last_is_saved:
            return
        self.last_is_saved = True
        self.history_bytes += self.last.nbytes
        needed, chunk = self.circuit.needs_history, self.last
        stays = self.history_bytes <= self.engine.resident_bytes
        records = self.recording and (self.records_all or self.plan.recorded is not None)
        if records or (needed and not stays):
            chunk = self.engine.to_host(chunk)
        if records:
            self.recorded += recording(self.plan, self.store, chunk)
        if needed:
            on_host = self.recorded[-1] if records and self.records_all else chunk
            self.history.append((self.last if stays else on_host, stays))

    def _spikes(self, group: Group, state: Any) -> np.ndarray:
        return self.engine.read(group, state, slice(SPIKES, SPIKES + 1))[:, 0].view(self.plan.model.whole)

    def _final_state(self) -> np.ndarray:
        engine, kept, rows = self.engine, self.circuit.kept, slice(V, G + 1)
        if self.circuit.whole:
            return engine.read(kept, self.state, rows)
        final = np.empty((len(self.trials), 2, self.plan.cells), self.plan.model.dtype)
        final[:, :, kept.cells] = engine.read(kept, self.state, rows)
        others = engine.group(self._others())
        state = self._replay(others, engine.connect(kept, others))
        final[:, :, others.cells] = engine.read(others, state, rows)
        return final


def _batch_size(engine: Engine, plan: Plan, last: Batch) -> int:
    cells_held = plan.cells if plan.request.final_state else last.kept.size
    by_cells = engine.fitting_cells() // ((cells_held + plan.traced.size + 32) * plan.windows_in_delay)
    return max(1, min(by_cells, MAX_HISTORY_BYTES // 2 // max(1, last.trial_bytes)))


def batches(
    engine: Engine,
    plan: Plan,
    store: Store,
    progress: Progress,
    usual: Batch | None = None,
    counting: Counting = counts_of,
) -> Iterator[Batch]:
    """The first trial finds most of the cells to keep; the others then go as many at a time as fit.

    Variants start from the cells of a `usual` batch, and return to them after a silencing that set many
    others firing.
    """

    def fresh() -> _Circuit:
        skips = plan.bound is not None and plan.drive.cells.size <= MAX_KEPT * plan.cells
        scouts = skips and engine.scouts and usual is None
        marks = np.full(plan.cells, scouts or not skips)
        marks[plan.drive.cells if usual is None else usual.kept] = True
        return _Circuit(engine, plan, marks, scouts)

    circuit, left, growth = fresh(), range(plan.trials), GROWTH
    size = _batch_size(engine, plan, usual) if usual else 1
    while left:
        if usual is not None and left.start and circuit.kept.cells.size > OUTGROWN * usual.kept.size:
            last = plan.silenced(left.start - 1)
            if alike := sum(plan.silenced(trial) == last for trial in left[:size]):
                size = alike
            else:
                circuit, size = fresh(), min(size, plan.request.trials)
        trials = _Trials(engine, plan, store, circuit, left[:size])
        try:
            yield (batch := trials.run(progress, growth, counting))
        except _TooManyTrials:
            size = len(trials.trials) // 2
        else:
            left = left[size:]
            size = _batch_size(engine, plan, batch) if left else 0
        circuit, growth = trials.circuit, GROWTH if trials.widenings else SURE_GROWTH
