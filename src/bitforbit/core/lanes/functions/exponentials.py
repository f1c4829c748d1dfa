"""Exponentials. e^x is computed as 2^n e^r, with the integer n chosen so that |r| <= ln(2) / 2."""

from typing import NamedTuple

from bitforbit.core.lanes.expression import Expr, fma, where
from bitforbit.core.lanes.functions.double_word import Pair, exact_fma, exact_sum, ordered_sum
from bitforbit.core.lanes.functions.formats import (
    at_least,
    at_most,
    bits,
    format_of,
    polynomial,
    power_of_two,
)


class Exponent(NamedTuple):
    """An integer n, of up to twice the format's range of exponents."""

    n: Expr
    word: Expr  # Its low bits hold n plus twice the bias.

    @staticmethod
    def nearest(x: Expr, factor: float | None = None) -> "Exponent":
        form = format_of(x)
        offset = form.rounder + 2 * form.bias
        total = x + offset if factor is None else fma(x, factor, offset)
        return Exponent(total - offset, bits(total))

    def scale(self, x: Expr) -> Expr:
        """Return x 2^n, in two products so that only the second can overflow or round to a subnormal."""
        half, shift = self.word >> 1, format_of(x).fraction
        return x * (half << shift).view(x.dtype) * (self.word - half << shift).view(x.dtype)


def clamp_exponent(x: Expr) -> Expr:
    """Clamp x to what `Exponent` can represent. e^x is 0 or infinite well inside those bounds."""
    limit = float(format_of(x).bias)
    return at_most(at_least(x, -limit), limit)


def _reduced(x: Expr) -> tuple[Exponent, Expr]:
    """Return n and x - n ln 2. The remainder is exact, but omits the low part of ln 2."""
    table = format_of(x).table
    exponent = Exponent.nearest(x, table["log2_e"][0])
    return exponent, fma(exponent.n, -table["ln2"][0], x)


def exp_parts(x: Expr) -> tuple[Exponent, Expr]:
    """Return n and e^r."""
    table = format_of(x).table
    exponent, r = _reduced(x)
    r = fma(exponent.n, -table["ln2"][1], r)
    return exponent, polynomial(r, (1, 1, *table["exp"]))


def _expm1_parts(x: Expr, low: Expr | None = None) -> tuple[Exponent, Pair]:
    """Return n and e^r - 1."""
    exponent, r = _reduced(x)
    ln2_low = format_of(x).table["ln2"][1]
    residual = exponent.n * -ln2_low if low is None else fma(exponent.n, -ln2_low, low)
    high, error = exact_fma(r * 0.5, r, r)
    tail = fma(r * r * r, polynomial(r, "exp_tail"), error)
    return exponent, Pair(high, fma(residual, 1 + high + tail, tail))


def exp_pair(x: Expr, low: Expr | None = None) -> tuple[Exponent, Pair]:
    """Return n and e^r for x + low, with about five bits more than the type has."""
    exponent, minus_one = _expm1_parts(x, low)
    return exponent, ordered_sum(1, minus_one.high).plus(minus_one.low).normal()


def exp(x: Expr) -> Expr:
    exponent, mantissa = exp_parts(clamp_exponent(x))
    return exponent.scale(mantissa)


def exp2(x: Expr) -> Expr:
    form = format_of(x)
    x = at_most(at_least(x, -1.5 * form.bias), 1.5 * form.bias)
    exponent = Exponent.nearest(x)
    return exponent.scale(polynomial(x - exponent.n, (1, *form.table["exp2"])))


def expm1(x: Expr) -> Expr:
    form = format_of(x)
    exponent, minus_one = _expm1_parts(at_most(at_least(x, -40), 710 if form.wide else 89))
    half = power_of_two(exponent.n - 1)  # 2^n itself may overflow where the result does not.
    whole = exact_sum(half, -0.5)
    high, low = ordered_sum(whole.high, half * minus_one.high)
    return where(abs(x) < form.negligible**2 / 2, x, (high + fma(half, minus_one.low, low + whole.low)) * 2)


def sigmoid(x: Expr) -> Expr:
    """1 / (1 + e) or e / (1 + e), for e = exp(-|x|), which cannot overflow."""
    form, negative = format_of(x), x < 0
    argument = at_least(-abs(x), -form.bias)
    if form.wide:
        exponent, (mantissa, low) = exp_pair(argument)
    else:
        exponent, mantissa = exp_parts(argument)
    e = exponent.scale(mantissa)
    numerator, inverse = where(negative, e, 1), 1 / (1 + e)
    estimate = numerator * inverse
    residual = fma(-estimate, e, numerator - estimate)
    if form.wide:
        residual = fma(exponent.scale(low), where(negative, 1 - estimate, -estimate), residual)
    return fma(residual, inverse, estimate)
