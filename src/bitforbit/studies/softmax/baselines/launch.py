"""The variants on a GPU, as launches on CuPy's current stream or as a graph. Importing it needs CuPy.

Launches go straight to the driver with their arguments ready, since `core.cuda` makes cooperative ones only
on its own stream.
"""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from bitforbit.core import cuda, nvrtc
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div
from bitforbit.studies.harness.timing import looped
from bitforbit.studies.softmax.baselines import cudnn, variants
from bitforbit.studies.softmax.baselines.variants import BARRIER_WORDS, CUDNN, THREADS, Plane, Variant
from bitforbit.studies.softmax.workloads import ABSOLUTE, RELATIVE

_MAX_ROWS = 65_535  # A grid is no taller.

Launch = Callable[[int], Any]  # It takes a stream.


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("x", "out", "stats", "spare", "barriers", "stamps")),
        *((name, ctypes.c_int) for name in ("rows", "columns", "tiles", "phase", "option")),
    )


class _Comparison(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("out", "expected", "verdict", "count")),
        *((name, ctypes.c_double) for name in ("absolute", "relative")),
    )


def identity(index: int) -> tuple[bytes, int]:
    """A GPU's serial number and compute capability, found without opening it."""
    card = cupy.cuda.runtime.getDeviceProperties(index)
    return bytes(cuda.call("cuDeviceGetUuid", index).bytes), 10 * card["major"] + card["minor"]


def select(index: int) -> cuda.Gpu:
    """Make a GPU current for the rest of this worker process."""
    cupy.cuda.Device(index).use()
    with (gpu := cuda.gpu(index)).selected():
        return gpu


@functools.cache
def _module(index: int, tile: int, tracing: bool) -> Any:
    code = nvrtc.cubin(variants.source(tile, tracing), select(index).capability)
    return cuda.call("cuModuleLoadData", code)


def _launch(function: Any, grid: tuple[int, int], argument: ctypes.Structure, cooperative: bool) -> Launch:
    arguments = (ctypes.POINTER(type(argument)) * 1)(ctypes.pointer(argument))  # This keeps it alive.
    shape = (*grid, 1, THREADS, 1, 1, 0)
    name, extra = ("cuLaunchCooperativeKernel", ()) if cooperative else ("cuLaunchKernel", (0,))
    return lambda stream: cuda.call(name, function, *shape, stream, ctypes.addressof(arguments), *extra)


def _stream() -> int:
    return cupy.cuda.get_current_stream().ptr


def fill(array: Any, byte: int) -> None:
    cupy.cuda.runtime.memsetAsync(array.data.ptr, byte, array.nbytes, _stream())


def poison(array: Any) -> None:
    fill(array, 0xFF)


def copy(to: Any, source: Any) -> None:
    runtime = cupy.cuda.runtime
    runtime.memcpyAsync(to.data.ptr, source.data.ptr, to.nbytes, runtime.memcpyDefault, _stream())


def zeros(shape: int | tuple[int, ...], dtype: Any) -> Any:
    fill(array := cupy.empty(shape, dtype), 0)
    return array


@functools.cache
def _capturing(index: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True)


class Graph:
    """A CUDA graph of what `work` queues, repeated. `kernels` counts the nodes that launch one."""

    def __init__(self, index: int, work: Callable[[], Any], times: int = 1) -> None:
        self._work = work  # It holds the arrays.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # A first launch loads its kernel.
        with _capturing(index) as stream:
            cuda.call("cuStreamBeginCapture", stream.ptr, mode)
            try:
                for _ in range(times):
                    work()
            except BaseException:
                driver.cuStreamEndCapture(stream.ptr)
                raise
            graph = cuda.call("cuStreamEndCapture", stream.ptr)
        try:
            count = cuda.call("cuGraphGetNodes", graph, 0)[1]
            nodes = cuda.call("cuGraphGetNodes", graph, count)[0]
            kinds = [cuda.call("cuGraphNodeGetType", node) for node in nodes]
            self.kernels = kinds.count(driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL)
            self._ready = cuda.call("cuGraphInstantiate", graph, 0)
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._ready)

    def __call__(self) -> None:
        cuda.call("cuGraphLaunch", self._ready, _stream())


