"""`brain.Simulation`"""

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
from bitforbit.brain.closed_loop.scheduler import Course, Moment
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
    """Returns the place of an impossible rate, or -1. In NumPy this would take as long as the steps do."""
    for number, place in enumerate(order):
        if not (rates[place] >= 0 and rates[place] * dt_s <= 1 + 1e-12):
            return place
        limits[number] = min(rates[place] * dt_s, 1) * 2.0**32
    return -1


class Simulation:
    """One trial, from rest, that goes as far as each call says. Its spikes are those of one long `simulate`.

    Args:
        inputs: the ids that can be given a rate, in the order of `hz`. Under `shiu` none is refractory.
        outputs: the ids whose spikes `step` counts, in the order of its result.
        trial: whose random input to use, counted from 0.
        device: "auto", "cpu", "cuda" or "cuda:N".
        all_cells: simulate every cell. Calls are slower, but none waits for skipped cells to catch up.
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
        _start: Moment | None = None,
    ) -> None:
        if _start is None:  # A checkpoint resumes whatever was accepted when it was made.
            check_signs(connectome)
        model = connectome.model if model is None else model
        self.connectome, self.trial = connectome, whole_number(trial, "trial", 0, TRIAL_NUMBERS - 1)
        self.inputs, self.outputs = whole_numbers(inputs, "inputs"), whole_numbers(outputs, "outputs")
        self._order = np.argsort(self.inputs)
        if (again := np.flatnonzero(np.diff(self.inputs[self._order]) == 0)).size:
            raise Error(f"inputs holds {self.inputs[self._order[again[0]]]} twice. Name each cell once.")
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
            self._plan, self._course = plan, Course(stepper, plan, store, _start)
            self._hz, limits = self._rates(0)
            self._controls = Controls(limits, np.zeros(0, np.int32))
            self._totals = self._course.advance(self.now, self._controls).copy()  # This loads the kernels.
        self.model, self.seed = model, request.seed

    def step(
        self, steps: int = 1, hz: ArrayLike | None = None, silence: ArrayLike | None = None
    ) -> np.ndarray:
        """Take so many steps, and return how often each output fired in them.

        `hz` is one rate, or one for each input. `silence` is the ids whose spikes reach nobody. Both hold
        until they are given again. A call that is refused changes nothing.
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
            counts = self._course.advance(stop, self._controls) - self._totals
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
        if (place := _fill_limits(rates, self._order, dt_ms / 1000, limits)) >= 0:
            raise Error(
                f"Cell {self.inputs[place]} is given {rates[place]} Hz. Give 0 to {1000 / dt_ms:,.10g} Hz."
            )
        return rates, limits

    @property
    def now(self) -> int:
        """The steps taken."""
        return self._course.now

    @property
    def time_ms(self) -> float:
        return self.parameters.time_ms(self.now)

    @property
    def hz(self) -> np.ndarray:
        return self._hz.copy()

    @property
    def silenced(self) -> np.ndarray:
        return self.connectome.ids[self._controls.silenced]

    @property
    def kept_cells(self) -> int:
        """Cells that are being simulated. The others are proved silent."""
        return self._course.kept_cells

    def state(self) -> pd.DataFrame:
        """Every cell now: id, v_mv, g_mv. Skipped cells are replayed from the start, which takes time."""
        with pool.default_float_mode():
            rows = self._course.all_rows()
            return pd.DataFrame(
                {"id": self.connectome.ids, "v_mv": self._plan.in_mv(rows[V]), "g_mv": rows[G]}
            )

    def checkpoint(self) -> Checkpoint:
        moment = self._course.moment()
        moment.rows[SPIKES] = 0
        return Checkpoint(
            self.connectome.digest, self.model, self.parameters, self.seed, self.trial,
            self.inputs, self.outputs, self.hz, self.silenced, moment,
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
        """Continue a checkpoint, or its folder. Another `seed` or `trial` branches off with other input."""
        check_connectome(connectome)
        saved = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.load(checkpoint)
        if saved.connectome_digest != connectome.digest:
            raise Error(
                f"{connectome.name} has other cells, signs or edges than the checkpoint's connectome, whose "
                f"digest is {saved.connectome_digest}. Load that one."
            )
        resumed = cls(
            connectome, saved.inputs, saved.outputs if outputs is None else outputs,
            model=saved.model, parameters=saved.parameters,
            seed=saved.seed if seed is None else seed, trial=saved.trial if trial is None else trial,
            device=device, threads=threads, all_cells=all_cells, spill_dir=spill_dir, _start=saved._moment,
        )  # fmt: skip
        resumed.step(0, saved.hz, saved.silenced)
        return resumed

    def __repr__(self) -> str:
        return (
            f"Simulation({self.model} on {self.device} at {self.time_ms:g} ms: {self.inputs.size:,} inputs, "
            f"{self.outputs.size:,} outputs)"
        )
