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

_MAX_RANGE_M = 1000  # No LiDAR on a rig has most of its returns beyond this.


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
    """Read a cloud from PCD, PLY, KITTI .bin, NumPy, a folder of those, or a ROS bag.

    Nothing ambiguous is guessed: the error names the option that settles it. An option that does not apply to
    the format is an error too. Points that are not finite or lie at (0, 0, 0) are dropped.

    Args:
        path: The file, the folder of scans or the bag.
        topic: A bag's topic, where it has several clouds.
        frame_id: The frame to read, where sensors share a topic.
        columns: The names of a .bin's or a plain array's columns in order, with `_` for those to ignore, such
            as "x,y,z,_,time".
        times: True to require times, False to read none. By default they are read if there are any.
        time_field: The field of the points' times, or "none" to give each point its scan's time.
        time_unit: The unit of that field: "s", "ms", "us" or "ns".
        time_base: What the points' times count from: "absolute"; "scan", the scan's time; or "first" or
            "last", to put that point of each scan at the scan's time.
        scan_time_s: The time of a single scan, in seconds.
        times_file: A file of one time a line, for each scan of a folder.
        stamp_unit: The unit of the scans' times, in that file or in their names.
        utc_offset_h: The time zone of dates that name none, in hours ahead of UTC. The machine's zone is
            never used.
        recorded_time: Whether to take the times at which a bag recorded its messages, and not their stamps.
            Their delay then ends up in the offset.
        start_s: Where to start, in seconds from a bag's first message or a folder's first scan. In a single
            file it selects points.
        stop_s: Where to stop, counted in the same way.
        every: Read every nth scan.
        allow_coarse: Whether to accept world coordinates that have lost precision.
        progress: Called with a label, the work done and its total.

    Returns:
        All the scans as one cloud, with times in seconds on one clock.

    Raises:
        Error: The file is missing, damaged, too large or ambiguous.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import rig
        >>> np.save("scan.npy", [[1.0, 0.0, 0.0, 0.0], [0.0, 2.0, 0.0, 50.0]])
        >>> rig.load_cloud("scan.npy", columns="x,y,z,time", time_unit="ms", scan_time_s=7).times.tolist()
        [7.0, 7.05]
    """
    given = dict(locals())
    del given["path"], given["progress"]
    return read_cloud(path, CloudOptions(**given), progress or quiet)[0]


def read_cloud(
    location: Location, options: CloudOptions, progress: Progress = quiet, *, report_time_errors: bool = False
) -> tuple[Cloud, Info]:
    """Read a cloud and describe it. With `report_time_errors`, unusable times go into `time_problem`."""
    notes: list[str] = []
    with reading(location) as path:
        read = rosbag.read_scans if file_types.detect(path) == "bag" else scan_folders.read_scans
        scans, info = read(path, options, notes, progress)
    where = _where(info)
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
            missing = isinstance(error, point_timestamps.MissingTimes) and not options.times
            if not (missing or report_time_errors):
                raise Error(str(error)) from None
            info = replace(info, time_problem=str(error))
        else:
            times = np.concatenate(timing.seconds)
            reason = "; ".join(filter(None, [timing.reason, info.time_reason]))
            info = replace(info, time_field=timing.field, time_unit=timing.unit)
            info = replace(info, time_base=timing.base, time_reason=reason)
            notes += [timing.note] if timing.note else []
    if times is not None and (untimed := np.isnan(times)).any():
        points, times, dropped = points[~untimed], times[~untimed], dropped + int(untimed.sum())
        notes.append(f"{where}: points left out for having no time: {int(untimed.sum()):,}.")
    if options.windowed and not info.topic and (scans[0].stamp_s is None or path.is_file()):
        points, times = _crop_by_point_times(points, times, where, options)
    _check_range(points, where, options, notes)
    formats = " and ".join(dict.fromkeys(scan.format for scan in scans))
    return Cloud(points, times), replace(
        info,
        format=f"{info.format} of {formats}" if info.format else formats,
        scans=count,
        points=len(points),
        dropped_points=dropped,
        fields=scans[0].fields,
        span_s=None if times is None else (float(times.min()), float(times.max())),
        extent_m=extent_of(points),
        notes=tuple(dict.fromkeys(notes)),
    )


def read_at_rest(location: Location, options: CloudOptions, progress: Progress = quiet) -> tuple[Cloud, Info]:
    """Read a cloud that needs no times. Those that can be read are kept, since they may show motion."""
    try:
        cloud, info = read_cloud(location, replace(options, times=None), progress, report_time_errors=True)
    except Error:
        return read_cloud(location, replace(options, times=False), progress)
    notes = tuple(note for note in info.notes if note != point_timestamps.UNCORRECTED.format(_where(info)))
    return cloud, replace(info, notes=notes, time_problem=None)


def _where(info: Info) -> str:
    return f"{info.path} {info.topic}" if info.topic else info.path


def _crop_by_point_times(
    points: np.ndarray, times: np.ndarray | None, where: str, options: CloudOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `start_s` and `stop_s` to the points' own times, where the scans have none."""
    if times is None:
        raise Error(f"{where} has no scan times to choose by. Leave out {option('start_s')} and the stop.")
    if not (inside := options.within(times - times.min())).any():
        raise Error(f"{where} lasts {np.ptp(times):.3f} s. Give an earlier {option('start_s')}.")
    return points[inside], times[inside]


def _check_range(points: np.ndarray, where: str, options: CloudOptions, notes: list[str]) -> None:
    sample = points[:: max(1, len(points) // 4096)]
    median_range = float(np.quantile(np.abs(sample).max(1), 0.5, method="lower"))
    if median_range > _MAX_RANGE_M:
        if not options.allow_coarse:
            digits.check(points, where)
        notes.append(
            f"{where}: most points lie {median_range:,.0f} or more from the origin. A cloud should be in its "
            "sensor's own frame, in metres."
        )
