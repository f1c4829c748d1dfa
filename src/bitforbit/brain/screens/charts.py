"""Ways to draw effects, which screens and sweeps share. `rows` are rows of a table of effects."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import labels
from bitforbit.core.errors import Error, nearest
from bitforbit.report import charts, names_only

DOWN, UP, IGNITED = (charts.COLOURS[index] for index in (0, 1, 3))
_PLAIN_KEY = re.compile(r"(?:^|,)(?:type|side|superclass|class|subclass|name)=")
_ONE_CELL = re.compile(r"id=(\d+)(, [\d.-]+ ms)?")


def titles(names: Sequence[str], types: Sequence[str], sides: Sequence[str]) -> list[str]:
    """What figures call candidates or read-outs: "DNa02 L" for "type=DNa02,side=L", or for such a cell."""
    short, ends = [], []
    for number, (name, kind, side) in enumerate(zip(names, types, sides, strict=True), 1):
        if cell := _ONE_CELL.fullmatch(name):
            short.append(f"{kind or cell[1]} {side}".strip() + (cell[2] or ""))
        else:
            short.append(_PLAIN_KEY.sub(" ", names_only(name)).strip())
        ends.append(cell[1] if cell else f"#{number}")
    return labels.told_apart(short, ends)


def place_of(wanted: object, names: Sequence[str], shown: Sequence[str], what: str) -> int:
    """Find a candidate or a read-out by its name in the tables, or by its title in the figures."""
    for known in names, shown:
        if isinstance(wanted, str) and wanted in known:
            return known.index(wanted)
    close = ", ".join(nearest(str(wanted)[:80], names[:10_000]) or names[:5])
    raise Error(f"There is no {what} {wanted!r:.80}. Their names are like {close}.")


def has_ignited(rows: pd.DataFrame) -> np.ndarray:
    return ((rows["ignited"] > 0) | (rows["control_ignited"] > 0)).to_numpy()


def colours_of(rows: pd.DataFrame, significant: Any, values: Any) -> np.ndarray:
    cases = [has_ignited(rows), ~np.asarray(significant), np.asarray(values) < 0]
    return np.select(cases, [IGNITED, charts.GREY, DOWN], UP)


def scale_of(rows: pd.DataFrame, share: bool) -> tuple[np.ndarray, str]:
    """What to multiply each row's Hz by, and the unit that gives."""
    control = rows["control_hz"].to_numpy()
    if share and not control.any():
        raise Error("The read-out is silent in the control, so an effect is no share of it. Leave out share.")
    return (100 / np.where(control, control, np.nan), "% of control") if share else (np.ones(len(rows)), "Hz")


def forest(ax: Any, names: Sequence[str], values: Any, low: Any, high: Any, colours: np.ndarray) -> Any:
    """A row for each name, with a point and its interval. Returns the axes."""
    ax = charts.axes_for(ax, 5.5, 1 + charts.ROW_IN * max(len(names), 4))
    rows = charts.name_rows(ax, names)
    ax.axvline(0, color=charts.GREY, linewidth=0.8)
    ax.hlines(rows, low, high, colours, linewidth=2.6, gid="interval")
    ax.scatter(values, rows, 22, "white", edgecolors=colours, zorder=3, gid="effect")
    return ax


def ranked(ax: Any, rows: pd.DataFrame, names: Sequence[str], share: bool, quantity: str) -> Any:
    scale, unit = scale_of(rows, share)
    marks = np.select([rows["effect_hz"].isna(), has_ignited(rows)], [" (mute)", " (ignited)"], "")
    values = (rows[name].to_numpy() * scale for name in ("effect_hz", "low_hz", "high_hz"))
    colours = colours_of(rows, rows["significant"], rows["effect_hz"])
    shown = [charts.label(name, 34) + mark for name, mark in zip(names, marks, strict=True)]
    ax = forest(ax, shown, next(values), next(values), next(values), colours)
    ax.set_xlabel(charts.text(f"change in {charts.label(quantity, 40)} ({unit})", 80))
    return ax


def intervals(alpha: float) -> str:
    return f"{100 * (1 - alpha):.4g}% intervals"


def grid(
    ax: Any, values: np.ndarray, ignited: np.ndarray, rows: Sequence[str], columns: Sequence[str],
    quantity: str, signed: bool,
) -> Any:  # fmt: skip
    """A small heat map. Ignited cells are crossed, and do not set the scale. Returns the axes."""
    from matplotlib.colors import Normalize

    ax = charts.axes_for(ax, 3 + min(0.5 * len(columns), 5), 1.6 + min(0.22 * max(len(rows), 7), 8))
    most = largest(values, ignited)
    charts.heat_map(ax, values, "RdBu_r" if signed else "viridis", Normalize(-most * signed, most), quantity)
    for axis, names in (ax.yaxis, rows), (ax.xaxis, columns):
        every = len(names) // 40 + 1
        axis.set_ticks(range(0, len(names), every), [charts.text(name) for name in names[::every]])
    if sum(len(name) + 2 for name in columns) > 12 + 5 * min(len(columns), 10):
        ax.tick_params(axis="x", labelrotation=90)
    if ignited.any():
        style = {"marker": "X", "edgecolors": "black", "linewidths": 0.5, "gid": "ignited"}
        charts.legend(ax, [ax.scatter(*np.nonzero(ignited)[::-1], 28, "white", **style)], ["ignited"])
        ax.get_legend().set_bbox_to_anchor((1.0, 0.07))
    return ax


def largest(values: np.ndarray, ignited: np.ndarray) -> float:
    """The end of a colour scale. One ignited condition would otherwise bleach all the others."""
    sizes = np.nan_to_num(np.abs(values))
    return float(sizes[~ignited].max(initial=0) or sizes.max()) or 1.0
