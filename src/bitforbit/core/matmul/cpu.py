"""A product on the CPU: the kernel for each step, and its tiles."""

import ctypes
import functools
import math
from typing import NamedTuple

import numpy as np

from bitforbit.core import llvm, pool
from bitforbit.core.arrays import NUMPY, Layout
from bitforbit.core.matmul import cpu_kernels as kernels
from bitforbit.core.matmul import steps
from bitforbit.core.matmul.reference import CHAIN
from bitforbit.core.matmul.steps import Step
from bitforbit.core.sizes import ceil_div

_THREAD_WORK = 6_000_000  # What a thread does in the time that it takes to start one.
_UNITS_PER_THREAD = 4
_TINY = 256  # multiplications, which take less time than copying their operands
_FEW_ROWS = 32
_WAYS, _WAY_BYTES = 8, 4096  # of a level 1 cache
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Stage(NamedTuple):
    """Machine code, `void f(int64_t *words, int64_t first, int64_t last)`, that runs some of its `units`.

    The words are the addresses of out, a, b and the workspace, then `constants`. `work` counts additions,
    with a byte moved as two.
    """

    address: int
    units: int
    work: int
    constants: tuple[int, ...]


class Product:
    """out = a @ b for three layouts, on up to `threads` threads.

    Call it, or run its `stages` one after the other in the default floating-point mode. They are valid only
    while it lives.
    """

    def __init__(self, out: Layout, a: Layout, b: Layout, threads: int) -> None:
        planned, shared = steps.plan(out, a, b)
        self.stages: list[Stage] = []
        self.workspace_bytes, self._threads = shared, threads
        dtype, vector_bytes = out.dtype, llvm.vector_bytes()
        # Stages hold addresses. A cache is no owner: of what two threads make at once, it keeps only one.
        self._one, self._functions = np.ones(1, dtype), list[llvm.Function]()
        for step in planned:
            kernel, step = _choose(step, dtype, vector_bytes)
            work = _work(step, dtype.itemsize)
            sharers = max(1, min(threads, 4 * work // _THREAD_WORK))
            wanted = _UNITS_PER_THREAD * sharers if sharers > 1 else 1
            if kernel is kernels.across:
                tile = 1, _strip(step, dtype.itemsize, vector_bytes, sharers)
            else:
                tile = _tile(kernel, step, dtype.itemsize, vector_bytes, wanted)
            tiles = _count(step, *tile)
            units, scratch = min(tiles, wanted), kernels.scratch_bytes(kernel, dtype.itemsize, vector_bytes)
            constants = kernels.constants(
                step, NUMPY.address(self._one), tile, tiles, units, (shared, scratch)
            )
            self._functions.append(function := _function(kernel, dtype, vector_bytes, step.half))
            self.stages.append(Stage(function.address, units, work, constants))
            self.workspace_bytes = max(self.workspace_bytes, shared + units * scratch)

    def __call__(self, out: int, a: int, b: int, workspace: int) -> None:
        for address, units, work, constants in self.stages:
            words = np.array([out, a, b, workspace, *constants], np.int64)
            run = functools.partial(_SIGNATURE(address), NUMPY.address(words))
            threads = max(1, min(self._threads, work // _THREAD_WORK))
            pool.for_each(lambda unit, run=run: run(unit, unit + 1), units, threads)  # type: ignore[misc]


@functools.cache
def _function(kernel: kernels.Kernel, dtype: np.dtype, vector_bytes: int, half: steps.Half) -> llvm.Function:
    return llvm.Function(kernels.source(kernel, dtype, vector_bytes, half), kernels.NAME)


def _choose(step: Step, dtype: np.dtype, vector_bytes: int) -> tuple[kernels.Kernel, Step]:
    """The kernel for a step, and the step as it takes it."""
    size, lanes = dtype.itemsize, vector_bytes // dtype.itemsize
    rows, inner, columns = step.rows.size, step.inner.size, step.columns.size
    if dtype.kind != "f" or rows * inner * columns <= _TINY:
        return kernels.plain, step
    half_a, half_b = (half is not None for half in step.half)
    few = rows * columns <= min(lanes // 2, inner // (2 * CHAIN))
    if step.inner.a == step.inner.b == size and few and not (half_a or half_b):
        return kernels.dots, step
    if rows == 1:
        size_b = size // 2 if half_b else size
        if columns > 1 and step.columns.b == size_b and not half_a:
            return kernels.across, step
        if columns > 1 and step.inner.b == size_b and not half_a:
            crowded = lanes > _WAYS and step.columns.b % _WAY_BYTES == 0 and inner >= _WAYS * CHAIN
            return kernels.staggered if crowded and not half_b else kernels.along, step
        return kernels.plain, step

    def cost(step: Step) -> float:
        """Panels round both sizes up, and a result whose columns have gaps is transposed at the end."""
        height = kernels.panel_rows(vector_bytes)
        padded = ceil_div(step.rows.size, height) * height * ceil_div(step.columns.size, lanes) * lanes
        return padded * (inner + 8 + 8 * (step.columns.out != size))

    return kernels.blocks, min(step, step.transposed(), key=cost)


def _work(step: Step, itemsize: int) -> int:
    rows, inner, columns = step.rows.size, min(step.inner.size, step.span), step.columns.size
    return step.elements * inner // 2 + step.matrices * 2 * itemsize * (
        rows * columns + (rows + columns) * inner
    )


def _count(step: Step, height: int, width: int) -> int:
    return step.matrices * ceil_div(step.rows.size, height) * ceil_div(step.columns.size, width)


def _strip(step: Step, itemsize: int, vector_bytes: int, threads: int) -> int:
    """The columns of a strip: as many as give the threads equal shares, since long runs are read faster."""
    columns, least = step.columns.size, 16 * vector_bytes // itemsize
    multiple = (
        threads // math.gcd(threads, step.matrices) if step.matrices < _UNITS_PER_THREAD * threads else 1
    )
    strips = ceil_div(columns * itemsize, kernels.STRIP_BYTES * multiple) * multiple
    return ceil_div(columns, strips * least) * least


def _tile(
    kernel: kernels.Kernel, step: Step, itemsize: int, vector_bytes: int, wanted: int
) -> tuple[int, int]:
    """The rows and columns of a tile: as many as the scratch holds, or fewer, to give each thread some."""
    rows, columns, lanes = step.rows.size, step.columns.size, vector_bytes // itemsize
    if kernel is kernels.blocks:
        least = kernels.panel_rows(vector_bytes), kernels.PANEL_VECTORS * lanes
        # With few rows, reading b is the cost, and a narrow tile reads its columns from end to end.
        streams = rows <= _FEW_ROWS and 0 < step.inner.b <= itemsize
        most = kernels.BLOCK_ROWS, least[1] * (1 if streams else kernels.BLOCK_PANELS)
    else:
        least, most = (
            (1, 1 if kernel in (kernels.plain, kernels.dots) else lanes),
            (rows, ceil_div(columns, lanes) * lanes),
        )
    tile = [_even(*each) for each in zip((rows, columns), most, least, strict=True)]
    while _count(step, *tile) < wanted and (
        cuttable := [axis for axis in (0, 1) if tile[axis] > least[axis]]
    ):
        axis = max(cuttable, key=tile.__getitem__)
        tile[axis] = ceil_div(tile[axis], 2 * least[axis]) * least[axis]
    return tile[0], tile[1]


def _even(size: int, most: int, multiple: int) -> int:
    """The length of the fewest pieces of at most `most`, as a multiple."""
    return ceil_div(size, ceil_div(size, most) * multiple) * multiple
