"""Programs as steps of a CPU kernel, from tables to a table. A table has a row of lanes for each value."""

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
_WIDTH = vectors.WIDTH // 4  # One register of float64: these programs have work enough without a second.


def aligned(allocate: Callable[[int], np.ndarray], *shape: int) -> np.ndarray:
    """On a cache line, from `np.zeros` or `np.empty`. Unlike a kernel's, it costs nothing until touched."""
    room = allocate(math.prod(shape) + 8)
    return room[-room.ctypes.data // 8 % 8 :][: room.size - 8].reshape(shape)


@kernel
def aligned_table(rows: int, count: int) -> np.ndarray:
    """Of zeros. A vector that straddles two cache lines costs twice."""
    flat = np.zeros(rows * count + 8)
    skip = -np.int64(flat.ctypes.data) // 8 % 8
    return flat[skip : skip + rows * count].reshape(rows, count)


def over_rows(program: lanes.Program, count: int) -> Any:
    """`step(shared, *tables, out)`, for tables of `count` lanes. The first group is the same for all lanes.

    A result is stored as soon as it is known, so `out` may be an input only if no later result reads its row.
    """
    width = min(count, _WIDTH)
    kind = llvm.vector_type(np.dtype(np.float64), width).as_pointer()
    groups = [group for group in program.parameters.values() if isinstance(group, tuple)]
    places = {each: (number, row) for number, group in enumerate(groups) for row, each in enumerate(group)}

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
        tables = [context.make_array(each)(context, builder, value).data for each, value in arrays]
        with cgutils.for_range(builder, _I64(count // width)) as loop:
            starts = [builder.gep(each, [builder.mul(loop.index, _I64(width))]) for each in tables]

            def at(number: int, row: int) -> Any:
                return builder.bitcast(builder.gep(starts[number], [_I64(row * count)]), kind)

            def value_of(step: lanes.Expr) -> Any:
                if step not in places:
                    return llvm.instruction(builder, step, [known[each] for each in step.operands], width)
                number, row = places[step]
                if number:
                    return builder.load(at(number, row), align=8)
                return llvm.broadcast(builder, builder.load(builder.gep(tables[0], [_I64(row)])), width)

            known: dict[lanes.Expr, Any] = {}
            for row, result in enumerate(program.results):
                for step in lanes.steps_of([result], known):
                    known[step] = value_of(step)
                builder.store(known[result], at(-1, row), align=8)

    def step(typing: Any, *given: Any) -> Any:
        fits = len(given) == len(groups) + 1 and all(
            x.layout == "C" and x.dtype == types.float64 for x in given
        )
        return (types.void(types.StarArgTuple.from_types(given)), emit) if fits else None

    return intrinsic(step)
