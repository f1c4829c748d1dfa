"""Checks NumPy arrays in compiled code, through the struct that NumPy's C interface fixes.

Asking an array for its layout and address from Python takes longer than a small kernel.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bitforbit.core.arrays import NUMPY, Layout
from bitforbit.core.jit import routine

# Offsets in PyArrayObject, and that of the word in PyArray_Descr with the kind, byte order and type number.
_DATA, _RANK, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = range(object.__basicsize__, object.__basicsize__ + 56, 8)
_IDENTITY = object.__basicsize__ + 8
_ITEMS = tuple.__basicsize__
_INT, _WRITEABLE = 0xFFFFFFFF, 0x400

# The columns of the expected layouts. After them come a size and a stride for each axis.
_TYPE, _WRITTEN, _LOW, _HIGH, _AXES, _FIRST_AXIS = range(6)


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _is_as_declared() -> bool:
    if sys.implementation.name != "cpython" or sys.byteorder != "little" or sys.maxsize < 2**62:
        return False
    sample = np.empty((3, 5), np.float32)[1:]
    header, kind, alone = id(sample), sample.dtype, (sample,)
    return (
        _word(id(alone) + _ITEMS) == header
        and (_word(header + _DATA), _word(header + _RANK) & _INT) == (NUMPY.address(sample), 2)
        and (_word(header + _DTYPE), _word(header + _FLAGS) & _INT) == (id(kind), sample.flags.num)
        and (_word(_word(header + _SHAPE) + 8), _word(_word(header + _STRIDES) + 8)) == (5, 4)
        and (_word(id(kind) + _IDENTITY) & 0xFFFFFF).to_bytes(3, "little") == b"ff="
        and _word(id(kind) + _IDENTITY) >> 32 == kind.num
    )


READABLE = _is_as_declared()


def expected(layouts: Sequence[Layout], written: Sequence[bool]) -> np.ndarray:
    """Return a row of expected facts for each array, for `admit`."""
    rank = max((len(layout.shape) for layout in layouts), default=0)
    rows = np.zeros((len(layouts), _FIRST_AXIS + 2 * rank), np.int64)
    for row, layout, changes in zip(rows, layouts, written, strict=True):
        words = [_word(id(layout.dtype) + _IDENTITY), changes, *layout.span, len(layout.shape)]
        words += [axi for axis in zip(layout.shape, layout.strides, strict=True) for axi in axis]
        row[: len(words)] = words
    return rows


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    """Cast an address to a pointer to 64-bit words."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@routine
def _load(address: int) -> int:
    return pointer(address)[0]


@routine
def admit(rows: np.ndarray, words: np.ndarray) -> bool:
    """Check arrays against `rows`. Return False if one differs, or overlaps one that is written.

    The first word is the id of a tuple of the arrays. Their data addresses then replace the first words.
    """
    arrays = words[0]
    for i in range(len(rows)):
        header = _load(arrays + _ITEMS + 8 * i)
        if _load(_load(header + _DTYPE) + _IDENTITY) != rows[i, _TYPE]:
            return False
        if _load(header + _RANK) & _INT != rows[i, _AXES]:
            return False
        if rows[i, _WRITTEN] and not _load(header + _FLAGS) & _WRITEABLE:
            return False
        for axis in range(rows[i, _AXES]):
            if _load(_load(header + _SHAPE) + 8 * axis) != rows[i, _FIRST_AXIS + 2 * axis]:
                return False
            if _load(_load(header + _STRIDES) + 8 * axis) != rows[i, _FIRST_AXIS + 2 * axis + 1]:
                return False
        words[i] = _load(header + _DATA)
    for i in range(len(rows)):
        for j in range(len(rows) if rows[i, _WRITTEN] else 0):
            low = max(words[i] + rows[i, _LOW], words[j] + rows[j, _LOW])
            if i != j and low < min(words[i] + rows[i, _HIGH], words[j] + rows[j, _HIGH]):
                return False
    return True
