"""Everything, besides the connectome, that decides what a run returns."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.graded import trials as graded_trials
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.light import Light
from bitforbit.brain.graded.network import Network
from bitforbit.brain.models.choice import NAMES, PUBLISHED, Chosen, definition_of, published
from bitforbit.brain.models.definition import Definition
from bitforbit.brain.models.parameters import LARGEST, Parameters
from bitforbit.brain.models.stored import with_equations
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence, Stimulus, distinct, whole_numbers
from bitforbit.brain.timing import TIME_CONSTANTS, Timing
from bitforbit.core.errors import Error, whole_number

MAX_TRIALS = 1_000_000
MAX_TOTAL_STEPS = 10**12  # summed over trials: three years at the default step
TRIAL_NUMBERS = 2**31 - 1  # that the random number generator tells apart


# For each connectome, the definitions that have been resolved against it.
_resolved: "weakref.WeakKeyDictionary[Connectome, weakref.WeakKeyDictionary[Definition, Definition]]"
_resolved = weakref.WeakKeyDictionary()


def _stimuli(given: Stimulus | Light | Iterable[Stimulus | Light] | None) -> tuple[Stimulus | Light, ...]:
    stimuli = () if given is None else tuple(given) if isinstance(given, Iterable) else (given,)
    for stimulus in stimuli:
        if not isinstance(stimulus, Stimulus | Light):
            raise Error(
                f"stimuli holds {stimulus!r}. Give a list of brain.Poisson, Current, Events, Silence "
                "or Light."
            )
    return stimuli


def _names(given: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        raise Error(f"trace_variables is {given!r:.80}. Give names of state variables, such as ['v', 'g'].")
    return tuple(dict.fromkeys(map(str, names)))


@dataclass(frozen=True, eq=False)
class Request(Timing):
    """The arguments of `simulate` that decide a run's result, as `run.request` keeps them.

    Attributes:
        stimuli: The `Poisson`, `Current`, `Events` and `Silence` objects, including one for `silence=`.
        duration_ms: The length of a trial, in ms.
        model: The neuron model's name.
        parameters: The parameters of "malecns" or "shiu". Under other models only its `dt_ms` and `delay_ms`
            hold; see `described_parameters`.
        trials: The number of trials.
        seed: The seed of the random input.
        record: "spikes", "counts", or the ascending ids whose spikes are recorded.
        traces: The ascending ids whose voltage is recorded, or None.
        final_state: Whether every cell's last state is recorded.
        all_cells: Whether cells that are proved silent are simulated anyway.
        trace_variables: The state variables that are traced, or None for v.
        graded: The graded cells, or None.
        lights: The `Light`s that were among the stimuli.
    """

    stimuli: tuple[Stimulus, ...]
    duration_ms: float
    model: str
    parameters: Parameters
    trials: int
    seed: int
    record: Literal["spikes", "counts"] | np.ndarray
    traces: np.ndarray | None
    final_state: bool
    all_cells: bool
    trace_variables: tuple[str, ...] | None = None
    definition: Definition | None = None  # of any model but the published ones
    graded: Graded | Network | None = None
    lights: tuple[Light, ...] = ()

    @classmethod
    def checked(
        cls,
        stimuli: Stimulus | Light | Iterable[Stimulus | Light] | None,
        duration_ms: float,
        model: Chosen | Definition,
        parameters: Parameters | Mapping[str, Any] | None = None,
        trials: int = 1,
        seed: int = 0,
        silence: ArrayLike | None = None,
        record: str | ArrayLike = "spikes",
        traces: ArrayLike | None = None,
        final_state: bool = False,
        all_cells: bool = False,
        trace_variables: str | Iterable[str] | None = None,
        *,
        graded: Graded | Network | None = None,
        stored: bool = False,
    ) -> "Request":
        """Validate the arguments of `simulate`, and make a request of them.

        Args:
            stimuli: `Poisson`, `Current`, `Events`, `Silence` and `Light` objects.
            duration_ms: The length of a trial, in ms.
            model: A built-in model's name, a `NeuronModel` or its class, or a request's `definition`.
            parameters: A `Parameters`, or a dict of those that differ from the defaults.
            trials: The number of trials.
            seed: The seed of the random input.
            silence: Ids that are silenced throughout.
            record: "spikes", "counts", or the ids whose spikes to record.
            traces: Ids whose voltage to record.
            final_state: Whether to record every cell's last state.
            all_cells: Whether to simulate every cell.
            trace_variables: The state variables to trace.
            graded: The graded cells.
            stored: Leave out `check`, so that whatever was once run and saved can be repeated.

        Returns:
            The request.

        Raises:
            Error: An argument has the wrong type or is out of range, or `check` fails.
        """
        if isinstance(model, str) and model in PUBLISHED:
            name, definition, parameters = model, None, Parameters.of(parameters)
        else:
            definition = definition_of(model, parameters)
            name, parameters = definition.name, definition.clock
        if parameters.steps(duration_ms, "duration_ms") == 0:
            raise Error(f"duration_ms is {duration_ms}. Give at least one step, {parameters.dt_ms:g} ms.")
        recorded: Literal["spikes", "counts"] | np.ndarray
        if not isinstance(record, str):
            recorded = distinct(whole_numbers(record, "record"))
        elif record in ("spikes", "counts"):
            recorded = "spikes" if record == "spikes" else "counts"
        else:
            raise Error(f"record is {record!r}. Give 'spikes', 'counts' or the ids of the cells to record.")
        given = _stimuli(stimuli) + (() if silence is None else (Silence(silence),))
        request = cls(
            stimuli=tuple(each for each in given if not isinstance(each, Light)),
            duration_ms=float(duration_ms),
            model=name,
            parameters=parameters,
            trials=whole_number(trials, "trials", 1, TRIAL_NUMBERS if stored else MAX_TRIALS),
            seed=whole_number(seed, "seed", 0, 2**64 - 1),
            record=recorded,
            traces=None if traces is None else distinct(whole_numbers(traces, "traces")),
            final_state=bool(final_state),
            all_cells=bool(all_cells),
            trace_variables=_names(trace_variables),
            definition=definition,
            graded=graded,
            lights=tuple(each for each in given if isinstance(each, Light)),
        )
        graded_trials.check(graded, request.lights, parameters, request.steps, stored)
        for stimulus in request.stimuli:
            if not isinstance(stimulus, Events):
                request.span(stimulus)
            if isinstance(stimulus, Poisson | Current):
                request.pulses(stimulus)
        if not stored:
            request.check()
        return request

    def check(self) -> None:
        """Reject a request that can be computed, but whose result would mislead or never come.

        Raises:
            Error: The integration is unstable, a stimulus starts after the trial, or the run is too long.
        """
        dt_ms, steps = self.parameters.dt_ms, self.steps
        if self.trace_variables and self.traced_variables and self.traces is None:
            raise Error("trace_variables is given, but no cell is traced. Give their ids as traces.")
        if any(isinstance(s, Current) for s in self.stimuli) and not self.graded:
            self._check_current()
        for name in TIME_CONSTANTS if self.model == "malecns" else ():  # Forward Euler would overshoot.
            if (tau_ms := getattr(self.parameters, name)) < dt_ms:
                raise Error(
                    f"{name} is {tau_ms:g}, less than a step of {dt_ms:g} ms, so the model {self.model} "
                    f"would be unstable. Times are in ms: if you meant {tau_ms:g} seconds, give "
                    f"{1000 * tau_ms:g}. Otherwise shorten dt_ms."
                )
        for stimulus in self.stimuli:
            if (start := self._start(stimulus) or 0) >= steps:
                raise Error(
                    f"{stimulus} starts at {self.parameters.time_ms(start):,.10g} ms, after the trial of "
                    f"{self.duration_ms:,.10g} ms has ended. Start it earlier, or lengthen duration_ms."
                )
        if self.trials > MAX_TRIALS or self.trials * steps > MAX_TOTAL_STEPS:
            raise Error(
                f"{self.trials:,} trials of {steps:,} steps are too many. Ask for at most {MAX_TRIALS:,} "
                f"trials and {MAX_TOTAL_STEPS:,} steps in all."
            )

    def _check_current(self) -> None:
        if not self.neuron.equations.reads("current"):
            raise Error(
                f"{self.model}.update ignores inputs.current, so a Current would do nothing. Use it there."
            )

    @cached_property
    def neuron(self) -> Definition:
        """The model's equations and parameters, whichever kind it is."""
        return self.definition or published(self.model, self.parameters)

    @property
    def arguments(self) -> dict[str, Any]:
        """What `checked` makes this request of."""
        given = {
            field.name: getattr(self, field.name) for field in fields(self) if field.name != "definition"
        }
        given["stimuli"] += given.pop("lights")
        return given | ({"model": self.definition, "parameters": None} if self.definition else {})

    def on(self, connectome: Connectome) -> "Request":
        """Give every cell its value of each parameter that goes by selection.

        Args:
            connectome: The cells.

        Returns:
            A request that no longer depends on their annotations.

        Raises:
            Error: A selection matches no cell, or an array has the wrong length.
        """
        request = self._with_graded_on(connectome, self.graded) if self.graded else self
        if not (given := self.definition):
            return request
        known = _resolved.setdefault(connectome, weakref.WeakKeyDictionary())
        found = known.get(given) or given.resolved(
            connectome.ids, lambda text: connectome.indices(connectome.select(text))
        )
        if found is given:
            return request
        known[given] = found
        return replace(request, definition=found)

    def _with_graded_on(self, connectome: Connectome, graded: Graded | Network) -> "Request":
        network, lights = graded_trials.resolved(
            connectome, graded, self.lights, self.stimuli, self.parameters, self.steps
        )
        if any(isinstance(s, Current) and not network.has(s.ids).all() for s in self.stimuli):
            self._check_current()
        return replace(self, graded=network, lights=lights)

    @property
    def _network(self) -> Network:
        """The graded cells of a request that has been through `on`."""
        assert isinstance(self.graded, Network)
        return self.graded

    @cached_property
    def traced_steps(self) -> range:
        """The steps after which traces have a row. If only graded cells are traced, those end their steps."""
        network, ids = self.graded, self.traces
        if not isinstance(network, Network) or ids is None or not network.has(ids).all():
            return range(self.steps)
        period = network.period(self.parameters.dt_ms)
        return range(period - 1, self.steps, period)

    def with_equations(self, model: Chosen | Definition | None) -> "Request":
        """Make a request that was read from a folder ready to run.

        Args:
            model: The user's model or its class, if the request names one.

        Returns:
            The new request.

        Raises:
            Error: The model is missing, or is not the one that was saved.
        """
        request = replace(self, definition=with_equations(self.model, self.definition, model))
        _ = request.neuron.trace  # This raises if the equations are still missing.
        return request

    def with_gain(self, gain: float) -> "Request":
        """Scale the effect of every synapse. The counts stay, so nothing is rounded or packed again.

        Args:
            gain: The factor.

        Returns:
            The new request.

        Raises:
            Error: The gain is too large.
        """
        if not abs(gain * (self.definition.gain if self.definition else 0)) <= LARGEST:
            raise Error(f"The gain is {gain:g}. Give one within ±{LARGEST:g}.")
        if not self.definition:
            return replace(
                self, parameters=replace(self.parameters, synapse_mv=self.parameters.synapse_mv * gain)
            )
        return (
            self
            if gain == 1
            else replace(self, definition=replace(self.definition, gain=self.definition.gain * gain))
        )

    @property
    def described_parameters(self) -> dict[str, str]:
        """Each of the model's parameters, as text."""
        values = dict(self.definition.parameters) if self.definition else asdict(self.parameters)
        if self.definition and self.definition.gain != 1:
            values["gain of synapses"] = self.definition.gain
        return {
            name: f"{value:.12g}" if isinstance(value, float) else str(value)
            for name, value in values.items()
        }

    @property
    def threshold_mv(self) -> float | None:
        """The spike threshold, if the model is built in and all cells share one."""
        value = self.neuron.parameters["threshold_mv"] if self.model in NAMES else None
        return value if isinstance(value, float) else None

    @property
    def state_columns(self) -> tuple[str, ...]:
        """What tables call the model's state variables."""
        return self.neuron.equations.columns

    @property
    def traced_variables(self) -> list[int]:
        """Their indices among the state variables. The default is v, or else the first."""
        equations = self.neuron.equations
        indices = {
            name: i for names in (equations.columns, equations.variables) for i, name in enumerate(names)
        }
        for name in self.trace_variables or ():
            if name not in indices:
                known = ", ".join(equations.variables)
                raise Error(f"The model {self.model} has no variable {name!r} to trace. Choose from {known}.")
        return list(dict.fromkeys(indices.get(name, 0) for name in self.trace_variables or ["v"]))

    @property
    def voltage_variable(self) -> int:
        """The index of v among the state variables, or else 0. It holds the v of graded cells too."""
        return replace(self, trace_variables=None).traced_variables[0]

    @property
    def trace_columns(self) -> tuple[str, ...]:
        """What tables call the traced variables."""
        return tuple(self.state_columns[index] for index in self.traced_variables)

    def diverged(self, cell: int, trial: int, step: int) -> Error:
        """Word the error for a state that is no longer finite.

        Args:
            cell: The cell's id.
            trial: The trial.
            step: The first step after which a variable of the cell was infinite or NaN.

        Returns:
            The error, to be raised.
        """
        return Error(
            f"Under {self.model}, the state of cell {cell} became infinite or NaN on step {step:,} "
            f"({self.parameters.time_ms(step):,.10g} ms) of trial {trial}. Shorten dt_ms, or bound what "
            "grows with np.minimum. To see it grow, trace that cell in a run that ends before then."
        )

    def with_stimulus(self, stimulus: Stimulus | Light) -> "Request":
        """Add a stimulus.

        Args:
            stimulus: The one to add.

        Returns:
            A new request, which has not been through `check`.
        """
        if isinstance(stimulus, Light):
            return replace(self, lights=(*self.lights, stimulus))
        return replace(self, stimuli=(*self.stimuli, stimulus))
