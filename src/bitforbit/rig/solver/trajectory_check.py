"""Checks a trajectory against the source's own scans, which it should make into thin surfaces.

Poses that are late, or belong to another place on the rig, smear a wall that was seen at different times.
The solver would not notice: it moves the target to fit the smeared map. So the scans give a correction of the
poses, a mount and a delay, and both it and its uncertainty are carried over to the answer.
"""

import math
from typing import NamedTuple

import numpy as np

from bitforbit.core.jit import kernel
from bitforbit.rig.backends.base import Problem
from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.se3 import add, cross, dot, inverse, rotated
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.gauss_newton import IDENTITY, Estimate
from bitforbit.rig.solver.patches import UPPER, principal_axes

_POINTS, _METRES_A_SAMPLE, _MAX_POINTS = 3000, 30.0, 200_000  # A longer drive needs more points.
_MANY, _TARGET_SHARE = 16, 4
_CLEARED = np.array([0.01] * 3 + [0.002] * 3 + [0.002])  # A small sample must fix the answer this well.
_VOXEL_CELLS, _MIN_COUNT, _MAX_FLATNESS, _MIN_SPREAD = 8, 8, 0.1, 0.01
_NOISE = 0.01  # in voxels
_TRIMS, _TRIM_VARIANCES = 3, 5.0
_PRIOR = np.diag([1 / 0.3**2] * 3 + [1 / 0.05**2] * 3 + [1 / 0.2**2])  # It holds what the drive cannot show.
_SIGNIFICANT, _SETTLED, _STEPS = 30.0, 1.0, 20  # Chance gives a chi-square of 30 once in 10,000 times.
# A point's terms: the three that move a plane, the seven of the correction, and its distance from the plane.
_PLANE, _CORRECTION, _DISTANCE = slice(0, 3), slice(3, 10), 10


class Check(NamedTuple):
    correction: Estimate  # of the mount and the time
    significant: bool
    shift: np.ndarray  # (7,), what the correction does to the answer, to first order
    spreads: np.ndarray  # (7, 7), the same for one deviation of it along each of its independent directions


class _Placed(NamedTuple):
    keys: np.ndarray  # of the points' voxels, or -1 outside the trajectory
    local: np.ndarray  # (3, n), from a voxel's corner, in voxels
    frames: np.ndarray  # (13, n): the point in the body's frame, the attitude, the velocity and the rate


class _Planes(NamedTuple):
    keys: np.ndarray
    shapes: np.ndarray  # (13, n), in voxels: the centre, the normal, two axes along the plane, the thickness


class _Fit(NamedTuple):
    step: np.ndarray
    information: np.ndarray
    planes: _Planes
    follows: np.ndarray  # (n, 3, 7), how each plane moves with the correction


