"""What a saved calibration says. Every later release must read it; docs/formats.md describes it."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from bitforbit.core.folders import Format
from bitforbit.rig.geometry import se3
from bitforbit.rig.results import summary
from bitforbit.rig.results.calibration import PARAMETERS, Calibration, Deviations, Residuals
from bitforbit.rig.results.summary import Frames

FORMAT = Format("calibration", 1)


def document(result: Calibration, frames: Frames) -> dict[str, Any]:
    """The whole result in Python's plain types, with what most readers want first."""
    return _plain(
        {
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
            "free_directions": result.free_directions,
            "covariance": result.covariance,
            "fitted": asdict(result.fitted),
            "held_out": asdict(result.held_out),
            "gate_m": result.gate_m,
            "iterations": result.iterations,
            "initial": result.initial,
            "voxel_m": result.voxel_m,
            "source_points": result.source_points,
            "device": result.device,
            "device_description": result.device_description,
            "wall_s": result.wall_s,
            "digest": result.digest,
        }
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def calibration(fields: Mapping[str, Any]) -> Calibration:
    """The inverse of `document`. Numbers may be the words that JSON has for those that are not finite."""

    def array(name: str, rows: int, columns: int) -> np.ndarray:
        return np.array([[float(each) for each in row] for row in fields[name]]).reshape(rows, columns)

    def residuals(name: str) -> Residuals:
        each = fields[name]
        return Residuals(
            int(each["points"]), int(each["matched"]), int(each["inliers"]), float(each["rms_m"])
        )

    deviations: dict[str, Any] = {
        name: None if each is None else float(each) for name, each in fields["deviations"].items()
    }
    return Calibration(
        transform=array("T_source_target", 4, 4),
        offset_s=float(fields["offset_s"]),
        converged=bool(fields["converged"]),
        doubt=fields["doubt"],
        unobservable=tuple(fields["unobservable"]),
        free_directions=array("free_directions", len(fields["free_directions"]), 7),
        deviations=Deviations(**deviations),
        covariance=array("covariance", 7, 7),
        fitted=residuals("fitted"),
        held_out=residuals("held_out"),
        gate_m=float(fields["gate_m"]),
        iterations=int(fields["iterations"]),
        initial=array("initial", 4, 4),
        voxel_m=float(fields["voxel_m"]),
        source_points=int(fields["source_points"]),
        device=str(fields["device"]),
        device_description=str(fields["device_description"]),
        wall_s=float(fields["wall_s"]),
    )


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(each, list) for each in value)


def as_json(value: Any, indent: str = "") -> str:
    """A matrix has a row a line. JSON has no infinity, so it is a word, which Python and JavaScript read."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = (f"{inner}{json.dumps(key)}: {as_json(each, inner)}" for key, each in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if _is_row(value):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + as_json(each) for each in value) + f"\n{indent}]"
    unbounded = isinstance(value, float) and not math.isfinite(value)
    return f'"{json.dumps(value)}"' if unbounded else json.dumps(value)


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
    """Reads the same under YAML 1.1 and 1.2."""
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, str):  # Unquoted, a frame named `no` or `1.0` would not be text.
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    if not isinstance(value, float):
        return json.dumps(value)
    text = repr(value).replace("inf", ".inf").replace("nan", ".nan")
    return text if "." in text else text.replace("e", ".0e")  # To YAML 1.1, 1e-05 is text.
