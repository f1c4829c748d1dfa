"""The arithmetic of a draw, written once for every target.

A logit's mass is exp((x - maximum) / temperature) in fixed point. Masses are integers, so their sums have no
order, and each device may find a filter's threshold in its own way. The token is the first at which the
running sum of the masses that the filters keep exceeds a random share of their total.

A logit's rank is an unsigned integer that grows as the logit falls. NaN has rank 0.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core import lanes, rng
from bitforbit.core.lanes import Expr, Program, halves, where
from bitforbit.softmax import arithmetic

MASS_BITS = 38
MAX_WIDTH = 2**24  # The total of so many masses still fits in 63 bits.
NO_TOKEN = -1
# How many leading bits of a rank can differ between two logits of a type.
RANK_BITS = {halves.BFLOAT16: 16, halves.FLOAT16: 19, arithmetic.FLOAT32: 32, arithmetic.FLOAT64: 64}


class Programs(NamedTuple):
    rank: Program
    rank_of_stored: Program  # From a logit's bits in memory.
    row_constants: Program  # The temperature's two, and the least mass that `min_p` keeps.
    mass: Program
    nucleus: Program  # The largest sum of masses that falls short of `top_p`.
    draw: Program  # A whole number below the total.


def _applied(program: Program, *arguments: Expr) -> list[Expr]:
    return program.render(arguments, lambda step, *operands: dataclasses.replace(step, operands=operands))


def _fixed_point(weight: Expr) -> Expr:
    return lanes.saturate(weight * 2.0**MASS_BITS, np.int64)


def _below(value: Expr, total: Expr) -> Expr:
    return lanes.maximum(lanes.minimum(value, total - 1), 0)


def _halves(word: Expr) -> tuple[Expr, Expr]:
    return word.astype(np.uint32), (word >> 32).astype(np.uint32)


@functools.cache
def programs(dtype: np.dtype) -> Programs:
    real = arithmetic.COMPUTED_IN[dtype]
    unsigned, softmax = np.dtype(f"u{real.itemsize}"), arithmetic.programs(arithmetic.SOFTMAX, real)
    magnitude = int(np.iinfo(unsigned).max) >> 1

    def flipped(word: Expr) -> Expr:
        """Turns a logit's bits into its rank, and back."""
        return where(word > magnitude, word, word ^ magnitude)

    def rank(x: Expr) -> Expr:
        return where(x.equals(x), flipped((x + 0).view(unsigned)), 0)  # Adding 0 makes -0 tie with 0.

    def rank_of_stored(word: Expr) -> Expr:
        return rank(halves.unpack(word, dtype) if dtype in halves.TYPES else word.view(real))

    def row_constants(temperature: Expr, min_p: Expr) -> tuple[Expr, ...]:
        positive = where(temperature > 0, temperature, 1)
        _, log2_scale, cutoff = _applied(softmax.scales, positive, positive, positive)
        return log2_scale, cutoff, _fixed_point(min_p)

    def mass(own: Expr, best: Expr, log2_scale: Expr, cutoff: Expr) -> Expr:
        shift = lanes.maximum(flipped(own).view(real) - flipped(best).view(real), cutoff)
        return _fixed_point(*_applied(softmax.exponentiate, shift, log2_scale))

    def nucleus(total: Expr, top_p: Expr) -> Expr:
        wanted = lanes.ceil(total.astype(np.float64) * top_p.astype(np.float64))
        return _below(lanes.saturate(wanted, np.int64) - 1, total)

    def draw(total: Expr, seed: Expr, position: Expr) -> Expr:
        zero = lanes.constant(0, np.uint32)
        low, high, _, _ = _applied(rng.PHILOX, *_halves(position), zero, zero, *_halves(seed))
        uniform = ((high.astype(np.int64) << 21) | (low >> 11).astype(np.int64)).astype(np.float64) * 2.0**-53
        return _below(lanes.saturate(uniform * total.astype(np.float64), np.int64), total)

    return Programs(
        lanes.trace(rank, x=real),
        lanes.trace(rank_of_stored, word=unsigned),
        lanes.trace(row_constants, temperature=real, min_p=real),
        lanes.trace(mass, own=unsigned, best=unsigned, log2_scale=real, cutoff=real),
        lanes.trace(nucleus, total=np.int64, top_p=real),
        lanes.trace(draw, total=np.int64, seed=np.int64, position=np.int64),
    )


def infinite_ranks(dtype: np.dtype) -> Any:
    """The ranks of +inf and -inf. A row has a distribution if its best rank lies strictly between them."""
    return lanes.to_numpy(programs(dtype).rank)([np.inf, -np.inf])[0]