def check(problem: Problem, answer: Estimate, active: slice, plain: bool) -> Check:
    """Find what the source's scans say of its poses, and what that means for the `active` part of an answer.

    If the answer is `plain`, nearly all planes fit the target, and a small sample may clear the poses.
    """
    path_m = float(np.ptp(problem.motion.segments[:, 6:9], axis=0).max())
    count = min(_MAX_POINTS, int(_POINTS * max(1.0, path_m / _METRES_A_SAMPLE) * (1 if plain else _MANY)))
    indices = sampling.sample_returns(problem.source, count, problem.motion.span)[0]
    correction = IDENTITY
    first = fit = _fit(problem, indices, correction, 1 if plain else _TRIMS)
    for _ in range(0 if plain else _STEPS):
        if _chi_square(fit.step, fit) < _SETTLED:
            break
        correction = correction.moved(fit.step.tolist())
        fit = _fit(problem, indices, correction, _TRIMS)
    correction = correction.moved(fit.step.tolist())
    step, spreads = np.array(correction.step_from(IDENTITY)), linalg.modes(_PRIOR, fit.information)[1]
    influence = _influence(problem, first, answer, active, count // _TARGET_SHARE)
    moves = linalg.product(np.vstack([step, spreads]), influence.T)
    significant = _chi_square(step, fit) >= _SIGNIFICANT
    if plain and (significant or (abs(moves[1:]) > _CLEARED).any()):
        return check(problem, answer, active, False)
    return Check(correction, significant, moves[0], moves[1:])


def _chi_square(step: np.ndarray, fit: _Fit) -> float:
    return linalg.product(step[None], fit.information, step[:, None]).item()


def _fit(problem: Problem, indices: np.ndarray, at: Estimate, trims: int) -> _Fit:
    """Take a Gauss-Newton step on the thickness of the voxels' planes."""
    placed = _place(problem, problem.source, indices, at)
    planes, voxel = _planes(placed, trims)
    sums, weights = _match(problem, placed, voxel, planes)
    for pivot in range(3):  # A plane follows its points, so only what it cannot follow counts.
        row = sums[:, pivot] / sums[:, pivot, pivot, None]
        sums -= sums[:, :, pivot, None] * row[:, None]
        sums[:, pivot] = row
    total, weight = _total(sums), 1 + _total(weights)
    variance = max(0.01, (1 + total[_DISTANCE, _DISTANCE]) / max(1.0, weight - 3 * len(sums)))
    curvature = max(0.5, 2 * (1 + _total(weights * weights)) / weight - 1)  # The weights overstate it.
    gain, own = curvature / variance, np.array(at.step_from(IDENTITY))
    hessian = gain * curvature * total[_CORRECTION, _CORRECTION] + _PRIOR
    gradient = gain * total[_CORRECTION, _DISTANCE] + _PRIOR.diagonal() * own
    step = -linalg.product(linalg.inverse(hessian), gradient[:, None]).ravel()
    # Where voxels disagree after the step by more than their points' noise, that scatter is the uncertainty.
    moved = dot(sums[:, _CORRECTION, _CORRECTION].T, curvature * step)
    scores = gain * (sums[:, _CORRECTION, _DISTANCE].T + moved)
    ratios, rows = linalg.modes(linalg.product(scores, scores.T), hessian)
    duals = linalg.product(rows, hessian)
    information = linalg.product(duals.T / np.maximum(ratios, 1), duals)
    step[:3] -= cross(at.translation, step[3:6])  # A step turns about the estimate's own origin.
    return _Fit(step, information, planes, sums[:, _PLANE, _CORRECTION])


def _influence(problem: Problem, fit: _Fit, answer: Estimate, active: slice, count: int) -> np.ndarray:
    """Return the answer's derivative by the correction, which moves the planes and the target's points.

    The two cancel where both sensors see a surface from the same poses, as a front and a rear one do not.
    """
    indices = sampling.sample_returns(problem.target, count, problem.motion.span)[0]
    placed, keys = _place(problem, problem.target, indices, answer), fit.planes.keys
    voxel = np.searchsorted(keys, placed.keys)
    voxel[np.append(keys, -2)[voxel] != placed.keys] = -1
    sums = _match(problem, placed, voxel, fit.planes)[0]
    hessian = _total(sums)[_CORRECTION, _CORRECTION] + _PRIOR
    followed = linalg.product(sums[:, _PLANE, _CORRECTION].reshape(-1, 7).T, fit.follows.reshape(-1, 7))
    influence = np.zeros((7, 7))
    influence[active] = linalg.product(linalg.inverse(hessian[active, active]), (followed - hessian)[active])
    influence[:3] += cross(influence[3:6], answer.translation)
    return influence


def _total(values: np.ndarray) -> np.ndarray:
    """Add along the first axis, in order."""
    rows = values.reshape(len(values), math.prod(values.shape[1:]))
    return linalg.product(np.ones((1, len(values))), rows).reshape(values.shape[1:])


def _place(problem: Problem, cloud: Cloud, indices: np.ndarray, at: Estimate) -> _Placed:
    assert cloud.times is not None
    motion, body = problem.motion, at.applied(sampling.points_at(cloud, indices))
    times = cloud.times[indices] - motion.epoch_s + at.offset_s
    (pose, covered), twists = motion.poses(times), motion.at(times)[9:15]
    world = np.array(add(rotated(pose[3:], body), pose[:3])) / (_VOXEL_CELLS * problem.cell_m)
    keys = np.where(covered, sampling.cell_keys(world, 1.0), -1)
    return _Placed(keys, world - np.floor(world), np.vstack([body, pose[3:], twists]))


def _planes(placed: _Placed, trims: int) -> tuple[_Planes, np.ndarray]:
    """Fit a trimmed plane in each voxel. Return the flat ones, and each point's number among them, or -1."""
    keys, voxel = np.unique(placed.keys, return_inverse=True)
    terms, kept = np.vstack([np.ones(len(voxel)), placed.local]), np.ones(len(voxel))
    with np.errstate(all="ignore"):
        for trim in range(trims + 1):
            sums = _products(voxel, len(keys), terms, kept).T
            counts, centres = sums[0, 0], sums[0, 1:] / sums[0, 0]
            scatter = [sums[1 + a, 1 + b] / counts - centres[a] * centres[b] for a, b in UPPER]
            normal, thickness, spread = principal_axes(scatter)
            if trim < trims:
                off = dot(np.array(normal).take(voxel, 1), placed.local) - dot(normal, centres)[voxel]
                kept = 1.0 * (off * off < _TRIM_VARIANCES * (thickness + _NOISE * _NOISE)[voxel])
        flat = (keys >= 0) & (counts >= _MIN_COUNT) & (spread > _MIN_SPREAD)
        flat &= thickness < _MAX_FLATNESS * spread
    normals = np.array(normal)[:, flat]
    along = cross(normals, np.eye(3)[:, abs(normals).argmin(0)])
    shapes = np.vstack([centres[:, flat], normals, along, cross(normals, along), thickness[flat]])
    return _Planes(keys[flat], shapes), np.where(flat, np.cumsum(flat) - 1, -1)[voxel]


def _match(problem: Problem, placed: _Placed, voxel: np.ndarray, planes: _Planes) -> tuple[np.ndarray, ...]:
    """Return each plane's weighted sums of the products of its points' terms, and the points' weights."""
    used, width_m = np.flatnonzero(voxel >= 0), _VOXEL_CELLS * problem.cell_m
    shapes, frames = planes.shapes.take(voxel[used], 1), placed.frames.take(used, 1)
    local, normal, body = placed.local.take(used, 1) - shapes[:3], shapes[3:6], frames[:3]
    in_body = rotated(inverse(frames[3:7]), normal)
    turning, off = cross(body, in_body), dot(normal, local)
    speed, variance = dot(normal, frames[7:10]) + dot(turning, frames[10:]), shapes[12] + _NOISE * _NOISE
    plane = np.ones(len(used)), dot(shapes[6:9], local), dot(shapes[9:12], local)
    terms = np.array([*plane, *in_body, *turning, speed, off * width_m])
    weights = 1 / (1 + off * off / (4 * variance))
    return _products(voxel[used], len(planes.keys), terms, weights / (variance * width_m * width_m)), weights


def _products(voxel: np.ndarray, count: int, terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    _add_products(voxel, terms.T.copy(), weights, sums := np.zeros((count, len(terms), len(terms))))
    return sums


@kernel
def _add_products(voxel: np.ndarray, terms: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    for point in range(len(voxel)):
        at = voxel[point]
        for row in range(terms.shape[1]):
            weighted = weights[point] * terms[point, row]
            for column in range(terms.shape[1]):
                sums[at, row, column] += weighted * terms[point, column]
