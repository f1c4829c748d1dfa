"""Finds runs of kernels in which each row depends on that row alone.

A GPU takes a row through a whole run while it is still in the cache, so that a reduction and what follows it
read memory once.
"""

from collections.abc import Sequence
from typing import NamedTuple

from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.indices import Box, Index
from bitforbit.fuse.plan.terms import Access, Kernel

_MIN_ROWS = 256  # Fewer would leave multiprocessors idle.
_ROW_POINTS = range(1024, 16385)  # Fewer would leave threads idle, and more would not stay in the cache.
_MAX_KERNELS = 16
_MAX_COST = 300


class Run(NamedTuple):
    steps: range
    rows: int


def runs(steps: Sequence[object]) -> list[Run]:
    found, start = list[Run](), 0
    while start < len(steps):
        kernels: list[Kernel] = []
        for step in steps[start : start + _MAX_KERNELS]:
            if not isinstance(step, Kernel) or step.cost > _MAX_COST or not (kernels or step.folds):
                break
            kernels.append(step)
        counts = {len(kernel.loops[0]) for kernel in kernels}
        fitting = (n for n in counts if n >= _MIN_ROWS and indices.volume(kernels[0].box) // n in _ROW_POINTS)
        length, rows = max(((_length(kernels, rows), rows) for rows in fitting), default=(0, 0))
        found += [Run(range(start, start + length), rows)] if length > 1 else []
        start += max(length, 1)
    return found


def _length(kernels: list[Kernel], rows: int) -> int:
    """Count the first kernels that keep to their rows of every buffer that one of them writes."""
    reaches: dict[int, list[tuple[int | None, int, int]]] = {}
    written: set[int] = set()
    for count, whole in enumerate(kernels):
        if len(whole.loops[0]) % rows or indices.volume(whole.box) // rows >= 2 * _ROW_POINTS.stop:
            return count
        kernel = _with_row_loop(whole, rows)
        written |= {store.access.buffer for store in kernel.stores}
        accesses = [(store.access, store.value.dtype) for store in kernel.stores]
        for access, dtype in accesses + [(term.value, term.dtype) for term in kernel.reads]:
            low, high = _bounds_in_row(access, kernel.box)
            reaches.setdefault(access.buffer, []).append((access.offset.slope(0), low, high + dtype.itemsize))
        for buffer in written:
            slopes, lows, highs = zip(*reaches[buffer], strict=True)
            if len(set(slopes)) > 1 or not slopes[0] or max(highs) - min(lows) > abs(slopes[0]):
                return count
    return len(kernels)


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
