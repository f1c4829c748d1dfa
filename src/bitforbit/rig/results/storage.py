"""Writes a calibration's folder, whole or not at all, and reads it back."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from bitforbit.core import manifest, versions
from bitforbit.core.errors import Error
from bitforbit.rig.results import format, report, ros
from bitforbit.rig.results.calibration import Calibration, Diagnosis
from bitforbit.rig.results.summary import Frames

JSON = "calibration.json"
REPORT = "report.html"


def save(
    result: Calibration,
    path: str | os.PathLike[str],
    *,
    diagnosis: Diagnosis | None = None,
    source_frame: str = "source",
    target_frame: str = "target",
    inputs: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write JSON, YAML, the forms that ROS reads, and a report, whose plots need the `diagnosis`.

    `inputs` are labelled lines for the report. `overwrite` replaces an earlier calibration, and nothing else.
    """
    if not isinstance(result, Calibration):
        raise Error(f"result is a {type(result).__name__}. Give what rig.calibrate returned.")
    if not isinstance(diagnosis, Diagnosis | None):
        raise Error(f"diagnosis is a {type(diagnosis).__name__}. Give what rig.diagnose returned.")
    if not isinstance(inputs, Mapping | None):
        raise Error(f"inputs is a {type(inputs).__name__}. Give a mapping of labels to text.")
    frames = Frames(source_frame, target_frame)
    notes = {str(label): str(text) for label, text in (inputs or {}).items()}
    document = format.document(result, frames)
    texts = {
        JSON: format.as_json(document) + "\n",
        "calibration.yaml": format.as_yaml(document) + "\n",
        "static_transform.sh": ros.shell_script(result, frames),
        "ros1.launch": ros.ros1_launch(result, frames),
        "ros2.launch.py": ros.ros2_launch(result, frames),
        "mount.urdf": ros.urdf(result, frames),
    }
    with format.FORMAT.writing(path, overwrite) as draft:
        for name, text in texts.items():
            (draft.folder / name).write_bytes(text.encode(errors="backslashreplace"))
        (draft.folder / REPORT).write_bytes(report.page(result, frames, diagnosis, notes).html())
        draft.body.update(
            created=versions.now(), inputs=notes, versions=versions.installed(), digest=result.digest
        )
    return draft.path


def load(path: str | os.PathLike[str]) -> Calibration:
    """The calibration that `save` wrote, with the same digest."""
    place = format.FORMAT.at(path)
    if place.name == JSON and not place.is_dir():
        place = place.parent
    contents = format.FORMAT.read(place)
    manifest.verify(place, contents, [JSON])
    try:
        result = format.calibration(json.loads((place / JSON).read_bytes()))
        intact = result.digest == contents.body["digest"]
    except manifest.MALFORMED as error:
        raise manifest.damaged(place, f"{JSON} is incomplete or malformed ({error!r:.200})") from error
    if not intact:
        raise manifest.damaged(place, f"the numbers in {JSON} do not have the digest that was saved")
    return result
