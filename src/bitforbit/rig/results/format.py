"""The stored form of a calibration (docs/reference/formats/rig.md). Every later release must read it."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bitforbit.core.folders import Format
from bitforbit.core.jsonable import jsonable
from bitforbit.rig.geometry import se3
from bitforbit.rig.results import summary
from bitforbit.rig.results.calibration import PARAMETERS, Calibration, Deviations, Residuals
from bitforbit.rig.results.summary import Frames

FORMAT = Format("calibration", 1)


def to_document(result: Calibration, frames: Frames) -> dict[str, Any]:
    """The whole result in Python's plain types, with what most readers want first."""
    leading = {
        "direction": summary.direction(frames),
        "warnings": summary.warnings(result, frames),
        "source_frame": frames.source,
        "target_frame": frames.target,
        "T_source_target": result.transform,
        "T_target_source": se3.inverted(result.transform),
        "translation_m": result.translation_m,
        "quaternion_xyzw": result.quaternion_xyzw,
        "roll_pitch_yaw_deg": result.roll_pitch_yaw_deg,
        "offset_s": result.offset_s,
        "clock": summary.clock(result, frames),
        "converged": result.converged,
        "doubt": result.doubt,
        "unobservable": result.unobservable,
        "deviations": result.deviations._asdict(),
        "parameters": PARAMETERS,
    }
    if frames.relative_to:
        leading |= {"parent_frame": frames.parent, "T_parent_target": frames.mount(result)}
    rest = {name: value for name, value in vars(result).items() if name not in (*leading, "transform")}
    return jsonable(leading | rest | {"digest": result.digest}, float)


def from_document(fields: Mapping[str, Any]) -> Calibration:
    """Invert `to_document`. A number that is not finite may be a string, which `float` reads."""

    def matrix(name: str, *shape: int) -> np.ndarray:
        return np.array([list(map(float, row)) for row in fields[name]]).reshape(shape)

    def record(kind: Any, stored: Mapping[str, Any], **others: Any) -> Any:
        """Convert each field to its annotated type, but for the `others`."""
        types = {name: hint for name, hint in kind.__annotations__.items() if name not in others}
        return kind(**{name: hint(stored[name]) for name, hint in types.items()}, **others)

    offset_s = None if (stored := fields["deviations"]["offset_s"]) is None else float(stored)
    return record(
        Calibration,
        fields,
        transform=matrix("T_source_target", 4, 4),
        doubt=fields["doubt"],
        free_directions=matrix("free_directions", len(fields["free_directions"]), 7),
        deviations=record(Deviations, fields["deviations"], offset_s=offset_s),
        covariance=matrix("covariance", 7, 7),
        fitted=record(Residuals, fields["fitted"]),
        held_out=record(Residuals, fields["held_out"]),
        initial=matrix("initial", 4, 4),
        initial_offset_s=float(fields.get("initial_offset_s", 0.0)),  # The first release wrote neither.
        notes=tuple(map(str, fields.get("notes", ()))),
    )


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)


def as_json(value: Any, indent: str = "") -> str:
    """Write JSON with one line for each row of a matrix. Infinity is a string, which JSON can hold."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = (f"{inner}{json.dumps(key)}: {as_json(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if _is_row(value):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + as_json(row) for row in value) + f"\n{indent}]"
    non_finite = isinstance(value, float) and not math.isfinite(value)
    return f'"{json.dumps(value)}"' if non_finite else json.dumps(value)


def as_yaml(fields: Mapping[str, Any], indent: str = "") -> str:
    lines = []
    for key, value in fields.items():
        if isinstance(value, dict):
            lines.append(f"{indent}{key}:\n{as_yaml(value, indent + '  ')}")
        elif isinstance(value, list) and not _is_row(value):
            lines += [f"{indent}{key}:", *(f"{indent}  - {_inline(row)}" for row in value)]
        else:
            lines.append(f"{indent}{key}: {_inline(value)}")
    return "\n".join(lines)


def _inline(value: Any) -> str:
    """Write a value so that it reads the same under YAML 1.1 and 1.2."""
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, str):  # Unquoted, a frame named `no` or `1.0` would not be text.
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    if not isinstance(value, float):
        return json.dumps(value)
    text = repr(value).replace("inf", ".inf").replace("nan", ".nan")
    return text if "." in text else text.replace("e", ".0e")  # To YAML 1.1, 1e-05 is text.
