"""Loops, memory and a tile's sum in LLVM. Vectors run along one row, or across many rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from bitforbit.core import llvm as compiler
from bitforbit.core.lanes import Program, halves, llvm
from bitforbit.softmax import arithmetic
from bitforbit.softmax.arithmetic import FLOAT32, FLOAT64

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
UINT16, UINT32, INT64 = np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.int64)

_WIDENING = """define <8 x float> @widen(<8 x half> %x) {
  %wide = fpext <8 x half> %x to <8 x float>
  ret <8 x float> %wide
}"""


@functools.cache
def _converts_float16() -> bool:
    """Without an instruction for it, LLVM would call a library that may not be loaded."""
    return any(name in compiler.assembly(_WIDENING) for name in ("vcvtph2ps", "fcvtl"))


class Builder(ir.IRBuilder):
    """Code for vectors of `lanes` values. No optimiser runs on it, so loops carry their values by hand."""

    def __init__(self, block: Any, lanes: int, real: np.dtype) -> None:
        super().__init__(block)
        self.lanes, self.real = lanes, real

    def loop(self, start: Any, stop: Any, step: int, body: Callable[..., Any], *carried: Any) -> list[Any]:
        """`for at in range(start, stop, step): carried = body(at, *carried)`"""
        before, head, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.cbranch(self.icmp_signed("<", start, stop), head, after)
        self.position_at_end(head)
        inside = [self.phi(value.type) for value in (start, *carried)]
        following = [*(body(*inside) or ())]
        following.insert(0, self.add(inside[0], I64(step)))
        self.cbranch(self.icmp_signed("<", following[0], stop), head, after)
        last = self.block
        self.position_at_end(after)
        outside = [self.phi(value.type) for value in inside]
        for nodes in inside, outside:
            for node, first, later in zip(nodes, (start, *carried), following, strict=True):
                node.add_incoming(first, before)
                node.add_incoming(later, last)
        return outside[1:]

    def run(self, program: Program, *arguments: Any) -> list[Any]:
        return llvm.emit(self, program, arguments, self.lanes)

    def number(self, value: float) -> Any:
        return llvm.constant(value, self.real, self.lanes)

    def broadcast(self, scalar: Any) -> Any:
        return llvm.broadcast(self, scalar, self.lanes)

    def iota(self, kind: Any = I64) -> Any:
        return ir.VectorType(kind, self.lanes)(list(range(self.lanes)))

    def multiples(self, stride: Any) -> Any:
        return self.mul(self.iota(), self.broadcast(stride))

    def first_lanes(self, count: Any) -> Any:
        clamped = self.trunc(self.minimum(count, I64(self.lanes)), I32)
        return self.icmp_signed("<", self.iota(I32), self.broadcast(clamped))

    def minimum(self, a: Any, b: Any) -> Any:
        return self.select(self.icmp_signed("<", a, b), a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return self.select(self.fcmp_ordered(">", a, b), a, b)

    def at(self, base: Any, index: Any, stride: Any) -> Any:
        return self.gep(base, [self.mul(index, I64(stride) if isinstance(stride, int) else stride)])

    def shuffle(self, a: Any, b: Any, lanes: Sequence[int]) -> Any:
        return self.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))

    def prefetch(self, pointer: Any) -> None:
        llvm.call(self, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def read(self, pointer: Any, dtype: np.dtype, mask: Any = None, stride: Any = None) -> Any:
        """Load a vector, with 0 outside the mask. `stride` is in bytes, or is a vector of offsets."""
        kind = llvm.vector_type(UINT16 if dtype in halves.TYPES else dtype, self.lanes)
        if mask is None and stride is None:
            value = self.load(self.bitcast(pointer, kind.as_pointer()), align=1)
        else:
            name, place, mask = self._masked("load", "gather", kind, pointer, mask, stride)
            value = llvm.call(self, name, kind, place, I32(1), mask, kind(None))
        if dtype == halves.FLOAT16 and _converts_float16():
            half = self.bitcast(value, ir.VectorType(ir.HalfType(), self.lanes))
            value = self.fpext(half, llvm.vector_type(FLOAT32, self.lanes))
        elif dtype in halves.TYPES:
            words = self.zext(value, llvm.vector_type(UINT32, self.lanes))
            (value,) = self.run(arithmetic.conversions(dtype)[0], words)
        if dtype.itemsize < self.real.itemsize == 8:
            return self.fpext(value, llvm.vector_type(FLOAT64, self.lanes))
        return value

    def write(self, value: Any, pointer: Any, dtype: np.dtype, mask: Any = None, stride: Any = None) -> None:
        short = llvm.vector_type(UINT16, self.lanes)
        if dtype.itemsize < self.real.itemsize == 8:  # To a half type through float32, as PyTorch does.
            value = self.fptrunc(value, llvm.vector_type(FLOAT32, self.lanes))
        if dtype == halves.FLOAT16 and _converts_float16():
            value = self.bitcast(self.fptrunc(value, ir.VectorType(ir.HalfType(), self.lanes)), short)
        elif dtype in halves.TYPES:
            value = self.trunc(self.run(arithmetic.conversions(dtype)[1], value)[0], short)
        if mask is None and stride is None:
            self.store(value, self.bitcast(pointer, value.type.as_pointer()), align=1)
        else:
            name, place, mask = self._masked("store", "scatter", value.type, pointer, mask, stride)
            llvm.call(self, name, ir.VoidType(), value, place, I32(1), mask)

    def _masked(self, plain: str, indexed: str, kind: Any, pointer: Any, mask: Any, stride: Any) -> tuple:
        suffix = f"v{self.lanes}{kind.element.intrinsic_name}"
        if stride is None:
            return f"llvm.masked.{plain}.{suffix}.p0", pointer, mask
        offsets = stride if isinstance(stride.type, ir.VectorType) else self.multiples(stride)
        addresses = self.add(self.broadcast(self.ptrtoint(pointer, I64)), offsets)
        places = self.inttoptr(addresses, ir.VectorType(pointer.type, self.lanes))
        everywhere = llvm.constant(True, np.dtype(np.bool_), self.lanes)
        return f"llvm.masked.{indexed}.{suffix}.v{self.lanes}p0", places, everywhere if mask is None else mask


def _distances(span: int) -> list[int]:
    """The reduction tree's distances, when the sums are packed together after each level."""
    within = [distance for distance in arithmetic.DISTANCES if distance < span]
    return [distance >> sum(done < distance for done in within[:i]) for i, distance in enumerate(within)]


