"""A simulation that is stepped from Python, with new input between the calls."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bitforbit.brain._simulate import check_connectome, check_signs
from bitforbit.brain.closed_loop.backend import Controls, Stepper
from bitforbit.brain.closed_loop.checkpoint import Checkpoint
from bitforbit.brain.closed_loop.cpu import CpuStepper
from bitforbit.brain.closed_loop.scheduler import Scheduler, Snapshot
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.plan import plan_of
from bitforbit.brain.engine.spike_log import Store
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.brain.models import SPIKES, G, V
from bitforbit.brain.models.parameters import MAX_STEPS, Parameters
from bitforbit.brain.request import TRIAL_NUMBERS, Request
from bitforbit.brain.stimuli import Poisson, whole_numbers
from bitforbit.core import devices, pool
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.jit import kernel


@kernel
def _fill_limits(rates: np.ndarray, order: np.ndarray, dt_s: float, limits: np.ndarray) -> int:
    """Returns the position of an impossible rate, or -1. In NumPy this would take as long as the steps do."""
    for drive_index, position in enumerate(order):
        if not (rates[position] >= 0 and rates[position] * dt_s <= 1 + 1e-12):
            return position
        limits[drive_index] = min(rates[position] * dt_s, 1) * 2.0**32
    return -1


class Simulation:
    """One trial that advances as far as each call says, for closed loops.

    It starts from rest, and its spikes are those of one long `simulate` with the same input.

    Args:
        connectome: The wiring, from `load` or `synthetic`.
        inputs: The ids that can be given a rate, in the order of `hz`. Under "shiu" none is ever refractory.
        outputs: The ids whose spikes `step` counts, in the order of its result.
        model: "malecns" or "shiu". None means the one published for this connectome, `connectome.model`.
        parameters: A `Parameters`, or a dict of those that differ from the defaults.
        seed: The seed of the random input.
        trial: The number of the trial whose random input to use, counted from 0.
        device: "auto", "cpu", "cuda" or "cuda:N".
        threads: The number of CPU threads. None uses every core.
        all_cells: Whether to simulate every cell. Calls are slower, but none waits for cells to be added.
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
        model: str | None = None,
        parameters: Parameters | Mapping[str, float] | None = None,
        seed: int = 0,
        trial: int = 0,
        device: str = "auto",
        threads: int | None = None,
        all_cells: bool = False,
        spill_dir: str | Path | None = None,
        _start: Snapshot | None = None,
    ) -> None:
        if _start is None:  # A checkpoint resumes whatever was accepted when it was made.
            check_signs(connectome)
        model = connectome.model if model is None else model
        self.connectome, self.trial = connectome, whole_number(trial, "trial", 0, TRIAL_NUMBERS - 1)
        self.inputs, self.outputs = whole_numbers(inputs, "inputs"), whole_numbers(outputs, "outputs")
        self._order = np.argsort(self.inputs)
        if (repeated := np.flatnonzero(np.diff(self.inputs[self._order]) == 0)).size:
            raise Error(f"inputs holds {self.inputs[self._order[repeated[0]]]} twice. Name each cell once.")
        if (chosen := devices.resolve(device)).kind == "reference":
            raise Error("The reference cannot be stepped. Choose auto, cpu or cuda, or call brain.simulate.")
        self.device, self.parameters = chosen.name, Parameters.of(parameters)

        with pool.default_float_mode():
            request = Request.checked(
                Poisson(self.inputs, 0), self.parameters.dt_ms, model, self.parameters, 1, seed,
                None, "counts", None, False, all_cells, stored=_start is not None,
            )  # fmt: skip
            plan, store, threads = plan_of(connectome, request), Store(spill_dir), pool.thread_count(threads)
            if (
                _start
                and (_start.cells[-1:] >= plan.cells).any() | ~np.isin(plan.drive.cells, _start.cells).all()
            ):
                raise Error("The checkpoint's cells do not fit its inputs. Restore it from a copy.")
            counted, graph = connectome.indices(self.outputs).astype(np.int32), graph_of(connectome)
            stepper: Stepper
            if chosen.kind == "cpu":
                stepper = CpuStepper(graph, plan, threads, self.trial, counted)
            else:
                from bitforbit.brain.closed_loop.cuda import CudaStepper

                stepper = CudaStepper(graph, plan, chosen.index, self.trial, counted)
            self._plan, self._scheduler = plan, Scheduler(stepper, plan, store, _start)
            self._hz, limits = self._rates(0)
            self._controls = Controls(limits, np.zeros(0, np.int32))
            self._totals = self._scheduler.advance(self.now, self._controls).copy()  # This loads the kernels.
        self.model, self.seed = model, request.seed

    def step(
        self, steps: int = 1, hz: ArrayLike | None = None, silence: ArrayLike | None = None
    ) -> np.ndarray:
        """Advance the simulation, and count the outputs' spikes.

        Args:
            steps: The number of steps of `dt_ms` to take.
            hz: One Poisson rate in Hz, or one for each input. It holds until it is given again.
            silence: The ids whose spikes reach nobody. They stay silenced until this is given again.

        Returns:
            The number of spikes of each output during these steps.

        Raises:
            Error: An argument is invalid. Nothing has changed then.
        """
        stop = self.now + whole_number(steps, "steps", 0, MAX_STEPS - self.now)
        with pool.default_float_mode():
            rates, (limits, silenced) = self._hz, self._controls
            if hz is not None:
                rates, limits = self._rates(hz)
            if silence is not None:
                cells = self.connectome.indices(whole_numbers(silence, "silence"))
                silenced = np.unique(cells).astype(np.int32)
            self._hz, self._controls = rates, Controls(limits, silenced)
            if not steps:
                return np.zeros_like(self._totals)
            counts = self._scheduler.advance(stop, self._controls) - self._totals
        self._totals += counts
        return counts

    def _rates(self, hz: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """A checked copy, and the limits for `Controls`."""
        rates, limits, dt_ms = np.empty(self.inputs.size), np.empty_like(self._order), self.parameters.dt_ms
        try:
            if (given := np.asarray(hz)).ndim and given.shape != rates.shape:
                raise ValueError(f"it has shape {given.shape}")
            np.copyto(rates, given)
        except (TypeError, ValueError) as error:
            raise Error(f"hz cannot be used ({error}). Give one number, or {rates.size:,}.") from None
        if (position := _fill_limits(rates, self._order, dt_ms / 1000, limits)) >= 0:
            cell, rate = self.inputs[position], rates[position]
            raise Error(f"Cell {cell} is given {rate} Hz. Give 0 to {1000 / dt_ms:,.10g} Hz.")
        return rates, limits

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
        return self._hz.copy()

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
            A frame of `id`, `v_mv` and `g_mv`.
        """
        with pool.default_float_mode():
            rows = self._scheduler.full_state()
            return pd.DataFrame(
                {"id": self.connectome.ids, "v_mv": self._plan.in_mv(rows[V]), "g_mv": rows[G]}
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
            self.inputs, self.outputs, self.hz, self.silenced, snapshot,
        )  # fmt: skip

    @classmethod
    def resume(
        cls,
        connectome: Connectome,
        checkpoint: Checkpoint | str | os.PathLike[str],
        *,
        outputs: ArrayLike | None = None,
        seed: int | None = None,
        trial: int | None = None,
        device: str = "auto",
        threads: int | None = None,
        all_cells: bool = False,
        spill_dir: str | Path | None = None,
    ) -> "Simulation":
        """Continue from a checkpoint, on any device.

        Args:
            connectome: The wiring that the checkpoint was made on, loaded with the same `transmitters`.
            checkpoint: A `Checkpoint`, or the folder of a saved one.
            outputs: Other ids whose spikes to count. None keeps the checkpoint's.
            seed: Another seed, to branch off with other random input.
            trial: Another trial number, likewise.
            device: "auto", "cpu", "cuda" or "cuda:N".
            threads: The number of CPU threads. None uses every core.
            all_cells: Whether to simulate every cell.
            spill_dir: The folder for past spikes beyond 256 MB.

        Returns:
            A simulation at the checkpoint's step, with its rates and silenced cells.

        Raises:
            Error: The connectome is another one, or the checkpoint is damaged.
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
        resumed = cls(
            connectome, saved.inputs, saved.outputs if outputs is None else outputs,
            model=saved.model, parameters=saved.parameters,
            seed=saved.seed if seed is None else seed, trial=saved.trial if trial is None else trial,
            device=device, threads=threads, all_cells=all_cells, spill_dir=spill_dir, _start=saved._snapshot,
        )  # fmt: skip
        resumed.step(0, saved.hz, saved.silenced)
        return resumed

    def __repr__(self) -> str:
        return (
            f"Simulation({self.model} on {self.device} at {self.time_ms:g} ms: {self.inputs.size:,} inputs, "
            f"{self.outputs.size:,} outputs)"
        )
