"""The last fit of a rig at rest, which closes the gaps of `patches`, and the evidence on how firm it is.

It runs on the host, on samples of a bounded size, so every device shares it.
"""

import math
from typing import NamedTuple

import numpy as np

from bitforbit.rig.backends.base import Problem
from bitforbit.rig.backends.motion import median
from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.se3 import cross, dot, subtract
from bitforbit.rig.solver import patches, sampling
from bitforbit.rig.solver.gauss_newton import Estimate
from bitforbit.rig.solver.visibility import Occupancy

_WRONG = np.array([0.15] * 3 + [math.pi / 180] * 3)  # An answer this far off is wrong.
_PUSH_CELLS = 0.6  # A longer push would lose the true patches too.
# No data shows the errors of a real sensor's own beams, so these deviations are always added.
_OF_SENSORS = np.array([0.005] * 3 + [0.04 * math.pi / 180] * 3 + [0.0])
_ROUNDS, _SETTLED, _LAST_GRIDS = 12, 0.08, 3
_GRID_POINTS, _MAX_GRIDS = 50_000, 6  # A small cloud has few patches on one grid, so it gets several.
_MIN_PATCHES = 30  # on each grid
_STEPS, _OVERSHOOT = 12, 1.3  # The weights overstate the cost's curvature, so a plain step falls short.
_SCALE_MEDIANS, _MIN_MEDIAN = 3.0, 0.2
_DAMPING = np.diag([1 / 0.5**2] * 3 + [1 / 0.1**2] * 3)
_HALVINGS = (2, 3, 4)
_PUSHES, _MAX_STAY, _SLACK = 3, 0.95, 0.3
_FIRM_STAY, _FIRM_SIZE = 0.3, 0.33
_FIRM_PATCHES = 150  # Fewer can agree on a wrong answer, and pull it back when it is pushed.


class _Round(NamedTuple):
    estimate: Estimate
    centres: np.ndarray
    jacobian: np.ndarray  # (6, n), weighted
    residuals: np.ndarray


class Fit(NamedTuple):
    estimate: Estimate
    scatter: np.ndarray  # the covariance that the disagreement between regions shows
    stays: list[float]  # of each push, the share that is not pulled back
    pushes: np.ndarray
    patches: int  # on each grid

    @property
    def slack(self) -> np.ndarray:
        """The covariance that comes from patches which would form around a wrong answer just as well.

        All of them may lean one way, which no scatter shows. The share of a push that stays is their share
        of the information.
        """
        stays = np.clip(self.stays, 0, _MAX_STAY)
        steps = self.pushes.T * (_SLACK * stays / (1 - stays))
        return np.pad(linalg.product(steps, steps.T), (0, 1))

    @property
    def covariance(self) -> np.ndarray:
        return self.scatter + self.slack + np.diag(_OF_SENSORS * _OF_SENSORS)

    @property
    def firm(self) -> bool:
        """Whether the patches leave no doubt that they fix every direction."""
        size = math.fsum(self.scatter.diagonal()[:6] / (_WRONG * _WRONG))
        return (
            self.patches >= _FIRM_PATCHES and max(self.stays) < _FIRM_STAY and size < _FIRM_SIZE * _FIRM_SIZE
        )


