"""Damped Gauss-Newton steps on the robust cost, from one start."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitforbit.core.devices import Device
from bitforbit.rig.backends.base import Backend, Problem, Stage, backend
from bitforbit.rig.backends.constants import MIDDLE, REACH_CELLS
from bitforbit.rig.backends.point_to_plane import PassParams
from bitforbit.rig.geometry import linalg, se3
from bitforbit.rig.geometry.se3 import add, dot, inverse, product, rotated, scaled, subtract
from bitforbit.rig.solver.normal_equations import SCALE_DEVIATIONS, Modes, NormalEquations

MIN_MATCHES = 30
_GATE_DEVIATIONS, _MIN_GATE_CELLS = 3.0, 0.2
_MIN_NOISE_CELLS = 0.002
_MIN_SCALE_CELLS, MAX_SCALE_CELLS = 0.06, 0.5
_PROBE_CELLS, _MIN_PEAK = 1.6, 8.0  # Spurious planes have dropped by up to 4.5 at the probes.


class Estimate(NamedTuple):
    """The parameters being solved for. A step is 7 numbers: translation, rotation vector, offset."""

    rotation: list[float]  # a quaternion
    translation: list[float]
    offset_s: float

    @classmethod
    def from_transform(cls, transform: np.ndarray, offset_s: float = 0.0) -> "Estimate":
        return cls(se3.quaternions(transform[:3, :3]).tolist(), transform[:3, 3].tolist(), offset_s)

    def moved(self, step: list[float]) -> "Estimate":
        rotation = product([0.5 * step[3], 0.5 * step[4], 0.5 * step[5], 1.0], self.rotation)
        rotation = scaled(rotation, 1 / math.sqrt(dot(rotation, rotation)))
        return Estimate(rotation, add(self.translation, step[:3]), self.offset_s + step[6])

    def step_from(self, other: "Estimate") -> list[float]:
        """Return the step that leads from `other` to this estimate, to first order."""
        *axis, cosine = product(self.rotation, inverse(other.rotation))
        rotation = scaled(axis, math.copysign(2, cosine))
        return [*subtract(self.translation, other.translation), *rotation, self.offset_s - other.offset_s]

    def inverted(self) -> "Estimate":
        rotation = inverse(self.rotation)
        return Estimate(rotation, scaled(rotated(rotation, self.translation), -1.0), self.offset_s)

    def then(self, inner: "Estimate") -> "Estimate":
        """Compose two transforms. Points go through `inner` first."""
        translation = add(rotated(self.rotation, inner.translation), self.translation)
        return Estimate(product(self.rotation, inner.rotation), translation, self.offset_s + inner.offset_s)

    def matrix(self) -> np.ndarray:
        return se3.matrices(self.rotation, self.translation)

    def applied(self, points: np.ndarray) -> np.ndarray:
        """Take (3, n) points into the source's frame."""
        rows = se3.rows(self.rotation, self.translation)
        return np.array([dot(rows[at : at + 3], points) + rows[at + 3] for at in (0, 4, 8)])

    def within(self, other: "Estimate", cosine: float, metres: float) -> bool:
        """Test whether `other` is near. `cosine` is that of half the largest angle allowed."""
        gap = subtract(self.translation, other.translation)
        return abs(dot(self.rotation, other.rotation)) >= cosine and dot(gap, gap) <= metres * metres


IDENTITY = Estimate([0.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0], 0.0)


class Solution(NamedTuple):
    estimate: Estimate
    scale_m: float
    equations: NormalEquations  # of the last pass, at most one small step before the estimate
    converged: bool


