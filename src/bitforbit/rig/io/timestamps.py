"""Units of time, dates, and columns of times that rise: a trajectory's, or those of a folder's scans."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div
from bitforbit.rig.io.errors import option

UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_WORDS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us \N{GREEK SMALL LETTER MU}s usec micros microsecond microseconds",
    "ns": "ns nsec nsecs nanos nanosec nanosecond nanoseconds",
}
UNIT_OF_WORD = {word: unit for unit, names in _UNIT_WORDS.items() for word in names.split()}
_UNIX_S = (946_684_800, 4_102_444_800)  # The years 2000 to 2099.
_SHORTEST_STEP_S, _LONGEST_STEP_S = 2e-4, 60
COARSEST_S = 1e-3
DATE = re.compile(
    r"(?<!\d)((?:19|20)\d\d)([-/._]?)(\d\d)\2(\d\d)[-_T ](\d\d?)[-:_.]?(\d\d)[-:_.]?(\d\d)"
    r"(?:([-_:.,])(?P<fraction>\d{1,9}))?(?!\d)(?: ?(?P<zone>Z|UTC|[+-]\d\d:?\d\d))?",
    re.ASCII,
)


def words(name: str) -> list[str]:
    """Split a column's name into lower-case words: `timeStamp [ns]` gives time, stamp and ns."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]).casefold())


def unit_in(name: str) -> str | None:
    return next((UNIT_OF_WORD[word] for word in words(name) if word in UNIT_OF_WORD), None)


def unix_unit(low: float, high: float) -> str | None:
    """Return the unit in which both are Unix times of this century, if there is one."""
    return next((u for u, per in UNITS.items() if _UNIX_S[0] <= low / per <= high / per < _UNIX_S[1]), None)


def in_seconds(values: np.ndarray, unit: str) -> np.ndarray:
    if values.dtype.kind == "f" or values.dtype.itemsize < 8:
        return values.astype(np.float64, copy=False) / UNITS[unit]
    whole, part = np.divmod(values, UNITS[unit])  # Nanoseconds since 1970 do not fit a float64.
    return whole + part / UNITS[unit]


def date_seconds(text: str, utc_offset_h: float) -> Decimal | None:
    """Convert a date with the year first to Unix time, or return None. The offset is for dates without a
    zone.
    """
    if not (match := DATE.fullmatch(text)):
        return None
    year, _, month, day, hour, minute, second, mark, digits, zone = match.groups()
    try:
        moment = datetime(int(year), int(month), int(day), int(hour), int(minute), int(second), tzinfo=UTC)
    except ValueError:
        return None
    ahead_s = 0 if zone else round(3600 * utc_offset_h)
    if zone and zone[0] in "+-":
        ahead_s = int(f"{zone[0]}1") * (3600 * int(zone[1:3]) + 60 * int(zone[-2:]))
    if digits and mark == "-" and len(digits) == 4:  # A zone, or a tenth of a millisecond?
        return None
    if digits and mark not in ".,":  # A field of its own counts milliseconds, and may lack leading zeros.
        digits = digits.zfill(ceil_div(len(digits), 3) * 3)
    return int(moment.timestamp()) - ahead_s + Decimal(f"0.{digits or 0}")


class Stamps(NamedTuple):
    seconds: np.ndarray
    unit: str
    reason: str


def from_dates(values: Sequence[Decimal], zoned: bool, utc_offset_h: float) -> Stamps:
    reason = "dates with a zone" if zoned else f"dates without a zone, taken as UTC{utc_offset_h:+g}"
    return Stamps(np.array([float(value) for value in values]), "s", reason)


def from_numbers(
    values: Sequence[Decimal], where: str, unit: str | None, keyword: str, column: str = ""
) -> Stamps:
    """Convert times to seconds, inferring the unit unless the option `keyword` gave it."""
    floats = np.array(values, np.float64)
    if not np.abs(floats).max() < 1e21:
        raise Error(f"{where}: a time is {max(values, key=abs):.3g}, too large for any unit. Correct it.")
    steps = np.abs(np.diff(floats))
    step = float(np.median(steps[steps > 0])) if steps.any() else 0.0
    unix = unix_unit(floats.min(), floats.max())
    if unit:
        reason = "the unit was given"
    elif unit := unit_in(column):
        reason = "the column's name gives the unit"
    elif unix and step <= _LONGEST_STEP_S * UNITS[unix]:
        unit, reason = unix, "they are Unix times in this unit"
    elif 0 < step < _SHORTEST_STEP_S:
        raise Error(
            f"{where}: the times start at {floats[0]:.15g} and lie {step:.3g} apart, as a spreadsheet's days "
            f"do. Save them as seconds, or if they are, give s with {option(keyword)}."
        )
    elif step < 2 and (floats % 1).any() and np.abs(floats).max() < _UNIX_S[1]:
        unit, reason = "s", f"they lie {step:.3g} apart, which is too little for another unit"
    else:
        raise Error(
            f"{where}: the times start at {floats[0]:.15g} and lie {step:.6g} apart, which does not tell "
            f"their unit. Give s, ms, us or ns with {option(keyword)}."
        )
    if np.abs(floats).max() > 1e11 * UNITS[unit]:
        raise Error(
            f"{where}: the times reach {np.abs(floats).max():.3g}, which is too much for the unit {unit}. "
            f"Give the right one with {option(keyword)}."
        )
    return Stamps(np.array([float(value / UNITS[unit]) for value in values]), unit, reason)
