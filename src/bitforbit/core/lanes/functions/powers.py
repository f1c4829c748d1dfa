"""Powers and roots."""

import math

from bitforbit.core.lanes.expression import Expr, copysign, fma, trunc, where
from bitforbit.core.lanes.functions.double_word import exact_product, ordered_sum, root
from bitforbit.core.lanes.functions.exponentials import Exponent, clamp_exponent, exp_pair
from bitforbit.core.lanes.functions.formats import (
    at_least,
    at_most,
    bits,
    format_of,
    polynomial,
    power_of_two,
    split_exponent,
)
from bitforbit.core.lanes.functions.logarithms import extended_log, with_special_cases


def power(x: Expr, y: Expr) -> Expr:
    """Compute exp(y log |x|) in double-word arithmetic, so that representable results are exact."""
    size = abs(x)
    logarithm = extended_log(size)
    high, low = exact_product(with_special_cases(size, logarithm.high), y)
    argument = clamp_exponent(high)
    exponent, mantissa = exp_pair(argument, where(argument.equals(high), fma(logarithm.low, y, low), 0))
    result = exponent.scale(mantissa.high)

    is_integer, half = trunc(y).equals(y), y * 0.5
    result = where(is_integer & trunc(half).differs(half), copysign(result, x), result)
    result = where(~is_integer & (x < 0) & (size < math.inf), math.nan, result)
    return where(y.equals(0) | x.equals(1) | (size.equals(1) & abs(y).equals(math.inf)), 1, result)


def hypot(a: Expr, b: Expr) -> Expr:
    form, a, b = format_of(a), abs(a), abs(b)
    first = a > b
    larger, smaller = where(first, a, b), where(first, b, a)
    # A power of two near the larger, whose inverse is normal too.
    field = bits(at_most(at_least(larger, form.least_normal), 1 / form.least_normal)) >> form.fraction
    unit, inverse = ((biased << form.fraction).view(a.dtype) for biased in (field, 2 * form.bias - field))
    large, small = (exact_product(scaled, scaled) for scaled in (larger * inverse, smaller * inverse))
    square = ordered_sum(large.high, small.high).plus(large.low + small.low)
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, root(*square).rounded() * unit)


def cbrt(x: Expr) -> Expr:
    """Use Newton's method, first on 1 / cbrt(x), since those steps need no division."""
    size = abs(x)
    f, e = split_exponent(size)
    n = Exponent.nearest(e, 1 / 3).n
    remainder = fma(n, -3, e)
    cube = (1 + f) * power_of_two(remainder)
    # 2^(-left/3)
    factor = where(remainder < 0, 1.2599210498948732, where(remainder > 0, x.alike(0.7937005259840998), 1))
    inverse = polynomial(f, "inverse_cbrt") * factor
    if format_of(x).wide:
        inverse = fma(fma(-cube * inverse, inverse * inverse, 1), inverse * (1 / 3), inverse)
    slope = inverse * inverse
    estimate = cube * slope
    square = exact_product(estimate, estimate)
    residual = fma(-square.low, estimate, fma(-square.high, estimate, cube))
    result = fma(residual, slope * (1 / 3), estimate) * power_of_two(n)
    return where((size > 0) & (size < math.inf), copysign(result, x), x)
