"""Runs an operation on the CPU. Threads take whole rows, or split a long one and wait between phases."""

import ctypes
import functools
import mmap
import operator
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
    IGNORED,
    LAST_TILE,
    OUT,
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

# Work is counted in elements. This many take about 100 us, the time to wake a thread.
_THREAD_WORK = 300_000
_TASK_WORK = 65_536
_ROW_WORK = 64  # What a row costs beyond its elements.
_NARROW = 4  # Rows so short would leave most lanes idle, so each lane takes a row.
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64

# A plan is an int64 array: the LLVM function's argument words, then these, then a size and seven strides for
# each outer axis of rows. A unit is what the function takes at once: a row, or a vector of rows.
_ADDRESS, _IS_FLOAT32, _SCRATCH_BYTES, _THREAD_BYTES = range(WORDS, WORDS + 4)
_INNER, _UNIT_ROWS, _UNITS, _TASK_UNITS, _PARTS, _PHASES = range(WORDS + 4, WORDS + 10)
_AXES = WORDS + 10
# Threads share two counters, each on its own cache line, and the partial sums of a row that they split.
_TAKEN, _DONE, _SHARED_PARTIALS = 0, 16, 32


@routine
def _run_units(plan: np.ndarray, words: np.ndarray, start: int, stop: int) -> None:
    """Call the LLVM function on a range of units. The arrays' base addresses follow its argument words."""
    inner, rows = plan[_INNER], plan[_UNIT_ROWS]
    inner_units = (inner + rows - 1) // rows
    while start < stop:
        outer, first = start // inner_units, start % inner_units
        last = min(inner_units, first + stop - start)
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
    entropies: int,
    temperature: float,
    ignored: int,
) -> None:
    """One thread's share of a call, which is all of it if `shared` is empty."""
    words = np.empty(WORDS + STRIDES + 1 + (plan[_THREAD_BYTES] + _CACHE_LINE) // 8 + 1, np.int64)
    callers_mode = machine.exchange_float_mode(machine.DEFAULT_FLOAT_MODE)
    for word in range(WORDS):
        words[word] = plan[word]
    base, scalar = int(np.int64(words.ctypes.data)), WORDS + STRIDES
    words[scalar], words[IGNORED] = 0, ignored
    if temperatures == 0:  # Every row reads this word. No temperature has the bits of 0.
        single = np.int64(np.float32(temperature).view(np.int32))
        words[scalar] = single if plan[_IS_FLOAT32] else np.float64(temperature).view(np.int64)
        temperatures, words[STRIDES + TEMPERATURES] = base + 8 * scalar, 0
    for array, address in enumerate((x, g, out, temperatures, tokens, upstream, entropies)):
        words[WORDS + array] = address
    words[SCRATCH] = (base + 8 * (scalar + 1) + _CACHE_LINE - 1) & -_CACHE_LINE
    words[PARTIALS] = words[SCRATCH] + plan[_SCRATCH_BYTES]

    units, per_task, parts, phases = plan[_UNITS], plan[_TASK_UNITS], plan[_PARTS], plan[_PHASES]
    if not len(shared):
        _run_units(plan, words, 0, units)
    elif parts == 1:
        start = machine.fetch_add(shared, _TAKEN, per_task)
        while start < units:
            _run_units(plan, words, start, min(start + per_task, units))
            start = machine.fetch_add(shared, _TAKEN, per_task)
    else:
        words[PARTIALS] = np.int64(shared.ctypes.data) + 8 * _SHARED_PARTIALS
        task = machine.fetch_add(shared, _TAKEN, 1)
        while task < units * phases * parts:
            stage, part = task // parts, task % parts
            words[PHASE] = stage % phases
            words[FIRST_TILE] = plan[TILES] * part // parts
            words[LAST_TILE] = plan[TILES] * (part + 1) // parts
            pool.wait_for(shared, _DONE, stage * parts)
            _run_units(plan, words, stage // phases, stage // phases + 1)
            machine.fetch_add(shared, _DONE, 1)
            task = machine.fetch_add(shared, _TAKEN, 1)
    machine.exchange_float_mode(callers_mode)


@functools.cache
def _compiled(variant: Variant) -> llvm.Function:
    return llvm.Function(cpu_source.source(variant), cpu_source.NAME)


def _variant(operation: Operation, rows: Geometry, threads: int) -> Variant:
    real, sizes = rows.real, rows.itemsizes
    lanes = llvm.vector_bytes() // real.itemsize
    across = rows.interleaved or (rows.width <= _NARROW and rows.sizes[-1] >= lanes)
    dense = tuple(map(operator.eq, rows.strides[-1] if across else rows.steps, sizes))
    weights_in = ""
    if rows.tiles > 1 and not across and arithmetic.programs(operation, real).weighted:
        small = 4 * threads * real.itemsize <= rows.rows * sizes[0]  # Scratch is at most 1/4 of the input.
        weights_in = "out" if dense[2] and rows.dtypes[OUT] == real else "scratch" if small else ""
    span = rows.span if across else max(rows.span, lanes)
    return Variant(operation, rows.dtypes, real, lanes, across, span, rows.tiles > 1, dense, weights_in)


class Kernels:
    """One plan's compiled function, and how its rows are divided among threads."""

    def __init__(
        self, operation: Operation, rows: Geometry, library: Library, device: str, threads: int | None
    ) -> None:
        work = rows.rows * (rows.width + (0 if rows.interleaved else _ROW_WORK))
        self._threads = threads = max(1, min(pool.thread_count(threads), work // _THREAD_WORK))
        variant = _variant(operation, rows, threads)
        self._function = _compiled(variant)  # This keeps the code loaded; the plan holds only its address.
        real, result = rows.real.itemsize, rows.itemsizes[OUT]
        unit_rows = variant.lanes if variant.across else 1
        *outer, inner = rows.sizes
        units = rows.rows // inner * ceil_div(inner, unit_rows)
        # Whole rows would leave threads idle. Each part repeats the row's reduction, so parts are few.
        split = units < 4 * threads and units % threads and variant.weights_in != "scratch"
        parts = max(1, min(4 * threads, rows.tiles, work // units // _TASK_WORK)) if split else 1
        if parts < threads:
            parts, self._threads = 1, min(threads, units)

        partials = cpu_source.PARTIALS_PER_TILE * rows.tiles * variant.slot_bytes
        scratch = 3 * variant.buffer_bytes + (rows.width * real if variant.weights_in == "scratch" else 0)
        per_row = (
            real,
            8,
            real,
            result if operation.per_row else real,
        )  # Item sizes, from the temperatures on.
        strides = [(*axis[:3], *(axis.per_row * size for size in per_row)) for axis in rows.strides]
        words = [*[0] * STRIDES, *strides[-1], *rows.steps[:3], rows.width, rows.tiles, 0, 0]
        words += [EVERY_PHASE, 0, rows.tiles, 0]
        words += [self._function.address, real == 4, scratch, scratch + (partials if parts == 1 else 0)]
        task_units = max(1, units * _TASK_WORK // max(work, 1))
        words += [inner, unit_rows, units, task_units, parts, operation.phases]
        for size, axis_strides in reversed(list(zip(outer, strides, strict=False))):
            words += [size, *axis_strides]
        self._plan, self._nothing_shared = np.array(words, np.int64), np.empty(0, np.int64)
        self._shared_words = _SHARED_PARTIALS + (partials // 8 if parts > 1 else 0)
        written = 0 if operation.per_row else rows.rows * rows.width * result
        self._huge_bytes = written if library is TORCH and written >= 2 * _HUGE_PAGE else 0

    def __call__(self, addresses: tuple[int, ...], temperature: float, ignored: int, fresh: bool) -> None:
        """`addresses` are those of x, g, out, temperatures, tokens, upstream and entropies; 0 if unused."""
        if fresh and self._huge_bytes:
            _ask_for_huge_pages(addresses[OUT], self._huge_bytes)
        if self._threads == 1:
            _run(self._plan, self._nothing_shared, *addresses, temperature, ignored)
            return
        arguments = (self._plan, np.zeros(self._shared_words, np.int64), *addresses, temperature, ignored)
        pool.for_each(lambda _: _run(*arguments), self._threads, self._threads)


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """Ask for huge pages, as NumPy does. Faulting in small pages takes longer than the softmax."""
    if sys.platform == "linux":
        start = ceil_div(address, _HUGE_PAGE) * _HUGE_PAGE
        stop = (address + nbytes) // _HUGE_PAGE * _HUGE_PAGE
        _madvise()(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise
