"""The GPU's kernel for a step of a product: its tile, and its source. This needs no GPU."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitforbit.core import lanes, nvrtc
from bitforbit.core.matmul.reference import CHAIN
from bitforbit.core.matmul.steps import GROUP, ONE, Half, Step, widening
from bitforbit.core.sizes import ceil_div

_THREADS_EACH = 1024  # What a multiprocessor needs in order to keep its memory busy.
_HALF = """struct %s {
    unsigned short bits;
    __device__ operator T() const { T value; return widen(bits, value), value; }
};"""


class Tile(NamedTuple):
    """What a block computes, and each of its threads; the terms loaded at once; and the resident blocks."""

    rows: int
    columns: int
    each_rows: int
    each_columns: int
    depth: int
    resident: int

    @property
    def threads(self) -> int:
        return 128 if self is ELEMENT else self.rows * self.columns // (self.each_rows * self.each_columns)

    def count(self, step: Step) -> int:
        return step.matrices * ceil_div(step.rows.size, self.rows) * ceil_div(step.columns.size, self.columns)


ELEMENT = Tile(1, 1, 1, 1, 16, 4)  # Here a thread has a tile to itself.
# By the size of an element. A thread holds two sums for each element: the chain's, and the total.
LARGE = {4: Tile(128, 128, 8, 8, 16, 1), 8: Tile(64, 64, 8, 4, 16, 2)}
SMALL = {4: Tile(64, 64, 8, 4, 16, 3), 8: Tile(64, 64, 4, 4, 16, 2)}
FLAT = {4: Tile(16, 64, 4, 2, 32, 4), 8: Tile(16, 128, 4, 4, 16, 3)}
VECTOR = {4: Tile(1, 64, 1, 1, 32, 8), 8: Tile(1, 128, 1, 1, 16, 4)}


def choose(step: Step, dtype: np.dtype, multiprocessors: int) -> tuple[Tile, Step]:
    """The tile for a step, and the step as it takes it."""
    size, (short, long) = dtype.itemsize, sorted((step.rows.size, step.columns.size))
    if dtype.kind != "f" or step.a.buffer == ONE:
        return ELEMENT, step
    if short > FLAT[size].rows:
        step = step.transposed() if abs(step.rows.out) < abs(step.columns.out) else step
        # Large tiles are a tenth faster, unless their last wave leaves many multiprocessors idle.
        large, small = (
            ceil_div(tile.count(step), multiprocessors) * tile.rows * tile.columns
            for tile in (LARGE[size], SMALL[size])
        )
        fills = short > SMALL[size].rows and 4 * LARGE[size].count(step) >= 3 * multiprocessors
        return (LARGE if fills and 0.9 * large <= small else SMALL)[size], step
    if long < 32 or step.inner.size < 8:
        return ELEMENT, step
    step = step.transposed() if step.rows.size > short else step
    if short > 1:
        return FLAT[size], step
    # Where a matrix's rows are consecutive, neighbouring threads already read neighbouring elements.
    return VECTOR[size] if abs(step.inner.b) < abs(step.columns.b) else ELEMENT, step


def by_chains(step: Step, dtype: np.dtype, multiprocessors: int) -> bool:
    """Whether a step would leave much of the GPU idle, unless each chain had threads of its own."""
    tile, step = choose(step, dtype, multiprocessors)
    tiles = tile.count(step) * ceil_div(step.inner.size, GROUP)
    if tile.rows == 1:
        return tiles * tile.columns < _THREADS_EACH * multiprocessors
    return tiles * tile.rows < SMALL[dtype.itemsize].rows * multiprocessors // 2


def source(tile: Tile, step: Step, dtype: np.dtype) -> str:
    if tile is ELEMENT:
        return _source(tile, dtype, step.half, ONES=step.a.buffer == ONE)
    a_along = tile.rows == 1 or abs(step.inner.a) < abs(step.rows.a)
    return _source(tile, dtype, step.half, A_ALONG=a_along, B_ALONG=abs(step.inner.b) < abs(step.columns.b))


@functools.cache
def _source(tile: Tile, dtype: np.dtype, half: Half, **flags: bool) -> str:
    # Integers wrap, which C++ promises only for unsigned ones.
    integer = "unsigned " + {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.itemsize]
    element = {"float32": "float", "float64": "double", "bool": "bool"}.get(dtype.name, integer)
    sizes = tile._asdict() | flags | {"threads": tile.threads, "chain": CHAIN}
    lines = [f"typedef {element} T;", f"#define TILED {int(tile is not ELEMENT)}"]
    for name, kind in zip("AB", half, strict=True):
        lines += [f"typedef T {name};"] if kind is None else [lanes.to_cuda(widening(kind)), _HALF % name]
    lines += [f"constexpr int {name.upper()} = {int(value)};" for name, value in sizes.items()]
    return nvrtc.joined("\n".join(lines), [Path(__file__).with_name("product.cu")])
