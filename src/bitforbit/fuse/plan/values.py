"""Element-wise expressions over strided memory, which statements are made of. Their shape is kept apart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import ops
from bitforbit.fuse.ir.ops import INDEX
from bitforbit.fuse.ir.views import Shape, View

# A kernel's word is a number plus its source: a buffer's address, or one of these. Scalars follow, downwards.
WORKSPACE, NOTHING, FIRST_SCALAR = -1, -2, -3


@dataclass(eq=False, slots=True)
class Block:
    """A buffer, or a part of the workspace. `readers` are the nodes that still need what it holds."""

    source: int
    start: int = 0
    nbytes: int = 0
    writable: bool = False
    readers: dict[Any, None] = field(default_factory=dict)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """An expression. An axis of length one has a stride of zero, so equal places compare equal.

    kind    at each position
    load    the element of `block` at `offset` plus the position times `strides`, in bytes
    index   that sum itself
    word    the bits of `offset` plus the source of `block`
    gather  the element of `block` at `offset` plus its operand
    apply   the operation `name` on its operands
    """

    kind: str
    dtype: np.dtype
    block: Any = None
    offset: int = 0
    strides: Shape = ()
    name: str = ""
    operands: tuple["Value", ...] = ()
    inputs: tuple["Value", ...] = ()  # The loads and gathers below it.
    terms: int = 1  # At most this many, itself included.
    cost: int = 0

    @property
    def reads(self) -> tuple["Value", ...]:
        return (self, *self.inputs) if self.kind in ("load", "gather") else self.inputs


_NOTHING = Block(NOTHING)


def load(block: Block, layout: Layout) -> Value:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(*layout[1:], strict=True))
    return Value("load", layout.dtype, block, block.start, strides)


def constant(number: np.generic) -> Value:
    lane = number.astype(ops.lane_type(number.dtype))
    return Value("word", number.dtype, _NOTHING, int(lane.view(f"i{lane.itemsize}")))


def scalar(position: int, dtype: np.dtype) -> Value:
    return Value("word", dtype, Block(FIRST_SCALAR - position))


def iota(count: int) -> Value:
    return Value("index", INDEX, _NOTHING, 0, (int(count > 1),))


def apply(name: str, dtype: np.dtype, operands: Sequence[Value]) -> Value:
    return _above(Value("apply", dtype, name=name, cost=ops.cost(name)), operands)


def _above(value: Value, operands: Sequence[Value]) -> Value:
    value.operands = tuple(operands)
    for operand in dict.fromkeys(operands):
        value.inputs += operand.reads
        value.terms += operand.terms
        value.cost += operand.cost
    return value


def gather(source: Value, shape: Shape, indices: Sequence[Value]) -> Value:
    """Index a load of this shape."""
    offset = constant(np.int64(0))
    for axis, index in enumerate(indices):
        last, stride = (constant(np.int64(number)) for number in (shape[axis] - 1, source.strides[axis]))
        part = apply("offset", INDEX, [index, last, stride])
        offset = apply("add", INDEX, [offset, part]) if axis else part
    return _above(Value("gather", source.dtype, source.block, source.offset, cost=1), [offset])


def viewed(value: Value, view: View) -> Value:
    def place(strides: Shape) -> tuple[int, Shape]:
        starts = [axis.start * stride for axis, stride in zip(view.axes, strides, strict=True)]
        return sum(starts), view.strides(strides)

    return _moved(value, place, {})


def spread(value: Value, axis: int, first: int, steps: tuple[int, int, int]) -> Value:
    """Make an axis into three, each with its step. Two take its place, and the third goes last."""

    def place(strides: Shape) -> tuple[int, Shape]:
        run, lane, trip = (step * strides[axis] for step in steps)
        return first * strides[axis], (*strides[:axis], run, lane, *strides[axis + 1 :], trip)

    return _moved(value, place, {})


def _moved(value: Value, place: Callable[[Shape], tuple[int, Shape]], known: dict[Value, Value]) -> Value:
    """Give each load and index the offset and the strides that `place` makes of its strides."""
    if value.kind in ("load", "index"):
        offset, strides = place(value.strides)
        return Value(value.kind, value.dtype, value.block, value.offset + offset, strides)
    if not value.operands:
        return value
    for operand in value.operands:
        if operand not in known:
            known[operand] = _moved(operand, place, known)
    own = ops.cost(value.name) if value.name else 1
    moved = Value(value.kind, value.dtype, value.block, value.offset, name=value.name, cost=own)
    return _above(moved, [known[operand] for operand in value.operands])


def reshaped(value: Value, old: Shape, new: Shape) -> Value | None:
    """Reshape a load in place, if its strides allow."""
    if value.kind != "load":
        return value if value.kind == "word" else None
    axes = [(size, stride) for size, stride in zip(old, value.strides, strict=True) if size > 1]
    strides, left, stride = [], 1, 0
    for size in reversed(new):
        if left == 1 and size > 1:
            left, stride = axes.pop()
        while left % size:
            more, further = axes.pop()
            if further != left * stride:
                return None
            left *= more
        strides.append(stride if size > 1 else 0)
        left, stride = left // size, stride * size
    return Value("load", value.dtype, value.block, value.offset, tuple(strides[::-1]))


def is_same(first: Value, second: Value) -> bool:
    return (
        first.kind == second.kind == "load"
        and first.block is second.block
        and (first.offset, first.strides) == (second.offset, second.strides)
    )


def may_overlap(first: Value, first_shape: Shape, second: Value, second_shape: Shape) -> bool:
    """Test two loads or gathers. The answer may be yes where they only interleave."""
    if first.block is not second.block:
        return False
    if first.kind == "gather" or second.kind == "gather":
        return True
    (low, high), (other_low, other_high) = _span(first, first_shape), _span(second, second_shape)
    if high <= other_low or other_high <= low:
        return False
    # Columns of one matrix interleave, a multiple of the period apart.
    period, size = math.gcd(*first.strides, *second.strides), first.dtype.itemsize
    return not period or not size <= (first.offset - second.offset) % period <= period - size


def _span(value: Value, shape: Shape) -> tuple[int, int]:
    low = high = value.offset
    for size, stride in zip(shape, value.strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high + value.dtype.itemsize
