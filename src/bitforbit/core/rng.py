"""Philox4x32-10 (Salmon et al. 2011) and SplitMix64: random words from a key and a counter alone."""

from collections.abc import Callable, Sequence

import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr

Multiply = Callable[[Expr, int], tuple[Expr, Expr]]


def multiply_once(word: Expr, factor: int) -> tuple[Expr, Expr]:
    """The high and the low word of a product, as a GPU gets them from one instruction."""
    product = word.astype(np.uint64) * factor
    return (product >> 32).astype(np.uint32), product.astype(np.uint32)


def _multiply_twice(word: Expr, factor: int) -> tuple[Expr, Expr]:
    """On a CPU this keeps both words in 32-bit lanes."""
    return multiply_once(word, factor)[0], word * factor


def multiply_wide(word: Expr, factor: int) -> tuple[Expr, Expr]:
    """For words that are the low halves of 64-bit lanes, which a CPU multiplies without shuffles."""
    product = (word & 0xFFFFFFFF) * factor
    return product >> 32, product


def philox_rounds(counter: Sequence[Expr], key: Sequence[Expr], multiply: Multiply) -> tuple[Expr, ...]:
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = multiply(c0, 0xD2511F53), multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def _program(multiply: Multiply) -> lanes.Program:
    def philox(counter: Sequence[Expr], key: Sequence[Expr]) -> tuple[Expr, ...]:
        return philox_rounds(counter, key, multiply)

    return lanes.trace(philox, counter=(np.uint32, 4), key=(np.uint32, 2))


PHILOX, GPU_PHILOX = _program(_multiply_twice), _program(multiply_once)

philox = lanes.to_numpy(PHILOX)
"""`philox((c0, c1, c2, c3), (k0, k1))` gives four uint32 arrays."""


def split_mix(key: int, start: int, stop: int) -> np.ndarray:
    """Values `start` to `stop` of SplitMix64 (Steele et al. 2014), without its last shift of the low bits."""
    bits = np.arange(start, stop, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)


def halves(values: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """The low and the high word of 64-bit integers."""
    bits = np.asarray(values)
    pairs = (bits if bits.dtype == "<i8" else bits.astype("<u8"))[..., None].view("<u4")
    return pairs[..., 0].astype(np.uint32), pairs[..., 1].astype(np.uint32)
