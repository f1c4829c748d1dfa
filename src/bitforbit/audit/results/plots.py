"""The pictures on a report's page."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bitforbit.audit.results.report import Report, Result
from bitforbit.report import COLOURS, Picture, figure, label, png

_MAX_ROWS = 40


def speedups(report: Report) -> Picture | None:
    timed = [(each, each.speedup) for each in report.results.values() if each.speedup]
    if not (timed := sorted(timed, key=lambda pair: pair[1].value)[-_MAX_ROWS:]):
        return None
    with figure(height_in=0.8 + 0.3 * len(timed)) as drawn:
        axes = drawn.subplots()
        for row, (result, found) in enumerate(timed):
            colour = COLOURS[0 if result.ok else 1]
            axes.plot(found.value, row, "o" if result.ok else "x", color=colour)
            if found.confidence:
                axes.plot([found.low, found.high], [row, row], color=colour)
            if result.cold_speedup:
                axes.plot(result.cold_speedup.value, row, "o", color=colour, fillstyle="none")
        axes.axvline(1, color=COLOURS[-1], linewidth=0.6)
        low, high = axes.get_xlim()
        if max(each.value for _, each in timed) > 10 or min(each.value for _, each in timed) < 0.1:
            axes.set_xscale("log")
        else:
            axes.set_xlim(max(0, low), high)
        axes.set_yticks(range(len(timed)), [label(each.name) for each, _ in timed])
        axes.set(xlabel="Speed-up over the reference", ylim=(-0.6, len(timed) - 0.4))
        return Picture(
            png(drawn), "Speed-ups with their intervals. A ring is with cold caches; a cross has failed."
        )


def samples(report: Report) -> Picture | None:
    timed = [each for each in (report.reference, *report.results.values()) if len(each.timing.samples_s) > 1]
    if not timed:
        return None
    with figure(height_in=2.6) as drawn:
        axes = drawn.subplots()
        shown = timed[: len(COLOURS)]
        lines = [axes.semilogy(np.array(each.timing.samples_s) * 1000, ".-")[0] for each in shown]
        axes.set(xlabel="Round", ylabel="Wall time, ms")
        axes.locator_params(axis="x", integer=True)
        drawn.legend(lines, [label(each.name) for each in shown], loc="outside right upper")
        return Picture(png(drawn), "Each round's time, in order. A slope is drift, which pairing cancels.")


def errors(found: Mapping[str, Any], check: str) -> Picture | None:
    """Where the wrong elements of one array lie."""
    if len(found["histogram"]) < 2:
        return None
    with figure(height_in=1.7) as drawn:
        axes = drawn.subplots()
        edges = np.linspace(0, found["size"], len(found["histogram"]) + 1)
        axes.stairs(found["histogram"], edges, fill=True, color=COLOURS[1])
        axes.set(xlabel=f"Flat index in {label(found['path'], 60)}", ylabel="Wrong", xlim=(0, found["size"]))
        return Picture(png(drawn), f"Where the wrong elements lie ({check}).")


def growth(curves: Mapping[str, Sequence[Sequence[Any]]]) -> Picture | None:
    """Each curve has rows of step, greatest error and differing elements."""
    points = {name: np.array(rows, float) for name, rows in list(curves.items())[: len(COLOURS)]}
    if not any(each[:, 1].any() for each in points.values()):
        return None
    with figure(height_in=2.6) as drawn:
        sizes, counts = drawn.subplots(1, 2)
        lines = []
        for each in points.values():
            lines += sizes.semilogy(
                each[:, 0], np.where(each[:, 1] > 0, each[:, 1], np.nan), ".-", markersize=3
            )
            counts.plot(each[:, 0], each[:, 2], ".-", markersize=3)
        sizes.set(xlabel="Step", title="Greatest error")
        counts.set(xlabel="Step", title="Elements that differ")
        drawn.legend(lines, [label(name) for name in points], loc="outside right upper")
        return Picture(png(drawn), "How the difference from the reference grows.")


def of_result(result: Result) -> list[Picture]:
    pictures: list[Picture | None] = []
    for check, verdict in result.verdicts.items():
        if verdict.status == "fail" and (found := verdict.evidence.get("differences")) and len(pictures) < 2:
            pictures.append(errors(found[0], check))
        if curves := verdict.evidence.get("growth"):
            pictures.append(growth(curves))
    return [each for each in pictures if each]
