"""The CPU's kernels, as LLVM IR. Each computes tiles of a step's result, for any sizes and strides.

A lane of a vector holds a chain of its own, so the width of the vectors does not reach the bits.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from bitforbit.core.matmul.emitter import ADDRESS, INTEGER, PIECE_BYTES, Emitter, Word, raw
from bitforbit.core.matmul.reference import CHAIN
from bitforbit.core.matmul.steps import LINE, ONE, WORKSPACE, Half, Step

NAME = "product"
PANEL_VECTORS = 3
BLOCK_ROWS, BLOCK_PANELS = 192, 6  # A block's operands and sums take 0.6 MB, which suits a level 2 cache.
STRIP_BYTES = 16 << 10  # of running sums, which stay in the level 1 cache
_STRIP_ROWS = 8
_AHEAD_BYTES, _AHEAD_ROWS = 256, 4  # of prefetching, where the processor cannot follow the pattern


class Matrix(NamedTuple):
    """An address and two strides, in bytes, and the type of an element if that is a half type."""

    start: Word
    row: Word | int
    column: Word | int
    half: np.dtype | None = None

    def at(self, row: Word | int, column: Word | int) -> Word:
        return self.start + _times(row, self.row) + _times(column, self.column)

    def after(self, row: Word | int, column: Word | int) -> "Matrix":
        return self._replace(start=self.at(row, column))


def _times(index: Any, stride: Any) -> Any:
    return index * stride if isinstance(index, Word) else stride * index if index else 0


class Tile(NamedTuple):
    out: Matrix
    a: Matrix
    b: Matrix
    rows: Word
    inner: Word
    columns: Word
    scratch: Word


def panel_rows(vector_bytes: int) -> int:
    """A panel's sums take three quarters of the registers: 24 of AVX-512's or NEON's, and 12 of AVX2's."""
    return vector_bytes // 8


def _pitches(itemsize: int, vector_bytes: int) -> tuple[int, int]:
    """The row strides of the copies of a and b. An odd number of lines spreads rows over a cache's sets."""
    return CHAIN * itemsize + LINE, BLOCK_PANELS * PANEL_VECTORS * vector_bytes + LINE


def scratch_bytes(kernel: "Kernel", itemsize: int, vector_bytes: int) -> int:
    """The memory that one thread needs."""
    narrow, wide = _pitches(itemsize, vector_bytes)
    sizes: dict[Kernel, int] = {
        blocks: BLOCK_ROWS * narrow + (CHAIN + BLOCK_ROWS) * wide,
        across: 2 * STRIP_BYTES,
    }
    return sizes.get(kernel, 0)


def plain(code: Emitter, tile: Tile) -> None:
    """One element at a time: for integers, tiny matrices, and vectors with gaps."""
    with code.loop(0, tile.rows) as row, code.loop(0, tile.columns) as column:
        total = _scalar_chains(
            code, tile.a.after(row, 0), tile.b.after(0, column), 0, tile.inner, code.zeros(1)
        )
        code.store(tile.out.at(row, column), total)


def _scalar_chains(code: Emitter, a: Matrix, b: Matrix, first: Word | int, last: Word, total: Any) -> Any:
    """Add the chains of a's first row and b's first column to a total."""
    totals = [total]
    with code.loop(first, last, CHAIN, totals) as start:
        chain = [code.zeros(1)]
        with code.loop(start, (start + CHAIN).at_most(last), 1, chain) as k:
            x, y = code.load(a.at(0, k), 1, a.half), code.load(b.at(k, 0), 1, b.half)
            chain[0] = code.multiply_add(x, y, chain[0])
        totals[0] = code.add(totals[0], chain[0])
    return totals[0]


def dots(code: Emitter, tile: Tile) -> None:
    """Few long sums, whose terms are consecutive in a and b. A vector's lanes are successive chains."""
    chains = tile.inner // CHAIN
    with code.loop(0, tile.rows) as row, code.loop(0, tile.columns) as column:
        a, b, total = tile.a.after(row, 0), tile.b.after(0, column), [code.zeros(1)]
        with code.loop(0, chains, code.lanes, total) as first:
            starts = [(first + lane).at_most(chains - 1) * (CHAIN * code.size) for lane in range(code.lanes)]
            sums = [code.zeros(code.lanes)]
            with code.loop(0, CHAIN * code.size, PIECE_BYTES, sums) as offset:
                sides = (
                    code.transposed([at + start for start in starts])
                    for at in (a.start + offset, b.start + offset)
                )
                for x, y in zip(*sides, strict=True):
                    sums[0] = code.multiply_add(x, y, sums[0])
            with code.loop(0, (chains - first).at_most(code.lanes), 1, total) as lane:
                total[0] = code.add(total[0], code.lane(sums[0], lane))
        code.store(tile.out.at(row, column), _scalar_chains(code, a, b, chains * CHAIN, tile.inner, total[0]))


