"""How a file is understood, whatever it holds."""

import inspect
import itertools
from dataclasses import fields
from pathlib import Path
from typing import Any

from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.rig.io import array_files, extrinsics, file_types, rosbag, text
from bitforbit.rig.io.clouds import read_cloud
from bitforbit.rig.io.errors import Location, check_choice, option, reading
from bitforbit.rig.io.options import CloudOptions, TrajectoryOptions
from bitforbit.rig.io.records import Info
from bitforbit.rig.io.trajectories import read_trajectory

_KEYWORDS = {
    "cloud": {each.name for each in fields(CloudOptions)},
    "trajectory": {each.name for each in fields(TrajectoryOptions)},
    "transform": set(inspect.signature(extrinsics.load_transform).parameters) - {"path_or_text"},
}


def info(
    path: Location, *, kind: str | None = None, progress: Progress | None = None, **options: Any
) -> Info:
    """Read a cloud, a trajectory or a transform with its loader's options, and say how it was understood.

    `kind` is one of those three, and is found from the file if left out. Of a bag without options, only
    the topics are listed. A cloud whose points' times would be refused is described, with that refusal as
    its `time_problem`.
    """
    check_choice("kind", kind, _KEYWORDS)
    with reading(path) as file:
        if kind is None and file_types.of(file) == "bag":
            listing = rosbag.describe(file)
            if not options:
                return listing
            kind = _kind_of_topic(listing, options)
        kind = kind or _kind(file)
    for keyword in options.keys() - _KEYWORDS[kind]:
        raise Error(f"{option(keyword)} does not apply to {file}, which is read as a {kind}. Leave it out.")
    if kind == "cloud":
        return read_cloud(file, CloudOptions(**options), progress or quiet, forgiving=True)[1]
    if kind == "trajectory":
        return read_trajectory(file, TrajectoryOptions(**options))[1]
    return extrinsics.read_transform(file, **options)[1]


def _kind_of_topic(bag: Info, options: dict[str, Any]) -> str:
    wanted = str(options.get("topic")).lstrip("/")
    held = {each.holds for each in bag.topics if each.name.lstrip("/") == wanted and each.holds}
    held = held or {each.holds for each in bag.topics if each.holds}
    return "trajectory" if held == {"trajectory"} else "cloud"


def _kind(path: Path) -> str:
    container = file_types.of(path)
    if container == "folder" and any(path.glob("calibration.*")):
        return "transform"
    if container == "npy" and array_files.shape_of(path) in ((3, 4), (4, 4)):
        return "transform"
    if container != "text":
        return "cloud"
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        return "transform"
    lines = list(itertools.islice(text.lines_of(path), 2 * text.MAX_TITLE_ROWS))
    long = [line for line in lines if len(text.NUMBER.findall(line.replace(", ", " "))) > 4]
    labelled = all(":" in line and line.lstrip(" (")[:1].isalpha() for line in long)
    return "transform" if len(long) < 2 or labelled else "trajectory"
