"""The rig's study as tables, as JSON and as a page."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from bitforbit.report import Facts, Page, Picture, Section, Table, Text, figure, png
from bitforbit.studies import aims
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.harness.study import label, place
from bitforbit.studies.rig import duelling, targets
from bitforbit.studies.rig import workloads as works
from bitforbit.studies.rig.results import Findings


def _sameness(found: Findings) -> Table:
    columns = list(dict.fromkeys(name for each in found.sameness.values() for name in each))
    rows = [(who, *map(each.get, columns)) for who, each in found.sameness.items()]
    return Table(["Ours on", *columns], rows, "The audit: our solver against its reference, bit for bit")


def _counts(found: Findings) -> Table:
    rows = [
        (label(each.solver, each.device), count.what, count.calls, count.rows, count.bytes, count.seconds)
        for each in found.diagnostics
        for count in each.counts
    ]
    points = ", ".join({f"{each.points:,}" for each in found.diagnostics})
    header = ["Solver", "Work", "Calls", "Rows", "Bytes", "Seconds, watched"]
    return Table(header, rows, f"The census, at {points} points")


def _checks(found: Findings) -> Table:
    rows = [
        (label(each.solver, each.device), name, verdict.status, verdict.summary)
        for each in found.diagnostics
        for name, verdict in each.checks.items()
    ]
    return Table(["Solver", "Check", "Status", "Detail"], rows, "The census's checks")


def _laps(found: Findings) -> Table:
    rows = [
        (
            label(each.solver, each.device), each.points, each.wall_s, len(each.samples_s),
            each.our_lead and str(each.our_lead), str(each.miss), " ".join(each.digests),
        )
        for each in found.laps
    ]  # fmt: skip
    header = ["Solver", "Points", "Seconds", "Rounds", "Our lead", "From the truth", "Digest"]
    return Table(header, rows, "A moving rig with a clock offset")


def _duels(found: Findings) -> Table:
    rows: list[tuple[object, ...]] = []
    for each in found.duels:
        ours, rival = each.ours, each.rival
        if each.judged:
            rows.append(
                (each.work, works.OURS, 1e3 * ours.wall_s, None, str(ours.miss), ours.answers, ours.setting)
            )
        who = f"{works.SMALL_GICP}, {'within' if each.within else 'never within'} {each.bound}"
        setting = f"{rival.setting}; the best of {each.settings}"
        rows.append(
            (each.work, who, 1e3 * rival.wall_s, str(each.our_lead), str(rival.miss), rival.answers, setting)
        )
    header = ["Pair", "Solver", "ms", "Our lead", "Worst error", f"Answers in {duelling.REPEATS}", "Setting"]
    return Table(header, rows, "Static pairs from a near guess, on the CPU, preprocessing included")


def _sizes(found: Findings) -> Table:
    rows = [
        (
            place(each.device), each.points, each.wall_s, 1e9 * each.wall_s / each.points,
            *(held and held / 1e6 for held in (each.input_bytes, each.host_bytes, each.device_bytes)),
            each.bytes_a_point, str(each.miss),
        )
        for each in found.sizes
    ]  # fmt: skip
    header = [
        "On", "Points a cloud", "Seconds", "ns a target point", "Input MB", "Extra MB", "GPU MB",
        "Bytes a point", "From the truth",
    ]  # fmt: skip
    return Table(header, rows, "Ours on an ever longer drive")


def _targets(found: Findings) -> Table:
    return aims.table(targets.judged(found))


def tables(found: Findings) -> list[Table]:
    """The targets come last."""
    made = (each(found) for each in (_sameness, _counts, _checks, _laps, _duels, _sizes, _targets))
    return [each for each in made if each.rows]


def _pictures(found: Findings) -> list[Picture]:
    if not found.sizes:
        return []
    with figure() as drawn:
        time, memory = drawn.subplots(1, 2)
        for device in found.devices:
            own = [each for each in found.sizes if each.device == device]
            millions = [each.points / 1e6 for each in own]
            time.plot(millions, [each.wall_s for each in own], "o-", label=place(device))
            memory.plot(millions, [each.bytes_a_point for each in own], "o-")
        time.set(xlabel="million points a cloud", ylabel="seconds", xlim=(0, None), ylim=(0, None))
        memory.axhline(0, linewidth=0)  # A level line would otherwise lie on the upper edge.
        memory.set(xlabel="million points a cloud", ylabel="bytes a point", xlim=(0, None), ylim=(0, None))
        time.legend()
        return [Picture(png(drawn), "Our time and peak memory on an ever longer drive.")]


def facts(found: Findings) -> dict[str, str]:
    real = any(not each.work.startswith("synthetic") for each in found.duels)
    return found.facts(f"the car's scans are from {works.CAR_CREDIT}" * real)


def printed(found: Findings) -> list[Facts | Table]:
    return [Facts(facts(found)), *tables(found)]


def summary(found: Findings) -> dict[str, Any]:
    return {
        **found.plain(),
        "targets": list(map(asdict, targets.judged(found))),
        **{name: list(map(asdict, getattr(found, name))) for name in ("diagnostics", "laps", "duels")},
        "sizes": [asdict(each) | {"bytes_a_point": each.bytes_a_point} for each in found.sizes],
    }


def save(found: Findings, folder: Path, overwrite: bool) -> None:
    *results, judged = tables(found)
    sections = [
        Section("Summary", [*map(Text, found.failures), judged]),
        Section("Setting", [Facts(facts(found))]),
        Section("Results", [*results, *_pictures(found)]),
    ]
    page = Page("The rig's study", keeping.verdict(found.ok), {}, sections)
    keeping.save("rig", page, summary(found), found.reports, folder, overwrite)
