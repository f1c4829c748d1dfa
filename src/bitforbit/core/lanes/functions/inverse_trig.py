"""Inverse trigonometric functions, each computed as a multiple of pi / 4 plus or minus a short series."""

import math

from bitforbit.core.lanes.expression import Expr, copysign, fma, where
from bitforbit.core.lanes.functions.double_word import Pair, choose, divide, exact_product, ordered_sum, root
from bitforbit.core.lanes.functions.formats import at_most, format_of, polynomial


def _add_octants(octants: Expr, angle: Pair) -> Expr:
    """Return octants * pi / 4 + angle, rounded once."""
    high, low, _ = format_of(octants).table["half_pi"]
    base = exact_product(octants, high / 2)
    return ordered_sum(base.high, angle.high).plus(fma(octants, low / 2, base.low) + angle.low).rounded()


def _arcsin_parts(a: Expr) -> tuple[Expr, Pair]:
    """Return whether a > 1/2, with arccos(a) / 2 if so and arcsin(a) if not."""
    steep = a > 0.5
    z = where(steep, fma(a, -0.5, 0.5), a * a)
    high, low = choose(steep, root(z), Pair(a, a.alike(0)))
    return steep, Pair(high, fma(z, fma(high, polynomial(z, "arcsin"), low * 0.5), low))


def arcsin(x: Expr) -> Expr:
    steep, angle = _arcsin_parts(abs(x))
    return copysign(_add_octants(where(steep, x.alike(2), 0), angle.scaled(where(steep, x.alike(-2), 1))), x)


def arccos(x: Expr) -> Expr:
    steep, angle = _arcsin_parts(abs(x))
    octants = where(steep, where(x < 0, x.alike(4), 0), 2)
    return _add_octants(octants, angle.scaled(copysign(1, x) * where(steep, x.alike(2), -1)))


def _arctan(smaller: Expr, larger: Expr, steep: Expr, negative_x: Expr | None = None) -> Expr:
    """Above tan(pi / 8), the argument is reduced around pi / 4."""
    diagonal = smaller > larger * 0.4142
    octant = where(diagonal, smaller.alike(1), 0)
    t, low = divide(ordered_sum(-octant * larger, smaller), ordered_sum(larger, octant * smaller))
    z = t * t
    angle = Pair(t, fma(z, fma(t, polynomial(z, "arctan"), -low), low))
    octants, mirrored = where(steep, 2 - octant, octant), steep
    if negative_x is not None:
        octants, mirrored = where(negative_x, 4 - octants, octants), steep ^ negative_x
    return _add_octants(octants, angle.scaled(where(mirrored, t.alike(-1), 1)))


def arctan(x: Expr) -> Expr:
    a = at_most(abs(x), 2.0**64)
    steep = a > 1
    return copysign(_arctan(where(steep, 1, a), where(steep, a, 1), steep), x)


def arctan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    steep = rise > run
    smaller, larger = where(steep, run, rise), where(steep, rise, run)
    # Scaled so that no sum overflows and no remainder underflows; infinity counts as 1 and the rest as 0.
    large = 4.0 ** (format_of(x).fraction + 1)
    scale, infinite = where(larger > large, x.alike(1 / 16), large), larger.equals(math.inf)
    smaller = where(infinite, where(smaller.equals(math.inf), 1, smaller * 0), smaller * scale)
    larger = where(infinite | larger.equals(0), 1, larger * scale)
    return copysign(_arctan(smaller, larger, steep, copysign(1, x) < 0), y)
