"""Launches an operation on the caller's stream. Nothing synchronises, so a CUDA graph can capture it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core import cuda, devices
from bitforbit.core.arrays import Layout, Library
from bitforbit.core.sizes import ceil_div
from bitforbit.softmax import cuda_source, launch_config, validation
from bitforbit.softmax.arithmetic import Operation
from bitforbit.softmax.geometry import Geometry
from bitforbit.softmax.launch_config import PORTABLE_CLUSTER, GpuLimits, LaunchConfig

MAX_CLUSTER = 16
_ACCESS = launch_config.MAX_ACCESS_BYTES


@functools.cache
def limits_of(gpu: cuda.Gpu) -> GpuLimits:
    max_cluster = min(MAX_CLUSTER, 1 << gpu.multiprocessors.bit_length() - 1)
    return GpuLimits(gpu.multiprocessors, max_cluster if gpu.capability >= cuda.HOPPER else 1, gpu.overlaps)


class Launches:
    """The kernels of one launch configuration. `fits` is False if the GPU has no room for its cluster."""

    def __init__(
        self, gpu: cuda.Gpu, operation: Operation, rows: Geometry, chunk: int, config: LaunchConfig
    ) -> None:
        variant = cuda_source.Variant.of(operation, rows, chunk, config)
        self.integer_arguments = cuda_source.integer_arguments(rows, config)
        grid = ceil_div(rows.rows, config.rows_per_block * config.interleaved)
        threads, cluster = config.threads, config.cluster
        self.kernels: list[Callable[..., None]] = []
        with gpu.current():
            module = gpu.module(cuda_source.source(variant))
            for name in variant.kernels:
                kernel = getattr(module, name)
                self.fits = cluster <= PORTABLE_CLUSTER or kernel.allow_cluster(cluster, threads)
                parts = 1 if operation.per_row and name == "write_results" else config.parts or 1
                self.kernels.append(kernel.on_stream(grid * parts, threads, cluster, config.overlap > 0))
        partials = (operation.phases - 1) * rows.rows * rows.tiles if config.parts else 0
        self.workspace_bytes = (4 if operation.moment else 2) * partials * rows.real.itemsize


class Kernels:
    """One plan's launches, chosen for each alignment of the arrays when it first occurs."""

    def __init__(
        self, operation: Operation, rows: Geometry, library: Library, device: str, threads: int | None
    ) -> None:
        self._operation, self._rows, self._library, self._device = operation, rows, library, device
        self._gpu = cuda.gpu(devices.resolve(device).index)
        self._stream = library.stream_finder(device)
        self._by_alignment: dict[tuple[int, ...], tuple[Launches, Callable[[], Any] | None]] = {}

    def __call__(self, addresses: tuple[int, ...], temperature: float, ignored: int, fresh: bool) -> None:
        """`addresses` are those of x, g, out, temperatures, tokens, upstream and entropies; 0 if unused."""
        if not self._gpu.is_selected():
            with self._gpu.selected():
                return self(addresses, temperature, ignored, fresh)
        misalignment = addresses[0] % _ACCESS, addresses[1] % _ACCESS, addresses[2] % _ACCESS
        launches, allocate = self._by_alignment.get(misalignment) or self._prepare(misalignment)
        # The array library's allocator is ordered with the stream, and safe under graph capture.
        workspace = allocate and allocate()
        partials, stream = self._library.address(workspace) if allocate else 0, self._stream()
        for launch in launches.kernels:
            launch(stream, *addresses, partials, temperature, ignored, *launches.integer_arguments)

    def _prepare(self, misalignment: tuple[int, ...]) -> tuple[Launches, Callable[[], Any] | None]:
        operation, rows = self._operation, self._rows
        offsets = misalignment, rows.steps, *rows.strides
        if any(offset[i] % size for offset in offsets for i, size in enumerate(rows.itemsizes)):
            raise validation.not_aligned()
        chunk = launch_config.chunk_size(rows, operation.per_row, misalignment)
        configs = launch_config.candidates(operation, rows, chunk, limits_of(self._gpu))
        options = (Launches(self._gpu, operation, rows, chunk, config) for config in configs)
        launches = next(option for option in options if option.fits)
        workspace = Layout.dense(np.uint8, [launches.workspace_bytes])
        allocate = self._library.maker(workspace, self._device) if launches.workspace_bytes else None
        self._by_alignment[misalignment] = launches, allocate
        return launches, allocate
