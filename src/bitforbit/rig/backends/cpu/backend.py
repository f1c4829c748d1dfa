"""The solver's passes on a CPU. Points go through the arithmetic a row of 32 at a time."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitforbit.core import devices, machine, pool
from bitforbit.core.jit import inlined, kernel, routine
from bitforbit.core.lanes.vectors import WIDTH
from bitforbit.core.sizes import ceil_div
from bitforbit.rig.backends import constants, point_to_plane
from bitforbit.rig.backends.base import Problem, Stage
from bitforbit.rig.backends.constants import BUCKETS, LANES, MOMENTS, PLANE, RESIDUAL, SEGMENT, TILE
from bitforbit.rig.backends.cpu import plane_fit, voxel_map
from bitforbit.rig.backends.cpu.plane_fit import CACHE_WORDS, Planes, Scratch
from bitforbit.rig.backends.cpu.rows import aligned, aligned_table, over_rows
from bitforbit.rig.backends.point_to_plane import FITTED, LOCATED, OFFSET, ROW, ROW_WEIGHT, VOXEL
from bitforbit.rig.backends.voxel_hash import hash_below
from bitforbit.rig.geometry.cloud import Cloud, kernel_arrays

_quantize, _locate = over_rows(point_to_plane.quantize, LANES), over_rows(point_to_plane.locate, LANES)
_quantize_at_rest = over_rows(point_to_plane.quantize_at_rest, LANES)
_locate_at_rest = over_rows(point_to_plane.locate_at_rest, LANES)
_add_point, _add_row = over_rows(point_to_plane.add_point, LANES), over_rows(point_to_plane.add_row, LANES)
_SUMS, _NORMAL_SUMS = len(constants.PAIRS), len(constants.NORMAL_PAIRS)
_ALL = np.zeros(0, np.int32)
_POINTS_PER_CALL = 1 << 21  # Points between chances for Ctrl-C.
# A thread is worth waking for this many points; for fewer while their planes are still to be fitted.
_THREAD_POINTS, _NEW_THREAD_POINTS = 4096, 1000


class _Scan(NamedTuple):
    points: np.ndarray
    times: np.ndarray  # empty at rest
    segments: np.ndarray
    starts: np.ndarray
    epoch_s: float
    indices: np.ndarray  # empty for all points
    size: int


@inlined
def _load(scan: _Scan, first: int, offset_s: float, table: np.ndarray, loaded: np.ndarray) -> None:
    """Fill a table with 32 points and their segments. `loaded` holds each lane's segment, to skip copies."""
    points, times, segments, starts, epoch_s, indices, size = scan
    if len(indices) == 0 and first + LANES <= size:
        for lane in range(LANES):
            for axis in range(3):
                table[axis * LANES + lane] = points[np.uint64(3 * (first + lane) + axis)]
        for lane in range(LANES if len(times) else 0):
            table[3 * LANES + lane] = (times[np.uint64(first + lane)] - epoch_s) + offset_s
    else:
        for lane in range(LANES):
            at = np.uint64(min(first + lane, size - 1))
            point = np.int64(indices[at]) if len(indices) else np.int64(at)
            for axis in range(3):
                table[axis * LANES + lane] = points[np.uint64(3 * point + axis)] if first + lane < size else 0
            table[3 * LANES + lane] = (times[np.uint64(point)] - epoch_s) + offset_s if len(times) else 0.0

    segment, same = max(0, loaded[LANES - 1]), True
    low, high = starts[segment], starts[segment + 1] if segment + 1 < len(starts) else np.inf
    for lane in range(LANES):
        same &= (
            (loaded[lane] == segment) & (low <= table[3 * LANES + lane]) & (table[3 * LANES + lane] < high)
        )
    for lane in range(0 if same else LANES):
        time = table[3 * LANES + lane]
        if not low <= time < high:
            segment, left = 0, len(starts)
            while left > 1:
                segment += left // 2 if starts[np.uint64(segment + left // 2)] <= time else 0
                left -= left // 2
            low, high = starts[segment], starts[segment + 1] if segment + 1 < len(starts) else np.inf
        if loaded[lane] != segment:
            loaded[lane] = segment
            for column in range(SEGMENT):
                table[(4 + column) * LANES + lane] = segments[np.uint64(segment), column]


