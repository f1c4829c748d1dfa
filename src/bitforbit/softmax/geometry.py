"""Where the rows of a call lie in memory, with as few axes as describe them."""

import math
from typing import NamedTuple

import numpy as np

from bitforbit.core.arrays import Layout
from bitforbit.core.sizes import ceil_div
from bitforbit.softmax.arithmetic import COMPUTED_IN, TILE


class Strides(NamedTuple):
    """Strides along one axis: in bytes for the input, the incoming gradient and the result."""

    x: int
    g: int
    out: int
    per_row: int  # In elements, for the dense arrays with a value for each row, such as the temperatures.


class Geometry(NamedTuple):
    dtypes: tuple[np.dtype, ...]  # Of x, g and out. No two half types differ.
    real: np.dtype  # The type of the arithmetic.
    width: int
    steps: Strides  # From one element of a row to the next.
    sizes: tuple[int, ...]  # Of the batch axes: at least one, and the fastest in memory last.
    strides: tuple[Strides, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)

    @property
    def itemsizes(self) -> tuple[int, ...]:
        return tuple(dtype.itemsize for dtype in self.dtypes)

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
        return self.steps[:3] == self.itemsizes

    @property
    def interleaved(self) -> bool:
        """Whether neighbours in memory belong to different rows."""
        return self.sizes[-1] >= 4 and 0 < abs(self.strides[-1].x) < abs(self.steps.x)


def without(values: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return values[:axis] + values[axis + 1 :]


def describe(x: Layout, g: Layout, out: Layout, axis: int, real: np.dtype | None = None) -> Geometry:
    """Merge the batch axes where their strides allow. `out` has the shape of x, or lacks `axis`."""
    width, batch = x.shape[axis], without(x.shape, axis)
    if len(out.shape) < len(x.shape):
        out = Layout(out.dtype, x.shape, (*out.strides[:axis], out.dtype.itemsize, *out.strides[axis:]))
    steps = [array.strides[axis] if width > 1 else array.dtype.itemsize for array in (x, g, out)]
    across = [*(without(array.strides, axis) for array in (x, g, out)), Layout.dense(np.uint8, batch).strides]
    axes = [(count, Strides(*strides)) for count, *strides in zip(batch, *across, strict=True) if count != 1]
    merged: list[tuple[int, Strides]] = []
    for count, strides in sorted(axes, key=lambda pair: -abs(pair[1].x or pair[1].out)):
        mergeable = merged and merged[-1][1] == tuple(count * stride for stride in strides)
        merged.append((count * merged.pop()[0] if mergeable else count, strides))
    sizes, all_strides = zip(*merged or [(1, Strides(0, 0, 0, 0))], strict=True)
    dtypes, real = (x.dtype, g.dtype, out.dtype), COMPUTED_IN[x.dtype] if real is None else real
    return Geometry(dtypes, real, width, Strides(*steps, per_row=0), sizes, all_strides)  # type: ignore[misc]
