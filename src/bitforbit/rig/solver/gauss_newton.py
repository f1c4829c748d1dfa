"""Damped Gauss-Newton steps on the robust cost, from one start."""

import math
from typing import NamedTuple

import numpy as np

from bitforbit.rig.backends.base import Engine, Stage
from bitforbit.rig.backends.constants import MIDDLE, REACH_CELLS
from bitforbit.rig.backends.point_to_plane import Attempt
from bitforbit.rig.geometry import linalg, se3
from bitforbit.rig.geometry.se3 import add, dot, inverse, product, scaled, subtract, turned
from bitforbit.rig.solver.normal_equations import SCALE_DEVIATIONS, Equations, Modes

MIN_MATCHES = 30
_GATE_DEVIATIONS, _LEAST_GATE_CELLS = 3.0, 0.2
_LEAST_NOISE_CELLS = 0.002
_LEAST_SCALE_CELLS, MAX_SCALE_CELLS = 0.06, 0.5
_ASIDE_CELLS, _LEAST_PEAK = 1.6, 8.0  # False planes have peaked by 4.5.


class Estimate(NamedTuple):
    turn: list[float]  # a quaternion
    place: list[float]
    offset_s: float

    @classmethod
    def of(cls, transform: np.ndarray, offset_s: float = 0.0) -> "Estimate":
        return cls(se3.quaternions(transform[:3, :3]).tolist(), transform[:3, 3].tolist(), offset_s)

    def moved(self, step: list[float]) -> "Estimate":
        turn = product([0.5 * step[3], 0.5 * step[4], 0.5 * step[5], 1.0], self.turn)
        turn = scaled(turn, 1 / math.sqrt(dot(turn, turn)))
        return Estimate(turn, add(self.place, step[:3]), self.offset_s + step[6])

    def since(self, other: "Estimate") -> list[float]:
        """The step from there to here, to first order."""
        *axis, cosine = product(self.turn, inverse(other.turn))
        turn = scaled(axis, math.copysign(2, cosine))
        return [*subtract(self.place, other.place), *turn, self.offset_s - other.offset_s]

    def inverted(self) -> "Estimate":
        back = inverse(self.turn)
        return Estimate(back, scaled(turned(back, self.place), -1.0), self.offset_s)

    def within(self, other: "Estimate", cosine: float, metres: float) -> bool:
        """`cosine` is of half the angle."""
        way = subtract(self.place, other.place)
        return abs(dot(self.turn, other.turn)) >= cosine and dot(way, way) <= metres * metres


class Reached(NamedTuple):
    estimate: Estimate
    scale_m: float
    equations: Equations  # of the last pass, at most one small step before the estimate
    settled: bool


def _length(step: list[float], levers: list[float]) -> float:
    moves = [each * lever for each, lever in zip(step, levers, strict=True)]
    return math.sqrt(dot(moves, moves))


def pulled_back(estimate: Estimate, to: Estimate, equations: Equations, free: np.ndarray) -> Estimate:
    """Undo what has moved along the free directions. Turns do not add, so a long way takes several goes."""
    rows = equations.projector(free).tolist()
    for _ in range(12):
        way = estimate.since(to)
        estimate = estimate.moved([-dot(row, way) for row in rows])
    return estimate


class Descent:
    """Holds the engine's stage, and counts its passes."""

    def __init__(self, engine: Engine, cell_m: float) -> None:
        self._engine, self.cell_m, self.passes, self._last_scale_m = engine, cell_m, 0, 1.0

    def begin(self, stage: Stage, chosen: np.ndarray | None, scored: bool = False) -> None:
        self._grid = self.cell_m * (1 << stage.first), MIDDLE >> stage.first, self.cell_m * REACH_CELLS
        self._engine.begin(stage, chosen, scored)

    def gate_m(self, scale_m: float) -> float:
        """It has a floor, since the scale knows rough planes' residuals only as they were weighted down."""
        return max(_GATE_DEVIATIONS * scale_m / SCALE_DEVIATIONS, _LEAST_GATE_CELLS * self.cell_m)

    def evaluate(self, estimate: Estimate, scale_m: float) -> Equations:
        mount, scales = se3.rows(estimate.turn, estimate.place), (self._last_scale_m, scale_m)
        attempt = Attempt(mount, estimate.offset_s, *self._grid, *scales, self.gate_m(scale_m))
        self._last_scale_m, self.passes = scale_m, self.passes + 1
        return Equations(self._engine.evaluate(attempt.packed()), scale_m)

    def free(self, reached: Reached, modes: Modes) -> int:
        """How many directions are free. A weak one is not, if most of its strength is gone a little way off.

        A small real wall lets go of its points there. The false planes of a scanner's rings find new ones.
        """

        def aside(row: np.ndarray, sign: int) -> float:
            metres = sign * _ASIDE_CELLS * self.cell_m
            step = scaled(row.tolist(), metres / _length(row.tolist(), reached.equations.levers))
            hessian = self.evaluate(reached.estimate.moved(step), reached.scale_m).hessian
            return linalg.product(row[None], hessian, row[:, None]).item()

        for weakest in range(modes.free, 0, -1):
            most, row = modes.strengths[weakest - 1] - _LEAST_PEAK, modes.rows[weakest - 1]
            if most < 0 or any(aside(row, sign) > most for sign in (-1, 1)):
                return weakest
        return 0

    def run(
        self,
        estimate: Estimate,
        scale_m: float,
        active: slice,
        most: int,
        *,
        close_m: float = 0.0,
        adapt: bool = True,
        skip_free: bool = False,
        held: tuple[Estimate, int] | None = None,
    ) -> Reached:
        """Stop at a step shorter than `close_m`, or than a third of what the noise could tell.

        With `skip_free`, no step goes along a direction that seems free. `held` is an estimate, and how many
        of the weakest directions return to it.
        """
        equations, stride = self.evaluate(estimate, scale_m), 1.0
        for _ in range(most):
            if equations.matched < MIN_MATCHES:
                break
            modes = equations.modes(active)
            step, felt = equations.step(modes, held[1] if held else modes.free if skip_free else 0, stride)
            ahead, pulled_m = estimate.moved(step), 0.0
            if held:
                loose, ahead = ahead, pulled_back(ahead, held[0], equations, modes.rows[: held[1]])
                pulled_m = _length(ahead.since(loose), equations.levers)
            noise_m = max(equations.noise_m, _LEAST_NOISE_CELLS * self.cell_m)
            if adapt:
                # It falls slowly: once the ground fits, the walls may still have some way to go.
                scale_m = max(SCALE_DEVIATIONS * noise_m, 0.5 * scale_m, _LEAST_SCALE_CELLS * self.cell_m)
                scale_m = min(scale_m, MAX_SCALE_CELLS * self.cell_m)
            small = felt < 0.1 * noise_m * noise_m or _length(step, equations.levers) < close_m
            if small and pulled_m < 0.1 * noise_m and abs(scale_m / equations.scale_m - 1) < 0.15:
                return Reached(ahead, scale_m, equations, True)
            after = self.evaluate(ahead, scale_m)
            if after.fit_before >= equations.fit or small or pulled_m > 0.01 * noise_m:
                estimate, equations, stride = ahead, after, min(1.0, 2 * stride)
            else:
                equations, stride = self.evaluate(estimate, scale_m), 0.25 * stride
        return Reached(estimate, scale_m, equations, False)
