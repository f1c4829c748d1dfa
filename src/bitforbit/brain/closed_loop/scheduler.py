"""A closed loop's scheduler: which cells are simulated, and the spikes from which others are replayed."""

from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.closed_loop.backend import ALARMED, LOGGED, NOW, TOTALS, Controls, Stepper, Subnetwork
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, Chunk, Span, Store, in_order
from bitforbit.brain.engine.voltage_bound import LEVEL_BITS, UNIT_BITS
from bitforbit.brain.models import ROWS


class Snapshot(NamedTuple):
    """All that the future depends on, besides the input to come."""

    step: int
    cells: np.ndarray  # int32, ascending. The others have never fired.
    rows: np.ndarray  # [row, cell] of their state
    spikes: np.ndarray  # a stepper's keys: all, or if no cell is missing at least those under way


def _chunk(keys: np.ndarray, span: Span) -> Chunk:
    keys = np.sort(keys)
    starts = np.searchsorted(keys, span.start + span.window * np.arange(span.windows + 1) << 32)
    return Chunk(span, starts, ((keys >> 32) % span.window << CELL_BITS | keys & CELL_MASK).astype(np.uint32))


class Scheduler:
    def __init__(self, stepper: Stepper, plan: Plan, store: Store, start: Snapshot | None) -> None:
        self._stepper, self._engine, self._plan, self._store = stepper, stepper.engine, plan, store
        self._pending: tuple[int, np.ndarray, int] | None = None
        self._history: list[Chunk] = []  # up to where the stepper's log begins
        with self._engine.running():
            group = self._engine.group(start.cells if start else plan.drive.cells)
            state = self._engine.write(group, start.rows[None]) if start else self._engine.at_rest(group, 1)
            log = start.spikes if start else np.zeros(0, np.int64)
            self._set_network(
                Subnetwork(group, self._engine.connect(group, group), state), start.step if start else 0, log
            )
        self._load_pending()
        if not self._is_complete and (
            plan.bound is None or self.simulated_cells > plan.tuning.loop_max_simulated_share * plan.cells
        ):
            with self._engine.running():
                self._expand(np.ones(plan.cells, bool))

    @property
    def now(self) -> int:
        return int(self._stepper.report[NOW])

    @property
    def simulated_cells(self) -> int:
        return self._network.group.cells.size

    @property
    def _is_complete(self) -> bool:
        return self.simulated_cells == self._plan.cells

    @property
    def _history_stop(self) -> int:
        return self._history[-1].span.stop if self._history else 0

    def advance(self, stop: int, controls: Controls) -> np.ndarray:
        """Returns each output's spikes so far, in an array that the next call may change."""
        while True:
            self._load_pending()
            self._stepper.run(stop, controls)
            if (report := self._stepper.report)[NOW] == stop:
                return report[TOTALS:]
            if report[ALARMED]:
                near = self._plan.tuning.near_level << UNIT_BITS - LEVEL_BITS
                with self._engine.running():
                    self._expand(self._stepper.bounds() >= near)
            elif report[LOGGED] > self._log_limit:
                with self._engine.running():
                    self._set_network(self._network, self.now, self._stepper.log())

    def _set_network(self, network: Subnetwork, now: int, log: np.ndarray) -> None:
        """Spikes that have arrived leave the stepper's log, and go to the history if any cell is skipped."""
        plan, history = self._plan, self._history
        arrived = (now - plan.delay) // plan.window * plan.window
        old = log < arrived << 32
        if network.group.cells.size == plan.cells:
            history, log = [], log[~old]
        elif arrived - self._history_stop >= plan.delay:  # `replay` looks back one chunk.
            chunk = _chunk(log[old], Span(range(1), self._history_stop, arrived, plan.window))
            history, log = [*history, self._store.keep(chunk)], log[~old]
        worst = plan.max_spikes(network.group.padded)
        log_limit = 2 * (log.size + worst) + plan.tuning.loop_log_room
        self._network, self._history, self._log_limit, self._pending = (
            network,
            history,
            log_limit,
            (now, log, log_limit + worst),
        )

    def _load_pending(self) -> None:
        """Load the stepper. This is separate from `_set_network`, so that it is redone after Ctrl-C."""
        if self._pending:
            with self._engine.running():
                self._stepper.load(self._network, *self._pending)
            self._pending = None

    def _expand(self, mask: np.ndarray) -> None:
        mask[self._network.group.cells] = True
        if np.count_nonzero(mask) > self._plan.tuning.loop_max_simulated_share * mask.size:
            mask[:] = True
        group, state = self._including(mask)
        self._set_network(
            Subnetwork(group, self._engine.connect(group, group), state), self.now, self._stepper.log()
        )

    def _including(self, mask: np.ndarray) -> tuple[Any, Any]:
        """A group of the masked cells, which include the simulated ones, and its current state."""
        engine, (simulated, _, state) = self._engine, self._network
        group = engine.group(np.flatnonzero(mask).astype(np.int32))
        added = engine.group(np.setdiff1d(group.cells, simulated.cells, assume_unique=True))
        projection, added_state, before = engine.connect(simulated, added), engine.at_rest(added, 1), None
        latest = _chunk(self._stepper.log(), Span(range(1), self._history_stop, self.now, self._plan.window))
        for on_host in [*self._history, latest] if self.now else []:
            chunk = engine.to_device(on_host.loaded())
            added_state, before = engine.replay(projection, added_state, before, chunk), chunk
        return group, engine.merge(group, (simulated, state), (added, added_state))

    def full_state(self) -> np.ndarray:
        """The state of the whole brain, as [row, cell]."""
        self._load_pending()
        with self._engine.running():
            group, _, state = self._network
            if not self._is_complete:
                group, state = self._including(np.ones(self._plan.cells, bool))
            return self._engine.read(group, state, slice(0, ROWS))[0].copy()

    def snapshot(self) -> Snapshot:
        self._load_pending()
        with self._engine.running():
            group, _, state = self._network
            rows, log = self._engine.read(group, state, slice(0, ROWS))[0].copy(), self._stepper.log()
        if self._is_complete:
            log = log[log >= self.now - self._plan.delay << 32]
        earlier = (step << 32 | cell for _, step, cell in in_order(self._history))
        return Snapshot(self.now, group.cells, rows, np.concatenate([*earlier, np.sort(log)]))
