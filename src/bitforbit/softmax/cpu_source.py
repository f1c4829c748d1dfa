"""Generates an operation's LLVM function: `kernel(words, first, last)` computes a range of rows."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from bitforbit.core.lanes import llvm
from bitforbit.softmax import arithmetic
from bitforbit.softmax.arithmetic import ACCUMULATORS, FLOAT64, TILE, Operation
from bitforbit.softmax.cpu_vectors import I8, I64, INT64, AcrossRows, AlongRow, Builder

NAME = "kernel"

# Indices of the int64 argument words: seven addresses, then from STRIDES each array's bytes from row to row,
# then from STEPS the bytes from element to element of x, g and out.
X, G, OUT, TEMPERATURES, TOKENS, UPSTREAM, ENTROPIES = range(7)
STRIDES, STEPS = 7, 14
WIDTH, TILES, SCRATCH, PARTIALS = range(17, 21)
# Threads that share a row each take some tiles of one phase. EVERY_PHASE is for a thread that does it all.
PHASE, FIRST_TILE, LAST_TILE = range(21, 24)
IGNORED, WORDS, EVERY_PHASE = 24, 25, -1

PARTIALS_PER_TILE = 5  # Two sums, the maximum, the sum of the weights, and their moment.
_MAXIMUM, _WEIGHTS, _MOMENT = 2, 3, 4
_PREFETCH_DISTANCE = 24  # elements


class Variant(NamedTuple):
    """The parameters that select one generated function."""

    operation: Operation
    dtypes: tuple[np.dtype, ...]  # Of x, g and out.
    real: np.dtype
    lanes: int
    across: bool  # Whether each lane holds another row.
    span: int
    tiled: bool  # Whether a row has more than one tile.
    dense: tuple[bool, ...]  # Whether a vector's lanes lie side by side in x, g and out.
    weights_in: str  # Where weights wait for the row's total: "out", "scratch", or "" to recompute them.

    @property
    def slot_bytes(self) -> int:
        return self.real.itemsize * (self.lanes if self.across else 1)

    @property
    def buffer_bytes(self) -> int:
        """The scratch memory has three such buffers, and then any weights that are kept."""
        return max(self.span * self.slot_bytes, ACCUMULATORS * 64)


def source(variant: Variant) -> str:
    return str(_Function(variant).module)


class _Function:
    """Emits the function on construction. Its methods emit code, and return LLVM values."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.operation, self.module = variant, variant.operation, ir.Module()
        self.real = real = variant.real
        self.programs = arithmetic.programs(variant.operation, real)
        kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64])
        function = ir.Function(self.module, kind, NAME)
        function.attributes.add("nounwind")
        words, first, self.last = function.args
        self.b = b = Builder(function.append_basic_block(), variant.lanes, real)
        self.vectors = (AcrossRows if variant.across else AlongRow)(b, variant.span)
        self.words = [b.load(b.gep(words, [I64(i)])) for i in range(WORDS)]
        self.buffers = [b.at(self._pointer(SCRATCH), I64(i), variant.buffer_bytes) for i in range(4)]
        self.zero, self.lowest = b.number(0), b.number(np.finfo(real).min)
        self.width = b.broadcast(b.sitofp(self.words[WIDTH], self.zero.type.element))
        b.loop(first, self.last, self.vectors.rows, self._row)
        b.ret_void()

    def _row(self, row: Any) -> None:
        b, operation, programs = self.b, self.operation, self.programs
        self.vectors.begin(b.sub(self.last, row))
        self.starts = [b.at(self._pointer(i), row, self.words[STRIDES + i]) for i in range(STRIDES)]
        self.phase = 0

        sums = [self.zero, self.zero]
        if programs.sums:
            sums[: programs.sums] = self._sums()
            self.phase += 1
        temperature = self._row_argument(TEMPERATURES, self.real)
        inverse, self.log2_scale, self.cutoff = b.run(programs.scales, temperature, self.width, sums[0])

        weights = [self.zero] * 3  # Their maximum, total and moment.
        if operation.exponential:
            weights[: 2 + operation.moment] = self._exponentials()
            self.phase += 1
        self.row_max = weights[0]

        self.tokens = self._row_argument(TOKENS, INT64) if operation.tokens else None
        self.none_chosen = self.ignored = llvm.constant(False, np.dtype(np.bool_), b.lanes)
        if self.tokens is not None:
            self.ignored = b.icmp_signed("==", self.tokens, b.broadcast(self.words[IGNORED]))
        upstreams = [self.zero, self.zero]
        for which, array in enumerate(
            [UPSTREAM, ENTROPIES][: operation.upstream * (1 + operation.entropies)]
        ):
            upstreams[which] = self._row_argument(array, self.real)
        self.constants = b.run(programs.constants, inverse, self.width, *sums, *weights, *upstreams)
        if operation.per_row:
            self._write_row_result()
        elif self.variant.tiled:
            b.loop(*self._tile_range(), 1, self._write_tile)
        else:
            self._write_tile(I64(0))

    def _sums(self) -> list[Any]:
        if not self.variant.tiled:
            return self._sum_tile(I64(0))
        self.b.loop(*self._tile_range(), 1, lambda tile: self._put_partials(tile, 0, self._sum_tile(tile)))
        return [self._row_sum(lambda tile, k=k: self._partial(tile, k)) for k in range(self.programs.sums)]

    def _sum_tile(self, tile: Any) -> list[Any]:
        b, (start, count), used = self.b, self._extent(tile), range(self.programs.sums)

        def terms(at: Any, mask: Any) -> None:
            x, g = (self._read(array, b.add(start, at), mask) for array in (X, G))
            for k, term in zip(used, b.run(self.programs.terms, x, g), strict=False):
                b.write(term, self._slot(k, at), self.real)

        self.vectors.for_each(count, terms)
        return [self._tile_sum(k, count) for k in used]

    def _exponentials(self) -> list[Any]:
        b = self.b
        if not self.variant.tiled:
            return self._exponentiate_tile(I64(0))

        def exponentiate(tile: Any) -> None:
            self._put_partials(tile, _MAXIMUM, self._exponentiate_tile(tile))

        def running_max(tile: Any, so_far: Any) -> list[Any]:
            return [b.maximum(self._partial(tile, _MAXIMUM), so_far)]

        b.loop(*self._tile_range(), 1, exponentiate)
        (row_max,) = b.loop(I64(0), self._tiles_to_reduce(), 1, running_max, self.lowest)

        def weighted(tile: Any) -> Any:
            return b.fmul(self._partial(tile, _WEIGHTS), self._weight(self._partial(tile, _MAXIMUM), row_max))

        def moment(tile: Any) -> Any:
            shift = self._shift(self._partial(tile, _MAXIMUM), row_max)
            moved = b.fadd(b.fmul(self._partial(tile, _WEIGHTS), shift), self._partial(tile, _MOMENT))
            return b.fmul(moved, self._exponential(shift))

        return [row_max, *map(self._row_sum, [weighted, moment][: 1 + self.operation.moment])]

    def _exponentiate_tile(self, tile: Any) -> list[Any]:
        b, variant, (start, count) = self.b, self.variant, self._extent(tile)
        direct = variant.dense[X] and variant.dtypes[X] == self.real and not variant.across

        def running_max(at: Any, mask: Any, chain: Any, other: Any) -> list[Any]:
            x = self._read(X, b.add(start, at), mask)
            self._prefetch(X, b.add(start, at))
            if not direct:
                b.write(x, self._slot(0, at), self.real)
            x = x if mask is None else b.select(mask, x, self.lowest)
            return [other, b.maximum(chain, x)]  # Two alternating chains hide the instruction's latency.

        chains = self.vectors.for_each(count, running_max, self.lowest, self.lowest)
        tile_max = b.maximum(self.vectors.reduce_max(b.maximum(*chains)), self.lowest)

        def exponentiate(at: Any, mask: Any) -> None:
            position = b.add(start, at)
            x = self._read(X, position, mask) if direct else self._buffered(0, at)
            shift = self._shift(x, tile_max)
            weight = self._exponential(shift)
            for k, term in enumerate([weight, b.fmul(weight, shift)] if self.operation.moment else [weight]):
                b.write(
                    term if mask is None else b.select(mask, term, self.zero), self._slot(k, at), self.real
                )
            if variant.weights_in:
                b.write(weight, self._saved_weight(position), self.real, mask)
            if variant.dense[X] and not variant.across:  # Load the next tile during this one's arithmetic.
                b.prefetch(self._element(X, b.add(position, I64(TILE))))
                if variant.weights_in == "out" or not (variant.tiled or self.operation.per_row):
                    b.prefetch(self._element(OUT, b.add(position, I64(TILE // 2))))

        self.vectors.for_each(count, exponentiate)
        return [tile_max, *(self._tile_sum(k, count) for k in range(1 + self.operation.moment))]

    def _write_tile(self, tile: Any) -> None:
        b, variant, (start, count) = self.b, self.variant, self._extent(tile)
        weighted = self.programs.weighted
        tile_max = self._partial(tile, _MAXIMUM) if variant.tiled and weighted else None
        tile_scale = b.number(1) if tile_max is None else self._weight(tile_max, self.row_max)

        def write(at: Any, mask: Any) -> None:
            position = b.add(start, at)
            x, g = (self._read(array, position, mask) for array in (X, G))
            if variant.weights_in:
                weight = b.read(self._saved_weight(position), self.real, mask)
            else:
                weight = self._buffered(0, at) if tile_max is None else self._weight(x, tile_max)
            self._prefetch(OUT, position)
            if variant.tiled:
                self._prefetch(X, position)
            chosen = self.none_chosen
            if self.tokens is not None:
                chosen = b.icmp_signed("==", self.vectors.positions(position), self.tokens)
            result, _ = b.run(
                self.programs.result, x, g, weight, tile_scale, chosen, self.ignored, *self.constants
            )
            b.write(result, self._element(OUT, position), variant.dtypes[OUT], mask, self._lane_stride(OUT))

        self.vectors.for_each(count, write)

    def _write_row_result(self) -> None:
        b, dtypes, words, x = self.b, self.variant.dtypes, self.words, self.zero
        first, last = self._tile_range()
        with b.if_then(b.and_(b.icmp_signed("==", first, I64(0)), b.icmp_signed("<", first, last))):
            if self.tokens is not None:
                inside = b.select(self.ignored, self.tokens.type(None), self.tokens)
                x = self.vectors.get_at(self.starts[X], inside, words[STEPS], dtypes[X], words[STRIDES])
            results = b.run(self.programs.result, x, x, x, x, self.none_chosen, self.ignored, *self.constants)
            for array, result in zip([OUT, ENTROPIES][: 1 + self.operation.entropies], results, strict=False):
                self.vectors.put(result, self.starts[array], dtypes[OUT], words[STRIDES + array])

    def _prefetch(self, array: int, position: Any) -> None:
        """Hardware prefetchers do not follow strides of a page or more."""
        if self.variant.across and self.variant.dense[array] and self.variant.span > 2 * _PREFETCH_DISTANCE:
            self.b.prefetch(self._element(array, self.b.add(position, I64(_PREFETCH_DISTANCE))))

    def _shift(self, x: Any, maximum: Any) -> Any:
        return self.b.maximum(self.cutoff, *self.b.run(self.programs.shift, x, maximum))

    def _exponential(self, shift: Any) -> Any:
        return self.b.run(self.programs.exponentiate, shift, self.log2_scale)[0]

    def _weight(self, x: Any, maximum: Any) -> Any:
        return self._exponential(self._shift(x, maximum))

    def _tile_sum(self, buffer: int, count: Any) -> Any:
        b, step = self.b, self.vectors.step
        filled = b.and_(b.add(count, I64(step - 1)), I64(-step))
        span = I64(self.vectors.span)
        b.loop(filled, span, step, lambda at: b.write(self.zero, self._slot(buffer, at), self.real))
        return self.vectors.total(self.buffers[buffer], self.buffers[2])

    def _row_sum(self, of_tile: Any) -> Any:
        b, wide = self.b, llvm.constant(0, FLOAT64, self.b.lanes)

        def add(tile: Any, total: Any) -> list[Any]:
            return [b.fadd(total, b.fpext(of_tile(tile), wide.type))]

        def accumulate(first: Any) -> None:
            (total,) = b.loop(first, self._tiles_to_reduce(), ACCUMULATORS, add, wide)
            b.write(b.fptrunc(total, self.zero.type), b.at(self.buffers[2], first, 64), self.real)

        def folded(first: int, distance: int) -> Any:
            if distance == ACCUMULATORS:
                return b.read(b.at(self.buffers[2], I64(first), 64), self.real)
            return b.fadd(folded(first, 2 * distance), folded(first + distance, 2 * distance))

        b.loop(I64(0), I64(ACCUMULATORS), 1, accumulate)
        return folded(0, 1)

    def _tile_range(self) -> tuple[Any, Any]:
        """The tiles that this call computes in the current phase."""
        b, (phase, first, last) = self.b, self.words[PHASE : LAST_TILE + 1]
        due = b.or_(b.icmp_signed("==", phase, I64(EVERY_PHASE)), b.icmp_signed("==", phase, I64(self.phase)))
        return first, b.select(due, last, first)

    def _tiles_to_reduce(self) -> Any:
        """All the row's tiles if this call goes on to a later phase, and otherwise none."""
        later = self.b.icmp_unsigned(">", self.words[PHASE], I64(self.phase))
        return self.b.select(later, self.words[TILES], I64(0))

    def _extent(self, tile: Any) -> tuple[Any, Any]:
        start = self.b.mul(tile, I64(TILE))
        return start, self.b.minimum(self.b.sub(self.words[WIDTH], start), I64(TILE))

    def _pointer(self, word: int) -> Any:
        return self.b.inttoptr(self.words[word], I8.as_pointer())

    def _element(self, array: int, position: Any) -> Any:
        known = self.variant.dense[array] and not self.variant.across
        step = self.variant.dtypes[array].itemsize if known else self.words[STEPS + array]
        return self.b.at(self.starts[array], position, step)

    def _lane_stride(self, array: int) -> Any:
        if self.variant.dense[array]:
            return None
        return self.words[(STRIDES if self.variant.across else STEPS) + array]

    def _read(self, array: int, position: Any, mask: Any) -> Any:
        if array >= self.operation.arrays:
            return self.zero
        return self.b.read(
            self._element(array, position), self.variant.dtypes[array], mask, self._lane_stride(array)
        )

    def _row_argument(self, array: int, dtype: np.dtype) -> Any:
        return self.vectors.get(self.starts[array], dtype, self.words[STRIDES + array])

    def _slot(self, buffer: int, at: Any) -> Any:
        return self.b.at(self.buffers[buffer], at, self.vectors.slot_bytes)

    def _buffered(self, buffer: int, at: Any) -> Any:
        return self.b.read(self._slot(buffer, at), self.real)

    def _saved_weight(self, position: Any) -> Any:
        return self._element(OUT, position) if self.variant.weights_in == "out" else self._slot(3, position)

    def _partial_address(self, tile: Any, which: int) -> Any:
        index = self.b.add(self.b.mul(tile, I64(PARTIALS_PER_TILE)), I64(which))
        return self.b.at(self._pointer(PARTIALS), index, self.vectors.slot_bytes)

    def _put_partials(self, tile: Any, first: int, values: list[Any]) -> None:
        for which, value in enumerate(values, first):
            self.vectors.put(value, self._partial_address(tile, which), self.real)

    def _partial(self, tile: Any, which: int) -> Any:
        return self.vectors.get(self._partial_address(tile, which), self.real)
