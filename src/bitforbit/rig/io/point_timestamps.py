"""Converts the points' times in some scans to seconds on one clock, or says which option is needed."""

from typing import NamedTuple

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.io import timestamps
from bitforbit.rig.io.errors import listed, option
from bitforbit.rig.io.options import CloudOptions
from bitforbit.rig.io.scan import Scan

# Units lie a factor of 1,000 apart, so at most one of them makes a scan last as long as a sweep does.
SWEEP_S = (0.012, 1.2)
LONGEST_FILE_S = 3600
_SAME_CLOCK_S = 1.5
UNCORRECTED = "{}: all points of a scan share one time, so motion during a sweep is not corrected."


class Timing(NamedTuple):
    seconds: list[np.ndarray]  # for each scan; NaN for a point that has no time
    field: str | None
    unit: str | None
    base: str
    reason: str
    note: str | None = None


class _Ranges(NamedTuple):
    """The range of a time field in each scan, and the scans' own times."""

    field: str
    lows: np.ndarray
    highs: np.ndarray
    stamps: np.ndarray | None
    where: str


class MissingTimes(Error):
    """The cloud has no times at all. A caller that can do without them may go on."""


def _stamps_remedy(scans: list[Scan]) -> str:
    if scans[0].format.startswith(("PointCloud2", "Livox")):
        return f"Take the times at which the bag recorded them with {option('recorded_time')}"
    if len(scans) == 1:
        return f"Give the scan's time with {option('scan_time_s')}"
    return f"Name the scans by their times, or list those with {option('times_file')}"


def timing(scans: list[Scan], where: str, options: CloudOptions) -> Timing:
    first = scans[0]
    for scan in scans:
        if scan.time_fields != first.time_fields:
            raise Error(
                f"The time field of {first.name} is {listed(first.time_fields)}, and that of {scan.name} is "
                f"{listed(scan.time_fields)}. Give one sensor's scans, all saved alike."
            )
    if len(first.time_fields) > 1:
        raise Error(
            f"{where}: each of {listed(first.time_fields)} could hold the times. Choose with "
            f"{option('time_field')}."
        )
    stamps = None if first.stamp_s is None else np.array([scan.stamp_s for scan in scans])
    if not first.time_fields:
        return _scan_times(scans, stamps, where, f"no field among {listed(first.fields)} is taken for times")
    field = first.time_fields[0]
    stored = _raw_times(scans)
    timed = np.array([index for index, values in enumerate(stored) if not np.isnan(values).all()], int)
    if not len(timed):
        return _scan_times(scans, stamps, where, f"{field} holds no numbers")
    lows, highs = (np.array([float(end(stored[index])) for index in timed]) for end in (np.nanmin, np.nanmax))
    constant, unix = (lows == highs).all(), timestamps.unix_unit(lows.min(), highs.max())
    if constant and options.time_base != "absolute" and (stamps is not None or not (unix or np.ptp(lows))):
        return _scan_times(scans, stamps, where, f"{field} is the same for all points of a scan")
    timed_stamps = None if stamps is None else stamps[timed]
    ranges = _Ranges(field, lows, highs, timed_stamps, where)
    unit, why_unit = _infer_unit(ranges, stored[0].dtype, options)
    ticks = timestamps.UNITS[unit]
    _check_precision(field, stored, max(-lows.min(), highs.max()), unit, where, options)
    base, why_base = _infer_base(ranges._replace(lows=lows / ticks, highs=highs / ticks), scans, options)
    seconds = [
        _absolute(values, unit, base, scan.stamp_s) for values, scan in zip(stored, scans, strict=True)
    ]
    note = UNCORRECTED.format(where) if constant else None
    return Timing(seconds, field, unit, base, f"{why_unit}; {why_base}", note)


def _raw_times(scans: list[Scan]) -> list[np.ndarray]:
    """Return the stored times, with NaN where drivers leave them unset: infinities, and zeros among Unix
    times.
    """
    cleaned = []
    for scan in scans:
        assert scan.times is not None
        values = scan.times
        with np.errstate(invalid="ignore"):
            unset, zeros = ~np.isfinite(values), values == 0
        if zeros.any() and len(rest := values[~unset & ~zeros]):
            unit = timestamps.unix_unit(float(rest.min()), float(rest.max()))
            unset |= zeros & bool(unit and rest.max() - rest.min() < rest.min() / 1e4)
        cleaned.append(np.where(unset, np.nan, values) if unset.any() else values)
    return cleaned


def _scan_times(scans: list[Scan], stamps: np.ndarray | None, where: str, cause: str) -> Timing:
    if stamps is None:
        raise MissingTimes(
            f"{where} has no times: {cause}, and the scans have none of their own. {_stamps_remedy(scans)}, "
            f"or name the field with {option('time_field')}."
        )
    seconds = [np.full(len(scan.points), stamp) for scan, stamp in zip(scans, stamps, strict=True)]
    return Timing(seconds, None, None, "scan", f"{cause}, so each has its scan's", UNCORRECTED.format(where))


