"""A kernel as an LLVM function: `kernel(words, first, last)` does a range of units.

A unit is a chunk of the innermost loop, which goes a vector at a time. `words` holds the address of each
buffer and then the bits of each scalar.
"""

import math
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, llvm
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen import body as bodies
from bitforbit.fuse.codegen import llvm_loops
from bitforbit.fuse.codegen.body import Body, MemRef, Output
from bitforbit.fuse.codegen.llvm_loops import CHUNK, close_loop, open_loop, smaller
from bitforbit.fuse.codegen.llvm_memory import I1, I64, MAX_STRIDE, Memory
from bitforbit.fuse.codegen.schedule import interleaved
from bitforbit.fuse.ir.ops import BOOL
from bitforbit.fuse.plan import indices, loop_order
from bitforbit.fuse.plan.indices import Guard, Index
from bitforbit.fuse.plan.terms import Kernel

_NARROW = 4  # A loop this short would leave most lanes idle.
_LIGHT_FOLD, _FOLD_VECTORS = 100, 4  # steps; vectors at a time
_TREE_LANES = 32
_STREAMS = 8  # Runs of memory that a core reads side by side at full speed.
_AHEAD = 1024  # bytes
_CACHED = 16 << 20  # Up to so many bytes are likely to be in the last level of the cache.
_MAX_DUPLICATED = 1500  # The largest cost for which a second copy of the code is worth its compile time.


@dataclass(frozen=True)
class Source:
    text: str
    units: int
    buffers: list[int]
    scalars: list[int]


