"""Options of the rig's readers. Each flag is named after its parameter, so one serves several inputs."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _value(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def recorded(flag: str) -> Any:
    return typer.Option(flag, help="Take a bag's times of recording, not the messages' stamps.")


Topic = Annotated[str | None, _value("NAME", "The bag's topic to read, where several would fit.")]
FrameId = Annotated[str | None, _value("NAME", "Which frame to read, where a topic holds several.")]
Columns = Annotated[str | None, _value("NAMES", "Unnamed columns in order, such as x,y,z,_,time.")]
TimeField = Annotated[str | None, _value("NAME", "The field of the points' times; none to use the scans'.")]
TimeUnit = Annotated[str | None, _value("UNIT", "The unit of the points' or poses' times: s, ms, us or ns.")]
TimeBase = Annotated[
    str | None,
    _value("BASE", "What points' times count from: absolute, scan, or the scan's first or last point."),
]
ScanTime = Annotated[float | None, _value("S", "The time of a single scan, in seconds.")]
TimesFile = Annotated[Path | None, _value("FILE", "One time a line, for each scan or pose.")]
StampUnit = Annotated[
    str | None, _value("UNIT", "The unit of the scans' times, in their names or that file.")
]
UtcOffset = Annotated[float, _value("HOURS", "The zone of dates that name none; UTC if left out.")]
Start = Annotated[float | None, _value("S", "Read scans from this many seconds into the recording.")]
Stop = Annotated[float | None, _value("S", "Read scans until this many seconds into the recording.")]
Every = Annotated[int, _value("N", "Read every nth scan.")]
QuaternionOrder = Annotated[str | None, _value("ORDER", "The order of quaternions: xyzw or wxyz.")]
AngleUnit = Annotated[str | None, _value("UNIT", "deg or rad, for roll, pitch and yaw.")]
Entry = Annotated[
    str | None, _value("NAME", "In a file of several transforms: a key, a device, or parent:child.")
]
Mount = Annotated[
    str | None, _value("TRANSFORM", "For a body's trajectory: T_body_source, from the source to the body.")
]
MountInverse = Annotated[bool | None, typer.Option(help="Whether the mount is written the other way round.")]
Tree = Annotated[
    Path | None, _value("PATH", "A URDF, or a bag with /tf_static, for the guess. A URDF's copy is patched.")
]
Voxel = Annotated[
    float | None, _value("M", "The width of the smallest planes; chosen from the data if left out.")
]
AtRest = Annotated[bool, typer.Option("--at-rest", help="The rig stood still, whatever the times suggest.")]
AllowCoarse = Annotated[
    bool, typer.Option("--allow-coarse", help="Accept world coordinates that have lost precision.")
]
