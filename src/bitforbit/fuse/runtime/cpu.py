"""A plan on the CPU. One compiled call runs all its kernels, and threads meet between them inside it."""

import functools
import itertools
import struct
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numba import carray

from bitforbit.core import llvm, machine, pool
from bitforbit.core.arrays import NUMPY
from bitforbit.core.jit import kernel
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen import llvm as cpu_source
from bitforbit.fuse.ir.graph import Graph
from bitforbit.fuse.plan import indices
from bitforbit.fuse.plan.planner import Plan
from bitforbit.fuse.plan.terms import Kernel
from bitforbit.fuse.runtime import ndarray_struct
from bitforbit.fuse.runtime.ndarray_struct import pointer

# Work counts additions, with a byte moved as two. A thread takes 100 us to start, and does this much in it.
_THREAD_WORK = 6_000_000
_TASK_WORK = 1_000_000
_TASKS_PER_THREAD = 16
_PAD = 16  # Words between counters: each has its own cache line.
_SIZES = 4

_loaded: weakref.WeakValueDictionary[str, llvm.Function] = weakref.WeakValueDictionary()


@kernel
def _run(plan_at: int, counters_at: int, packed: bytes) -> bool:
    """Run a plan's kernels. The plan comes as one address, because arrays cost more to pass.

    It holds four sizes, a table of kernels, their argument slots, and the layouts for `ndarray_struct.admit`.
    A row of the table is an address, units, units a task, and the first slot. A slot is the index of a word
    and what to add to it. Without counters, this thread does everything.
    """
    sizes = carray(pointer(plan_at), _SIZES)
    table = carray(pointer(plan_at + sizes.nbytes), (sizes[0], 4))
    slots = carray(pointer(plan_at + sizes.nbytes + table.nbytes), (sizes[1], 2))
    expected = carray(pointer(plan_at + sizes.nbytes + table.nbytes + slots.nbytes), (sizes[2], sizes[3]))
    counters, passed = carray(pointer(counters_at), 2 * _PAD * len(table)), np.frombuffer(packed, np.int64)
    words = np.empty(len(passed) + len(slots), np.int64)
    for row in range(len(passed)):
        words[row] = passed[row]
    if not ndarray_struct.admit(expected, words):
        return False
    arguments = words[len(passed) :]
    for row in range(len(slots)):
        arguments[row] = words[slots[row, 0]] + slots[row, 1]
    saved_mode = machine.exchange_float_mode(machine.DEFAULT_FLOAT_MODE)
    for number in range(len(table)):
        address, units = table[number, 0], table[number, 1]
        per_task, first = table[number, 2], table[number, 3]
        if not counters_at:
            machine.call_at(address, arguments[first:], 0, units)
            continue
        taken, done = 2 * number * _PAD, (2 * number + 1) * _PAD
        start = machine.fetch_add(counters, taken, per_task)
        while start < units:
            stop = min(start + per_task, units)
            machine.call_at(address, arguments[first:], start, stop)
            machine.fetch_add(counters, done, stop - start)
            start = machine.fetch_add(counters, taken, per_task)
        pool.wait_for(counters, done, units)
    machine.exchange_float_mode(saved_mode)
    return True


def clear() -> None:
    """Forget the loaded kernels, so that later programs load them again."""
    _loaded.clear()


def sources(plan: Plan) -> list[str]:
    return [cpu_source.source(loops, llvm.vector_bytes()).text for loops in plan.kernels]


class Program:
    """`run` takes what `pack` makes of the `given` buffers' addresses, the workspace's, and the scalars.

    A small program `checks` the `expected` arrays itself, and takes their tuple's id for the first address.
    If one does not fit, `run` returns False and changes nothing.
    """

    def __init__(
        self, graph: Graph, plan: Plan, given: Sequence[int], threads: int | None, expected: np.ndarray | None
    ) -> None:
        word = {buffer: number for number, buffer in enumerate(given)}
        works = [_work(loops) for loops in plan.kernels]
        self._threads = max(1, min(pool.thread_count(threads), sum(works) // _THREAD_WORK))
        self._functions: list[llvm.Function] = []
        table, slots = [], list[tuple[int, int]]()
        for loops, work in zip(plan.kernels, works, strict=True):
            source = cpu_source.source(loops, llvm.vector_bytes())
            if (function := _loaded.get(source.text)) is None:
                function = _loaded[source.text] = llvm.Function(source.text, cpu_source.NAME, in_order=True)
            self._functions.append(function)
            tasks = max(1, min(work // _TASK_WORK, _TASKS_PER_THREAD * self._threads))
            table.append((function.address, source.units, ceil_div(source.units, tasks), len(slots)))
            slots += [(word[k], 0) if k in word else (len(given), plan.offsets[k]) for k in source.buffers]
            slots += [(len(given) + 1 + position, 0) for position in source.scalars]
        rows = expected if expected is not None and self._threads == 1 else np.empty((0, 0), np.int64)
        sizes = len(table), len(slots), *rows.shape
        self._plan = np.array([*itertools.chain(sizes, *table, *slots), *rows.flat], np.int64)
        codes = "".join({"i": "q", "u": "Q", "f": "d"}[dtype.kind] for dtype in graph.scalars)
        self.checks, self.pack = len(rows) > 0, struct.Struct(f"={len(given) + 1}Q{codes}").pack

    @property
    def run(self) -> Callable[[bytes], bool]:
        """The function to call. It is valid only while this program lives."""
        return functools.partial(_run, NUMPY.address(self._plan), 0) if self._threads == 1 else self._share

    def _share(self, packed: bytes) -> bool:
        counters = np.zeros(2 * _PAD * len(self._functions), np.int64)
        arguments = NUMPY.address(self._plan), NUMPY.address(counters), packed
        pool.for_each(lambda _: _run(*arguments), self._threads, self._threads)
        return True


def _work(loops: Kernel) -> int:
    moved = sum(term.dtype.itemsize for term in [*loops.loads, *(store.value for store in loops.stores)])
    return indices.volume(loops.box) * (loops.cost + 2 * moved)
