"""The fuser's targets, each beside what was measured.

A target is judged only on its own terms. With a rival missing or at another size, it is "not run".
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from bitforbit.studies.aims import Target, settled, without
from bitforbit.studies.fuse import compiling
from bitforbit.studies.fuse import workloads as works
from bitforbit.studies.fuse.results import Findings
from bitforbit.studies.fuse.workloads import INDUCTOR, ISONEUTRAL, NUMPY, OURS, XLA, Work, sized
from bitforbit.studies.harness.study import place

_GROUPS, _LONGEST = 30, 10
_MAX_GROWTH = 1.5  # "About linear": a pass takes at most so many times as long as in any shorter program.


def _lead(found: Findings, work: Work, where: str, rivals: Sequence[str], least: float) -> Target:
    names = f"the fastest of {', '.join(rivals)}" if len(rivals) > 1 else rivals[0]
    target = Target(f"{work.program.name}, {sized(work.shape)}", where, f"{least:g}x {names}")
    laps = found.laps_on(work, where)
    leads = {name: lead for name in rivals if name in laps and (lead := laps[name].our_lead)}
    if not leads:
        return target
    name, lead = min(leads.items(), key=lambda each: each[1].value)
    right = laps[OURS].agrees
    text = f"{lead} {name}" + ("" if right else ", but wrong")
    return settled(target, lead.value, text, right and lead.value >= least, without(rivals, list(leads)))


def _groups(found: Findings, manner: str) -> Target:
    rivals = "NNC", "Inductor"
    target = Target(f"{_GROUPS} groups, as a {manner}", "GPU", f"ahead of {' and '.join(rivals)}")
    if not (timed := next((each for each in found.groups if each.device != "cpu"), None)):
        return target
    leads = {
        name: lead
        for name, total in timed.totals.items()
        if name in rivals and (lead := total.graph_speedup if manner == "graph" else total.stream_speedup)
    }
    if not leads:
        return target
    whole = [name for name in leads if timed.totals[name].groups == _GROUPS == len(timed.groups)]
    lack = without(rivals, list(leads)) or ("" if whole == list(leads) else f"not on {_GROUPS} groups")
    text = ", ".join(f"{lead:.3g}x {name}" for name, lead in leads.items())
    return settled(target, min(leads.values()), text, timed.ok and min(leads.values()) > 1, lack)


def _compiling(found: Findings, program: str, where: str, most_s: float) -> Target:
    groups = program == compiling.GROUPS
    target = Target(f"compiling {f'{_GROUPS} groups' if groups else program}", where, f"{most_s:g} s")
    for each in found.compiled(program, where):
        lack = f"not on {_GROUPS} groups" if groups and each.count != _GROUPS else ""
        return settled(target, each.seconds, f"{each.seconds:.3g} s", each.seconds <= most_s, lack)
    return target


def _growth(found: Findings, where: str) -> Target:
    target = Target(f"compiling up to {_LONGEST} passes", where, f"{_MAX_GROWTH:g}x the time a pass")
    seconds = dict(sorted((each.count, each.seconds) for each in found.compiled(compiling.LONGER, where)))
    if len(seconds) < 2:
        return target
    each_pass = [total / count for count, total in seconds.items()]
    growth = max(longer / shorter for shorter, longer in itertools.combinations(each_pass, 2))
    text = f"{growth:.3g}x: " + ", ".join(f"{count} in {total:.3g} s" for count, total in seconds.items())
    lack = "" if _LONGEST in seconds else f"without {_LONGEST} passes"
    return settled(target, growth, text, growth <= _MAX_GROWTH, lack)


def _call(found: Findings, where: str, most_s: float) -> Target:
    target = Target(f"a warm call, {sized(works.SMALL)}", where, f"{most_s * 1e6:g} us")
    laps = {each.program.name: found.laps_on(each, where).get(OURS) for each in works.CALLS.works}
    if not (times_s := {name: lap.wall_s for name, lap in laps.items() if lap}):
        return target
    text = ", ".join(f"{name} {seconds * 1e6:.3g} us" for name, seconds in times_s.items())
    slowest_s = max(times_s.values())
    return settled(target, slowest_s, text, slowest_s <= most_s, without(list(laps), list(times_s)))


def _memory(found: Findings, where: str) -> Target:
    """A call's peak would miss temporaries that are kept from call to call, so the plan counts too."""
    work = Work(ISONEUTRAL, works.MILLION)
    field_bytes = 8 * math.prod(work.shape)
    target = Target("memory of the whole function", where, f"under half a field, {field_bytes / 2e6:.3g} MB")
    lap = found.laps_on(work, where).get(OURS)
    planned = [each for each in found.layouts if (each.work, place(each.device)) == (work.title, where)]
    if not lap or lap.extra_bytes is None or not planned:
        return target
    text = f"{lap.extra_bytes / 1e6:.3g} MB in a call, {planned[0].temporary_bytes / 1e6:.3g} MB planned"
    most = max(lap.extra_bytes, planned[0].temporary_bytes)
    # A temporary over the inner box alone is a little smaller than a field, and full-size all the same.
    return settled(target, most, text, most < field_bytes / 2)


def judged(found: Findings) -> Iterator[Target]:
    for where, rivals, least in ("GPU", (XLA, INDUCTOR), 7), ("CPU", (NUMPY, XLA, INDUCTOR), 3):
        for shape in works.MILLION, works.FOUR_MILLION:
            yield _lead(found, Work(ISONEUTRAL, shape), where, rivals, least)
    yield from (_groups(found, manner) for manner in ("graph", "stream"))
    yield from (_lead(found, each, "CPU", (NUMPY,), 3) for each in works.STEPS)
    for where in map(place, found.devices):
        yield _compiling(found, compiling.WHOLE, where, 5)
        yield _compiling(found, compiling.GROUPS, where, 4)
        yield _growth(found, where)
        yield _call(found, where, 20e-6)
        yield _memory(found, where)
