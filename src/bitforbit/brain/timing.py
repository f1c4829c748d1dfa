"""The steps on which a request's stimuli act, and those of its test for ignition."""

import math
from dataclasses import asdict
from functools import cached_property

import numpy as np

from bitforbit.brain.graded import trials as graded_trials
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.light import Light, showing_of
from bitforbit.brain.graded.network import Network
from bitforbit.brain.models.choice import NAMES
from bitforbit.brain.models.definition import Definition
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.models.values import numbers_of
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence, Stimulus
from bitforbit.core.errors import Error

_IGNITION_TIME_CONSTANTS = 10  # A cell's input has by then decayed to a 20,000th.
_MAX_DEFAULT_AFTER_MS = 10_000
_MAX_AFTER_STEPS = 10**8  # A step plus a refractory period must still fit in 32 bits.
TIME_CONSTANTS = "tau_membrane_ms", "tau_synapse_ms"
_MAX_PULSES = 1 << 24
LATE_SHARE = 4  # Spikes count as ignition in the last quarter of the time after the stimuli.


class Timing:
    """The methods of `Request` that turn its times into steps."""

    stimuli: tuple[Stimulus, ...]
    duration_ms: float
    model: str
    parameters: Parameters
    graded: Graded | Network | None
    lights: tuple[Light, ...]

    @cached_property
    def neuron(self) -> Definition:
        raise NotImplementedError

    @cached_property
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
        lit = (showing_of(light, self.parameters, self.steps).start for light in self.lights)
        return min((start for start in (*starts, *lit) if start is not None), default=0)

    @property
    def stimulus_stop(self) -> int:
        """The step after the last one on which any cell is driven, or 0 if none is."""
        stops = [0, *(showing_of(light, self.parameters, self.steps).stop for light in self.lights)]
        for stimulus in self.stimuli:
            if isinstance(stimulus, Events):
                stops.append(int(stimulus.steps[stimulus.steps < self.steps].max(initial=-1)) + 1)
            elif isinstance(stimulus, Poisson | Current) and (span := self.span(stimulus)):
                starts, length = self.pulses(stimulus)
                stops.append(min(span.stop, starts[-1] + length))
            elif self._are_graded(stimulus.ids).any() and (span := self.span(stimulus)):
                stops.append(span.stop)  # Silencing a graded cell moves the others from rest, as input does.
        return max(stops)

    def _are_graded(self, ids: np.ndarray) -> np.ndarray:
        return self.graded.has(ids) if isinstance(self.graded, Network) else np.zeros(ids.size, bool)

    def ignition_window(self, after_ms: float | None = None) -> range:
        """The steps on which any spike means that a trial has ignited.

        The test ends `after_ms` after the last stimulus, or with the trial if that is later. The window is
        the last quarter of `after_ms`. No cell is driven after the trial, and silenced cells stay silenced.
        Silencing a graded cell counts as a stimulus, and so ends with the trial.

        Args:
            after_ms: The time without stimuli, in ms. None means ten times the longest of the two time
                constants and the delay plus the refractory period, up to 10 s. For a user's model, the
                time constants count as 20 ms. Those of graded cells count too.

        Returns:
            The steps, counted from the trial's start.

        Raises:
            Error: `after_ms` is too short or too long.
        """
        p = self.parameters
        if after_ms is None:
            longest = {name: float(numbers_of(x).max()) for name, x in self.neuron.numbers.items()}
            taus = longest if self.model in NAMES else asdict(p)
            slowest_ms = max(*(taus[name] for name in TIME_CONSTANTS), p.delay_ms + longest["refractory_ms"])
            if self.graded:
                slowest_ms = max(slowest_ms, graded_trials.slowest_ms(self.graded))
            default_ms = min(_IGNITION_TIME_CONSTANTS * slowest_ms, _MAX_DEFAULT_AFTER_MS)
            after = min(max(math.ceil(default_ms / p.dt_ms - 1e-6), LATE_SHARE), _MAX_AFTER_STEPS)
        elif not LATE_SHARE <= (after := p.steps(after_ms, "after_ms")) <= _MAX_AFTER_STEPS:
            raise Error(
                f"after_ms is too {'short to show anything' if after < LATE_SHARE else 'long'}. "
                f"Give at least four steps, and at most {_MAX_AFTER_STEPS:,}."
            )
        stop = max(self.steps, self.stimulus_stop + after)
        return range(stop - after // LATE_SHARE, stop)

    def span(self, stimulus: Poisson | Current | Silence) -> range:
        """The steps of a trial on which a stimulus acts.

        Args:
            stimulus: A `Poisson`, a `Current` or a `Silence`.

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
        if (width := steps(stimulus.bin_ms, f"{kind}'s bin_ms")) == 0:
            raise Error(f"{kind}'s bin_ms is 0. Give at least one step, {self.parameters.dt_ms:g} ms.")
        return range(start, min(stop, start + width * len(stimulus.table)), width)

    def pulses(self, stimulus: Poisson | Current) -> tuple[range, int]:
        """The pulses of a stimulus. A steady one is a single pulse.

        Args:
            stimulus: A `Poisson` or a `Current`.

        Returns:
            The first step of each within the stimulus's span, and their length in steps.

        Raises:
            Error: The times are not whole steps, or a pulse is empty or outlasts its period.
        """
        kind, span = type(stimulus).__name__, self.span(stimulus)
        if stimulus.pulse_ms is None or stimulus.period_ms is None:
            return range(span.start, span.stop, self.steps), self.steps
        length = self.parameters.steps(stimulus.pulse_ms, f"{kind}'s pulse_ms")
        if not 0 < length <= (period := self.parameters.steps(stimulus.period_ms, f"{kind}'s period_ms")):
            raise Error(
                f"{stimulus} has pulses that are empty or overlap. Give a pulse_ms above 0, up to period_ms."
            )
        if len(starts := range(span.start, span.stop, period)) > _MAX_PULSES:
            raise Error(f"{stimulus} has {len(starts):,} pulses. Give at most {_MAX_PULSES:,}.")
        return starts, length
