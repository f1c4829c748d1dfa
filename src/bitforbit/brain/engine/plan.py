"""A request, resolved against a connectome. No input is rejected after this."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine import tuning
from bitforbit.brain.engine.input_events import Drive, drive_of, silences_of
from bitforbit.brain.engine.spike_log import CELL_BITS, MAX_WINDOW
from bitforbit.brain.engine.voltage_bound import Bound, bound_of
from bitforbit.brain.models import MODELS, Model
from bitforbit.brain.request import Request
from bitforbit.core import rng
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div

MAX_VALUES = 1 << 28  # of traces, and of final states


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
    cells: int
    edges: int
    steps: int
    delay: int
    refractory: int
    window: int  # No spike acts within this many steps, so cells advance that far between exchanges.
    constants: np.ndarray  # the model's, then the bound's four
    bound: Bound | None  # None: simulate all cells
    drive: Drive
    silences: np.ndarray
    recorded: np.ndarray | None  # [cell] bool, if only chosen cells are recorded
    traced: np.ndarray  # int32, ascending
    safe_g: float  # see `Bound`; -inf if no g is safe
    ignition_window: range  # empty if trials are not tested for ignition
    variants: Variants | None = None
    recount: bool = False  # whether spikes are counted again once that test is over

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
        no_refractory = self.drive.cells.size if self.model.stimulated else 0
        return (cells - no_refractory) * ceil_div(
            self.window, self.refractory + 1
        ) + no_refractory * self.window

    @property
    def fires_once(self) -> bool:
        """Whether no cell can fire twice in a window, and every spike starts a refractory period."""
        return self.window <= self.refractory + 1 and not (self.model.stimulated and self.drive.cells.size)

    def in_mv(self, v: np.ndarray) -> np.ndarray:
        """Voltages from the row V of a state."""
        return v + self.request.parameters.rest_mv if self.model.from_rest else v

    @cached_property
    def key(self) -> tuple[int, ...]:
        """The seed's two halves, as the key of the Philox generator."""
        return tuple(map(int, rng.halves(self.request.seed)))


def plan_of(
    cns: Connectome, request: Request, test_ignition: bool = False, after_ms: float | None = None
) -> Plan:
    if cns.n_neurons > 1 << CELL_BITS:
        raise Error(f"{cns.n_neurons:,} cells are too many. Simulate at most {1 << CELL_BITS:,}.")
    traced = np.zeros(0, np.int32) if request.traces is None else cns.indices(request.traces).astype(np.int32)
    if (values := request.trials * request.steps * traced.size) > MAX_VALUES:
        raise Error(
            f"The traces would hold {values:,} voltages, and the limit is {MAX_VALUES:,}. "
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

    model, parameters = MODELS[request.model], request.parameters
    delay = parameters.delay_steps
    window = ceil_div(delay, ceil_div(delay, MAX_WINDOW - 1))  # A mask of spikes keeps one bit for a tag.
    provable = bound_of(model.linear(parameters), model.dtype, window)
    bound = None if request.all_cells else provable
    tracking = np.array(bound.constants if bound else (0, 0, 0, 0), model.dtype)
    return Plan(
        request=request,
        tuning=tuning.current(),
        model=model,
        cells=cns.n_neurons,
        edges=cns.n_edges,
        steps=request.steps,
        delay=delay,
        refractory=model.refractory(parameters),
        window=window,
        constants=np.concatenate([model.constants(parameters), tracking]),
        bound=bound,
        drive=drive_of(cns, request),
        silences=silences_of(cns, request),
        recorded=recorded,
        traced=traced,
        safe_g=provable.safe_g if provable else -np.inf,
        ignition_window=request.ignition_window(after_ms) if test_ignition else range(0),
    )
