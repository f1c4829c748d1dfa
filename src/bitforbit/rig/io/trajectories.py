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

_LATE_S = 1.0  # Messages overtake each other by less than this; a clock that restarts goes back by more.
_MAX_REPEATS = 0.1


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
    """Read TUM, KITTI, CSV, rows of a time and a matrix, or a bag's poses. What is ambiguous is refused.

    topic, frame_id   which of a bag's topics, and which child frame in it
    columns           their names in order, such as "time,x,y,z,qw,qx,qy,qz"
    times_file        one time a line, for poses that have none; times.txt beside them if left out
    time_unit         s, ms, us or ns
    utc_offset_h      the zone of dates that name none
    recorded_time     take the times at which a bag recorded its messages, not their stamps
    quaternion_order  xyzw or wxyz
    angle_unit        deg or rad
    mount             T_body_source, for a body's poses: an array, or whatever `load_transform` takes, with
                      `mount_entry` and `mount_inverse` as its `entry` and `inverse`
    allow_coarse      accept world coordinates that have lost their digits
    """
    given = dict(locals())
    return read_trajectory(given.pop("path"), TrajectoryOptions(**given))[0]


def read_trajectory(location: Location, options: TrajectoryOptions) -> tuple[Trajectory, Info]:
    with reading(location) as path:
        times, poses, where, found = _poses_in(path, options)
    notes = list(found.notes)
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
        found,
        poses=len(times),
        span_s=(float(times[0]), float(times[-1])),
        extent_m=extent_of(poses[:, :3, 3]),
        transform=None if mount is None else rows_of(mount),
        notes=tuple(notes),
    )


def _poses_in(path: Path, options: TrajectoryOptions) -> pose_tables.Poses:
    kind = file_types.of(path)
    if kind == "bag":
        return rosbag.poses_in(path, options)
    if kind == "text":
        return pose_tables.from_text(path, options)
    raise Error(f"{path} is {file_types.NAMES[kind]}, not a trajectory. Give TUM, KITTI, CSV or a bag.")


def _check_rigid(poses: np.ndarray, where: Callable[[int], str]) -> None:
    try:
        se3.rigid(poses, "pose", many=True)
    except Error as error:
        at, _, problem = str(error).removeprefix("pose[").partition("] ")
        raise Error(f"{where(int(at))}: the pose {problem}") from None


def _in_order(
    times: np.ndarray, poses: np.ndarray, where: Callable[[int], str], notes: list[str]
) -> np.ndarray:
    """The poses to keep, by rising time."""
    back = np.maximum.accumulate(times) - times
    if back.max() > _LATE_S and (np.diff(times) > 0).any():
        at = int(np.argmax(back > _LATE_S))
        raise Error(f"{where(at)}: time goes back by {back[at]:.6g} s. Keep one run, sorted by time.")
    if back.any():
        notes.append("The poses were sorted by time.")
    order = np.argsort(times, kind="stable")
    repeats = np.flatnonzero(np.diff(times[order]) == 0) + 1
    differing = repeats[(poses[order[repeats]] != poses[order[repeats - 1]]).any((1, 2))]
    if len(differing) > _MAX_REPEATS * len(times):
        at = int(order[differing[0]])
        rounded = times[at] % 1 == 0
        raise Error(
            f"{where(at)}: {len(differing):,} poses share their time with another, here {times[at]:.15g} s. "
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
    mount, found = extrinsics.read_mount(options.mount, options.mount_entry, options.mount_inverse)
    notes.extend(found.notes)
    return mount
