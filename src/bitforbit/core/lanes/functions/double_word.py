"""Double-word arithmetic: a number as the unevaluated sum of two floats. Nothing here handles overflow."""

from typing import Any, NamedTuple

from bitforbit.core.lanes.expression import Expr, fma, sqrt, where
from bitforbit.core.lanes.functions.formats import at_least, format_of


class Pair(NamedTuple):
    high: Expr
    low: Expr

    def rounded(self) -> Expr:
        return self.high + self.low

    def normal(self) -> "Pair":
        """Renormalise, so that `low` is below the last bit of `high`."""
        return ordered_sum(self.high, self.low)

    def scaled(self, factor: Any) -> "Pair":
        """Multiply exactly by a power of two, of either sign."""
        return Pair(self.high * factor, self.low * factor)

    def plus(self, small: Expr) -> "Pair":
        return Pair(self.high, self.low + small)


def table_pair(name: str, like: Expr) -> Pair:
    high, low = format_of(like).table[name][:2]
    return Pair(like.alike(high), like.alike(low))


def choose(condition: Expr, chosen: Pair, otherwise: Pair) -> Pair:
    return Pair(where(condition, chosen.high, otherwise.high), where(condition, chosen.low, otherwise.low))


def ordered_sum(large: Any, small: Expr) -> Pair:
    """Dekker's Fast2Sum. It is exact if `large` is the larger, or a multiple of `small`'s last bit."""
    total = large + small
    return Pair(total, (large - total) + small)


def exact_sum(a: Expr, b: Any) -> Pair:
    """Knuth's TwoSum."""
    total = a + b
    part = total - a
    return Pair(total, (a - (total - part)) + (b - part))


def exact_product(a: Expr, b: Any) -> Pair:
    product = a * b
    return Pair(product, fma(a, b, -product))


def exact_fma(a: Expr, b: Any, large: Any) -> Pair:
    """Return a b + large, which must be within a factor of two of `large`."""
    total = fma(a, b, large)
    return Pair(total, fma(a, b, large - total))


def multiply(a: Pair, b: Pair) -> Pair:
    """Multiply pairs. The product of the low parts is dropped, so one of them must be tiny."""
    high, low = exact_product(a.high, b.high)
    return Pair(high, fma(a.low, b.high, fma(a.high, b.low, low)))


def divide(a: Pair, b: Pair) -> Pair:
    """Divide pairs. `b` must be normalised."""
    inverse = 1 / b.high
    high = a.high * inverse
    return Pair(high, fma(-high, b.low, fma(-high, b.high, a.high) + a.low) * inverse)


def root(square: Expr, low: Expr | None = None) -> Pair:
    high = sqrt(square)
    residual = fma(-high, high, square)
    return Pair(
        high,
        (residual if low is None else residual + low) / at_least(high + high, format_of(high).least_normal),
    )
