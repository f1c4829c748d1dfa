"""The hyperbolic functions and their inverses."""

import math

from bitforbit.core.lanes.expression import Expr, copysign, fma, where
from bitforbit.core.lanes.functions.double_word import (
    Pair,
    divide,
    exact_product,
    exact_sum,
    ordered_sum,
    root,
)
from bitforbit.core.lanes.functions.exponentials import exp_pair
from bitforbit.core.lanes.functions.formats import at_most, bits, format_of, polynomial, power_of_two
from bitforbit.core.lanes.functions.logarithms import log_pair


def tanh(x: Expr) -> Expr:
    """(m (c + r) + r) / (m (c + r) + c), for |x| = n ln(2) / 2 + r, m = (2^n - 1) / 2 and c = r coth r.

    c needs half the terms that e^r would. The quotient is estimated, then corrected by its exact remainder.
    """
    form = format_of(x)
    ln2_high, ln2_low = form.table["ln2"]
    a = at_most(abs(x), 20 if form.wide else 10)
    offset = form.rounder + form.bias - 1
    total = fma(a, 2 * form.table["log2_e"][0], offset)
    n, m = total - offset, (bits(total) << form.fraction).view(x.dtype) - 0.5
    r = fma(n, -ln2_high / 2, a)
    z = r * r
    excess = z * polynomial(z, "coth")
    c = 1 + excess
    c_plus_r = c + r
    inverse = 1 / fma(m, c_plus_r, c)
    # Clearing the estimate's low bits makes the next two lines exact.
    estimate = (bits(fma(m, c_plus_r, r) * inverse) & 2 ** (8 * x.dtype.itemsize) - 256).view(x.dtype)
    shared = fma(-estimate, m, m)
    c_factor, r_factor = shared - estimate, shared + 1
    residual = fma(c_factor, excess, fma(r_factor, r, c_factor))
    if form.wide:  # the low part of n ln(2) / 2; it matters only for small n, where r_factor is near 1.4
        residual = fma(n, -0.7 * ln2_low, residual)
    return copysign(fma(residual, inverse, estimate), x)


def _half_sum(x: Expr, sign: int) -> Expr:
    """(e^|x| + sign e^-|x|) / 2"""
    exponent, rising = exp_pair(at_most(abs(x), format_of(x).bias))
    falling = divide(Pair(x.alike(1), x.alike(0)), rising)
    falling = falling.scaled(power_of_two(at_most(exponent.n, 32) * -2) * sign)
    total = ordered_sum(rising.high, falling.high).plus(rising.low + falling.low)
    return exponent.scale(total.rounded() * 0.5)


def _odd(x: Expr, size: Expr) -> Expr:
    """Give `size` the sign of x. Near 0 return x itself, since a pair that holds 1 + x loses its bits."""
    return where(abs(x) < format_of(x).negligible, x, copysign(size, x))


def sinh(x: Expr) -> Expr:
    return _odd(x, _half_sum(x, -1))


def cosh(x: Expr) -> Expr:
    return _half_sum(x, 1)


def _log_of_root_sum(a: Expr, one: int) -> Expr:
    """log(a + sqrt(a^2 + one)), which is log(2 a) long before a^2 overflows."""
    square = exact_product(a, a)
    high, low = root(*exact_sum(square.high, one).plus(square.low).normal())
    total = exact_sum(a, high).plus(low)
    large = a > 2.0**32
    logarithm = log_pair(where(large, a, total.high), where(large, 0, total.low), large.astype(a.dtype))
    return where(a < math.inf, logarithm.rounded(), a)


def arcsinh(x: Expr) -> Expr:
    return _odd(x, _log_of_root_sum(abs(x), 1))


def arccosh(x: Expr) -> Expr:
    return where(x < 1, math.nan, _log_of_root_sum(x, -1))


def arctanh(x: Expr) -> Expr:
    a = abs(x)
    logarithm = log_pair(*divide(ordered_sum(1, a), ordered_sum(1, -a)).normal())
    return _odd(x, where(a < 1, logarithm.rounded() * 0.5, where(a.equals(1), x.alike(math.inf), math.nan)))
