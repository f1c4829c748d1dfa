"""A closed loop's saved state. Later releases must read it; docs/reference/formats/runs.md describes it."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bitforbit.brain.closed_loop.scheduler import Snapshot
from bitforbit.brain.models import MODELS, PEAK, PSP_G, PSP_V, REFRACTORY_END, ROWS, G, V
from bitforbit.brain.models.parameters import MAX_STEPS, Parameters
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.core.folders import Format

FORMAT = Format("checkpoint", 1)
ARRAYS = "arrays.npz"

# Spelt out, so that a change to the classes cannot change the format unnoticed.
_SETTINGS = ("connectome_digest", "model", "seed", "trial")
_CONTROLS = ("inputs", "outputs", "hz", "silenced")
_FLOATS = {"v": V, "g": G, "effect_v": PSP_V, "effect_g": PSP_G, "peak": PEAK}


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """The state of a `Simulation`, which `Simulation.resume` continues on any device, any number of times.

    Attributes:
        connectome_digest: The digest of the wiring that it needs.
        model: The neuron model's name.
        parameters: The neuron's parameters.
        seed: The seed of the random input.
        trial: The number of the trial whose random input is used.
        inputs: The ids that can be given a rate.
        outputs: The ids whose spikes are counted.
        hz: Each input's current rate, in Hz.
        silenced: The ids that are currently silenced.
    """

    connectome_digest: str
    model: str
    parameters: Parameters
    seed: int
    trial: int
    inputs: np.ndarray
    outputs: np.ndarray
    hz: np.ndarray
    silenced: np.ndarray
    _snapshot: Snapshot

    @property
    def now(self) -> int:
        """The number of steps taken."""
        return self._snapshot.step

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the checkpoint to a folder, whole or not at all.

        Args:
            path: The folder to create.
            overwrite: Whether to replace an earlier checkpoint there. Nothing else is ever replaced.

        Returns:
            The folder.

        Raises:
            Error: The place is taken, or cannot be written.
        """
        step, cells, rows, spikes = self._snapshot
        arrays = {name: getattr(self, name) for name in _CONTROLS}
        arrays |= {name: rows[row] for name, row in _FLOATS.items()}
        arrays |= {
            "cells": cells,
            "ready": rows[REFRACTORY_END].view(MODELS[self.model].int_dtype),
            "spikes": spikes,
        }
        with FORMAT.writing(path, overwrite) as draft:
            np.savez_compressed(draft.folder / ARRAYS, **arrays)
            draft.body.update({name: getattr(self, name) for name in _SETTINGS})
            draft.body.update(step=step, parameters=asdict(self.parameters))
        return draft.path

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """Read a saved checkpoint.

        Args:
            path: Its folder.

        Returns:
            The checkpoint.

        Raises:
            Error: The folder holds no checkpoint, or is damaged.
        """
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
                rows.view(model.int_dtype)[REFRACTORY_END] = arrays["ready"]
                snapshot = Snapshot(
                    body["step"], cells, rows, arrays["spikes"].astype(np.int64, casting="equiv")
                )
                given = {name: body[name] for name in _SETTINGS} | {name: arrays[name] for name in _CONTROLS}
            if cause := _inconsistency(snapshot):
                raise ValueError(cause)
            return cls(**given, parameters=Parameters.of(body["parameters"]), _snapshot=snapshot)
        except (*manifest.MALFORMED, Error) as error:
            raise manifest.damaged(folder, f"it is incomplete or malformed ({error!r})") from error

    def __repr__(self) -> str:
        return f"Checkpoint({self.model} after {self.now:,} steps, seed {self.seed}, trial {self.trial})"


def _inconsistency(snapshot: Snapshot) -> str | None:
    """What is wrong with a snapshot, if anything. Kernels use its indices without checking them."""
    step, cells, _, spikes = snapshot
    if type(step) is not int or not 0 <= step <= MAX_STEPS:
        return f"the step is {step!r}"
    if cells.ndim != 1 or (np.diff(cells, prepend=-1) <= 0).any():
        return "the cells do not ascend"
    if spikes.ndim != 1 or (np.diff(spikes, prepend=-1, append=step << 32) <= 0).any():
        return "the spikes do not ascend, or lie after the step"
    return None if np.isin(spikes & 0xFFFFFFFF, cells).all() else "a spike is from a cell without a state"
