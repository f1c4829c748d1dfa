"""Calls lane programs from CPU kernels. They read and write tables, with one row of lanes for each value."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bitforbit.core import lanes
from bitforbit.core.jit import kernel
from bitforbit.core.lanes import llvm, vectors

_I64 = ir.IntType(64)
# One register of float64: these programs keep the processor busy without a second.
_WIDTH = vectors.WIDTH // 4


def aligned(allocate: Callable[[int], np.ndarray], *shape: int) -> np.ndarray:
    """Allocate on a cache line, with `np.zeros` or `np.empty`. Pages cost nothing until they are touched."""
    buffer = allocate(math.prod(shape) + 8)
    return buffer[-buffer.ctypes.data // 8 % 8 :][: buffer.size - 8].reshape(shape)


@kernel
def aligned_table(rows: int, count: int) -> np.ndarray:
    """Allocate zeros on a cache line, inside a kernel. A vector that straddles two lines costs twice."""
    flat = np.zeros(rows * count + 8)
    skip = -np.int64(flat.ctypes.data) // 8 % 8
    return flat[skip : skip + rows * count].reshape(rows, count)


def over_rows(program: lanes.Program, count: int) -> Any:
    """Wrap a program as `step(shared, *tables, out)`, for tables of `count` lanes.

    Its first group is the same for all lanes. A result is stored as soon as it is known, so `out` may be an
    input only if no later result reads its row.
    """
    width = min(count, _WIDTH)
    vector_pointer = llvm.vector_type(np.dtype(np.float64), width).as_pointer()
    groups = [group for group in program.parameters.values() if isinstance(group, tuple)]
    locations = {expr: (number, row) for number, group in enumerate(groups) for row, expr in enumerate(group)}

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
        tables = [context.make_array(kind)(context, builder, value).data for kind, value in arrays]
        with cgutils.for_range(builder, _I64(count // width)) as loop:
            starts = [builder.gep(table, [builder.mul(loop.index, _I64(width))]) for table in tables]

            def pointer(number: int, row: int) -> Any:
                return builder.bitcast(builder.gep(starts[number], [_I64(row * count)]), vector_pointer)

            def value_of(step: lanes.Expr) -> Any:
                if step not in locations:
                    return llvm.instruction(builder, step, [emitted[arg] for arg in step.operands], width)
                number, row = locations[step]
                if number:
                    return builder.load(pointer(number, row), align=8)
                return llvm.broadcast(builder, builder.load(builder.gep(tables[0], [_I64(row)])), width)

            emitted: dict[lanes.Expr, Any] = {}
            for row, result in enumerate(program.results):
                for step in lanes.steps_of([result], emitted):
                    emitted[step] = value_of(step)
                builder.store(emitted[result], pointer(-1, row), align=8)

    def step(typing: Any, *given: Any) -> Any:
        dense = all(table.layout == "C" and table.dtype == types.float64 for table in given)
        fits = dense and len(given) == len(groups) + 1
        return (types.void(types.StarArgTuple.from_types(given)), emit) if fits else None

    return intrinsic(step)
