"""Everything, besides the connectome, that decides what a run returns."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bitforbit.brain.models import MODELS
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.stimuli import Events, Poisson, Silence, Stimulus, whole_numbers
from bitforbit.core.errors import Error, whole_number

MAX_TRIALS = 1_000_000
MAX_TOTAL_STEPS = 10**12  # summed over trials: three years at the default step
TRIAL_NUMBERS = 2**31 - 1  # that the random number generator tells apart

_IGNITION_TIME_CONSTANTS = 10  # A cell's input has by then decayed to a 20,000th.
_MAX_DEFAULT_AFTER_MS = 10_000
_MAX_AFTER_STEPS = 10**8  # A step plus a refractory period must still fit in 32 bits.
_LATE_SHARE = 4  # Spikes count as ignition in the last quarter of the time after the stimuli.


def _stimuli(given: Stimulus | Iterable[Stimulus] | None) -> tuple[Stimulus, ...]:
    stimuli = () if given is None else tuple(given) if isinstance(given, Iterable) else (given,)
    for stimulus in stimuli:
        if not isinstance(stimulus, Stimulus):
            raise Error(
                f"stimuli holds {stimulus!r}. Give a list of brain.Poisson, brain.Events or brain.Silence."
            )
    return stimuli


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments of `simulate` that decide a run's result, as `run.request` keeps them.

    Attributes:
        stimuli: The `Poisson`, `Events` and `Silence` objects, including one for `silence=`.
        duration_ms: The length of a trial, in ms.
        model: The neuron model's name.
        parameters: The neuron's parameters.
        trials: The number of trials.
        seed: The seed of the random input.
        record: "spikes", "counts", or the ascending ids whose spikes are recorded.
        traces: The ascending ids whose voltage is recorded, or None.
        final_state: Whether every cell's last state is recorded.
        all_cells: Whether cells that are proved silent are simulated anyway.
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

    @classmethod
    def checked(
        cls,
        stimuli: Stimulus | Iterable[Stimulus] | None,
        duration_ms: float,
        model: str,
        parameters: Parameters | Mapping[str, float] | None = None,
        trials: int = 1,
        seed: int = 0,
        silence: ArrayLike | None = None,
        record: str | ArrayLike = "spikes",
        traces: ArrayLike | None = None,
        final_state: bool = False,
        all_cells: bool = False,
        *,
        stored: bool = False,
    ) -> "Request":
        """Validate the arguments of `simulate`, and make a request of them.

        Args:
            stimuli: `Poisson`, `Events` and `Silence` objects.
            duration_ms: The length of a trial, in ms.
            model: "malecns" or "shiu".
            parameters: A `Parameters`, or a dict of those that differ from the defaults.
            trials: The number of trials.
            seed: The seed of the random input.
            silence: Ids that are silenced throughout.
            record: "spikes", "counts", or the ids whose spikes to record.
            traces: Ids whose voltage to record.
            final_state: Whether to record every cell's last state.
            all_cells: Whether to simulate every cell.
            stored: Leave out `check`, so that whatever was once run and saved can be repeated.

        Returns:
            The request.

        Raises:
            Error: An argument has the wrong type or is out of range, or `check` fails.
        """
        if not isinstance(model, str) or model not in MODELS:
            raise Error(f"There is no model {model!r}. Choose {' or '.join(MODELS)}.")
        parameters = Parameters.of(parameters)
        if parameters.steps(duration_ms, "duration_ms") == 0:
            raise Error(f"duration_ms is {duration_ms}. Give at least one step, {parameters.dt_ms:g} ms.")
        recorded: Literal["spikes", "counts"] | np.ndarray
        if not isinstance(record, str):
            recorded = np.unique(whole_numbers(record, "record"))
        elif record in ("spikes", "counts"):
            recorded = "spikes" if record == "spikes" else "counts"
        else:
            raise Error(f"record is {record!r}. Give 'spikes', 'counts' or the ids of the cells to record.")
        request = cls(
            stimuli=_stimuli(stimuli) + (() if silence is None else (Silence(silence),)),
            duration_ms=float(duration_ms),
            model=model,
            parameters=parameters,
            trials=whole_number(trials, "trials", 1, TRIAL_NUMBERS if stored else MAX_TRIALS),
            seed=whole_number(seed, "seed", 0, 2**64 - 1),
            record=recorded,
            traces=None if traces is None else np.unique(whole_numbers(traces, "traces")),
            final_state=bool(final_state),
            all_cells=bool(all_cells),
        )
        for stimulus in request.stimuli:
            if not isinstance(stimulus, Events):
                request.span(stimulus)
        if not stored:
            request.check()
        return request

    def check(self) -> None:
        """Reject a request that can be computed, but whose result would mislead or never come.

        Raises:
            Error: The integration is unstable, a stimulus starts after the trial, or the run is too long.
        """
        dt_ms, steps = self.parameters.dt_ms, self.steps
        for name in MODELS[self.model].euler_time_constants:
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

    @property
    def steps(self) -> int:
        """The length of a trial, in steps."""
        return self.parameters.steps(self.duration_ms, "duration_ms")

    def _start(self, stimulus: Stimulus) -> int | None:
        if isinstance(stimulus, Events):
            return int(stimulus.steps.min()) if stimulus.steps.size else None
        return self.span(stimulus).start

    @property
    def _stimulus_start(self) -> int:
        """The first step on which any cell is driven, or 0 if none is."""
        starts = (self._start(stimulus) for stimulus in self.stimuli if not isinstance(stimulus, Silence))
        return min((start for start in starts if start is not None), default=0)

    @property
    def stimulus_stop(self) -> int:
        """The step after the last one on which any cell is driven, or 0 if none is."""
        stops = [0]
        for stimulus in self.stimuli:
            if isinstance(stimulus, Events):
                stops.append(int(stimulus.steps[stimulus.steps < self.steps].max(initial=-1)) + 1)
            elif isinstance(stimulus, Poisson) and (span := self.span(stimulus)):
                stops.append(span.stop)
        return max(stops)

    def ignition_window(self, after_ms: float | None = None) -> range:
        """The steps on which any spike means that a trial has ignited.

        The test ends `after_ms` after the last stimulus, or with the trial if that is later. The window is
        the last quarter of `after_ms`. No cell is driven after the trial, and silenced cells stay silenced.

        Args:
            after_ms: The time without stimuli, in ms. None means ten times the longest of the two time
                constants and the delay plus the refractory period, up to 10 s.

        Returns:
            The steps, counted from the trial's start.

        Raises:
            Error: `after_ms` is too short or too long.
        """
        p = self.parameters
        if after_ms is None:
            slowest_ms = max(p.tau_membrane_ms, p.tau_synapse_ms, p.delay_ms + p.refractory_ms)
            default_ms = min(_IGNITION_TIME_CONSTANTS * slowest_ms, _MAX_DEFAULT_AFTER_MS)
            after = min(max(math.ceil(default_ms / p.dt_ms - 1e-6), _LATE_SHARE), _MAX_AFTER_STEPS)
        elif not _LATE_SHARE <= (after := p.steps(after_ms, "after_ms")) <= _MAX_AFTER_STEPS:
            raise Error(
                f"after_ms is too {'short to show anything' if after < _LATE_SHARE else 'long'}. "
                f"Give at least four steps, and at most {_MAX_AFTER_STEPS:,}."
            )
        stop = max(self.steps, self.stimulus_stop + after)
        return range(stop - after // _LATE_SHARE, stop)

    def with_stimulus(self, stimulus: Stimulus) -> "Request":
        """Add a stimulus.

        Args:
            stimulus: The one to add.

        Returns:
            A new request, which has not been through `check`.
        """
        return replace(self, stimuli=(*self.stimuli, stimulus))

    def span(self, stimulus: Poisson | Silence) -> range:
        """The steps of a trial on which a stimulus acts.

        Args:
            stimulus: A `Poisson` or a `Silence`.

        Returns:
            A range over those steps, whose items are the first step of each of the stimulus's bins.

        Raises:
            Error: Its times are out of order, or are not whole steps.
        """
        kind, steps = type(stimulus).__name__, self.parameters.steps
        start, stop = steps(stimulus.start_ms, f"{kind}'s start_ms"), self.steps
        if stimulus.stop_ms is not None:
            if (given := steps(stimulus.stop_ms, f"{kind}'s stop_ms")) < start:
                raise Error(f"{stimulus} stops before it starts. Give a stop_ms of start_ms or more.")
            stop = min(stop, given)
        if isinstance(stimulus, Silence) or stimulus.bin_ms is None:
            return range(start, stop, self.steps)
        if (width := steps(stimulus.bin_ms, "Poisson's bin_ms")) == 0:
            raise Error(f"Poisson's bin_ms is 0. Give at least one step, {self.parameters.dt_ms:g} ms.")
        return range(start, min(stop, start + width * len(stimulus.hz)), width)
