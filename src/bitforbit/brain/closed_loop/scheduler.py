"""The course of a stepped run: which cells are kept, and the spikes from which any other can be replayed."""

from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.closed_loop.backend import ALARMED, LOGGED, NOW, TOTALS, Controls, Held, Stepper
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.scheduler import NEAR_LEVEL
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, Chunk, Span, Store, in_order
from bitforbit.brain.engine.voltage_bound import LEVEL_BITS, UNIT_BITS
from bitforbit.brain.models import ROWS

# These decide speed and memory alone.
MAX_KEPT = 0.125  # of the cells. More fire so much that the log would grow by megabytes a second.
LOG_ROOM = 1 << 16


class Moment(NamedTuple):
    """All that the future depends on, besides the input to come."""

    step: int
    cells: np.ndarray  # int32, ascending. The others have never fired.
    rows: np.ndarray  # [row, cell] of their state
    spikes: np.ndarray  # a stepper's keys: all, or if no cell is missing at least those under way


def _chunk(keys: np.ndarray, span: Span) -> Chunk:
    keys = np.sort(keys)
    starts = np.searchsorted(keys, span.start + span.window * np.arange(span.windows + 1) << 32)
    return Chunk(span, starts, ((keys >> 32) % span.window << CELL_BITS | keys & CELL_MASK).astype(np.uint32))


class Course:
    def __init__(self, stepper: Stepper, plan: Plan, store: Store, start: Moment | None) -> None:
        self._stepper, self._engine, self._plan, self._store = stepper, stepper.engine, plan, store
        self._owed: tuple[int, np.ndarray, int] | None = None
        self._history: list[Chunk] = []  # up to where the stepper's log begins
        with self._engine.running():
            group = self._engine.group(start.cells if start else plan.drive.cells)
            state = self._engine.write(group, start.rows[None]) if start else self._engine.at_rest(group, 1)
            log = start.spikes if start else np.zeros(0, np.int64)
            self._hold(
                Held(group, self._engine.connect(group, group), state), start.step if start else 0, log
            )
        self._hand_over()
        if not self._whole and (plan.bound is None or self.kept_cells > MAX_KEPT * plan.cells):
            with self._engine.running():
                self._widen(np.ones(plan.cells, bool))

    @property
    def now(self) -> int:
        return int(self._stepper.report[NOW])

    @property
    def kept_cells(self) -> int:
        return self._held.group.cells.size

    @property
    def _whole(self) -> bool:
        return self.kept_cells == self._plan.cells

    @property
    def _archived(self) -> int:
        return self._history[-1].span.stop if self._history else 0

    def advance(self, stop: int, controls: Controls) -> np.ndarray:
        """Returns each output's spikes so far, in an array that the next call may change."""
        while True:
            self._hand_over()
            self._stepper.run(stop, controls)
            if (report := self._stepper.report)[NOW] == stop:
                return report[TOTALS:]
            if report[ALARMED]:
                with self._engine.running():
                    self._widen(self._stepper.bounds() >= NEAR_LEVEL << UNIT_BITS - LEVEL_BITS)
            elif report[LOGGED] > self._full:
                with self._engine.running():
                    self._hold(self._held, self.now, self._stepper.log())

    def _hold(self, held: Held, now: int, log: np.ndarray) -> None:
        """The spikes that have arrived leave the stepper's log: for the history, if any cell is skipped."""
        plan, history = self._plan, self._history
        arrived = (now - plan.delay) // plan.window * plan.window
        old = log < arrived << 32
        if held.group.cells.size == plan.cells:
            history, log = [], log[~old]
        elif arrived - self._archived >= plan.delay:  # `follow` looks back one chunk.
            chunk = _chunk(log[old], Span(range(1), self._archived, arrived, plan.window))
            history, log = [*history, self._store.keep(chunk)], log[~old]
        worst = plan.most_spikes(held.group.padded)
        full = 2 * (log.size + worst) + LOG_ROOM
        self._held, self._history, self._full, self._owed = held, history, full, (now, log, full + worst)

    def _hand_over(self) -> None:
        """Apart from `_hold`, so that it is done again if Ctrl-C cuts it short."""
        if self._owed:
            with self._engine.running():
                self._stepper.hold(self._held, *self._owed)
            self._owed = None

    def _widen(self, marks: np.ndarray) -> None:
        marks[self._held.group.cells] = True
        if np.count_nonzero(marks) > MAX_KEPT * marks.size:
            marks[:] = True
        group, state = self._including(marks)
        self._hold(Held(group, self._engine.connect(group, group), state), self.now, self._stepper.log())

    def _including(self, marks: np.ndarray) -> tuple[Any, Any]:
        """A group of the marked cells, among which are the kept ones, and its state now."""
        engine, (kept, _, state) = self._engine, self._held
        group = engine.group(np.flatnonzero(marks).astype(np.int32))
        newcomers = engine.group(np.setdiff1d(group.cells, kept.cells, assume_unique=True))
        wiring, theirs, before = engine.connect(kept, newcomers), engine.at_rest(newcomers, 1), None
        latest = _chunk(self._stepper.log(), Span(range(1), self._archived, self.now, self._plan.window))
        for on_host in [*self._history, latest] if self.now else []:
            chunk = engine.to_device(on_host.loaded())
            theirs, before = engine.follow(wiring, theirs, before, chunk), chunk
        return group, engine.merge(group, (kept, state), (newcomers, theirs))

    def all_rows(self) -> np.ndarray:
        """[row, cell] of the whole brain."""
        self._hand_over()
        with self._engine.running():
            group, _, state = self._held
            if not self._whole:
                group, state = self._including(np.ones(self._plan.cells, bool))
            return self._engine.read(group, state, slice(0, ROWS))[0].copy()

    def moment(self) -> Moment:
        self._hand_over()
        with self._engine.running():
            group, _, state = self._held
            rows, log = self._engine.read(group, state, slice(0, ROWS))[0].copy(), self._stepper.log()
        if self._whole:
            log = log[log >= self.now - self._plan.delay << 32]
        earlier = (step << 32 | cell for _, step, cell in in_order(self._history))
        return Moment(self.now, group.cells, rows, np.concatenate([*earlier, np.sort(log)]))
