"""The loads that the simulator is measured on: Poisson input to `malecns`, and a living brain."""

import hashlib
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit import brain
from bitforbit.brain import Connectome, Parameters, Poisson
from bitforbit.core import rng
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div

MODEL, PARAMETERS = "malecns", Parameters()  # The baselines implement this model alone.
_WORDS_AT_ONCE, _STEPS_AT_ONCE = 1 << 17, 256

# Which cells, how many of their lowest ids, and the rate in Hz.
LOADS: dict[str, tuple[str, int | None, float]] = {
    "ignited": ("subclass=auditory", None, 10),
    "sparse": ("class=gustatory", 100, 100),
}
LIVING, EVERY_CELL = "living", "every cell"
EVERY_CELL_HZ = 1
LIVING_PARAMETERS = {"noise_mv": 1.5, "bias_mv": 4.5, "adaptation_mv": 1.5}
THRESHOLD_SPREAD_MV = 1  # Each type's threshold is up to this far from the default.


@dataclass(frozen=True, eq=False)
class Load:
    """Poisson input at one rate to some cells; or, under a model with noise, no input."""

    name: str
    ids: np.ndarray
    hz: float
    seed: int
    lif: brain.LIF | None = None

    @property
    def model(self) -> str:
        return "lif" if self.lif else MODEL

    @property
    def stimulus(self) -> Poisson:
        return Poisson(self.ids, self.hz)

    @property
    def threshold(self) -> int:
        """A random 32-bit word below this threshold is an input event."""
        return int(self.hz * (PARAMETERS.dt_ms / 1000) * 2**32)

    def simulate(self, cns: Connectome, duration_ms: float, model: Any = None, **options: Any) -> brain.Run:
        """Our simulator's run of this load."""
        stimuli, model = [] if self.lif else [self.stimulus], model or self.lif or MODEL
        return brain.simulate(cns, stimuli, duration_ms, model=model, seed=self.seed, **options)

    def events(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The step of each event that the stimulus gives, and its cell's position in `ids`."""
        counters, key = np.arange(ceil_div(steps, 4)), rng.halves(self.seed)
        chunks, cells_at_once = [], max(1, _WORDS_AT_ONCE // steps)
        for first in range(0, self.ids.size, cells_at_once):
            ids = self.ids[first : first + cells_at_once, None]
            words = np.stack(rng.philox((*rng.halves(ids), counters, 0), key), axis=2).reshape(len(ids), -1)
            positions, event_steps = np.nonzero(words[:, :steps].astype(np.int64) < self.threshold)
            chunks.append((event_steps, first + positions))
        event_steps, positions = np.concatenate(chunks, axis=1)
        return event_steps, positions


def steps_of(duration_ms: float) -> int:
    if not (steps := PARAMETERS.steps(duration_ms, "duration_ms")):
        raise Error(f"duration_ms is 0. Give at least one step, {PARAMETERS.dt_ms:g} ms.")
    return steps


def describe(cns: Connectome) -> dict[str, Any]:
    return {"name": cns.name, "neurons": cns.n_neurons, "edges": cns.n_edges, "digest": cns.digest}


def thresholds_by_type(cns: Connectome) -> np.ndarray:
    """Arbitrary, but the same for a type on every machine."""
    codes, types = cns.neurons["type"].factorize(use_na_sentinel=False)
    shares = np.array([zlib.crc32(str(name).encode()) for name in types]) / 2**31 - 1
    return PARAMETERS.threshold_mv + THRESHOLD_SPREAD_MV * shares[codes]


def load_on(cns: Connectome, name: str, seed: int) -> Load:
    if name == LIVING:
        return Load(
            name, cns.ids[:0], 0, seed, brain.LIF(**LIVING_PARAMETERS, threshold_mv=thresholds_by_type(cns))
        )
    if name == EVERY_CELL:
        return Load(name, cns.ids, EVERY_CELL_HZ, seed)
    condition, count, hz = LOADS[name]
    try:
        return Load(name, cns.select(condition)[:count], hz, seed)
    except Error as error:
        remedy = "Choose another load or connectome."
        raise Error(f"The {name} load stimulates {condition}. {error} {remedy}") from None


@dataclass(frozen=True, eq=False)
class Spikes:
    """A baseline's spikes."""

    starts: np.ndarray  # [step, and one more] int64: where its cells begin
    cells: np.ndarray  # indices, in any order within a step

    def digest(self, ids: np.ndarray) -> str:
        """What `Run.digest` is for one trial with these spikes."""
        digest = hashlib.sha256()
        for first in range(0, self.starts.size - 1, _STEPS_AT_ONCE):
            starts = self.starts[first : first + _STEPS_AT_ONCE + 1]
            steps = first + np.repeat(np.arange(starts.size - 1), np.diff(starts))
            keys = np.sort(steps << 32 | self.cells[starts[0] : starts[-1]])
            rows = np.zeros((steps.size, 3), "<i8")
            rows[:, 1], rows[:, 2] = steps, ids[keys & 0xFFFFFFFF]
            digest.update(rows.tobytes())
        return digest.hexdigest()
