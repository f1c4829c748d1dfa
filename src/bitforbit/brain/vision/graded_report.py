"""The part of a visual audit's report that shows test E."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.vision import graded
from bitforbit.brain.vision.graded import GradedTest, Snapshots
from bitforbit.report import COLOURS, Block, Facts, Picture, Table, Text, charts, figure, label, png

_PIXELS = 72  # across one small map of the eye
_BEHIND_LIGHT = 0.85, 0.91, 0.96, 1.0  # A white column would vanish on white.
_ROWS_IN_PICTURE, _MAX_TYPES, _MAX_ROWS = 11, 66, 12
_DETECTORS = [
    (f"{family}{letter}", edge) for family, edge in (("T4", "bright"), ("T5", "dark")) for letter in "abcd"
]


def blocks(test: GradedTest) -> Iterator[Block]:
    azimuth, elevation = test.centre_deg
    yield Text(
        f"Light falls on one eye, around {azimuth:.0f}° to the right and {elevation:.0f}° up. "
        f"Edges move at {graded.COLUMNS_A_SECOND} columns a second. A dark disc stands for "
        f"{graded.HOLD_MS:,} ms, and then grows from {graded.DISC_DEG[0]}° to {graded.DISC_DEG[1]}° in "
        f"{graded.MOTION_MS} ms, or shrinks back."
    )
    yield Facts(test.facts)
    yield from map(Text, test.notes)
    yield from _tuning(test, shown := most_selective(test))
    rows = [(label(kind), *rest) for kind, *rest in shown.itertuples(index=False)]
    yield Table(
        ["type", "edge", "cells", "preferred direction (°)", "index", "median index of single cells"], rows,
        "The index is the length of the mean direction, weighted by the response: 0 without any preference. "
        "selectivity.csv has every type.",
    )  # fmt: skip
    yield from _looming(test.looming)
    yield from _maps(test)


def most_selective(test: GradedTest) -> pd.DataFrame:
    """T4 and T5 with the edges that they detect; or else the types with the highest indices."""
    table = test.selectivity
    detectors = table[[pair in _DETECTORS for pair in zip(table["type"], table["edge"], strict=True)]]
    return detectors if len(detectors) else table.dropna().nlargest(len(_DETECTORS), "index")


def _tuning(test: GradedTest, shown: pd.DataFrame) -> Iterator[Block]:
    if shown.empty:
        yield Text("No type's release rose for any edge.")
        return
    with figure(9, 2.5 * (rows := 1 + (len(shown) > 4))) as plot:
        panels = np.ravel(plot.subplots(rows, 4, subplot_kw={"projection": "polar"}))
        for ax, row in zip(panels, shown.to_dict("records"), strict=False):
            curves = test.tuning[test.tuning["type"] == row["type"]]
            for colour, edge in zip((COLOURS[4], COLOURS[0]), graded.EDGES, strict=True):
                curve = curves[curves["edge"] == edge].iloc[[*range(len(graded.DIRECTIONS_DEG)), 0]]
                ax.plot(
                    np.radians(curve["direction_deg"]),
                    curve["response"],
                    "o-",
                    color=colour,
                    markersize=2.5,
                    label=f"{edge} edge",
                )
            top = max(curves["response"].max(), 1e-3)
            ax.plot(
                [np.radians(row["direction_deg"])] * 2, [0, top * row["index"]], color=charts.INK, linewidth=2
            )
            ax.set(rlim=(0, 1.08 * top), rticks=[tick := charts.round_below(top)], yticklabels=[f"{tick:g}"])
            ax.set_thetagrids([0, 90, 180, 270], ["right", "up", "left", "down"])
            ax.tick_params(labelsize="x-small", colors=charts.GREY)
            ax.set_title(label(row["type"]), fontweight="bold")
        for ax in panels[len(shown) :]:
            ax.remove()
        plot.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        yield Picture(
            png(plot),
            "Tuning curves: the peak rise in release for each direction of motion, as a mean over the cells "
            "near the eye's centre. The black line points the preferred way, and "
            "reaches the rim at an index of 1.",
        )


def _looming(table: pd.DataFrame) -> Iterator[Block]:
    if table.empty:
        yield Text("Neither disc made a projection or a descending neuron fire.")
    for population, types in table.groupby("population", sort=False):
        top = types.loc[(types["looming"] + types["receding"]).nlargest(_MAX_ROWS).index]
        rows = [(label(kind), *rest) for _, kind, *rest in top.itertuples(index=False)]
        total = (
            f"all {len(types):,} types that fired",
            *(int(types[name].sum()) for name in types.columns[2:]),
        )
        caption = f"Spikes of {population} neurons on both sides, while the disc moved and just after."
        yield Table(["type", "cells", "looming", "receding"], [*rows, total], caption)


def _pixel_columns(test: GradedTest) -> np.ndarray:
    """[y, x]: the nearest column, or one past the last where there is none."""
    directions = test._directions
    reach = np.ptp(directions, axis=0).max() / 2 + 2 * test._spacing_deg
    x, y = (
        centre + sign * np.linspace(-reach, reach, _PIXELS)
        for centre, sign in zip(test.centre_deg, (1, -1), strict=True)
    )
    squares = (x[None, :, None] - directions[:, 0]) ** 2 + (y[:, None, None] - directions[:, 1]) ** 2
    return np.where(
        squares.min(axis=2) < (0.62 * test._spacing_deg) ** 2, squares.argmin(axis=2), len(directions)
    )


def _strip(values: np.ndarray, colour_map: Any, pixels: np.ndarray, behind: Any = 1.0) -> np.ndarray:
    """[time, column] from 0 to 1, as a row of small maps in RGBA."""
    colours = np.append(colour_map(values), np.broadcast_to(behind, (len(values), 1, 4)), axis=1)
    return np.hstack(list(colours[:, pixels]))


def _maps(test: GradedTest) -> Iterator[Block]:
    from matplotlib import colormaps

    shown: tuple[Snapshots, ...] = test._snapshots
    pixels, shades = _pixel_columns(test), colormaps["RdBu_r"].with_extremes(bad=charts.FAINT)
    responses = {kind: np.vstack([each.responses[kind] for each in shown]) for kind in shown[0].responses}
    covered = sorted(responses, key=lambda kind: np.isnan(responses[kind][0]).sum())[:_MAX_TYPES]
    kinds = sorted(covered, key=lambda kind: (not kind.startswith("R"), kind))
    light = _strip(np.vstack([each.light for each in shown]), colormaps["gray"], pixels, _BEHIND_LIGHT)
    for first in range(0, len(kinds), _ROWS_IN_PICTURE):
        some = kinds[first : first + _ROWS_IN_PICTURE]
        scales = [max(np.nanpercentile(abs(responses[kind]), 99.5), 1e-6) for kind in some]
        strips = [
            _strip(responses[kind] / scale / 2 + 0.5, shades, pixels)
            for kind, scale in zip(some, scales, strict=True)
        ]
        with figure(9, 0.6 + 0.8 * (1 + len(some))) as plot:
            halves = np.hsplit(np.vstack([light, *strips]), len(shown))
            for ax, each, half in zip(plot.subplots(1, len(shown), sharey=True), shown, halves, strict=True):
                ax.imshow(half, extent=(-0.5, graded.SNAPSHOTS - 0.5, len(some) + 0.5, -0.5))
                ax.set_xticks(range(graded.SNAPSHOTS), [f"{ms:,.0f} ms" for ms in each.times_ms])
                names = (f"{label(kind, 12)}\n±{scale:.2g}" for kind, scale in zip(some, scales, strict=True))
                ax.set_yticks(range(1 + len(some)), ["light", *names])
                ax.tick_params(length=0, labeltop=True, labelbottom=False, labelsize="small")
                ax.spines[:].set_visible(False)
                ax.set_title(each.name)
            more = f" {len(responses) - len(kinds):,} sparser types are left out." * (
                len(kinds) < len(responses)
            )
            yield Picture(
                png(plot),
                "The light, and each type's v on the eye's columns: red above rest and blue below, on the "
                f"scale beside its name. Grey columns have no such cell.{more}",
            )
