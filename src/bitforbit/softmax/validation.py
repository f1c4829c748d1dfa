"""Checks of the arguments. All but those of `out` must stay traceable by `torch.compile`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.core.errors import Error
from bitforbit.softmax.arithmetic import MAX_TEMPERATURE, MIN_TEMPERATURE

_OVERLAP_WORK = 100_000  # An exact overlap test can take exponential time.


def axis_of(axis: Any, rank: int) -> int:
    """The axis as a number from 0."""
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


def is_temperature(values: Any) -> Any:
    return (values >= MIN_TEMPERATURE) & (values <= MAX_TEMPERATURE)


def temperature_of(value: Any) -> float:
    if isinstance(value, np.generic):  # In float16 the limits would be 0 and infinity.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float) or not is_temperature(value):
        raise wrong_temperature(value)
    return float(value)


def row_argument_shape(name: str, given: Sequence[int], shape: Sequence[int], axis: int) -> tuple[int, ...]:
    """The shape of an array with a value for each row, without the row axis if it has that with length 1."""
    batch, kept = (*shape[:axis], *shape[axis + 1 :]), tuple(given)
    if len(kept) == len(shape) and kept[axis] == 1:
        kept = kept[:axis] + kept[axis + 1 :]
    trailing = zip(kept[::-1], batch[::-1], strict=False)
    if len(kept) > len(batch) or any(size != 1 and size != needed for size, needed in trailing):
        raise Error(f"{name} has shape {tuple(given)}. Give one value for each row: shape {batch}.")
    return kept


def check_out(out: Layout, expected: Layout) -> None:
    if (out.dtype, out.shape) != (expected.dtype, expected.shape):
        raise Error(f"out is {out.dtype} {out.shape}. Give an array of {expected.dtype} {expected.shape}.")
    extent = out.dtype.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if size > 1 and stride < extent and out.nbytes:
            raise Error(f"out's strides {out.strides} make its elements overlap. Give an ordinary array.")
        extent += stride * (size - 1)


def check_no_overlap(name: str, given: Layout, address: int, out: Layout, out_address: int) -> None:
    """An array that is read must be `out` itself, or share no element with it."""
    if address == out_address and given.shape == out.shape:
        pairs = zip(given.shape, given.strides, out.strides, strict=True)
        if all(size == 1 or stride == other for size, stride, other in pairs):
            return
    try:
        shared = np.shares_memory(given.ghost(address), out.ghost(out_address), _OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        raise Error(f"out overlaps {name} without being the same array. Give an out with memory of its own.")
