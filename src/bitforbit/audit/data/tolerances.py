"""Tolerances, and the element-wise comparison of two arrays.

Under every tolerance a NaN equals any NaN and nothing else, and an infinity equals only itself.
"""

import dataclasses
import itertools
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from bitforbit.audit.data import floats
from bitforbit.audit.data.frameworks import as_bytes
from bitforbit.core.errors import Error

BINS = 64
_FIRST_LOOK = 1024


@dataclass(frozen=True)
class Bits:
    """Require every bit of every element to be equal, except that all NaNs are alike.

    `match="bits"` means `Bits()`.

    Args:
        signed_zeros: Whether 0 and -0 differ.

    Examples:
        >>> from bitforbit import audit
        >>> print(audit.Bits(signed_zeros=False))
        equal bits, but for the sign of zero
    """

    signed_zeros: bool = True

    def __str__(self) -> str:
        return "equal bits" if self.signed_zeros else "equal bits, but for the sign of zero"


@dataclass(frozen=True)
class Ulps:
    """Allow an error of some units in the last place (ULP). Integers must be equal.

    Args:
        n: The largest distance allowed, in steps of the element's floating-point format.
        signed_zeros: Whether 0 and -0 differ.

    Raises:
        Error: If `n` is not a whole number from 0 up.

    Examples:
        >>> from bitforbit import audit
        >>> print(audit.Ulps(2))
        within 2 ULP
    """

    n: int
    signed_zeros: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.n, Integral) or not 0 <= int(self.n) < 2**63:
            raise Error(f"Ulps was given {self.n!r}. Give a whole number from 0 up.")

    def __str__(self) -> str:
        return f"within {self.n:,} ULP"


@dataclass(frozen=True)
class Close:
    """Allow an error of `atol + rtol * abs(expected)`, as `numpy.isclose` does.

    Args:
        rtol: The relative tolerance. It does not apply to integers.
        atol: The absolute tolerance.
        signed_zeros: Whether 0 and -0 differ.

    Raises:
        Error: If a tolerance is negative or not a number.

    Examples:
        >>> from bitforbit import audit
        >>> print(audit.Close(rtol=1e-6))
        within rtol 1e-06 and atol 0
    """

    rtol: float = 0.0
    atol: float = 0.0
    signed_zeros: bool = False

    def __post_init__(self) -> None:
        for name, value in ("rtol", self.rtol), ("atol", self.atol):
            if not isinstance(value, Real) or not float(value) >= 0:
                raise Error(f"{name} is {value!r}. Give a number from 0 up.")

    def __str__(self) -> str:
        return f"within rtol {self.rtol:g} and atol {self.atol:g}"


Match = Bits | Ulps | Close


def is_exact(match: Match) -> bool:
    """Whether it allows no error at all."""
    return isinstance(match, Bits) or not (match.n if isinstance(match, Ulps) else match.rtol or match.atol)


def as_match(match: object) -> Match:
    if isinstance(match, Match):
        return match
    if isinstance(match, str) and match == "bits":
        return Bits()
    raise Error(f'match is {match!r}. Give "bits", audit.Ulps(n) or audit.Close(rtol=..., atol=...).')


