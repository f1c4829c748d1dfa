"""A closed loop's scheduler: which cells are simulated, and the spikes from which others are replayed."""

from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.closed_loop.backend import (
    ALARMED,
    FAULTED,
    KEY_CELL_BITS,
    LOGGED,
    NOW,
    TOTALS,
    Controls,
    Stepper,
    Subnetwork,
    cell_mask,
)
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import CELL_BITS, CELL_MASK, MAX_WINDOW, Chunk, Span, Store
from bitforbit.brain.engine.voltage_bound import LEVEL_BITS, UNIT_BITS
from bitforbit.brain.models.stepping import Model

_LOW = 0xFFFFFFFF


class Snapshot(NamedTuple):
    """All that the future depends on, besides the input to come."""

    step: int
    cells: np.ndarray  # int32, ascending. The others have never fired.
    rows: np.ndarray  # [row, cell] of their state, up to the last variable
    spikes: (
        np.ndarray
    )  # `step << 32 | cell`, ascending: all, or if no cell is missing at least those under way
    efficacies: np.ndarray | None  # of those spikes, if the model has any


def _chunk(keys: np.ndarray, span: Span, model: Model) -> Chunk:
    keys = np.sort(keys)
    starts = np.searchsorted(keys, span.start + span.window * np.arange(span.windows + 1) << 32)
    records = (keys >> 32) % span.window << CELL_BITS | keys & cell_mask(model)
    if model.has_efficacy:
        records |= (keys & _LOW) >> KEY_CELL_BITS << 32
    return Chunk(span, starts, records.astype(model.record_dtype, copy=False))


def _keys(chunk: Chunk) -> np.ndarray:
    span, records = chunk.span, chunk.records.astype(np.int64)
    steps = np.repeat(span.start + span.window * np.arange(span.windows), np.diff(chunk.starts))
    steps += records >> CELL_BITS & MAX_WINDOW - 1
    return steps << 32 | records >> 32 << KEY_CELL_BITS | records & CELL_MASK


class Scheduler:
    def __init__(
        self, stepper: Stepper, plan: Plan, store: Store, trial: int, start: Snapshot | None
    ) -> None:
        self._stepper, self._engine, self._plan, self._store = stepper, stepper.engine, plan, store
        self._pending: tuple[int, np.ndarray, int] | None = None
        self._history: list[Chunk] = []  # up to where the stepper's log begins
        self._trials, engine, required = np.array([trial]), self._engine, np.zeros(plan.cells, bool)
        required[plan.required] = required[plan.traced] = True
        with engine.running():
            group = engine.group(start.cells if start else np.flatnonzero(required).astype(np.int32))
            if start:
                state, now, log = (
                    engine.write(group, self._trials, start.rows[None]),
                    start.step,
                    start.spikes,
                )
                log = log if start.efficacies is None else log | start.efficacies << KEY_CELL_BITS
            else:
                state, now, log = engine.at_rest(group, self._trials), 0, np.zeros(0, np.int64)
            self._set_network(Subnetwork(group, engine.connect(group, group), state), now, log)
        self._load_pending()
        required |= (
            plan.bound is None
            or not stepper.may_skip
            or self.simulated_cells > plan.tuning.loop_max_simulated_share * plan.cells
        )
        if np.count_nonzero(required) > np.count_nonzero(required[group.cells]):
            with engine.running():
                self._expand(required)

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
            if (report := self._stepper.report)[NOW] == stop and not report[FAULTED]:
                return report[TOTALS:]
            self._check_faults()
            if report[ALARMED]:
                near = self._plan.tuning.near_level << UNIT_BITS - LEVEL_BITS
                with self._engine.running():
                    self._expand(self._stepper.bounds() >= near)
            elif report[LOGGED] > self._log_limit:
                with self._engine.running():
                    self._set_network(self._network, self.now, self._stepper.log())

    def _check_faults(self) -> None:
        if self._stepper.report[FAULTED]:
            (group, _, state), model = self._network, self._plan.model
            with self._engine.running():
                faults = self._engine.read(group, state, slice(model.row["FAULT"], model.row["FAULT"] + 1))
            self._plan.check_faults(faults[:, 0].view(model.int_dtype), group.cells, self._trials)

    def _set_network(self, network: Subnetwork, now: int, log: np.ndarray) -> None:
        """Spikes that have arrived leave the stepper's log, and go to the history if any cell is skipped."""
        plan, history = self._plan, self._history
        arrived = (now - plan.delay) // plan.window * plan.window
        old = log < arrived << 32
        if network.group.cells.size == plan.cells:
            history, log = [], log[~old]
        elif arrived - self._history_stop >= plan.delay:  # `replay` looks back one chunk.
            chunk = _chunk(log[old], Span(range(1), self._history_stop, arrived, plan.window), plan.model)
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
        projection, added_state, before = (
            engine.connect(simulated, added),
            engine.at_rest(added, self._trials),
            None,
        )
        span = Span(range(1), self._history_stop, self.now, self._plan.window)
        latest = _chunk(self._stepper.log(), span, self._plan.model)
        for on_host in [*self._history, latest] if self.now else []:
            chunk = engine.to_device(on_host.loaded())
            added_state, before = engine.replay(projection, added_state, before, chunk), chunk
        return group, engine.merge(group, (simulated, state), (added, added_state))

    def full_state(self) -> np.ndarray:
        """The variables of the whole brain, as [variable, cell]."""
        self._load_pending()
        with self._engine.running():
            group, _, state = self._network
            if not self._is_complete:
                group, state = self._including(np.ones(self._plan.cells, bool))
            return self._engine.read(group, state, self._plan.model.variables)[0].copy()

    def snapshot(self) -> Snapshot:
        model = self._plan.model
        self._load_pending()
        self._check_faults()
        with self._engine.running():
            group, _, state = self._network
            rows, log = (
                self._engine.read(group, state, slice(0, model.variables.stop))[0].copy(),
                self._stepper.log(),
            )
        if self._is_complete:
            log = log[log >= self.now - self._plan.delay << 32]
        keys = np.concatenate([*(_keys(chunk.loaded()) for chunk in self._history), log])
        spikes = keys & ~_LOW | keys & cell_mask(model)
        order = np.argsort(spikes, kind="stable")
        efficacies = (keys[order] & _LOW) >> KEY_CELL_BITS if model.has_efficacy else None
        return Snapshot(self.now, group.cells, rows, spikes[order], efficacies)
