"""How a file was understood."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np


class Topic(NamedTuple):
    """One topic of a bag.

    Attributes:
        name: The topic's name.
        type: Its message type.
        messages: The number of its messages.
        holds: "cloud", "trajectory", or None if it can be read as neither.
    """

    name: str
    type: str
    messages: int
    holds: str | None


@dataclass(frozen=True, repr=False)
class Info:
    """How a file was understood, as `rig.info` returns it. What does not apply to it is None or empty.

    Attributes:
        path: The file or folder.
        kind: "cloud", "trajectory", "transform" or "bag".
        format: The file's format, in words.
        topic: The topic that was read.
        frame: The points' frame. For poses and transforms, the frame that they take points from.
        parent_frame: The frame that they take points into.
        scans: The number of scans read.
        points: The number of points kept.
        dropped_points: The number that were not finite, lay at (0, 0, 0), or had no time.
        poses: The number of poses kept.
        fields: The names of the fields or columns. For a transform, its entry.
        time_field: The field, column or file that gave the times.
        time_unit: The unit that they were read in.
        time_base: What they count from: "absolute", "scan", "first" or "last".
        time_reason: Why that unit and base were chosen.
        time_problem: The error that reading the cloud's times would raise.
        span_s: The first and the last time, in seconds.
        extent_m: The smallest and the largest x, y and z, in metres.
        quaternion_order: "xyzw" or "wxyz".
        quaternion_reason: Why that order was chosen.
        transform: The rows of the 4 x 4 transform. For a trajectory, of its mount.
        topics: A bag's topics.
        notes: Things to check, in words.
    """

    path: str
    kind: str
    format: str
    topic: str | None = None
    frame: str | None = None
    parent_frame: str | None = None
    scans: int | None = None
    points: int | None = None
    dropped_points: int | None = None
    poses: int | None = None
    fields: tuple[str, ...] = ()
    time_field: str | None = None
    time_unit: str | None = None
    time_base: str | None = None
    time_reason: str | None = None
    time_problem: str | None = None
    span_s: tuple[float, float] | None = None
    extent_m: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    quaternion_order: str | None = None
    quaternion_reason: str | None = None
    transform: tuple[tuple[float, ...], ...] | None = None
    topics: tuple[Topic, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return f"Info({', '.join(f'{k}={v!r}' for k, v in values.items() if v not in (None, ()))})"


def extent_of(points: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return tuple(float(axis.min()) for axis in points.T), tuple(float(axis.max()) for axis in points.T)


def rows_of(matrix: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix.tolist()))
