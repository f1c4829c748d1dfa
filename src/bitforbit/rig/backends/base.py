"""What the solver asks of a device."""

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
    flatness: float  # The least eigenvalue is under this share of the next.
    trims: int = TRIMS

    def rules(self, cell_m: float) -> np.ndarray:
        """For `arithmetic.fit`, at each level. Where a coarser one is left to try, more points are asked."""
        fewest = [6 if level == self.last else 10 for level in range(LEVELS)]
        return np.array([[cell_m * (1 << k), self.noise_m, self.flatness, fewest[k]] for k in range(LEVELS)])


class Engine(Protocol):
    source_points: int

    def begin(self, stage: Stage, chosen: np.ndarray | None, scored: bool = False) -> None:
        """Work from now on with these target points (int32), or all of them. None has a plane yet."""

    def evaluate(self, attempt: np.ndarray) -> np.ndarray:
        """Match the points, and sum `layout.PAIRS`."""

    def scores(self) -> np.ndarray:
        """(BUCKETS, 7) int64: the last pass's gradient by blocks, if it was `scored`."""

    def planes(self) -> np.ndarray:
        """(PLANE, points), as last matched."""


def backend(device: devices.Device) -> Any:
    """A module with `opened(problem, device, threads)`, a context that gives an engine, and `linearize`."""
    name = "reference" if device.kind == "reference" else f"{device.kind}.backend"
    return importlib.import_module(f"bitforbit.rig.backends.{name}")