def along(code: Emitter, tile: Tile, stagger: bool = False) -> None:
    """A vector times a matrix whose columns are consecutive in memory. They are transposed in registers."""
    half = tile.b.half
    size = code.size_of(half)
    with code.loop(0, tile.columns, code.lanes) as first:
        starts = [tile.b.at(0, (first + lane).at_most(tile.columns - 1)) for lane in range(code.lanes)]
        done = tile.inner.rounded_down(CHAIN) if stagger else 0
        total = [
            _staggered_chains(code, tile.a, starts, done)
            if isinstance(done, Word)
            else code.zeros(code.lanes)
        ]
        with code.loop(done, tile.inner, CHAIN, total) as start:
            stop = (start + CHAIN).at_most(tile.inner)
            lines = stop.rounded_down(LINE // size)
            chain = [_column_chain(code, tile.a, starts, start, lines, half=half)]
            with code.loop(lines, stop, 1, chain) as k:
                terms = code.gather([at + k * size for at in starts], half)
                chain[0] = code.multiply_add(code.splat(tile.a.at(0, k)), terms, chain[0])
            total[0] = code.add(total[0], chain[0])
        with code.loop(0, (tile.columns - first).at_most(code.lanes)) as lane:
            code.store(tile.out.at(0, first + lane), code.lane(total[0], lane))


def staggered(code: Emitter, tile: Tile) -> None:
    """`along`, for columns a whole number of pages apart, 16 of which would overflow one set of the cache."""
    along(code, tile, stagger=True)


def _staggered_chains(code: Emitter, a: Matrix, starts: list[Word], terms: Word) -> Any:
    """The total of whole chains, with the upper half of the lanes one chain behind the lower."""
    half, total, zeros = code.lanes // 2, [code.zeros(code.lanes)], code.zeros(code.lanes)
    with code.loop(0, terms + terms.at_most(CHAIN), CHAIN, total) as turn:
        # In the first turn and the last, one half wraps around, and its chain is not counted.
        lower, upper = turn % terms, (turn + terms - CHAIN) % terms
        behind = starts[:half] + [at + (upper - lower) * code.size for at in starts[half:]]
        chain = _column_chain(code, a, behind, lower, lower + CHAIN, (upper - lower) * a.column)
        counted = (
            code.builder.select(test, chain, zeros) for test in (turn.test("<", terms), turn.test(">", 0))
        )
        total[0] = code.add(total[0], code.halves(*counted))
    return total[0]


def _column_chain(
    code: Emitter,
    a: Matrix,
    starts: list[Word],
    first: Word,
    last: Word,
    upper_offset: Word | None = None,
    half: np.dtype | None = None,
) -> Any:
    """A chain of each column, a cache line at a time. The upper lanes may take their factors elsewhere."""
    chain, size = [code.zeros(code.lanes)], code.size_of(half)
    with code.loop(first, last, LINE // size, chain) as k:
        factor, here = a.at(0, k), [at + k * size for at in starts]
        for at in here:
            code.prefetch(at + _AHEAD_BYTES)
        for offset in range(0, LINE, PIECE_BYTES):
            for terms in code.transposed([at + offset for at in here], half):
                factors = code.splat(factor)
                if upper_offset:
                    factors = code.halves(factors, code.splat(factor + upper_offset))
                chain[0], factor = code.multiply_add(factors, terms, chain[0]), factor + a.column
    return chain[0]


def across(code: Emitter, tile: Tile) -> None:
    """A vector times a matrix whose rows are consecutive in memory. A few rows at a time are read through."""
    totals, chains = (Matrix(tile.scratch + offset, 0, code.size) for offset in (0, STRIP_BYTES))
    whole, b = tile.columns.rounded_down(code.lanes), tile.b._replace(column=code.size_of(tile.b.half))
    mask = code.first_lanes(tile.columns - whole)

    def add_rows(first: Word, count: int) -> None:
        factors = [code.splat(tile.a.at(0, first + row)) for row in range(count)]
        rows = [b.after(first + row, 0) for row in range(count)]
        for start, stop, load in (
            (0, whole, lambda at: code.load(at, code.lanes, b.half)),
            (whole, tile.columns, lambda at: code.masked_load(at, mask, b.half)),
        ):
            with code.loop(start, stop, code.lanes) as column:
                chain = code.load(chains.at(0, column), code.lanes)
                for factor, row in zip(factors, rows, strict=True):
                    chain = code.multiply_add(factor, load(row.at(0, column)), chain)
                code.store(chains.at(0, column), chain)

    _clear(code, totals, 1, tile.columns)
    with code.loop(0, tile.inner, CHAIN) as start:
        _clear(code, chains, 1, tile.columns)
        stop = (start + CHAIN).at_most(tile.inner)
        with code.loop(start, stop.rounded_down(_STRIP_ROWS), _STRIP_ROWS) as k:
            add_rows(k, _STRIP_ROWS)
        with code.loop(stop.rounded_down(_STRIP_ROWS), stop) as k:
            add_rows(k, 1)
        with code.loop(0, tile.columns, code.lanes) as column:
            _add_to(code, totals.at(0, column), code.load(chains.at(0, column), code.lanes))
    with code.loop(0, tile.columns) as column:
        code.store(tile.out.at(0, column), code.load(totals.at(0, column)))


def blocks(code: Emitter, tile: Tile) -> None:
    """Matrix times matrix. For each chain, a and b are copied to scratch, and multiplied panel by panel."""
    (narrow, wide), height = _pitches(code.size, code.vector_bytes), panel_rows(code.vector_bytes)
    a = Matrix(tile.scratch, narrow, code.size)
    b = Matrix(a.at(BLOCK_ROWS, 0), wide, code.size)
    totals, copiers = (
        b.after(CHAIN, 0),
        {half: _copier(code, half) for half in dict.fromkeys([None, tile.a.half, tile.b.half])},
    )
    # Panels overhang a tile's edges. What lay there could be subnormal, which slows some processors.
    rows, longest = (tile.rows + (height - 1)).rounded_down(height), tile.inner.at_most(CHAIN)
    whole = tile.columns.rounded_down(code.lanes)
    _clear(code, a.after(tile.rows, 0), rows - tile.rows, longest)
    _clear(code, b.after(0, whole), longest, tile.columns - whole)
    _clear(code, totals, rows, tile.columns)
    with code.loop(0, tile.inner, CHAIN) as start:
        count = (tile.inner - start).at_most(CHAIN)
        copiers[tile.a.half](a, tile.a.after(0, start), tile.rows, count)
        copiers[tile.b.half](b, tile.b.after(start, 0), count, tile.columns)
        with code.loop(0, tile.columns, PANEL_VECTORS * code.lanes) as column:
            left = ((tile.columns - column + (code.lanes - 1)) // code.lanes).at_most(PANEL_VECTORS)
            for vectors in range(1, PANEL_VECTORS + 1):
                with code.builder.if_then(left.test("==", vectors)), code.loop(0, rows, height) as row:
                    _panel(
                        code, totals.after(row, column), a.after(row, 0), b.after(0, column), count, vectors
                    )
    copiers[None](tile.out, totals, tile.rows, tile.columns)


def _panel(code: Emitter, totals: Matrix, a: Matrix, b: Matrix, count: Word, vectors: int) -> None:
    """Add one chain to each element of a panel, with the sums in registers."""
    rows, columns = range(panel_rows(code.vector_bytes)), range(0, vectors * code.lanes, code.lanes)
    chains = [code.zeros(code.lanes)] * (len(rows) * vectors)
    with code.loop(0, count, 1, chains) as k:
        x, y = a.after(0, k), b.after(k, 0)
        terms = [code.load(y.at(0, column), code.lanes) for column in columns]
        for row in rows:
            factor = code.splat(x.at(row, 0))
            for number, term in enumerate(terms, row * vectors):
                chains[number] = code.multiply_add(factor, term, chains[number])
    for number, chain in enumerate(chains):
        _add_to(code, totals.at(number // vectors, columns[number % vectors]), chain)


def _add_to(code: Emitter, address: Word, vector: Any) -> None:
    code.store(address, code.add(code.load(address, code.lanes), vector))


def _clear(code: Emitter, matrix: Matrix, rows: Word | int, columns: Word) -> None:
    """Zero part of the scratch, in whole vectors."""
    with code.loop(0, rows) as row, code.loop(0, columns, code.lanes) as column:
        code.store(matrix.at(row, column), code.zeros(code.lanes))


def _copier(caller: Emitter, half: np.dtype | None) -> Callable[[Matrix, Matrix, Word, Word], Any]:
    """A function that copies a matrix, in vectors where each side has one axis without gaps."""
    parameters = [ADDRESS, INTEGER, INTEGER] * 2 + [INTEGER] * 2
    code = Emitter(caller.function.module, f"copy_{half}", parameters, caller.dtype, caller.vector_bytes)
    code.function.linkage, words, size = "internal", code.parameters, code.size
    source_size = code.size_of(half)
    turn = words[2].test("!=", size)  # The target's axis without gaps becomes the columns.
    for i in 1, 4, 6:
        words[i : i + 2] = (
            code.choose(turn, words[i + 1], words[i]),
            code.choose(turn, words[i], words[i + 1]),
        )
    to, source = (Matrix(words[i], words[i + 1], words[i + 2]) for i in (0, 3))
    rows, columns = words[6:]
    dense, whole = to._replace(column=size), columns.rounded_down(code.lanes)

    def one_by_one(first_row: Word | int, first_column: Word | int, last_column: Word) -> None:
        with code.loop(first_row, rows) as row, code.loop(first_column, last_column) as column:
            code.store(to.at(row, column), code.load(source.at(row, column), 1, half))

    from_rows, from_columns = (words[i].test("==", source_size) for i in (4, 5))  # Which lack gaps.
    with code.builder.if_then(words[2].test("==", size)):
        with code.builder.if_then(from_columns):
            mask = code.first_lanes(columns - whole)
            with code.loop(0, rows) as row:
                here, there = source.after(row, 0)._replace(column=source_size), dense.after(row, 0)
                with code.loop(0, whole, code.lanes) as column:
                    code.prefetch(here.at(_AHEAD_ROWS, column))
                    code.store(there.at(0, column), code.load(here.at(0, column), code.lanes, half))
                with code.builder.if_then(whole.test("<", columns)):
                    code.masked_store(
                        there.at(0, whole), code.masked_load(here.at(0, whole), mask, half), mask
                    )
            code.builder.ret_void()
        with code.builder.if_then(from_rows):
            piece = PIECE_BYTES // source_size
            with code.loop(0, whole, code.lanes) as column:
                starts = [source.at(0, column + lane) for lane in range(code.lanes)]
                with code.loop(0, rows.rounded_down(piece), piece) as row:
                    for step, vector in enumerate(
                        code.transposed([at + row * source_size for at in starts], half)
                    ):
                        code.store(dense.at(row + step, column), vector)
            one_by_one(rows.rounded_down(piece), 0, whole)
            one_by_one(0, whole, columns)
            code.builder.ret_void()
    one_by_one(0, 0, columns)
    code.builder.ret_void()
    return lambda to, source, *sizes: caller.builder.call(
        code.function, [*map(raw, (*to[:3], *source[:3], *sizes))]
    )


Kernel = Callable[[Emitter, Tile], None]


def constants(
    step: Step, one: int, tile: tuple[int, int], tiles: int, units: int, scratch: tuple[int, int]
) -> tuple[int, ...]:
    """What `source` reads after the four addresses. `scratch` is an offset in the workspace, and a size."""
    sizes = *step.rows, *step.inner, *step.columns, *step.parts, step.span, *tile, tiles, units, *scratch
    return (
        one,
        *step.out,
        *step.a,
        *step.b,
        *sizes,
        len(step.batch),
        *(word for axis in step.batch for word in axis),
    )


def source(kernel: Kernel, dtype: np.dtype, vector_bytes: int, half: Half = (None, None)) -> str:
    """The text of `void product(int64_t *words, int64_t first, int64_t last)`, which runs some units."""
    code = Emitter(ir.Module(), NAME, [ADDRESS, INTEGER, INTEGER], dtype, vector_bytes)
    words, first, last = code.parameters
    offsets = itertools.count(8 * (ONE + 1), 8)

    def read(count: int) -> list[Word]:
        return [code.word(words + next(offsets)) for _ in range(count)]

    starts = [
        code.word(words + buffer * 8, ADDRESS) + offset for buffer, offset in (read(2) for _ in range(3))
    ]
    rows, inner, columns, parts = (read(4) for _ in range(4))
    span, height, width, tiles, units, scratch_offset, scratch_size, axes = read(8)
    batch = words + next(offsets)
    scratch = code.word(words + WORKSPACE * 8, ADDRESS) + scratch_offset + first * scratch_size
    down, over = (rows[0] + height - 1) // height, (columns[0] + width - 1) // width
    with code.loop(first * tiles // units, last * tiles // units) as number:
        row, column, number = number // over % down * height, number % over * width, number // over // down
        part = number % parts[0]
        moved = [
            start + row * rows[i] + column * columns[i] + part * parts[i] for i, start in enumerate(starts, 1)
        ]
        state = [number // parts[0], *moved]
        with code.loop(0, axes, 1, state) as axis:
            size, *strides = (code.word(batch + axis * 32 + 8 * i) for i in range(4))
            left, *moved = state
            state[:] = (
                left // size,
                *(at + left % size * stride for at, stride in zip(moved, strides, strict=True)),
            )
        out, a, b = state[1:]
        matrices = (
            Matrix(out, rows[1], columns[1]),
            Matrix(a, rows[2], inner[2], half[0]),
            Matrix(b, inner[3], columns[3], half[1]),
        )
        sizes = (
            (rows[0] - row).at_most(height),
            (inner[0] - part * span).at_most(span),
            (columns[0] - column).at_most(width),
        )
        kernel(code, Tile(*matrices, *sizes, scratch))
    code.builder.ret_void()
    return str(code.function.module)
