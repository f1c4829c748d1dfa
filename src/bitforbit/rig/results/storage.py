"""Writes a calibration's folder, whole or not at all, and reads it back."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bitforbit.core import manifest, versions
from bitforbit.core.errors import Error
from bitforbit.report import names_only
from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io.frame_tree import FrameTree
from bitforbit.rig.results import format, report, ros
from bitforbit.rig.results.calibration import Calibration, Diagnosis
from bitforbit.rig.results.summary import Frames, rests_on_clocks

JSON = "calibration.json"
REPORT = "report.html"


def save(
    result: Calibration,
    path: str | os.PathLike[str],
    *,
    diagnosis: Diagnosis | None = None,
    source_frame: str = "source",
    target_frame: str = "target",
    tree: FrameTree | None = None,
    relative_to: str | None = None,
    trajectory: Trajectory | None = None,
    inputs: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a calibration to a folder: JSON, YAML, ROS launch files, URDF and an HTML report.

    The folder appears whole or not at all.

    Args:
        result: What `calibrate` returned.
        path: The folder to make.
        diagnosis: What `diagnose` returned. Without it the report has no plots.
        source_frame: The source's name in the outputs, where it is the parent frame.
        target_frame: The target's name, the child frame.
        tree: The robot's frames, from `load_tree`, among them those two. If they came from a URDF, a patched
            copy is written as `robot.urdf`, unless the calibration did not converge or cannot tell the mount
            from the clock offset.
        relative_to: A frame of that tree, to be the target's parent in the files for ROS.
        trajectory: Poses to keep as `trajectory.txt`, in full precision, such as those of `odometry`.
        inputs: Labelled lines for the report, such as the input files. Paths are cut to names.
        overwrite: Whether to replace an earlier calibration there. Nothing else is ever replaced.

    Returns:
        The folder.

    Raises:
        Error: The folder holds something else or cannot be written, or ROS could not carry a frame's name.

    Examples:
        >>> from bitforbit import rig
        >>> from bitforbit.studies.rig import scenes
        >>> scene = scenes.planted(10_000, at_rest=True)
        >>> result = rig.calibrate(scene.source, scene.target, initial=scene.guess())
        >>> folder = rig.save(result, "left-mount", source_frame="top", target_frame="left")
        >>> (folder / "mount.urdf").exists()
        True
    """
    if not isinstance(result, Calibration):
        raise Error(f"result is a {type(result).__name__}. Give what rig.calibrate returned.")
    if not isinstance(diagnosis, Diagnosis | None):
        raise Error(f"diagnosis is a {type(diagnosis).__name__}. Give what rig.diagnose returned.")
    if not isinstance(inputs, Mapping | None):
        raise Error(f"inputs is a {type(inputs).__name__}. Give a mapping of labels to text.")
    frames = Frames(source_frame, target_frame, tree, relative_to)
    notes = {str(label): names_only(str(text)) for label, text in (inputs or {}).items()}
    document = format.to_document(result, frames)
    texts = {
        JSON: format.as_json(document) + "\n",
        "calibration.yaml": format.as_yaml(document) + "\n",
        "static_transform.sh": ros.shell_script(result, frames),
        "ros1.launch": ros.ros1_launch(result, frames),
        "ros2.launch.py": ros.ros2_launch(result, frames),
        "mount.urdf": ros.mount_urdf(result, frames),
    }
    if trajectory is not None:
        texts["trajectory.txt"] = _as_text(trajectory)
    with format.FORMAT.writing(path, overwrite) as draft:
        for name, text in texts.items():
            (draft.folder / name).write_bytes(text.encode(errors="backslashreplace"))
        if tree and tree.urdf and result.converged and not rests_on_clocks(result):
            (draft.folder / "robot.urdf").write_bytes(ros.robot_urdf(result, frames))
        (draft.folder / REPORT).write_bytes(report.page(result, frames, diagnosis, notes).html())
        draft.body.update(
            created=versions.now(), inputs=notes, versions=versions.installed(), digest=result.digest
        )
    return draft.path


def _as_text(trajectory: Trajectory) -> str:
    poses, mount = trajectory.poses, trajectory.mount
    if mount is not None:
        poses = linalg.product(poses.reshape(-1, 4), mount).reshape(-1, 4, 4)
    rows = np.column_stack([trajectory.times, poses[:, :3].reshape(-1, 12)]).tolist()
    return "# Seconds, then the source's 3 x 4 pose by rows\n" + "".join(
        " ".join(map(repr, r)) + "\n" for r in rows
    )


def load(path: str | os.PathLike[str]) -> Calibration:
    """Read a saved calibration.

    Args:
        path: The folder that `save` wrote, or its `calibration.json`.

    Returns:
        The calibration, with the digest that it was saved with.

    Raises:
        Error: It is no saved calibration, was changed since, or needs a newer release.

    Examples:
        >>> from bitforbit import rig
        >>> from bitforbit.studies.rig import scenes
        >>> scene = scenes.planted(10_000, at_rest=True)
        >>> result = rig.calibrate(scene.source, scene.target, initial=scene.guess())
        >>> rig.load(result.save("saved-mount")).digest == result.digest
        True
    """
    folder = format.FORMAT.at(path)
    if folder.name == JSON and not folder.is_dir():
        folder = folder.parent
    contents = format.FORMAT.read(folder)
    manifest.verify(folder, contents, [JSON])
    try:
        result = format.from_document(json.loads((folder / JSON).read_bytes()))
        # The first release could save NaN, whose sign JSON loses. The manifest has vouched for the file.
        intact = result.digest == contents.body["digest"] or bool(np.isnan(result.covariance).any())
    except manifest.MALFORMED as error:
        raise manifest.damaged(folder, f"{JSON} is incomplete or malformed ({error!r:.200})") from error
    if not intact:
        raise manifest.damaged(folder, f"the numbers in {JSON} do not have the digest that was saved")
    return result
