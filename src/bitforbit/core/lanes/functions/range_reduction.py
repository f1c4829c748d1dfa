"""Range reduction: an angle as a multiple of pi / 2, and a remainder of at most pi / 4."""

import math

import numpy as np

from bitforbit.core.lanes.expression import Expr, constant, fma, where
from bitforbit.core.lanes.functions.coefficients import TWO_OVER_PI
from bitforbit.core.lanes.functions.double_word import Pair, exact_product, multiply, ordered_sum, table_pair
from bitforbit.core.lanes.functions.formats import bits, format_of


def is_huge(a: Expr) -> Expr:
    """Whether three floats of pi / 2 are too few to reduce the hardest angles of this size."""
    return a > (2.0**32 if format_of(a).wide else 2.0**17)


def reduced(a: Expr) -> tuple[Expr, Pair]:
    """Reduce by Cody and Waite's method, unless `is_huge`. Only the count's low two bits are valid."""
    form = format_of(a)
    first, second, third = form.table["half_pi"]
    total = fma(a, 2 / math.pi, form.rounder)
    n = total - form.rounder
    high, low = exact_product(n, -second)
    return bits(total), ordered_sum(fma(n, -first, a), high).plus(fma(n, -third, low))


def _high_product(a: Expr, b: Expr) -> Expr:
    """Return the high 64 bits of a 128-bit product."""
    mask = 2**32 - 1
    a_high, a_low, b_high, b_low = a >> 32, a & mask, b >> 32, b & mask
    middle = a_low * b_high + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + (a_high * b_low + (middle & mask) >> 32)


def _window(start: Expr, last_start: int) -> list[Expr]:
    """Return 192 bits of 2 / pi from bit `start`, chosen by a tree of selects and not a gather."""
    words = [constant(word, np.uint64) for word in TWO_OVER_PI[: last_start // 64 + 4]]
    for level in reversed(range((last_start // 64).bit_length())):
        step = 1 << level
        later = (start & 64 * step).differs(0)
        words = [
            where(later, words[i + step], word) if i + step < len(words) else word
            for i, word in enumerate(words[: step + 3])
        ]
    return [words[i] << start | words[i + 1] >> 1 >> ~start for i in range(3)]


def reduced_huge(a: Expr) -> tuple[Expr, Pair]:
    """Reduce by Payne and Hanek's method: multiply by only those bits of 2 / pi that matter."""
    form, wide = format_of(a), a.astype(np.float64)
    mantissa = bits(wide) & 2**52 - 1 | 2**52
    first, second, third = _window((bits(wide) >> 52) - 1013, form.bias + 10)
    part = mantissa * second
    lower = part + _high_product(mantissa, third)
    upper = mantissa * first + _high_product(mantissa, second) + (lower < part).astype(np.uint64)

    # Two bits of count, then 126 of fraction, of which at most 62 cancel. Each piece converts exactly.
    count = upper + 2**61 >> 62
    pieces = (upper << 2).view(np.int64) >> 22, (upper & 2**20 - 1) << 24 | lower >> 40, lower & 2**40 - 1
    top, middle, bottom = (
        piece.view(np.int64).astype(np.float64) * 2.0**-place
        for piece, place in zip(pieces, (42, 86, 126), strict=True)
    )
    high, low = multiply(ordered_sum(top, middle).plus(bottom).normal(), table_pair("half_pi", wide))
    high = where(wide < math.inf, high, math.nan)
    if form.wide:
        return count, Pair(high, low)
    narrow = high.astype(a.dtype)
    return count.astype(form.word), Pair(narrow, (high - narrow.astype(np.float64)).astype(a.dtype))
