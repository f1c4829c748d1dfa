"""The error function and its complement."""

from bitforbit.core.lanes.expression import Expr, copysign, fma, where
from bitforbit.core.lanes.functions.double_word import (
    Pair,
    divide,
    exact_product,
    exact_sum,
    multiply,
    ordered_sum,
)
from bitforbit.core.lanes.functions.exponentials import exp_pair, exp_parts
from bitforbit.core.lanes.functions.formats import at_most, format_of, polynomial


def erf(x: Expr) -> Expr:
    """Near 0 this is a series. Further out it is 1 - exp(P(|x|)) / 4, where a small P rounds little."""
    form = format_of(x)
    a = at_most(abs(x), 6 if form.wide else 4)
    exponent, mantissa = exp_parts(polynomial(a - 0.875, "erf_gap"))
    quarter = (exponent.word - (form.bias + 2) << form.fraction).view(x.dtype)
    near = fma(a, polynomial(a * a, "erf"), a)
    return copysign(where(a >= 0.875, fma(-quarter, mantissa, 1), near), x)


def _tail(a: Expr) -> Expr:
    """Return erfc(a) for a >= 1/2, as exp(-a^2) P(t) / (1 + 2 a) with t = (a - 3.5) / (a + 3.5).

    P is nearly constant in t.
    """
    table = format_of(a).table
    terms, lows = table["erfc"], table["erfc_lows"]
    t = divide(exact_sum(a, -3.5), exact_sum(a, 3.5)).normal()
    total = Pair(polynomial(t.high, terms[len(lows) :]), a.alike(0))
    for high, low in reversed(list(zip(terms, lows, strict=False))):
        product = multiply(total, t)
        total = exact_sum(product.high, high).plus(product.low + low)
    square = exact_product(-a, a)
    exponent, mantissa = exp_pair(*square)
    return exponent.scale(divide(multiply(total, mantissa), ordered_sum(a + a, a.alike(1))).rounded())


def erfc(x: Expr) -> Expr:
    a = at_most(abs(x), 27.5 if format_of(x).wide else 10.5)
    signed = copysign(a, -x)
    high, low = ordered_sum(1, signed)
    tail = _tail(a)
    return where(a < 0.5, high + fma(signed, polynomial(a * a, "erf"), low), where(x < 0, 2 - tail, tail))
