"""A request, resolved against a connectome. No input is rejected after this."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine import tuning
from bitforbit.brain.engine.input_events import Currents, Drive, currents_of, drive_of, silences_of
from bitforbit.brain.engine.spike_log import CELL_BITS, MAX_WINDOW
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.brain.engine.voltage_bound import Bound, bound_of
from bitforbit.brain.models.stepping import EFFICACY_BITS, VARIABLES, Model
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import distinct
from bitforbit.core import rng
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div

MAX_VALUES = 1 << 28  # of traces, and of final states
MAX_INPUT_WITH_EFFICACY = (
    1 << 30 - EFFICACY_BITS
) - 1  # synapses onto a cell, so that its input fits 31 bits


class Variants(NamedTuple):
    """A request's trials under various silencings, simulated together. A back end sees each as a trial."""

    trials: np.ndarray  # [variant] int64: the trial whose random input it gets
    silences: np.ndarray  # [variant, 2] int64: where its keys begin and end in `Plan.silences`


@dataclass(frozen=True, eq=False)
class Plan:
    """Times are in steps, and cells are indices."""

    request: Request
    tuning: tuning.Tuning
    model: Model
    ids: np.ndarray
    cells: int
    edges: int
    steps: int
    delay: int
    refractory: int  # the shortest of any cell
    window: int  # No spike acts within this many steps, so cells advance that far between exchanges.
    constants: np.ndarray  # the model's, then the bound's four
    bound: Bound | None  # None: simulate all cells
    drive: Drive
    currents: Currents
    silences: np.ndarray
    recorded: np.ndarray | None  # [cell] bool, if only chosen cells are recorded
    traced: np.ndarray  # int32, ascending
    ignition_window: range  # empty if trials are not tested for ignition
    variants: Variants | None = None
    recount: bool = False  # whether spikes are counted again once that test is over

    @cached_property
    def required(self) -> np.ndarray:
        """The cells that are always simulated: those that get input, and those without a bound."""
        linear = self.request.neuron.linear if self.bound else None
        unbounded = [] if linear is None else [linear.unbounded]
        others = [cells for cells in (self.currents.cells, *unbounded) if cells is not None and cells.size]
        return (
            distinct(np.concatenate([self.drive.cells, *others])).astype(np.int32)
            if others
            else self.drive.cells
        )

    @cached_property
    def initial(self) -> np.ndarray:
        """A state's rows from VARIABLES on, as [row, cell], or [row, 1] if cells are alike. TRIAL is 0."""
        neuron, model = self.request.neuron, self.model
        reals = [*neuron.initial, *(values for values in neuron.constants if values.ndim)]
        integers = {"refractory": neuron.refractory} if model.refractory_by_cell else {}
        integers |= dict.fromkeys(model.row, np.zeros(1, np.int32))
        if model.has_current:
            integers["COLUMN"] = np.zeros(self.cells, np.int32)
            integers["COLUMN"][self.currents.cells] = self.currents.columns
        if model.has_noise:
            integers["ID_LOW"], integers["ID_HIGH"] = (half.view(np.int32) for half in rng.halves(self.ids))
        as_reals = (row.astype(model.int_dtype, copy=False).view(model.dtype) for row in integers.values())
        return np.stack(np.broadcast_arrays(*map(np.atleast_1d, reals), *as_reals))

    def trial_numbers(self, trials: range) -> np.ndarray:
        """The request's trials whose random input these get."""
        return self.variants.trials[trials.start : trials.stop] if self.variants else np.array(trials)

    @property
    def safe_g(self) -> tuple[int, float] | None:
        """A row of the state, and a level of it below which a cell without input never fires again."""
        linear = self.request.neuron.linear
        return (VARIABLES + linear.g, linear.safe_g) if linear and linear.safe_g > -np.inf else None

    @property
    def records_all(self) -> bool:
        return self.recorded is None and self.request.record == "spikes"

    @property
    def last_stop(self) -> int:
        """The step at which simulating ends, the test for ignition included."""
        return max(self.steps, self.ignition_window.stop)

    @property
    def trials(self) -> int:
        return self.variants.trials.size if self.variants else self.request.trials

    def silenced(self, trial: int) -> slice:
        """The part of `silences` that holds for a trial."""
        return slice(*(self.variants.silences[trial].tolist() if self.variants else (0, self.silences.size)))

    @property
    def windows_in_delay(self) -> int:
        return ceil_div(self.delay, self.window)

    def max_spikes(self, cells: int) -> int:
        """The most spikes that so many cells, which include the driven ones, can fire in a window."""
        no_refractory = self.drive.cells.size if self.model.driven_fire_freely else 0
        return (cells - no_refractory) * ceil_div(
            self.window, self.refractory + 1
        ) + no_refractory * self.window

    @property
    def fires_once(self) -> bool:
        """Whether no cell can fire twice in a window, and every spike starts a refractory period."""
        return self.window <= self.refractory + 1 and not (
            self.model.driven_fire_freely and self.drive.cells.size
        )

    def reported(self, values: np.ndarray, variable: int) -> np.ndarray:
        """A variable as results hold it. In a state, the v of `shiu` counts from rest."""
        is_from_rest = self.request.model == "shiu" and variable == 0
        return values + self.request.parameters.rest_mv if is_from_rest else values

    def check_faults(self, faults: np.ndarray, cells: np.ndarray, trials: np.ndarray) -> None:
        """Raise for the earliest fault of the first trial that has one. `faults` is FAULT, by trial."""
        if faults.any():
            trial = int(faults.any(axis=1).argmax())
            cell = int((faults[trial] - 1).astype(np.uint32).argmin())
            raise self.request.diverged(self.ids[cells[cell]], trials[trial], int(faults[trial, cell]) - 1)

    @cached_property
    def key(self) -> tuple[int, ...]:
        """The seed's two halves, as the key of the Philox generator."""
        return tuple(map(int, rng.halves(self.request.seed)))


