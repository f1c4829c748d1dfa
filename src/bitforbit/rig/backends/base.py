"""The interface between the solver and a device."""

import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from bitforbit.core import devices
from bitforbit.rig.backends.constants import LEVELS, TRIMS
from bitforbit.rig.backends.motion import Motion
from bitforbit.rig.geometry.cloud import Cloud


@dataclass(frozen=True)
class Problem:
    source: Cloud  # At rest, neither cloud has times.
    target: Cloud
    motion: Motion
    cell_m: float


class Stage(NamedTuple):
    """How planes are fitted. A point takes the first valid one from the levels `first` to `last`."""

    first: int
    last: int
    noise_m: float
    max_flatness: float  # The largest ratio of a voxel's smallest eigenvalue to the next.
    trims: int = TRIMS

    def rules(self, cell_m: float) -> np.ndarray:
        """Return each level's rules for `point_to_plane.fit`. All but the last level ask for more points."""
        rules = ((cell_m * (1 << k), self.noise_m, self.max_flatness) for k in range(LEVELS))
        return np.array([[*rule, 6 if level == self.last else 10] for level, rule in enumerate(rules)])


class Backend(Protocol):
    source_points: int

    def begin(self, stage: Stage, indices: np.ndarray | None, scored: bool = False) -> None:
        """Start a stage on these target points (int32), or on all of them. Earlier matches are dropped."""

    def evaluate(self, params: np.ndarray) -> np.ndarray:
        """Match the points to planes, and return the sums of `constants.PAIRS`."""

    def scores(self) -> np.ndarray:
        """Return the last pass's gradient by spatial block, as (BUCKETS, 7) int64, if it was `scored`."""

    def planes(self) -> np.ndarray:
        """Return the planes that were last matched, as (PLANE, points)."""


def backend(device: devices.Device) -> Any:
    """Import a device's module. It has `linearize`, and `opened`, a context that yields a `Backend`."""
    name = "reference" if device.kind == "reference" else f"{device.kind}.backend"
    return importlib.import_module(f"bitforbit.rig.backends.{name}")
