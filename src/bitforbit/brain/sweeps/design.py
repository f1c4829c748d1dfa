"""The points of a sweep, in the form in which they are stored. An array that points share is held once.

Points are numbered along the grid, with the last axis fastest. They are run and stored as conditions, in an
order that keeps those of one wiring together, since making and packing a wiring can take seconds.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.experiments.edits import Edit
from bitforbit.brain.experiments.readouts import Readouts
from bitforbit.brain.models.choice import NAMES
from bitforbit.brain.models.definition import Definition
from bitforbit.brain.request import Request
from bitforbit.brain.results import format
from bitforbit.brain.screens.conditions import Recording

Label = int | float | str


class Point(NamedTuple):
    request: dict[str, Any]  # encoded, with its arrays named by their contents
    wiring: int
    fixed_input: bool
    note: str


@dataclass(frozen=True, eq=False)
class Design:
    """The conditions of a sweep."""

    axes: dict[str, tuple[Label, ...]]
    points: tuple[Point, ...]
    wirings: tuple[list[dict[str, Any]], ...]  # each as its edits, whose cells are names of arrays
    arrays: Mapping[str, np.ndarray]
    readouts: Readouts
    ignition: str
    after_ms: float | None
    traced: Mapping[str, Definition] = field(default_factory=dict)  # users' models at hand, by digest

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def trials(self) -> int:
        return int(self.points[0].request["trials"])

    @property
    def duration_ms(self) -> float:
        return float(self.points[0].request["duration_ms"])

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(point.request["model"] for point in self.points))

    @cached_property
    def recording(self) -> Recording:
        tested = self.ignition != "none"
        return Recording(
            self.trials, self.readouts, False, "all" if tested else "none", tested, self.after_ms
        )

    @cached_property
    def order(self) -> np.ndarray:
        """[condition]: its point."""
        return np.argsort([point.wiring for point in self.points], kind="stable")

    def request_at(self, point: int, model: Any = None) -> Request:
        """`model` is the user's class, for a sweep that was read from a folder."""
        request = format.decoded(self.points[point].request, self.arrays)
        if (saved := request.definition) is None or request.model in NAMES:
            return request
        if (traced := self.traced.get(saved.digest)) is None:
            return request.with_equations(model)
        return replace(request, definition=replace(traced, parameters=saved.parameters, gain=saved.gain))

    def edits(self, wiring: int) -> list[Edit]:
        def cells(name: str | None) -> np.ndarray | None:
            return None if name is None else self.arrays[name]

        return [
            Edit(edit["kind"], edit["edit"], edit["value"], cells(edit["pre"]), cells(edit["post"]))
            for edit in self.wirings[wiring]
        ]


def describe(axes: Mapping[str, tuple[Label, ...]], point: int) -> str:
    indices = np.unravel_index(point, tuple(map(len, axes.values())))
    return ", ".join(f"{key} = {labels[at]}" for (key, labels), at in zip(axes.items(), indices, strict=True))
