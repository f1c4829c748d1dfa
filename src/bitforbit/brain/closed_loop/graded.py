"""A closed loop with graded cells. It stands in for both the scheduler and its stepper."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.closed_loop.backend import Controls, Ports
from bitforbit.brain.closed_loop.scheduler import Snapshot
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.graded.backend import State
from bitforbit.brain.engine.graded.circuit import KEY_CELL_BITS, KEY_CELL_MASK
from bitforbit.brain.engine.graded.trial import Course, Trial
from bitforbit.brain.engine.input_events import with_silenced
from bitforbit.brain.engine.plan import Plan
from bitforbit.brain.graded.light import Light, frame_of
from bitforbit.brain.graded.network import Network
from bitforbit.brain.models.parameters import MAX_STEPS
from bitforbit.brain.models.stepping import PEAK, PSP_V, VARIABLES
from bitforbit.core.devices import Device
from bitforbit.core.errors import Error

_FIELDS = State._fields[1:]  # besides the spiking cells' rows, which a `Snapshot` holds
_CARRIED = "light_so_far", "current_so_far"


class GradedSnapshot(NamedTuple):
    """What a checkpoint holds of the graded cells."""

    network: Network
    arrays: Mapping[str, np.ndarray]


class GradedLoop:
    def __init__(
        self, cns: Connectome, plan: Plan, device: Device, threads: int, number: int, ports: Ports,
        start: tuple[Snapshot, GradedSnapshot] | None,
    ) -> None:  # fmt: skip
        self._trial = trial = Trial(cns, plan, device, threads, np.zeros(0, np.int32))
        self._plan, self._ports, circuit = plan, ports, trial.circuit
        if (graded := ports.outputs[circuit.rows[ports.outputs] >= circuit.spiking_rows]).size:
            raise Error(
                f"Cell {cns.ids[graded[0]]} is graded, so it has no spikes to count. Name it as probed."
            )
        self._output_rows, self._probed_rows = circuit.rows[ports.outputs], circuit.rows[ports.probed]
        self._spikes, self._failure = np.zeros(circuit.spiking.size, np.int64), ""
        self.rate_buffers, self.simulated_cells = np.zeros((2, ports.input_places.size)), plan.cells
        retina = trial.network.retina
        self.frame = np.full(len(retina.directions) if retina else 0, trial.network.grey, np.float32)
        self._silences = np.zeros(0, np.int32), plan.silences  # the cells, and their keys
        with trial.backend.running():
            if start:
                self._resume(number, *start)
            else:
                trial.load(trial.state_at_rest(trial.settled(), number), number)

    def _resume(self, number: int, snapshot: Snapshot, graded: GradedSnapshot) -> None:
        trial, circuit = self._trial, self._trial.circuit
        state = trial.state_at_rest(np.zeros(circuit.graded_rows, np.float32), number)
        arrays = self._arrays(state._asdict(), tuple(map(np.zeros_like, trial.carried)))
        try:
            if not np.array_equal(snapshot.cells, circuit.spiking):
                raise ValueError
            for name, array in arrays.items():
                np.copyto(array, graded.arrays[name].reshape(array.shape), "equiv")
        except (KeyError, TypeError, ValueError):
            raise Error(
                "The checkpoint's state does not fit its graded cells. Restore it from a copy."
            ) from None
        state.spiking[: len(snapshot.rows), : circuit.spiking.size] = snapshot.rows
        efficacies = 1 if snapshot.efficacies is None else snapshot.efficacies
        rows = circuit.rows[snapshot.spikes & 0xFFFFFFFF]
        keys = snapshot.spikes >> 32 << 32 | efficacies << KEY_CELL_BITS | rows
        trial.load(state, number, snapshot.step, keys, (arrays[_CARRIED[0]], arrays[_CARRIED[1]]))

    def _arrays(
        self, state: Mapping[str, np.ndarray], carried: tuple[np.ndarray, ...]
    ) -> dict[str, np.ndarray]:
        arrays = {name: state[name] for name in _FIELDS} | dict(zip(_CARRIED, carried, strict=True))
        return arrays | {"frame": self.frame}

    @property
    def now(self) -> int:
        return self._trial.now

    def seen(self, light: Light | Any) -> np.ndarray:
        """What each column sees of a frame. It takes effect once it is made `frame`."""
        return frame_of(light, self._trial.network)

    def advance(self, stop: int, controls: Controls) -> np.ndarray:
        """Returns each output's spikes so far."""
        self._check()
        plan, trial, driven = self._plan, self._trial, self._ports.input_places.size
        limits = np.empty((1, driven), np.int64)
        limits[0, self._ports.input_places] = (
            np.minimum(controls.rates * (plan.request.parameters.dt_ms / 1000), 1) * 2.0**32
        )
        drive = plan.drive._replace(
            columns=np.arange(driven, dtype=np.int32), stops=np.array([MAX_STEPS], np.int64), limits=limits
        ) if driven else plan.drive  # fmt: skip
        currents = plan.currents.table
        if controls.currents.size:
            currents = np.append(0, controls.currents).astype(currents.dtype)[None]
        if controls.silenced is not self._silences[0]:
            self._silences = controls.silenced, with_silenced(plan.silences, controls.silenced)

        with trial.backend.running():
            while (now := trial.now) < stop:
                end = min(stop, now + trial.longest_call)
                call, carried = trial.call(
                    now, end, [Course(np.array([now, end]), self.frame[None])], currents
                )
                self._failure = (
                    "A call was interrupted part way, so the state is lost. Resume from a checkpoint."
                )
                try:
                    outcomes = trial.advance(
                        call._replace(drive=drive, silences=self._silences[1]), carried, lambda: None
                    )
                except Error as error:
                    self._failure = str(error)
                    raise
                for _, outcome in outcomes:
                    np.add.at(self._spikes, outcome.keys & KEY_CELL_MASK, 1)
                self._failure = ""
        return self._spikes[self._output_rows]

    def _check(self) -> None:
        if self._failure:
            raise Error(self._failure)

    def voltages(self) -> np.ndarray:
        """As results hold them."""
        plan, backend, rows, first = (
            self._plan,
            self._trial.backend,
            self._probed_rows,
            self._trial.circuit.spiking_rows,
        )
        values, is_graded, variable = (
            np.empty(rows.size, plan.model.dtype),
            rows >= first,
            plan.request.voltage_variable,
        )
        with backend.running():
            if is_graded.any():
                values[is_graded] = backend.read("v")[rows[is_graded] - first]
            if not is_graded.all():
                values[~is_graded] = plan.reported(
                    backend.read("spiking", VARIABLES + variable)[rows[~is_graded]], 0
                )
        return values

    def variables(self) -> np.ndarray:
        """Every cell's state as results hold it, as [variable, cell]."""
        with self._trial.backend.running():
            return self._trial.variables()

    def snapshot(self) -> Snapshot:
        self._check()
        trial, model, spiking = self._trial, self._plan.model, self._trial.circuit.spiking
        with trial.backend.running():
            rows = trial.backend.read("spiking")[: model.variables.stop, : spiking.size].copy()
        rows[PSP_V : PEAK + 1] = 0  # No cell is skipped, so no bound is kept.
        keys = trial.under_way
        spikes = keys >> 32 << 32 | spiking[keys & KEY_CELL_MASK]
        order = np.argsort(spikes)
        efficacies = (keys[order] & 0xFFFFFFFF) >> KEY_CELL_BITS if model.has_efficacy else None
        return Snapshot(self.now, spiking, rows, spikes[order], efficacies)

    def graded_snapshot(self) -> GradedSnapshot:
        trial = self._trial
        with trial.backend.running():
            state = {name: trial.backend.read(name) for name in _FIELDS}
        arrays = self._arrays(state, trial.carried)
        return GradedSnapshot(trial.network, {name: array.copy() for name, array in arrays.items()})