class Launches:
    """A variant from one array into another. Calling it queues its launches one by one."""

    def __init__(self, variant: Variant, tile: int, x: Any, out: Any, tracing: bool = False) -> None:
        if x.ndim != 2 or x.dtype != np.float32 or not x.flags.c_contiguous or not 0 < len(x) <= _MAX_ROWS:
            raise Error(f"A variant takes a contiguous float32 matrix of 1 to {_MAX_ROWS:,} rows.")
        self.variant, self.x, self.out, self._index = variant, x, out, x.device.id
        (rows, columns), tiles = x.shape, ceil_div(x.shape[1], tile)
        self.stats = cupy.empty((len(Plane), rows, tiles), np.float32)
        self.spare = cupy.empty(x.shape if tracing or variant.family == CUDNN else 1, np.float32)
        self.barriers = zeros((rows, BARRIER_WORDS), np.uint32)
        self.stamps = zeros(1 + tracing * 3 * len(variant.phases) * rows * tiles, np.uint32)
        addresses = [array.data.ptr for array in (x, out, self.stats, self.spare, self.barriers, self.stamps)]

        module, self._launches = _module(self._index, tile, tracing), []
        for phase, step in enumerate(variant.steps):
            function = cuda.call("cuModuleGetFunction", module, step.kernel.encode())
            height = self._wave(function, rows, tiles) if variant.persistent else rows
            job = _Job(*addresses, rows, columns, tiles, phase, step.option)
            grid = (1 if step.by_row else tiles, height)
            self._launches.append(_launch(function, grid, job, variant.persistent))
        if variant.family == CUDNN:
            last = functools.partial(cudnn.softmax, self._index, x.shape, self.spare.data.ptr, out.data.ptr)
            last(_stream())  # Whatever cuDNN sets up must not fall into a capture.
            self._launches.append(last)

    def _wave(self, function: Any, rows: int, tiles: int) -> int:
        """The rows that are resident at once, evened out over the fewest waves."""
        blocks_each = cuda.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, THREADS, 0)
        if not (resident := blocks_each * cuda.gpu(self._index).multiprocessors // tiles):
            raise Error(f"A row of {tiles:,} tiles does not fit on this GPU at once. Give narrower rows.")
        return math.ceil(rows / math.ceil(rows / resident))

    def __call__(self) -> None:
        stream = _stream()
        for launch in self._launches:
            launch(stream)

    def runner(self, times: int = 1) -> Callable[[], None]:
        """A function that runs the variant `times` times, as one graph if the variant uses graphs."""
        return Graph(self._index, self, times) if self.variant.graph else looped(self, times)


def called(variant: Variant, tile: int, x: Any) -> Any:
    """A variant as a plain function. A graph holds addresses, so each call captures its own."""
    out = cupy.empty(x.shape, x.dtype)
    Launches(variant, tile, x, out).runner()()
    return out


def compare(tile: int, out: Any, expected: Any, verdicts: Any, number: int) -> None:
    """Add to one row of `verdicts` the count of wrong elements, and a digest of the bits."""
    index, verdict = out.device.id, verdicts.data.ptr + number * verdicts.strides[0]
    function = cuda.call("cuModuleGetFunction", _module(index, tile, False), b"compare")
    job = _Comparison(out.data.ptr, expected.data.ptr, verdict, out.size, ABSOLUTE, RELATIVE)
    blocks = min(4 * cuda.gpu(index).multiprocessors, ceil_div(out.size, 16 * THREADS))
    _launch(function, (blocks, 1), job, False)(_stream())
