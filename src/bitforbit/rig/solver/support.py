"""Which points speak for an estimate and which against it, so that two estimates can be compared."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from bitforbit.rig.backends.base import Problem
from bitforbit.rig.geometry.se3 import dot
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.gauss_newton import Estimate
from bitforbit.rig.solver.sampling import Samples
from bitforbit.rig.solver.visibility import View

_VIEW_POINTS, _SOURCE_VOTERS = 60_000, 2048
_ON_PLANE_CELLS = 0.3
_SEEN_THROUGH_VOTES = -3


class Support(NamedTuple):
    """The votes of a sample of the target's points and, at rest, of the source's too."""

    votes: np.ndarray
    near: tuple[int, int]  # points beside the other sensor's: the target's, then the source's
    seen_through: tuple[int, int]  # points in space that the other sensor saw to be empty

    @property
    def score(self) -> int:
        return int(self.votes.sum())

    @property
    def contradicted(self) -> float:
        """The share of the points that the other sensor saw through, among those that it can speak of."""
        return sum(self.seen_through) / max(1, sum(self.near) + sum(self.seen_through))

    def lead_over(self, other: "Support") -> float:
        """From -1 to 1: the net share of this estimate among the votes in which the two differ.

        Surfaces that both fit, such as the ground, would drown the difference in a ratio of scores.
        """
        return (self.score - other.score) / (int(abs(self.votes - other.votes).sum()) + 30)


class Poll:
    """Takes the votes. Only a sensor that stays in one place shows which space is empty."""

    def __init__(self, problem: Problem, samples: Samples) -> None:
        self._problem, self._samples = problem, samples

    @cached_property
    def views(self) -> tuple[View, View]:
        """The source's view and the target's."""
        clouds, cell_m = (self._problem.source, self._problem.target), self._problem.cell_m
        source, target = (View(sampling.sample_points(cloud, _VIEW_POINTS), cell_m) for cloud in clouds)
        return source, target

    @cached_property
    def _voters(self) -> tuple[np.ndarray, np.ndarray]:
        source, target = self._problem.source, self._problem.target
        indices = sampling.spread_sample(source, _SOURCE_VOTERS)
        return sampling.points_at(target, self._samples.fine), sampling.points_at(source, indices)

    def of(self, estimate: Estimate, planes: np.ndarray) -> Support:
        """`planes` are those that the fine sample was matched to at this estimate."""
        *normal, distance, weight, _ = planes
        world = sampling.in_world(self._problem, self._problem.target, self._samples.fine, estimate)
        on_plane = (weight > 0) & (
            abs(dot(normal, world) - distance) < _ON_PLANE_CELLS * self._problem.cell_m
        )
        if not self._samples.stationary:
            return Support(on_plane.astype(np.int64), (0, 0), (0, 0))
        placed = estimate.applied(self._voters[0]), estimate.inverted().applied(self._voters[1])
        near = [view.near(points) for view, points in zip(self.views, placed, strict=True)]
        through = [view.seen_through(points) for view, points in zip(self.views, placed, strict=True)]
        through = [seen & ~beside for seen, beside in zip(through, near, strict=True)]
        votes = np.concatenate([on_plane, *near]).astype(np.int64)
        votes[len(on_plane) :] += _SEEN_THROUGH_VOTES * np.concatenate(through)
        (a, b), (c, d) = ([int(each.sum()) for each in pair] for pair in (near, through))
        return Support(votes, (a, b), (c, d))