class AlongRow:
    """A vector holds neighbours in one row. What belongs to the whole row is in every lane."""

    def __init__(self, builder: Builder, span: int) -> None:
        self.b, self.span = builder, max(span, builder.lanes)
        self.rows, self.step, self.slot_bytes = 1, builder.lanes, builder.real.itemsize

    def begin(self, rows_left: Any) -> None:
        """Called before each row, or each vector of rows."""

    def for_each(self, count: Any, body: Callable[..., Any], *carried: Any) -> list[Any]:
        """Call `body(at, mask, *carried)` along a tile. The mask is None where all lanes count."""
        b, values = self.b, list(carried)
        start = I64(0)
        for copies in (4, 1) if self.span >= 16 * b.lanes else (1,):

            def unrolled(at: Any, *values: Any, copies: int = copies) -> Any:
                for copy in range(copies):
                    values = body(b.add(at, I64(copy * b.lanes)), None, *values) or ()
                return values

            stop = b.and_(count, I64(-copies * b.lanes))
            values, start = b.loop(start, stop, copies * b.lanes, unrolled, *values), stop
        mask = b.first_lanes(b.sub(count, start))
        return b.loop(start, count, b.lanes, lambda at, *values: body(at, mask, *values), *values)

    def positions(self, at: Any) -> Any:
        return self.b.add(self.b.broadcast(at), self.b.iota())

    def get(self, pointer: Any, dtype: np.dtype, stride: Any = None) -> Any:
        """Load a per-row value. `stride` leads to the next row's, and is None in scratch memory."""
        single = Builder(self.b.block, 1, self.b.real).read(pointer, dtype)
        self.b.position_at_end(self.b.block)
        return self.b.shuffle(single, single, [0] * self.b.lanes)

    def put(self, value: Any, pointer: Any, dtype: np.dtype, stride: Any = None) -> None:
        first = self.b.shuffle(value, value, [0])
        Builder(self.b.block, 1, self.b.real).write(first, pointer, dtype)
        self.b.position_at_end(self.b.block)

    def get_at(self, pointer: Any, tokens: Any, step: Any, dtype: np.dtype, stride: Any) -> Any:
        return self.get(self.b.at(pointer, self.b.extract_element(tokens, I32(0)), step), dtype)

    def reduce_max(self, value: Any) -> Any:
        b = self.b
        for shift in range(b.lanes.bit_length() - 1):
            value = b.maximum(value, b.shuffle(value, value, [lane ^ 1 << shift for lane in range(b.lanes)]))
        return value

    def total(self, buffer: Any, scratch: Any) -> Any:
        """Sum a tile, depth first so that few vectors are alive at once."""
        b, distances = self.b, _distances(self.span)

        def node(level: int, index: int) -> Any:
            if level == 0:
                return b.read(b.gep(buffer, [I64(index * b.lanes * self.slot_bytes)]), b.real)
            distance, left = distances[level - 1], self.span >> level
            if distance >= b.lanes:
                apart = distance // b.lanes
                first = index + index // apart * apart
                return b.fadd(node(level - 1, first), node(level - 1, first + apart))
            low = node(level - 1, 2 * index)
            high = node(level - 1, 2 * index + 1) if left >= b.lanes else low
            firsts = [lane + lane // distance * distance for lane in range(min(left, b.lanes))]
            seconds = [lane + distance for lane in firsts]
            return b.fadd(b.shuffle(low, high, firsts), b.shuffle(low, high, seconds))

        single = node(len(distances), 0)
        return b.shuffle(single, single, [0] * b.lanes)


class AcrossRows(AlongRow):
    """A vector holds the same element of neighbouring rows."""

    def __init__(self, builder: Builder, span: int) -> None:
        self.b, self.span = builder, span
        self.rows, self.step, self.slot_bytes = builder.lanes, 1, builder.lanes * builder.real.itemsize

    def begin(self, rows_left: Any) -> None:
        self._all_lanes = self.b.icmp_signed(">=", rows_left, I64(self.rows))
        self._mask = self.b.first_lanes(rows_left)

    def for_each(self, count: Any, body: Callable[..., Any], *carried: Any) -> list[Any]:
        b = self.b
        stop = b.select(self._all_lanes, count, I64(0))
        values = b.loop(I64(0), stop, 1, lambda at, *values: body(at, None, *values), *carried)
        return b.loop(stop, count, 1, lambda at, *values: body(at, self._mask, *values), *values)

    def positions(self, at: Any) -> Any:
        return self.b.broadcast(at)

    def get(self, pointer: Any, dtype: np.dtype, stride: Any = None) -> Any:
        b = self.b
        if stride is None:
            return b.read(pointer, dtype)
        # Usually all rows have one temperature, and a gather costs as much as a short row.
        with b.if_else(b.icmp_signed("==", stride, I64(0))) as (shared, separate):
            with shared:
                first = super().get(pointer, dtype), b.block
            with separate:
                second = b.read(pointer, dtype, self._mask, stride), b.block
        value = b.phi(first[0].type)
        value.add_incoming(*first), value.add_incoming(*second)
        return value

    def put(self, value: Any, pointer: Any, dtype: np.dtype, stride: Any = None) -> None:
        self.b.write(value, pointer, dtype, None if stride is None else self._mask, stride)

    def get_at(self, pointer: Any, tokens: Any, step: Any, dtype: np.dtype, stride: Any) -> Any:
        offsets = self.b.add(self.b.multiples(stride), self.b.mul(tokens, self.b.broadcast(step)))
        return self.b.read(pointer, dtype, self._mask, offsets)

    def reduce_max(self, value: Any) -> Any:
        return value

    def total(self, buffer: Any, scratch: Any) -> Any:
        b, size, source = self.b, self.slot_bytes, buffer
        for level, distance in enumerate(_distances(self.span), 1):

            def add(at: Any, source: Any = source, distance: int = distance) -> None:
                first = b.at(source, b.add(at, b.and_(at, I64(-distance))), size)
                pair = b.read(first, b.real), b.read(b.gep(first, [I64(distance * size)]), b.real)
                b.write(b.fadd(*pair), b.at(scratch, at, size), b.real)

            b.loop(I64(0), I64(self.span >> level), 1, add)
            source = scratch
        return b.read(source, b.real)