def _infer_unit(ranges: _Ranges, dtype: np.dtype, options: CloudOptions) -> tuple[str, str]:
    field, lows, highs, stamps, where = ranges
    if options.time_unit:
        return options.time_unit, "the unit was given"
    if unit := timestamps.unit_in(field):
        return unit, "the field's name gives the unit"
    spans = (highs - lows)[highs > lows]
    span = float(np.median(spans)) if len(spans) else 0.0
    unit = timestamps.unix_unit(lows.min(), highs.max())
    # A clock that counts from power-on passes through the same numbers, but a sweep then seems to take days.
    if unit and span <= (LONGEST_FILE_S if len(lows) == 1 else 10) * timestamps.UNITS[unit]:
        return unit, "they are Unix times in this unit"
    if (lows == 0).all() and (highs == 1).all():
        raise Error(
            f"{where}: {field} runs from 0 to 1, as a share of the sweep does. Multiply it by the sweep's "
            f"length, or if it is in seconds, give s with {option('time_unit')}."
        )
    shortest, longest = SWEEP_S
    if stamps is not None and len(stamps) > 1 and (steps := np.diff(np.sort(stamps))).any():
        interval = float(np.median(steps[steps > 0])) / options.every
        shortest, longest = min(shortest, interval / 50), 2.5 * interval
    elif dtype == np.uint32 and field in ("t", "offset_time") and shortest <= span / 1e9 <= longest:
        return "ns", f"Ouster and Livox store {field} so, and a scan then lasts {span / 1e9:.3g} s"
    elif len(lows) == 1:  # It may be a whole recording.
        longest = LONGEST_FILE_S
    plausible = [
        unit
        for unit, ticks in timestamps.UNITS.items()
        if shortest <= span / ticks <= longest and (ticks > 1 or dtype.kind == "f")
    ]
    if len(plausible) == 1:
        (unit,) = plausible
        return unit, f"only in this unit is a scan's length, {span / timestamps.UNITS[unit]:.3g} s, plausible"
    raise Error(
        f"{where}: {field} runs from {lows[0]:.15g} to {highs[0]:.15g} in a scan, which does not tell its "
        f"unit. Give {' or '.join(plausible or timestamps.UNITS)} with {option('time_unit')}."
    )


def _check_precision(
    field: str, stored: list[np.ndarray], largest: float, unit: str, where: str, options: CloudOptions
) -> None:
    ticks, dtype = timestamps.UNITS[unit], stored[0].dtype
    if largest > 1e11 * ticks:
        raise Error(
            f"{where}: {field} reaches {largest:.3g}, which is too much for the unit {unit}. Give the right "
            f"one with {option('time_unit')}."
        )
    step = 0.0
    if dtype.kind == "f":
        step = float(np.spacing(dtype.type(min(largest, float(np.finfo(dtype).max) / 2)))) / ticks
    if step > timestamps.COARSEST_S:
        loss = f"is {dtype}, which holds such times to {step:.3g} s"
    elif (
        not options.time_unit and largest > 1e8 * ticks and not any((raw % ticks > 0).any() for raw in stored)
    ):
        loss = "holds whole seconds only"
    else:
        return
    raise Error(
        f"{where}: {field} {loss}. Export it again in float64 with all its digits, or use the scans' own "
        f"times by giving none for {option('time_field')}."
    )


def _infer_base(ranges: _Ranges, scans: list[Scan], options: CloudOptions) -> tuple[str, str]:
    field, lows, highs, stamps, where = ranges
    span = float(np.median(highs - lows))
    near_zero = max(-lows.min(), highs.max()) <= 2 * float((highs - lows).max()) + 0.2
    if options.time_base:
        if stamps is None and options.time_base != "absolute":
            raise Error(
                f"{where}: the scans have no times for {field} to count from. {_stamps_remedy(scans)}."
            )
        return options.time_base, "the base was given"
    if stamps is None:
        restarts = len(lows) > 1 and np.median(np.abs(np.diff(lows))) <= span / 2
        if restarts or (near_zero and len(lows) == 1 and span <= SWEEP_S[1]):
            raise Error(
                f"{where}: {field} runs from {lows[0]:.6g} to {highs[0]:.6g} s, so it seems to count from "
                f"its scan's time, which is unknown. {_stamps_remedy(scans)}, or give absolute for "
                f"{option('time_base')}."
            )
        return "absolute", "there is no scan time for them to count from"
    distance = np.maximum(np.maximum(lows - stamps, stamps - highs), 0)
    if len(lows) > 1 and np.ptp(stamps) > 0:
        advances = np.median(np.abs(np.diff(lows - stamps))) < np.median(np.abs(np.diff(lows)))
    else:
        advances = not near_zero or (abs(stamps[0]) > 0 and distance[0] < span / 2 and lows[0] > span / 2)
    if advances and np.median(distance) <= _SAME_CLOCK_S:
        return "absolute", "they agree with the scans' own times"
    if near_zero and not advances:
        return "scan", "they start again near 0 in each scan, so they count from its time"
    hours = (stamps[0] - lows[0]) / 3600
    if 0 < abs(zone := round(4 * hours) / 4) <= 14 and abs(hours - zone) * 3600 <= _SAME_CLOCK_S:
        raise Error(
            f"{where}: the scans' own times lie {zone:+g} hours from {field}. If they are local dates, give "
            f"{zone + options.utc_offset_h:g} with {option('utc_offset_h')}; or give absolute with "
            f"{option('time_base')}."
        )
    raise Error(
        f"{where}: {field} starts at {lows[0]:.6f} s in a scan whose own time is {stamps[0]:.6f} s, so they "
        f"are on different clocks. With {option('time_base')}, give absolute to keep the points' clock, or "
        "first or last to put that point of each scan at the scan's time."
    )


def _absolute(values: np.ndarray, unit: str, base: str, stamp_s: float | None) -> np.ndarray:
    seconds = timestamps.in_seconds(values, unit)
    if base == "absolute" or stamp_s is None or np.isnan(seconds).all():
        return seconds
    if base != "scan":
        seconds = seconds - (np.nanmin if base == "first" else np.nanmax)(seconds)
    return seconds + stamp_s
