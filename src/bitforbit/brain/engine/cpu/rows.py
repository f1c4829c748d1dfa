"""Loads and stores of a model's rows of a state, as a tuple of vectors."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from bitforbit.core.lanes import llvm
from bitforbit.core.lanes.vectors import WIDTH, _Vector, address


def _pointers(context: Any, builder: Any, signature: Any, values: Any, count: int) -> list[Any]:
    first, row = address(context, builder, signature, values), values[2]
    kind = llvm.vector_type(as_dtype(signature.args[0].dtype), WIDTH).as_pointer()
    return [builder.bitcast(builder.gep(first, [builder.mul(row, row.type(i))]), kind) for i in range(count)]


def loader(count: int) -> Any:
    """`load_rows(state, index, row)` loads so many vectors, which lie `row` apart."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [builder.load(at, align=4) for at in _pointers(context, builder, signature, values, count)]
        return context.make_tuple(builder, signature.return_type, vectors)

    def load_rows(typing: Any, array: Any, index: Any, row: Any) -> Any:
        return types.Tuple([_Vector(as_dtype(array.dtype))] * count)(array, index, types.intp), emit

    return intrinsic(load_rows)


@intrinsic
def store_rows(typing: Any, array: Any, index: Any, row: Any, vectors: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = _pointers(context, builder, signature, values, len(vectors))
        for vector, at in zip(cgutils.unpack_tuple(builder, values[3]), pointers, strict=True):
            builder.store(vector, at, align=4)

    return types.void(array, index, types.intp, vectors), emit
