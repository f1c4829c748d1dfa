"""Loops, addresses and vectors in LLVM IR, written as Python."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from bitforbit.core.lanes import llvm
from bitforbit.core.matmul.steps import widening

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
ADDRESS, INTEGER = _I8.as_pointer(), _I64
PIECE_BYTES = 32


class Word:
    """A 64-bit integer or a byte address, whose operators emit instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self.value = builder, value

    def _apply(self, name: str, other: "Word | int") -> "Word":
        return Word(self._builder, getattr(self._builder, name)(self.value, raw(other)))

    def __add__(self, other: "Word | int") -> "Word":
        if self.value.type == INTEGER:
            return self._apply("add", other)
        return Word(self._builder, self._builder.gep(self.value, [raw(other)]))

    def __sub__(self, other: "Word | int") -> "Word":
        return self._apply("sub", other)

    def __mul__(self, other: "Word | int") -> "Word":
        return self._apply("mul", other)

    def __floordiv__(self, other: "Word | int") -> "Word":
        return self._apply("udiv", other)

    def __mod__(self, other: "Word | int") -> "Word":
        return self._apply("urem", other)

    def test(self, symbol: str, other: "Word | int") -> Any:
        return self._builder.icmp_signed(symbol, self.value, raw(other))

    def at_most(self, other: "Word | int") -> "Word":
        return Word(self._builder, self._builder.select(self.test("<", other), self.value, raw(other)))

    def rounded_down(self, multiple: int) -> "Word":
        return self - self % multiple


def raw(value: Any) -> Any:
    return value.value if isinstance(value, Word) else _I64(value) if isinstance(value, int) else value


