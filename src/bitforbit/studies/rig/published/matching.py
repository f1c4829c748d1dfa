"""Poses between samples, the map of planes, and each target point's plane and weight."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from bitforbit.rig import Cloud, Trajectory
from bitforbit.rig.geometry import se3

VOXEL_M, GATE_M, HUBER_M = 0.5, 1.5, 0.05
_DOUBLING_RANGES_M = (10.0, 20.0)  # where the adaptive map's voxels become twice as large
_MIN_POINTS, _FLATNESS = 6, 0.1
_DEVIATIONS = 3.5 * 1.4826  # in units of the median deviation


class Rows(NamedTuple):
    """The five arrays of a linearisation, in float64."""

    points: np.ndarray  # (n, 3)
    plane_points: np.ndarray  # (n, 3)
    normals: np.ndarray  # (n, 3)
    poses: np.ndarray  # (n, 7): a translation, then a quaternion xyzw
    sqrt_weights: np.ndarray  # (n,)


class Path:
    """Linear and slerp interpolation. SciPy's `Slerp` gives the same poses, in several times as long."""

    def __init__(self, trajectory: Trajectory) -> None:
        poses = trajectory.poses if trajectory.mount is None else trajectory.poses @ trajectory.mount
        rotations = se3.quaternions(poses[:, :3, :3])
        cosines = (rotations[:, :-1] * rotations[:, 1:]).sum(0)
        across = rotations[:, 1:] * np.copysign(1, cosines) - rotations[:, :-1] * abs(cosines)
        sines = np.linalg.norm(across, axis=0)
        self._times, self._angles = trajectory.times, np.arctan2(sines, abs(cosines))
        self._positions = (poses[:, :3, 3] - poses[0, :3, 3]).T
        self._moves = np.diff(poses[:, :3, 3], axis=0).T
        self._rotations, self._across = rotations, across / np.maximum(sines, 1e-300)

    def at(self, times: np.ndarray) -> np.ndarray:
        """(7, n), about the first pose's position. Before and after the trajectory, its ends hold."""
        position = np.interp(times, self._times, np.arange(len(self._times)))
        index = np.minimum(position.astype(np.intp), len(self._times) - 2)
        share = position - index
        angle = share * self._angles[index]
        positions = self._positions.take(index, 1) + share * self._moves.take(index, 1)
        start, across = self._rotations.take(index, 1), self._across.take(index, 1)
        rotations = np.cos(angle) * start + np.sin(angle) * across
        return np.concatenate([positions, rotations])


def in_world(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Points (3, n) in the world frame, each by its pose (7, n)."""
    return se3.rotated(list(poses[3:]), list(points)) + poses[:3]


def _planes(points: np.ndarray, voxel_m: float) -> tuple[np.ndarray, np.ndarray]:
    """The centroids and normals of the flat voxels."""
    cells = np.floor(points / voxel_m).astype(np.int64)
    cells -= cells.min(1, keepdims=True)
    keys = np.ravel_multi_index(tuple(cells), tuple(cells.max(1) + 1))
    _, voxel, counts = np.unique(keys, return_inverse=True, return_counts=True)
    centres = np.array([np.bincount(voxel, axis) for axis in points]) / counts
    offsets, full = points - centres.take(voxel, 1), counts >= _MIN_POINTS
    scatter = np.zeros((full.sum(), 3, 3))
    for row, column in zip(*np.tril_indices(3), strict=True):
        scatter[:, row, column] = np.bincount(voxel, offsets[row] * offsets[column])[full]
    values, vectors = np.linalg.eigh(scatter)
    flat = values[:, 0] < _FLATNESS * values[:, 1]
    return centres.T[full][flat], vectors[flat, :, 0]


class Map:
    """Both maps share one tree, so that a point is looked up once."""

    def __init__(self, source: Cloud, path: Path, threads: int) -> None:
        assert source.times is not None
        local = source.points.T.astype(np.float64, order="C")
        points = in_world(path.at(source.times), local)
        doublings = np.digitize(np.linalg.norm(local, axis=0), _DOUBLING_RANGES_M)
        levels = [points, *(points[:, doublings == n + 1] for n in range(len(_DOUBLING_RANGES_M)))]
        planes = [_planes(xyz, VOXEL_M * 2**level) for level, xyz in enumerate(levels) if xyz.size]
        self._centres, self._normals = (np.concatenate(arrays) for arrays in zip(*planes, strict=True))
        self._tree, self._threads = cKDTree(self._centres, balanced_tree=False), threads

    def nearest(self, world: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The points that have a plane within the gate, those planes, and the distances from them."""
        distances, planes = self._tree.query(world.T, distance_upper_bound=GATE_M, workers=self._threads)
        near = np.flatnonzero(np.isfinite(distances))
        planes = planes[near]
        offsets = world.take(near, 1).T - self._centres.take(planes, 0)
        return near, planes, np.einsum("ni,ni->n", offsets, self._normals.take(planes, 0))

    def matched(self, points: np.ndarray, poses: np.ndarray, mount: np.ndarray) -> tuple[Rows, float]:
        """The rows that pass the filter, and the mean robust cost of all the points."""
        near, planes, residuals = self.nearest(in_world(poses, mount[:3, :3] @ points + mount[:3, 3:]))
        sizes = abs(residuals)
        # Capped, or a few points on the wrong wall would choose the offset.
        capped = np.minimum(sizes, 2 * HUBER_M)
        inner = np.minimum(capped, HUBER_M)
        cost = (inner * (2 * capped - inner)).sum() + 3 * HUBER_M**2 * (points.shape[1] - len(near))
        if len(near):
            spread = abs(residuals - np.median(residuals))
            kept = np.flatnonzero(spread <= max(_DEVIATIONS * np.median(spread), HUBER_M))
            near, planes, sizes = near[kept], planes[kept], sizes[kept]
        centres, normals = self._centres.take(planes, 0), self._normals.take(planes, 0)
        weights = np.sqrt(HUBER_M / np.maximum(sizes, HUBER_M))
        rows = Rows(points.take(near, 1).T, centres, normals, poses.take(near, 1).T, weights)
        return rows, float(cost) / points.shape[1]
