"""The models in plain NumPy: every cell, one step at a time. The fast devices must equal them.

The published models are written out here. Any other is run from its traced equations.
"""

import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.graded.reference import GradedCells
from bitforbit.brain.models.definition import Definition
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence
from bitforbit.core import lanes, rng

f32 = np.float32
_COUNTERS_AT_ONCE = 16
_FULL_EFFICACY = 1024

Spikes = tuple[np.ndarray, np.ndarray]  # the cells that fired, and what multiplies their synapse counts


class Malecns:
    def __init__(self, p: Parameters, stimulated: np.ndarray) -> None:
        self.p, cells = p, stimulated.size
        self.v, self.g, self.wait = np.full(cells, f32(p.rest_mv)), np.zeros(cells, f32), np.zeros(cells, int)

    @property
    def state(self) -> list[np.ndarray]:
        return [self.v, self.g]

    def step(self, arriving: np.ndarray, event: np.ndarray, current: np.ndarray) -> Spikes:
        p, v, g = self.p, self.v, self.g
        rest, reset, threshold, synapse = map(f32, (p.rest_mv, p.reset_mv, p.threshold_mv, p.synapse_mv))
        leak, decay = f32(p.dt_ms / p.tau_membrane_ms), f32(1 - p.dt_ms / p.tau_synapse_ms)

        g = g + synapse * arriving.astype(f32)
        excitable = self.wait == 0
        v = np.where(excitable, v + leak * ((rest - v) + g + current.astype(f32)), reset)
        g = g * decay
        g[np.abs(g) < f32(1e-20)] = 0
        wait = np.maximum(self.wait - 1, 0)
        fired = np.flatnonzero(excitable & ((v >= threshold) | event))
        v[fired], wait[fired] = reset, p.refractory_steps

        self.v, self.g, self.wait = v, g, wait
        return fired, np.ones_like(fired)


class Shiu:
    def __init__(self, p: Parameters, stimulated: np.ndarray) -> None:
        self.p, self.exact_step, cells = p, p.exact_step, stimulated.size
        self.u, self.g, self.wait = np.zeros(cells), np.zeros(cells), np.zeros(cells, int)
        self.refractory = np.where(stimulated, 0, p.refractory_steps)

    @property
    def state(self) -> list[np.ndarray]:
        return [self.u + self.p.rest_mv, self.g]

    def step(self, arriving: np.ndarray, event: np.ndarray, current: np.ndarray) -> Spikes:
        p, (a, k, b) = self.p, self.exact_step
        excitable = self.wait == 0
        u, g = a * self.u + k * self.g + (1 - a) * current, b * self.g
        u[np.abs(u) < 1e-20], g[np.abs(g) < 1e-20] = 0, 0
        u, g = np.where(excitable, u, self.u), np.where(excitable, g, self.g)
        fires = excitable & (u > p.threshold_mv - p.rest_mv)
        g = np.where(excitable & ~fires, g + p.synapse_mv * arriving, g)
        u[excitable & ~fires & event] += p.kick_synapses * p.synapse_mv
        fired = np.flatnonzero(fires)
        u[fired], g[fired], self.wait[fired] = p.reset_mv - p.rest_mv, 0, self.refractory[fired]

        self.u, self.g, self.wait = u, g, np.maximum(self.wait - 1, 0)
        return fired, np.ones_like(fired)


class Traced:
    def __init__(self, model: Definition, ids: np.ndarray, trial: int, seed: int) -> None:
        self.model, self.equations, self.wait = model, model.equations, np.zeros(ids.size, int)
        self.state = [np.broadcast_to(start, ids.shape) for start in model.initial]
        self.noise = _noise(ids, trial, seed) if self.equations.reads("noise") else itertools.repeat(f32(0))
        self.strength = np.ones(ids.size, f32)

    def _run(self, program: lanes.Program, state: list[np.ndarray], *inputs: object) -> list[np.ndarray]:
        results = lanes.to_numpy(program)(state, self.model.constants, *inputs)
        return [np.broadcast_to(result, self.wait.shape) for result in results]

    def step(self, arriving: np.ndarray, event: np.ndarray, current: np.ndarray) -> Spikes:
        equations, excitable = self.equations, self.wait == 0
        synapses = arriving.astype(f32) * self.model.synapse_scale
        updated = self._run(equations.update, self.state, synapses, current, next(self.noise))
        state = [
            np.where(excitable, new, old) if is_held else new
            for new, old, is_held in zip(updated, self.state, equations.held, strict=True)
        ]
        fires = excitable & (self._run(equations.threshold, state)[0] | event)
        if equations.conventions.event == "forces":
            fires |= event
        fired = np.flatnonzero(fires)
        efficacy = np.ones_like(fired)
        if equations.efficacy:
            self.strength = np.where(fires, self._run(equations.efficacy, state)[0], 0)
            efficacy = np.rint(np.clip(self.strength[fired], 0, 1) * _FULL_EFFICACY).astype(int)

        reset = self._run(equations.reset, state)
        self.state = [np.where(fires, after, before) for after, before in zip(reset, state, strict=True)]
        self.wait = np.where(fires, self.model.refractory, np.maximum(self.wait - 1, 0))
        return fired, efficacy


CELLS: dict[str, type[Malecns | Shiu]] = {"malecns": Malecns, "shiu": Shiu}