class Emitter:
    """One function without a result, on elements of one type."""

    def __init__(
        self, module: Any, name: str, parameters: Sequence[Any], dtype: np.dtype, vector_bytes: int
    ) -> None:
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.parameters = [Word(self.builder, value) for value in self.function.args]
        self.dtype, self.size, self.vector_bytes = dtype, dtype.itemsize, vector_bytes
        self.lanes = vector_bytes // self.size
        self.element = _I8 if dtype.kind == "b" else llvm.vector_type(dtype, 1).element

    @contextlib.contextmanager
    def loop(
        self, start: Word | int, stop: Word | int, step: int = 1, carried: list[Any] | None = None
    ) -> Iterator[Word]:
        """`for index in range(start, stop, step)`.

        The list `carried` holds a turn's values inside the block, which replaces them, and the last after it.
        """
        builder, carried = self.builder, [] if carried is None else carried
        before, (head, body, after) = builder.block, (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        initial = [raw(value) for value in (start, *carried)]
        index, *kept = phis = [builder.phi(value.type) for value in initial]
        builder.cbranch(builder.icmp_signed("<", index, raw(stop)), body, after)
        builder.position_at_end(body)
        held = [
            Word(builder, new) if isinstance(old, Word) else new
            for old, new in zip(carried, kept, strict=True)
        ]
        carried[:] = held
        yield Word(builder, index)
        for phi, first, later in zip(phis, initial, (builder.add(index, _I64(step)), *carried), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(raw(later), builder.block)
        builder.branch(head)
        builder.position_at_end(after)
        carried[:] = held

    def word(self, address: Word, kind: Any = INTEGER) -> Word:
        return Word(self.builder, self.builder.load(self._pointer(address, kind), align=8))

    def choose(self, condition: Any, chosen: Word | int, other: Word | int) -> Word:
        return Word(self.builder, self.builder.select(condition, raw(chosen), raw(other)))

    def _pointer(self, address: Word, kind: Any) -> Any:
        return self.builder.bitcast(address.value, kind.as_pointer())

    def _kind(self, lanes: int) -> Any:
        return ir.VectorType(self.element, lanes) if lanes > 1 else self.element

    def zeros(self, lanes: int) -> Any:
        return self._kind(lanes)(None)

    def size_of(self, half: np.dtype | None) -> int:
        """The bytes of an element in memory. Here and below, `half` is its type if that is narrower."""
        return self.size if half is None else half.itemsize

    def load(self, address: Word, lanes: int = 1, half: np.dtype | None = None) -> Any:
        if half is None:
            return self.builder.load(self._pointer(address, self._kind(lanes)), align=1)
        bits = self.builder.load(self._pointer(address, ir.VectorType(_I16, lanes)), align=1)
        vector = self._widened(bits, half)
        return vector if lanes > 1 else self.builder.extract_element(vector, _I32(0))

    def _widened(self, bits: Any, half: np.dtype) -> Any:
        words = self.builder.zext(bits, ir.VectorType(_I32, bits.type.count))
        return llvm.emit(self.builder, widening(half), [words], bits.type.count)[0]

    def store(self, address: Word, value: Any) -> None:
        self.builder.store(value, self._pointer(address, value.type), align=1)

    def splat(self, address: Word) -> Any:
        return llvm.broadcast(self.builder, self.load(address), self.lanes)

    def gather(self, addresses: Sequence[Word], half: np.dtype | None = None) -> Any:
        vector = self.zeros(len(addresses))
        for lane, address in enumerate(addresses):
            vector = self.builder.insert_element(vector, self.load(address, 1, half), _I32(lane))
        return vector

    def lane(self, vector: Any, index: Word) -> Any:
        return self.builder.extract_element(vector, index.value)

    def first_lanes(self, count: Word) -> Any:
        """The mask of a vector's first `count` lanes."""
        limit = llvm.broadcast(self.builder, self.builder.trunc(count.value, _I32), self.lanes)
        return self.builder.icmp_signed("<", limit.type(list(range(self.lanes))), limit)

    def masked_load(self, address: Word, mask: Any, half: np.dtype | None = None) -> Any:
        zeros = self.zeros(self.lanes) if half is None else ir.VectorType(_I16, self.lanes)(None)
        name = f"llvm.masked.load.{self._suffix(zeros) if half is None else f'v{self.lanes}i16'}.p0"
        loaded = llvm.call(
            self.builder, name, zeros.type, self._pointer(address, zeros.type), _I32(1), mask, zeros
        )
        return loaded if half is None else self._widened(loaded, half)

    def masked_store(self, address: Word, value: Any, mask: Any) -> None:
        name, pointer = f"llvm.masked.store.{self._suffix(value)}.p0", self._pointer(address, value.type)
        llvm.call(self.builder, name, ir.VoidType(), value, pointer, _I32(1), mask)

    def prefetch(self, address: Word) -> None:
        llvm.call(self.builder, "llvm.prefetch.p0", ir.VoidType(), address.value, _I32(0), _I32(3), _I32(1))

    def _suffix(self, value: Any) -> str:
        return f"{f'v{value.type.count}' if isinstance(value.type, ir.VectorType) else ''}f{8 * self.size}"

    def add(self, x: Any, y: Any) -> Any:
        return getattr(self.builder, {"f": "fadd", "b": "or_"}.get(self.dtype.kind, "add"))(x, y)

    def multiply_add(self, x: Any, y: Any, total: Any) -> Any:
        if self.dtype.kind == "f":
            return llvm.call(self.builder, f"llvm.fma.{self._suffix(x)}", x.type, x, y, total)
        return self.add(self.builder.mul(x, y), total)

    def _shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(list(lanes)))

    def halves(self, lower: Any, upper: Any) -> Any:
        """The lower half of one vector's lanes, and the upper half of another's."""
        return self._shuffle(
            lower, upper, [i + self.lanes * (2 * i >= self.lanes) for i in range(self.lanes)]
        )

    def transposed(self, addresses: Sequence[Word], half: np.dtype | None = None) -> list[Any]:
        """Load a piece of consecutive elements at each address. Vector i holds element i of each.

        Loads join the pieces at no cost, which leaves only small squares to be shuffled.
        """
        vectors, count = [], PIECE_BYTES // self.size
        for first in range(count):
            pieces = [self.load(address, count) for address in addresses[first::count]]
            while len(pieces) > 1:
                both = range(2 * pieces[0].type.count)
                pieces = [self._shuffle(*pair, both) for pair in zip(pieces[::2], pieces[1::2], strict=True)]
            vectors += pieces
        width, distance, group = len(addresses), count // 2, 16 // self.size
        while distance:
            if distance >= group:  # Exchange groups of 16 bytes.
                low = [width + lane - distance if lane & distance else lane for lane in range(width)]
                high = [lane + distance for lane in low]
            else:  # Interleave within them, which is the cheapest shuffle.
                low = [lane % 2 * width + lane - lane % group + lane % group // 2 for lane in range(width)]
                high = [lane + group // 2 for lane in low]
            for i in (i for i in range(count) if not i & distance):
                pair = vectors[i], vectors[i + distance]
                vectors[i], vectors[i + distance] = self._shuffle(*pair, low), self._shuffle(*pair, high)
            distance //= 2
        if half is None:
            return vectors
        # Halves were shuffled in pairs.
        words = ir.VectorType(_I32, width)
        pairs = [self.builder.bitcast(vector, words) for vector in vectors]
        parts = (
            part
            for pair in pairs
            for part in (self.builder.and_(pair, words(0xFFFF)), self.builder.lshr(pair, words(16)))
        )
        return [llvm.emit(self.builder, widening(half), [part], width)[0] for part in parts]
