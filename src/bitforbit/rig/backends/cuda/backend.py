"""The solver's passes on a GPU. The clouds are uploaded once; a pass uploads 19 numbers and downloads 60."""

import contextlib
import struct
from collections.abc import Iterator

import numpy as np

from bitforbit.core import cuda, devices
from bitforbit.core.sizes import ceil_div
from bitforbit.rig.backends import constants
from bitforbit.rig.backends.base import Problem, Stage
from bitforbit.rig.backends.constants import BUCKETS, LANES, LEVELS, PLANE, RESIDUAL, TILE
from bitforbit.rig.backends.cuda.source import THREADS, source
from bitforbit.rig.backends.point_to_plane import PASS_PARAMS, RULES
from bitforbit.rig.geometry.cloud import Cloud

_SUMS, _NORMAL_SUMS = len(constants.PAIRS), len(constants.NORMAL_PAIRS)
# kernels.cu's Setting: a Scan, a Map and a Target.
_SETTING = struct.Struct("<6qd" + f"3q{RULES}d" * LEVELS + "4q" + "3q")
_TILES_PER_SM = 16  # In one launch, so that a slow card fits their planes within 100 ms.


def _spans(gpu: cuda.Gpu, count: int, factor: int = 1) -> Iterator[tuple[int, int]]:
    """Split `count` points into launches. `factor` makes them longer, for cheap kernels."""
    step = _TILES_PER_SM * TILE * gpu.multiprocessors * factor
    return ((first, min(count, first + step)) for first in range(0, count, step))


def _blocks(threads: int) -> int:
    return ceil_div(threads, THREADS)


def _tiles(points: int) -> int:
    return ceil_div(points, TILE)


def _address(array: cuda.Array | None) -> int:
    return 0 if array is None else array.pointer


