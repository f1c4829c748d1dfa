"""Checks a trajectory against the source's own scans, which it should make into thin surfaces.

Poses that are late, or belong to another place on the rig, smear a wall that was seen at different times.
The solver would not notice: it moves the target to fit the smeared map.
"""

import numpy as np

from bitforbit.rig.backends.base import Problem
from bitforbit.rig.geometry import linalg
from bitforbit.rig.geometry.se3 import add, cross, dot, inverse, rotated
from bitforbit.rig.solver import sampling
from bitforbit.rig.solver.gauss_newton import IDENTITY, Estimate
from bitforbit.rig.solver.patches import UPPER, principal_axes

_POINTS, _METRES_A_SAMPLE, _MAX_POINTS = 6000, 30.0, 200_000  # A longer drive needs more points.
_VOXEL_CELLS, _MIN_COUNT, _MAX_FLATNESS, _NOISE_CELLS = 8, 8, 0.1, 0.08
_PRIOR = np.diag([1 / 0.3**2] * 3 + [1 / 0.05**2] * 3 + [1 / 0.2**2])  # It holds what the drive cannot show.
_SIGNIFICANT, _SETTLED, _STEPS = 30.0, 1.0, 20  # Chance gives a chi-square of 30 once in 10,000 times.


def _step(problem: Problem, indices: np.ndarray, estimate: Estimate) -> tuple[list[float], float]:
    """Return a Gauss-Newton step on the thickness of the voxels' planes, and the gradient's chi-square."""
    source, motion, width_m = problem.source, problem.motion, _VOXEL_CELLS * problem.cell_m
    assert source.times is not None
    times = source.times[indices] - motion.epoch_s + estimate.offset_s
    (pose, covered), segments = motion.poses(times), motion.at(times)
    arm = estimate._replace(translation=[0.0] * 3).applied(sampling.points_at(source, indices))
    body = add(arm, estimate.translation)
    world = np.array(add(rotated(pose[3:], body), pose[:3])) / width_m
    keys = np.where(covered, sampling.cell_keys(world, 1.0), -1)
    names, voxel, counts = np.unique(keys, return_inverse=True, return_counts=True)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(voxel, values) / counts  # It adds in the points' order.

    local = [axis - means(axis)[voxel] for axis in world]
    with np.errstate(all="ignore"):
        normal, smallest, second = principal_axes([means(local[a] * local[b]) for a, b in UPPER])
        flat = (names >= 0) & (counts >= _MIN_COUNT) & (second > 0.01) & (smallest < _MAX_FLATNESS * second)
    normal = [np.where(flat, part, 0.0)[voxel] for part in normal]
    noise_m = _NOISE_CELLS * problem.cell_m
    sigma_m = np.sqrt(np.where(flat, smallest, 0.0) * (width_m * width_m) + noise_m * noise_m)[voxel]
    residuals, in_body = dot(normal, local) * width_m / sigma_m, rotated(inverse(pose[3:]), normal)
    speed = dot(normal, segments[9:12]) + dot(in_body, cross(segments[12:15], body))
    roots = 1 / np.sqrt(1 + residuals * residuals / 4)
    # A plane follows its points, so only their differences count.
    columns = np.array([each - means(each)[voxel] for each in (*in_body, *cross(arm, in_body), speed)])
    columns *= roots / sigma_m
    scores = np.array([np.bincount(voxel, column * (residuals * roots)) for column in columns])
    gradient = linalg.product(scores, np.ones((len(names), 1)))
    offset = np.array(estimate.step_from(IDENTITY))[:, None]
    gradient += linalg.product(_PRIOR, offset)
    step = linalg.product(linalg.inverse(linalg.product(columns, columns.T) + _PRIOR), -gradient)
    scatter = linalg.inverse(linalg.product(scores, scores.T) + _PRIOR)
    return step.ravel().tolist(), linalg.product(gradient.T, scatter, gradient).item()


def correction(problem: Problem, plain: bool) -> Estimate | None:
    """Return the change of mount and of time that the source's scans ask of its poses, if any.

    If the answer is `plain`, nearly all planes fit the target, and a small sample is enough to clear them.
    """
    path_m = float(np.ptp(problem.motion.segments[:, 6:9], axis=0).max())
    count = min(_MAX_POINTS, int(_POINTS * max(1.0, path_m / _METRES_A_SAMPLE)))
    many = min(_MAX_POINTS, 4 * count)
    indices = sampling.sample_returns(problem.source, count if plain else many, problem.motion.span)[0]
    if not len(indices) or _step(problem, indices, IDENTITY)[1] < _SIGNIFICANT:
        return None
    indices = sampling.sample_returns(problem.source, many, problem.motion.span)[0]
    estimate = IDENTITY
    for _ in range(_STEPS):
        step, chi_square = _step(problem, indices, estimate)
        estimate = estimate.moved(step)
        if chi_square < _SETTLED:
            break
    return estimate
