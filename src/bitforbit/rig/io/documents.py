"""Finds the transforms in JSON, YAML and lists of numbers."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core import yaml_text
from bitforbit.core.errors import Error
from bitforbit.core.yaml_text import MAX_NESTING, too_deep
from bitforbit.rig.geometry import se3
from bitforbit.rig.io import rotations, text

DEFAULT_KEY = "T_source_target"
FORMS = "Give a 4 x 4 or a 3 x 4, 'x y z roll pitch yaw deg' (or rad), or 'x y z qx qy qz qw xyzw'."
MAX_NAME_LENGTH = 1024


class Conventions(NamedTuple):
    angle_unit: str | None
    order: str | None


@dataclass(frozen=True)
class Entry:
    name: str
    matrix: Callable[[], np.ndarray]  # Lazy, since only the chosen entry has to be valid.
    frame: str | None = None
    parent_frame: str | None = None
    is_joint: bool = False  # of a tree of frames, as tf has them


def from_numbers(name: str, values: list[float], where: str, stated: Conventions) -> Entry:
    where = f"{where}: {name}" if name else where

    def matrix() -> np.ndarray:
        row = np.array([values], np.float64)
        if not np.isfinite(row).all():
            raise Error(f"{where} holds NaN or infinity. Give finite numbers.")
        if len(values) in (12, 16):
            transform = se3.rigid(row.reshape(-1, 4), where)
            return se3.inverted(transform) if name == "T_target_source" else transform
        if len(values) == 6:
            if stated.angle_unit is None and row[:, 3:].any():
                raise Error(
                    f"{where} does not say what unit roll, pitch and yaw have. Write deg or rad after the "
                    "numbers, or give it with --angle-unit (angle_unit= in Python)."
                )
            return rotations.from_euler(row[:, 3:], stated.angle_unit or "rad", row[:, :3])[0]
        if len(values) == 7:
            rotations.check_lengths(row[:, 3:], lambda _: where)
            if stated.order is None:
                raise Error(
                    f"{where} does not say where its quaternion has w. Write xyzw or wxyz after the numbers "
                    "or give it with --quaternion-order (quaternion_order= in Python). nuScenes has wxyz."
                )
            return rotations.from_quaternions(row[:, 3:], stated.order, row[:, :3])[0]
        raise Error(f"{where} has {len(values)} numbers. {FORMS}")

    return Entry(name, matrix)


def opencalib(name: str, values: list[float], where: str) -> Entry:
    """Read OpenCalib's roll, pitch and yaw in degrees, then x, y and z."""
    if len(values) != 6:
        raise Error(f"{where}: device {name[:40]} has {len(values)} numbers. Give six.")
    return from_numbers(name, values[3:] + values[:3], where, Conventions("deg", None))


def parse_json(content: str, where: str, stated: Conventions) -> list[Entry]:
    try:
        document = json.loads(content)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        raise Error(f"{where} is not valid JSON ({error}). Correct it.") from None
    return list(_walk(document, (), where, stated, set()))


def parse_yaml(content: str, where: str, stated: Conventions) -> list[Entry]:
    document = yaml_text.load(re.sub(r"\A%YAML:.*|!!opencv-matrix", "", content), where)  # OpenCV's dialect
    return list(_walk(document, (), where, stated, set()))


def _row(node: Any) -> list[float] | None:
    if not isinstance(node, list) or len(node) > 16:
        return None
    if all(isinstance(item, float) or (type(item) in (int, str) and _is_number(item)) for item in node):
        return [float(str(item)) for item in node]
    return None


def _is_number(value: int | str) -> bool:
    if isinstance(value, int):
        return abs(value) < 10**40
    return "," not in value and bool(text.NUMBER.fullmatch(value))


def _matrix(node: Any) -> list[float] | None:
    if isinstance(node, list) and len(node) in (3, 4):
        rows = [row for item in node if (row := _row(item)) and len(row) == 4]
        return [value for row in rows for value in row] if len(rows) == len(node) else None
    row = _row(node)
    return row if row and len(row) in (12, 16) else None


def _pose_parts(node: dict[Any, Any]) -> tuple[Any, Any]:
    translation = node.get("translation", node.get("position"))
    return translation, node.get("rotation", node.get("orientation", node.get("quaternion")))


def unusable(name: str, problem: str) -> Entry:
    """Make an entry that fails when it is read, so that another is never taken in its place."""

    def matrix() -> np.ndarray:
        raise Error(problem)

    return Entry(name, matrix)


