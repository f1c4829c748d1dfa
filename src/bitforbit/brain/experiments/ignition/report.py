"""The report of an ignition test, and its saved folder."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from bitforbit import report
from bitforbit.brain.experiments.ignition.analysis import Ignition
from bitforbit.brain.results.format import REPORT
from bitforbit.core.folders import Format
from bitforbit.report import Block

FORMAT = Format("ignition test", 1)
SWEEP_HEADER = ("gain", "ignited trials", "late spikes a trial", "active cells a trial")
_MAX_TYPES = 15


def save(result: Ignition, path: str | os.PathLike[str], overwrite: bool) -> Path:
    tables = {"trials": result.trials, "sustainers": result.sustainers, "sweep": result.sweep}
    with FORMAT.writing(path, overwrite) as draft:
        for name, table in tables.items():
            if table is not None:
                report.write_csv(draft.folder / f"{name}.csv", list(table), table.itertuples(index=False))
        (draft.folder / REPORT).write_bytes(page(result).html())
        draft.body.update(result.summary())
    return draft.path


def verdict(result: Ignition) -> str:
    start, stop = result.window_ms
    text = (
        f"The stimuli end at {result.stop_ms:,.10g} ms. In {result.n_ignited:,} of {len(result.trials):,} "
        f"trials cells still fire between {start:,.10g} and {stop:,.10g} ms."
    )
    if not result.n_ignited:
        return text
    if result.sustainers.empty:
        return f"{text} They form no excitatory loop, so they may only be slow to stop: raise after_ms."
    if not result.quenchers:
        return f"{text} Silencing every type in their loops does not end that; other cells take over."
    more = f" and {len(result.quenchers) - 5:,} more types" if result.quenchers[5:] else ""
    names = ", ".join(map(report.label, result.quenchers[:5]))
    return f"{text} Silencing {names}{more} as the stimuli end stops that, in the first trials that ignited."


def edge_in_words(result: Ignition) -> str:
    low, high = result.edge
    if high is None:
        return f"No trial ignited at any gain that was tried, up to {low:g}."
    if low is None:
        return f"Trials ignited even at {high:g}, the lowest gain that was tried."
    return f"No trial ignited at the gains tried up to {low:g}, and some did at {high:g}."


def page(result: Ignition) -> report.Page:
    headline: dict[str, object] = {"ignited trials": f"{result.n_ignited:,} of {len(result.trials):,}"}
    headline |= {"model": result.model, "gain": f"{result.gain:g}"}
    sections = [report.Section("After the stimulus", [*blocks(result)])]
    if result.sweep is not None:
        headline["highest quiet gain"] = "none" if result.edge[0] is None else f"{result.edge[0]:g}"
        table = report.Table(SWEEP_HEADER, list(result.sweep.itertuples(index=False)))
        parts: list[Block] = [report.Text(edge_in_words(result)), _sweep(result, result.sweep), table]
        sections.append(report.Section("The critical gain", parts))
    subtitle = "A trial has ignited if its activity outlasts its stimuli."
    return report.Page(f"Ignition of {report.label(result.name, 80)}", subtitle, headline, sections)


def sustainer_table(result: Ignition, count: int) -> tuple[list[str], list[tuple]]:
    rows = result.sustainers.head(count).itertuples(index=False)
    header = ["type", "cells", "firing late", "late spikes", "share of feedback (%)", "left if silenced (%)"]
    return header, [(*first, 100 * share, 100 * left) for *first, share, left in rows]


def blocks(result: Ignition) -> Iterator[Block]:
    yield report.Text(verdict(result))
    yield _time_course(result)
    header, rows = sustainer_table(result, _MAX_TYPES)
    if rows:
        yield report.Table(
            header,
            rows,
            f"Types in excitatory loops: {len(rows)} of {len(result.sustainers):,}. Feedback is "
            "late spikes times synapses within the loop. The last column gives the late spikes that remain "
            "when that type alone is silenced as the stimuli end.",
        )


def _time_course(result: Ignition) -> report.Picture:
    course = result.course
    with report.figure(9, 2.8) as figure:
        axes = figure.subplots()
        axes.axvspan(*result.window_ms, color="#eeeeee", label="late")
        axes.axvline(result.stop_ms, color="#666666", linestyle=":", label="stimuli end")
        for order, name in enumerate(course):
            edges = [*course.index, result.window_ms[1]]
            axes.stairs(course[name], edges, baseline=None, label=name, linewidth=1.2, zorder=5 - order)
        axes.set(xlabel="time (ms)", ylabel="spikes a second, all cells", xlim=(0, result.window_ms[1]))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        figure.legend(loc="outside right upper")
        trial = result.trials["ignited"].argmax()
        return report.Picture(report.png(figure), f"Trial {trial}, continued without its stimuli.")


def _sweep(result: Ignition, sweep: pd.DataFrame) -> report.Picture:
    with report.figure(9, 2.6) as figure:
        curves = {"ignited trials": sweep["ignited_trials"], "late spikes a trial": sweep["late_spikes"]}
        for axes, (name, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
            axes.plot(sweep["gain"], values, marker="o", markersize=3)
            if result.edge[1] is not None:
                axes.axvline(result.edge[1], color=report.COLOURS[1], linestyle=":")
            axes.set(xlabel="gain", ylabel=name)
            axes.yaxis.get_major_locator().set_params(integer=True)
        return report.Picture(report.png(figure), "The dotted line is the lowest gain that ignited a trial.")