@kernel
def _quantize_source(
    scan: _Scan, cell: np.ndarray, view_shift: int, first: int, last: int, quantized: np.ndarray
) -> int:
    table, out = aligned_table(4 + SEGMENT, LANES).ravel(), aligned_table(3, LANES).ravel()
    loaded, segments, usable = np.full(LANES, -1), table[4 * LANES :], 0
    for row in range(first, last, LANES):
        _load(scan, row, 0.0, table, loaded)
        if len(scan.times):
            _quantize(cell, table, segments, out)
        else:
            _quantize_at_rest(cell, table, segments, out)
        for lane in range(LANES):
            for axis in range(3):
                quantized[np.uint64(4 * (row + lane) + axis)] = np.int32(out[axis * LANES + lane])
            quantized[np.uint64(4 * (row + lane) + 3)] = loaded[lane] >> view_shift
            usable += out[lane] > 0
    return usable


@routine
def _sum_lanes(sums: np.ndarray, out: np.ndarray) -> None:
    """Add each row's lanes in halves, and clear them."""
    for row in range(len(out)):
        lanes = sums[row]
        for half in (16, 8, 4, 2, 1):
            for lane in range(half):
                lanes[lane] += lanes[lane + half]
        out[row] = lanes[0]
        for lane in range(LANES):
            lanes[lane] = 0


@kernel
def _total(tiles: np.ndarray) -> np.ndarray:
    sums, out = np.zeros((tiles.shape[1], LANES)), np.empty(tiles.shape[1])
    for tile in range(len(tiles)):
        for pair in range(len(out)):
            sums[pair, tile % LANES] += tiles[tile, pair]
    _sum_lanes(sums, out)
    return out


@inlined
def _score(keys: np.ndarray, shares: np.ndarray, scores: np.ndarray) -> None:
    for lane in range(LANES):
        bucket = hash_below(plane_fit.coarser(np.int64(keys[lane]), constants.BLOCK_LEVELS), BUCKETS)
        for column in range(7):
            scores[np.uint64(bucket), column] += np.int64(shares[column * LANES + lane])


