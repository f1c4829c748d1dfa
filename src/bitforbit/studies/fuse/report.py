"""The fuser's study as tables, as JSON and as a page."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from bitforbit.report import COLOURS, Facts, Page, Picture, Section, Table, Text, figure, png
from bitforbit.studies import aims
from bitforbit.studies.fuse import targets
from bitforbit.studies.fuse.results import Findings
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.harness.study import label, place


def _scaled(value: float | None, unit: float) -> float | None:
    return None if value is None else value / unit


def _speed(found: Findings) -> Table:
    header = [
        "Work",
        "Contender",
        "ms",
        "Rounds",
        "Our lead (99%)",
        "Extra MB",
        "NumPy's bits",
        "Within our bound",
        "Max error",
    ]
    rows = [
        (
            each.work, label(each.contender, each.device), each.wall_s * 1e3, len(each.samples_s),
            each.our_lead and str(each.our_lead), _scaled(each.extra_bytes, 1e6),
            each.same_bits, each.agrees, each.max_error or None,
        )
        for each in found.laps
    ]  # fmt: skip
    return Table(header, rows, "One warm call, and its result beside NumPy's")


def _layouts(found: Findings) -> Table:
    rows = [
        (each.work, place(each.device), each.kernels, each.bytes_moved / 1e6, each.temporary_bytes / 1e6)
        for each in found.layouts
    ]
    return Table(["Work", "On", "Kernels", "MB moved", "MB of temporaries"], rows, "What the fuser made")


def _sameness(found: Findings) -> Table:
    checks = list(next(iter(found.sameness.values()), ()))
    rows = [(who, *statuses.values()) for who, statuses in found.sameness.items()]
    return Table(["Contender", *checks], rows, "All four programs against the interpreter, bit for bit")


def _compilations(found: Findings) -> Table:
    rows = [
        (each.program, each.count, place(each.device), each.seconds, each.kernels, each.operations)
        for each in found.compilations
    ]
    header = ["Program", "Count", "On", "Seconds", "Distinct kernels", "Their operations"]
    return Table(header, rows, "Compiling, from an empty cache")


def _groups(found: Findings) -> Table:
    header = ["Contender", "Groups", "Stream us", "Graph us", "Our lead: stream", "graph", "Eager's bits"]
    rows = [
        (
            label(name, timed.device), each.groups, each.stream_s * 1e6, _scaled(each.graph_s, 1e-6),
            each.stream_speedup, each.graph_speedup, each.equal_bits,
        )
        for timed in found.groups
        for name, each in timed.totals.items()
    ]  # fmt: skip
    return Table(header, rows, "The TorchScript groups in total")


def _targets(found: Findings) -> Table:
    return aims.table(targets.judged(found))


def tables(found: Findings) -> list[Table]:
    """The targets come last."""
    made = (each(found) for each in (_sameness, _speed, _layouts, _groups, _compilations, _targets))
    return [each for each in made if each.rows]


def _pictures(found: Findings) -> list[Picture]:
    leads = [(each, each.our_lead) for each in found.laps if each.our_lead]
    if not leads:
        return []
    names = list(dict.fromkeys(lap.contender for lap, _ in leads))
    with figure(height_in=0.8 + 0.2 * len(leads)) as drawn:
        axes = drawn.subplots()
        for row, (lap, lead) in enumerate(leads):
            colour = COLOURS[names.index(lap.contender)]
            axes.plot([lead.low, lead.high], [row, row], color=colour)
            axes.plot(lead.value, row, "o", color=colour)
        axes.axvline(1, color=COLOURS[-1], linewidth=0.6)
        axes.set_yticks(
            range(len(leads)), [f"{lap.work}: {label(lap.contender, lap.device)}" for lap, _ in leads]
        )
        axes.set(xscale="log", xlabel="The rival's time over ours", ylim=(len(leads) - 0.5, -0.5))
        return [Picture(png(drawn), "Our lead over each rival, with its 99% interval.")]


def printed(found: Findings) -> list[Facts | Table]:
    return [Facts(found.facts()), *tables(found)]


def summary(found: Findings) -> dict[str, Any]:
    return {
        **found.plain(),
        "targets": list(map(asdict, targets.judged(found))),
        **{name: list(map(asdict, getattr(found, name))) for name in ("laps", "layouts", "compilations")},
        "groups": [each.summary() for each in found.groups],
    }


def save(found: Findings, folder: Path, overwrite: bool) -> None:
    *results, judged = tables(found)
    sections = [
        Section("Summary", [*map(Text, found.failures), judged, *_pictures(found)]),
        Section("Setting", [Facts(found.facts())]),
        Section("Results", results),
    ]
    page = Page("The fuser's study", keeping.verdict(found.ok), {}, sections)
    keeping.save("fuse", page, summary(found), found.reports, folder, overwrite)
