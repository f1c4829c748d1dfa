"""An operation on the CPU. Threads take whole rows, or share a long one and meet between its phases."""

import ctypes
import functools
import mmap
import sys
from typing import Any

import numpy as np

from bitforbit.core import llvm, machine, pool
from bitforbit.core.arrays import TORCH, Library
from bitforbit.core.jit import kernel, routine
from bitforbit.core.sizes import ceil_div
from bitforbit.softmax import arithmetic, cpu_source
from bitforbit.softmax.arithmetic import Operation
from bitforbit.softmax.cpu_source import (
    EVERY_PHASE,
    FIRST_TILE,
    LAST_TILE,
    PARTIALS,
    PHASE,
    SCRATCH,
    STRIDES,
    TEMPERATURES,
    TILES,
    WORDS,
    Variant,
)
from bitforbit.softmax.geometry import Geometry

# Work counts elements. A thread takes 100 us to start, and does this much in it.
_THREAD_WORK = 300_000
_TASK_WORK = 65_536
_ROW_WORK = 64  # What a row costs beyond its elements.
_NARROW = 4  # Rows so short would leave most lanes idle, so each lane takes a row.
_HUGE_PAGE = 2 << 20
_LINE = 64

# A plan is the function's words, then these, then a size and six strides for each outer axis of rows.
# A unit is what the function takes at once: a row, or a vector of rows.
(_ADDRESS, _SINGLE, _SCRATCH_BYTES, _OWN_BYTES, _INNER, _UNIT_ROWS, _UNITS, _TASK_UNITS, _PARTS, _PHASES) = (
    range(WORDS, WORDS + 10)
)
_AXES = WORDS + 10
# Threads share two counters, each on its own cache line, and the partial sums of a row that they split.
_TAKEN, _DONE, _SHARED_PARTIALS = 0, 16, 32


@routine
def _do_units(plan: np.ndarray, words: np.ndarray, start: int, stop: int) -> None:
    """The first element of each array is at the address after the function's own words."""
    inner, rows = plan[_INNER], plan[_UNIT_ROWS]
    each = (inner + rows - 1) // rows
    while start < stop:
        outer, first = start // each, start % each
        last = min(each, first + stop - start)
        for array in range(STRIDES):
            words[array] = words[WORDS + array]
        for axis in range(_AXES, len(plan), 1 + STRIDES):
            outer, index = outer // plan[axis], outer % plan[axis]
            for array in range(STRIDES):
                if array != TEMPERATURES or words[WORDS + STRIDES] == 0:
                    words[array] += index * plan[axis + 1 + array]
        machine.call_at(plan[_ADDRESS], words, first * rows, min(last * rows, inner))
        start += last - first


