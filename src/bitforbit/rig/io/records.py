"""How a file was understood."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np


class Topic(NamedTuple):
    name: str
    type: str
    messages: int
    holds: str | None  # "cloud", "trajectory", or None if it cannot be read as either


@dataclass(frozen=True, repr=False)
class Info:
    """What does not apply to a kind of file is None or empty."""

    path: str
    kind: str  # cloud, trajectory, transform or bag
    format: str
    topic: str | None = None
    frame: str | None = None  # of the points; for poses and transforms, the frame that they take points from
    parent_frame: str | None = None  # the frame that they take points into
    scans: int | None = None
    points: int | None = None  # those kept
    dropped_points: int | None = None  # not finite, at (0, 0, 0), or without a time
    poses: int | None = None
    fields: tuple[str, ...] = ()
    time_field: str | None = None
    time_unit: str | None = None
    time_base: str | None = None
    time_reason: str | None = None
    time_problem: str | None = None  # why the cloud is refused where its times are needed
    span_s: tuple[float, float] | None = None
    extent_m: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # the least and the most x, y and z
    quaternion_order: str | None = None
    quaternion_reason: str | None = None
    transform: tuple[tuple[float, ...], ...] | None = None  # for a trajectory, its mount
    topics: tuple[Topic, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return f"Info({', '.join(f'{k}={v!r}' for k, v in values.items() if v not in (None, ()))})"


def extent_of(points: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return tuple(float(each.min()) for each in points.T), tuple(float(each.max()) for each in points.T)


def rows_of(matrix: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix.tolist()))
