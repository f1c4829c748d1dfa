"""The mounts of several sensors that best agree with the calibrations of their pairs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.se3 import cross
from bitforbit.rig.results.calibration import Calibration
from bitforbit.rig.solver.gauss_newton import IDENTITY, Estimate

_STEPS = 8
_UNKNOWN = 30.0  # The deviation, in metres or radians, of what no pair fixes.


class Edge(NamedTuple):
    source: str
    target: str
    measured: Estimate
    information: np.ndarray  # (6, 6)
    covariance: np.ndarray  # (6, 6), with the free directions held
    fixes_all: bool


def edge(source: str, target: str, result: Calibration) -> Edge:
    free, held = result.free_directions[:, :6], result.covariance[:6, :6] + 1e-9 * np.eye(6)
    information = linalg.inverse(held + _UNKNOWN * _UNKNOWN * linalg.product(free.T, free))
    return Edge(source, target, Estimate.from_transform(result.transform), information, held, not len(free))


def chained(reference: str, edges: Sequence[Edge]) -> dict[str, Estimate]:
    """Place each sensor that the edges connect to the reference, along the first path found."""
    poses = {reference: IDENTITY}
    for _, (source, target, measured, *_) in itertools.product(edges, edges):
        if source in poses and target not in poses:
            poses[target] = poses[source].then(measured)
        elif target in poses and source not in poses:
            poses[source] = poses[target].then(measured.inverted())
    return poses


def misfit(each: Edge, poses: dict[str, Estimate]) -> list[float]:
    """The step from a pair's own answer to what the poses make of it."""
    return poses[each.source].inverted().then(poses[each.target]).step_from(each.measured)[:6]


def fixed_misfit(each: Edge, poses: dict[str, Estimate]) -> list[float]:
    """The misfit without its part along the directions that the pair leaves free."""
    step = np.array(misfit(each, poses))[:, None]
    return linalg.product(each.covariance, each.information, step).ravel().tolist()


def _jacobian(each: Edge, poses: dict[str, Estimate], columns: dict[str, slice]) -> np.ndarray:
    """The misfit's derivatives by steps of the poses, which are along the reference's axes."""
    back = poses[each.source].inverted().matrix()[:3, :3]
    arm = np.subtract(poses[each.target].translation, poses[each.source].translation)
    by_target = np.kron(np.eye(2), back)
    by_source = -by_target
    by_source[:3, 3:] = linalg.product(back, np.array(cross(arm, np.eye(3))))
    jacobian = np.zeros((6, 6 * len(columns)))
    for name, block in ((each.source, by_source), (each.target, by_target)):
        if name in columns:
            jacobian[:, columns[name]] = block
    return jacobian


def solve(reference: str, edges: Sequence[Edge]) -> tuple[dict[str, Estimate], dict[str, np.ndarray]]:
    """Return each connected sensor's pose in the reference, and the others' (6,) variances."""
    poses = chained(reference, edges)
    edges = [each for each in edges if each.source in poses]
    columns = {name: slice(6 * at, 6 * at + 6) for at, name in enumerate(list(poses)[1:])}
    size = 6 * len(columns)
    for _ in range(_STEPS):
        hessian, gradient, chi_square = np.eye(size) / (_UNKNOWN * _UNKNOWN), np.zeros((size, 1)), 0.0
        for each in edges:
            jacobian, residual = _jacobian(each, poses, columns), np.array(misfit(each, poses))[:, None]
            hessian += linalg.product(jacobian.T, each.information, jacobian)
            gradient += linalg.product(jacobian.T, each.information, residual)
            chi_square += linalg.product(residual.T, each.information, residual).item()
        covariance = linalg.inverse(hessian)
        step = linalg.product(covariance, -gradient).ravel().tolist()
        poses |= {name: poses[name].moved([*step[at], 0.0]) for name, at in columns.items()}
    # Pairs that disagree by more than their deviations allow widen every deviation.
    factor = max(1.0, chi_square / max(1, 6 * len(edges) - size))
    return poses, {name: factor * covariance.diagonal()[at] for name, at in columns.items()}


def loops(edges: Sequence[Edge]) -> Iterator[tuple[tuple[str, ...], list[float]]]:
    """Yield, for each edge that closes a loop of earlier ones, the loop's sensors and its gap as a step."""
    groups: dict[str, set[str]] = {}
    tree: list[Edge] = []
    for each in edges:
        ends = [groups.setdefault(name, {name}) for name in each[:2]]
        if ends[0] is ends[1]:
            yield _path(each.source, each.target, tree), misfit(each, chained(each.source, tree))
        else:
            tree.append(each)
            groups |= dict.fromkeys(joined := ends[0] | ends[1], joined)


def _path(first: str, last: str, tree: Sequence[Edge]) -> tuple[str, ...]:
    paths: dict[str, tuple[str, ...]] = {first: (first,)}
    while last not in paths:
        for a, b in (ends for each in tree for ends in (each[:2], each[1::-1])):
            if a in paths and b not in paths:
                paths[b] = (*paths[a], b)
    return paths[last]