def _named_parts(node: dict[Any, Any], stated: Conventions) -> tuple[list[float], Conventions] | None:
    """Read a translation beside a quaternion, as ROS prints them, or x, y, z, roll, pitch and yaw."""

    def named(part: Any, keys: Any) -> list[float] | None:
        return _row([part.get(key) for key in keys]) if isinstance(part, dict) else None

    if values := named(node, [*"xyz", "qx", "qy", "qz", "qw"]):
        return values, Conventions(None, "xyzw")
    if values := named(node, [*"xyz", "roll", "pitch", "yaw"]):
        return values, stated
    translation, rotation = _pose_parts(node)
    if not (values := named(translation, "xyz") or _row(translation)) or len(values) != 3:
        return None
    if q := named(rotation, "xyzw"):
        return values + q, Conventions(None, "xyzw")
    return (values + q, stated) if (q := _row(rotation)) and len(q) == 4 else None


def rotation_and_translation(name: str, rotation: Any, translation: Any, where: str) -> Entry:
    """Make an entry of nine numbers by rows, and three."""
    r, t = _row(rotation) or [], _row(translation) or []
    if (len(r), len(t)) != (9, 3):
        return unusable(
            name, f"{where}: its rotation and translation are not nine numbers and three. Mend them."
        )
    return from_numbers(name, [*r[:3], t[0], *r[3:6], t[1], *r[6:], t[2]], where, Conventions(None, None))


def _of_a_known_tool(
    node: dict[Any, Any], keys: tuple[str, ...], name: str, where: str, stated: Conventions
) -> Entry | None:
    """Read the layouts whose keys tell their units: FAST-LIO's, Livox's and Autoware's."""
    if "extrinsic_R" in node and "extrinsic_T" in node:
        return rotation_and_translation(name, node["extrinsic_R"], node["extrinsic_T"], where)
    if not (values := _row([node.get(key) for key in (*"xyz", "roll", "pitch", "yaw")])):
        return None
    if "lidar_configs" in keys and keys[-1] == "extrinsic_parameter":  # in millimetres and degrees
        return from_numbers(
            name, [*(mm / 1000 for mm in values[:3]), *values[3:]], where, Conventions("deg", None)
        )
    if len(keys) == 2 and keys[0].endswith("base_link"):
        unit = stated.angle_unit or ("rad" if max(map(abs, values[3:])) <= 2 * math.pi else None)
        entry = from_numbers(name, values, where, Conventions(unit, None))
        return replace(entry, frame=keys[1], parent_frame=keys[0], is_joint=True)
    return None


def _walk(
    node: Any, keys: tuple[str, ...], where: str, stated: Conventions, seen: set[int]
) -> Iterator[Entry]:
    if not isinstance(node, dict | list) or id(node) in seen:  # An alias is no second transform.
        return
    if len(keys) >= MAX_NESTING:
        raise too_deep(where)
    if len(name := ".".join(keys).removesuffix(".data")) > MAX_NAME_LENGTH:
        raise Error(f"{where} has a path of keys of over {MAX_NAME_LENGTH:,} characters. Shorten them.")
    if values := _matrix(node) or (not keys and _row(node)):
        yield from_numbers(name, values, where, stated)
        return
    if isinstance(node, dict) and (entry := _of_a_known_tool(node, keys, name, where, stated)):
        yield entry
        return
    if isinstance(node, dict) and (parts := _named_parts(node, stated)):
        yield from_numbers(name, parts[0], where, parts[1])
        return
    if isinstance(node, dict) and all(isinstance(part, dict | list) for part in _pose_parts(node)):
        yield unusable(
            name,
            f"{where}{f': {name}' if name else ''} has a translation and a rotation with a value that is "
            "missing or no number. Give x, y and z, and a quaternion's x, y, z and w.",
        )
        return
    seen.add(id(node))
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        for entry in _walk(child, (*keys, str(key)), where, stated, seen):
            yield _with_frames(entry, node) if isinstance(node, dict) else entry


def _with_frames(entry: Entry, node: dict[Any, Any]) -> Entry:
    """Add the frames that OpenCalib, or a stamped transform as Apollo keeps it, names around a transform."""
    header = node.get("header")
    parent = header.get("frame_id") if isinstance(header, dict) else None
    if isinstance(parent, str) and isinstance(child := node.get("child_frame_id"), str):
        return replace(entry, frame=child.lstrip("/"), parent_frame=parent.lstrip("/"), is_joint=True)
    frames = node.get("sensor_name"), node.get("target_sensor_name")
    named = all(isinstance(frame, str) for frame in frames)
    return replace(entry, frame=frames[0], parent_frame=frames[1]) if named else entry
