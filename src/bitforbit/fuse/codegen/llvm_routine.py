"""A statement's routine as an LLVM function. Its lengths and strides are among its words."""

import math
from typing import Any

from llvmlite import ir

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, llvm
from bitforbit.core.sizes import ceil_div
from bitforbit.fuse.codegen import llvm_loops, llvm_memory
from bitforbit.fuse.codegen.body import RoutineBody
from bitforbit.fuse.codegen.llvm_loops import CHUNK, close_loop, open_loop, smaller
from bitforbit.fuse.codegen.llvm_memory import I1, I32, I64
from bitforbit.fuse.codegen.schedule import interleaved
from bitforbit.fuse.plan.statements import ADJACENT, APART, SAME, WIDE, Routine, Statement

_LIGHT_FOLD = 50  # steps
_GATHER_COST = 16  # Additions that a vector must save to pay for a gather or a scatter.


def units(step: Statement) -> int:
    *rows, length = step.numbers[: step.routine.rank]
    return math.prod(rows) * ceil_div(length, CHUNK)


def source(routine: Routine, vector_bytes: int) -> str:
    return str(_Function(routine, vector_bytes).function.module)


class _Function:
    def __init__(self, routine: Routine, vector_bytes: int) -> None:
        self._routine, self._body, self.function = routine, RoutineBody(routine), llvm_loops.function()
        self._steps = interleaved(lanes.steps_of([self._body.stored, *self._body.target.operands]))
        apart = sum(each.kind == "gather" or each[::2] == ("load", APART) for each in routine.instructions)
        one_by_one = routine.instructions[-1].detail == SAME or routine.cost < _GATHER_COST * apart
        widest = max(4, *(step.dtype.itemsize for step in self._steps))
        self._width = 1 if one_by_one or routine.mode == "scatter" else vector_bytes // widest
        if routine.wide and not apart and len(self._steps) <= _LIGHT_FOLD:
            self._width = WIDE  # Each trip waits for the one before, so it takes several vectors.

        words, first, last = self.function.args
        self._builder = builder = ir.IRBuilder(self.function.append_basic_block())
        self._words = [builder.load(builder.gep(words, [I64(i)])) for i in range(self._body.words)]
        self._constants = {step: self._word(step) for step in self._steps if step.op == "word"}
        *rows, length = self._words[: routine.rank]
        chunks = builder.udiv(builder.add(length, I64(CHUNK - 1)), I64(CHUNK))
        chunk = unit = open_loop(builder, first)
        self._row: list[Any] = []
        if rows:
            rest, chunk = builder.udiv(unit, chunks), builder.urem(unit, chunks)
            for size in rows[:0:-1]:
                self._row.insert(0, builder.urem(rest, size))
                rest = builder.udiv(rest, size)
            self._row.insert(0, rest)
        start = builder.mul(chunk, I64(CHUNK))
        self._chunk(start, smaller(builder, builder.add(start, I64(CHUNK)), length))
        close_loop(builder, unit, 1, last)
        builder.ret_void()

    def _word(self, step: Expr) -> Any:
        builder, element = self._builder, llvm.vector_type(step.dtype, 1).element
        bits = builder.trunc(self._words[step.value.word], ir.IntType(8 * step.dtype.itemsize))
        value = builder.trunc(bits, I1) if step.dtype.kind == "b" else builder.bitcast(bits, element)
        return llvm.broadcast(builder, value, self._width)

    def _chunk(self, start: Any, stop: Any) -> None:
        """Write a loop over whole vectors, and one masked vector for the rest."""
        builder, width = self._builder, self._width
        strided = [step for step in (*self._steps, self._body.target) if step.op in ("load", "index")]
        rows = {}
        for step in strided:
            rows[step] = self._words[step.value.word]
            for axis, variable in enumerate(self._row):
                rows[step] = builder.add(rows[step], builder.mul(variable, self._stride(step, axis)))
        whole = builder.and_(stop, I64(-width))
        with builder.if_then(builder.icmp_signed("<", start, whole)):
            at = open_loop(builder, start)
            self._vector(rows, at, None)
            close_loop(builder, at, width, whole)
        if width > 1:
            with builder.if_then(builder.icmp_signed("<", whole, stop)):
                left = llvm.broadcast(builder, builder.trunc(builder.sub(stop, whole), I32), width)
                self._vector(rows, whole, builder.icmp_signed("<", left.type(list(range(width))), left))

    def _stride(self, step: Expr, axis: int) -> Any:
        if axis == self._routine.rank - 1 and step.value.spacing != APART:
            return I64(step.value.dtype.itemsize if step.value.spacing == ADJACENT else 0)
        return self._words[step.value.word + 1 + axis]

    def _vector(self, rows: dict[Expr, Any], at: Any, mask: Any) -> None:
        builder, body, mode, rank = self._builder, self._body, self._routine.mode, self._routine.rank
        firsts = {
            step: builder.add(row, builder.mul(at, self._stride(step, rank - 1)))
            for step, row in rows.items()
        }
        values, before, target = dict(self._constants), builder.block, firsts.get(body.target)
        if body.total is not None:
            start, trip = llvm.instruction(builder, body.start, [], self._width), open_loop(builder, I64(0))
            values[body.total] = builder.phi(start.type)
            values[body.total].add_incoming(start, before)
            firsts = {
                step: builder.add(first, builder.mul(trip, self._stride(step, rank)))
                for step, first in firsts.items()
            }
        for step in self._steps:
            if step not in values:
                operands = [values[operand] for operand in step.operands]
                if step.op in ("load", "gather"):
                    values[step] = self._load(step, firsts.get(step), operands, mask)
                elif step.op == "index":
                    values[step] = self._each(step, firsts[step], operands)
                else:
                    values[step] = llvm.instruction(builder, step, operands, self._width)
        offsets = [values[operand] for operand in body.target.operands]
        if mode != "fold":
            self._store(firsts.get(body.target), offsets, values[body.stored], mask)
        if body.total is not None:
            values[body.total].add_incoming(values[body.following], builder.block)
            close_loop(builder, trip, 1, self._words[rank])
        if mode == "fold":
            self._store(target, offsets, values[body.stored], mask)

    def _each(self, step: Expr, first: Any, offsets: list[Any]) -> Any:
        """Return each lane's address, or its index."""
        builder, width = self._builder, self._width
        if offsets:
            return builder.add(llvm.broadcast(builder, self._words[step.value.word], width), offsets[0])
        stride = llvm.broadcast(builder, self._stride(step, self._routine.rank - 1), width)
        return builder.add(
            llvm.broadcast(builder, first, width), builder.mul(stride, stride.type(list(range(width))))
        )

    def _load(self, step: Expr, first: Any, offsets: list[Any], mask: Any) -> Any:
        builder, dtype = self._builder, step.value.dtype
        kind = ir.VectorType(llvm_memory.element_type(dtype), self._width)
        if self._width == 1 or step.value.spacing == SAME:
            address = builder.extract_element(self._each(step, first, offsets), I32(0)) if offsets else first
            value = builder.load(builder.inttoptr(address, kind.element.as_pointer()), align=1)
            value = llvm.broadcast(builder, value, self._width)
        elif step.value.spacing != ADJACENT:
            value = llvm_memory.gather(builder, kind, self._each(step, first, offsets), mask)
        elif mask is None:
            value = builder.load(builder.inttoptr(first, kind.as_pointer()), align=1)
        else:
            pointer = builder.inttoptr(first, kind.as_pointer())
            value = llvm_memory.masked(builder, "load", kind, pointer, I32(1), mask, kind(None))
        return llvm_memory.widened(builder, value, dtype)

    def _store(self, first: Any, offsets: list[Any], value: Any, mask: Any) -> None:
        builder, step = self._builder, self._body.target
        kind = ir.VectorType(llvm_memory.element_type(step.value.dtype), self._width)
        value = builder.trunc(value, kind) if step.value.dtype.itemsize < 4 else value
        if self._width > 1 and step.value.spacing != ADJACENT:
            llvm_memory.scatter(builder, value, self._each(step, first, offsets), mask)
            return
        address = builder.extract_element(self._each(step, first, offsets), I32(0)) if offsets else first
        pointer = builder.inttoptr(address, kind.as_pointer())
        if mask is None:
            builder.store(value, pointer, align=1)
        else:
            llvm_memory.masked(builder, "store", kind, value, pointer, I32(1), mask)
