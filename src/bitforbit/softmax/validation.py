"""Refusals of an axis, a type, a temperature or an `out`. `torch.compile` traces the first few."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.core.errors import Error
from bitforbit.softmax.arithmetic import COLDEST, HOTTEST

_OVERLAP_WORK = 100_000


def axis_of(axis: Any, rank: int) -> int:
    """Counted from the first."""
    if rank == 0:
        raise Error("x has no axes, and so no rows. Give an array with at least one axis.")
    if isinstance(axis, bool) or not isinstance(axis, Integral) or not -rank <= int(axis) < rank:
        raise Error(f"axis is {axis!r}. Give a whole number from {-rank} to {rank - 1}.")
    return int(axis) % rank


def wrong_type(dtype: Any) -> Error:
    return Error(f"x holds {dtype}. Convert it to float16, bfloat16, float32 or float64.")


def wrong_temperature(value: Any) -> Error:
    return Error(
        f"temperature is {value!r:.80}. Give a positive number from 2**-100 to 2**100, or an array with "
        "one for each row. For a temperature of 0, take the argmax."
    )


def temperature_of(value: Any) -> float:
    if isinstance(value, np.generic):  # In float16 the limits would be 0 and infinity.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float) or not COLDEST <= value <= HOTTEST:
        raise wrong_temperature(value)
    return float(value)


def side_shape(name: str, given: Sequence[int], shape: Sequence[int], axis: int) -> tuple[int, ...]:
    """The shape of an array with a value for each row, less the axis if it keeps that with a length of 1."""
    batch, own = (*shape[:axis], *shape[axis + 1 :]), tuple(given)
    if len(own) == len(shape) and own[axis] == 1:
        own = own[:axis] + own[axis + 1 :]
    if len(own) > len(batch) or any(a != 1 and a != b for a, b in zip(own[::-1], batch[::-1], strict=False)):
        raise Error(f"{name} has shape {tuple(given)}. Give one value for each row: shape {batch}.")
    return own


def fitting(out: Layout, wanted: Layout) -> None:
    if (out.dtype, out.shape) != (wanted.dtype, wanted.shape):
        raise Error(f"out is {out.dtype} {out.shape}. Give an array of {wanted.dtype} {wanted.shape}.")
    reach = out.dtype.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if size > 1 and stride < reach and out.nbytes:
            raise Error(f"out's strides {out.strides} make its elements overlap. Give an ordinary array.")
        reach += stride * (size - 1)


def apart(name: str, given: Layout, address: int, out: Layout, out_address: int) -> None:
    """An array that is read must be `out` itself, or share no element with it."""
    if address == out_address and given.shape == out.shape:
        pairs = zip(given.shape, given.strides, out.strides, strict=True)
        if all(size == 1 or own == other for size, own, other in pairs):
            return
    try:
        shared = np.shares_memory(given.ghost(address), out.ghost(out_address), _OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        raise Error(f"out overlaps {name} without being the same array. Give an out with memory of its own.")
