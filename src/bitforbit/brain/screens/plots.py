"""The pictures of a screen's report. Each takes the rows of `Screen.effects` for one read-out."""

from typing import Any

import numpy as np
import pandas as pd

from bitforbit import report
from bitforbit.brain.screens.design import Design

MAX_ROWS = 20
_MAX_CURVES = 6
_DOWN, _UP, _IGNITED, _PLAIN = report.COLOURS[0], report.COLOURS[1], report.COLOURS[3], "#999999"


def strongest_level(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of the level that has the largest effect, in order of rank."""
    count, best = int(rows["rank"].max()), int(rows["effect_hz"].abs().fillna(0).to_numpy().argmax())
    return rows.iloc[best - best % count :][:count]


def level_of(design: Design, rows: pd.DataFrame) -> str:
    return design.describe_level(design.condition(int(rows["condition"].iloc[0])).level)


def has_ignited(rows: pd.DataFrame) -> pd.Series:
    return (rows["ignited"] > 0) | (rows["control_ignited"] > 0)


def _names(rows: pd.DataFrame) -> list[str]:
    marks = np.select([rows["effect_hz"].isna(), has_ignited(rows)], [" (mute)", " (ignited)"], "")
    return [
        (f"{report.label(kind, 16)}  " if kind else "") + report.label(report.names_only(name)) + mark
        for name, kind, mark in zip(rows["candidate"], rows["type"], marks, strict=True)
    ]


def readout_name(rows: pd.DataFrame, width: int = 28) -> str:
    return report.label(report.names_only(rows["readout"].iloc[0]), width)


def _colours(rows: pd.DataFrame, significant: pd.Series, column: str) -> np.ndarray:
    return np.select([has_ignited(rows), ~significant, rows[column] < 0], [_IGNITED, _PLAIN, _DOWN], _UP)


def _list_axis(axes: Any, rows: pd.DataFrame) -> np.ndarray:
    positions = np.arange(len(rows))
    axes.set_yticks(positions, _names(rows), fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    return positions


def ranked(design: Design, rows: pd.DataFrame, alpha: float) -> report.Picture:
    """The largest effects with their intervals, and all effects by rank. `rows` are of one level."""
    top, name = rows.head(MAX_ROWS), readout_name(rows, 40)
    with report.figure(9, max(1.3 + 0.19 * len(top), 2.6)) as figure:
        axes, overview = figure.subplots(1, 2, width_ratios=[3, 2])
        positions, colours = _list_axis(axes, top), _colours(top, top["significant"], "effect_hz")
        axes.axvline(0, color="#666666", linewidth=0.8)
        axes.hlines(positions, top["joint_low_hz"], top["joint_high_hz"], colours, linewidth=0.7)
        axes.hlines(positions, top["low_hz"], top["high_hz"], colours, linewidth=2.6)
        axes.scatter(top["effect_hz"], positions, 22, "white", edgecolors=colours, zorder=3)
        for null, marker, text in ("matched", "x", "matched cells"), ("shuffled", "+", "shuffled wiring"):
            if f"{null}_hz" in top:
                style = {"marker": marker, "linewidths": 0.8, "label": text, "zorder": 4}
                axes.scatter(top[f"{null}_hz"], positions, 18, "#333333", **style)
        if design.matched or design.shuffles:
            figure.legend(loc="outside lower center", ncols=2, title="mean effect of the nulls")
        axes.set(xlabel=f"change in {name} (Hz)")
        axes.set_title(f"{design.action.capitalize()}, {level_of(design, rows)}")

        overview.axhline(0, color="#666666", linewidth=0.8)
        colours = _colours(rows, rows["significant"], "effect_hz")
        for colour in _PLAIN, _IGNITED, _DOWN, _UP:
            subset = rows[colours == colour]
            overview.plot(subset["rank"], subset["effect_hz"], ".", color=colour, markersize=4)
        overview.set(xlabel="rank", ylabel="change (Hz)", title=f"All {len(rows):,} candidates")
        overview.xaxis.get_major_locator().set_params(integer=True, nbins=5)
        caption = (
            f"The control fires at {rows['control_hz'].iloc[0]:.3g} Hz. Thick lines are {1 - alpha:.4g} "
            f"confidence intervals, and thin ones hold for all tests at once. "
            f"Grey effects have q above {alpha:g}, or no test."
        ) + " In pink ones the condition or its control ignited." * bool(has_ignited(rows).any())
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
                subset = line[line["candidate"] == candidate]
                # A legend passes over a label that starts with an underscore.
                axes.plot(subset[along], subset["rate_hz"], marker="o", markersize=3, label=f" {name}")
            axes.plot(subset[along], subset["control_hz"], "--", color="#333333", label=" control")
            axes.set(xlabel=labels[along], ylabel=f"{readout_name(rows)} (Hz)")
            figure.legend(loc="outside right upper")
            level = f", at gain {fixed:g}" if across == "gain" else f", at {fixed:g} Hz"
            where = "" if np.isnan(fixed) else level
            pictures.append(report.Picture(report.png(figure), f"The leading candidates{where}."))
    return pictures


def latencies(design: Design, rows: pd.DataFrame, alpha: float) -> list[report.Picture]:
    """One level's latencies, ranked by their shift from the control if that responds too."""
    rows = rows[rows["latency_ms"].notna()]
    if rows.empty:
        return []
    shifted = rows["shift_ms"].notna().any()
    order = -rows["shift_ms"].abs() if shifted else rows["latency_ms"]
    top = rows.iloc[np.argsort(order.to_numpy(), kind="stable")[:MAX_ROWS]]
    with report.figure(9, max(1.0 + 0.19 * len(top), 2.2)) as figure:
        axes, *others = figure.subplots(1, 1 + shifted, sharey=True, squeeze=False)[0]
        positions = _list_axis(axes, top)
        axes.scatter(top["latency_ms"], positions, 22, "#333333")
        axes.set(xlabel="median latency (ms)")
        caption = "The read-out's first spike after the onset, in the trials in which it fired."
        for shift in others:
            axes.axvline(top["control_latency_ms"].iloc[0], color="#666666", linestyle="--", linewidth=0.8)
            colours = _colours(top, top["shift_q"] <= alpha, "shift_ms")
            shift.axvline(0, color="#666666", linewidth=0.8)
            shift.hlines(positions, top["shift_low_ms"], top["shift_high_ms"], colours, linewidth=2.6)
            shift.scatter(top["shift_ms"], positions, 22, "white", edgecolors=colours, zorder=3)
            shift.set(xlabel="mean shift from the control (ms)")
            caption += " The dashed line is the control's. Shifts pair the trials in which both fired."
        return [report.Picture(report.png(figure), caption)]