class PatchFit:
    """Holds even samples of both clouds, where they overlap at some estimate."""

    def __init__(self, problem: Problem, near: Estimate) -> None:
        self._cell_m = cell_m = problem.cell_m
        self._push = np.minimum(_WRONG, [_PUSH_CELLS * cell_m] * 3 + [math.inf] * 3)
        source, target = (
            sampling.points_at(cloud, sampling.even_sample(cloud, 0.5 * cell_m))
            for cloud in (problem.source, problem.target)
        )
        moved, reach_m = near.applied(target), 0.5 * cell_m * patches.WIDTHS_CELLS[-1]
        self._source = source[:, Occupancy(moved, reach_m).near(source)]
        self._target = target[:, Occupancy(source, reach_m).near(moved)]
        points = self._source.shape[1] + self._target.shape[1]
        self._grids = min(_MAX_GRIDS, 1 + _GRID_POINTS // (2 * points + 1)) if points else 0

    def fit(self, start: Estimate) -> Fit | None:
        """Return None if the clouds share too few patches."""
        if (settled := self.settle(start)) is None or not (last := self._round(settled, 0, _LAST_GRIDS)):
            return None
        information = linalg.product(last.jacobian, last.jacobian.T)
        pushes = linalg.modes(information, np.diag(1 / (self._push * self._push)))[1][:_PUSHES]
        stays = [self._stay(last.estimate, push, number) for number, push in enumerate(pushes)]
        count = len(last.residuals) // (_LAST_GRIDS * self._grids)
        return Fit(last.estimate, _scatter(last, information + _DAMPING), stays, pushes, count)

    def settle(self, start: Estimate) -> Estimate | None:
        """Find patches and close their gaps, each time on other grids, until the estimate stays."""
        path = [start]
        for number in range(_ROUNDS):
            if not (found := self._round(path[-1], _LAST_GRIDS + number)):
                return None
            path.append(found.estimate)
            moved = np.array(found.estimate.step_from(path[max(0, number - 1)])[:6]) / _WRONG
            if dot(moved, moved) < _SETTLED * _SETTLED:
                break
        return path[-1]

    def _stay(self, answer: Estimate, push: np.ndarray, number: int) -> float:
        """Push the answer to either side. Return the share of the push that one round leaves."""
        starts = [answer.moved([*(sign * push).tolist(), 0.0]) for sign in (1, -1)]
        ahead, behind = (found.estimate if (found := self._round(each, number)) else each for each in starts)
        return 0.5 * float(dot(np.array(ahead.step_from(behind)[:6]) / self._push, push / self._push))

    def _round(self, at: Estimate, first: int, count: int = 1) -> _Round | None:
        if not (grids := range(first * self._grids, (first + count) * self._grids)):
            return None
        found = patches.find(self._source, self._target, at, self._cell_m, grids)
        return _closed(found, at) if len(found.gaps_m) >= _MIN_PATCHES * len(grids) else None


def _closed(found: patches.Patches, at: Estimate) -> _Round:
    """Close the gaps by reweighted least squares on Cauchy's cost, whose scale starts wide."""
    arms, step = subtract(found.centres, at.translation), np.zeros(6)
    columns = np.array([*found.normals, *cross(arms, found.normals)]) / found.sigmas_m
    for number in range(_STEPS):
        residuals = found.gaps_m / found.sigmas_m + dot(step, columns)
        scale = _SCALE_MEDIANS * max(median(abs(residuals)), _MIN_MEDIAN) * max(1, 2 - number / 3)
        roots = 1 / np.sqrt(1 + residuals * residuals / (scale * scale))
        jacobian, residuals = columns * roots, residuals * roots
        step -= _OVERSHOOT * _solved(linalg.product(jacobian, jacobian.T) + _DAMPING, jacobian, residuals)
    return _Round(at.moved([*step.tolist(), 0.0]), found.centres, jacobian, residuals)


def _solved(information: np.ndarray, jacobian: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    return linalg.product(linalg.inverse(information), linalg.product(jacobian, residuals[:, None])).ravel()


def _halved(centres: np.ndarray, region: np.ndarray) -> list[np.ndarray]:
    """Split a region's patches across its longest side."""
    along = centres[np.argmax(np.ptp(centres[:, region], axis=1)), region]
    return np.array_split(region[np.argsort(along, kind="stable")], 2)


def _scatter(last: _Round, information: np.ndarray) -> np.ndarray:
    """Compute a jackknife covariance over 4, 8 and 16 regions. A real sensor's errors span large ones."""
    regions, steps = [np.arange(len(last.residuals))], []
    for halvings in range(1, _HALVINGS[-1] + 1):
        regions = [half for region in regions for half in _halved(last.centres, region)]
        for region in regions if halvings in _HALVINGS else ():
            part = last.jacobian[:, region]
            steps.append(_solved(information - linalg.product(part, part.T), part, last.residuals[region]))
    return np.pad(linalg.product(np.array(steps).T, np.array(steps)) / len(_HALVINGS), (0, 1))
