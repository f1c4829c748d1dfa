"""What the sums of one pass say: the step to take, the directions that they leave free, and the scale."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bitforbit.core.jit import kernel
from bitforbit.rig.backends.constants import NORMAL_PAIRS
from bitforbit.rig.geometry import linalg
from bitforbit.rig.results.calibration import Residuals

SCALE_DEVIATIONS = 5.0  # The robust scale. It loses 3% of least squares' efficiency on normal noise.
_NORMAL_RATIO = 0.0350  # The weighted mean square of such noise, over the squared scale.

# Noisy normals alone seem to resist any motion, with a strength of up to 1 by the doubt's measure. The false
# planes that a scanner's rings draw across corners have reached 14.
_LEAST_STRENGTH = 16.0

_HESSIAN = np.array([[NORMAL_PAIRS.index((min(a, b), max(a, b))) for b in range(7)] for a in range(7)])
_GRADIENT, _DOUBT, _COUNTS = slice(28, 35), slice(35, 52), slice(52, 60)


def normal_equations(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return sums.take(_HESSIAN), sums[_GRADIENT]


@kernel
def _fill_doubt(sums: np.ndarray, out: np.ndarray) -> None:
    weight, xx, yy, zz = sums[0], sums[11], sums[14], sums[16]
    out[0, 0], out[1, 1], out[2, 2], out[6, 6] = weight, weight, weight, sums[10]
    out[3, 3], out[4, 4], out[5, 5] = yy + zz, xx + zz, xx + yy
    out[3, 4], out[3, 5], out[4, 5] = -sums[12], -sums[13], -sums[15]
    for axis in range(3):
        after, before = (axis + 1) % 3, (axis + 2) % 3
        out[after, 3 + before], out[before, 3 + after] = sums[1 + axis], -sums[1 + axis]
        out[axis, 6], out[3 + axis, 6] = sums[4 + axis], sums[7 + axis]
    for row in range(7):
        out[row, row] = out[row, row] * (1 + 1e-9) + 1e-12 * weight + 1e-100  # Never quite singular.
        for column in range(row):
            out[row, column] = out[column, row]


class Modes(NamedTuple):
    """Independent directions among some parameters, the weakest first."""

    strengths: np.ndarray
    rows: np.ndarray  # (n, 7), zero at the other parameters

    @property
    def free(self) -> int:
        return sum(each < _LEAST_STRENGTH for each in self.strengths.tolist())

    def inverse(self, skipped: int) -> np.ndarray:
        """Of the Hessian, without its weakest directions."""
        return linalg.product(self.rows[skipped:].T / self.strengths[skipped:], self.rows[skipped:])


@kernel
def _descend(
    strengths: np.ndarray, rows: np.ndarray, gradient: np.ndarray, factor: float, step: np.ndarray
) -> float:
    felt = 0.0
    for mode in range(len(rows)):
        along = 0.0
        for at in range(7):
            along -= rows[mode, at] * gradient[at]
        along *= factor / (strengths[mode] + 1)  # The doubt is the damping.
        felt += along * along * strengths[mode]
        for at in range(7):
            step[at] += along * rows[mode, at]
    return felt


class Equations:
    """`active` is a run of the seven parameters; the others stay as they are."""

    def __init__(self, sums: np.ndarray, scale_m: float) -> None:
        self.scale_m, self._sums = scale_m, sums
        self.hessian, self.gradient = normal_equations(sums)
        # A fit is a count of points less their robust cost. The first has the last pass's planes and scale.
        self.fit_before, self.fit, weight, *counts, cubes, self._squares = sums[_COUNTS].tolist()
        self._usable, self.matched, self._inliers = counts
        weight = max(weight, 1e-100)
        # The weights overstate the cost's curvature, so that a plain step falls short by this factor.
        self.curvature = max(0.2, 4 * cubes / weight - 3)
        # The deviation of the residuals that carry weight.
        self.noise_m = (
            scale_m * math.sqrt(max(0.0, self.fit - weight) / weight / _NORMAL_RATIO) / SCALE_DEVIATIONS
        )

    @property
    def residuals(self) -> Residuals:
        rms_m = math.sqrt(self._squares / max(1, self._inliers))
        return Residuals(int(self._usable), int(self.matched), int(self._inliers), rms_m)

    @cached_property
    def doubt(self) -> np.ndarray:
        """How far a change of the parameters moves the points, each weighed by the variance of its normal."""
        _fill_doubt(self._sums[_DOUBT], out := np.zeros((7, 7)))
        return out

    @cached_property
    def levers(self) -> list[float]:
        """The metres that one unit of each parameter moves a typical point."""
        along, _, _, a, b, c, speed = self.doubt.diagonal().tolist()
        return [1.0, 1.0, 1.0, *[math.sqrt((a + b + c) / (2 * along))] * 3, math.sqrt(speed / along)]

    def modes(self, active: slice) -> Modes:
        strengths, found = linalg.modes(self.hessian[active, active], self.doubt[active, active])
        rows = np.zeros((len(found), 7))
        rows[:, active] = found
        return Modes(strengths, rows)

    def step(self, modes: Modes, skipped: int, stride: float) -> tuple[list[float], float]:
        """A step without the weakest modes, and the sum of the squares by which it changes the residuals."""
        factor, step = (
            stride / max(self.curvature, 0.55),
            np.zeros(7),
        )  # Under two steps still lower the cost.
        felt = _descend(modes.strengths[skipped:], modes.rows[skipped:], self.gradient, factor, step)
        return step.tolist(), felt

    def agreement(self, lenient: "Equations", active: slice) -> float:
        """The least share, over all directions, of a far larger scale's evidence that this one keeps."""
        kept, offered = ((each.hessian + 4 * self.doubt)[active, active] for each in (self, lenient))
        return float(linalg.modes(kept, offered)[0][0])

    def projector(self, directions: np.ndarray) -> np.ndarray:
        """Onto the span of some rows, at right angles once each parameter is measured by its lever."""
        if not len(directions):
            return np.zeros((7, 7))
        levers = np.array(self.levers)
        scaled = directions * levers
        _, rows = linalg.modes(np.zeros((len(scaled),) * 2), linalg.product(scaled, scaled.T))
        basis = linalg.product(rows, scaled)
        return linalg.product(basis.T, basis) * levers / levers[:, None]
