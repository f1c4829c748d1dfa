"""The solver's passes on a GPU. The clouds go up once; a pass sends 19 numbers up and brings 60 down."""

import contextlib
import struct
from collections.abc import Iterator

import numpy as np

from bitforbit.core import cuda, devices
from bitforbit.core.sizes import ceil_div
from bitforbit.rig.backends.base import Problem, Stage
from bitforbit.rig.backends.constants import (
    BUCKETS,
    LANES,
    LEVELS,
    NORMAL_PAIRS,
    PAIRS,
    PLANE,
    RESIDUAL,
    TILE,
)
from bitforbit.rig.backends.cuda.source import THREADS, source
from bitforbit.rig.backends.point_to_plane import ATTEMPT, RULES
from bitforbit.rig.geometry.cloud import Cloud

# kernels.cu's Setting: a Scan, a Map and a Target.
_SETTING = struct.Struct("<6qd" + f"3q{RULES}d" * LEVELS + "4q" + "3q")
_SPAN_TILES = 16  # For each multiprocessor, in one launch: a slow card then fits their planes within 100 ms.


def _spans(gpu: cuda.Gpu, count: int, times: int = 1) -> Iterator[tuple[int, int]]:
    step = _SPAN_TILES * TILE * gpu.multiprocessors * times
    return ((first, min(count, first + step)) for first in range(0, count, step))


def _blocks(threads: int) -> int:
    return ceil_div(threads, THREADS)


def _tiles(points: int) -> int:
    return ceil_div(points, TILE)


def _address(array: cuda.Array | None) -> int:
    return 0 if array is None else array.pointer


