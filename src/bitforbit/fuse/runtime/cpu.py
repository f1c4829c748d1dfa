"""A plan on the CPU, as a table for `cpu_loop`. One compiled call runs all its steps."""

import array
import functools
import struct
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from bitforbit.core import llvm, pool
from bitforbit.core.arrays import NUMPY
from bitforbit.core.matmul import cpu as matmul
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen import llvm as cpu_source
from bitforbit.fuse.codegen import llvm_loops, llvm_routine
from bitforbit.fuse.ir.graph import Graph
from bitforbit.fuse.plan import indices, loop_order, statements
from bitforbit.fuse.plan.planner import Plan
from bitforbit.fuse.plan.statements import Product, Routine, Statement
from bitforbit.fuse.plan.terms import Kernel
from bitforbit.fuse.plan.values import FIRST_SCALAR, NOTHING, WORKSPACE
from bitforbit.fuse.runtime import cpu_loop, sources_seen, words

# Work counts additions, with a byte moved as two. A thread takes 100 us to start, and does this much in it.
_THREAD_WORK = 6_000_000
_TASK_WORK = 1_000_000
_TASKS_PER_THREAD = 16
_LINE = 64  # bytes

_loaded: weakref.WeakValueDictionary[str, llvm.Function] = weakref.WeakValueDictionary()
_product = functools.lru_cache(4096)(matmul.Product)


def clear() -> None:
    """Forget the loaded kernels, so that later programs load them again."""
    _loaded.clear()
    _routine.cache_clear()
    _product.cache_clear()


def _function(text: str) -> llvm.Function:
    if (function := _loaded.get(text)) is None:
        function = _loaded[text] = llvm.Function(text, llvm_loops.NAME, in_order=True)
        sources_seen.add(hash(text))
    return function


@functools.lru_cache(1024)
def _routine(routine: Routine) -> tuple[llvm.Function, int]:
    """Return a routine's code, and the work of one point."""
    moved = sum(each.dtype.itemsize for each in routine.instructions if each.kind in ("load", "gather"))
    return _function(llvm_routine.source(routine, llvm.vector_bytes())), routine.cost + 2 * moved


class Program:
    """`run` takes what `pack` makes of the `given` buffers' addresses, the workspace's, and the scalars.

    A small program `checks` the `expected` arrays itself, and takes their tuple's id for the first address.
    If one does not fit, `run` returns False and changes nothing.
    """

    def __init__(
        self, graph: Graph, plan: Plan, given: Sequence[int], threads: int | None, expected: np.ndarray | None
    ) -> None:
        self.workspace_bytes, self._threads = plan.workspace_bytes, pool.thread_count(threads)
        self._slots = words.slots(plan, given, len(graph.scalars))
        self._code: set[llvm.Function | matmul.Product] = set()  # The table has only its addresses.
        self._table, self._steps, self._most_words, self._shared_work = array.array("q"), 0, 0, 0
        for step in plan.steps:
            if isinstance(step, Statement):
                self._add_statement(step)
            elif isinstance(step, Product):
                self._add_product(step, ceil_div(plan.workspace_bytes, _LINE) * _LINE)
            else:
                assert isinstance(step, Kernel)
                for part in loop_order.without_last_run(step):
                    for loops in loop_order.side_by_side(part):
                        self._add_kernel(loops)
        self._threads = max(1, min(self._threads, self._shared_work // _THREAD_WORK))
        rows = expected if expected is not None and self._threads == 1 else np.empty((0, 0), np.int64)
        self._table[:0] = array.array("q", [self._steps, self._most_words, *rows.shape, *rows.flat])
        self._run = functools.partial(cpu_loop.run, self._table.buffer_info()[0])
        self.checks = len(rows) > 0
        self.pack = struct.Struct(f"={len(given) + 1}Q{words.codes(graph.scalars)}").pack

    def _add_kernel(self, loops: Kernel) -> None:
        source = cpu_source.source(loops, llvm.vector_bytes())
        self._code.add(function := _function(source.text))
        origins = [*source.buffers, *(FIRST_SCALAR - position for position in source.scalars)]
        self._add(function.address, source.units, _work(loops), origins, [0] * len(origins))

    def _add_statement(self, step: Statement) -> None:
        function, work = _routine(step.routine)
        self._code.add(function)
        shared = 0 if step.routine.mode == "scatter" else work * statements.points(step)
        self._add(function.address, llvm_routine.units(step), shared, step.sources, step.numbers)

    def _add_product(self, step: Product, scratch: int) -> None:
        self._code.add(product := _product(*step.layouts, self._threads))
        if product.workspace_bytes:
            self.workspace_bytes = max(self.workspace_bytes, scratch + product.workspace_bytes)
        for address, units, work, constants in product.stages:
            origins = [*step.sources, WORKSPACE, *[NOTHING] * len(constants)]
            self._add(address, units, work, origins, [*step.numbers, scratch, *constants])

    def _add(self, address: int, units: int, work: int, origins: list[int], numbers: list[int]) -> None:
        """Add a step to the table. Threads share it by the `work` that it is."""
        tasks = max(1, min(work // _TASK_WORK, _TASKS_PER_THREAD * self._threads, units))
        self._steps, self._most_words = self._steps + 1, max(self._most_words, len(numbers))
        self._shared_work += work if tasks > 1 else 0
        row, slots = [address, units, ceil_div(units, tasks), len(numbers)], self._slots
        for origin, number in zip(origins, numbers, strict=True):
            position, offset = slots[origin]
            row += position, offset + number
        self._table.fromlist(row)

    @property
    def run(self) -> Callable[[bytes], bool]:
        """The function to call. It is valid only while this program lives."""
        return functools.partial(self._run, 0) if self._threads == 1 else self._share

    def _share(self, packed: bytes) -> bool:
        counters = np.zeros(cpu_loop.COUNTERS, np.int64)
        pool.for_each(lambda _: self._run(NUMPY.address(counters), packed), self._threads, self._threads)
        return True


def _work(loops: Kernel) -> int:
    moved = sum(term.dtype.itemsize for term in [*loops.reads, *(store.value for store in loops.stores)])
    return indices.volume(loops.box) * (loops.cost + 2 * moved)
