"""The transforms that JSON, YAML and lists of numbers hold."""

import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry import se3
from bitforbit.rig.io import rotations as angles
from bitforbit.rig.io import text
from bitforbit.rig.io.errors import optional

OURS = "T_source_target"
FORMS = "Give a 4 x 4 or a 3 x 4, 'x y z roll pitch yaw deg' (or rad), or 'x y z qx qy qz qw xyzw'."
_DEEPEST = 16


class Conventions(NamedTuple):
    angle_unit: str | None
    order: str | None


@dataclass(frozen=True)
class Entry:
    name: str
    matrix: Callable[[], np.ndarray]  # Only the chosen one has to be sound.
    frame: str | None = None
    parent_frame: str | None = None


def from_numbers(name: str, values: list[float], where: str, said: Conventions) -> Entry:
    where = f"{where}: {name}" if name else where

    def matrix() -> np.ndarray:
        row = np.array([values], np.float64)
        if not np.isfinite(row).all():
            raise Error(f"{where} holds NaN or infinity. Give finite numbers.")
        if len(values) in (12, 16):
            found = se3.rigid(row.reshape(-1, 4), where)
            return se3.inverted(found) if name == "T_target_source" else found
        if len(values) == 6:
            if said.angle_unit is None and row[:, 3:].any():
                raise Error(
                    f"{where} does not say what unit roll, pitch and yaw have. Write deg or rad after the "
                    "numbers (or give load_transform's angle_unit= in Python)."
                )
            return angles.from_euler(row[:, 3:], said.angle_unit or "rad", row[:, :3])[0]
        if len(values) == 7:
            angles.check_lengths(row[:, 3:], lambda _: where)
            if said.order is None:
                raise Error(
                    f"{where} does not say where its quaternion has w. Write xyzw or wxyz after the numbers "
                    "(or give load_transform's quaternion_order= in Python)."
                )
            return angles.from_quaternions(row[:, 3:], said.order, row[:, :3])[0]
        raise Error(f"{where} has {len(values)} numbers. {FORMS}")

    return Entry(name, matrix)


def device(name: str, values: list[float], where: str) -> Entry:
    """OpenCalib's roll, pitch and yaw in degrees, then x, y and z."""
    if len(values) != 6:
        raise Error(f"{where}: device {name[:40]} has {len(values)} numbers. Give six.")
    return from_numbers(name, values[3:] + values[:3], where, Conventions("deg", None))


def in_json(content: str, where: str, said: Conventions) -> list[Entry]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Error(f"{where} is not valid JSON ({error}). Correct it.") from None
    return list(_walk(document, (), where, said, set()))


def in_yaml(content: str, where: str, said: Conventions) -> list[Entry]:
    yaml = optional("ruamel.yaml", f"{where} is YAML, and")
    content = re.sub(r"\A%YAML:.*|!!opencv-matrix", "", content)  # OpenCV's dialect
    try:
        with warnings.catch_warnings(action="ignore"):
            document = yaml.YAML(typ="safe", pure=True).load(content)
    except Exception as error:  # Its constructors let through whatever a bad scalar or tag causes.
        cause = " ".join(str(error).split())[:300]
        raise Error(f"{where} is not valid YAML ({cause}). Correct it.") from None
    return list(_walk(document, (), where, said, set()))


def _row(node: Any) -> list[float] | None:
    if not isinstance(node, list) or len(node) > 16:
        return None
    if all(isinstance(each, float) or (type(each) in (int, str) and _is_number(each)) for each in node):
        return [float(str(each)) for each in node]
    return None


def _is_number(value: int | str) -> bool:
    if isinstance(value, int):
        return abs(value) < 10**40
    return "," not in value and bool(text.NUMBER.fullmatch(value))


def _matrix(node: Any) -> list[float] | None:
    if isinstance(node, list) and len(node) in (3, 4):
        rows = [row for each in node if (row := _row(each)) and len(row) == 4]
        return [value for row in rows for value in row] if len(rows) == len(node) else None
    row = _row(node)
    return row if row and len(row) in (12, 16) else None


def _halves(node: dict[Any, Any]) -> tuple[Any, Any]:
    place = node.get("translation", node.get("position"))
    return place, node.get("rotation", node.get("orientation", node.get("quaternion")))


def _broken(name: str, where: str) -> Entry:
    """It stays among the entries, so that another is never taken in its place."""

    def matrix() -> np.ndarray:
        raise Error(
            f"{where}{f': {name}' if name else ''} has a translation and a rotation with a value that is "
            "missing or no number. Give x, y and z, and a quaternion's x, y, z and w."
        )

    return Entry(name, matrix)


def _parts(node: dict[Any, Any], said: Conventions) -> tuple[list[float], Conventions] | None:
    """A translation beside a quaternion, as ROS prints them, or x, y and z beside roll, pitch and yaw."""

    def named(part: Any, keys: Any) -> list[float] | None:
        return _row([part.get(key) for key in keys]) if isinstance(part, dict) else None

    if values := named(node, [*"xyz", "qx", "qy", "qz", "qw"]):
        return values, Conventions(None, "xyzw")
    if values := named(node, [*"xyz", "roll", "pitch", "yaw"]):
        return values, said
    place, turn = _halves(node)
    if not (values := named(place, "xyz") or _row(place)) or len(values) != 3:
        return None
    if q := named(turn, "xyzw"):
        return values + q, Conventions(None, "xyzw")
    return (values + q, said) if (q := _row(turn)) and len(q) == 4 else None


def _walk(node: Any, keys: tuple[str, ...], where: str, said: Conventions, seen: set[int]) -> Iterator[Entry]:
    # YAML's aliases can make a small file into an endless tree.
    if not isinstance(node, dict | list) or len(keys) > _DEEPEST or id(node) in seen:
        return
    name = ".".join(keys).removesuffix(".data")
    if values := _matrix(node) or (not keys and _row(node)):
        yield from_numbers(name, values, where, said)
        return
    if isinstance(node, dict) and (parts := _parts(node, said)):
        yield from_numbers(name, parts[0], where, parts[1])
        return
    if isinstance(node, dict) and all(isinstance(each, dict | list) for each in _halves(node)):
        yield _broken(name, where)
        return
    seen.add(id(node))
    frames = (
        [node.get(key) for key in ("sensor_name", "target_sensor_name")] if isinstance(node, dict) else []
    )
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        for entry in _walk(child, (*keys, str(key)), where, said, seen):
            if frames and all(isinstance(each, str) for each in frames):  # OpenCalib's
                entry = replace(entry, frame=frames[0], parent_frame=frames[1])
            yield entry
