"""From a guess that may be far off to an estimate that the finest planes agree with."""

import itertools
import math
from dataclasses import dataclass

from bitforbit.core.errors import Error
from bitforbit.rig.backends.base import Stage
from bitforbit.rig.solver.gauss_newton import MAX_SCALE_CELLS, Descent, Estimate, Reached, pulled_back
from bitforbit.rig.solver.sampling import Samples

# Steps that turn 30 degrees about each axis, and 41 about each diagonal.
_AXIAL = [[sign * 0.536 * (k == axis) for k in range(3)] for axis in range(3) for sign in (-1, 1)]
_DIAGONAL = list(itertools.product((-0.43, 0.43), repeat=3))

# Cosines of half of 10 and of 80 degrees, and cells.
_NEAR, _PLAUSIBLE = (0.9962, 2.0), (0.766, 8.0)

# Right answers agree by 0.4 on real scans and 0.9 on synthetic ones. Wrong ones have reached 0.15, and 0.3
# where a few points fix some direction. One far from the guess must leave no doubt.
_AGREED, _AGREED_WEAKLY, _AGREED_AFAR = 0.25, 0.4, 0.6
_FIRM_STRENGTH = 50.0


@dataclass(frozen=True)
class Found:
    reached: Reached
    score: float
    agreed: bool  # In no direction do most planes nearby contradict it.
    complete: bool  # No direction is free.

    @property
    def convincing(self) -> bool:
        return self.agreed and self.complete


def finest(cell_m: float) -> Stage:
    return Stage(0, 2, 0.06 * cell_m, 0.1)


@dataclass(frozen=True)
class Search:
    descent: Descent
    samples: Samples
    active: slice

    def run(self, guess: Estimate) -> Found:
        best = self._refine([guess], guess, (1,))
        near = best.reached.estimate.within(guess, _NEAR[0], _NEAR[1] * self.descent.cell_m)
        if near and best.convincing:
            return best
        for turns in ([(0, 0, 0), *_AXIAL], _DIAGONAL):
            found = self._from_afar(guess, turns)
            # Along a free direction the score changes by chance, so only a clear gain counts.
            best = found if (found.agreed, found.score) > (best.agreed, 1.03 * best.score) else best
            if best.convincing:
                return best
        inverted = guess.inverted()
        if (
            not best.agreed
            and not inverted.within(guess, *_NEAR)
            and self._from_afar(inverted, _AXIAL).convincing
        ):
            raise Error(
                "The clouds fit near the inverse of the guess, and not near the guess. Give T_source_target, "
                "which takes target points into the source's frame, or swap the clouds."
            )
        return best

    def _from_afar(self, guess: Estimate, turns: list) -> Found:
        """The place is held at first: a mount's is known to a metre, and coarse planes would drag it away."""
        starts = [guess.moved([0, 0, 0, *turn, 0]) for turn in turns]
        for level in (3, 2):
            starts = [each.estimate for each in self._rough(starts, level, slice(3, self.active.stop), 10)]
        return self._refine(starts, guess, (2, 1))

    def _rough(self, starts: list[Estimate], level: int, active: slice, most: int) -> list[Reached]:
        descent, cell_m = self.descent, self.descent.cell_m * (1 << level)
        descent.begin(Stage(level, level, 0.1 * cell_m, 0.25, trims=0), self.samples.rough)
        apart: list[Estimate] = []
        for start in starts:
            if not any(start.within(other, 0.99996, 0.1 * cell_m) for other in apart):  # a degree
                apart.append(start)
        return [
            descent.run(each, 0.7 * cell_m, active, most, close_m=0.05 * cell_m, adapt=False)
            for each in apart
        ]

    def _refine(self, starts: list[Estimate], guess: Estimate, levels: tuple[int, ...]) -> Found:
        descent, active, cell_m = self.descent, self.active, self.descent.cell_m
        for level in levels:
            ends = self._rough(starts, level, active, 8)
            starts = [each.estimate for each in ends]
        best = max(ends, key=lambda each: each.equations.fit)
        descent.begin(finest(cell_m), self.samples.fine)
        reached = descent.run(best.estimate, MAX_SCALE_CELLS * cell_m, active, 20, close_m=0.01 * cell_m)
        strict = descent.evaluate(reached.estimate, 0.2 * cell_m)
        agreement = strict.agreement(descent.evaluate(reached.estimate, 4 * cell_m), active)
        modes, estimate = strict.modes(active), reached.estimate
        if modes.free:
            estimate = pulled_back(estimate, guess, strict, modes.rows[: modes.free])
        plausible = estimate.within(guess, _PLAUSIBLE[0], _PLAUSIBLE[1] * cell_m)
        firm = modes.strengths[0] >= _FIRM_STRENGTH
        least = (_AGREED if firm else _AGREED_WEAKLY) if plausible else _AGREED_AFAR if firm else math.inf
        return Found(reached, strict.fit, agreement >= least and modes.free < active.stop, not modes.free)
