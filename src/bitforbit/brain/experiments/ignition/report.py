"""An ignition test in words, in pictures and as a folder."""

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
SWEEP = ("gain", "ignited trials", "late spikes a trial", "active cells a trial")
_MAX_TYPES = 15


def save(found: Ignition, path: str | os.PathLike[str], overwrite: bool) -> Path:
    tables = {"trials": found.trials, "sustainers": found.sustainers, "sweep": found.sweep}
    with FORMAT.writing(path, overwrite) as draft:
        for name, table in tables.items():
            if table is not None:
                report.write_csv(draft.folder / f"{name}.csv", list(table), table.itertuples(index=False))
        (draft.folder / REPORT).write_bytes(page(found).html())
        draft.body.update(found.summary())
    return draft.path


def verdict(found: Ignition) -> str:
    start, stop = found.window_ms
    text = (
        f"The stimuli end at {found.stop_ms:,.10g} ms. In {found.n_ignited:,} of {len(found.trials):,} "
        f"trials cells still fire between {start:,.10g} and {stop:,.10g} ms."
    )
    if not found.n_ignited:
        return text
    if found.sustainers.empty:
        return f"{text} They form no excitatory loop, so they may only be slow to stop: raise after_ms."
    if not found.quenchers:
        return f"{text} Silencing every type in their loops does not end that; other cells take over."
    more = f" and {len(found.quenchers) - 5:,} more types" if found.quenchers[5:] else ""
    names = ", ".join(map(report.label, found.quenchers[:5]))
    return f"{text} Silencing {names}{more} as the stimuli end stops that, in the first trials that ignited."


def edge_in_words(found: Ignition) -> str:
    low, high = found.edge
    if high is None:
        return f"No trial ignited at any gain that was tried, up to {low:g}."
    if low is None:
        return f"Trials ignited even at {high:g}, the lowest gain that was tried."
    return f"No trial ignited at the gains tried up to {low:g}, and some did at {high:g}."


def page(found: Ignition) -> report.Page:
    headline: dict[str, object] = {"ignited trials": f"{found.n_ignited:,} of {len(found.trials):,}"}
    headline["gain"] = f"{found.gain:g}"
    sections = [report.Section("After the stimulus", [*blocks(found)])]
    if found.sweep is not None:
        headline["highest quiet gain"] = "none" if found.edge[0] is None else f"{found.edge[0]:g}"
        table = report.Table(SWEEP, list(found.sweep.itertuples(index=False)))
        parts: list[Block] = [report.Text(edge_in_words(found)), _sweep(found, found.sweep), table]
        sections.append(report.Section("The edge", parts))
    subtitle = "A trial has ignited if its activity outlasts its stimuli."
    return report.Page(f"Ignition of {report.label(found.name, 80)}", subtitle, headline, sections)


def sustainers(found: Ignition, most: int) -> tuple[list[str], list[tuple]]:
    rows = found.sustainers.head(most).itertuples(index=False)
    header = ["type", "cells", "firing late", "late spikes", "share of feedback (%)", "left if silenced (%)"]
    return header, [(*first, 100 * share, 100 * left) for *first, share, left in rows]


def blocks(found: Ignition) -> Iterator[Block]:
    yield report.Text(verdict(found))
    yield _course(found)
    header, rows = sustainers(found, _MAX_TYPES)
    if rows:
        yield report.Table(
            header,
            rows,
            f"Types in excitatory loops: {len(rows)} of {len(found.sustainers):,}. Feedback is "
            "late spikes times synapses within the loop. The last column gives the late spikes that remain "
            "when that type alone is silenced as the stimuli end.",
        )


def _course(found: Ignition) -> report.Picture:
    course = found.course
    with report.figure(9, 2.8) as figure:
        axes = figure.subplots()
        axes.axvspan(*found.window_ms, color="#eeeeee", label="late")
        axes.axvline(found.stop_ms, color="#666666", linestyle=":", label="stimuli end")
        for order, name in enumerate(course):
            edges = [*course.index, found.window_ms[1]]
            axes.stairs(course[name], edges, baseline=None, label=name, linewidth=1.2, zorder=5 - order)
        axes.set(xlabel="time (ms)", ylabel="spikes a second, all cells", xlim=(0, found.window_ms[1]))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        figure.legend(loc="outside right upper")
        trial = found.trials["ignited"].argmax()
        return report.Picture(report.png(figure), f"Trial {trial}, carried on without its stimuli.")


def _sweep(found: Ignition, sweep: pd.DataFrame) -> report.Picture:
    with report.figure(9, 2.6) as figure:
        curves = {"ignited trials": sweep["ignited_trials"], "late spikes a trial": sweep["late_spikes"]}
        for axes, (name, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
            axes.plot(sweep["gain"], values, marker="o", markersize=3)
            if found.edge[1] is not None:
                axes.axvline(found.edge[1], color=report.COLOURS[1], linestyle=":")
            axes.set(xlabel="gain", ylabel=name)
            axes.yaxis.get_major_locator().set_params(integer=True)
        return report.Picture(report.png(figure), "The dotted line is the lowest gain that ignited a trial.")
