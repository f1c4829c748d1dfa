"""The pictures of a screen's report. Each takes the rows of `Screen.effects` for one read-out."""

from typing import Any

import numpy as np
import pandas as pd

from bitforbit import report
from bitforbit.brain.screens.design import Design

MAX_ROWS = 20
_MAX_CURVES = 6
_DOWN, _UP, _PLAIN = report.COLOURS[0], report.COLOURS[1], "#999999"


def strongest_level(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of the level that has the largest effect, in order of rank."""
    count, best = int(rows["rank"].max()), int(rows["effect_hz"].abs().to_numpy().argmax())
    return rows.iloc[best - best % count :][:count]


def level_of(design: Design, rows: pd.DataFrame) -> str:
    return design.describe_level(design.condition(int(rows["condition"].iloc[0])).level)


def _names(rows: pd.DataFrame) -> list[str]:
    return [
        (f"{report.label(kind, 16)}  " if kind else "") + report.label(name)
        for name, kind in zip(rows["candidate"], rows["type"], strict=True)
    ]


def _colours(significant: pd.Series, values: pd.Series) -> np.ndarray:
    return np.where(significant, np.where(values < 0, _DOWN, _UP), _PLAIN)


def _list_axis(axes: Any, rows: pd.DataFrame) -> np.ndarray:
    places = np.arange(len(rows))
    axes.set_yticks(places, _names(rows), fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    return places


def ranked(design: Design, rows: pd.DataFrame, alpha: float) -> report.Picture:
    """`rows` are of one level."""
    top, name = rows.head(MAX_ROWS), report.label(rows["readout"].iloc[0], 40)
    with report.figure(9, max(1.3 + 0.19 * len(top), 2.6)) as figure:
        axes, everyone = figure.subplots(1, 2, width_ratios=[3, 2])
        places, colours = _list_axis(axes, top), _colours(top["significant"], top["effect_hz"])
        axes.axvline(0, color="#666666", linewidth=0.8)
        axes.hlines(places, top["joint_low_hz"], top["joint_high_hz"], colours, linewidth=0.7)
        axes.hlines(places, top["low_hz"], top["high_hz"], colours, linewidth=2.6)
        axes.scatter(top["effect_hz"], places, 22, "white", edgecolors=colours, zorder=3)
        for null, marker, text in ("matched", "x", "matched cells"), ("shuffled", "+", "shuffled wiring"):
            if f"{null}_hz" in top:
                axes.scatter(
                    top[f"{null}_hz"],
                    places,
                    18,
                    "#333333",
                    marker=marker,
                    linewidths=0.8,
                    label=text,
                    zorder=4,
                )
        if design.matched or design.shuffles:
            figure.legend(loc="outside lower center", ncols=2, title="mean effect of the nulls")
        axes.set(xlabel=f"change in {name} (Hz)")
        axes.set_title(f"{design.action.capitalize()}, {level_of(design, rows)}")

        everyone.axhline(0, color="#666666", linewidth=0.8)
        colours = _colours(rows["significant"], rows["effect_hz"])
        for colour in _PLAIN, _DOWN, _UP:
            own = rows[colours == colour]
            everyone.plot(own["rank"], own["effect_hz"], ".", color=colour, markersize=4)
        everyone.set(xlabel="rank", ylabel="change (Hz)", title=f"All {len(rows):,} candidates")
        everyone.xaxis.get_major_locator().set_params(integer=True, nbins=5)
        caption = (
            f"The control fires at {rows['control_hz'].iloc[0]:.3g} Hz. Thick lines are {1 - alpha:.4g} "
            f"confidence intervals, and thin ones hold for all tests at once. "
            f"Grey effects have q above {alpha:g}."
        )
        return report.Picture(report.png(figure), caption)


def over_the_grid(design: Design, rows: pd.DataFrame, best: pd.DataFrame) -> list[report.Picture]:
    """The leading candidates along each axis of the grid, through the level of `best`."""
    pictures = []
    labels = {
        "stimulus_hz": f"{'activation' if design.action == 'activate' else 'stimulus'} (Hz)",
        "gain": "gain",
    }
    for along, across in ("stimulus_hz", "gain"), ("gain", "stimulus_hz"):
        if rows[along].nunique() < 2:
            continue
        fixed = best[across].iloc[0]
        line = rows[rows[across].isin([fixed])].sort_values(along)
        with report.figure(9, 3) as figure:
            axes = figure.subplots()
            top = best.head(_MAX_CURVES)
            for candidate, name in zip(top["candidate"], _names(top), strict=True):
                own = line[line["candidate"] == candidate]
                # A legend passes over a label that starts with an underscore.
                axes.plot(own[along], own["rate_hz"], marker="o", markersize=3, label=f" {name}")
            axes.plot(own[along], own["control_hz"], "--", color="#333333", label=" control")
            axes.set(xlabel=labels[along], ylabel=f"{report.label(rows['readout'].iloc[0])} (Hz)")
            figure.legend(loc="outside right upper")
            where = (
                ""
                if np.isnan(fixed)
                else f", at gain {fixed:g}"
                if across == "gain"
                else f", at {fixed:g} Hz"
            )
            pictures.append(report.Picture(report.png(figure), f"The leading candidates{where}."))
    return pictures


def latencies(design: Design, rows: pd.DataFrame, alpha: float) -> list[report.Picture]:
    """`rows` are of one level. Where the control responds too, they are ranked by their shift from it."""
    rows = rows[rows["responded"] > 0]
    if rows.empty:
        return []
    shifted = rows["shift_ms"].notna().any()
    order = -rows["shift_ms"].abs() if shifted else rows["latency_ms"]
    top = rows.iloc[np.argsort(order.to_numpy(), kind="stable")[:MAX_ROWS]]
    with report.figure(9, max(1.0 + 0.19 * len(top), 2.2)) as figure:
        axes, *others = figure.subplots(1, 1 + shifted, sharey=True, squeeze=False)[0]
        places = _list_axis(axes, top)
        axes.scatter(top["latency_ms"], places, 22, "#333333")
        axes.set(xlabel="median latency (ms)")
        caption = "The read-out's first spike after the onset, in the trials in which it fired."
        for shift in others:
            axes.axvline(top["control_latency_ms"].iloc[0], color="#666666", linestyle="--", linewidth=0.8)
            colours = _colours(top["shift_q"] <= alpha, top["shift_ms"])
            shift.axvline(0, color="#666666", linewidth=0.8)
            shift.hlines(places, top["shift_low_ms"], top["shift_high_ms"], colours, linewidth=2.6)
            shift.scatter(top["shift_ms"], places, 22, "white", edgecolors=colours, zorder=3)
            shift.set(xlabel="mean shift from the control (ms)")
            caption += " The dashed line is the control's. Shifts pair the trials in which both fired."
        return [report.Picture(report.png(figure), caption)]
