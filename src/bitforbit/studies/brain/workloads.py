"""The benchmark's two loads: Poisson input to the `malecns` model with its default parameters."""

from dataclasses import dataclass

import numpy as np

from bitforbit.brain import Connectome, Parameters, Poisson
from bitforbit.core import rng
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div

PARAMETERS = Parameters()
_WORDS_AT_ONCE = 1 << 17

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
        fours, key = np.arange(ceil_div(steps, 4)), rng.halves(self.seed)
        found, together = [], max(1, _WORDS_AT_ONCE // steps)
        for first in range(0, self.ids.size, together):
            ids = self.ids[first : first + together, None]
            words = np.stack(rng.philox((*rng.halves(ids), fours, 0), key), axis=2).reshape(len(ids), -1)
            places, its_steps = np.nonzero(words[:, :steps].astype(np.int64) < self.limit)
            found.append((its_steps, first + places))
        its_steps, places = np.concatenate(found, axis=1)
        return its_steps, places


def load_on(cns: Connectome, name: str, seed: int) -> Load:
    condition, most, hz = RECIPES[name]
    try:
        return Load(name, cns.select(condition)[:most], hz, seed)
    except Error as error:
        raise Error(
            f"The {name} load stimulates {condition}. {error} Choose another load or connectome."
        ) from None
