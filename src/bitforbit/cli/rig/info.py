"""The command `bitforbit rig info`."""

import inspect
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit.cli import console, options
from bitforbit.cli.rig import options as reader
from bitforbit.core.text import counted

if TYPE_CHECKING:
    from bitforbit.rig.io import Info


def command(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A cloud, folder, bag, trajectory or transform.")
    ],
    kind: Annotated[
        str | None, options.option("--kind", "KIND", "cloud, trajectory or transform; found if left out.")
    ] = None,
    topic: reader.Topic = None,
    frame_id: reader.FrameId = None,
    columns: reader.Columns = None,
    time_field: reader.TimeField = None,
    time_unit: reader.TimeUnit = None,
    time_base: reader.TimeBase = None,
    scan_time_s: reader.ScanTime = None,
    times_file: reader.TimesFile = None,
    stamp_unit: reader.StampUnit = None,
    recorded_time: Annotated[bool, reader.recorded("--recorded-time")] = False,
    utc_offset_h: reader.UtcOffset = 0.0,
    start_s: reader.Start = None,
    stop_s: reader.Stop = None,
    every: reader.Every = 1,
    quaternion_order: reader.QuaternionOrder = None,
    angle_unit: reader.AngleUnit = None,
    mount: reader.Mount = None,
    mount_entry: reader.Entry = None,
    mount_inverse: reader.MountInverse = None,
    entry: reader.Entry = None,
    inverse: Annotated[bool, options.option("--inverse", None, "Invert a transform.")] = False,
    allow_coarse: reader.AllowCoarse = False,
    as_json: console.Json = False,
) -> None:
    """Show how a file is understood: its fields, times, extent and conventions, or a bag's topics."""
    parameters, defaults = dict(locals()), inspect.signature(command).parameters
    from bitforbit.rig import io

    del parameters["path"], parameters["as_json"]
    chosen = {name: value for name, value in parameters.items() if value != defaults[name].default}
    with console.progress_bar() as progress:
        found = io.info(path, progress=progress, **chosen)
    if as_json:
        console.print_json(as_dict(found))
    else:
        _show(found)


def as_dict(found: "Info") -> dict[str, object]:
    return asdict(found) | {"topics": [topic._asdict() for topic in found.topics]}


def summary(found: "Info") -> str:
    """Describe an input in one line, for a report."""
    counts = {"scan": found.scans, "point": found.points, "pose": found.poses}
    parts = [found.format, *(counted(n, noun) for noun, n in counts.items() if n)]
    parts += [f"times: {_times(found)}"] if found.time_base else []
    parts += [f"quaternions {found.quaternion_order}"] if found.quaternion_order else []
    parts += [f"entry {found.fields[0]}"] if found.kind == "transform" and found.fields else []
    return f"{' '.join(filter(None, [found.path, found.topic]))} ({'; '.join(parts)})"


def _times(found: "Info") -> str | None:
    if found.time_base is None:
        return None
    bases = {
        "absolute": "absolute",
        "scan": "from the scan's time" if found.time_field else "that of each scan",
        "first": "with each scan's first point at the scan's time",
        "last": "with each scan's last point at the scan's time",
    }
    return ", ".join(
        filter(None, [found.time_field, found.time_unit and f"in {found.time_unit}", bases[found.time_base]])
    )


def _show(found: "Info") -> None:
    facts: dict[str, object] = {
        "kind": found.kind,
        "format": found.format,
        "topic": found.topic,
        "frame": found.frame,
        "parent frame": found.parent_frame,
        "scans": found.scans,
        "points": found.points,
        "dropped points": found.dropped_points,
        "poses": found.poses,
        "entry" if found.kind == "transform" else "fields": " ".join(found.fields) or None,
        "times": "not usable; see the note" if found.time_problem else _times(found),
        "because": found.time_reason,
    }
    if found.span_s:
        first, last = found.span_s
        facts["span"] = f"{first:.6f} to {last:.6f} s, which is {last - first:,.3f} s"
    if found.extent_m:
        facts |= {axis: f"{a:.3f} to {b:.3f} m" for axis, a, b in zip("xyz", *found.extent_m, strict=True)}
    if found.quaternion_order:
        facts["quaternions"] = f"{found.quaternion_order}, because {found.quaternion_reason}"
    for index, row in enumerate(found.transform or ()):
        label = " " * index or ("mount" if found.kind == "trajectory" else "transform")
        facts[label] = " ".join(f"{round(value, 9) + 0.0:13.9f}" for value in row)
    console.facts({name: value for name, value in facts.items() if value is not None})
    if found.kind == "bag":
        console.say()
        console.table(["topic", "type", "messages", "holds"], found.topics)
    notes = [*filter(None, [found.time_problem]), *found.notes]
    if notes:
        console.say()
    for note in notes:
        console.say(f"Note: {note}")
