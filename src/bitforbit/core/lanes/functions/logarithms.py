"""Logarithms. log((1 + f) 2^e) = e ln 2 + 2 artanh(s / 2) for s = f / (1 + f / 2), a short series in s^2."""

import math

from bitforbit.core.lanes.expression import Expr, fma, where
from bitforbit.core.lanes.functions.double_word import (
    Pair,
    exact_fma,
    exact_product,
    exact_sum,
    multiply,
    ordered_sum,
    table_pair,
)
from bitforbit.core.lanes.functions.exponentials import clamp_exponent, exp_pair
from bitforbit.core.lanes.functions.formats import (
    at_most,
    format_of,
    polynomial,
    power_of_two,
    split_exponent,
)


def with_special_cases(x: Expr, logarithm: Expr) -> Expr:
    """Replace the logarithm with C99's value where x is not positive and finite."""
    return where(x > 0, where(x < math.inf, logarithm, x), where(x.equals(0), x.alike(-math.inf), math.nan))


def _ratio(f: Expr, low: Expr | None = None) -> Pair:
    inverse = 1 / fma(f, 0.5, 1)
    s = f * inverse
    half = s * -0.5
    residual = fma(half, f, f - s)
    return Pair(s, (residual if low is None else fma(low, 1 + half, residual)) * inverse)


def _with_exponent(e: Expr, logarithm: Pair) -> Pair:
    high, low = table_pair("short_ln2", e)
    return ordered_sum(e * high, logarithm.high).plus(fma(e, low, logarithm.low))


def log_pair(x: Expr, low: Expr | None = None, doublings: Expr | None = None) -> Pair:
    """Return log((x + low) 2^doublings), with about five bits more than the type has."""
    f, e = split_exponent(x)
    if low is not None:
        f, low = ordered_sum(f, low * power_of_two(-at_most(e, format_of(x).bias - 1)))
    s = _ratio(f, low)
    z = s.high * s.high
    tail = fma(z, fma(s.high, polynomial(z, "log"), s.low * 0.25), s.low)
    return _with_exponent(e if doublings is None else e + doublings, Pair(s.high, tail))


def extended_log(x: Expr) -> Pair:
    """Return log(x) with about twelve extra bits, because `power` multiplies its error by up to 745."""
    f, e = split_exponent(x)
    s = _ratio(f)
    z = exact_product(s.high, s.high)
    twelfth, tail = table_pair("twelfth", x), polynomial(z.high, "log_tail")
    series = exact_fma(z.high, tail, twelfth.high).plus(fma(z.low, tail, twelfth.low))
    cube = exact_product(z.high, s.high)
    high, low = multiply(Pair(cube.high, fma(z.low, s.high, cube.low)), series)
    slope = polynomial(z.high, (1, 1 / 4, 1 / 16))
    return _with_exponent(e, ordered_sum(s.high, high).plus(fma(s.low, slope, low))).normal()


def log(x: Expr) -> Expr:
    form = format_of(x)
    f, e = split_exponent(x)
    if not form.wide:  # In float32, a series in f costs less than the division.
        return with_special_cases(x, fma(e, form.table["ln2"][0], fma(f * f, polynomial(f, "log1p"), f)))
    # With s = f - f^2 / 2 + s f^2 / 4, the rounding of s touches only small terms.
    high, low = table_pair("short_ln2", x)
    half = f * 0.5
    s = f / (1 + half)
    z = s * s
    small = fma(s, fma(z, polynomial(z, "log"), half * half), e * low)
    return with_special_cases(x, fma(e, high, f + fma(-half, f, small)))


def log2(x: Expr) -> Expr:
    return with_special_cases(x, multiply(log_pair(x), table_pair("log2_e", x)).rounded())


def log10(x: Expr) -> Expr:
    return with_special_cases(x, multiply(log_pair(x), table_pair("log10_e", x)).rounded())


def log1p(x: Expr) -> Expr:
    high, low = exact_sum(x, 1)
    return where(x.equals(0), x, with_special_cases(high, log_pair(high, low).rounded()))


def logaddexp(a: Expr, b: Expr) -> Expr:
    """The larger, plus log1p(exp(-|a - b|))."""
    first = a > b
    larger, smaller = where(first, a, b), where(first, b, a)
    gap = exact_sum(smaller, -larger)
    argument = clamp_exponent(gap.high)
    exponent, mantissa = exp_pair(argument, where(argument.equals(gap.high), gap.low, 0))
    total = ordered_sum(1, exponent.scale(mantissa.high))
    high, low = log_pair(*total).plus(exponent.scale(mantissa.low) / total.high)
    # Equal infinities have no difference, and an infinite sum has no low part.
    return where(
        abs(larger) < math.inf,
        exact_sum(larger, high).plus(low).rounded(),
        where(smaller <= larger, larger, math.nan),
    )
