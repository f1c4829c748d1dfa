"""A trajectory from a file or a bag."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry import se3
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io import digits, extrinsics, file_types, pose_tables, rosbag
from bitforbit.rig.io.errors import Location, option, reading
from bitforbit.rig.io.options import TrajectoryOptions
from bitforbit.rig.io.records import Info, extent_of, rows_of

_MAX_DISORDER_S = 1.0  # Messages arrive out of order by less; a clock that restarts goes back by more.
_MAX_REPEATS = 0.1
# Float64 holds a Unix time to 0.24 us. Poses closer in time are one pose, if they are this close in space.
_SAME_TIME_S, _SAME_POSE = 1e-6, 1e-3


def load_trajectory(
    path: Location,
    *,
    topic: str | None = None,
    frame_id: str | None = None,
    columns: str | Sequence[str] | None = None,
    times_file: Location | None = None,
    time_unit: str | None = None,
    utc_offset_h: float = 0.0,
    recorded_time: bool = False,
    quaternion_order: str | None = None,
    angle_unit: str | None = None,
    mount: Any = None,
    mount_entry: str | int | None = None,
    mount_inverse: bool | None = None,
    allow_coarse: bool = False,
) -> Trajectory:
    """Read poses from TUM, KITTI, CSV, rows of a time and a matrix, or a ROS bag.

    Nothing ambiguous is guessed: the error names the option that settles it. An option that does not apply to
    the format is an error too.

    Args:
        path: The file or the bag.
        topic: A bag's topic, where it has several with poses.
        frame_id: The frame to read, where a topic holds several. In `/tf`, the child.
        columns: The names of unnamed columns in order, with `_` for those to ignore, such as
            "time,x,y,z,qw,qx,qy,qz".
        times_file: A file of one time a line, for poses that have none; `times.txt` beside them if left out.
        time_unit: "s", "ms", "us" or "ns".
        utc_offset_h: The time zone of dates that name none, in hours ahead of UTC. The machine's zone is
            never used.
        recorded_time: Whether to take the times at which a bag recorded its messages, and not their stamps.
        quaternion_order: "xyzw" or "wxyz", where the file or the mount does not show it.
        angle_unit: "deg" or "rad", for roll, pitch and yaw in the file or the mount.
        mount: T_body_source, if the poses are those of a body that carries the source: a 4 x 4 array, or
            anything that `load_transform` reads.
        mount_entry: The key or the device, in a mount's file of several transforms; in a tree of frames,
            "body:source".
        mount_inverse: Whether the mount is written the other way round. If left out, it is taken as written,
            unless its file names its frames.
        allow_coarse: Whether to accept world coordinates that have lost precision.

    Returns:
        The poses, sorted by time.

    Raises:
        Error: The file is missing, damaged, too large or ambiguous.

    Examples:
        >>> from pathlib import Path
        >>> from bitforbit import rig
        >>> _ = Path("poses.tum").write_text("0.0 0 0 0 0 0 0 1\\n0.1 1 0 0 0 0 0 1\\n")
        >>> rig.load_trajectory("poses.tum")
        <Trajectory of 2 poses, 0.000 to 0.100 s>
    """
    given = dict(locals())
    return read_trajectory(given.pop("path"), TrajectoryOptions(**given))[0]


def read_trajectory(location: Location, options: TrajectoryOptions) -> tuple[Trajectory, Info]:
    if isinstance(options.mount, str | os.PathLike):
        options = replace(options, shared_conventions=True)
    with reading(location) as path:
        times, poses, where, info = _read_poses(path, options)
    notes = list(info.notes)
    if (bad := ~np.isfinite(poses).all((1, 2))).any():
        raise Error(f"{where(int(bad.argmax()))}: the pose is not finite. Remove it.")
    _check_rigid(poses, where)
    keep = _in_order(times, poses, where, notes)
    if len(keep) < 2:
        raise Error(f"{path} holds one pose. Give two or more, or no trajectory for a rig at rest.")
    times, poses = times[keep], poses[keep]
    if not options.allow_coarse:
        digits.check(poses[:, :3, 3], str(path))
    steps = np.diff(times)
    if steps.max() > max(1.0, 10 * np.median(steps)):
        notes.append(f"{path} has a gap of {steps.max():.3g} s after {times[steps.argmax()]:.3f} s.")
    mount = _mount(options, notes)
    return Trajectory(times, poses, mount), replace(
        info,
        poses=len(times),
        span_s=(float(times[0]), float(times[-1])),
        extent_m=extent_of(poses[:, :3, 3]),
        transform=None if mount is None else rows_of(mount),
        notes=tuple(notes),
    )


def _read_poses(path: Path, options: TrajectoryOptions) -> pose_tables.Poses:
    kind = file_types.detect(path)
    if kind == "bag":
        return rosbag.read_poses(path, options)
    if kind == "text":
        return pose_tables.from_text(path, options)
    raise Error(f"{path} is {file_types.NAMES[kind]}, not a trajectory. Give TUM, KITTI, CSV or a bag.")


def _check_rigid(poses: np.ndarray, where: Callable[[int], str]) -> None:
    try:
        se3.rigid(poses, "pose", many=True)
    except Error as error:
        row, _, problem = str(error).removeprefix("pose[").partition("] ")
        raise Error(f"{where(int(row))}: the pose {problem}") from None


def _in_order(
    times: np.ndarray, poses: np.ndarray, where: Callable[[int], str], notes: list[str]
) -> np.ndarray:
    """Return the indices of the poses to keep, in order of time."""
    behind = np.maximum.accumulate(times) - times
    if behind.max() > _MAX_DISORDER_S and (np.diff(times) > 0).any():
        row = int(np.argmax(behind > _MAX_DISORDER_S))
        raise Error(f"{where(row)}: time goes back by {behind[row]:.6g} s. Keep one run, sorted by time.")
    if behind.any():
        notes.append("The poses were sorted by time.")
    order = np.argsort(times, kind="stable")
    repeats = np.flatnonzero(np.diff(times[order]) < _SAME_TIME_S) + 1
    differing = repeats[(abs(poses[order[repeats]] - poses[order[repeats - 1]]) > _SAME_POSE).any((1, 2))]
    if len(differing) > _MAX_REPEATS * len(times):
        row = int(order[differing[0]])
        rounded = times[row] % 1 == 0
        raise Error(
            f"{where(row)}: {len(differing):,} poses share their time with others, here {times[row]:.15g} s. "
            + ("The times have lost digits: export them again." if rounded else "Give one pose a time.")
        )
    if len(repeats):
        notes.append(f"Poses left out for repeating a time: {len(repeats):,}.")
    return np.delete(order, repeats)


def _mount(options: TrajectoryOptions, notes: list[str]) -> np.ndarray | None:
    if options.mount is None:
        if options.mount_inverse is not None or options.mount_entry is not None:
            raise Error(f"There is no mount to choose or invert. Give one with {option('mount')}.")
        return None
    if not isinstance(options.mount, str | os.PathLike):
        mount = se3.rigid(options.mount, "mount")
        return se3.inverted(mount) if options.mount_inverse else mount
    mount, info = extrinsics.read_mount(options)
    notes.extend(info.notes)
    return mount
