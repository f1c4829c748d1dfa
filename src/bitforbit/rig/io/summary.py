"""Describes a file of any kind that the rig reads."""

import inspect
import itertools
from dataclasses import fields
from pathlib import Path
from typing import Any

from bitforbit.core.delimited import MAX_TITLE_ROWS
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.rig.io import array_files, extrinsics, file_types, ros_transforms, rosbag, text
from bitforbit.rig.io.clouds import read_cloud
from bitforbit.rig.io.errors import Location, check_choice, option, reading
from bitforbit.rig.io.options import CloudOptions, TrajectoryOptions
from bitforbit.rig.io.records import Info
from bitforbit.rig.io.trajectories import read_trajectory

_KEYWORDS = {
    "cloud": {field.name for field in fields(CloudOptions)},
    "trajectory": {field.name for field in fields(TrajectoryOptions)} - {"shared_conventions"},
    "transform": set(inspect.signature(extrinsics.load_transform).parameters) - {"path_or_text"},
}


def info(
    path: Location, *, kind: str | None = None, progress: Progress | None = None, **options: Any
) -> Info:
    """Read a cloud, a trajectory, a transform or a bag, and describe how it was understood.

    Without options, a bag's topics are listed. A cloud whose times are ambiguous is still described, with the
    error as its `time_problem`.

    Args:
        path: The file or folder.
        kind: "cloud", "trajectory" or "transform"; detected if left out.
        progress: Called with a label, the work done and its total.
        **options: Those of `load_cloud`, `load_trajectory` or `load_transform`.

    Returns:
        The format, counts, fields, extent and time span, with the time unit, time base and quaternion order
        that were chosen, and why.

    Raises:
        Error: The file cannot be read, or an option does not apply to it.

    Examples:
        >>> import numpy as np
        >>> from bitforbit import rig
        >>> np.save("points.npy", [[1.0, 0.0, 0.0], [0.0, 0.0, 0.0]])
        >>> found = rig.info("points.npy")
        >>> found.kind, found.points, found.dropped_points
        ('cloud', 1, 1)
    """
    check_choice("kind", kind, _KEYWORDS)
    with reading(path) as file:
        if kind is None and file_types.detect(file) == "bag":
            listing = rosbag.describe(file)
            if not options:
                return listing
            kind = _kind_of_topic(listing, options)
        kind = kind or _kind(file)
    for keyword in options.keys() - _KEYWORDS[kind]:
        raise Error(f"{option(keyword)} does not apply to {file}, which is read as a {kind}. Leave it out.")
    if kind == "cloud":
        return read_cloud(file, CloudOptions(**options), progress or quiet, report_time_errors=True)[1]
    if kind == "trajectory":
        return read_trajectory(file, TrajectoryOptions(**options))[1]
    return extrinsics.read_transform(file, **options)[1]


def _kind_of_topic(bag: Info, options: dict[str, Any]) -> str:
    wanted = str(options.get("topic")).lstrip("/")
    if "entry" in options:
        return "transform" if "topic" not in options else "cloud"
    kinds = {topic.holds for topic in bag.topics if topic.name.lstrip("/") == wanted and topic.holds}
    kinds = kinds or {topic.holds for topic in bag.topics if topic.holds}
    return "trajectory" if kinds == {"trajectory"} else "cloud"


def _kind(path: Path) -> str:
    container = file_types.detect(path)
    if container == "folder" and any(path.glob("calibration.*")):
        return "transform"
    if container == "npy" and array_files.shape_of(path) in ((3, 4), (4, 4)):
        return "transform"
    if container != "text":
        return "cloud"
    if file_types.inner_suffix(path) in (
        ".json",
        ".yaml",
        ".yml",
        ".urdf",
        ".xacro",
        ".launch",
        ".xml",
        ".py",
        ".sh",
    ):
        return "transform"
    lines = list(itertools.islice(text.lines_of(path), 2 * MAX_TITLE_ROWS))
    long = [line for line in lines if len(text.NUMBER.findall(line.replace(", ", " "))) > 4]
    labelled = all(":" in line and line.lstrip(" (-")[:1].isalpha() for line in long)
    labelled |= bool(ros_transforms.from_text("\n".join(long), str(path)))
    return "transform" if len(long) < 2 or labelled else "trajectory"
