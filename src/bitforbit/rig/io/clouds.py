"""A cloud from a file, a folder of scans or a bag."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.io import digits, file_types, point_timestamps, rosbag, scan_folders
from bitforbit.rig.io.errors import Location, option, reading
from bitforbit.rig.io.options import CloudOptions
from bitforbit.rig.io.records import Info, extent_of

_FARTHEST_M = 1000  # No LiDAR on a rig has most of its returns beyond this.


def load_cloud(
    path: Location,
    *,
    topic: str | None = None,
    frame_id: str | None = None,
    columns: str | Sequence[str] | None = None,
    times: bool | None = None,
    time_field: str | None = None,
    time_unit: str | None = None,
    time_base: str | None = None,
    scan_time_s: float | None = None,
    times_file: Location | None = None,
    stamp_unit: str | None = None,
    utc_offset_h: float = 0.0,
    recorded_time: bool = False,
    start_s: float | None = None,
    stop_s: float | None = None,
    every: int = 1,
    allow_coarse: bool = False,
    progress: Progress | None = None,
) -> Cloud:
    """Read PCD, PLY, KITTI .bin, NumPy, a folder of those, or a bag. What is ambiguous is refused.

    topic, frame_id  which of a bag's topics, and which frame where sensors share one
    columns          the names of a .bin's or a plain array's columns, such as "x,y,z,intensity,time"
    times            True to insist on times, False to pass them over; by default, those that there are
    time_field       the field of the points' times, or "none" to give each point its scan's time
    time_unit        s, ms, us or ns
    time_base        absolute; scan, for times that count from the scan's; or first or last, to put that
                     point of each scan at the scan's time
    scan_time_s      the time of a lone scan
    times_file       one time a line, for each scan of a folder
    stamp_unit       the unit of those, or of the times in the scans' names
    utc_offset_h     the zone of dates that name none
    recorded_time    take the times at which a bag recorded its messages, not their stamps
    start_s, stop_s  the part to read, counted from the recording's start
    every            read every nth scan
    allow_coarse     accept world coordinates that have lost their digits
    """
    given = dict(locals())
    del given["path"], given["progress"]
    return read_cloud(path, CloudOptions(**given), progress or quiet)[0]


def read_cloud(
    location: Location, options: CloudOptions, progress: Progress = quiet, *, forgiving: bool = False
) -> tuple[Cloud, Info]:
    """If `forgiving`, a refusal over the points' times goes into the record, and the cloud has none."""
    notes: list[str] = []
    with reading(location) as path:
        read = rosbag.scans_in if file_types.of(path) == "bag" else scan_folders.scans_in
        scans, found = read(path, options, notes, progress)
    where = f"{path} {found.topic}" if found.topic else str(path)
    dropped, count = sum(scan.dropped for scan in scans), len(scans)
    if not (scans := [scan for scan in scans if len(scan.points)]):
        raise Error(
            f"{where} has no points, apart from {dropped:,} that are NaN or 0, 0, 0. Give other scans."
        )
    points, times = np.concatenate([scan.points for scan in scans]), None
    if options.times is not False:
        try:
            timing = point_timestamps.timing(scans, where, options)
        except Error as error:
            missing = isinstance(error, point_timestamps.NoTimes) and not options.times
            if not (missing or forgiving):
                raise Error(str(error)) from None
            found = replace(found, time_problem=str(error))
        else:
            times = np.concatenate(timing.seconds)
            reason = "; ".join(filter(None, [timing.reason, found.time_reason]))
            found = replace(
                found,
                time_field=timing.field,
                time_unit=timing.unit,
                time_base=timing.base,
                time_reason=reason,
            )
            notes += [timing.note] if timing.note else []
    if times is not None and (untimed := np.isnan(times)).any():
        points, times, dropped = points[~untimed], times[~untimed], dropped + int(untimed.sum())
        notes.append(f"{where}: points left out for having no time: {int(untimed.sum()):,}.")
    if options.windowed and not found.topic and (scans[0].stamp_s is None or path.is_file()):
        points, times = _window(points, times, where, options)
    _check_range(points, where, options, notes)
    formats = " and ".join(dict.fromkeys(scan.format for scan in scans))
    return Cloud(points, times), replace(
        found,
        format=f"{found.format} of {formats}" if found.format else formats,
        scans=count,
        points=len(points),
        dropped_points=dropped,
        fields=scans[0].fields,
        span_s=None if times is None else (float(times.min()), float(times.max())),
        extent_m=extent_of(points),
        notes=tuple(dict.fromkeys(notes)),
    )


def _window(
    points: np.ndarray, times: np.ndarray | None, where: str, options: CloudOptions
) -> tuple[np.ndarray, np.ndarray]:
    """By the points' own times, where there are no scans' times to choose by."""
    if times is None:
        raise Error(f"{where} has no scan times to choose by. Leave out {option('start_s')} and the stop.")
    if not (inside := options.within(times - times.min())).any():
        raise Error(f"{where} lasts {np.ptp(times):.3f} s. Give an earlier {option('start_s')}.")
    return points[inside], times[inside]


def _check_range(points: np.ndarray, where: str, options: CloudOptions, notes: list[str]) -> None:
    sample = points[:: max(1, len(points) // 4096)]
    typical = float(np.quantile(np.abs(sample).max(1), 0.5, method="lower"))
    if typical > _FARTHEST_M:
        if not options.allow_coarse:
            digits.check(points, where)
        notes.append(
            f"{where}: most points lie {typical:,.0f} or more from the origin. A cloud should be in its "
            "sensor's own frame, in metres."
        )
