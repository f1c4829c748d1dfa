"""A simulation that is stepped from Python, with new input between the calls."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bitforbit.brain._simulate import check_connectome, check_signs
from bitforbit.brain.closed_loop.backend import KEY_CELL_BITS, Controls, Ports, Stepper
from bitforbit.brain.closed_loop.checkpoint import Checkpoint
from bitforbit.brain.closed_loop.cpu import CpuStepper
from bitforbit.brain.closed_loop.graded import GradedLoop, GradedSnapshot
from bitforbit.brain.closed_loop.scheduler import Scheduler, Snapshot
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.input_events import Currents
from bitforbit.brain.engine.plan import Plan, plan_of
from bitforbit.brain.engine.spike_log import Store
from bitforbit.brain.engine.synapses import Graph, graph_of
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.network import MAX_INPUT
from bitforbit.brain.models import stored
from bitforbit.brain.models.choice import PUBLISHED, Chosen, definition_of
from bitforbit.brain.models.definition import Definition
from bitforbit.brain.models.parameters import MAX_STEPS, Parameters
from bitforbit.brain.models.stepping import SPIKES
from bitforbit.brain.quantities import check_plain
from bitforbit.brain.request import TRIAL_NUMBERS, Request
from bitforbit.brain.stimuli import (
    MAX_MV,
    Current,
    Poisson,
    distinct,
    in_given_order,
    in_order_of,
    whole_numbers,
)
from bitforbit.core import devices, pool
from bitforbit.core.devices import Device
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.jit import kernel


@kernel
def _copy_rates(given: np.ndarray, dt_s: float, rates: np.ndarray) -> int:
    """Returns the position of the first impossible rate, or their number. NumPy would take four passes."""
    first = rates.size
    for i in range(rates.size):
        rate = rates[i] = given[i]
        first = min(first, rates.size if (rate >= 0) & (rate * dt_s <= 1 + 1e-12) else i)
    return first


def _order(ids: np.ndarray, name: str) -> np.ndarray:
    """The positions of the ids in ascending order."""
    order = np.argsort(ids)
    if (repeated := np.flatnonzero(np.diff(ids[order]) == 0)).size:
        raise Error(f"{name} holds {ids[order[repeated[0]]]} twice. Name each cell once.")
    return order


def _one_for_each(given: ArrayLike, name: str, ids: np.ndarray) -> np.ndarray:
    """One float64, or one for each id, as a read-only view where that is possible."""
    if type(given) is not np.ndarray:
        check_plain(given, name, is_rate=name == "hz")
        given = in_order_of(ids, given, name)
    try:
        if (array := np.asarray(given)).ndim and array.shape != ids.shape:
            raise ValueError(f"it has shape {array.shape}")
        values = array.astype(np.float64, "C", "same_kind", copy=not array.flags.aligned).reshape(-1)
    except (TypeError, ValueError) as error:
        raise Error(f"{name} cannot be used ({error}). Give one number, or {ids.size:,}.") from None
    values.flags.writeable = False  # One type for the compiler, whatever the source.
    return values[: ids.size]


def _loop_plan(connectome: Connectome, request: Request, start: Snapshot | None) -> Plan:
    """Each injected cell gets a column of its own, in a table of currents that each call may overwrite."""
    plan = plan_of(connectome, request)
    model, cells = plan.model, plan.currents.cells
    if model.has_efficacy and plan.cells > 1 << KEY_CELL_BITS:
        raise Error(
            f"A closed loop with depression takes at most {1 << KEY_CELL_BITS:,} cells. Call simulate."
        )
    if start and (
        (start.cells[-1:] >= plan.cells).any()
        or not np.isin(np.append(plan.drive.cells, cells[:0] if request.graded else cells), start.cells).all()
        or (len(start.rows), start.efficacies is not None) != (model.variables.stop, model.has_efficacy)
    ):
        raise Error("The checkpoint's cells do not fit its inputs or its model. Restore it from a copy.")
    columns, table = 1 + np.arange(cells.size, dtype=np.int32), np.zeros((1, 1 + cells.size), model.dtype)
    return replace(plan, currents=Currents(cells, columns, plan.currents.stops[-1:], table))


def _stepper_on(device: Device, graph: Graph, plan: Plan, threads: int, trial: int, ports: Ports) -> Stepper:
    if device.kind == "cpu":
        return CpuStepper(graph, plan, threads, trial, ports)
    from bitforbit.brain.closed_loop.cuda import CudaStepper

    return CudaStepper(graph, plan, device.index, trial, ports)


class Simulation:
    """One trial that advances as far as each call says, for closed loops.

    It starts from rest, and its spikes are those of one long `simulate` with the same input.

    Args:
        connectome: The wiring, from `load` or `synthetic`.
        inputs: The ids that can be given a rate, in the order of `hz`. Under "shiu" none is ever refractory.
        outputs: The ids whose spikes `step` counts, in the order of its result.
        injected: The ids that can be given a current, in the order of `mv`.
        probed: The ids whose v is at hand after each call, in the order of `voltages`.
        model: "malecns", "shiu", a `LIF`, or a `NeuronModel` of your own. None means `connectome.model`.
        parameters: A dict of the model's parameters to change. "malecns" and "shiu" also take a `Parameters`.
        graded: The cells that signal by graded voltage. If it has `eyes`, `step` takes their light.
        seed: The seed of the random input.
        trial: The number of the trial whose random input to use, counted from 0.
        device: "auto", "cpu", "cuda" or "cuda:N".
        threads: The number of CPU threads. None uses every core.
        all_cells: Whether to simulate every cell. Calls are slower, but none waits for cells to be added.
            A GPU does so anyway, unless the brain is large for it.
        spill_dir: The folder for past spikes beyond 256 MB. None is the system's temporary folder.

    Raises:
        Error: An argument is invalid, an id is unknown, no cell has a sign, or the device is missing.

    Examples:
        >>> from bitforbit import brain
        >>> cns = brain.synthetic(2000, 40_000)
        >>> simulation = brain.Simulation(cns, inputs=cns.ids[:10], outputs=cns.ids[:3])
        >>> simulation.step(200, hz=100).shape
        (3,)
        >>> simulation.time_ms
        20.0
    """

    def __init__(
        self,
        connectome: Connectome,
        inputs: ArrayLike = (),
        outputs: ArrayLike = (),
        *,
        injected: ArrayLike = (),
        probed: ArrayLike = (),
        model: Chosen | Definition | None = None,
        parameters: Parameters | Mapping[str, Any] | None = None,
        graded: Graded | None = None,
        seed: int = 0,
        trial: int = 0,
        device: str = "auto",
        threads: int | None = None,
        all_cells: bool = False,
        spill_dir: str | Path | None = None,
        _start: Snapshot | None = None,
        _graded_start: GradedSnapshot | None = None,
    ) -> None:
        if _start is None:  # A checkpoint resumes whatever was accepted when it was made.
            check_signs(connectome)
        model = connectome.model if model is None else model
        self.connectome, self.trial = connectome, whole_number(trial, "trial", 0, TRIAL_NUMBERS - 1)
        self.inputs, self.outputs = in_given_order(inputs, "inputs"), in_given_order(outputs, "outputs")
        self.injected, self.probed = in_given_order(injected, "injected"), in_given_order(probed, "probed")
        order, self._injected_order = _order(self.inputs, "inputs"), _order(self.injected, "injected")
        if (chosen := devices.resolve(device)).kind == "reference":
            raise Error("The reference cannot be stepped. Choose auto, cpu or cuda, or call brain.simulate.")

        with pool.default_float_mode():
            if isinstance(model, str) and model in PUBLISHED:
                self.parameters = parameters = Parameters.of(parameters)
            else:
                model, parameters = definition_of(model, parameters), None
                self.parameters = model.clock
            currents = [Current(self.injected, 0)] if self.injected.size else []
            stimuli: list[Poisson | Current] = [Poisson(self.inputs, 0), *currents]
            request = Request.checked(
                stimuli, self.parameters.dt_ms, model, parameters, 1, seed,
                None, "counts", self.probed, False, all_cells, stored=_start is not None,
                graded=_graded_start.network if _graded_start else graded,
            )  # fmt: skip
            self._plan = plan = _loop_plan(connectome, request, _start)
            store, threads = Store(spill_dir), pool.thread_count(threads)
            watched = [connectome.indices(ids).astype(np.int32) for ids in (self.outputs, self.probed)]
            ports = Ports(np.argsort(order).astype(np.int32), *watched)
            self._stepper: Stepper | GradedLoop
            self._scheduler: Scheduler | GradedLoop
            self._graded = None
            if request.graded:
                start = (_start, _graded_start) if _start and _graded_start else None
                self._graded = GradedLoop(connectome, plan, chosen, threads, self.trial, ports, start)
                self._stepper = self._scheduler = self._graded
            else:
                self._stepper = stepper = _stepper_on(
                    chosen, graph_of(connectome), plan, threads, self.trial, ports
                )
                self._scheduler = Scheduler(stepper, plan, store, self.trial, _start)
            self._spare, self._mv = 0, np.zeros(self.injected.size)  # the rate buffer that does not hold
            self._controls, self._spare = Controls(self._rates(0), np.zeros(0, np.int32), self._mv), 1
            self._totals = self._scheduler.advance(self.now, self._controls).copy()  # This loads the kernels.
        self.device, self.model, self.seed = chosen.name, request.model, request.seed

    def step(
        self,
        steps: int = 1,
        hz: ArrayLike | None = None,
        silence: ArrayLike | None = None,
        mv: ArrayLike | None = None,
        light: Any = None,
    ) -> np.ndarray:
        """Advance the simulation, and count the outputs' spikes.

        Args:
            steps: The number of steps of `dt_ms` to take.
            hz: One Poisson rate in Hz, or one for each input. It holds until it is given again.
            silence: The ids whose spikes reach nobody. They stay silenced until this is given again.
            mv: One current in mV, or one for each injected cell. It holds until it is given again.
            light: What the eyes see until it is given again: an image as `Light` takes it, a still `Light`,
                a value for each column, or one for all. They start with grey.

        Returns:
            The number of spikes of each output during these steps.

        Raises:
            Error: An argument is invalid. Nothing has changed then. Or a cell's state has become infinite
                or NaN, which every later call reports too.
        """
        stop = self.now + whole_number(steps, "steps", 0, MAX_STEPS - self.now)
        with pool.default_float_mode():
            spare, given_mv, (rates, silenced, currents) = self._spare, self._mv, self._controls
            if hz is not None:
                rates, spare = self._rates(hz), 1 - spare
            if silence is not None:
                cells = self.connectome.indices(whole_numbers(silence, "silence"))
                silenced = distinct(cells).astype(np.int32)
            if mv is not None:
                given_mv = self._currents(mv)
                currents = given_mv.take(self._injected_order)
            if light is not None:
                if not self._graded:
                    raise Error(
                        "light is given, but no cell is graded. Give graded= with eyes, at the start."
                    )
                self._graded.frame = self._graded.seen(light)
            self._spare, self._mv, self._controls = spare, given_mv, Controls(rates, silenced, currents)
            if not steps:
                return np.zeros_like(self._totals)
            counts = self._scheduler.advance(stop, self._controls) - self._totals
        self._totals += counts
        return counts

    def _rates(self, hz: ArrayLike) -> np.ndarray:
        """A checked copy, in the spare buffer."""
        given, dt_ms = _one_for_each(hz, "hz", self.inputs), self.parameters.dt_ms
        rates = self._stepper.rate_buffers[self._spare, : given.size]
        if (position := _copy_rates(given, dt_ms / 1000, rates)) < rates.size:
            cell, rate = self.inputs[position], rates[position]
            raise Error(f"Cell {cell} is given {rate} Hz. Give 0 to {1000 / dt_ms:,.10g} Hz.")
        return rates

    def _currents(self, mv: ArrayLike) -> np.ndarray:
        currents = np.full(self.injected.size, _one_for_each(mv, "mv", self.injected))
        if not currents.size and np.any(mv):
            raise Error("mv is given, but no cell can take a current. Name some as injected, at the start.")
        if not (possible := abs(currents) <= (most := MAX_INPUT if self._graded else MAX_MV)).all():
            cell, current = self.injected[possible.argmin()], currents[possible.argmin()]
            raise Error(f"Cell {cell} is given {current} mV. Give a current within ±{most:g}.")
        return currents

    @property
    def now(self) -> int:
        """The number of steps taken."""
        return self._scheduler.now

    @property
    def time_ms(self) -> float:
        """The time simulated, in ms."""
        return self.parameters.time_ms(self.now)

    @property
    def hz(self) -> np.ndarray:
        """Each input's current rate, in Hz."""
        return np.full(self.inputs.size, self._controls.rates)

    @property
    def mv(self) -> np.ndarray:
        """Each injected cell's current, in mV."""
        return self._mv.copy()

    @property
    def voltages(self) -> np.ndarray:
        """Each probed cell's v after the last step, in mV. For a model without v, its first variable."""
        voltages = self._stepper.voltages()
        return voltages if self._graded else self._plan.reported(voltages, 0)

    @property
    def silenced(self) -> np.ndarray:
        """The ids that are currently silenced."""
        return self.connectome.ids[self._controls.silenced]

    @property
    def kept_cells(self) -> int:
        """The number of cells that are being simulated. The others are proved silent."""
        return self._scheduler.simulated_cells

    def state(self) -> pd.DataFrame:
        """Work out every cell's current state. Skipped cells are replayed from the start, which takes time.

        Returns:
            A frame of `id`, and a column for each state variable, such as `v_mv` and `g_mv`.
        """
        with pool.default_float_mode():
            if isinstance(self._scheduler, GradedLoop):
                rows = self._scheduler.variables()
            else:
                rows = self._scheduler.full_state()
                rows[0] = self._plan.reported(rows[0], 0)
        return pd.DataFrame(
            {"id": self.connectome.ids} | dict(zip(self._plan.request.state_columns, rows, strict=True))
        )

    def checkpoint(self) -> Checkpoint:
        """Copy all that the simulation's future depends on.

        Returns:
            A checkpoint, which later steps leave unchanged.
        """
        snapshot = self._scheduler.snapshot()
        snapshot.rows[SPIKES] = 0
        return Checkpoint(
            self.connectome.digest, self.model, self.parameters, self.seed, self.trial,
            self.inputs, self.outputs, self.hz, self.silenced, self.injected, self.mv, self.probed,
            self._plan.request.definition, snapshot, self._graded.graded_snapshot() if self._graded else None,
        )  # fmt: skip

    @classmethod
    def resume(
        cls,
        connectome: Connectome,
        checkpoint: Checkpoint | str | os.PathLike[str],
        *,
        model: Chosen | None = None,
        outputs: ArrayLike | None = None,
        probed: ArrayLike | None = None,
        seed: int | None = None,
        trial: int | None = None,
        device: str = "auto",
        threads: int | None = None,
        all_cells: bool = False,
        spill_dir: str | Path | None = None,
    ) -> Simulation:
        """Continue from a checkpoint, on any device.

        Args:
            connectome: The wiring that the checkpoint was made on, loaded with the same `transmitters`.
            checkpoint: A `Checkpoint`, or the folder of a saved one.
            model: The class of a user's model, which a saved checkpoint does not hold.
            outputs: Other ids whose spikes to count. None keeps the checkpoint's.
            probed: Other ids whose v to give, likewise.
            seed: Another seed, to branch off with other random input.
            trial: Another trial number, likewise.
            device: "auto", "cpu", "cuda" or "cuda:N".
            threads: The number of CPU threads. None uses every core.
            all_cells: Whether to simulate every cell.
            spill_dir: The folder for past spikes beyond 256 MB.

        Returns:
            A simulation at the checkpoint's step, with its rates, currents and silenced cells.

        Raises:
            Error: The connectome or the model is another one, or the checkpoint is damaged.
        """
        check_connectome(connectome)
        saved = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.load(checkpoint)
        if saved.connectome_digest != connectome.digest:
            other = "labelled" if connectome.transmitters == "best" else "best"
            fits = connectome._with_transmitters(other).digest == saved.connectome_digest
            remedy = f'Load it with transmitters="{other}"' if fits else "Load that one"
            raise Error(
                f"{connectome.name} has other cells, signs or edges than the checkpoint's connectome, whose "
                f"digest is {saved.connectome_digest}. {remedy}."
            )
        definition = stored.with_equations(saved.model, saved._definition, model)
        resumed = cls(
            connectome, saved.inputs, saved.outputs if outputs is None else outputs,
            injected=saved.injected, probed=saved.probed if probed is None else probed,
            model=definition or saved.model, parameters=None if definition else saved.parameters,
            seed=saved.seed if seed is None else seed, trial=saved.trial if trial is None else trial,
            device=device, threads=threads, all_cells=all_cells, spill_dir=spill_dir, _start=saved._snapshot,
            _graded_start=saved._graded,
        )  # fmt: skip
        resumed.step(0, saved.hz, saved.silenced, saved.mv)
        return resumed

    def __repr__(self) -> str:
        return (
            f"Simulation({self.model} on {self.device} at {self.time_ms:g} ms: {self.inputs.size:,} inputs, "
            f"{self.outputs.size:,} outputs)"
        )
