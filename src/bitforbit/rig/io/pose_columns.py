"""Which of a trajectory's columns is which."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bitforbit.core.errors import Error
from bitforbit.rig.io import timestamps
from bitforbit.rig.io.errors import listed, option
from bitforbit.rig.io.rotations import ANGLE_UNIT_OF_WORD

METRES = {"m": 1, "meters": 1, "metres": 1, "cm": 100, "mm": 1000}
MATRIX = tuple(f"m{row}{column}" for row in range(3) for column in range(4))
_NUMBERED = ("q0", "q1", "q2", "q3", "q4")
_ROTATIONS = (("qx", "qy", "qz", "qw"), _NUMBERED[:4], _NUMBERED[1:], ("roll", "pitch", "yaw"))
_IGNORED = {"field", "pose", "transform", "odom", "msg", "rs", "utm", "enu", "world", "map", "unix", "epoch"}
_PATTERNS = {
    r"(?:ros|gps|utc)?(?:t|ts|time|times|stamp|stamps|timestamp|timestamps|date|datetime)|": "time",
    r"headerstamp": "stamp",
    r"(?:t|p|pr|pos|position|trans|translation)?([xyz])": r"\1",
    r"east(?:ing)?": "x",
    r"north(?:ing)?": "y",
    r"up|alt|altitude|height": "z",
    r"(?:q|quat|quaternion|ori|orientation|rot|rotation)([xyzw0-4])": r"q\1",
    r"w": "qw",
    r"(roll|pitch|yaw)": r"\1",
    r"(m[0-2][0-3])": r"\1",
}


def names_in(columns: str | Sequence[str]) -> list[str]:
    names = re.split(r"[\s,]+", columns.strip()) if isinstance(columns, str) else columns
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise Error(f"{option('columns')} is {columns!r:.80}. Give names, as in 'x,y,z,time'.")
    return list(names)


def _role(name: str) -> str | None:
    """The quantity that a column's name stands for, such as "x" for p_RS_R_x [m]."""
    units = {*timestamps.UNIT_OF_WORD, *ANGLE_UNIT_OF_WORD, *METRES}
    stem = "".join(word for word in timestamps.words(name) if word not in units and word not in _IGNORED)
    if not stem and not timestamps.unit_in(name):
        return None
    for pattern, role in _PATTERNS.items():
        if match := re.fullmatch(pattern, stem):
            return match.expand(role)
    return None


def count_known(names: Sequence[str]) -> int:
    """How many different quantities of a pose these names stand for."""
    return len({_role(name) for name in names} - {None})


@dataclass(frozen=True)
class Layout:
    """The indices of a table's columns of time and pose."""

    names: tuple[str, ...]
    time: int | None
    nanoseconds: int | None  # ROS keeps them apart from the seconds
    form: str  # xyzw, quaternion (of unknown order), euler or matrix
    values: tuple[int, ...]  # x, y, z and the rotation, or the matrix row by row

    def per_metre(self) -> list[int]:
        named = (timestamps.words(self.names[column]) for column in self.values[:3])
        return [next((METRES[word] for word in words if word in METRES), 1) for words in named]

    def angle_unit(self) -> str | None:
        named = (timestamps.words(self.names[column]) for column in self.values[3:])
        units = {next(filter(None, map(ANGLE_UNIT_OF_WORD.get, words)), None) for words in named}
        return units.pop() if len(units) == 1 else None


def by_names(names: Sequence[str], where: str) -> Layout:
    """The layout that the columns' names give."""
    columns_of: dict[str | None, list[int]] = {}
    for column, name in enumerate(names):
        columns_of.setdefault(_role(name), []).append(column)
    remedy = (
        f"Name them in order with {option('columns')}, as in 'time,x,y,z,qx,qy,qz,qw', with _ for others."
    )

    def only(role: str) -> int:
        if len(columns_of[role]) > 1:
            both = listed(repr(names[column]) for column in columns_of[role])
            raise Error(f"{where}: the columns {both} could each be {role}. {remedy}")
        return columns_of[role][0]

    clock = "stamp" if "stamp" in columns_of else "time"  # When it was measured, rather than received.
    units = [timestamps.unit_in(names[column]) for column in columns_of.get(clock, [])]
    nanoseconds = columns_of[clock].pop() if units == ["s", "ns"] else None
    time = only(clock) if clock in columns_of else None
    if columns_of.keys() >= set(MATRIX):
        return Layout(tuple(names), time, nanoseconds, "matrix", tuple(map(only, MATRIX)))
    for form, roles in zip(("xyzw", "quaternion", "quaternion", "euler"), _ROTATIONS, strict=True):
        if columns_of.keys() >= {*"xyz", *roles}:
            return Layout(tuple(names), time, nanoseconds, form, tuple(map(only, (*"xyz", *roles))))
    all_words = {word for name in names for word in timestamps.words(name)}
    if all_words & {"lat", "latitude"} and "x" not in columns_of:
        raise Error(f"{where} gives latitude and longitude. Project them to metres, as UTM does.")
    if all_words & {"heading", "azimuth"}:
        raise Error(
            f"{where} gives a heading, which may run clockwise from north. Convert it to a column yaw that "
            "turns from x towards y."
        )
    raise Error(f"{where}: the columns {listed(names, 20)} do not give a position and a rotation. {remedy}")


def by_count(width: int, where: str) -> Layout:
    """The layout of a table without names, by its number of columns."""
    if width == 8:
        return by_names(["time", *"xyz", *_NUMBERED[:4]], where)
    if width in (12, 13, 16, 17):
        return by_names(["time"] * (width % 2) + [*MATRIX] + ["_"] * (width // 16 * 4), where)
    raise Error(
        f"{where} has {width} columns without known names; TUM has 8, KITTI 12, and a time with a matrix 13 "
        f"or 17. Name them in order with {option('columns')}, as in 'time,x,y,z,roll,pitch,yaw'."
    )
