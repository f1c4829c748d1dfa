"""The tables and the plot of the rig's study."""

from collections.abc import Iterator

from bitforbit.report import Block, Picture, figure, png
from bitforbit.studies.harness.report import Report, megabytes, plain, report_on, table, text
from bitforbit.studies.harness.study import OURS, device_kind, label
from bitforbit.studies.rig import corpus, verdicts
from bitforbit.studies.rig.results import Comparison, RigStudy
from bitforbit.studies.rig.speed import REPEATS
from bitforbit.studies.rig.workloads import CAR_CREDIT, SMALL_GICP


def _sides(pair: Comparison) -> Iterator[dict[str, object]]:
    name = f"{SMALL_GICP}, {'within' if pair.within else 'never within'} {pair.bound}"
    theirs = name, pair.baseline, pair.speedup, f"; the best of {pair.settings}"
    for solver, side, ratio, search in [(OURS, pair.ours, None, ""), theirs][not pair.equal_accuracy :]:
        yield {
            "Pair": pair.workload, "Solver": solver, "ms": 1e3 * side.wall_s,
            "Its time over ours": text(ratio), "Worst error": str(side.deviation),
            f"Answers in {REPEATS}": side.answers, "Setting": side.setting + search,
        }  # fmt: skip


def _tables(study: RigStudy) -> Iterator[Block]:
    censuses = {label(census.solver, census.device): census for census in study.diagnostics}
    yield table(f"The census, at {study.sizes.census_points:,} points", ({
        "Solver": solver, "Work": count.what, "Calls": count.calls, "Rows": count.rows, "Bytes": count.bytes,
        "Seconds, watched": count.seconds,
    } for solver, census in censuses.items() for count in census.counts))  # fmt: skip
    yield table("The census's checks", (
        {"Solver": solver, "Check": name, "Status": verdict.status, "Detail": verdict.summary}
        for solver, census in censuses.items() for name, verdict in census.checks.items()
    ))  # fmt: skip
    yield table("A moving rig with a clock offset", ({
        "Solver": label(row.implementation, row.device), "Points": row.points, "Seconds": row.wall_s,
        "Rounds": len(row.samples_s), "Its time over ours": text(row.speedup),
        "From the truth": str(row.deviation), "Digest": " ".join(row.digests),
    } for row in study.timings))  # fmt: skip
    sides = (side for pair in study.comparisons for side in _sides(pair))
    yield table("Static pairs from a near guess, on the CPU, preprocessing included", sides)
    parts = {"held out": True, "used for tuning": False}
    by_part = {
        name: [each for each in study.outcomes if each.held_out == held] for name, held in parts.items()
    }
    yield table(f"Verdicts on real scans; an answer is right within {verdicts.RIGHT}", (
        {"Recordings": name, **verdicts.figures(found)} for name, found in by_part.items() if found
    ))  # fmt: skip
    yield table("Ours on an ever longer drive", ({
        "On": device_kind(row.device), "Points a cloud": row.points, "Seconds": row.wall_s,
        "ns a target point": 1e9 * row.wall_s / row.points, "Input MB": megabytes(row.input_bytes),
        "Extra MB": megabytes(row.host_bytes), "GPU MB": megabytes(row.device_bytes),
        "Bytes a point": row.bytes_a_point, "From the truth": str(row.deviation),
    } for row in study.growth))  # fmt: skip


def _plot(study: RigStudy) -> Picture:
    with figure() as drawn:
        time, memory = drawn.subplots(1, 2)
        for device in study.devices:
            rows = [row for row in study.growth if row.device == device]
            millions = [row.points / 1e6 for row in rows]
            time.plot(millions, [row.wall_s for row in rows], "o-", label=device_kind(device))
            memory.plot(millions, [row.bytes_a_point for row in rows], "o-")
        memory.axhline(0, linewidth=0)  # A level line would otherwise lie on the upper edge.
        for axes, unit in (time, "seconds"), (memory, "bytes a point"):
            axes.set(xlabel="million points a cloud", ylabel=unit, xlim=(0, None), ylim=(0, None))
        time.legend()
        return Picture(png(drawn), "Our time and peak memory on an ever longer drive.")


def report(study: RigStudy) -> Report:
    inputs = f"synthetic, and a car's scans from {CAR_CREDIT}" if study.car else "synthetic"
    records: dict[str, object] = {
        "diagnostics": study.diagnostics,
        "laps": study.timings,
        "duels": study.comparisons,
    }
    if study.outcomes:
        inputs, records = (
            f"synthetic, and real scans from {corpus.CREDIT}",
            {**records, "verdicts": study.outcomes},
        )
    stored = plain({**records, "sizes": study.growth}, implementation="solver", equal_accuracy="judged")
    return report_on(study, inputs, [*_tables(study), *([_plot(study)] if study.growth else [])], stored)
