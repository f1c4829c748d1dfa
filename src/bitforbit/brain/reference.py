"""The models in plain NumPy: every cell, one step at a time. The fast devices must equal them."""

import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Events, Poisson, Silence
from bitforbit.core import rng

f32 = np.float32
_COUNTERS_AT_ONCE = 16


class Malecns:
    def __init__(self, p: Parameters, stimulated: np.ndarray) -> None:
        self.p, cells = p, stimulated.size
        self.v, self.g, self.wait = np.full(cells, f32(p.rest_mv)), np.zeros(cells, f32), np.zeros(cells, int)

    def step(self, arriving: np.ndarray, event: np.ndarray) -> np.ndarray:
        p, v, g = self.p, self.v, self.g
        rest, reset, threshold, synapse = map(f32, (p.rest_mv, p.reset_mv, p.threshold_mv, p.synapse_mv))
        leak, decay = f32(p.dt_ms / p.tau_membrane_ms), f32(1 - p.dt_ms / p.tau_synapse_ms)

        g = g + synapse * arriving.astype(f32)
        excitable = self.wait == 0
        v = np.where(excitable, v + leak * ((rest - v) + g), reset)
        g = g * decay
        g[np.abs(g) < f32(1e-20)] = 0
        wait = np.maximum(self.wait - 1, 0)
        fired = np.flatnonzero(excitable & ((v >= threshold) | event))
        v[fired], wait[fired] = reset, p.refractory_steps

        self.v, self.g, self.wait = v, g, wait
        return fired


class Shiu:
    def __init__(self, p: Parameters, stimulated: np.ndarray) -> None:
        self.p, self.exact_step, cells = p, p.exact_step, stimulated.size
        self.u, self.g, self.wait = np.zeros(cells), np.zeros(cells), np.zeros(cells, int)
        self.refractory = np.where(stimulated, 0, p.refractory_steps)

    @property
    def v(self) -> np.ndarray:
        return self.u + self.p.rest_mv

    def step(self, arriving: np.ndarray, event: np.ndarray) -> np.ndarray:
        p, (a, k, b) = self.p, self.exact_step
        excitable = self.wait == 0
        u, g = a * self.u + k * self.g, b * self.g
        u[np.abs(u) < 1e-20], g[np.abs(g) < 1e-20] = 0, 0
        u, g = np.where(excitable, u, self.u), np.where(excitable, g, self.g)
        fires = excitable & (u > p.threshold_mv - p.rest_mv)
        g = np.where(excitable & ~fires, g + p.synapse_mv * arriving, g)
        u[excitable & ~fires & event] += p.kick_synapses * p.synapse_mv
        fired = np.flatnonzero(fires)
        u[fired], g[fired], self.wait[fired] = p.reset_mv - p.rest_mv, 0, self.refractory[fired]

        self.u, self.g, self.wait = u, g, np.maximum(self.wait - 1, 0)
        return fired


CELLS: dict[str, type[Malecns | Shiu]] = {"malecns": Malecns, "shiu": Shiu}


def steps(
    cns: Connectome, request: Request, trial: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield, after each step, the indices of the cells that fired, and every cell's v and g.

    It goes on past the trial's end, without input, and with the cells silenced that were so at the end.
    """
    stimulated = np.zeros(cns.n_neurons, bool)
    for stimulus in request.stimuli:
        stimulated[cns.indices(stimulus.ids)] |= not isinstance(stimulus, Silence)
    cells = CELLS[request.model](request.parameters, stimulated)
    in_flight = deque([np.zeros(0, np.int64)] * request.parameters.delay_steps)

    for event, silenced in _stimulation(cns, request, trial):
        arriving = np.zeros(cns.n_neurons, np.int32)
        for source in in_flight.popleft():
            row = slice(cns.row_starts[source], cns.row_starts[source + 1])
            arriving[cns.targets[row]] += cns.signs[source] * cns.counts[row]
        with np.errstate(all="ignore"):
            fired = cells.step(arriving, event)
        in_flight.append(fired[~silenced[fired]])
        yield fired, cells.v, cells.g


def _stimulation(cns: Connectome, request: Request, trial: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each step, which cells have an event and which are silenced."""
    given = [(stimulus, cns.indices(stimulus.ids)) for stimulus in request.stimuli]
    events = [(stimulus, cells) for stimulus, cells in given if isinstance(stimulus, Events)]
    rates = [
        (stimulus, cells, request.span(stimulus))
        for stimulus, cells in given
        if isinstance(stimulus, Poisson)
    ]
    silences = [(cells, request.span(stimulus)) for stimulus, cells in given if isinstance(stimulus, Silence)]
    driven = np.unique(np.concatenate([np.zeros(0, np.int64), *(cells for _, cells, _ in rates)]))
    words = _words(cns.ids[driven], trial, request.seed)

    for step in range(request.steps):
        event, silenced = np.zeros((2, cns.n_neurons), bool)
        hz = np.zeros(cns.n_neurons)
        for stimulus, cells in events:
            event[cells[stimulus.steps == step]] = True
        for poisson, cells, span in rates:
            if span.start <= step < span.stop:
                np.add.at(hz, cells, poisson.table[(step - span.start) // span.step])
        for cells, span in silences:
            silenced[cells] |= span.start <= step < span.stop

        probability = hz[driven] * (request.parameters.dt_ms / 1000)
        event[driven] |= next(words) < np.floor(probability * 2**32)
        yield event, silenced
    yield from itertools.repeat((np.zeros(cns.n_neurons, bool), silenced))


def _words(ids: np.ndarray, trial: int, seed: int) -> Iterator[np.ndarray]:
    """Yield, for each step, a random word for each cell: word `step % 4` at the counter `step // 4`."""
    for first in itertools.count(0, _COUNTERS_AT_ONCE):
        counters = first + np.arange(_COUNTERS_AT_ONCE)[:, None]
        words = rng.philox((*rng.halves(ids), counters, trial), rng.halves(seed))
        for counter in range(_COUNTERS_AT_ONCE):
            yield from (word[counter] for word in words)
