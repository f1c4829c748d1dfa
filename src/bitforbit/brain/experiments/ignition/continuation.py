"""A request that goes on past its trial without stimuli, to the end of the ignition test.

The simulator tests for ignition by itself. This longer request lets the analysis look inside that time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Events, Poisson, Silence, Stimulus


@dataclass(frozen=True, eq=False)
class Continuation:
    request: Request  # It has the spikes of the original trial, and then those after it.
    after_ms: float | None

    @classmethod
    def of(cls, request: Request, after_ms: float | None) -> "Continuation":
        stimuli = tuple(part for stimulus in request.stimuli for part in _within_trial(request, stimulus))
        duration_ms = request.parameters.time_ms(request.ignition_window(after_ms).stop)
        ends = (
            min(request.duration_ms, math.inf if each.stop_ms is None else each.stop_ms)
            for each in request.lights
        )
        lights = tuple(
            light.between(light.start_ms, end) for light, end in zip(request.lights, ends, strict=True)
        )
        return cls(replace(request, stimuli=stimuli, lights=lights, duration_ms=duration_ms), after_ms)

    @property
    def stop_ms(self) -> float:
        """When the last stimulus ends."""
        return self.request.parameters.time_ms(self.request.stimulus_stop)

    @property
    def window_ms(self) -> tuple[float, float]:
        """The time in which spikes count as late."""
        start = self.request.ignition_window(self.after_ms).start
        return self.request.parameters.time_ms(start), self.request.duration_ms

    def silenced(self, ids: np.ndarray) -> "Continuation":
        """Silencing starts as the stimuli stop, to test what sustains the activity and not what starts it."""
        silence = Silence(ids[~self.request._are_graded(ids)], self.stop_ms)
        return replace(self, request=self.request.with_stimulus(silence))

    def late_and_active(self, simulator: Simulator) -> tuple[np.ndarray, np.ndarray]:
        """Each trial's late spikes, and its number of cells that fired at any time."""
        tally = simulator.tally(self.request, test_ignition=True, after_ms=self.after_ms)
        return np.asarray(tally.late_spikes)[0], tally.active[0]


def _within_trial(request: Request, stimulus: Stimulus) -> Iterator[Stimulus]:
    """The same input within the trial, and none after it. Spiking cells silenced at its end stay so."""
    if isinstance(stimulus, Events):
        inside = stimulus.steps < request.steps
        yield Events(stimulus.ids[inside], stimulus.steps[inside])
        if not inside.all():  # Under shiu, being named in a stimulus ends a cell's refractory period.
            yield Poisson(stimulus.ids[~inside], 0, 0, 0)
    elif isinstance(stimulus, Silence):
        if span := request.span(stimulus):
            stop_ms = stimulus.stop_ms if span.stop < request.steps else None
            if (is_graded := request._are_graded(stimulus.ids)).any():
                yield Silence(
                    stimulus.ids[is_graded], stimulus.start_ms, request.parameters.time_ms(span.stop)
                )
            yield Silence(stimulus.ids[~is_graded], stimulus.start_ms, stop_ms)
    else:
        stop_ms = min(request.duration_ms, math.inf if stimulus.stop_ms is None else stimulus.stop_ms)
        yield stimulus.between(min(stimulus.start_ms, stop_ms), stop_ms)
