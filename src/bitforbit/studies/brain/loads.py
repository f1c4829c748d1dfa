"""The benchmark's two loads: Poisson input to the `malecns` model with its default parameters."""

from dataclasses import dataclass

import numpy as np

from bitforbit.brain import Connectome, Parameters, Poisson
from bitforbit.core import rng
from bitforbit.core.errors import Error

PARAMETERS = Parameters()

# Which cells, how many of their lowest ids, and the rate in Hz.
RECIPES: dict[str, tuple[str, int | None, float]] = {
    "ignited": ("subclass=auditory", None, 10),
    "sparse": ("class=gustatory", 100, 100),
}


@dataclass(frozen=True, eq=False)
class Load:
    name: str
    ids: np.ndarray
    hz: float
    seed: int

    @property
    def stimulus(self) -> Poisson:
        return Poisson(self.ids, self.hz)

    @property
    def limit(self) -> int:
        """A random word below it is an event."""
        return int(self.hz * (PARAMETERS.dt_ms / 1000) * 2**32)

    def events(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The step of each event that the stimulus gives, and its cell's place in `ids`."""
        fours, key = np.arange(-(-steps // 4)), rng.halves(self.seed)
        found = []
        for cell in self.ids:
            words = np.stack(rng.philox((*rng.halves(cell), fours, 0), key), axis=1).ravel()
            found.append(np.flatnonzero(words[:steps].astype(np.int64) < self.limit))
        return np.concatenate(found), np.repeat(np.arange(len(found)), [each.size for each in found])


def load_on(cns: Connectome, name: str, seed: int) -> Load:
    condition, most, hz = RECIPES[name]
    try:
        return Load(name, cns.select(condition)[:most], hz, seed)
    except Error as error:
        raise Error(
            f"The {name} load stimulates {condition}. {error} Choose another load or connectome."
        ) from None