class Backend:
    def __init__(self, problem: Problem, gpu: cuda.Gpu) -> None:
        self._problem, self._gpu, self._kernels = problem, gpu, gpu.module(source())
        self._memory = memory = cuda.Memory(gpu)
        self._segments = memory.upload(problem.motion.segments)
        self._starts = memory.upload(problem.motion.starts)
        self._setting = memory.empty(_SETTING.size, np.uint8)
        self._params = memory.empty(PASS_PARAMS, np.float64)
        self._sums = memory.empty(_SUMS, np.float64)
        self._levels: dict[int, tuple[cuda.Array, cuda.Array]] = {}
        self._indices: cuda.Array | None = None
        self._planes: cuda.Array | None = None

        count, usable = len(problem.source), memory.zeros(1, np.int64)
        self._quanta = memory.empty((count, 4), np.uint32)
        self._upload(problem.source)
        self._upload_setting(Stage(0, 0, 0.0, 0.0), 0)
        for first, last in _spans(gpu, count, 16):
            grid, cell_m = _blocks(last - first), np.float64(problem.cell_m)
            self._kernels.quantize_source(
                grid, THREADS, self._setting, cell_m, first, last, self._quanta, usable
            )
        self._upload(problem.target)
        self.source_points = int(gpu.download(usable)[0])

    def _upload(self, cloud: Cloud) -> None:
        self._points = self._times = None  # The last cloud's memory can be used again.
        self._points = self._memory.upload(cloud.points)
        self._times = None if cloud.times is None else self._memory.upload(cloud.times)

    def _upload_setting(self, stage: Stage, count: int) -> None:
        motion, levels = self._problem.motion, []
        for level, rules in enumerate(stage.rules(self._problem.cell_m).tolist()):
            cells, records = self._levels.get(level, (None, None))
            levels += [_address(cells), cells.shape[0] if cells else 0, _address(records), *rules]
        is_float64 = self._points is not None and self._points.dtype == np.float64
        packed = _SETTING.pack(
            *map(_address, (self._points, self._times, self._segments, self._starts)),
            *(is_float64, len(motion.starts), motion.epoch_s),
            *(*levels, stage.first, stage.last, stage.trims, motion.view_shift),
            *(_address(self._indices), count, _address(self._planes)),
        )
        host = np.frombuffer(packed, np.uint8)
        self._gpu.copy(self._setting.pointer, host.ctypes.data, host.nbytes)

    def _build(self, level: int) -> None:
        """Build a level's hash table, with room for a cell for every point."""
        memory, kernels, quanta, count = (self._memory, self._kernels, self._quanta, self._quanta.shape[0])
        size = count + count // 4 + 1
        cells, records = memory.zeros((size, 2), np.uint64), memory.empty(count, np.uint64)
        slots, totals = memory.empty(count, np.uint32), memory.empty(size, np.uint32)
        for first, last in _spans(self._gpu, count, 16):
            grid = _blocks(last - first)
            kernels.count_cells(grid, THREADS, quanta, first, last, level, cells, size, slots)
        kernels.allocate_cells(_blocks(size), THREADS, cells, size, totals, memory.zeros(1, np.uint32))
        for first, last in _spans(self._gpu, count, 16):
            grid = _blocks(last - first)
            kernels.fill_cells(grid, THREADS, quanta, first, last, level, cells, slots, totals, records)
        self._levels[level] = cells, records

    def begin(self, stage: Stage, indices: np.ndarray | None, scored: bool = False) -> None:
        for level in range(stage.first, stage.last + 1):
            if level not in self._levels:
                self._build(level)
        self._count = count = len(self._problem.target if indices is None else indices)
        self._indices = None if indices is None else self._memory.upload(indices)
        self._planes = self._memory.zeros((PLANE + 2, count), np.float64)
        self._tiles = self._memory.empty((_tiles(count), _SUMS), np.float64)
        self._scores = self._memory.empty((BUCKETS, 7), np.int64) if scored else None
        self._upload_setting(stage, count)

    def evaluate(self, params: np.ndarray) -> np.ndarray:
        gpu, kernels = self._gpu, self._kernels
        gpu.copy(self._params.pointer, params.ctypes.data, params.nbytes)
        if self._scores:
            gpu.fill(self._scores.pointer, 0, self._scores.nbytes)
        for first, last in _spans(gpu, self._count):
            arguments = self._setting, self._params, first, last
            kernels.match(_blocks(last - first), THREADS, *arguments)
            grid = _blocks(LANES * _tiles(last - first))
            kernels.accumulate(grid, THREADS, *arguments, self._tiles, self._scores)
        kernels.total(_SUMS, LANES, self._tiles, _tiles(self._count), self._sums)
        return gpu.download(self._sums)

    def scores(self) -> np.ndarray:
        assert self._scores is not None
        return self._gpu.download(self._scores)

    def planes(self) -> np.ndarray:
        assert self._planes is not None
        return self._gpu.download(self._planes)[:PLANE]


@contextlib.contextmanager
def opened(problem: Problem, device: devices.Device, threads: int) -> Iterator[Backend]:
    gpu = cuda.gpu(device.index)
    with gpu.current():
        try:
            yield Backend(problem, gpu)
        finally:
            gpu.synchronize()  # After an interruption, kernels may still be using the memory.


def linearize(
    mount: np.ndarray, rows: np.ndarray, device: devices.Device, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    gpu = cuda.gpu(device.index)
    with gpu.current():
        memory, kernels, count = cuda.Memory(gpu), gpu.module(source()), len(rows)
        arguments = memory.upload(mount), memory.upload(rows)
        out, sums = memory.empty((count, RESIDUAL + 1), np.float64), memory.empty(_NORMAL_SUMS, np.float64)
        tiles = memory.empty((_tiles(count), _NORMAL_SUMS), np.float64)
        for first, last in _spans(gpu, count, 16):
            grid = _blocks(LANES * _tiles(last - first))
            kernels.linearize_rows(grid, THREADS, *arguments, first, last, out, tiles)
        kernels.total(_NORMAL_SUMS, LANES, tiles, _tiles(count), sums)
        return gpu.download(out), gpu.download(sums)
