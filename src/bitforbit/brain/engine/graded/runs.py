"""Whole trials with graded cells. Every cell is simulated, since graded ones are never silent."""

from collections.abc import Iterator

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.batch import Batch, Counting, recording
from bitforbit.brain.engine.graded.backend import Outcome
from bitforbit.brain.engine.graded.circuit import KEY_CELL_BITS, KEY_CELL_MASK
from bitforbit.brain.engine.graded.trial import Course, Trial
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.engine.spike_log import CELL_BITS, MAX_WINDOW, Chunk, Span, Store
from bitforbit.brain.graded.light import samples_of, showing_of
from bitforbit.brain.models.stepping import SPIKES
from bitforbit.core.devices import Device
from bitforbit.core.jit import kernel
from bitforbit.core.progress import Progress


@kernel
def _by_window(
    keys: np.ndarray, start: int, cells: np.ndarray, starts: np.ndarray, records: np.ndarray
) -> None:
    """Sort keys into a chunk's windows. Narrow records drop the efficacy."""
    for key in keys:
        starts[np.uint64((key >> 32) - start) // MAX_WINDOW + np.uint64(1)] += 1
    for i in range(1, starts.size):
        starts[i] += starts[i - 1]
    filled = starts.copy()
    for key in keys:
        since = np.uint64((key >> 32) - start)
        window, slot = since // np.uint64(MAX_WINDOW), np.int64(since % np.uint64(MAX_WINDOW))
        efficacy = (key & 0xFFFFFFFF) >> KEY_CELL_BITS
        records[filled[window]] = efficacy << 32 | slot << CELL_BITS | cells[key & KEY_CELL_MASK]
        filled[window] += 1


def _lights(plan: Plan, start: int, stop: int) -> Iterator[Course]:
    for light in plan.request.lights:
        showing = showing_of(light, plan.request.parameters, plan.steps)
        if (steps := np.arange(max(start, showing.start), min(stop, showing.stop))).size:
            frames = showing.frame(steps)
            firsts = np.flatnonzero(np.diff(frames, prepend=-1))
            values = samples_of(light).rows(frames[0], frames[-1] + 1)[frames[firsts] - frames[0]]
            yield Course(np.append(steps[firsts], steps[-1] + 1), values)


class _Run:
    """One trial, from rest to the end."""

    def __init__(self, trial: Trial, number: int, store: Store, progress: Progress) -> None:
        self.trial, self.plan, self.store, self.progress = trial, trial.plan, store, progress
        plan, request = trial.plan, trial.plan.request
        self.trials, rest = range(number, number + 1), trial.settled(progress)
        trial.load(trial.state_at_rest(rest, number), number)
        self.chunks: list[Chunk] = []
        self.late_spikes, self.variables = np.zeros(1, np.int64), request.traced_variables
        self.is_graded = trial.circuit.rows[plan.traced] >= trial.circuit.spiking_rows
        shape = len(self.variables), len(request.traced_steps), plan.traced.size
        self.by_graded_step = request.traced_steps.step > 1
        self.traces = np.zeros(shape, plan.model.dtype)
        self.held = rest[trial.circuit.rows[plan.traced[self.is_graded]] - trial.circuit.spiking_rows]

    def advance_to(self, stop: int) -> None:
        """While a GPU takes one call, the host records the last and lays out the next."""
        trial, plan, done, ahead = self.trial, self.plan, list[tuple[int, Outcome]](), []

        def call_from(start: int) -> None:
            end = min(stop, start // trial.period * trial.period + trial.longest_call)
            ahead.append(trial.call(start, end, _lights(plan, start, end), plan.currents.table))

        def meanwhile() -> None:
            while done:
                self._record(*done.pop(0))
            if call.stop < stop and call.start % trial.period == 0:
                call_from(call.stop)

        while trial.now < stop:
            if not ahead:
                call_from(trial.now)
            call, carried = ahead.pop()
            done += trial.advance(call, carried, meanwhile)
            steps = self.trials.start * plan.steps + min(trial.now, plan.steps)
            self.progress("Simulating", steps, plan.trials * plan.steps)
        for start, outcome in done:
            self._record(start, outcome)

    def _record(self, start: int, outcome: Outcome) -> None:
        plan, keys = self.plan, outcome.keys
        if plan.ignition_window and outcome.now > plan.ignition_window.start:
            self.late_spikes += np.count_nonzero(keys >= plan.ignition_window.start << 32)
        if start >= plan.steps or outcome.now == start:
            return
        if plan.recorded is not None or plan.request.record == "spikes":
            span = Span(self.trials, start, outcome.now, MAX_WINDOW)
            starts, records = (
                np.zeros(span.windows + 1, np.int64),
                np.empty(keys.size, plan.model.record_dtype),
            )
            _by_window(keys, start, self.trial.circuit.spiking, starts, records)
            self.chunks += recording(plan, self.store, Chunk(span, starts, records))
        if plan.traced.size:
            self._trace(start, outcome)

    def _trace(self, start: int, outcome: Outcome) -> None:
        plan, period, stop = self.plan, self.trial.period, outcome.now
        graded, rows = outcome.graded_traces[: stop // period - start // period], slice(start, stop)
        if self.by_graded_step:
            rows = slice(start // period, stop // period)
        else:
            for index, variable in enumerate(self.variables):
                values = plan.reported(outcome.spiking_traces[index, : stop - start], variable)
                self.traces[index, rows][:, ~self.is_graded] = values
            graded = np.vstack([self.held, graded])
            self.held, graded = graded[-1], graded[(np.arange(start, stop) + 1) // period - start // period]
        if (voltage := plan.request.voltage_variable) in self.variables:
            columns = slice(None) if self.is_graded.all() else self.is_graded
            self.traces[self.variables.index(voltage), rows][:, columns] = graded

    def batch(self, counting: Counting) -> Batch:
        plan, trial, spiking = self.plan, self.trial, self.trial.circuit.spiking
        self.advance_to(plan.steps)
        spikes = trial.backend.read("spiking", SPIKES).view(plan.model.int_dtype)[None, : spiking.size]
        final_state = trial.variables()[None] if plan.request.final_state else None
        self.advance_to(plan.last_stop)
        counts, cells = counting(self.trials, spiking, spikes), np.arange(plan.cells, dtype=np.int32)
        return Batch(self.chunks, counts, self.traces[None], final_state, cells, self.late_spikes)


def batches(
    cns: Connectome,
    plan: Plan,
    device: Device,
    threads: int,
    store: Store,
    progress: Progress,
    counting: Counting,
) -> tuple[list[Batch], int]:
    """A batch for each trial, and the bytes of GPU memory in use."""
    assert plan.variants is None, "Silencing a graded cell matters though it never fires, so each goes alone."
    trial = Trial(cns, plan, device, threads, plan.traced)
    with trial.backend.running():
        found = [_Run(trial, number, store, progress).batch(counting) for number in range(plan.trials)]
        return found, trial.backend.device_bytes()