def plan_of(
    cns: Connectome, request: Request, test_ignition: bool = False, after_ms: float | None = None
) -> Plan:
    if cns.n_neurons > 1 << CELL_BITS:
        raise Error(f"{cns.n_neurons:,} cells are too many. Simulate at most {1 << CELL_BITS:,}.")
    request = request.on(cns)
    traced = np.zeros(0, np.int32) if request.traces is None else cns.indices(request.traces).astype(np.int32)
    if (
        values := request.trials * len(request.traced_steps) * traced.size * len(request.traced_variables)
    ) > MAX_VALUES:
        raise Error(
            f"The traces would hold {values:,} values, and the limit is {MAX_VALUES:,}. "
            "Trace fewer cells, trials or steps."
        )
    if request.final_state and request.trials * cns.n_neurons > MAX_VALUES:
        raise Error(
            f"The final states of {request.trials:,} trials are too large. "
            f"Ask for at most {MAX_VALUES // cns.n_neurons:,} trials."
        )
    recorded = None
    if not isinstance(request.record, str):
        recorded = np.zeros(cns.n_neurons, bool)
        recorded[cns.indices(request.record)] = True

    neuron, delay = request.neuron, request.parameters.delay_steps
    currents = currents_of(cns, request, neuron.equations.dtype)
    model = neuron.model(has_current=currents.cells.size > 0)
    if model.has_efficacy and (most := graph_of(cns).max_input) > MAX_INPUT_WITH_EFFICACY:
        raise Error(
            f"A cell has {most:,} input synapses, and under depression the limit is "
            f"{MAX_INPUT_WITH_EFFICACY:,}. Divide the counts, and raise synapse_mv to match."
        )
    window = ceil_div(delay, ceil_div(delay, MAX_WINDOW - 1))  # A mask of spikes keeps one bit for a tag.
    bound = (
        None
        if request.all_cells or request.graded or not neuron.linear
        else bound_of(neuron.linear, model.dtype, window)
    )
    shared = [neuron.synapse_scale, *(value for value in neuron.constants if not value.ndim)]
    tracking = np.array(bound.constants if bound else (0, 0, 0, 0), model.dtype)
    return Plan(
        request=request,
        tuning=tuning.current(),
        model=model,
        ids=cns.ids,
        cells=cns.n_neurons,
        edges=cns.n_edges,
        steps=request.steps,
        delay=delay,
        refractory=int(neuron.refractory.min()),
        window=window,
        constants=np.concatenate([shared, tracking]),
        bound=bound,
        drive=drive_of(cns, request),
        currents=currents,
        silences=silences_of(cns, request),
        recorded=recorded,
        traced=traced,
        ignition_window=request.ignition_window(after_ms) if test_ignition else range(0),
    )