@kernel
def _run(
    plan: np.ndarray,
    shared: np.ndarray,
    x: int,
    g: int,
    out: int,
    temperatures: int,
    tokens: int,
    upstream: int,
    temperature: float,
) -> None:
    """With nothing `shared`, this thread does everything."""
    words = np.empty(WORDS + STRIDES + 1 + (plan[_OWN_BYTES] + _LINE) // 8 + 1, np.int64)
    callers = machine.exchange_float_mode(machine.DEFAULT_FLOAT_MODE)
    for word in range(WORDS):
        words[word] = plan[word]
    base, number = int(np.int64(words.ctypes.data)), WORDS + STRIDES
    words[number] = 0
    if temperatures == 0:  # Every row reads this one word, which no temperature leaves 0.
        single = np.int64(np.float32(temperature).view(np.int32))
        words[number] = single if plan[_SINGLE] else np.float64(temperature).view(np.int64)
        temperatures, words[STRIDES + TEMPERATURES] = base + 8 * number, 0
    for array, address in enumerate((x, g, out, temperatures, tokens, upstream)):
        words[WORDS + array] = address
    words[SCRATCH] = (base + 8 * (number + 1) + _LINE - 1) & -_LINE
    words[PARTIALS] = words[SCRATCH] + plan[_SCRATCH_BYTES]

    units, each, parts, phases = plan[_UNITS], plan[_TASK_UNITS], plan[_PARTS], plan[_PHASES]
    if not len(shared):
        _do_units(plan, words, 0, units)
    elif parts == 1:
        start = machine.fetch_add(shared, _TAKEN, each)
        while start < units:
            _do_units(plan, words, start, min(start + each, units))
            start = machine.fetch_add(shared, _TAKEN, each)
    else:
        words[PARTIALS] = np.int64(shared.ctypes.data) + 8 * _SHARED_PARTIALS
        task = machine.fetch_add(shared, _TAKEN, 1)
        while task < units * phases * parts:
            stage, part = task // parts, task % parts
            words[PHASE] = stage % phases
            words[FIRST_TILE], words[LAST_TILE] = (
                plan[TILES] * part // parts,
                plan[TILES] * (part + 1) // parts,
            )
            pool.wait_for(shared, _DONE, stage * parts)
            _do_units(plan, words, stage // phases, stage // phases + 1)
            machine.fetch_add(shared, _DONE, 1)
            task = machine.fetch_add(shared, _TAKEN, 1)
    machine.exchange_float_mode(callers)


@functools.cache
def _compiled(variant: Variant) -> llvm.Function:
    return llvm.Function(cpu_source.source(variant), cpu_source.NAME)


def _variant(operation: Operation, rows: Geometry, threads: int) -> Variant:
    real, size = arithmetic.COMPUTED_IN[rows.dtype], rows.dtype.itemsize
    lanes = llvm.vector_bytes() // real.itemsize
    across = rows.columnar or (rows.width <= _NARROW and rows.sizes[-1] >= lanes)
    dense = tuple(each == size for each in (rows.strides[-1] if across else rows.steps)[:3])
    keep = ""
    if rows.tiles > 1 and not across and arithmetic.programs(operation, real).weighted:
        small = 4 * threads * real.itemsize <= rows.rows * size  # Beside the input.
        keep = "out" if dense[2] and rows.dtype == real else "scratch" if small else ""
    span = rows.span if across else max(rows.span, lanes)
    return Variant(operation, rows.dtype, lanes, across, span, rows.tiles > 1, dense, keep)


class Kernels:
    def __init__(
        self, operation: Operation, rows: Geometry, library: Library, device: str, threads: int | None
    ) -> None:
        work = rows.rows * (rows.width + (0 if rows.columnar else _ROW_WORK))
        self._threads = threads = max(1, min(pool.thread_count(threads), work // _THREAD_WORK))
        variant = _variant(operation, rows, threads)
        real = arithmetic.COMPUTED_IN[rows.dtype].itemsize
        unit_rows = variant.lanes if variant.across else 1
        *outer, inner = rows.sizes
        units = rows.rows // inner * ceil_div(inner, unit_rows)
        # Whole rows would leave threads idle. Each part merges all tiles again, so there are few parts.
        split = units < 4 * threads and units % threads and variant.keep != "scratch"
        parts = max(1, min(4 * threads, rows.tiles, work // units // _TASK_WORK)) if split else 1
        if parts < threads:
            parts, self._threads = 1, min(threads, units)

        partials = cpu_source.PARTIALS_A_TILE * rows.tiles * variant.slot_bytes
        scratch = 3 * variant.buffer_bytes + (rows.width * real if variant.keep == "scratch" else 0)
        strides = [(*each[:3], each.side * real, each.side * 8, each.side * real) for each in rows.strides]
        words = [*[0] * STRIDES, *strides[-1], *rows.steps[:3], rows.width, rows.tiles, 0, 0]
        words += [EVERY_PHASE, 0, rows.tiles]
        words += [_compiled(variant).address, real == 4, scratch, scratch + (partials if parts == 1 else 0)]
        words += [
            inner,
            unit_rows,
            units,
            max(1, units * _TASK_WORK // max(work, 1)),
            parts,
            operation.phases,
        ]
        for size, six in reversed(list(zip(outer, strides, strict=False))):
            words += [size, *six]
        self._plan, self._alone = np.array(words, np.int64), np.empty(0, np.int64)
        self._shared_words = _SHARED_PARTIALS + (partials // 8 if parts > 1 else 0)
        written = 0 if operation.per_row else rows.rows * rows.width * rows.dtype.itemsize
        self._huge_bytes = written if library is TORCH and written >= 2 * _HUGE_PAGE else 0

    def __call__(
        self,
        x: int,
        g: int,
        out: int,
        temperatures: int,
        tokens: int,
        upstream: int,
        number: float,
        fresh: bool,
    ) -> None:
        if fresh and self._huge_bytes:
            _ask_for_huge_pages(out, self._huge_bytes)
        if self._threads == 1:
            _run(self._plan, self._alone, x, g, out, temperatures, tokens, upstream, number)
            return
        shared = np.zeros(self._shared_words, np.int64)
        arguments = (self._plan, shared, x, g, out, temperatures, tokens, upstream, number)
        pool.for_each(lambda _: _run(*arguments), self._threads, self._threads)


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """As NumPy does for its own arrays. Faulting in small pages takes longer than the softmax."""
    if sys.platform == "linux":
        start, stop = (
            ceil_div(address, _HUGE_PAGE) * _HUGE_PAGE,
            (address + nbytes) // _HUGE_PAGE * _HUGE_PAGE,
        )
        _madvise()(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise
