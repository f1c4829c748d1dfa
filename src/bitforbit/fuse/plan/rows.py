"""Finds runs of kernels in which each row depends on that row alone.

A GPU takes a row through a whole run while it is still in the cache, so that a reduction and what follows it
read memory once.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.indices import Box, Index
from bitforbit.fuse.plan.terms import Access, Kernel

_MIN_ROWS = 256  # Fewer would leave multiprocessors idle.
_ROW_POINTS = range(1024, 16385)  # Fewer would leave threads idle, and more would not stay in the cache.
_MAX_KERNELS = 16
_MAX_COST = 300


class Span(NamedTuple):
    """The bytes of a buffer that a row touches: `low` to `high`, plus `stride` for each row before it."""

    stride: int
    low: int
    high: int


class Run(NamedTuple):
    steps: range
    rows: int
    private: dict[int, Span]  # The temporaries that no other step uses.


def runs(steps: Sequence[Any], temporaries: set[int]) -> list[Run]:
    found, start = list[Run](), 0
    while start < len(steps):
        kernels: list[Kernel] = []
        for step in steps[start : start + _MAX_KERNELS]:
            if not isinstance(step, Kernel) or step.cost > _MAX_COST or not (kernels or step.folds):
                break
            kernels.append(step)
        length, rows, spans = 1, 0, dict[int, Span]()
        for count in sorted({len(kernel.loops[0]) for kernel in kernels}, reverse=True):
            if count >= _MIN_ROWS and indices.volume(kernels[0].box) // count in _ROW_POINTS:
                for longer, written in enumerate(_spans(kernels, count), 1):
                    length, rows, spans = (
                        (longer, count, written) if longer > length else (length, rows, spans)
                    )
        if rows:
            others = {
                buffer for step in (*steps[:start], *steps[start + length :]) for buffer in step.buffers
            }
            private = {buffer: span for buffer, span in spans.items() if buffer in temporaries - others}
            found.append(Run(range(start, start + length), rows, private))
        start += length
    return found


def _spans(kernels: list[Kernel], rows: int) -> Iterator[dict[int, Span]]:
    """Yield the spans of all written buffers after each kernel, for as long as every row keeps to its own."""
    reaches: dict[int, list[tuple[int | None, int, int]]] = {}
    written: dict[int, None] = {}
    for whole in kernels:
        if len(whole.loops[0]) % rows or indices.volume(whole.box) // rows >= 2 * _ROW_POINTS.stop:
            return
        kernel, spans = _with_row_loop(whole, rows), {}
        written |= dict.fromkeys(store.access.buffer for store in kernel.stores)
        accesses = [(store.access, store.value.dtype) for store in kernel.stores]
        for access, dtype in accesses + [(term.value, term.dtype) for term in kernel.reads]:
            low, high = _bounds_in_row(access, kernel.box)
            reaches.setdefault(access.buffer, []).append((access.offset.slope(0), low, high + dtype.itemsize))
        for buffer in written:
            strides, lows, highs = zip(*reaches[buffer], strict=True)
            if len(set(strides)) > 1 or not strides[0] or max(highs) - min(lows) > abs(strides[0]):
                return
            spans[buffer] = Span(strides[0], min(lows), max(highs))
        yield spans


def _with_row_loop(kernel: Kernel, rows: int) -> Kernel:
    each = len(kernel.box[0]) // rows
    first = indices.total([(indices.variable(0), each), (indices.variable(1), 1)])
    others = map(indices.variable, range(2, len(kernel.box) + 1))
    return kernel.over((range(rows), range(each), *kernel.box[1:]), [first, *others])


def _bounds_in_row(access: Access, box: Box) -> tuple[int, int]:
    terms = tuple(term for term in access.offset.terms if term[0] != 0)
    low, high = Index(0, terms).bounds(box)
    moving = tuple(term for term in terms if not isinstance(term[0], int) or len(box[term[0]]) > 1)
    for position, _, last in access.guards:  # Such as the one that ends a reduction's last run.
        scale = moving[0][1] // position.terms[0][1] if moving and position.terms else 0
        if scale > 0 and last is not None and position.scaled(scale).terms == moving:
            high = min(high, scale * last)
    return low + access.offset.constant, high + access.offset.constant
