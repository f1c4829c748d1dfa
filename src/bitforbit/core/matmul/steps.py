"""A product as steps that one kernel each can run, on any device."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.arrays import Layout
from bitforbit.core.lanes import halves
from bitforbit.core.matmul.reference import CHAIN
from bitforbit.core.sizes import ceil_div

GROUP = CHAIN * CHAIN  # A kernel adds up to 128 chains. Longer sums take a second step.
BATCH_AXES = 4
OUT, A, B, WORKSPACE, ONE = range(5)  # What an operand lies in. ONE holds the number 1.
LINE = 64  # bytes

Half = tuple[np.dtype | None, np.dtype | None]  # The type of a and of b, if it is narrower than the result's.


@functools.cache
def widening(half: np.dtype) -> lanes.Program:
    """From the bits of a half type to float32."""

    def widen(word: lanes.Expr) -> lanes.Expr:
        return halves.unpack(word, half)

    return lanes.trace(widen, word=np.uint32)


class Axis(NamedTuple):
    """A length, and the stride of each operand along it, in bytes."""

    size: int
    out: int
    a: int
    b: int

    def swapped(self) -> "Axis":
        return Axis(self.size, self.out, self.b, self.a)


class Place(NamedTuple):
    buffer: int
    offset: int = 0


class Step(NamedTuple):
    """A batch of products.

    The inner axis is cut into `parts` of `span` terms, and each part's sums are stored apart.
    """

    out: Place
    a: Place
    b: Place
    rows: Axis
    inner: Axis
    columns: Axis
    batch: tuple[Axis, ...]
    span: int = GROUP
    parts: Axis = Axis(1, 0, 0, 0)
    half: Half = (None, None)

    @property
    def matrices(self) -> int:
        return self.parts.size * math.prod(axis.size for axis in self.batch)

    @property
    def elements(self) -> int:
        return self.matrices * self.rows.size * self.columns.size

    def transposed(self) -> "Step":
        """(b' a')', which has the same bits, since an FMA's factors commute."""
        return self._replace(
            a=self.b,
            b=self.a,
            rows=self.columns.swapped(),
            inner=self.inner.swapped(),
            columns=self.rows.swapped(),
            batch=tuple(axis.swapped() for axis in self.batch),
            parts=self.parts.swapped(),
            half=self.half[::-1],
        )


def plan(
    out: Layout, a: Layout, b: Layout, by_chains: Callable[[Step], bool] = lambda step: False
) -> tuple[list[Step], int]:
    """The steps of a product, in order, and the bytes of workspace that they need.

    `by_chains` says whether a step has so few elements that its chains should run side by side.
    """
    *sizes, m, n = out.shape
    k, half = a.shape[-1], b.dtype if out.dtype == np.float32 and b.dtype in halves.TYPES else None
    is_typed = out.dtype == a.dtype and (half is not None or a.dtype == b.dtype)
    if (a.shape, b.shape) != ((*sizes, m, k), (*sizes, k, n)) or not is_typed:
        raise ValueError(f"{out} is not the product of {a} and {b}")
    if 0 in out.shape:
        return [], 0
    rows, columns, batch = _merged(
        Axis(m, out.strides[-2], a.strides[-2], 0),
        Axis(n, out.strides[-1], 0, b.strides[-1]),
        [Axis(*each) for each in zip(sizes, out.strides, a.strides, b.strides, strict=False)],
    )
    inner = Axis(k, 0, a.strides[-1], b.strides[-2])
    step = Step(Place(OUT), Place(A), Place(B), rows, inner, columns, batch, half=(None, half))
    step = step.transposed() if columns.size == 1 else step  # A vector goes first.
    steps, used = list[Step](), 0
    while step.inner.size > (span := CHAIN if by_chains(step) else GROUP):
        partial, step = _split(step, span, used, out.dtype.itemsize)
        steps.append(partial)
        used += ceil_div(partial.elements * out.dtype.itemsize, LINE) * LINE
    return [each for whole in (*steps, step) for each in _within_batch_axes(whole)], used


def _follows(outer: Axis, inner: Axis) -> bool:
    """Whether two axes can be walked as one."""
    return all(long == inner.size * short for long, short in zip(outer[1:], inner[1:], strict=True))


def _merged(rows: Axis, columns: Axis, axes: list[Axis]) -> tuple[Axis, Axis, tuple[Axis, ...]]:
    """Merge batch axes with each other, and with the rows or columns where one operand serves them all."""
    batch: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: abs(axis.out)):
        if not axis.b and (rows.size == 1 or _follows(axis, rows)):
            rows = axis if rows.size == 1 else rows._replace(size=rows.size * axis.size)
        elif not axis.a and (columns.size == 1 or _follows(axis, columns)):
            columns = axis if columns.size == 1 else columns._replace(size=columns.size * axis.size)
        elif batch and _follows(axis, batch[-1]):
            batch[-1] = batch[-1]._replace(size=batch[-1].size * axis.size)
        else:
            batch.append(axis)
    return rows, columns, tuple(batch)


def _split(step: Step, span: int, offset: int, itemsize: int) -> tuple[Step, Step]:
    """A step that leaves the sums of parts in the workspace, and one that multiplies them by ones."""
    axes, count = (step.columns, step.rows, *step.batch), ceil_div(step.inner.size, span)
    *strides, stride = itertools.accumulate((axis.size for axis in axes), int.__mul__, initial=itemsize)
    columns, rows, *batch = (axis._replace(out=dense) for axis, dense in zip(axes, strides, strict=True))
    parts, sums = Axis(count, stride, span * step.inner.a, span * step.inner.b), Place(WORKSPACE, offset)
    partial = Step(sums, step.a, step.b, rows, step.inner, columns, tuple(batch), span, parts, step.half)
    first, *rest = (Axis(axis.size, axis.out, 0, dense) for axis, dense in zip(axes, strides, strict=True))
    rows, columns, others = _merged(Axis(1, 0, 0, 0), first, rest)
    return partial, Step(step.out, Place(ONE), sums, rows, Axis(count, 0, 0, stride), columns, others)


def _within_batch_axes(step: Step) -> Iterator[Step]:
    """A step for each index of the batch axes that a kernel has no room for."""
    batch = sorted(step.batch, reverse=True) if len(step.batch) > BATCH_AXES else step.batch
    kept, rest = tuple(batch[:BATCH_AXES]), batch[BATCH_AXES:]
    for index in itertools.product(*(range(axis.size) for axis in rest)):
        out, a, b = (
            Place(buffer, offset + sum(i * axis[operand] for i, axis in zip(index, rest, strict=True)))
            for operand, (buffer, offset) in enumerate((step.out, step.a, step.b), 1)
        )
        yield step._replace(out=out, a=a, b=b, batch=kept)
