"""Integer expressions of loop variables, and the values that they take in a box."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bitforbit.core.sizes import ceil_div

Box = tuple[range, ...]  # For each loop variable, in steps of one.


class Division(NamedTuple):
    """Rounded down, so that the remainder is never negative."""

    remainder: bool
    dividend: "Index"
    divisor: int


class Index(NamedTuple):
    """`constant`, plus each loop variable (by its number) or division times a factor."""

    constant: int
    terms: tuple[tuple["int | Division", int], ...] = ()

    def scaled(self, factor: int, plus: int = 0) -> "Index":
        terms = self.terms if factor == 1 else tuple((atom, factor * slope) for atom, slope in self.terms)
        return Index(self.constant * factor + plus, terms if factor else ())

    def variables(self) -> Iterator[int]:
        for atom, _ in self.terms:
            yield from [atom] if isinstance(atom, int) else atom.dividend.variables()

    def slope(self, variable: int) -> int | None:
        """Return what one step of the variable adds, or None if that is not constant."""
        if any(
            isinstance(atom, Division) and variable in atom.dividend.variables() for atom, _ in self.terms
        ):
            return None
        return dict(self.terms).get(variable, 0)

    def bounds(self, box: Box) -> tuple[int, int]:
        """Return a lower and an upper bound, which need not be tight."""
        low = high = self.constant
        for atom, factor in self.terms:
            if isinstance(atom, int):
                lowest, highest = box[atom].start, box[atom].stop - 1
            elif atom.remainder:
                lowest, highest = 0, atom.divisor - 1
            else:
                lowest, highest = (bound // atom.divisor for bound in atom.dividend.bounds(box))
            low += factor * (lowest if factor > 0 else highest)
            high += factor * (highest if factor > 0 else lowest)
        return low, high

    def magnitude(self, box: Box) -> int:
        """Return a bound on every intermediate value in computing it."""
        inner = [
            atom.dividend.magnitude(box) + atom.divisor for atom, _ in self.terms if type(atom) is Division
        ]
        parts = (max(abs(term[1]), *map(abs, Index(0, (term,)).bounds(box))) for term in self.terms)
        return max([abs(self.constant) + sum(parts), *inner])

    def values(self, box: Box) -> range:
        """Return a range that includes all its values."""
        low, high = self.bounds(box)
        return range(low, high + 1, math.gcd(*(factor for _, factor in self.terms)) or 1)

    def substituted(self, variables: Sequence["Index"], box: Box) -> "Index":
        """Replace each loop variable by an index. `box` is that of the new variables."""
        parts = []
        for atom, factor in self.terms:
            if isinstance(atom, int):
                parts.append((variables[atom], factor))
            else:
                divided = divide(atom.dividend.substituted(variables, box), atom.divisor, box)
                parts.append((divided[atom.remainder], factor))
        return total(parts, self.constant)


def variable(number: int) -> Index:
    return Index(0, ((number, 1),))


def total(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """The sum of indices, each times a factor."""
    factors: dict[int | Division, int] = {}
    for index, factor in parts:
        constant += index.constant * factor
        for atom, slope in index.terms:
            factors[atom] = factors.get(atom, 0) + slope * factor
    for atom, factor in factors.items():
        # Recombine a quotient and its remainder, which makes a contiguous reshape free.
        if isinstance(atom, Division) and atom.remainder and factor:
            quotient = atom._replace(remainder=False)
            if factors.get(quotient) == factor * atom.divisor:
                others = tuple(term for term in factors.items() if term[0] not in (atom, quotient))
                return total([(Index(constant, others), 1), (atom.dividend, factor)])
    terms = [term for term in factors.items() if term[1]]
    return Index(constant, tuple(sorted(terms, key=lambda term: (type(term[0]) is Division, repr(term[0])))))


def divide(index: Index, divisor: int, box: Box) -> tuple[Index, Index]:
    """Return the quotient and the remainder. They contain a division only if the box needs one."""
    divisible = tuple((atom, factor // divisor) for atom, factor in index.terms if factor % divisor == 0)
    rest = Index(index.constant % divisor, tuple(term for term in index.terms if term[1] % divisor))
    quotient = Index(index.constant // divisor, divisible)
    low, high = (bound // divisor for bound in rest.bounds(box))
    if low == high:
        return quotient.scaled(1, low), rest.scaled(1, -low * divisor)
    parts = [Index(0, ((Division(remainder, rest, divisor), 1),)) for remainder in (False, True)]
    return total([(quotient, 1), (parts[0], 1)]), parts[1]


class Guard(NamedTuple):
    """`low <= index <= high`. A side that is None always holds."""

    position: Index
    low: int | None
    high: int | None


def guards(conditions: Iterable[tuple[Index, int | None, int | None]], box: Box) -> tuple[Guard, ...] | None:
    """Drop the conditions that hold all over the box. Return None if one holds nowhere in it."""
    remaining = []
    for index, low, high in conditions:
        lowest, highest = index.bounds(box)
        if (low is not None and highest < low) or (high is not None and lowest > high):
            return None
        # Without the constant, guards on one variable share their arithmetic.
        low = None if low is None or lowest >= low else low - index.constant
        high = None if high is None or highest <= high else high - index.constant
        if low is not None or high is not None:
            remaining.append(Guard(Index(0, index.terms), low, high))
    return tuple(dict.fromkeys(remaining))


def inside(position: Sequence[Index], shape: Sequence[int], box: Box) -> tuple[Guard, ...] | None:
    return guards(((index, 0, size - 1) for index, size in zip(position, shape, strict=True)), box)


def certain_part(guard: Guard, variable: int, box: Box) -> range:
    """Return the values of one variable at which the guard holds, whatever the others are."""
    slope, whole = guard.position.slope(variable), box[variable]
    if not slope:
        return range(0)
    lowest, highest = Index(0, tuple(term for term in guard.position.terms if term[0] != variable)).bounds(
        box
    )
    low = None if guard.low is None else guard.low - lowest
    high = None if guard.high is None else guard.high - highest
    if slope < 0:
        slope, low, high = -slope, None if high is None else -high, None if low is None else -low
    start = whole.start if low is None else max(whole.start, ceil_div(low, slope))
    return range(start, whole.stop if high is None else min(whole.stop, high // slope + 1))


def volume(ranges: Iterable[range]) -> int:
    return math.prod(map(len, ranges))


def hull(boxes: Iterable[Sequence[range]]) -> Box:
    return tuple(
        range(min(axi[0] for axi in axis), max(axi[-1] for axi in axis) + 1)
        for axis in zip(*boxes, strict=True)
    )


def clipped(values: range, size: int) -> range:
    """The values from 0 to `size - 1`."""
    start = values.start if values.start >= 0 else values.start % values.step
    return range(start, min(values.stop, size), values.step)


def may_meet(first: Sequence[range], second: Sequence[range]) -> bool:
    return all(
        a and b and a[0] <= b[-1] and b[0] <= a[-1] and (a[0] - b[0]) % math.gcd(a.step, b.step) == 0
        for a, b in zip(first, second, strict=True)
    )