@kernel
def _pass(
    scan: _Scan,
    planes: Planes,
    params: np.ndarray,
    matches: np.ndarray,
    tiles: np.ndarray,
    queue: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Match and sum tiles. Threads claim them by counting `queue[0]` up to `queue[1]`."""
    table, loaded = aligned_table(4 + SEGMENT, LANES).ravel(), np.full(LANES, -1)
    located, sums = aligned_table(LOCATED, LANES), aligned_table(_SUMS + 7, LANES)
    segments, keys, shares = table[4 * LANES :], located[0], sums[_SUMS:].ravel()
    runs, near = np.empty((8, 2), np.int64), np.empty(8 * planes.max_records + WIDTH, np.int64)
    scratch = Scratch(runs, near, np.empty(VOXEL), np.empty(MOMENTS), np.empty(FITTED))
    tile = machine.fetch_add(queue, 0, 1)
    while tile < queue[1]:
        for first in range(tile * TILE, min(scan.size, (tile + 1) * TILE), LANES):
            row = first // LANES
            for line in range(0, (PLANE + 1) * LANES, 8):
                machine.prefetch(matches, (row + 1) * (PLANE + 1) * LANES + line)
            _load(scan, first, params[OFFSET], table, loaded)
            matched, moved = matches[row], False
            if len(scan.times):
                _locate(params, table, segments, matched, located)
            else:
                _locate_at_rest(params, table, segments, matched, located)
            for lane in range(LANES):
                moved |= keys[lane] != matched[PLANE, lane]
            if moved:
                plane_fit.rematch(planes, keys, matched, scratch)
            _add_point(params, located, matched, sums, sums)
            if len(scores):
                _score(keys, shares, scores)
        _sum_lanes(sums, tiles[tile])
        tile = machine.fetch_add(queue, 0, 1)


class Backend:
    def __init__(self, problem: Problem, threads: int) -> None:
        motion = problem.motion

        def scan(cloud: Cloud) -> _Scan:
            points, times = kernel_arrays(cloud)
            return _Scan(points, times, motion.segments, motion.starts, motion.epoch_s, _ALL, len(cloud))

        self._problem, self._threads, self._target = problem, threads, scan(problem.target)
        self._maps: dict[int, tuple[voxel_map.Map, int]] = {}
        self._stages: dict[Stage, Planes] = {}
        source, count, cell = scan(problem.source), len(problem.source), np.array([problem.cell_m])
        quantized, usable = np.empty(4 * (count + LANES), np.int32), []
        starts = range(0, count, 4 * _THREAD_POINTS)

        def quantize_part(task: int) -> None:
            first, last = starts[task], min(count, starts[task] + starts.step)
            usable.append(_quantize_source(source, cell, motion.view_shift, first, last, quantized))

        pool.for_each(quantize_part, len(starts), threads)
        self._quantized, self.source_points = quantized[: 4 * count], sum(usable)

    def _planes_of(self, stage: Stage) -> Planes:
        base, motion = stage.first // voxel_map.DEPTH * voxel_map.DEPTH, self._problem.motion
        count, threads = (
            self._target.size,
            min(self._threads, 1 + self.source_points // (4 * _THREAD_POINTS)),
        )
        if base not in self._maps:
            self._maps[base] = voxel_map.build(self._quantized, base, threads)
        voxels, max_records = self._maps[base]
        slots = 4096 if stage.first else max(min(2 * count, 1 << 15), count // 2)
        cache = aligned(np.zeros, slots, CACHE_WORDS)
        rules = stage.rules(self._problem.cell_m)
        numbers = stage.first, stage.last, stage.trims, motion.view_shift
        return Planes(voxels, motion.segments, rules, cache.view(np.int64), cache, *numbers, max_records)

    def begin(self, stage: Stage, indices: np.ndarray | None, scored: bool = False) -> None:
        if stage not in self._stages:
            self._stages[stage] = self._planes_of(stage)
        self._planes, self._scored, self._per_thread = self._stages[stage], scored, _NEW_THREAD_POINTS
        scan = self._target if indices is None else self._target._replace(indices=indices, size=len(indices))
        self._scan = scan
        self._matches = aligned(np.zeros, ceil_div(scan.size, LANES), PLANE + 1, LANES)
        self._tiles = np.empty((ceil_div(scan.size, TILE), _SUMS))

    def evaluate(self, params: np.ndarray) -> np.ndarray:
        workers, tiles = max(1, min(self._threads, self._scan.size // self._per_thread)), self._tiles
        scores = np.zeros((workers, BUCKETS if self._scored else 0, 7), np.int64)
        arguments = self._scan, self._planes, params, self._matches, tiles, (queue := np.zeros(2, np.int64))
        for first in range(0, len(tiles), _POINTS_PER_CALL // TILE):
            queue[:] = first, min(len(tiles), first + _POINTS_PER_CALL // TILE)
            pool.for_each(lambda worker: _pass(*arguments, scores[worker]), workers, workers)
        self._scores, self._per_thread = scores, _THREAD_POINTS
        return _total(tiles)

    def scores(self) -> np.ndarray:
        return self._scores.sum(0)

    def planes(self) -> np.ndarray:
        return self._matches[:, :PLANE].transpose(1, 0, 2).reshape(PLANE, -1)[:, : self._scan.size]


@contextlib.contextmanager
def opened(problem: Problem, device: devices.Device, threads: int) -> Iterator[Backend]:
    yield Backend(problem, threads)


@kernel
def _linearize(
    mount: np.ndarray, rows: np.ndarray, first: int, last: int, out: np.ndarray, tiles: np.ndarray
) -> None:
    table, sums = aligned_table(ROW, LANES), aligned_table(_NORMAL_SUMS + RESIDUAL + 1, LANES)
    for tile in range(first, last):
        for start in range(tile * TILE, min(len(rows), (tile + 1) * TILE), LANES):
            size = min(LANES, len(rows) - start)
            for lane in range(LANES):
                for column in range(ROW):
                    table[column, lane] = rows[start + min(lane, size - 1), column]
                table[ROW_WEIGHT, lane] *= lane < size
            _add_row(mount, table, sums, sums)
            for lane in range(size):
                for column in range(RESIDUAL + 1):
                    out[start + lane, column] = sums[_NORMAL_SUMS + column, lane]
        _sum_lanes(sums, tiles[tile])


def linearize(
    mount: np.ndarray, rows: np.ndarray, device: devices.Device, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    out, tiles = np.empty((len(rows), RESIDUAL + 1)), np.empty((ceil_div(len(rows), TILE), _NORMAL_SUMS))
    starts = range(0, len(tiles), _THREAD_POINTS // TILE)

    def task(number: int) -> None:
        _linearize(mount, rows, starts[number], min(len(tiles), starts[number] + starts.step), out, tiles)

    pool.for_each(task, len(starts), threads)
    return out, _total(tiles)
