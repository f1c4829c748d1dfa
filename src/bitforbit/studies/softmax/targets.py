"""The softmax engine's targets, each beside what was measured and the distance from one read and one write.

A target is judged only on its own terms. With a rival missing or at other sizes, it is "not run".
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from bitforbit.studies.aims import Target, settled, without
from bitforbit.studies.softmax import peaks
from bitforbit.studies.softmax import ratios as leads
from bitforbit.studies.softmax import speed as racing
from bitforbit.studies.softmax.baselines.variants import VARIANTS
from bitforbit.studies.softmax.results import COPY, INDUCTOR, OURS, PYTORCH, Peak, Race, Study
from bitforbit.studies.softmax.workloads import COLUMNS, FULL, PLAIN, RMS, ROWS

_OURS, _COPY = leads.fastest([OURS]), leads.fastest([COPY])
_OTHER_SIZES = "not at the target's sizes"

Judge = Callable[[Target, list[Race]], Target]


def _right(races: Sequence[Race]) -> bool:
    return all(lap.right for race in races for lap in race.laps if lap.contender == OURS)


def _beside(text: str, races: Sequence[Race]) -> str:
    distance = leads.ratio(races, _OURS, _COPY)
    return (
        text
        + ("" if _right(races) else ", but wrong")
        + (f"; {distance.value:.3g}x {COPY}" if distance else "")
    )


def _everywhere(races: Sequence[Race], names: Sequence[str]) -> list[str]:
    return [name for name in names if all(map(leads.fastest([name]), races))]


def _lead(operator: str, rivals: Sequence[str], least: float) -> Judge:
    def judge(target: Target, races: list[Race]) -> Target:
        races = [each for each in races if each.work.operator == operator]
        if not (lead := leads.ratio(races, leads.fastest(rivals), _OURS)):
            return target
        whole = {(each.work.rows, each.work.columns) for each in races} == {(rows, COLUMNS) for rows in ROWS}
        lack = without(rivals, _everywhere(races, rivals)) or ("" if whole else _OTHER_SIZES)
        return settled(
            target, lead.value, _beside(str(lead), races), _right(races) and lead.value >= least, lack
        )

    return judge


def _sweep(target: Target, races: list[Race]) -> Target:
    rivals = PYTORCH, INDUCTOR
    found = {race: lead for race in races if (lead := leads.ratio([race], leads.fastest(rivals), _OURS))}
    if not found:
        return target
    worst = min(found, key=lambda race: found[race].value)
    value, behind = found[worst].value, sum(each.value < 0.95 for each in found.values())
    timed = {(each.work.rows, each.work.columns, each.work.dtype) for each in found}
    wanted = {(r, c, d) for r in FULL.swept_rows for c in FULL.swept_columns for d in racing.SWEPT_TYPES}
    lack = without(rivals, _everywhere(races, rivals)) or ("" if timed >= wanted else _OTHER_SIZES)
    text = _beside(f"under it on {behind} of {len(found)}; least {value:.3g}x, on {worst.work}", [worst])
    return settled(target, value, text, _right(races) and not behind, lack)


def _host(target: Target, races: list[Race]) -> Target:
    if not (ours := _OURS(races[0])):
        return target
    seconds, lack = leads.median_s(ours), without([PYTORCH], _everywhere(races, [PYTORCH]))
    text = _beside(f"{seconds * 1e6:.3g} us", races[:1])
    return settled(target, seconds, text, ours.right and seconds <= 15e-6, lack)


def _memory(target: Target, found: dict[str, Peak]) -> Target:
    """Half, since a copy of the input may measure a little less than the input."""
    worst = max(found.values(), key=lambda each: each.extra_bytes / each.input_bytes)
    share = worst.extra_bytes / worst.input_bytes
    text = f"at most {worst.extra_bytes / 1e6:.3g} MB beside an input of {worst.input_bytes / 1e6:.3g} MB"
    return settled(target, share, text, share < 0.5, without(peaks.CALLS, list(found)))


def judged(study: Study) -> Iterator[Target]:
    """Once for each machine that measured it."""
    speeds: list[tuple[str, str, str, str, Judge]] = [
        ("softmax", "1.7x Inductor", racing.SPEED, "GPU", _lead(PLAIN, [INDUCTOR], 1.7)),
        ("rms_softmax", "1.6x the best variant", racing.ROUNDS, "GPU", _lead(RMS, list(VARIANTS), 1.6)),
        ("softmax", "1.2x PyTorch", racing.CPU, "CPU", _lead(PLAIN, [PYTORCH], 1.2)),
        ("softmax at other sizes", "0.95x the faster rival", racing.SWEEP, "GPU", _sweep),
        ("host time of a call", "15 us", racing.SPEED, "host", _host),
    ]
    for what, wanted, part, clock, judge in speeds:
        target, raced = Target(what, "CPU" if clock == "CPU" else "GPU", wanted), study.races(part, clock)
        yield from [judge(replace(target, where=where), races) for where, races in raced.items()] or [target]
    for place in "CPU", "GPU":
        target = Target("memory beyond the result", place, "under half the input")
        found: dict[str, dict[str, Peak]] = {}
        for run in sorted(study.runs, key=lambda each: each.started):
            for peak in (each for each in run.peaks if each.place == place):
                found.setdefault(run.hardware(place), {})[peak.call] = peak
        yield from [_memory(replace(target, where=where), own) for where, own in found.items()] or [target]
