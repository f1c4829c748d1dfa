"""A product on a GPU: launches on the caller's stream. Nothing waits, so a call can be captured."""

import functools
from collections.abc import Callable

from bitforbit.core.arrays import Layout
from bitforbit.core.cuda import Gpu
from bitforbit.core.matmul import cuda_kernels as kernels
from bitforbit.core.matmul import steps
from bitforbit.core.sizes import ceil_div

# FMAs for each multiprocessor in one launch, which keep it under 100 ms on a consumer GPU: by the size of an
# element, as such a GPU has only two units for float64, and where each FMA needs a load of its own.
_TILED_WORK, _STREAMED_WORK = {4: 1 << 31, 8: 1 << 26}, 1 << 24


class Product:
    """out = a @ b for three layouts, whose strides are whole elements. The GPU must be selected."""

    def __init__(self, out: Layout, a: Layout, b: Layout, gpu: Gpu) -> None:
        dtype, cores = out.dtype, gpu.multiprocessors
        by_chains = functools.partial(kernels.by_chains, dtype=dtype, multiprocessors=cores)
        planned, self.workspace_bytes = steps.plan(out, a, b, by_chains)
        self._launches: list[tuple[Callable[..., None], tuple[steps.Place, ...], list[int]]] = []
        for step in planned:
            tile, step = kernels.choose(step, dtype, cores)
            kernel, tiles = gpu.module(kernels.source(tile, step, dtype)).product, tile.count(step)
            axes = step.rows, step.inner, step.columns, step.parts, *step.batch
            axes += (steps.Axis(1, 0, 0, 0),) * (steps.BATCH_AXES - len(step.batch))
            units = 1, dtype.itemsize, *((dtype if half is None else half).itemsize for half in step.half)
            sizes = [word // unit for axis in axes for word, unit in zip(axis, units, strict=True)]
            per_block = tile.threads if tile is kernels.ELEMENT else 1
            work = per_block * tile.rows * tile.columns * (min(step.inner.size, step.span) + tile.depth)
            allowed = _TILED_WORK[dtype.itemsize] if tile.rows > 1 else _STREAMED_WORK
            per_launch = max(1, allowed // work) * cores * per_block
            for first in range(0, tiles, per_launch):
                launch = kernel.on_stream(ceil_div(min(per_launch, tiles - first), per_block), tile.threads)
                self._launches.append((launch, step[:3], [first, tiles, step.span, *sizes]))

    def __call__(self, stream: int, out: int, a: int, b: int, workspace: int) -> None:
        addresses = out, a, b, workspace, 0
        for launch, places, sizes in self._launches:
            launch(stream, *[addresses[buffer] + offset for buffer, offset in places], *sizes)
