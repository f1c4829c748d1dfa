"""The float32 and float64 formats, and helpers for exponents, powers of two and polynomials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitforbit.core.lanes.expression import Expr, fma, maximum, minimum, where
from bitforbit.core.lanes.functions import coefficients


@dataclass(frozen=True)
class Format:
    word: np.dtype
    fraction: int  # Bits after the leading one.
    bias: int
    table: dict[str, tuple[float, ...]]

    @property
    def wide(self) -> bool:
        """Whether this is float64."""
        return self.fraction == 52

    @property
    def rounder(self) -> float:
        """The magic constant: adding it rounds to an integer, which lands in the sum's low bits."""
        return 1.5 * 2.0**self.fraction

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def negligible(self) -> float:
        """Below this, x^3 cannot change a rounded x."""
        return 2.0 ** -(self.fraction // 2 + 1)


_FORMATS = {
    np.dtype(np.float32): Format(np.dtype(np.uint32), 23, 127, coefficients.FLOAT32),
    np.dtype(np.float64): Format(np.dtype(np.uint64), 52, 1023, coefficients.FLOAT64),
}


def format_of(x: Expr) -> Format:
    return _FORMATS[x.of_kind("an elementary function", "f").dtype]


def bits(x: Expr) -> Expr:
    return x.view(format_of(x).word)


def at_most(x: Expr, limit: float) -> Expr:
    """Clamp from above. NaN stays NaN."""
    return minimum(x.alike(limit), x)


def at_least(x: Expr, limit: float) -> Expr:
    """Clamp from below. NaN stays NaN."""
    return maximum(x.alike(limit), x)


def polynomial(x: Expr, terms: str | Sequence[float]) -> Expr:
    """Evaluate a polynomial, given its coefficients from the lowest up or their name in the table."""
    terms = format_of(x).table[terms] if isinstance(terms, str) else terms
    if len(terms) < 9:
        total = x.alike(terms[-1])
        rest = terms[:-1]
    else:
        # Two Horner chains halve the latency. The lowest terms stay in one, for accuracy.
        square = x * x
        total = fma(polynomial(square, terms[4::2]), x, polynomial(square, terms[3::2]))
        rest = terms[:3]
    for term in reversed(rest):
        total = fma(total, x, term)
    return total


def power_of_two(n: Expr) -> Expr:
    """Return 2^n, for an integer n in the range of normal exponents."""
    form = format_of(n)
    return (bits(n + (form.rounder + form.bias)) << form.fraction).view(n.dtype)


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """A positive, finite x as (1 + f) 2^e, with 1 + f between sqrt(1/2) and sqrt(2). Returns f and e."""
    form = format_of(x)
    one, start, rounder = (
        int(x.dtype.type(value).view(form.word)) for value in (1, math.sqrt(0.5), form.rounder)
    )
    subnormal = x < form.least_normal
    word = bits(x * where(subnormal, x.alike(2.0**form.fraction), 1)) + (one - start)
    mantissa = ((word & 2**form.fraction - 1) + start).view(x.dtype)
    # AVX2 cannot convert 64-bit integers, and GPUs convert slowly.
    field = (word >> form.fraction | rounder).view(x.dtype)
    offset = form.rounder + form.bias
    return mantissa - 1, field - where(subnormal, x.alike(offset + form.fraction), offset)
