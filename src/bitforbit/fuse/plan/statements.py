"""Steps of a plan whose addresses, lengths, strides and constants are given at run time.

The turns of a loop differ only in those words, so they share one compiled routine.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.fuse.ir import ops
from bitforbit.fuse.ir.views import Shape, View
from bitforbit.fuse.plan import values
from bitforbit.fuse.plan.values import NOTHING, Value

SAME, ADJACENT, APART = "same", "adjacent", "apart"  # Where neighbours in the innermost loop lie.
WIDE = 32  # points
_NARROW = 4  # A loop this short would leave most lanes idle.


class Instruction(NamedTuple):
    """A `Value` without its numbers. `detail` is an operation's name, or a load's spacing."""

    kind: str
    dtype: np.dtype
    detail: str
    operands: tuple[int, ...]


class Routine(NamedTuple):
    """What a statement compiles to.

    Its words are the length of each loop, and then for each instruction but an `apply` its address or value,
    with a stride for each loop if it is a `load` or an `index`. The last instruction is the target.

    mode     what it does
    map      stores the value at each point, in any order
    fold     combines the values along one more loop, the trips, and stores the total
    scan     likewise, and stores the total at each trip
    scatter  takes the points in order, and stores the value or combines it with the target, a `gather`
    """

    mode: str
    combine: str | None
    rank: int  # Without the trips.
    instructions: tuple[Instruction, ...]
    value: int
    wide: bool  # A fold whose innermost loop is long enough for several vectors at a time.

    @property
    def loops(self) -> int:
        return self.rank + (self.mode in ("fold", "scan"))

    @property
    def cost(self) -> int:
        """The arithmetic of one point, in additions."""
        return sum(ops.cost(each.detail) for each in self.instructions if each.kind == "apply")


class Statement(NamedTuple):
    """A routine's call. Each word is a number, plus what its source stands for."""

    routine: Routine
    numbers: list[int]
    sources: list[int]

    @property
    def lengths(self) -> list[int]:
        return self.numbers[: self.routine.loops]

    @property
    def buffers(self) -> list[int]:
        return [source for source in dict.fromkeys(self.sources) if source >= 0]


class Product(NamedTuple):
    """A matrix product, in `core.matmul`. Each field holds the result's, then the two factors'."""

    layouts: tuple[Layout, ...]
    numbers: list[int]
    sources: list[int]

    @property
    def buffers(self) -> list[int]:
        return [source for source in dict.fromkeys(self.sources) if source >= 0]


def product(matrices: Sequence[Value], shapes: Sequence[Shape]) -> Product:
    layouts = (Layout(each.dtype, shape, each.strides) for each, shape in zip(matrices, shapes, strict=True))
    return Product(
        tuple(layouts), [each.offset for each in matrices], [each.block.source for each in matrices]
    )


def scan(shape: Shape, target: Value, value: Value, operation: str, axis: int) -> Statement:
    last = View.permuting(shape, [*(other for other in range(len(shape)) if other != axis), axis])
    return statement(last.shape, values.viewed(target, last), values.viewed(value, last), "scan", operation)


def statement(
    shape: Shape, target: Value, value: Value, mode: str = "map", combine: str | None = None
) -> Statement:
    """Make the statement that sets `target`. In a fold or a scan, the last axis counts the trips."""
    positions: dict[Value, int] = {}
    for root in (value, *target.operands):
        _number(root, positions)
    terms = [*positions, target]
    strided = [term.strides for term in terms if term.kind in ("load", "index")]
    trips = [len(shape) - 1] if mode in ("fold", "scan") else []
    axes = [axis for axis in range(len(shape) - len(trips)) if shape[axis] > 1]
    if len(axes) > 1 and mode != "scatter":
        # A fold reads far more than it writes.
        guide = min(strided, key=lambda strides: strides.count(0)) if mode == "fold" else target.strides
        axes.sort(key=lambda axis: -abs(guide[axis] or 1 << 62))
    lengths, axes = _merged(shape, axes, strided)
    if len(axes) > 1 and lengths[-1] < _NARROW < max(lengths) and mode != "scatter":
        longest = lengths.index(max(lengths))
        lengths.append(lengths.pop(longest))
        axes.append(axes.pop(longest))

    numbers = (lengths or [1]) + [shape[axis] for axis in trips]
    sources, instructions = [NOTHING] * len(numbers), []
    for term in terms:
        detail = term.name
        if term.kind != "apply":
            numbers.append(term.offset)
            sources.append(term.block.source)
        if term.kind in ("load", "index"):
            strides = [term.strides[axis] for axis in axes] or [0]
            detail = SAME if not strides[-1] else ADJACENT if strides[-1] == term.dtype.itemsize else APART
            strides += [term.strides[axis] for axis in trips]
            numbers += strides
            sources += [NOTHING] * len(strides)
        operands = tuple([positions[operand] for operand in term.operands])
        instructions.append(Instruction(term.kind, term.dtype, detail, operands))
    wide = mode == "fold" and bool(lengths) and lengths[-1] >= WIDE
    routine = Routine(mode, combine, len(axes) or 1, tuple(instructions), positions[value], wide)
    return Statement(routine, numbers, sources)


def _number(value: Value, positions: dict[Value, int]) -> None:
    if value not in positions:
        for operand in value.operands:
            _number(operand, positions)
        positions[value] = len(positions)


def _merged(shape: Shape, axes: list[int], strided: list[Shape]) -> tuple[list[int], list[int]]:
    """Merge loops where every array allows. Return the lengths, and the axis that gives each its strides."""
    lengths, kept = list[int](), list[int]()
    for axis in axes:
        if kept and all(strides[kept[-1]] == strides[axis] * shape[axis] for strides in strided):
            lengths[-1], kept[-1] = lengths[-1] * shape[axis], axis
        else:
            lengths.append(shape[axis])
            kept.append(axis)
    return lengths, kept


def points(step: Statement) -> int:
    return math.prod(step.lengths)