def steps(
    cns: Connectome, request: Request, trial: int
) -> Iterator[tuple[np.ndarray, np.ndarray, list[np.ndarray]]]:
    """Yield, after each step, what `Spikes` holds, and each variable of every cell.

    It goes on past the trial's end, without input, and with the cells silenced that were so at the end.
    """
    stimulated = np.zeros(cns.n_neurons, bool)
    for stimulus in request.stimuli:
        stimulated[cns.indices(stimulus.ids)] |= isinstance(stimulus, Poisson | Events)
    cells: Malecns | Shiu | Traced
    if request.definition:
        cells = Traced(request.on(cns).neuron, cns.ids, trial, request.seed)
    else:
        cells = CELLS[request.model](request.parameters, stimulated)
    graded = None
    if request.graded:
        full_efficacy = _FULL_EFFICACY if request.neuron.equations.efficacy else 1
        request = request.on(cns)
        graded = GradedCells(
            cns, request._network, request.lights, request.parameters, request.steps, full_efficacy
        )
    in_flight = deque([np.zeros((0, 2), np.int64)] * request.parameters.delay_steps)

    for step, (event, current, silenced) in enumerate(_stimulation(cns, request, trial)):
        arriving = np.zeros(cns.n_neurons, np.int32)
        for source, efficacy in in_flight.popleft().tolist():
            row = slice(cns.row_starts[source], cns.row_starts[source + 1])
            arriving[cns.targets[row]] += cns.signs[source] * cns.counts[row] * efficacy
        with np.errstate(all="ignore"):
            sustained = graded.synapses(step, silenced) if graded else 0
            fired, efficacies = cells.step(arriving + sustained, event, current)
        # The spiking model also steps the graded cells, and what it makes of them is dropped.
        is_graded, state = graded.is_graded if graded else np.zeros(cns.n_neurons, bool), cells.state
        fired, efficacies = fired[~is_graded[fired]], efficacies[~is_graded[fired]]
        if (
            isinstance(cells, Traced)
            and not (finite := np.isfinite([*state, cells.strength]) | is_graded).all()
        ):
            raise request.diverged(cns.ids[finite.all(axis=0).argmin()], trial, step)
        if graded:
            graded.step(trial, step, arriving, current)
            state = [np.where(is_graded, 0, variable) for variable in state]
            state[request.voltage_variable][is_graded] = graded.v
        in_flight.append(np.stack([fired, efficacies], axis=1)[~silenced[fired]])
        yield fired, efficacies, state


def _stimulation(cns: Connectome, request: Request, trial: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield, for each step, which cells have an event, their currents, and which are silenced."""
    given = [(stimulus, cns.indices(stimulus.ids)) for stimulus in request.stimuli]
    events = [(stimulus, cells) for stimulus, cells in given if isinstance(stimulus, Events)]
    courses = [
        (stimulus, cells, request.span(stimulus), request.pulses(stimulus))
        for stimulus, cells in given
        if isinstance(stimulus, Poisson | Current)
    ]
    silences = [(cells, request.span(stimulus)) for stimulus, cells in given if isinstance(stimulus, Silence)]
    drawing = (cells for stimulus, cells in given if isinstance(stimulus, Poisson))
    driven = np.unique(np.concatenate([np.zeros(0, np.int64), *drawing]))
    words = _words(cns.ids[driven], trial, request.seed)

    for step in range(request.steps):
        event, silenced = np.zeros((2, cns.n_neurons), bool)
        hz, mv = np.zeros((2, cns.n_neurons))
        for stimulus, cells in events:
            event[cells[stimulus.steps == step]] = True
        for course, cells, span, (pulses, length) in courses:
            if span.start <= step < span.stop and (step - span.start) % pulses.step < length:
                amounts = course.table[(step - span.start) // span.step]
                np.add.at(hz if isinstance(course, Poisson) else mv, cells, amounts)
        for cells, span in silences:
            silenced[cells] |= span.start <= step < span.stop

        probability = hz[driven] * (request.parameters.dt_ms / 1000)
        event[driven] |= next(words) < np.floor(probability * 2**32)
        yield event, mv, silenced
    silenced = silenced & ~request._are_graded(cns.ids)
    yield from itertools.repeat((np.zeros(cns.n_neurons, bool), np.zeros(cns.n_neurons), silenced))


def _noise(ids: np.ndarray, trial: int, seed: int) -> Iterator[np.ndarray]:
    """Yield, for each step, the sum of four random digits of base 16 for each cell, centred and scaled."""
    for counter in itertools.count(2**31):
        words = rng.philox((*rng.halves(ids), counter, trial), rng.halves(seed))
        for step in range(8):
            half = words[step // 4 * 2 + step % 2] >> 16 * (step // 2 % 2)
            digits = sum(half >> shift & 15 for shift in (0, 4, 8, 12))
            yield (np.asarray(digits, f32) - 30) * f32(1 / np.sqrt(85))


def _words(ids: np.ndarray, trial: int, seed: int) -> Iterator[np.ndarray]:
    """Yield, for each step, a random word for each cell: word `step % 4` at the counter `step // 4`."""
    for first in itertools.count(0, _COUNTERS_AT_ONCE):
        counters = first + np.arange(_COUNTERS_AT_ONCE)[:, None]
        words = rng.philox((*rng.halves(ids), counters, trial), rng.halves(seed))
        for counter in range(_COUNTERS_AT_ONCE):
            yield from (word[counter] for word in words)
