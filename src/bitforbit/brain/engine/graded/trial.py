"""One trial with graded cells, on any fast device. Whole runs and closed loops both step it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.graded.backend import Backend, Call, Cells, Outcome, State
from bitforbit.brain.engine.graded.circuit import KEY_CELL_MASK, Circuit, circuit_of
from bitforbit.brain.engine.graded.cpu import Cpu
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.graded.network import BLIND, FLUX_BITS, RELEASE_BITS, Network, fixed
from bitforbit.brain.models.stepping import FULL_EFFICACY, NEVER, REFRACTORY_END, VARIABLES
from bitforbit.core.devices import Device
from bitforbit.core.jit import kernel
from bitforbit.core.progress import Progress, quiet

# These decide speed and memory alone. A call ends well within 100 ms on a small GPU.
MAX_WORK = 1 << 30  # edges and cell steps in a call
MAX_VALUES = 1 << 22  # of a call's input, and of its traces


class Course(NamedTuple):
    """Some input, which changes at given steps."""

    bounds: np.ndarray  # [segment + 1] int64: its first step
    values: np.ndarray  # [segment, column] float32


@kernel
def _add_course(
    bounds: np.ndarray, values: np.ndarray, zero: int, first: int, period: int, totals: np.ndarray
) -> None:
    """Add values above `zero`, times their steps, to totals[graded step]. Those begin on step `first`."""
    for segment in range(len(values)):
        step, row = bounds[segment], values[segment]
        while step < bounds[segment + 1]:
            index = (step - first) // period
            steps, into = min(bounds[segment + 1], first + (index + 1) * period) - step, totals[index]
            for column in range(row.size):
                into[column] += (np.int64(np.rint(np.float64(row[column]) * 2**RELEASE_BITS)) - zero) * steps
            step += steps


@kernel
def _means(totals: np.ndarray, zero: int, period: int, means: np.ndarray) -> None:
    for index in range(len(totals)):
        row, into = totals[index], means[index]
        for column in range(row.size):
            into[1 + column] = (row[column] + zero * period) / period / 2**RELEASE_BITS


class _Input:
    """The mean of an input over each graded step. If a call ends within one, its sum is carried over."""

    def __init__(self, columns: int, zero: int, period: int) -> None:
        self.zero, self.period, self.carried = zero, period, np.zeros(columns, np.int64)

    def table(self, courses: Iterable[Course], start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The table for a call, and what is to be carried over from its end."""
        first = start // self.period * self.period
        totals = np.zeros(((stop - first) // self.period + 1, self.carried.size), np.int64)
        totals[0] = self.carried
        for bounds, values in courses:
            values = np.ascontiguousarray(values, np.float32).view()
            values.flags.writeable = False  # One type for the compiler.
            _add_course(bounds.clip(start, stop), values, self.zero, first, self.period, totals)
        means = np.zeros((len(totals), 1 + self.carried.size), np.float32)
        _means(totals, self.zero, self.period, means)
        return means, totals[-1]


def _cells_of(network: Network, circuit: Circuit, full_efficacy: int) -> Cells:
    """Without any current."""
    if (key := ("cells", full_efficacy)) not in circuit.kept:
        seen, retina = np.zeros(0), network.retina
        if retina:
            seen = np.where(retina.columns == BLIND, 0, retina.columns % (len(retina.directions) + 1) + 1)
        circuit.kept[key] = Cells(
            circuit.padded(network.rate), circuit.padded(network.bias),
            circuit.padded(network.unit_per_hz * (1000 / network.step_ms / full_efficacy)),
            circuit.padded(seen, np.int32), np.zeros(circuit.graded_rows, np.int32),
        )  # fmt: skip
    return circuit.kept[key]


class Trial:
    """The graded cells' columns are those of `Retina`, and one more that always sees grey."""

    def __init__(self, cns: Connectome, plan: Plan, device: Device, threads: int, traced: np.ndarray) -> None:
        request, self.plan = plan.request, plan
        self.network, self.period = network, period = (
            request._network,
            request._network.period(request.parameters.dt_ms),
        )
        self.circuit = circuit = circuit_of(cns, network, request.parameters.dt_ms)
        retina, rows = network.retina, circuit.rows[plan.currents.cells] - circuit.spiking_rows
        self._light = _Input(len(retina.directions) + 1 if retina else 0, int(fixed(network.grey)), period)
        self._injected_columns, own = np.unique(plan.currents.columns[rows >= 0], return_inverse=True)
        self._injected = _Input(self._injected_columns.size, 0, period)
        cells = _cells_of(network, circuit, FULL_EFFICACY if plan.model.has_efficacy else 1)
        if own.size:
            cells = cells._replace(current_columns=np.zeros_like(cells.current_columns))
            cells.current_columns[rows[rows >= 0]] = own + 1

        self.backend: Backend
        if device.kind == "cpu":
            self.backend = Cpu(cns, plan, circuit, cells, np.sort(circuit.rows[traced]), threads)
        else:
            from bitforbit.brain.engine.graded.cuda import Cuda

            self.backend = Cuda(cns, plan, circuit, cells, np.sort(circuit.rows[traced]), device.index)
        work = cns.n_edges + period * circuit.spiking_rows // 4 + 1
        values = self._light.carried.size + self._injected.carried.size + traced.size + 1
        graded_steps = max(1, min(plan.tuning.graded_steps_in_call, MAX_WORK // work, MAX_VALUES // values))
        self.longest_call = graded_steps * period
        self.number = self.now = 0
        self.under_way = np.zeros(0, np.int64)

    @property
    def carried(self) -> tuple[np.ndarray, np.ndarray]:
        """The sums of light and of current so far, within the graded step under way."""
        return self._light.carried, self._injected.carried

    def state_at_rest(self, v: np.ndarray, number: int) -> State:
        plan, circuit, model = self.plan, self.circuit, self.plan.model
        rows, count, initial = circuit.spiking_rows, circuit.spiking.size, plan.initial
        spiking = np.zeros((model.rows, rows), model.dtype)
        for row, values in zip(spiking[VARIABLES:], initial, strict=True):
            if values.size > 1:
                values.take(circuit.spiking, out=row[:count], mode="clip")  # Any other mode copies twice.
            row[count if values.size > 1 else 0 :] = values[circuit.spiking[:1] % values.size]
        spiking.view(model.int_dtype)[REFRACTORY_END, count:] = NEVER
        if model.has_noise:
            spiking.view(model.int_dtype)[model.row["TRIAL"]] = number
        level = (np.maximum(v, 0) * np.float32(2**RELEASE_BITS)).astype(np.int32)
        return State(
            spiking, np.zeros(rows, np.int32), np.full(rows, 1 << FLUX_BITS - 1, np.int32), v.copy(), level,
            np.zeros(rows + v.size, np.int64), np.zeros(v.size, np.int64),
        )  # fmt: skip

    def load(
        self, state: State, number: int, now: int = 0, under_way: np.ndarray | None = None,
        carried: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:  # fmt: skip
        self.backend.load(state)
        self.number, self.now = number, now
        self.under_way = np.zeros(0, np.int64) if under_way is None else under_way
        self._light.carried, self._injected.carried = carried or map(np.zeros_like, self.carried)

    def settled(self, progress: Progress = quiet) -> np.ndarray:
        """The graded cells' v at rest. Later runs of the same cells on the same wiring find it at hand."""
        circuit, network = self.circuit, self.network
        if circuit.settled is None:
            v, (together, most), steps = circuit.padded(network.bias), network.settling, 0
            self.load(self.state_at_rest(v, 0), 0)
            while most:
                progress("Settling", steps, most)
                before, last, v, steps = v, self._settle(together - 1), self._settle(1), steps + together
                if network.has_settled(before, last, v, steps):
                    break
            circuit.settled = v
        return circuit.settled

    def _settle(self, graded_steps: int) -> np.ndarray:
        """Step the graded cells alone, without any stimulus, and return their v."""
        for left in range(graded_steps * self.period, 0, -self.longest_call):
            call = self.call(0, min(left, self.longest_call), (), None)[0]
            if self.backend.run(
                call._replace(silences=np.zeros(0, np.int64), spikes=False), lambda: None
            ).diverged:
                raise self.network.diverged(self.backend.read("v"), "while settling, without any stimulus")
        return self.backend.read("v")

    def call(
        self, start: int, stop: int, lights: Iterable[Course], currents: np.ndarray | None
    ) -> tuple[Call, tuple[np.ndarray, np.ndarray]]:
        """The input of some steps, and what it carries over. `currents` is a table like the plan's.

        It may be made ahead of time, if it starts with a graded step and so does the call before it.
        """
        plan, injected = self.plan, []
        if currents is not None and self._injected_columns.size:
            first, last = np.searchsorted(plan.currents.stops, [start, stop - 1], "right")
            values = currents[first : last + 1, self._injected_columns]
            injected = [Course(np.append(start, plan.currents.stops[first : last + 1]), values)]
        (light, light_left), (current, current_left) = (
            self._light.table(lights, start, stop),
            self._injected.table(injected, start, stop),
        )
        table = plan.currents.table if currents is None else currents
        call = Call(
            start, stop, self.number, plan.drive, table, plan.silences, light, current, self.under_way
        )
        return call, (light_left, current_left)

    def advance(
        self, call: Call, carried: tuple[np.ndarray, np.ndarray], meanwhile: Callable[[], None]
    ) -> list[tuple[int, Outcome]]:
        """Go to the call's stop. Returns each launch's first step and outcome: a full log needs another."""
        outcomes, first = list[tuple[int, Outcome]](), call.start // self.period
        while self.now < call.stop:
            skipped = self.now // self.period - first
            rest = call._replace(
                start=self.now, light=call.light[skipped:], injected=call.injected[skipped:],
                under_way=self.under_way,
            )  # fmt: skip
            outcome = self.backend.run(rest, meanwhile if not outcomes else lambda: None)
            outcomes.append((self.now, outcome))
            self.now = outcome.now
            self._keep_under_way(outcome.keys, call.silences)
            self._check(outcome)
        self._light.carried, self._injected.carried = carried
        return outcomes

    def _keep_under_way(self, keys: np.ndarray, silences: np.ndarray) -> None:
        """Note the spikes that have yet to arrive, unless they were silenced."""
        plan, earliest = self.plan, self.now - self.plan.delay << 32
        # Blocks follow each other in the log, so bisecting finds a key from before the earliest one's block.
        keys = keys[np.searchsorted(keys, earliest - (plan.window << 32)) :]
        keys = keys[keys >= earliest]
        if silences.size:
            own = self.circuit.spiking[keys & KEY_CELL_MASK].astype(np.int64) << 32 | keys >> 32
            keys = keys[np.searchsorted(silences, own, "right") % 2 == 0]
        self.under_way = np.append(self.under_way[self.under_way >= earliest], keys)

    def _check(self, outcome: Outcome) -> None:
        plan, model, spiking = self.plan, self.plan.model, self.circuit.spiking
        if model.watches:
            faults = self.backend.read("spiking", model.row["FAULT"]).view(model.int_dtype)
            plan.check_faults(faults[None, : spiking.size], spiking, np.array([self.number]))
        if outcome.diverged:
            when = f"at {plan.request.parameters.time_ms(self.now):,.10g} ms of trial {self.number}"
            raise self.network.diverged(self.backend.read("v"), when)

    def variables(self) -> np.ndarray:
        """Every cell's state as [variable, cell]. A graded cell has only v, and 0 for the others."""
        plan, circuit, voltage = self.plan, self.circuit, self.plan.request.voltage_variable
        spiking = self.backend.read("spiking")[plan.model.variables, : circuit.spiking.size]
        spiking[0] = plan.reported(spiking[0], 0)
        state = np.zeros((len(spiking), plan.cells), spiking.dtype)
        state[:, circuit.spiking] = spiking
        state[voltage, circuit.graded] = self.backend.read("v")[: circuit.graded.size]
        return state
