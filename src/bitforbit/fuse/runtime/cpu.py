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

# Work counts additions, with a byte moved as two. A thread takes 100 us to start, and does this much in it.
_THREAD_WORK = 6_000_000
_TASK_WORK = 1_000_000
_TASKS_EACH = 16
_APART = 16  # Words between counters: each has its own cache line.
_SIZES = 4

_loaded: weakref.WeakValueDictionary[str, llvm.Function] = weakref.WeakValueDictionary()


@kernel
def _run(plan_at: int, counters_at: int, packed: bytes) -> bool:
    """A plan has its sizes, a table of kernels, places, and what `headers` expects. Arrays cost more to pass.

    A row of the table is a kernel: address, units, units a task, and its first place. A place is the index of
    a word and what to add to it. Without counters, this thread does everything.
    """
    sizes = carray(ndarray_struct.pointer(plan_at), _SIZES)
    table = carray(ndarray_struct.pointer(plan_at + sizes.nbytes), (sizes[0], 4))
    places = carray(ndarray_struct.pointer(plan_at + sizes.nbytes + table.nbytes), (sizes[1], 2))
    expected = carray(
        ndarray_struct.pointer(plan_at + sizes.nbytes + table.nbytes + places.nbytes), (sizes[2], sizes[3])
    )
    counters, given = (
        carray(ndarray_struct.pointer(counters_at), 2 * _APART * len(table)),
        np.frombuffer(packed, np.int64),
    )
    words = np.empty(len(given) + len(places), np.int64)
    for row in range(len(given)):
        words[row] = given[row]
    if not ndarray_struct.admit(expected, words):
        return False
    own = words[len(given) :]
    for row in range(len(places)):
        own[row] = words[places[row, 0]] + places[row, 1]
    callers = machine.exchange_float_mode(machine.DEFAULT_FLOAT_MODE)
    for number in range(len(table)):
        address, units, each, first = table[number, 0], table[number, 1], table[number, 2], table[number, 3]
        if not counters_at:
            machine.call_at(address, own[first:], 0, units)
            continue
        taken, done = 2 * number * _APART, (2 * number + 1) * _APART
        start = machine.fetch_add(counters, taken, each)
        while start < units:
            stop = min(start + each, units)
            machine.call_at(address, own[first:], start, stop)
            machine.fetch_add(counters, done, stop - start)
            start = machine.fetch_add(counters, taken, each)
        pool.wait_for(counters, done, units)
    machine.exchange_float_mode(callers)
    return True


def sources(plan: Plan) -> list[str]:
    return [cpu_source.source(each, llvm.vector_bytes()).text for each in plan.kernels]


class Program:
    """`run` takes what `pack` makes of the `given` buffers' addresses, the workspace's, and the scalars.

    A small program `checks` the `expected` arrays itself, and takes their tuple's id for the first address.
    If one does not fit, `run` returns False and changes nothing.
    """

    def __init__(
        self, graph: Graph, plan: Plan, given: Sequence[int], threads: int | None, expected: np.ndarray | None
    ) -> None:
        word = {buffer: number for number, buffer in enumerate(given)}
        works = [_work(each) for each in plan.kernels]
        self._threads = max(1, min(pool.thread_count(threads), sum(works) // _THREAD_WORK))
        self._functions: list[llvm.Function] = []
        table, places = [], list[tuple[int, int]]()
        for each, work in zip(plan.kernels, works, strict=True):
            source = cpu_source.source(each, llvm.vector_bytes())
            if (function := _loaded.get(source.text)) is None:
                function = _loaded[source.text] = llvm.Function(source.text, cpu_source.NAME, in_order=True)
            self._functions.append(function)
            tasks = max(1, min(work // _TASK_WORK, _TASKS_EACH * self._threads))
            table.append((function.address, source.units, ceil_div(source.units, tasks), len(places)))
            places += [(word[k], 0) if k in word else (len(given), plan.offsets[k]) for k in source.buffers]
            places += [(len(given) + 1 + position, 0) for position in source.scalars]
        rows = expected if expected is not None and self._threads == 1 else np.empty((0, 0), np.int64)
        sizes = len(table), len(places), *rows.shape
        self._plan = np.array([*itertools.chain(sizes, *table, *places), *rows.flat], np.int64)
        codes = "".join({"i": "q", "u": "Q", "f": "d"}[dtype.kind] for dtype in graph.scalars)
        self.checks, self.pack = len(rows) > 0, struct.Struct(f"={len(given) + 1}Q{codes}").pack

    @property
    def run(self) -> Callable[[bytes], bool]:
        """It serves for as long as the program lives."""
        return functools.partial(_run, NUMPY.address(self._plan), 0) if self._threads == 1 else self._share

    def _share(self, packed: bytes) -> bool:
        counters = np.zeros(2 * _APART * len(self._functions), np.int64)
        arguments = NUMPY.address(self._plan), NUMPY.address(counters), packed
        pool.for_each(lambda _: _run(*arguments), self._threads, self._threads)
        return True


def _work(each: Kernel) -> int:
    moved = sum(term.dtype.itemsize for term in [*each.loads, *(store.value for store in each.stores)])
    return indices.volume(each.box) * (each.cost + 2 * moved)
