"""A coarse-to-fine search from several starts, for a guess that may be far off."""

import itertools
import math
from dataclasses import dataclass

from bitforbit.core.errors import Error
from bitforbit.rig.backends.base import Stage
from bitforbit.rig.solver.gauss_newton import MAX_SCALE_CELLS, Estimate, GaussNewton, Solution, restore_free
from bitforbit.rig.solver.sampling import Samples

# Steps that rotate by 30 degrees about each axis, and by 41 about each diagonal.
_AXIAL = [[sign * 0.536 * (k == axis) for k in range(3)] for axis in range(3) for sign in (-1, 1)]
_DIAGONAL = list(itertools.product((-0.43, 0.43), repeat=3))

# Limits on the distance from the guess, as (cosine of half the angle, cells): 10 degrees and 80 degrees.
_NEAR, _PLAUSIBLE = (0.9962, 2.0), (0.766, 8.0)

# Thresholds on `NormalEquations.agreement`. Right answers reach 0.4 on real scans and 0.9 on synthetic ones.
# Wrong ones have reached 0.15, and 0.3 where a few points constrain some direction. An answer far from the
# guess needs the most.
_MIN_AGREEMENT, _MIN_WEAK_AGREEMENT, _MIN_FAR_AGREEMENT = 0.25, 0.4, 0.6
_FIRM_EIGENVALUE = 50.0


@dataclass(frozen=True)
class Hypothesis:
    solution: Solution
    score: float
    consistent: bool  # The nearby planes do not contradict it in any direction.
    fully_constrained: bool

    @property
    def accepted(self) -> bool:
        return self.consistent and self.fully_constrained


def finest_stage(cell_m: float) -> Stage:
    return Stage(0, 2, 0.06 * cell_m, 0.1)


@dataclass(frozen=True)
class MultiStart:
    solver: GaussNewton
    samples: Samples
    active: slice

    def run(self, guess: Estimate) -> Hypothesis:
        best = self._refine([guess], guess, (1,))
        near = best.solution.estimate.within(guess, _NEAR[0], _NEAR[1] * self.solver.cell_m)
        if near and best.accepted:
            return best
        for rotations in ([(0, 0, 0), *_AXIAL], _DIAGONAL):
            other = self._search_rotations(guess, rotations)
            # Along a free direction the score changes by chance, so only a clear gain counts.
            best = other if (other.consistent, other.score) > (best.consistent, 1.03 * best.score) else best
            if best.accepted:
                return best
        inverted = guess.inverted()
        worth_trying = not best.consistent and not inverted.within(guess, *_NEAR)
        if worth_trying and self._search_rotations(inverted, _AXIAL).accepted:
            raise Error(
                "The clouds fit near the inverse of the guess, and not near the guess. Give T_source_target, "
                "which takes target points into the source's frame, or swap the clouds."
            )
        return best

    def _search_rotations(self, guess: Estimate, rotations: list) -> Hypothesis:
        """Search from rotated starts. The translation is held at first, since coarse planes would drag it."""
        starts = [guess.moved([0, 0, 0, *rotation, 0]) for rotation in rotations]
        for level in (3, 2):
            solutions = self._solve_coarse(starts, level, slice(3, self.active.stop), 10)
            starts = [solution.estimate for solution in solutions]
        return self._refine(starts, guess, (2, 1))

    def _solve_coarse(
        self, starts: list[Estimate], level: int, active: slice, max_steps: int
    ) -> list[Solution]:
        solver, cell_m = self.solver, self.solver.cell_m * (1 << level)
        solver.begin(Stage(level, level, 0.1 * cell_m, 0.25, trims=0), self.samples.coarse)
        distinct: list[Estimate] = []
        for start in starts:
            if not any(start.within(other, 0.99996, 0.1 * cell_m) for other in distinct):  # a degree
                distinct.append(start)
        return [
            solver.run(start, 0.7 * cell_m, active, max_steps, tolerance_m=0.05 * cell_m, adapt_scale=False)
            for start in distinct
        ]

    def _refine(self, starts: list[Estimate], guess: Estimate, levels: tuple[int, ...]) -> Hypothesis:
        """Refine the best of the starts on the finest planes, and judge it."""
        solver, active, cell_m = self.solver, self.active, self.solver.cell_m
        for level in levels:
            solutions = self._solve_coarse(starts, level, active, 8)
            starts = [solution.estimate for solution in solutions]
        best = max(solutions, key=lambda solution: solution.equations.fit)
        solver.begin(finest_stage(cell_m), self.samples.fine)
        solution = solver.run(best.estimate, MAX_SCALE_CELLS * cell_m, active, 20, tolerance_m=0.01 * cell_m)
        strict = solver.evaluate(solution.estimate, 0.2 * cell_m)
        agreement = strict.agreement(solver.evaluate(solution.estimate, 4 * cell_m), active)
        modes, estimate = strict.modes(active), solution.estimate
        if modes.free:
            estimate = restore_free(estimate, guess, strict, modes.rows[: modes.free])
        plausible = estimate.within(guess, _PLAUSIBLE[0], _PLAUSIBLE[1] * cell_m)
        firm = modes.eigenvalues[0] >= _FIRM_EIGENVALUE
        if plausible:
            required = _MIN_AGREEMENT if firm else _MIN_WEAK_AGREEMENT
        else:
            required = _MIN_FAR_AGREEMENT if firm else math.inf
        consistent = agreement >= required and modes.free < active.stop
        return Hypothesis(solution, strict.fit, consistent, not modes.free)
