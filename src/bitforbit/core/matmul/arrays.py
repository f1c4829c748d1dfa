"""The product of two NumPy, CuPy or PyTorch arrays, where they live."""

import importlib
from typing import Any

import numpy as np

from bitforbit.core import devices, pool
from bitforbit.core.arrays import NUMPY, Layout, library_of
from bitforbit.core.matmul import cpu
from bitforbit.core.matmul.steps import LINE
from bitforbit.core.sizes import ceil_div


def matmul(a: Any, b: Any, threads: int | None = None) -> Any:
    """`a @ b`, for arrays of one type and device, and of two axes or more. Batches broadcast."""
    library = library_of(a) or NUMPY
    device, given = library.device(a), [library.layout(a), library.layout(b)]
    batch = np.broadcast_shapes(*(layout.shape[:-2] for layout in given))
    layouts = [Layout.dense(given[0].dtype, (*batch, a.shape[-2], b.shape[-1]))]
    for layout in given:
        ghost = np.broadcast_to(layout.ghost(), (*batch, *layout.shape[-2:]))
        layouts.append(Layout(layout.dtype, ghost.shape, ghost.strides))
    out = library.empty(layouts[0], device)

    def run(product: Any, *stream: int) -> None:
        workspace = library.empty(Layout.dense(np.uint8, [product.workspace_bytes + LINE]), device)
        product(
            *stream, *map(library.address, (out, a, b)), ceil_div(library.address(workspace), LINE) * LINE
        )

    if device == "cpu":
        run(cpu.Product(layouts[0], layouts[1], layouts[2], pool.thread_count(threads)))
    else:
        gpu = importlib.import_module("bitforbit.core.cuda").gpu(devices.resolve(device).index)
        with gpu.selected():
            run(
                importlib.import_module("bitforbit.core.matmul.cuda").Product(*layouts, gpu),
                library.stream(device),
            )
    return out
