"""The result of calibrating a whole rig, and its saved folder."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitforbit import report
from bitforbit.core import versions
from bitforbit.core.folders import Format
from bitforbit.core.jsonable import jsonable
from bitforbit.rig import io
from bitforbit.rig.geometry import linalg, se3
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.io.frame_tree import FrameTree
from bitforbit.rig.results import format, urdf
from bitforbit.rig.results.calibration import Deviations

FORMAT = Format("rig", 1)
_VERTEX = np.dtype([("xyz", "<f4", 3), ("rgb", "u1", 3), ("sensor", "u1")])
_PLY_FIELDS = [
    *(f"float {axis}" for axis in "xyz"),
    *(f"uchar {n}" for n in ("red", "green", "blue", "sensor")),
]


class Pair(NamedTuple):
    """The outcome for two sensors in one scene.

    Attributes:
        scene: The scene's index.
        source: The sensor with more points.
        target: The other one.
        transform: The 4 x 4 T_source_target, or None if the clouds do not overlap.
        doubt: Why the joint solution leaves the pair out, or None if it uses it.
        unobservable: The directions that the pair leaves free.
    """

    scene: int
    source: str
    target: str
    transform: np.ndarray | None
    doubt: str | None
    unobservable: tuple[str, ...] = ()


class Loop(NamedTuple):
    """The error of going round a loop of pairs, before the joint solution spreads it.

    Attributes:
        sensors: The loop's sensors in order. Two mean one pair in two scenes.
        error_m: The distance between the loop's ends, in metres.
        error_deg: The angle between them, in degrees.
    """

    sensors: tuple[str, ...]
    error_m: float
    error_deg: float


@dataclass(frozen=True, eq=False, repr=False)
class RigCalibration:
    """The mounts of a rig's sensors, as `calibrate_all` found them. Check `converged` before you use them.

    Attributes:
        reference: The sensor in whose frame the mounts are given.
        mounts: For each other sensor that could be placed, the 4 x 4 T_reference_sensor.
        deviations: One standard deviation of each mount, along and about the reference's axes.
        doubt: Why the result should not be used, or None.
        pairs: The outcome for each pair of sensors in each scene.
        loops: The error around each independent loop of pairs that fix all six parameters.
        device: Where it ran.
    """

    reference: str
    mounts: dict[str, np.ndarray]
    deviations: dict[str, Deviations]
    doubt: str | None
    pairs: tuple[Pair, ...]
    loops: tuple[Loop, ...]
    device: str

    @property
    def converged(self) -> bool:
        """Whether every mount is fixed in every direction, and the pairs agree on it."""
        return self.doubt is None

    @property
    def digest(self) -> str:
        """A hash of the mounts and their deviations. It is the same on every device."""
        numbers = [[*mount.ravel(), *self.deviations[name][:6]] for name, mount in self.mounts.items()]
        return hashlib.sha256((np.array(numbers) + 0.0).astype("<f8").tobytes()).hexdigest()[:16]

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        scenes: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
        tree: FrameTree | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write a folder with `rig.json`, one URDF, and for each scene a merged cloud coloured by sensor.

        Args:
            path: The folder to make. It appears whole or not at all.
            scenes: What `calibrate_all` was given. Without them there are no merged clouds.
            tree: The robot's frames. If they came from a URDF, a patched copy is written too.
            overwrite: Whether to replace an earlier result there.

        Returns:
            The folder.

        Raises:
            Error: The folder holds something else or cannot be written, or the tree lacks a sensor.
        """
        notes = [f"Made by bitforbit, digest {self.digest}."]
        notes += [f"WARNING. NOT CONVERGED: do not use these mounts. {self.doubt}"] * (not self.converged)
        texts = {
            "rig.json": format.as_json(to_document(self)) + "\n",
            "rig.urdf": urdf.of_mounts(self.reference, self.mounts, notes),
        }
        with FORMAT.writing(path, overwrite) as draft:
            for name, text in texts.items():
                (draft.folder / name).write_bytes(text.encode(errors="backslashreplace"))
            if tree and tree.urdf and self.converged:
                patched = urdf.patched(tree, self.reference, self.mounts, notes)
                (draft.folder / "robot.urdf").write_bytes(patched)
            for at, scene in enumerate([scenes] if isinstance(scenes, Mapping) else scenes):
                (draft.folder / f"merged-{at}.ply").write_bytes(_merged(self, scene))
            draft.body.update(created=versions.now(), versions=versions.installed(), digest=self.digest)
        return draft.path

    def __repr__(self) -> str:
        status = "" if self.converged else ", NOT CONVERGED"
        return f"<RigCalibration of {', '.join(self.mounts)} in {self.reference}{status}, {self.digest}>"


def to_document(result: RigCalibration) -> dict[str, Any]:
    sensors = {
        name: {
            "T_reference_sensor": mount,
            "roll_pitch_yaw_deg": se3.roll_pitch_yaw_deg(mount[:3, :3]),
            "deviations": result.deviations[name]._asdict(),
        }
        for name, mount in result.mounts.items()
    }
    records = {
        "loops": [loop._asdict() for loop in result.loops],
        "pairs": [p._asdict() for p in result.pairs],
    }
    leading = {"reference": result.reference, "converged": result.converged, "doubt": result.doubt}
    return jsonable(
        leading | {"sensors": sensors} | records | {"device": result.device, "digest": result.digest}, float
    )


def _merged(result: RigCalibration, scene: Mapping[str, Any]) -> bytes:
    """Return a binary PLY of a scene's points in the reference's frame."""
    parts, comments = [], []
    for number, (name, mount) in enumerate({result.reference: np.eye(4), **result.mounts}.items()):
        if (given := scene.get(name)) is None:
            continue
        given = io.load_cloud(given, times=False) if isinstance(given, str | os.PathLike) else given
        points = (given if isinstance(given, Cloud) else Cloud(given)).points
        points = points[np.isfinite(points).all(1) & points.any(1)].astype(np.float64)
        parts.append(part := np.empty(len(points), _VERTEX))
        colour = report.COLOURS[number % len(report.COLOURS)]
        part["xyz"] = linalg.product(points, mount[:3, :3].T) + mount[:3, 3]
        part["rgb"], part["sensor"] = list(bytes.fromhex(colour[1:])), number
        comments.append(f"comment sensor {number} is {name!a}, in {colour}")
    count = sum(map(len, parts))
    header = ["ply", "format binary_little_endian 1.0", *comments, f"element vertex {count}"]
    header += [*(f"property {field}" for field in _PLY_FIELDS), "end_header", ""]
    return b"".join(["\n".join(header).encode(), *(part.tobytes() for part in parts)])
