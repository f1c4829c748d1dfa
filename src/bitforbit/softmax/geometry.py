"""Where the rows of a call lie in memory, with as few axes as describe them."""

import math
from typing import NamedTuple

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.core.sizes import ceil_div
from bitforbit.softmax.arithmetic import TILE


class Strides(NamedTuple):
    x: int  # These three in bytes.
    g: int
    out: int
    side: int  # In elements of the dense arrays with a value for each row, such as the temperatures.


class Geometry(NamedTuple):
    dtype: np.dtype
    width: int
    steps: Strides  # From one element of a row to the next.
    sizes: tuple[int, ...]  # Of the axes that count rows: at least one, and the fastest in memory last.
    strides: tuple[Strides, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)

    @property
    def tiles(self) -> int:
        return max(1, ceil_div(self.width, TILE))

    @property
    def span(self) -> int:
        """The power of two that holds a tile's elements. The padding beyond it would add only zeros."""
        return min(TILE, 1 << max(self.width - 1, 0).bit_length())

    @property
    def dense(self) -> bool:
        """Whether a row is contiguous in every array."""
        return all(step == self.dtype.itemsize for step in self.steps[:3])

    @property
    def columnar(self) -> bool:
        """Whether neighbours in memory belong to different rows."""
        return self.sizes[-1] >= 4 and 0 < abs(self.strides[-1].x) < abs(self.steps.x)


def without(values: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return values[:axis] + values[axis + 1 :]


def describe(x: Layout, g: Layout, out: Layout, axis: int) -> Geometry:
    """`out` has the shape of x, or lacks the axis."""
    size, width, batch = x.dtype.itemsize, x.shape[axis], without(x.shape, axis)
    if len(out.shape) < len(x.shape):
        out = Layout(out.dtype, x.shape, (*out.strides[:axis], size, *out.strides[axis:]))
    steps = [each.strides[axis] if width > 1 else size for each in (x, g, out)]
    across = [*(without(each.strides, axis) for each in (x, g, out)), Layout.dense(np.uint8, batch).strides]
    axes = [(count, Strides(*strides)) for count, *strides in zip(batch, *across, strict=True) if count != 1]
    merged: list[tuple[int, Strides]] = []
    for count, strides in sorted(axes, key=lambda each: -abs(each[1].x or each[1].out)):
        joins = merged and merged[-1][1] == tuple(count * each for each in strides)
        merged.append((count * merged.pop()[0] if joins else count, strides))
    sizes, all_strides = zip(*merged or [(1, Strides(0, 0, 0, 0))], strict=True)
    return Geometry(x.dtype, width, Strides(*steps, side=0), sizes, all_strides)  # type: ignore[misc]
