"""Checks of the arguments. All but those of `out` must stay traceable by `torch.compile`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.core.errors import Error
from bitforbit.softmax.arithmetic import COMPUTED_IN, MAX_TEMPERATURE, MIN_TEMPERATURE

_OVERLAP_WORK = 100_000  # An exact overlap test can take exponential time.
# Types by their class in NumPy, and by how NumPy and PyTorch print them.
_TYPE_NAMES = {
    key: dtype.name for dtype in COMPUTED_IN for key in (dtype.type, dtype.name, f"torch.{dtype.name}")
}


def axis_of(axis: Any, rank: int) -> int:
    """The axis as a number from 0."""
    if rank == 0:
        raise Error("x has no axes, and so no rows. Give an array with at least one axis.")
    if isinstance(axis, bool) or not isinstance(axis, Integral) or not -rank <= int(axis) < rank:
        raise Error(f"axis is {axis!r}. Give a whole number from {-rank} to {rank - 1}.")
    return int(axis) % rank


def either_axis(axis: Any, dim: Any) -> Any:
    if dim is not None and axis not in (-1, dim):
        raise Error(f"axis is {axis!r} and dim is {dim!r}. They are the same argument: give one.")
    return axis if dim is None else dim


def type_name(dtype: Any) -> str:
    name = _TYPE_NAMES.get(dtype if isinstance(dtype, type) else str(dtype))
    if name is None:
        raise Error(f"dtype is {dtype!r:.80}. Give float32, float64, or None for the type of x.")
    return name


def check_widens(given: str, wanted: str) -> None:
    """Types are given by name."""
    if wanted not in (given, "float64") and (wanted != "float32" or given == "float64"):
        raise Error(f"dtype is {wanted}, which cannot hold the {given} of x. Convert x, or the result.")


def wrong_type(dtype: Any) -> Error:
    return Error(f"x holds {dtype}. Convert it to float16, bfloat16, float32 or float64.")


def no_memory() -> Error:
    return Error("x has no memory: its storage was freed, or never made. Give a tensor with data.")


def not_aligned() -> Error:
    return Error("x or out is not aligned to its elements, which a GPU needs. Pass a copy.")


def wrong_temperature(value: Any) -> Error:
    return Error(
        f"temperature is {value!r:.80}. Give a positive number from 2**-100 to 2**100, or an array with "
        "one for each row. For a temperature of 0, take the argmax, as `sample` does."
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
    """The shape of an array with a value for each row, with one axis for each of the batch's."""
    batch, kept = (*shape[:axis], *shape[axis + 1 :]), tuple(given)
    if len(kept) == len(shape) and kept[axis] == 1:
        kept = kept[:axis] + kept[axis + 1 :]
    missing = len(batch) - len(kept)
    placed = [(1,) * first + kept + (1,) * (missing - first) for first in range(missing + 1)]
    fits = [
        all(size == 1 or size == needed for size, needed in zip(each, batch, strict=True)) for each in placed
    ]
    if not fits or not fits[-1]:
        raise Error(f"{name} has shape {tuple(given)}. Give one value for each row: shape {batch}.")
    if any(fits[:-1]) and any(size > 1 for size in kept):
        raise Error(
            f"{name} has shape {tuple(given)}, which is ambiguous for rows of shape {batch}. Say which axis "
            f"it runs along: give shape {placed[fits.index(True)]} or {placed[-1]}."
        )
    return placed[-1]


def check_local(name: str, given: Any) -> None:
    if hasattr(given, "device_mesh"):
        raise Error(
            f"{name} is a DTensor. Give its to_local() if each rank holds whole rows, or else full_tensor()."
        )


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
