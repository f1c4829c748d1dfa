"""Vectors as Numba values, so that a hand-written loop keeps them in registers between programs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numba.np.numpy_support import as_dtype, from_dtype

from bitforbit.core.lanes import llvm
from bitforbit.core.lanes.expression import Program

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES

# Two registers or more, so that one chain of dependent operations runs while another waits.
WIDTH = 32 if "+avx512f" in _FEATURES else 16
_HALF = WIDTH // 2


def address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit the address of an element, for an intrinsic that takes a flat array and an index first."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [context.cast(builder, values[1], signature.args[1], types.intp)])


class _Vector(types.Type):
    def __init__(self, dtype: np.dtype) -> None:
        self.lane = np.dtype(dtype)
        super().__init__(f"Vector({self.lane} x {WIDTH})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, llvm.vector_type(kind.lane, WIDTH))


def _pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = llvm.vector_type(as_dtype(signature.args[0].dtype), WIDTH)
    return builder.bitcast(address(context, builder, signature, values), kind.as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Load WIDTH elements of a contiguous array, starting at a flat index."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, values), align=4)

    return (_Vector(as_dtype(array.dtype))(array, index), emit) if array.layout == "C" else None


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(context, builder, signature, values), align=4)

    fits = array.layout == "C" and vector.lane == as_dtype(array.dtype)
    return (types.void(array, index, vector), emit) if fits else None


@intrinsic
def gather(typing: Any, array: Any, base: Any, offsets: Any, index: Any) -> Any:
    """Load the elements at a flat index plus each of WIDTH offsets from `offsets[index]` on, none negative.

    It loads a lane at a time. AVX-512's own gather took 1.6 times as long on an AMD EPYC.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, word = address(context, builder, signature, values), ir.IntType(32)
        first = address(context, builder, types.void(offsets, index), values[2:])
        vector = llvm.vector_type(as_dtype(array.dtype), WIDTH)(ir.Undefined)
        for lane in map(word, range(WIDTH)):
            offset = builder.zext(builder.load(builder.gep(first, [lane])), ir.IntType(64))
            vector = builder.insert_element(vector, builder.load(builder.gep(start, [offset])), lane)
        return vector

    fits = array.layout == offsets.layout == "C"
    return (_Vector(as_dtype(array.dtype))(array, base, offsets, index), emit) if fits else None


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return llvm.broadcast(builder, values[0], WIDTH)

    return _Vector(as_dtype(scalar))(scalar), emit


@intrinsic
def nonzero(typing: Any, vector: Any) -> Any:
    """Return a bit mask of the lanes of an integer vector that are not zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.icmp_unsigned("!=", values[0], values[0].type(None))
        return builder.zext(builder.bitcast(lanes, ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(vector), emit


def _flatten(builder: Any, kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(kind, types.BaseTuple):
        for inner in zip(kind, cgutils.unpack_tuple(builder, value), strict=True):
            yield from _flatten(builder, *inner)
    else:
        yield kind, value


def _shuffle(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _in_halves(builder: Any, program: Program, arguments: list[Any]) -> list[Any]:
    """Emit the program on each half of the vectors.

    Given a mask that spans two AVX2 registers, LLVM would pack it into bytes and unpack it for each use.
    """
    halves = [
        llvm.emit(
            builder, program, [_shuffle(builder, argument, argument, lanes) for argument in arguments], _HALF
        )
        for lanes in (range(_HALF), range(_HALF, WIDTH))
    ]
    return [_shuffle(builder, low, high, range(WIDTH)) for low, high in zip(*halves, strict=True)]


def to_numba(program: Program) -> Any:
    """A function for kernels that returns a tuple of vectors.

    It takes vectors, or scalars that stand for every lane, and a tuple for each group.
    """
    returned = types.Tuple([_Vector(result.dtype) for result in program.results])

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = _flatten(builder, signature.args[0], values[0])
        arguments = []
        for argument, (kind, value) in zip(program.arguments, given, strict=True):
            if not isinstance(kind, _Vector):
                value = llvm.broadcast(
                    builder, context.cast(builder, value, kind, from_dtype(argument.dtype)), WIDTH
                )
            elif kind.lane != argument.dtype:
                raise TypeError(f"{program.name} takes {argument.value} as {argument.dtype}, not {kind.lane}")
            arguments.append(value)
        return context.make_tuple(builder, returned, _in_halves(builder, program, arguments))

    def function(typing: Any, *given: Any) -> Any:
        return returned(types.StarArgTuple.from_types(given)), emit

    return intrinsic(function)
