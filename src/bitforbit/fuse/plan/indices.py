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
        terms = self.terms if factor == 1 else tuple((atom, factor * each) for atom, each in self.terms)
        return Index(self.constant * factor + plus, terms if factor else ())

    def variables(self) -> Iterator[int]:
        for atom, _ in self.terms:
            yield from [atom] if isinstance(atom, int) else atom.dividend.variables()

    def slope(self, variable: int) -> int | None:
        """What one step of the variable adds; None if that differs from step to step."""
        if any(
            isinstance(atom, Division) and variable in atom.dividend.variables() for atom, _ in self.terms
        ):
            return None
        return dict(self.terms).get(variable, 0)

    def bounds(self, box: Box) -> tuple[int, int]:
        """Neither is passed, though they may not be reached."""
        low = high = self.constant
        for atom, factor in self.terms:
            if isinstance(atom, int):
                least, most = box[atom].start, box[atom].stop - 1
            elif atom.remainder:
                least, most = 0, atom.divisor - 1
            else:
                least, most = (each // atom.divisor for each in atom.dividend.bounds(box))
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        return low, high

    def magnitude(self, box: Box) -> int:
        """No step in computing it is larger."""
        inner = [
            atom.dividend.magnitude(box) + atom.divisor for atom, _ in self.terms if type(atom) is Division
        ]
        parts = (max(abs(term[1]), *map(abs, Index(0, (term,)).bounds(box))) for term in self.terms)
        return max([abs(self.constant) + sum(parts), *inner])

    def values(self, box: Box) -> range:
        """A range that holds all that it takes."""
        low, high = self.bounds(box)
        return range(low, high + 1, math.gcd(*(factor for _, factor in self.terms)) or 1)

    def substituted(self, variables: Sequence["Index"], box: Box) -> "Index":
        """`box` is the new variables'."""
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
        for atom, each in index.terms:
            factors[atom] = factors.get(atom, 0) + each * factor
    for atom, factor in factors.items():
        # A quotient and its remainder that make up their dividend: how a contiguous reshape comes free.
        if isinstance(atom, Division) and atom.remainder and factor:
            quotient = atom._replace(remainder=False)
            if factors.get(quotient) == factor * atom.divisor:
                others = tuple(term for term in factors.items() if term[0] not in (atom, quotient))
                return total([(Index(constant, others), 1), (atom.dividend, factor)])
    terms = [term for term in factors.items() if term[1]]
    return Index(constant, tuple(sorted(terms, key=lambda term: (type(term[0]) is Division, repr(term[0])))))


def divide(index: Index, divisor: int, box: Box) -> tuple[Index, Index]:
    """The quotient and the remainder, with a division left in them only if the box needs one."""
    whole = tuple((atom, factor // divisor) for atom, factor in index.terms if factor % divisor == 0)
    rest = Index(index.constant % divisor, tuple(term for term in index.terms if term[1] % divisor))
    quotient = Index(index.constant // divisor, whole)
    low, high = (each // divisor for each in rest.bounds(box))
    if low == high:
        return quotient.scaled(1, low), rest.scaled(1, -low * divisor)
    parts = [Index(0, ((Division(remainder, rest, divisor), 1),)) for remainder in (False, True)]
    return total([(quotient, 1), (parts[0], 1)]), parts[1]


class Guard(NamedTuple):
    """`low <= index <= high`. A side that is None always holds."""

    position: Index
    low: int | None
    high: int | None


def guards(wanted: Iterable[tuple[Index, int | None, int | None]], box: Box) -> tuple[Guard, ...] | None:
    """Those that the box does not settle; None if one holds nowhere in it."""
    left = []
    for index, low, high in wanted:
        least, most = index.bounds(box)
        if (low is not None and most < low) or (high is not None and least > high):
            return None
        # Without the constant, guards on one variable share their arithmetic.
        low = None if low is None or least >= low else low - index.constant
        high = None if high is None or most <= high else high - index.constant
        if low is not None or high is not None:
            left.append(Guard(Index(0, index.terms), low, high))
    return tuple(dict.fromkeys(left))


def inside(position: Sequence[Index], shape: Sequence[int], box: Box) -> tuple[Guard, ...] | None:
    return guards(((index, 0, size - 1) for index, size in zip(position, shape, strict=True)), box)


def certain_part(guard: Guard, variable: int, box: Box) -> range:
    """The values of one variable at which the guard holds whatever the others are."""
    slope, whole = guard.position.slope(variable), box[variable]
    if not slope:
        return range(0)
    least, most = Index(0, tuple(term for term in guard.position.terms if term[0] != variable)).bounds(box)
    low = None if guard.low is None else guard.low - least
    high = None if guard.high is None else guard.high - most
    if slope < 0:
        slope, low, high = -slope, None if high is None else -high, None if low is None else -low
    start = whole.start if low is None else max(whole.start, ceil_div(low, slope))
    return range(start, whole.stop if high is None else min(whole.stop, high // slope + 1))


def volume(ranges: Iterable[range]) -> int:
    return math.prod(map(len, ranges))


def hull(boxes: Iterable[Sequence[range]]) -> Box:
    return tuple(
        range(min(each[0] for each in axis), max(each[-1] for each in axis) + 1)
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
