"""An operation on a GPU, queued on the caller's stream. Nothing waits, so a graph can capture a call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core import cuda, devices
from bitforbit.core.arrays import Layout, Library
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div
from bitforbit.softmax import cuda_source, launch_config
from bitforbit.softmax.arithmetic import COMPUTED_IN, Operation
from bitforbit.softmax.geometry import Geometry
from bitforbit.softmax.launch_config import Card, Shape

LARGEST_CLUSTER = 16


@functools.cache
def card(gpu: cuda.Gpu) -> Card:
    largest = (
        min(LARGEST_CLUSTER, 1 << gpu.multiprocessors.bit_length() - 1)
        if gpu.capability >= cuda.HOPPER
        else 1
    )
    return Card(gpu.multiprocessors, largest, gpu.overlaps)


class Launches:
    """The kernels of one shape. `fits` is False if the GPU has no room for its cluster."""

    def __init__(self, gpu: cuda.Gpu, operation: Operation, rows: Geometry, chunk: int, shape: Shape) -> None:
        variant = cuda_source.Variant.of(operation, rows, chunk, shape)
        self.numbers = cuda_source.numbers(rows, shape)
        groups = ceil_div(rows.rows, shape.stack * shape.abreast)
        self.each: list[Callable[..., None]] = []
        with gpu.current():
            module = gpu.module(cuda_source.source(variant))
            for name in variant.kernels:
                kernel = getattr(module, name)
                self.fits = shape.cluster <= launch_config.PORTABLE_CLUSTER or kernel.allow_cluster(
                    shape.cluster, shape.threads
                )
                grid = groups if operation.per_row and name == "writing" else groups * max(shape.parts, 1)
                self.each.append(kernel.on_stream(grid, shape.threads, shape.cluster, shape.overlap > 0))
        pairs = (operation.phases - 1) * rows.rows * rows.tiles if shape.parts else 0
        self.workspace_bytes = 2 * pairs * COMPUTED_IN[rows.dtype].itemsize


class Kernels:
    def __init__(
        self, operation: Operation, rows: Geometry, library: Library, device: str, threads: int | None
    ) -> None:
        self._operation, self._rows, self._library, self._device = operation, rows, library, device
        self._gpu = cuda.gpu(devices.resolve(device).index)
        self._stream = library.stream_finder(device)
        self._by_alignment: dict[int, tuple[Launches, Callable[[], Any] | None]] = {}
        self._out_bits = (rows.dtype.itemsize if operation.per_row else launch_config.WIDEST_ACCESS) - 1

    def __call__(
        self,
        x: int,
        g: int,
        out: int,
        temperatures: int,
        tokens: int,
        upstream: int,
        number: float,
        fresh: bool,
    ) -> None:
        if not self._gpu.is_selected():
            with self._gpu.selected():
                return self(x, g, out, temperatures, tokens, upstream, number, fresh)
        bits = (x | g | out & self._out_bits) % launch_config.WIDEST_ACCESS
        launches, make = self._by_alignment.get(bits) or self._prepare(bits)
        # The library's own pool knows the stream, and what a captured graph must keep.
        workspace = make and make()
        partials, stream = self._library.address(workspace) if make else 0, self._stream()
        for launch in launches.each:
            launch(stream, x, g, out, temperatures, tokens, upstream, partials, number, *launches.numbers)

    def _prepare(self, bits: int) -> tuple[Launches, Callable[[], Any] | None]:
        operation, rows = self._operation, self._rows
        if any(
            each % rows.dtype.itemsize
            for strides in (rows.steps, *rows.strides)
            for each in (bits, *strides[:3])
        ):
            raise Error("x or out is not aligned to its elements, which a GPU needs. Pass a copy.")
        chunk = launch_config.chunk(rows, operation.per_row, bits)
        options = launch_config.candidates(operation, rows, chunk, card(self._gpu))
        launches = next(
            found for each in options if (found := Launches(self._gpu, operation, rows, chunk, each)).fits
        )
        workspace = Layout.dense(np.uint8, [launches.workspace_bytes])
        make = self._library.maker(workspace, self._device) if launches.workspace_bytes else None
        self._by_alignment[bits] = launches, make
        return launches, make
