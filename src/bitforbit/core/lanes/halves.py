"""float16 and bfloat16, which are 16 bits in memory and float32 in lanes."""

import ml_dtypes
import numpy as np

from bitforbit.core import lanes
from bitforbit.core.lanes import Expr

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
TYPES = (FLOAT16, BFLOAT16)

_EXPONENT, _SIGN = 0x7F800000, 0x80000000


def unpack(bits: Expr, dtype: np.dtype) -> Expr:
    if dtype == BFLOAT16:
        return (bits << 16).view(np.float32)
    moved = (bits & 0x7FFF) << 13
    finite = (moved.view(np.float32) * 2.0**112).view(np.uint32)
    return (lanes.where(moved >= 0x7C00 << 13, moved | _EXPONENT, finite) | (bits << 16) & _SIGN).view("f4")


def pack(value: Expr, dtype: np.dtype) -> Expr:
    """Return the 16 bits of a value that `rounded` has already rounded to this type."""
    bits = value.view(np.uint32)
    if dtype == BFLOAT16:
        return bits >> 16
    # Infinity and NaN keep their full exponent through the product, and its low five bits stay.
    return ((abs(value) * 2.0**-112).view(np.uint32) >> 13) & 0x7FFF | (bits >> 16) & 0x8000


def rounded(value: Expr, dtype: np.dtype) -> Expr:
    """Round to nearest, ties to even. float64 goes to bfloat16 through float32, as in ml_dtypes."""
    if value.dtype == np.float64:
        value = _to_odd(value) if dtype == FLOAT16 else value.astype(np.float32)
    bits = value.view(np.uint32)
    if dtype == BFLOAT16:
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
        return lanes.where(value.equals(value), nearest, 0x7FC00000).view(np.float32)
    # Adding a number 2**13 times as large pushes out the bits that float16 lacks.
    binade = lanes.maximum(bits & _EXPONENT, 0x38800000)
    large = (lanes.where(binade < 0x47800000, binade, 0x47800000) + (13 << 23)).view(np.float32)
    size = abs(value) + large - large
    return (lanes.where(size > 65504.0, np.inf, size).view(np.uint32) | bits & _SIGN).view(np.float32)


def _to_odd(value: Expr) -> Expr:
    """Convert to float32 with round-to-odd, so that rounding again to float16 is still correct."""
    bits, lost = value.view(np.uint64), (1 << 29) - 1
    return ((bits | (bits & lost) + lost) & (1 << 64) - 1 - lost).view(np.float64).astype(np.float32)