def sizes(step: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """Return a step's length in metres, and the chord of its rotation."""
    return math.sqrt(dot(step[:3], step[:3])), math.sqrt(dot(step[3:6], step[3:6]))


def length_m(step: list[float], levers: list[float]) -> float:
    """Return roughly how far a step moves a typical point."""
    moves = [change * lever for change, lever in zip(step, levers, strict=True)]
    return math.sqrt(dot(moves, moves))


def restore_free(estimate: Estimate, to: Estimate, equations: NormalEquations, free: np.ndarray) -> Estimate:
    """Move back to `to` along the free directions. Rotations do not add, so this iterates."""
    rows = equations.projector(free).tolist()
    for _ in range(12):
        difference = estimate.step_from(to)
        estimate = estimate.moved([-dot(row, difference) for row in rows])
    return estimate


class GaussNewton:
    """Iterates on a back end. It holds the current stage, and counts the passes over the points."""

    def __init__(self, engine: Backend, cell_m: float) -> None:
        self._engine, self.cell_m, self.passes, self._last_scale_m = engine, cell_m, 0, 1.0
        self.source_points, self.planes, self.scores = engine.source_points, engine.planes, engine.scores

    def begin(self, stage: Stage, indices: np.ndarray | None, scored: bool = False) -> None:
        self._grid = self.cell_m * (1 << stage.first), MIDDLE >> stage.first, self.cell_m * REACH_CELLS
        self._engine.begin(stage, indices, scored)

    def gate_m(self, scale_m: float) -> float:
        """Return the inlier distance. It has a floor, because rough planes are down-weighted in the scale."""
        return max(_GATE_DEVIATIONS * scale_m / SCALE_DEVIATIONS, _MIN_GATE_CELLS * self.cell_m)

    def evaluate(self, estimate: Estimate, scale_m: float) -> NormalEquations:
        mount, scales = se3.rows(estimate.rotation, estimate.translation), (self._last_scale_m, scale_m)
        params = PassParams(mount, estimate.offset_s, *self._grid, *scales, self.gate_m(scale_m))
        self._last_scale_m, self.passes = scale_m, self.passes + 1
        return NormalEquations(self._engine.evaluate(params.packed()), scale_m)

    def count_free_directions(self, solution: Solution, modes: Modes) -> int:
        """Count the weak directions that are really unconstrained, by probing a little way along each.

        A small real wall loses its matches there, so the eigenvalue drops. The spurious planes of a scanner's
        rings find new matches, so it does not.
        """

        def eigenvalue_at_probe(direction: np.ndarray, sign: int) -> float:
            row, metres = direction.tolist(), sign * _PROBE_CELLS * self.cell_m
            step = scaled(row, metres / length_m(row, solution.equations.levers))
            hessian = self.evaluate(solution.estimate.moved(step), solution.scale_m).hessian
            return linalg.product(direction[None], hessian, direction[:, None]).item()

        for weakest in range(modes.free, 0, -1):
            threshold, direction = modes.eigenvalues[weakest - 1] - _MIN_PEAK, modes.rows[weakest - 1]
            if threshold < 0 or any(eigenvalue_at_probe(direction, sign) > threshold for sign in (-1, 1)):
                return weakest
        return 0

    def run(
        self,
        estimate: Estimate,
        scale_m: float,
        active: slice,
        max_steps: int,
        *,
        tolerance_m: float = 0.0,
        adapt_scale: bool = True,
        skip_free: bool = False,
        prior: tuple[Estimate, int] | None = None,
    ) -> Solution:
        """Iterate until a step is shorter than `tolerance_m`, or than a third of the noise.

        With `skip_free`, no step goes along a direction that seems free. `prior` is an estimate, and the
        number of weakest directions that are moved back to it.
        """
        equations, step_size = self.evaluate(estimate, scale_m), 1.0
        for _ in range(max_steps):
            if equations.matched < MIN_MATCHES:
                break
            modes = equations.modes(active)
            skipped = prior[1] if prior else modes.free if skip_free else 0
            step, change_m2 = equations.step(modes, skipped, step_size)
            stepped, restored_m = estimate.moved(step), 0.0
            if prior:
                before, stepped = stepped, restore_free(stepped, prior[0], equations, modes.rows[:skipped])
                restored_m = length_m(stepped.step_from(before), equations.levers)
            noise_m = max(equations.noise_m, _MIN_NOISE_CELLS * self.cell_m)
            if adapt_scale:
                # The scale halves at most: when the ground fits, the walls may still be far off.
                scale_m = max(SCALE_DEVIATIONS * noise_m, 0.5 * scale_m, _MIN_SCALE_CELLS * self.cell_m)
                scale_m = min(scale_m, MAX_SCALE_CELLS * self.cell_m)
            small = change_m2 < 0.1 * noise_m * noise_m or length_m(step, equations.levers) < tolerance_m
            if small and restored_m < 0.1 * noise_m and abs(scale_m / equations.scale_m - 1) < 0.15:
                return Solution(stepped, scale_m, equations, True)
            after = self.evaluate(stepped, scale_m)
            if after.fit_before >= equations.fit or small or restored_m > 0.01 * noise_m:
                estimate, equations, step_size = stepped, after, min(1.0, 2 * step_size)
            else:
                equations, step_size = self.evaluate(estimate, scale_m), 0.25 * step_size
        return Solution(estimate, scale_m, equations, False)


@dataclass
class Opener:
    """Opens problems on one device, and counts the passes over all of them."""

    device: Device
    threads: int
    passes: int = 0

    @contextlib.contextmanager
    def __call__(self, problem: Problem) -> Iterator[GaussNewton]:
        with backend(self.device).opened(problem, self.device, self.threads) as engine:
            yield (solver := GaussNewton(engine, problem.cell_m))
        self.passes += solver.passes