@dataclass
class Difference:
    """How one array differs from the reference's. Its fields are stored as a verdict's evidence."""

    path: str
    shape: tuple[int, ...]
    size: int
    wrong: int = 0
    beyond_allowance: int = 0
    not_finite: int = 0  # on either side
    flushed: int = 0  # zero, where the reference is subnormal
    first: tuple[int, ...] = ()
    got: str = ""  # at `first`
    expected: str = ""
    box: tuple[tuple[int, int], ...] = ()  # the least and greatest index on each axis
    histogram: tuple[int, ...] = ()  # of wrong elements, in equal bins of the flat index
    worst: tuple[int, ...] = ()  # These four cover all finite elements, wrong or not.
    max_error: float = 0.0
    mean_error: float = 0.0
    max_ulps: int = 0

    def __str__(self) -> str:
        text = f"{self.path}{list(self.first) or ''} is {self.got} and should be {self.expected}."
        if self.size == 1:
            return text
        text += f" {self.wrong:,} of {self.size:,} elements {'is' if self.wrong == 1 else 'are'} wrong"
        if self.wrong > 1 and 2 * np.prod([high - low + 1 for low, high in self.box]) <= self.size:
            text += f", all in [{', '.join(f'{low}:{high + 1}' for low, high in self.box)}]"
        if self.wrong > self.not_finite and self.max_error:
            text += f"; the greatest error is {self.max_error:.3g}"
            text += f" ({self.max_ulps:,} ULP)" if self.max_ulps else ""
        return text + (f"; {self.flushed:,} subnormals became zero." if self.flushed else ".")

    def evidence(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def _wrong_floats(
    expected: np.ndarray, got: np.ndarray, error: np.ndarray, match: Match
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the wrong elements, and each distance in ULP where both sides are finite."""
    a, b = floats.parts(expected), floats.parts(got)
    finite = np.isfinite(a) & np.isfinite(b)
    steps = np.where(finite, floats.ulps(a, b), 0)
    differs = (floats.bits(a) != floats.bits(b)) & ~(np.isnan(a) & np.isnan(b))
    if isinstance(match, Close):
        near = (error <= match.atol + match.rtol * np.abs(floats.wide(expected)))[:, None] | (steps == 0)
    else:
        near = steps <= (match.n if isinstance(match, Ulps) else 0)
    if match.signed_zeros:
        near = near & (steps > 0)
    return (differs & ~(finite & near)).any(axis=1), steps.max(axis=1)


def _wrong_others(expected: np.ndarray, got: np.ndarray, match: Match) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the wrong elements, and their errors, for types other than floats."""
    if expected.dtype.kind not in "iu":
        wrong = (as_bytes(expected) != as_bytes(got)).reshape(expected.size, -1).any(axis=1)
        return wrong, np.zeros(expected.size)
    error = floats.bits(np.maximum(expected, got) - np.minimum(expected, got)).astype(np.float64)
    return error > (match.atol if isinstance(match, Close) else 0), error


def difference(
    path: str, expected: np.ndarray, got: np.ndarray, match: Match, allowance: float = 0.0
) -> Difference:
    """Compare every element of two arrays of the same shape and dtype.

    `allowance` is the error that rounding may explain, on inputs for which the tolerance was not chosen.
    """
    shape = expected.shape
    diff = Difference(path, shape, expected.size)
    lows, highs, bins = np.array(shape), np.zeros(len(shape), np.int64), min(BINS, expected.size)
    histogram = np.zeros(bins, np.int64)

    def index(flat: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(flat, shape)))

    for start, (a, b) in floats.chunks(expected, got):
        if floats.is_float(a.dtype):
            with np.errstate(all="ignore"):
                error = np.abs(floats.wide(b) - floats.wide(a))
                wrong, steps = _wrong_floats(a, b, error, match)
                finite, tiny = np.isfinite(a) & np.isfinite(b), float(floats.info(a.dtype).smallest_normal)
                diff.flushed += int((wrong & (b == 0) & (a != 0) & (np.abs(floats.wide(a)) < tiny)).sum())
                excused = finite & (error > 0) & (error <= allowance)
            diff.max_ulps = max(diff.max_ulps, int(steps.max()))
            diff.not_finite += int((wrong & ~finite).sum())
            error[~finite] = 0
        else:
            wrong, error = _wrong_others(a, b, match)
            excused = (error > 0) & (error <= allowance)
        diff.mean_error += float((error / diff.size).sum())
        if error.max() > diff.max_error:
            diff.max_error, diff.worst = float(error.max()), index(start + int(error.argmax()))
        if not (indices := np.flatnonzero(wrong)).size:
            continue
        if not diff.wrong:
            first = indices[0]
            diff.first, diff.got, diff.expected = index(start + first), str(b[first]), str(a[first])
        diff.wrong += indices.size
        diff.beyond_allowance += int((wrong & ~excused).sum())
        histogram += np.bincount((start + indices) * bins // diff.size, minlength=bins)
        for axis, along in enumerate(np.unravel_index(start + indices, shape) if shape else ()):
            lows[axis], highs[axis] = min(lows[axis], along.min()), max(highs[axis], along.max())
    if diff.wrong:
        diff.box = tuple(zip(lows.tolist(), highs.tolist(), strict=True))
        diff.histogram = tuple(histogram.tolist())
    return diff


def wrong_elements(expected: np.ndarray, got: np.ndarray, match: Match) -> np.ndarray:
    """Return a mask of the elements of a flat array that are outside the tolerance."""
    if not floats.is_float(expected.dtype):
        return _wrong_others(expected, got, match)[0]
    with np.errstate(all="ignore"):
        return _wrong_floats(expected, got, np.abs(floats.wide(got) - floats.wide(expected)), match)[0]


def accepts(expected: np.ndarray, got: np.ndarray, match: Match) -> bool:
    """Whether every element is right. It stops at the first wrong chunk, and tries a short prefix first."""
    prefixes = [array.reshape(-1)[:_FIRST_LOOK] for array in (expected, got)]
    pairs = itertools.chain([prefixes], (pair for _, pair in floats.chunks(expected, got)))
    return not any(a.size and wrong_elements(a, b, match).any() for a, b in pairs)
