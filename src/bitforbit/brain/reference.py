"""The `malecns` model in plain NumPy: every cell, one step at a time. The fast devices must equal it."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from bitforbit.brain.connectome import Connectome
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Events, Poisson, Silence
from bitforbit.core import rng

f32 = np.float32


def steps(
    cns: Connectome, request: Request, trial: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield, after each step, the indices of the cells that fired, and every cell's v and g."""
    p = request.parameters
    rest, reset, threshold, synapse = map(f32, (p.rest_mv, p.reset_mv, p.threshold_mv, p.synapse_mv))
    leak, decay = f32(p.dt_ms / p.tau_membrane_ms), f32(1 - p.dt_ms / p.tau_synapse_ms)

    v, g = np.full(cns.n_neurons, rest), np.zeros(cns.n_neurons, f32)
    wait = np.zeros(cns.n_neurons, np.int32)
    under_way = deque([np.zeros(0, np.int64)] * p.delay_steps)

    for event, silenced in _stimulation(cns, request, trial):
        arriving = np.zeros(cns.n_neurons, np.int32)
        for source in under_way.popleft():
            row = slice(cns.row_starts[source], cns.row_starts[source + 1])
            arriving[cns.targets[row]] += cns.signs[source] * cns.counts[row]

        with np.errstate(all="ignore"):
            g = g + synapse * arriving.astype(f32)
            free = wait == 0
            v = np.where(free, v + leak * ((rest - v) + g), reset)
            g = g * decay
            g[np.abs(g) < f32(1e-20)] = 0
            wait = np.maximum(wait - 1, 0)
            fired = np.flatnonzero(free & ((v >= threshold) | event))
        v[fired], wait[fired] = reset, p.refractory_steps

        under_way.append(fired[~silenced[fired]])
        yield fired, v, g


def _stimulation(cns: Connectome, request: Request, trial: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each step, which cells have an event and which are silenced."""
    stimuli = [(each, cns.indices(each.ids)) for each in request.stimuli]
    for step in range(request.steps):
        event, silenced = np.zeros((2, cns.n_neurons), bool)
        hz = np.zeros(cns.n_neurons)
        for stimulus, cells in stimuli:
            if isinstance(stimulus, Events):
                event[cells[stimulus.steps == step]] = True
            elif (span := request.span(stimulus)).start <= step < span.stop:
                if isinstance(stimulus, Silence):
                    silenced[cells] = True
                if isinstance(stimulus, Poisson):
                    rates = stimulus.table[(step - span.start) // span.step]
                    np.add.at(hz, cells, np.broadcast_to(rates, cells.shape))

        if (cells := np.flatnonzero(hz > 0)).size:
            words = rng.philox((*rng.halves(cns.ids[cells]), step // 4, trial), rng.halves(request.seed))
            chance = hz[cells] * (request.parameters.dt_ms / 1000)
            event[cells] |= words[step % 4] < np.floor(chance * 2**32)
        yield event, silenced
