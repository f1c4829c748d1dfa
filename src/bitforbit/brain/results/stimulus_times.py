"""When each stimulus was on, for plots and exports."""

from typing import NamedTuple

import numpy as np

from bitforbit.brain.connectome import labels
from bitforbit.brain.graded.light import samples_of, showing_of
from bitforbit.brain.results.recording import Recording
from bitforbit.brain.stimuli import Events, Poisson, Silence, Stimulus
from bitforbit.core.text import counted


class Period(NamedTuple):
    name: str  # such as "sugar/water L, 100 Hz"
    silences: bool
    times_ms: np.ndarray  # [interval, start or stop]


def periods(recording: Recording) -> list[Period]:
    """One for each stimulus that did anything."""
    found = []
    for stimulus in recording.request.stimuli:
        if stimulus.ids.size and (steps := _intervals(recording, stimulus)).size:
            neurons = recording.neurons.iloc[np.unique(recording.connectome.indices(stimulus.ids))]
            name = f"{labels.shared(neurons) or counted(len(neurons), 'cell')}, {_strength(stimulus)}"
            found.append(
                Period(name, isinstance(stimulus, Silence), recording.request.parameters.time_ms(steps))
            )
    for light in recording.request.lights:
        if (on := showing_of(light, recording.request.parameters, recording.request.steps)).frames:
            times_ms = recording.request.parameters.time_ms(np.array([[on.start, on.stop]]))
            found.append(Period(f"light, {samples_of(light).name.partition('(')[0]}", False, times_ms))
    return found


def _strength(stimulus: Stimulus) -> str:
    if isinstance(stimulus, Events | Silence):
        return "events" if isinstance(stimulus, Events) else "silenced"
    values = " to ".join(f"{value:.4g}" for value in sorted({stimulus.table.min(), stimulus.table.max()}))
    return f"{values} {'Hz' if isinstance(stimulus, Poisson) else 'mV'}"


def _intervals(recording: Recording, stimulus: Stimulus) -> np.ndarray:
    """[interval, start or stop] in steps. Bins of 0 and the pauses between pulses are left out."""
    request = recording.request
    if isinstance(stimulus, Events):
        steps = np.unique(stimulus.steps[stimulus.steps < request.steps])
        return np.stack([steps, steps + 1], axis=1)
    span = request.span(stimulus)
    if isinstance(stimulus, Silence) or not span:
        return np.array([[span.start, span.stop]] if span else [], np.int64)
    (pulses, pulse), length = request.pulses(stimulus), span.stop - span.start
    edges = [
        np.arange(0, length, span.step),
        *(np.arange(first, length, pulses.step) for first in (0, pulse)),
    ]
    firsts = np.unique(np.concatenate(edges))  # of the stretches in which nothing changes
    is_on = np.asarray(stimulus.table.any(axis=1))[firsts // span.step] & (firsts % pulses.step < pulse)
    flips = np.flatnonzero(np.diff(is_on, prepend=False, append=False))
    return span.start + np.append(firsts, length)[flips].reshape(-1, 2)