def source(kernel: Kernel, vector_bytes: int) -> Source:
    while len(kernel.loops) > 1 and len(kernel.loops[-1]) <= min(_NARROW, _MAX_DUPLICATED // kernel.cost):
        kernel = loop_order.unrolled(kernel)
    body = Body(kernel)
    steps = lanes.steps_of(output.value for output in body.outputs)
    width = vector_bytes // max(4, *(step.dtype.itemsize for step in steps))
    if kernel.folds and len(steps) <= _LIGHT_FOLD:
        # A trip waits for the one before and jumps in memory, so it should take several cache lines.
        # One that does not jump takes all of a tree's lanes, or it would go over the same memory twice.
        most = max(_FOLD_VECTORS * width, 0 if _jumping(kernel) else _TREE_LANES)
        width = max(width, min(most, 1 << len(kernel.loops[-1]).bit_length() - 1))
    if kernel.folds and len(kernel.loops[-1]) == width // 2:
        width //= 2  # A short row's lanes then need no mask.
    function = _Function(kernel, body, width)
    return Source(str(function.module), function.units, kernel.buffers, list(kernel.scalars))


def _jumping(kernel: Kernel) -> list[MemRef]:
    """Return a fold's contiguous loads that jump far at each trip, which the processor does not foresee."""
    along, trip = len(kernel.box) - 2, len(kernel.box) - 1
    return [
        MemRef(term.value, term.dtype)
        for term in kernel.loads
        if term.value.offset.slope(along) == term.dtype.itemsize
        and abs(term.value.offset.slope(trip) or 0) >= _AHEAD
    ]


def _trips_per_pass(kernel: Kernel, body: Body) -> int:
    """A fold down long columns passes over its totals several times, with a few rows each time."""
    loads, is_plain = (
        _jumping(kernel),
        all(each.when is None and each.ref.dtype.itemsize >= 4 for each in body.outputs),
    )
    if not loads or not is_plain or len(kernel.loops[-1]) * loads[0].dtype.itemsize < 2 * _AHEAD:
        return len(kernel.box[-1])
    length, jump = len(kernel.loops[-1]), loads[0].access.offset.slope(len(kernel.loops))
    if length <= CHUNK // 2 and jump == length * loads[0].dtype.itemsize:
        return 1  # It then reads memory in order.
    return max(2, _STREAMS // len(loads))


class _Function:
    def __init__(self, kernel: Kernel, body: Body, width: int) -> None:
        function = llvm_loops.function()
        self.kernel, self.width, self.module = kernel, width, function.module
        *rows, length = map(len, kernel.loops)
        chunks = ceil_div(length, CHUNK)
        self.units = math.prod(rows) * chunks
        words, first, last = function.args
        builder = ir.IRBuilder(function.append_basic_block())
        count = len(kernel.buffers) + len(kernel.scalars)
        given = [builder.load(builder.gep(words, [I64(i)])) for i in range(count)]
        self.bases = dict(zip(kernel.buffers, given, strict=False))
        self.scalars = dict(zip(kernel.scalars, given[len(kernel.buffers) :], strict=True))

        unit = open_loop(builder, first)
        rest, self.variables = builder.udiv(unit, I64(chunks)), list[Any]()
        for size in reversed(rows):
            self.variables.insert(0, builder.urem(rest, I64(size)))
            rest = builder.udiv(rest, I64(size))
        start = builder.mul(builder.urem(unit, I64(chunks)), I64(CHUNK))
        stop, self.trips = smaller(builder, builder.add(start, I64(CHUNK)), I64(length)), None
        if kernel.folds:
            trips, each = len(kernel.box[-1]), _trips_per_pass(kernel, body)
            trip = open_loop(builder, I64(0)) if each < trips else I64(0)
            self.trips = (
                trip,
                smaller(builder, builder.add(trip, I64(each)), I64(trips)) if each < trips else I64(trips),
            )
        self._chunk(builder, body, start, stop)
        if kernel.folds and each < trips:
            close_loop(builder, trip, each, I64(trips))
        close_loop(builder, unit, 1, last)
        builder.ret_void()

    def _chunk(self, builder: Any, body: Body, start: Any, stop: Any) -> None:
        """Write one chunk. Vectors inside an interior region take its code, and the rest masked code."""
        kernel, width, length = self.kernel, self.width, len(self.kernel.loops[-1])
        tail = (Guard(indices.variable(len(kernel.loops) - 1), None, length - 1),) if length % width else ()
        regions = [
            region for region in loop_order.interior_regions(kernel) if len(region.loops[-1]) >= 2 * width
        ]
        if (found := loop_order.before_end(kernel)) and not any(found[1].guards()):
            regions = []  # Its trips stop by themselves.
        if tail and not regions and length >= 4 * width and kernel.cost <= _MAX_DUPLICATED // 4:
            regions = [kernel]
        at, until, joined = open_loop(builder, start), stop, builder.append_basic_block()
        reached = []
        for region in regions:
            *rows, span = region.loops
            inside = I1(1)
            for variable, side in zip(self.variables, rows, strict=True):
                within = builder.icmp_unsigned("<", builder.sub(variable, I64(side.start)), I64(len(side)))
                inside = builder.and_(inside, within)
            limit = builder.sub(smaller(builder, stop, I64(span.stop)), I64(width - 1))
            early = builder.icmp_signed("<", at, I64(span.start))
            until = builder.select(
                builder.and_(inside, early), smaller(builder, until, I64(span.start)), until
            )
            fits = builder.and_(
                builder.and_(inside, builder.not_(early)), builder.icmp_signed("<", at, limit)
            )
            inside_block, next_block = builder.append_basic_block(), builder.append_basic_block()
            builder.cbranch(fits, inside_block, next_block)
            builder.position_at_end(inside_block)
            reached.append((self._loop(builder, region, Body(region), (), at, limit), builder.block))
            builder.branch(joined)
            builder.position_at_end(next_block)
        reached.append((self._loop(builder, kernel, body, tail, at, until), builder.block))
        builder.branch(joined)
        builder.position_at_end(joined)
        close_loop(builder, at, _phi(builder, *reached), stop)

    def _loop(
        self, outer: Any, kernel: Kernel, body: Body, tail: tuple[Guard, ...], start: Any, stop: Any
    ) -> Any:
        """Write a vector loop. Return the index at which it ends, and leave the builder after it."""
        if not body.outputs:
            steps = outer.udiv(outer.add(outer.sub(stop, start), I64(self.width - 1)), I64(self.width))
            return outer.add(start, outer.mul(steps, I64(self.width)))
        head = outer.append_basic_block()
        inner = ir.IRBuilder(head)
        at = inner.phi(I64)
        variables = [*self.variables, _opaque(inner, at)]
        memory = Memory(outer, inner, variables, len(self.variables), kernel.box, self.width, self.bases)
        steps = _Steps(memory, self.scalars, tail)
        if self.trips:
            starts = [steps.start(output, self.trips[0]) for output in body.outputs]
            totals = self._totals(memory, variables, kernel, tail, starts)
            steps.values |= zip((output.following for output in body.outputs), totals, strict=True)
            steps.varying |= steps.values.keys()
        runs = _runs(body.outputs, memory)
        ends = {Expr("store", BOOL, tuple(body.before(run))): run for run in runs}
        for step in interleaved(lanes.steps_of(ends, steps.values)):
            if step in ends:
                memory.store([steps.stored(output) for output in ends[step]])
            else:
                steps.write([step])
        at.add_incoming(start, outer.block)
        outer.branch(head)
        following = close_loop(inner, at, self.width, stop)
        outer.position_at_end(inner.block)
        return following

    def _totals(
        self, memory: Memory, variables: list[Any], kernel: Kernel, tail: tuple[Guard, ...], totals: list[Any]
    ) -> list[Any]:
        """Write a fold's trips. In its last run, only those that pass the end in some lanes are masked.

        Masks are slow, and far slower on pages that are not mapped.
        """
        assert self.trips
        inner, (first, stop) = memory.inner, self.trips
        parts = [(kernel, stop)]
        if found := loop_order.before_end(kernel):
            (position, _, high), unguarded = found
            trip = len(kernel.loops)
            step, across = position.slope(trip) or 1, (position.slope(trip - 1) or 0) * (self.width - 1)
            base = memory.scalar(Index(0, tuple(term for term in position.terms if term[0] != trip)))

            def trips_within(reach: int) -> Any:
                room = inner.sub(I64((high or 0) - reach + step), base)
                return smaller(inner, inner.sdiv(room, I64(step)), stop)

            parts = [(unguarded, trips_within(across)), *[(kernel, trips_within(0))] * (across > 0)]
        for part, end in parts:
            totals = self._fold(memory, variables, part, tail, totals, (first, end))
            first = inner.select(inner.icmp_signed("<", first, end), end, first)
        return totals

    def _fold(
        self, outside: Memory, variables: list[Any], kernel: Kernel, tail: tuple[Guard, ...],
        starts: list[Any], trips: tuple[Any, Any],
    ) -> list[Any]:  # fmt: skip
        """Write a loop over a range of trips, which may be empty, and return the totals after it."""
        inner, body, skipping = outside.inner, Body(kernel), outside.inner.block
        with inner.if_then(inner.icmp_signed("<", *trips)):
            before, trip = inner.block, open_loop(inner, trips[0])
            memory = Memory(
                outside.outer,
                inner,
                [*variables, trip],
                len(self.variables),
                kernel.box,
                self.width,
                self.bases,
            )
            steps, totals = (
                _Steps(memory, self.scalars, tail),
                [_phi(inner, (start, before)) for start in starts],
            )
            steps.values |= zip((output.total for output in body.outputs), totals, strict=True)
            steps.varying |= steps.values.keys()
            for ref in _jumping(kernel):
                if indices.volume(kernel.box) * ref.dtype.itemsize <= _CACHED:
                    memory.prefetch(ref, _AHEAD // 2, level=1)
                else:  # The first level has too few requests in flight for main memory's latency.
                    memory.prefetch(ref, _AHEAD, level=2)
            steps.write(following := [output.following for output in body.outputs])
            for total, step in zip(totals, following, strict=True):
                total.add_incoming(steps.values[step], inner.block)
            close_loop(inner, trip, 1, trips[1])
            last = inner.block
        ends = zip(starts, following, strict=True)
        return [_phi(inner, (start, skipping), (steps.values[step], last)) for start, step in ends]


def _phi(builder: Any, *incoming: tuple[Any, Any]) -> Any:
    made = builder.phi(incoming[0][0].type)
    for value, block in incoming:
        made.add_incoming(value, block)
    return made


class _Steps:
    """Writes steps, hoisting those that do not vary out of the loop."""

    def __init__(self, memory: Memory, scalars: dict[int, Any], tail: tuple[Guard, ...]) -> None:
        self.memory, self.scalars, self.tail = memory, scalars, tail
        self.values: dict[Any, Any] = {}
        self.varying: set[Expr] = set()

    def write(self, results: Any) -> None:
        memory = self.memory
        for step in lanes.steps_of(results, self.values):
            if step.op in bodies.LEAVES:
                value, varies = self._leaf(step)
            elif step.op == "gather":
                value, varies = memory.gather(step.value, self.values[step.operands[0]]), True
            else:
                varies = not self.varying.isdisjoint(step.operands)
                operands = [self.values[operand] for operand in step.operands]
                value = llvm.instruction(
                    memory.inner if varies else memory.outer, step, operands, memory.width
                )
            self.values[step] = value
            self.varying.update([step] if varies else [])

    def _leaf(self, step: Expr) -> tuple[Any, bool]:
        memory = self.memory
        if step.op == "scalar":
            bits = memory.outer.bitcast(self.scalars[step.value], llvm.vector_type(step.dtype, 1).element)
            return llvm.broadcast(memory.outer, bits, memory.width), False
        if step.op == "index":
            return memory.vector(step.value, I64), memory.varies(step.value)
        if step.op == "guard":
            return memory.mask(step.value), memory.varies(*(guard.position for guard in step.value))
        _, offset, guards = step.value.access
        return memory.load(step.value, self.tail), memory.varies(
            offset, *(guard.position for guard in guards)
        )

    def start(self, output: Output, trip: Any) -> Any:
        """Return a reduction's total before a trip: the identity, or what the pass before has stored."""
        assert output.start is not None
        inner = self.memory.inner
        identity = llvm.instruction(inner, output.start, [], self.memory.width)
        if isinstance(trip, ir.Constant):
            return identity
        stored = self.memory.load(output.ref, self.tail)
        return inner.select(inner.icmp_signed("==", trip, I64(0)), identity, stored)

    def stored(self, output: Output) -> tuple:
        value, when = self.values[output.value], output.when
        if when is None or when.op == "guard":
            return output.ref, value, (when.value if when is not None else ()) + self.tail, None
        return output.ref, value, self.tail, self.values[when]


def _runs(outputs: list[Output], memory: Memory) -> list[list[Output]]:
    def reach(output: Output) -> int:
        return min(abs(memory.stride(output.ref) or 1), MAX_STRIDE) * output.ref.dtype.itemsize

    return bodies.neighbours(outputs, reach)


def _opaque(builder: Any, counter: Any) -> Any:
    """Hide a counter from LLVM, which would give each address a counter of its own, and spill them all."""
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [counter], False)
