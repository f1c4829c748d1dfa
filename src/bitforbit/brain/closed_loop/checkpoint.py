"""A closed loop's saved state. Later releases must read it; docs/reference/formats/runs.md describes it."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bitforbit.brain.closed_loop.graded import GradedSnapshot
from bitforbit.brain.closed_loop.scheduler import Snapshot
from bitforbit.brain.graded import stored as stored_graded
from bitforbit.brain.models import stored
from bitforbit.brain.models.choice import PUBLISHED
from bitforbit.brain.models.definition import Definition
from bitforbit.brain.models.parameters import MAX_STEPS, Parameters
from bitforbit.brain.models.stepping import FULL_EFFICACY, PEAK, PSP_G, PSP_V, REFRACTORY_END, VARIABLES
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.core.folders import Format

FORMAT = Format("checkpoint", 2)
ARRAYS = "arrays.npz"

# Spelt out, so that a change to the classes cannot change the format unnoticed.
_SETTINGS = ("connectome_digest", "model", "seed", "trial")
_CONTROLS = ("inputs", "outputs", "hz", "silenced")
_SINCE_VERSION_2 = ("injected", "mv", "probed")
_GRADED = "state_"  # before the name of each array of a `GradedSnapshot`
_FLOATS = {"effect_v": PSP_V, "effect_g": PSP_G, "peak": PEAK}


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """The state of a `Simulation`, which `Simulation.resume` continues on any device, any number of times.

    Attributes:
        connectome_digest: The digest of the wiring that it needs.
        model: The neuron model's name.
        parameters: Those of "malecns" or "shiu". Under other models only its step and delay hold.
        seed: The seed of the random input.
        trial: The number of the trial whose random input is used.
        inputs: The ids that can be given a rate.
        outputs: The ids whose spikes are counted.
        hz: Each input's current rate, in Hz.
        silenced: The ids that are currently silenced.
        injected: The ids that can be given a current.
        mv: The current of each, in mV.
        probed: The ids whose v is at hand after each call.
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
    injected: np.ndarray
    mv: np.ndarray
    probed: np.ndarray
    _definition: Definition | None
    _snapshot: Snapshot
    _graded: GradedSnapshot | None = None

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
        step, cells, rows, spikes, efficacies = self._snapshot
        arrays = {name: getattr(self, name) for name in (*_CONTROLS, *_SINCE_VERSION_2)}
        arrays |= {name: rows[row] for name, row in _FLOATS.items()}
        arrays |= {"cells": cells, "ready": rows[REFRACTORY_END].view(f"i{rows.itemsize}"), "spikes": spikes}
        arrays |= {} if efficacies is None else {"efficacies": efficacies}
        if self._definition:
            arrays["variables"], model = (
                rows[VARIABLES:],
                {"definition": stored.encoded(self._definition, arrays)},
            )
        else:
            (arrays["v"], arrays["g"]), model = rows[VARIABLES:], {"parameters": asdict(self.parameters)}
        if self._graded:
            arrays |= {_GRADED + name: array for name, array in self._graded.arrays.items()}
            model["graded"] = stored_graded.encoded(self._graded.network, (), arrays)["graded"]
        with FORMAT.writing(path, overwrite) as draft:
            np.savez_compressed(draft.folder / ARRAYS, **arrays)
            draft.body.update({name: getattr(self, name) for name in _SETTINGS})
            draft.body.update(model, step=step)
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
                name, cells = body["model"], arrays["cells"].astype(np.int32, casting="equiv")
                definition = None if name in PUBLISHED else stored.decoded(name, body["definition"], arrays)
                variables = arrays["variables"] if definition else np.stack([arrays["v"], arrays["g"]])
                dtype = np.float32 if definition else PUBLISHED[name]._conventions.dtype
                rows = np.zeros((VARIABLES + len(variables), cells.size), dtype)
                np.copyto(rows[VARIABLES:], variables, "equiv")
                for name, row in _FLOATS.items():
                    np.copyto(rows[row], arrays[name], "equiv")
                rows.view(f"i{rows.itemsize}")[REFRACTORY_END] = arrays["ready"]
                spikes = arrays["spikes"].astype(np.int64, casting="equiv")
                efficacies = (
                    arrays["efficacies"].astype(np.int64, casting="equiv") if "efficacies" in arrays else None
                )
                snapshot = Snapshot(body["step"], cells, rows, spikes, efficacies)
                given = {name: body[name] for name in _SETTINGS} | {name: arrays[name] for name in _CONTROLS}
                for name in _SINCE_VERSION_2:
                    given[name] = arrays[name] if contents.format_version > 1 else np.zeros(0, np.int64)
                graded = None
                if "graded" in body:
                    state = {
                        key.removeprefix(_GRADED): arrays[key] for key in arrays if key.startswith(_GRADED)
                    }
                    graded = GradedSnapshot(stored_graded.decoded({**body, "lights": []}, arrays)[0], state)
            if cause := _inconsistency(snapshot):
                raise ValueError(cause)
            parameters = definition.clock if definition else Parameters.of(body["parameters"])
            return cls(
                **given, parameters=parameters, _definition=definition, _snapshot=snapshot, _graded=graded
            )
        except (*manifest.MALFORMED, Error) as error:
            raise manifest.damaged(folder, f"it is incomplete or malformed ({error!r})") from error

    def __repr__(self) -> str:
        return f"Checkpoint({self.model} after {self.now:,} steps, seed {self.seed}, trial {self.trial})"


def _inconsistency(snapshot: Snapshot) -> str | None:
    """What is wrong with a snapshot, if anything. Kernels use its indices without checking them."""
    step, cells, _, spikes, efficacies = snapshot
    if type(step) is not int or not 0 <= step <= MAX_STEPS:
        return f"the step is {step!r}"
    if cells.ndim != 1 or (np.diff(cells, prepend=-1) <= 0).any():
        return "the cells do not ascend"
    if spikes.ndim != 1 or (np.diff(spikes, prepend=-1, append=step << 32) <= 0).any():
        return "the spikes do not ascend, or lie after the step"
    if efficacies is not None and (
        efficacies.shape != spikes.shape or ((efficacies < 0) | (efficacies > FULL_EFFICACY)).any()
    ):
        return "the efficacies do not fit the spikes"
    return None if np.isin(spikes & 0xFFFFFFFF, cells).all() else "a spike is from a cell without a state"
