"""The normal equations of one pass: the step to take, the unconstrained directions and the noise."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bitforbit.core.jit import kernel
from bitforbit.rig.backends.constants import NORMAL_PAIRS
from bitforbit.rig.geometry import linalg
from bitforbit.rig.results.calibration import Residuals

SCALE_DEVIATIONS = 5.0  # The robust scale, in standard deviations. It is 97% efficient on Gaussian noise.
_NORMAL_RATIO = 0.0350  # The weighted mean square of such noise, over the squared scale.

# A direction with a smaller eigenvalue is free. Noise in the normals alone gives up to 1, and the spurious
# planes that a scanner's rings draw across corners have given 14.
_MIN_EIGENVALUE = 16.0

_HESSIAN = np.array([[NORMAL_PAIRS.index((min(a, b), max(a, b))) for b in range(7)] for a in range(7)])
_GRADIENT, _NOISE, _COUNTS = slice(28, 35), slice(35, 52), slice(52, 60)


def normal_equations(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return sums.take(_HESSIAN), sums[_GRADIENT]


@kernel
def _fill_noise_hessian(sums: np.ndarray, out: np.ndarray) -> None:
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
    """The Hessian's eigenvectors relative to the noise Hessian, the weakest first."""

    eigenvalues: np.ndarray
    rows: np.ndarray  # (n, 7), zero at the other parameters

    @property
    def free(self) -> int:
        return sum(value < _MIN_EIGENVALUE for value in self.eigenvalues.tolist())

    def inverse(self, skipped: int) -> np.ndarray:
        """Return the pseudo-inverse of the Hessian, without its `skipped` weakest directions."""
        return linalg.product(self.rows[skipped:].T / self.eigenvalues[skipped:], self.rows[skipped:])


@kernel
def _damped_step(
    eigenvalues: np.ndarray, rows: np.ndarray, gradient: np.ndarray, factor: float, step: np.ndarray
) -> float:
    change = 0.0
    for mode in range(len(rows)):
        along = 0.0
        for at in range(7):
            along -= rows[mode, at] * gradient[at]
        along *= factor / (eigenvalues[mode] + 1)  # The 1 damps by the noise Hessian.
        change += along * along * eigenvalues[mode]
        for at in range(7):
            step[at] += along * rows[mode, at]
    return change


class NormalEquations:
    """The sums of one pass. In its methods, `active` selects the parameters that may change."""

    def __init__(self, sums: np.ndarray, scale_m: float) -> None:
        self.scale_m, self._sums = scale_m, sums
        self.hessian, self.gradient = normal_equations(sums)
        # A fit is the number of points minus their robust cost. `fit_before` uses the previous pass's planes
        # and scale, so that a step is judged on equal terms.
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
    def noise_hessian(self) -> np.ndarray:
        """The Hessian that noise in the planes' normals would give by itself."""
        _fill_noise_hessian(self._sums[_NOISE], out := np.zeros((7, 7)))
        return out

    @cached_property
    def levers(self) -> list[float]:
        """The distance in metres that one unit of each parameter moves a typical point."""
        along, _, _, a, b, c, speed = self.noise_hessian.diagonal().tolist()
        return [1.0, 1.0, 1.0, *[math.sqrt((a + b + c) / (2 * along))] * 3, math.sqrt(speed / along)]

    def modes(self, active: slice) -> Modes:
        eigenvalues, vectors = linalg.modes(self.hessian[active, active], self.noise_hessian[active, active])
        rows = np.zeros((len(vectors), 7))
        rows[:, active] = vectors
        return Modes(eigenvalues, rows)

    def step(self, modes: Modes, skipped: int, step_size: float) -> tuple[list[float], float]:
        """Return a step without the weakest modes, and the sum of squares of its change to the residuals."""
        # The floor keeps the step under twice the plain one, so that it still lowers the cost.
        factor, step = step_size / max(self.curvature, 0.55), np.zeros(7)
        change = _damped_step(modes.eigenvalues[skipped:], modes.rows[skipped:], self.gradient, factor, step)
        return step.tolist(), change

    def agreement(self, lenient: "NormalEquations", active: slice) -> float:
        """Return the smallest ratio, over all directions, of this Hessian to one at a far larger scale.

        A low ratio means that most of the planes that constrain some direction are near, but do not fit.
        """
        kept, offered = ((side.hessian + 4 * self.noise_hessian)[active, active] for side in (self, lenient))
        return float(linalg.modes(kept, offered)[0][0])

    def projector(self, directions: np.ndarray) -> np.ndarray:
        """Return the projector onto some directions, orthogonal when scaled by the levers."""
        if not len(directions):
            return np.zeros((7, 7))
        levers = np.array(self.levers)
        scaled = directions * levers
        _, rows = linalg.modes(np.zeros((len(scaled),) * 2), linalg.product(scaled, scaled.T))
        basis = linalg.product(rows, scaled)
        return linalg.product(basis.T, basis) * levers / levers[:, None]
