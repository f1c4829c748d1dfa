"""The fused multiply-add that NumPy lacks, emulated with operations that it rounds correctly."""

from typing import Any

import numpy as np


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _veltkamp_split(a: Any) -> tuple[Any, Any]:
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


def _add_round_to_odd(a: Any, b: Any) -> Any:
    """Add with round-to-odd, after which a second rounding to fewer bits is still correct."""
    total, error = _two_sum(a, b)
    inexact = abs(error) > 0
    return ((total.view(np.int64) - (inexact & ((error < 0) != (total < 0)))) | inexact).view(np.float64)


def _fma_float64(a: Any, b: Any, c: Any) -> Any:
    # Scaled so that the product is near 1, nothing overflows or underflows before the last step.
    (x, x_scale), (y, y_scale), (z, z_scale) = np.frexp(a), np.frexp(b), np.frexp(c)
    scale = x_scale + y_scale
    gap = z_scale - scale
    z = np.ldexp(z, np.clip(gap, -200, 200))  # A smaller addend still only breaks ties.
    (x_high, x_low), (y_high, y_low), product = _veltkamp_split(x), _veltkamp_split(y), x * y
    product_error = ((x_high * y_high - product) + x_high * y_low + x_low * y_high) + x_low * y_low
    high, low = _two_sum(z, product)
    total, error = _two_sum(high, _add_round_to_odd(low, product_error))
    result = np.ldexp(total, scale)

    if (subnormal := abs(result) <= 2.0**-1022).any():
        # Subnormals round twice, which is wrong only where the first rounding made a tie.
        units = np.ldexp(total, scale + 1074)
        tie = (abs(units - np.rint(units)) == 0.5) & (error != 0)
        units = np.rint(np.where(tie, units + np.copysign(0.5, error), units))
        result = np.where(subnormal, np.copysign(units, total) * 2.0**-1074, result)

    result = np.where(c == 0, a * b, np.where((gap > 200) | ~np.isfinite(c), c, result))
    return np.where(np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0), result, a * b + c)


def multiply_add(*operands: Any) -> Any:
    """a * b + c with one rounding, for float32 or float64."""
    shape = np.broadcast_shapes(*map(np.shape, operands))
    a, b, c = (np.atleast_1d(operand).astype(np.float64, copy=False) for operand in operands)
    if operands[0].dtype == np.float32:
        return _add_round_to_odd(a * b, c).astype(np.float32).reshape(shape)  # The product is exact.
    return _fma_float64(a, b, c).reshape(shape)
