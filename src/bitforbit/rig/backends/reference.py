"""The solver's passes in plain NumPy: sorted keys in place of hash tables, and no cache."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from bitforbit.core import devices, lanes
from bitforbit.rig.backends import constants, point_to_plane
from bitforbit.rig.backends.base import Problem, Stage
from bitforbit.rig.backends.constants import AXIS_BITS, CELL_BITS, LANES, PLANE, RESIDUAL, TILE
from bitforbit.rig.backends.point_to_plane import FITTED, NORMAL_AXIS, OFFSET, REFIT, SLAB, WEIGHT
from bitforbit.rig.geometry.cloud import Cloud

_quantize, _locate, _weigh, _fit, _anchor, _linearize = (
    lanes.to_numpy(getattr(point_to_plane, name))
    for name in ("quantize", "locate", "weigh", "fit", "anchor", "linearize")
)
_CELL = 1 << CELL_BITS
_SHIFTS = AXIS_BITS * np.arange(3)[:, None]


def _hash_below(values: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
    top = values.astype(np.uint64) * np.uint64(constants.HASH) >> np.uint64(32)
    return top.astype(np.int64) * sizes >> 32


def _keys(cells: np.ndarray) -> np.ndarray:
    return (cells << _SHIFTS).sum(0)


def _vertices(keys: np.ndarray, levels_up: int) -> np.ndarray:
    return ((keys >> _SHIFTS & constants.AXIS_MASK) + (1 << levels_up) // 2) >> levels_up


def _tree_sum(terms: np.ndarray) -> np.ndarray:
    """Sum over the last axis in the kernels' order: along each lane, then the lanes in halves."""
    sums = np.zeros((*terms.shape[:-1], LANES))
    for first in range(0, terms.shape[-1], LANES):
        row = terms[..., first : first + LANES]
        sums[..., : row.shape[-1]] += row
    while (half := sums.shape[-1] // 2) > 0:
        sums = sums[..., :half] + sums[..., half:]
    return sums[..., 0]


def _sums(factors: np.ndarray, pairs: list[tuple[int, int]]) -> np.ndarray:
    padded = np.pad(factors, ((0, 0), (0, -factors.shape[1] % TILE))).reshape(len(factors), -1, TILE)
    return _tree_sum(_tree_sum(np.array([padded[a] * padded[b] for a, b in pairs])))


class Backend:
    def __init__(self, problem: Problem) -> None:
        self._problem, motion = problem, problem.motion
        point = self._points(problem.source, slice(None), 0.0)
        quanta = np.array(_quantize([problem.cell_m], point, motion.at(point[3]))).astype(np.int64)
        self._source_indices = np.flatnonzero(quanta[0])
        self._quanta, self.source_points = quanta[:, self._source_indices], len(self._source_indices)
        self._views = motion.index(point[3, self._source_indices]) >> motion.view_shift << motion.view_shift
        self._levels = [self._level(level) for level in range(constants.LEVELS)]

    def _points(self, cloud: Cloud, indices: np.ndarray | slice, offset_s: float) -> np.ndarray:
        points, epoch_s = cloud.points[indices], self._problem.motion.epoch_s
        times = np.zeros(len(points)) if cloud.times is None else cloud.times[indices] - epoch_s + offset_s
        return np.vstack([points.T, times])

    def _level(self, level: int) -> tuple[np.ndarray, np.ndarray]:
        """Thin a level's cells. Return the sorted cell keys of the points that stay, and those points."""
        keys = _keys(self._quanta >> CELL_BITS + level)
        _, cell, counts = np.unique(keys, return_inverse=True, return_counts=True)
        capacity = constants.COARSE_CAPACITY if level else constants.CELL_CAPACITY
        kept = np.flatnonzero(_hash_below(self._source_indices, counts[cell]) < capacity)
        kept = kept[np.argsort(keys[kept])]
        return keys[kept], kept

    def _members(self, level: int, vertices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every pair of a voxel and a point within it."""
        (keys, kept), voxels, points = self._levels[level], [], []
        for corner in itertools.product((-1, 0), repeat=3):
            wanted = _keys(vertices + np.array(corner)[:, None])
            first, last = np.searchsorted(keys, wanted), np.searchsorted(keys, wanted, "right")
            voxels.append(voxel := np.repeat(np.arange(len(wanted)), last - first))
            points.append(kept[first[voxel] + np.arange(len(voxel)) - np.searchsorted(voxel, voxel)])
        return np.concatenate(voxels), np.concatenate(points)

    def _fitted(self, level: int, vertices: np.ndarray) -> np.ndarray:
        count, segments = vertices.shape[1], self._problem.motion.segments
        voxel, point = self._members(level, vertices)
        x, y, z = local = (self._quanta[:, point] >> level) - (vertices[:, voxel] - 1) * _CELL
        first, last = np.full(count, len(segments) - 1), np.zeros(count, np.int64)
        np.minimum.at(first, voxel, self._views[point])
        np.maximum.at(last, voxel, self._views[point])
        counts, rules = np.bincount(voxel, minlength=count), self._stage.rules(self._problem.cell_m)[level]
        viewpoints = *segments[first, 6:9].T, *segments[last, 6:9].T
        voxel_info = [*(vertices - 1 - (constants.MIDDLE >> level)), counts, *viewpoints]

        def in_slab() -> np.ndarray:
            a, b, c, middle, band = fitted[SLAB:NORMAL_AXIS, voxel].astype(np.int64)
            return abs(a * x + b * y + c * z - middle) <= band

        def moments(inside: np.ndarray, *terms: np.ndarray | int) -> np.ndarray:
            return np.array([np.bincount(voxel, inside * term, count) for term in terms])  # Exact integers.

        fitted, refitting, before = np.zeros((FITTED, count)), counts >= rules[3], np.full(count, -1.0)
        for _ in range(self._stage.trims + 1):
            sums = moments(in_slab(), 1, x, y, z, x * x, x * y, x * z, y * y, y * z, z * z)
            refitting &= sums[0] != before
            fitted[:, refitting] = np.array(_fit(rules, voxel_info, sums))[:, refitting]
            refitting, before = refitting & (fitted[REFIT] > 0), sums[0]
        along = np.arange(1, 4)[:, None] != fitted[NORMAL_AXIS, voxel]
        central = ((local >= _CELL // 2) & (local < 3 * _CELL // 2) | ~along).all(0)
        (distance,) = _anchor(rules, voxel_info, fitted[:PLANE], moments(in_slab() & central, 1, x, y, z))
        fitted[3] = np.where(fitted[WEIGHT] > 0, distance, 0)
        return fitted[:PLANE]

    def begin(self, stage: Stage, indices: np.ndarray | None, scored: bool = False) -> None:
        self._stage = stage
        self._indices = np.arange(len(self._problem.target)) if indices is None else indices
        self._planes = np.zeros((PLANE, len(self._indices)))

    def evaluate(self, params: np.ndarray) -> np.ndarray:
        point = self._points(self._problem.target, self._indices, params[OFFSET])
        located = _locate(params, point, self._problem.motion.at(point[3]), self._planes)
        keys, self._planes = located[0].astype(np.int64), np.zeros_like(self._planes)
        for level in range(self._stage.first, self._stage.last + 1):
            unmatched = np.flatnonzero((keys > 0) & (self._planes[WEIGHT] == 0))
            vertices = _vertices(keys[unmatched], level - self._stage.first)
            wanted, inverse = np.unique(_keys(vertices), return_inverse=True)
            self._planes[:, unmatched] = self._fitted(level, _vertices(wanted, 0))[:, inverse]
        factors = np.array(_weigh(params, located, self._planes))
        self._keys, self._factors = keys, factors
        return _sums(factors, constants.PAIRS)

    def scores(self) -> np.ndarray:
        scores = np.zeros((constants.BUCKETS, 7), np.int64)
        buckets = _hash_below(_keys(_vertices(self._keys, constants.BLOCK_LEVELS)), constants.BUCKETS)
        shares = self._factors[:RESIDUAL] * self._factors[RESIDUAL] * constants.SCORE_SCALE
        np.add.at(scores, buckets, shares.astype(np.int64).T)
        return scores

    def planes(self) -> np.ndarray:
        return self._planes


@contextlib.contextmanager
def opened(problem: Problem, device: devices.Device, threads: int) -> Iterator[Backend]:
    yield Backend(problem)


def linearize(
    mount: np.ndarray, rows: np.ndarray, device: devices.Device, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    factors = np.array(_linearize(mount, rows.T))
    return factors.T, _sums(factors, constants.NORMAL_PAIRS)
