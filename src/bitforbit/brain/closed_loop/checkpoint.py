"""A stepped run at one moment. Every later release must read its folder; docs/formats.md describes it."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bitforbit.brain.closed_loop.scheduler import Moment
from bitforbit.brain.models import EFFECT_G, EFFECT_V, MODELS, PEAK, READY, ROWS, G, V
from bitforbit.brain.models.parameters import MAX_STEPS, Parameters
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.core.folders import Format

FORMAT = Format("checkpoint", 1)
ARRAYS = "arrays.npz"

# Spelt out, so that a change to the classes cannot change the format unnoticed.
_SETTINGS = ("connectome_digest", "model", "seed", "trial")
_CONTROLS = ("inputs", "outputs", "hz", "silenced")
_FLOATS = {"v": V, "g": G, "effect_v": EFFECT_V, "effect_g": EFFECT_G, "peak": PEAK}


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """`Simulation.resume` continues it on any device, as often as wanted."""

    connectome_digest: str
    model: str
    parameters: Parameters
    seed: int
    trial: int
    inputs: np.ndarray
    outputs: np.ndarray
    hz: np.ndarray
    silenced: np.ndarray
    _moment: Moment

    @property
    def now(self) -> int:
        """The steps taken."""
        return self._moment.step

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a folder, whole or not at all. `overwrite` replaces only an earlier checkpoint."""
        step, cells, rows, spikes = self._moment
        arrays = {name: getattr(self, name) for name in _CONTROLS}
        arrays |= {name: rows[row] for name, row in _FLOATS.items()}
        arrays |= {"cells": cells, "ready": rows[READY].view(MODELS[self.model].whole), "spikes": spikes}
        with FORMAT.writing(path, overwrite) as draft:
            np.savez_compressed(draft.folder / ARRAYS, **arrays)
            draft.body.update({name: getattr(self, name) for name in _SETTINGS})
            draft.body.update(step=step, parameters=asdict(self.parameters))
        return draft.path

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        folder = FORMAT.at(path)
        contents = FORMAT.read(folder)
        manifest.verify(folder, contents, [ARRAYS])
        body = contents.body
        try:
            with np.load(folder / ARRAYS, allow_pickle=False) as arrays:
                model, cells = MODELS[body["model"]], arrays["cells"].astype(np.int32, casting="equiv")
                rows = np.zeros((ROWS, cells.size), model.dtype)
                for name, row in _FLOATS.items():
                    np.copyto(rows[row], arrays[name], "equiv")
                rows.view(model.whole)[READY] = arrays["ready"]
                moment = Moment(body["step"], cells, rows, arrays["spikes"].astype(np.int64, casting="equiv"))
                given = {name: body[name] for name in _SETTINGS} | {name: arrays[name] for name in _CONTROLS}
            if cause := _fault(moment):
                raise ValueError(cause)
            return cls(**given, parameters=Parameters.of(body["parameters"]), _moment=moment)
        except (*manifest.MALFORMED, Error) as error:
            raise manifest.damaged(folder, f"it is incomplete or malformed ({error!r})") from error

    def __repr__(self) -> str:
        return f"Checkpoint({self.model} after {self.now:,} steps, seed {self.seed}, trial {self.trial})"


def _fault(moment: Moment) -> str | None:
    """Kernels index with these unchecked."""
    step, cells, _, spikes = moment
    if type(step) is not int or not 0 <= step <= MAX_STEPS:
        return f"the step is {step!r}"
    if cells.ndim != 1 or (np.diff(cells, prepend=-1) <= 0).any():
        return "the cells do not ascend"
    if spikes.ndim != 1 or (np.diff(spikes, prepend=-1, append=step << 32) <= 0).any():
        return "the spikes do not ascend, or lie after the step"
    return None if np.isin(spikes & 0xFFFFFFFF, cells).all() else "a spike is from a cell without a state"