class Engine:
    def __init__(self, problem: Problem, gpu: cuda.Gpu) -> None:
        self._problem, self._gpu, self._kernels = problem, gpu, gpu.module(source())
        self._memory = memory = cuda.Memory(gpu)
        self._segments, self._starts = (
            memory.upload(problem.motion.segments),
            memory.upload(problem.motion.starts),
        )
        self._setting, self._attempt = (
            memory.empty(_SETTING.size, np.uint8),
            memory.empty(ATTEMPT, np.float64),
        )
        self._sums = memory.empty(len(PAIRS), np.float64)
        self._levels: dict[int, tuple[cuda.Array, cuda.Array]] = {}
        self._chosen: cuda.Array | None = None
        self._planes: cuda.Array | None = None

        count, usable = len(problem.source), memory.zeros(1, np.int64)
        self._placed = memory.empty((count, 4), np.uint32)
        self._send(problem.source)
        self._set(Stage(0, 0, 0.0, 0.0), 0)
        for first, last in _spans(gpu, count, 16):
            grid, cell_m = _blocks(last - first), np.float64(problem.cell_m)
            self._kernels.place(grid, THREADS, self._setting, cell_m, first, last, self._placed, usable)
        self._send(problem.target)
        self.source_points = int(gpu.download(usable)[0])

    def _send(self, cloud: Cloud) -> None:
        self._points = self._times = None  # The last cloud's memory can be used again.
        self._points = self._memory.upload(cloud.points)
        self._times = None if cloud.times is None else self._memory.upload(cloud.times)

    def _set(self, stage: Stage, count: int) -> None:
        motion, levels = self._problem.motion, []
        for level, rules in enumerate(stage.rules(self._problem.cell_m).tolist()):
            cells, records = self._levels.get(level, (None, None))
            levels += [_address(cells), cells.shape[0] if cells else 0, _address(records), *rules]
        wide = self._points is not None and self._points.dtype == np.float64
        packed = _SETTING.pack(
            *map(_address, (self._points, self._times, self._segments, self._starts)),
            *(wide, len(motion.starts), motion.epoch_s),
            *(*levels, stage.first, stage.last, stage.trims, motion.view_shift),
            *(_address(self._chosen), count, _address(self._planes)),
        )
        host = np.frombuffer(packed, np.uint8)
        self._gpu.copy(self._setting.pointer, host.ctypes.data, host.nbytes)

    def _build(self, level: int) -> None:
        """Every point could have a cell of its own, and the table must still have room."""
        memory, kernels, placed, count = self._memory, self._kernels, self._placed, self._placed.shape[0]
        size = count + count // 4 + 1
        cells, records = memory.zeros((size, 2), np.uint64), memory.empty(count, np.uint64)
        slots, crowds = memory.empty(count, np.uint32), memory.empty(size, np.uint32)
        for first, last in _spans(self._gpu, count, 16):
            kernels.count_cells(
                _blocks(last - first), THREADS, placed, first, last, level, cells, size, slots
            )
        kernels.allot(_blocks(size), THREADS, cells, size, crowds, memory.zeros(1, np.uint32))
        for first, last in _spans(self._gpu, count, 16):
            kernels.group(
                _blocks(last - first), THREADS, placed, first, last, level, cells, slots, crowds, records
            )
        self._levels[level] = cells, records

    def begin(self, stage: Stage, chosen: np.ndarray | None, scored: bool = False) -> None:
        for level in range(stage.first, stage.last + 1):
            if level not in self._levels:
                self._build(level)
        self._count = count = len(self._problem.target if chosen is None else chosen)
        self._chosen = None if chosen is None else self._memory.upload(chosen)
        self._planes = self._memory.zeros((PLANE + 2, count), np.float64)
        self._tiles = self._memory.empty((_tiles(count), len(PAIRS)), np.float64)
        self._scores = self._memory.empty((BUCKETS, 7), np.int64) if scored else None
        self._set(stage, count)

    def evaluate(self, attempt: np.ndarray) -> np.ndarray:
        gpu, kernels = self._gpu, self._kernels
        gpu.copy(self._attempt.pointer, attempt.ctypes.data, attempt.nbytes)
        if self._scores:
            gpu.fill(self._scores.pointer, 0, self._scores.nbytes)
        for first, last in _spans(gpu, self._count):
            given = self._setting, self._attempt, first, last
            kernels.match(_blocks(last - first), THREADS, *given)
            kernels.accumulate(
                _blocks(LANES * _tiles(last - first)), THREADS, *given, self._tiles, self._scores
            )
        kernels.total(len(PAIRS), LANES, self._tiles, _tiles(self._count), self._sums)
        return gpu.download(self._sums)

    def scores(self) -> np.ndarray:
        assert self._scores is not None
        return self._gpu.download(self._scores)

    def planes(self) -> np.ndarray:
        assert self._planes is not None
        return self._gpu.download(self._planes)[:PLANE]


@contextlib.contextmanager
def opened(problem: Problem, device: devices.Device, threads: int) -> Iterator[Engine]:
    gpu = cuda.gpu(device.index)
    with gpu.current():
        try:
            yield Engine(problem, gpu)
        finally:
            gpu.synchronize()  # After an interruption, kernels may still be using the memory.


def linearize(
    mount: np.ndarray, rows: np.ndarray, device: devices.Device, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    gpu = cuda.gpu(device.index)
    with gpu.current():
        memory, kernels, count = cuda.Memory(gpu), gpu.module(source()), len(rows)
        given = memory.upload(mount), memory.upload(rows)
        out, sums = (
            memory.empty((count, RESIDUAL + 1), np.float64),
            memory.empty(len(NORMAL_PAIRS), np.float64),
        )
        tiles = memory.empty((_tiles(count), len(NORMAL_PAIRS)), np.float64)
        for first, last in _spans(gpu, count, 16):
            kernels.linearize_rows(
                _blocks(LANES * _tiles(last - first)), THREADS, *given, first, last, out, tiles
            )
        kernels.total(len(NORMAL_PAIRS), LANES, tiles, _tiles(count), sums)
        return gpu.download(out), gpu.download(sums)
