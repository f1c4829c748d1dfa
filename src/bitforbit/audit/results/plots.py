"""The plots on a report's page."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bitforbit.audit.results.report import Report, Result
from bitforbit.report import COLOURS, Picture, figure, label, png

_MAX_ROWS = 40


def speedups(report: Report) -> Picture | None:
    timed = [(result, result.speedup) for result in report.results.values() if result.speedup]
    if not (timed := sorted(timed, key=lambda pair: pair[1].value)[-_MAX_ROWS:]):
        return None
    with figure(height_in=0.8 + 0.3 * len(timed)) as fig:
        axes = fig.subplots()
        for row, (result, speedup) in enumerate(timed):
            colour = COLOURS[0 if result.ok else 1]
            axes.plot(speedup.value, row, "o" if result.ok else "x", color=colour)
            if speedup.confidence:
                axes.plot([speedup.low, speedup.high], [row, row], color=colour)
            if result.cold_speedup:
                axes.plot(result.cold_speedup.value, row, "o", color=colour, fillstyle="none")
        axes.axvline(1, color=COLOURS[-1], linewidth=0.6)
        low, high = axes.get_xlim()
        if max(result.value for _, result in timed) > 10 or min(result.value for _, result in timed) < 0.1:
            axes.set_xscale("log")
        else:
            axes.set_xlim(max(0, low), high)
        axes.set_yticks(range(len(timed)), [label(result.name) for result, _ in timed])
        axes.set(xlabel="Speed-up over the reference", ylim=(-0.6, len(timed) - 0.4))
        return Picture(png(fig), "Speed-ups with their intervals. Ring: cold caches. Cross: failed.")


def samples(report: Report) -> Picture | None:
    results = report.reference, *report.results.values()
    if not (timed := [result for result in results if len(result.timing.samples_s) > 1]):
        return None
    with figure(height_in=2.6) as fig:
        axes = fig.subplots()
        shown = timed[: len(COLOURS)]
        lines = [axes.semilogy(np.array(result.timing.samples_s) * 1000, ".-")[0] for result in shown]
        axes.set(xlabel="Round", ylabel="Wall time, ms")
        axes.locator_params(axis="x", integer=True)
        fig.legend(lines, [label(result.name) for result in shown], loc="outside right upper")
        return Picture(png(fig), "Each round's time, in order. A slope is drift, which pairing cancels.")


def errors(diff: Mapping[str, Any], check: str) -> Picture | None:
    """Plot where the wrong elements of one array lie."""
    if len(diff["histogram"]) < 2:
        return None
    with figure(height_in=1.7) as fig:
        axes = fig.subplots()
        edges = np.linspace(0, diff["size"], len(diff["histogram"]) + 1)
        axes.stairs(diff["histogram"], edges, fill=True, color=COLOURS[1])
        axes.set(xlabel=f"Flat index in {label(diff['path'], 60)}", ylabel="Wrong", xlim=(0, diff["size"]))
        return Picture(png(fig), f"Where the wrong elements lie ({check}).")


def growth(curves: Mapping[str, Sequence[Sequence[Any]]]) -> Picture | None:
    """Plot the error by step. Each curve has rows of step, greatest error and differing elements."""
    points = {name: np.array(rows, float) for name, rows in list(curves.items())[: len(COLOURS)]}
    if not any(curve[:, 1].any() for curve in points.values()):
        return None
    with figure(height_in=2.6) as fig:
        sizes, counts = fig.subplots(1, 2)
        lines = []
        for step, error, count in (curve.T for curve in points.values()):
            lines += sizes.semilogy(step, np.where(error > 0, error, np.nan), ".-", markersize=3)
            counts.plot(step, count, ".-", markersize=3)
        sizes.set(xlabel="Step", title="Greatest error")
        counts.set(xlabel="Step", title="Elements that differ")
        fig.legend(lines, [label(name) for name in points], loc="outside right upper")
        return Picture(png(fig), "How the difference from the reference grows.")


def of_result(result: Result) -> list[Picture]:
    pictures: list[Picture | None] = []
    for check, verdict in result.verdicts.items():
        if verdict.status == "fail" and (diffs := verdict.evidence.get("differences")) and len(pictures) < 2:
            pictures.append(errors(diffs[0], check))
        if curves := verdict.evidence.get("growth"):
            pictures.append(growth(curves))
    return [picture for picture in pictures if picture]
