"""Poses from rows of numbers."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.io import pose_columns, rotations, text, timestamps
from bitforbit.rig.io.errors import listed, option, reading
from bitforbit.rig.io.options import TrajectoryOptions, reject_unused
from bitforbit.rig.io.records import Info

TIMES_FILES = ("times.txt", "timestamps.txt")


class Poses(NamedTuple):
    """Poses with their times in seconds, a function that names one in an error, and how they were read."""

    times: np.ndarray
    poses: np.ndarray
    where: Callable[[int], str]
    info: Info


def from_text(path: Path, options: TrajectoryOptions) -> Poses:
    """Reads TUM, KITTI, a time and a matrix a row, or named columns."""
    reject_unused(options, ("topic", "frame_id", "recorded_time"), f"{path}, which is no bag")
    table = text.NumberTable(path, 3)
    layout, named = _layout(table, options)
    nanoseconds = [] if layout.nanoseconds is None else [layout.nanoseconds]
    values, times, lines = table.read(
        [*layout.values, *nanoseconds], layout.time, options.utc_offset_h, len(layout.names)
    )

    def where(index: int) -> str:
        return f"{path}, line {lines[index]}"

    if (bad := ~np.isfinite(values).all(1)).any():
        raise Error(f"{where(int(bad.argmax()))}: a number is too large. Correct or remove the row.")
    if options.times_file is not None or layout.time is None:
        field, stamps = _times_beside(path, len(values), options)
    else:
        field = layout.names[layout.time]
        if nanoseconds and values[:, -1].max() < 10**9:
            parts = values[:, -1].astype(np.int64).tolist()
            times = [(whole * 10**9 + part) / 10**9 for whole, part in zip(times, parts, strict=True)]
        stamps = table.stamps(times, layout.time, field, options.time_unit, "time_unit", options.utc_offset_h)
    poses, order, reason = _poses(values[:, : len(layout.values)], layout, path, where, options)
    format_by_count = {
        "quaternion": "TUM",
        "matrix": "KITTI poses" if layout.time is None else "times and matrices",
    }
    info = Info(
        str(path),
        "trajectory",
        "named columns" if named else format_by_count[layout.form],
        fields=layout.names,
        time_field=field,
        time_unit=stamps.unit,
        time_base="absolute",
        time_reason=stamps.reason,
        quaternion_order=order,
        quaternion_reason=reason,
        notes=()
        if table.ends_in_line_break
        else (f"{where(-1)} has no line break. Check that it is whole.",),
    )
    return Poses(stamps.seconds, poses, where, info)


def _layout(table: text.NumberTable, options: TrajectoryOptions) -> tuple[pose_columns.Layout, bool]:
    """Which column is which, and whether names said so rather than the number of columns."""
    where, width = str(table.path), len(table.first_row)
    if options.columns is not None:
        names = pose_columns.names_in(options.columns)
        if len(names) != width:
            raise Error(f"{option('columns')} has {len(names)} names and {where} {width} columns. Name each.")
        return pose_columns.by_names(names, where), True
    header = max(
        table.headers(), key=lambda names: (pose_columns.count_known(names), len(names) >= width), default=[]
    )
    if pose_columns.count_known(header) < 3:
        return pose_columns.by_count(width, where), False
    try:
        layout = pose_columns.by_names(header, where)
    except Error:
        if width in (12, 13, 16, 17) and pose_columns.count_known(header) <= 4 and "z" not in header[:4]:
            # A matrix's entries have many spellings, and a wrong reading fails the test of rigidity.
            return pose_columns.by_count(width, where), False
        raise
    if len(header) < width or max(*layout.values, layout.time or 0) >= width:
        raise Error(
            f"{where} has {width} columns under the {len(header)} names {listed(header)}. Name each, there "
            f"or with {option('columns')}."
        )
    return layout, True


def _times_beside(path: Path, count: int, options: TrajectoryOptions) -> tuple[str, timestamps.Stamps]:
    beside = (path.with_name(name) for name in TIMES_FILES)
    location = options.times_file or next(filter(Path.is_file, beside), None)
    if location is None:
        raise Error(f"{path} has no times. Give a file of one time a line with {option('times_file')}.")
    with reading(location) as file:
        stamps = text.read_times(file, options.time_unit, "time_unit", options.utc_offset_h)
    if len(stamps.seconds) != count:
        raise Error(
            f"{path} has {count:,} poses and {file} has {len(stamps.seconds):,} times. Give the poses' own "
            f"times with {option('times_file')}."
        )
    return str(file), stamps


def _poses(
    values: np.ndarray,
    layout: pose_columns.Layout,
    path: Path,
    where: Callable[[int], str],
    options: TrajectoryOptions,
) -> tuple[np.ndarray, str | None, str | None]:
    """The 4 x 4 poses; and for quaternions, their order and the reason for it."""
    if layout.form != "euler":
        reject_unused(options, ["angle_unit"], f"{path}, which has no roll, pitch and yaw")
    if layout.form in ("euler", "matrix"):
        reject_unused(options, ["quaternion_order"], f"{path}, which has no quaternions")
    if layout.form == "matrix":
        bottom_row = np.broadcast_to([0.0, 0, 0, 1], (len(values), 4))
        return np.hstack([values, bottom_row]).reshape(-1, 4, 4), None, None
    positions, orientations = values[:, :3] / layout.per_metre(), values[:, 3:]
    if layout.form == "euler":
        unit = options.angle_unit or layout.angle_unit()
        if unit is None:
            raise Error(
                f"{path} does not say what unit its angles have. Give deg or rad with {option('angle_unit')}."
            )
        return rotations.from_euler(orientations, unit, positions), None, None
    rotations.check_lengths(orientations, where)
    if layout.form == "xyzw":
        order = "".join(sorted("xyzw", key=lambda axis: layout.values[3 + "xyzw".index(axis)]))
        if options.quaternion_order not in (None, order) and not options.shared_conventions:
            raise Error(
                f"{path} names its columns in the order {order}, against {option('quaternion_order')}. "
                f"Leave that out, or rename them with {option('columns')}."
            )
        return rotations.from_quaternions(orientations, "xyzw", positions), order, "the columns are named"
    order, reason = _quaternion_order(orientations, positions, path, options)
    return rotations.from_quaternions(orientations, order, positions), order, reason


def _quaternion_order(
    q: np.ndarray, positions: np.ndarray, path: Path, options: TrajectoryOptions
) -> tuple[str, str]:
    if options.quaternion_order:
        return options.quaternion_order, "it was given"
    evident = rotations.evident_order(q, positions)
    if path.suffix.lower() == ".tum":
        evident = None if evident and evident[0] != "xyzw" else ("xyzw", "the file's name ends in .tum")
    if evident is None:
        raise Error(
            f"{path} does not say whether w comes last in its quaternions, as in TUM, or first, and its "
            f"motion does not settle it. Give xyzw or wxyz with {option('quaternion_order')}."
        )
    return evident
