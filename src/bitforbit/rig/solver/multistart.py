"""A coarse-to-fine search for the best minimum and for its rivals, as wide as the evidence asks for."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from bitforbit.rig.backends.base import Problem, Stage
from bitforbit.rig.geometry import se3
from bitforbit.rig.solver.gauss_newton import (
    IDENTITY,
    MAX_SCALE_CELLS,
    Estimate,
    GaussNewton,
    Solution,
    length_m,
)
from bitforbit.rig.solver.normal_equations import Modes
from bitforbit.rig.solver.sampling import Samples
from bitforbit.rig.solver.support import Poll, Support

# Steps that rotate by 30 degrees about each axis, and by 41 about each diagonal.
_AXIAL = [[sign * 0.536 * (k == axis) for k in range(3)] for axis in range(3) for sign in (-1, 1)]
_AROUND = [(0, 0, 0), *_AXIAL, *itertools.product((-0.43, 0.43), repeat=3)]

# 256 quaternions, from a grid on four faces of the 4-cube. Most rotations are within 30 degrees of one.
_EVERYWHERE = [
    [float(part) for part in se3.unit([*grid[:axis], 1.0, *grid[axis:]])]
    for axis in range(4)
    for grid in itertools.product((-0.668, -0.199, 0.199, 0.668), repeat=3)
]

# Distances, as (cosine of half the angle, metres).
NEAR = 0.9962, 0.5  # 10 degrees
PLAUSIBLE = 0.887, 1.3  # 55 degrees: a guess may be 45 degrees and a metre off.
ON_ONE_RIG = 0.0, 3.5
SAME = 0.999962, 0.15  # a degree

_KICKS_CELLS = (2.0, 4.5, 9.0)
_KICK_ROUNDS = 3
PLAIN_AGREEMENT, _PLAIN_EIGENVALUE = 0.85, 100.0
# A minimum near the guess spares the wider search if it agrees this well, or better if it is not firm.
_TRUSTED_AGREEMENT, _TRUSTED_WEAK_AGREEMENT, _FIRM_EIGENVALUE, _TRUSTED_CONTRADICTION = 0.35, 0.7, 40.0, 0.005
_OVERRULING_LEAD = 0.2
_MIN_LEAD, _RIVAL_AGREEMENT = 0.15, 0.7  # A minimum with less of the answer's agreement is no rival.


@dataclass(frozen=True)
class Hypothesis:
    solution: Solution
    modes: Modes
    agreement: float  # see `NormalEquations.agreement`

    @property
    def estimate(self) -> Estimate:
        return self.solution.estimate

    @property
    def plain(self) -> bool:
        """Whether many planes constrain every direction, and next to none of them disagrees."""
        return self.agreement >= PLAIN_AGREEMENT and self.modes.eigenvalues[0] >= _PLAIN_EIGENVALUE


class Finding(NamedTuple):
    best: Hypothesis
    support: Support | None  # None if the answer was too plain to need it
    rivals: list[Estimate]  # other minima that fit about as well, the best first


def finest_stage(cell_m: float) -> Stage:
    return Stage(0, 2, 0.06 * cell_m, 0.1)


class MultiStart:
    def __init__(self, solver: GaussNewton, problem: Problem, samples: Samples, active: slice) -> None:
        self._solver, self._samples, self._active = solver, samples, active
        self.poll, self._found = Poll(problem, samples), list[tuple[Hypothesis, Support]]()

    def run(self, guess: Estimate, guessed: bool) -> Finding:
        """Search from the guess. If it is only the identity, and not `guessed`, search everywhere."""
        first = self._polish(self._descend([guess], 1, self._active, 8)[0])
        if guessed and first.estimate.within(guess, *NEAR) and first.plain:
            return Finding(first, None, [])
        prior = guess if guessed else None
        self._record(first)
        if guessed:
            self._add([guess])  # Coarse planes can drag a good guess into another minimum.
            if not self._is_trusted(prior, NEAR):
                self._add(self._from_rotations([guess.moved([0, 0, 0, *turn, 0]) for turn in _AROUND], 4))
            self._kick(prior)
        if not self._is_trusted(prior, PLAUSIBLE):
            starts = [guess._replace(rotation=rotation) for rotation in _EVERYWHERE]
            self._add(self._from_rotations([*starts, guess.inverted()], 12))
            self._kick(prior)
        best, support = self._best(prior)
        bounded = guessed and best.estimate.within(guess, *PLAUSIBLE)
        rivals = [
            (support.lead_over(theirs), other.estimate)
            for other, theirs in self._found
            if not other.estimate.within(best.estimate, *SAME)
            and (not bounded or other.estimate.within(guess, *PLAUSIBLE))
            and other.agreement >= _RIVAL_AGREEMENT * best.agreement
        ]
        rivals.sort(key=lambda rival: rival[0])
        return Finding(best, support, [estimate for lead, estimate in rivals if lead < _MIN_LEAD])

    def support_at(self, estimate: Estimate) -> Support:
        self._solver.begin(finest_stage(self._solver.cell_m), self._samples.fine)
        self._solver.evaluate(estimate, self._solver.cell_m)
        return self.poll.of(estimate, self._solver.planes())

    def _best(self, guess: Estimate | None) -> tuple[Hypothesis, Support]:
        """The minimum with the most votes. A less likely place must lead a likelier one clearly."""
        candidates = self._candidates()
        best = max(candidates, key=lambda found: found[1].score)
        for centre, limits in [(guess or IDENTITY, ON_ONE_RIG), *([(guess, PLAUSIBLE)] if guess else [])]:
            inside = [found for found in candidates if found[0].estimate.within(centre, *limits)]
            likelier = max(inside, key=lambda found: found[1].score, default=best)
            best = best if best[1].lead_over(likelier[1]) > _OVERRULING_LEAD else likelier
        return best

    def _candidates(self) -> list[tuple[Hypothesis, Support]]:
        """On a drive, leave out the minima whose planes agree far less than those of a serious rival.

        No point votes against a minimum there, so the one that overlaps the most ground would win, even if
        it turns a rear sensor to the front.
        """
        if self._samples.stationary:
            return self._found
        most = max(support.score for _, support in self._found)
        agreement = max(each.agreement for each, support in self._found if 2 * support.score >= most)
        return [found for found in self._found if 2 * found[0].agreement >= agreement]

    def _is_trusted(self, guess: Estimate | None, distance: tuple[float, float]) -> bool:
        """Whether the best so far is so good, and so near the guess, that a wider search can be spared."""
        best, support = self._best(guess)
        firm = best.modes.eigenvalues[0] >= _FIRM_EIGENVALUE
        fits = best.agreement >= (_TRUSTED_AGREEMENT if firm else _TRUSTED_WEAK_AGREEMENT)
        fits &= support.contradicted <= _TRUSTED_CONTRADICTION and best.modes.free <= 3
        return guess is not None and fits and best.estimate.within(guess, *distance)

    def _kick(self, guess: Estimate | None) -> None:
        """Start again some way along the weakest directions, where a sliding answer has its rivals."""
        for _ in range(_KICK_ROUNDS):
            best, starts = self._best(guess)[0], []
            for row, cells, sign in itertools.product(best.modes.rows[:2].tolist(), _KICKS_CELLS, (-1, 1)):
                metres = sign * cells * self._solver.cell_m
                step = se3.scaled(row, metres / length_m(row, best.solution.equations.levers))
                starts.append(best.estimate.moved(step))
            self._add(starts)
            if self._best(guess)[0].estimate.within(best.estimate, *SAME):
                return

    def _from_rotations(self, starts: list[Estimate], count: int) -> list[Estimate]:
        """Return the best few of rotated starts. The translation waits, since coarse planes would drag it."""
        turning = slice(3, self._active.stop)
        starts = self._descend(starts, 3, turning, 8)[: 8 * count]
        moved = self._descend(starts[: 2 * count], 3, self._active, 8)
        starts = self._descend(starts, 2, turning, 8)[: 4 * count]
        starts = self._descend(starts + moved, 2, self._active, 8)[: 3 * count]
        return self._distinct(self._descend(starts, 1, self._active, 8), 1)[:count]

    def _distinct(self, starts: list[Estimate], level: int) -> list[Estimate]:
        kept: list[Estimate] = []
        cosine, metres = 1 - 4e-5 * (1 << 2 * level), 0.3 * self._solver.cell_m * (1 << level)
        for start in starts:
            if not any(start.within(other, cosine, metres) for other in kept):
                kept.append(start)
        return kept

    def _descend(self, starts: list[Estimate], level: int, active: slice, max_steps: int) -> list[Estimate]:
        """Solve on one level's planes from each distinct start. The best fit comes first."""
        solver, cell_m = self._solver, self._solver.cell_m * (1 << level)
        solver.begin(Stage(level, level, 0.1 * cell_m, 0.25, trims=0), self._samples.coarse)
        solutions = [
            solver.run(start, 0.7 * cell_m, active, max_steps, tolerance_m=0.05 * cell_m, adapt_scale=False)
            for start in self._distinct(starts, level - 1)
        ]
        return [each.estimate for each in sorted(solutions, key=lambda each: -each.equations.fit)]

    def _polish(self, start: Estimate) -> Hypothesis:
        solver, active, cell_m = self._solver, self._active, self._solver.cell_m
        solver.begin(finest_stage(cell_m), self._samples.fine)
        solution = solver.run(start, MAX_SCALE_CELLS * cell_m, active, 20, tolerance_m=0.01 * cell_m)
        strict = solver.evaluate(solution.estimate, 0.2 * cell_m)
        agreement = strict.agreement(solver.evaluate(solution.estimate, 4 * cell_m), active)
        return Hypothesis(solution, strict.modes(active), agreement)

    def _add(self, starts: list[Estimate]) -> None:
        for start in starts:
            self._record(self._polish(start))

    def _record(self, hypothesis: Hypothesis) -> None:
        """Keep the hypothesis that was polished last, with its votes."""
        self._found.append((hypothesis, self.poll.of(hypothesis.estimate, self._solver.planes())))
