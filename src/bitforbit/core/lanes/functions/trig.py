"""Sine, cosine and tangent."""

from collections.abc import Callable

from bitforbit.core.lanes.expression import Expr, fma, rarely, where
from bitforbit.core.lanes.functions import range_reduction
from bitforbit.core.lanes.functions.double_word import Pair, choose, divide, exact_fma
from bitforbit.core.lanes.functions.formats import bits, polynomial


def _sine_and_cosine(angle: Pair) -> tuple[Pair, Pair]:
    r, low = angle
    z = r * r
    cosine = exact_fma(r * -0.5, r, 1)
    sine = Pair(r, fma(r * z, polynomial(z, "sin"), low * cosine.high))
    return sine, Pair(cosine.high, fma(z * z, polynomial(z, "cos"), fma(-r, low, cosine.low)))


def _negate_if_odd(x: Expr, word: Expr) -> Expr:
    """Negate x where the lowest bit of `word` is set."""
    return (bits(x) ^ word << 8 * x.dtype.itemsize - 1).view(x.dtype)


def _sine(quadrant: Expr, angle: Pair) -> Expr:
    sine, cosine = _sine_and_cosine(angle)
    return _negate_if_odd(where((quadrant & 1).equals(0), sine.rounded(), cosine.rounded()), quadrant >> 1)


def _tangent(quadrant: Expr, angle: Pair) -> Expr:
    sine, cosine = (pair.normal() for pair in _sine_and_cosine(angle))
    even = (quadrant & 1).equals(0)
    return _negate_if_odd(divide(choose(even, sine, cosine), choose(even, cosine, sine)).rounded(), quadrant)


def _with_reduction(kernel: Callable[[Expr, Pair], Expr]) -> Callable[[Expr], Expr]:
    def huge(a: Expr) -> Expr:
        return kernel(*range_reduction.reduced_huge(a))

    return lambda a: rarely(range_reduction.is_huge(a), kernel(*range_reduction.reduced(a)), huge, a)


_sin, _tan = _with_reduction(_sine), _with_reduction(_tangent)
_cos = _with_reduction(lambda quadrant, angle: _sine(quadrant + 1, angle))


def sin(x: Expr) -> Expr:
    return _negate_if_odd(_sin(abs(x)), bits(x) >> 8 * x.dtype.itemsize - 1)


def cos(x: Expr) -> Expr:
    return _cos(abs(x))


def tan(x: Expr) -> Expr:
    return _negate_if_odd(_tan(abs(x)), bits(x) >> 8 * x.dtype.itemsize - 1)
