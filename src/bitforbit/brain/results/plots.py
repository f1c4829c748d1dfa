"""The pictures of a run's report. Spikes are binned as they pass, so size does not grow with their number."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bitforbit import report
from bitforbit.brain.results import tables
from bitforbit.brain.results.run import Run
from bitforbit.brain.stimuli import Silence
from bitforbit.core.progress import Progress
from bitforbit.core.sizes import ceil_div

# The raster must have fewer rows and bins than its picture has pixels, or spikes would vanish.
MAX_ROWS = 300
MAX_BINS = 500
_MIN_RATE_BINS, _MAX_RATE_BINS = 20, 125
_MAX_TRACES = 6
_SHADES = 4  # Few colours keep the file small.


@dataclass(frozen=True)
class Activity:
    """The recorded spikes of cells in groups: the stimulated ones, then the others by an annotation."""

    names: list[str]  # [group]
    sizes: np.ndarray  # [group] recorded cells that fired in any trial
    totals: np.ndarray  # [group, bin] spikes of all trials
    trial: int  # the raster's: the first with a recorded spike
    candidates: int  # cells that fired in it
    row_groups: np.ndarray  # [row] ascending
    raster: np.ndarray  # [row, bin] spikes
    bin_steps: int


def main_annotation(cells: pd.DataFrame) -> str:
    """The coarsest annotation that this connectome fills in."""
    return next(
        (name for name in ("superclass", "class", "type") if cells[name].notna().any()), "transmitter"
    )


def activity_of(run: Run, cells: pd.DataFrame, progress: Progress) -> Activity | None:
    """`cells` is `run.rates()`. None if no spike was recorded."""
    if (counts := tables.recorded(run)).empty:
        return None
    fired = pd.Index(np.unique(counts["id"]))
    names, groups = _groups(run, cells, fired.to_numpy())
    trial = int(counts["trial"].iloc[0])
    candidates = fired.get_indexer(counts.loc[counts["trial"] == trial, "id"])
    shown = _sample(candidates, groups)
    rows = np.full(len(fired), shown.size)  # One more row takes the spikes that are not shown.
    rows[shown] = np.arange(shown.size)

    bin_steps = ceil_div(run.request.steps, MAX_BINS)
    bins = ceil_div(run.request.steps, bin_steps)
    totals, raster = np.zeros((len(names), bins), np.int64), np.zeros((shown.size + 1, bins), np.int64)
    done, total = 0, int(counts["spikes"].sum())
    for block in run.iter_spikes():
        progress("Drawing the report", done, total)
        done += len(block)
        cell, when = fired.get_indexer(block["id"]), block["step"].to_numpy() // bin_steps
        np.add.at(totals.reshape(-1), groups[cell] * bins + when, 1)
        end = np.searchsorted(block["trial"], trial, "right")
        np.add.at(raster.reshape(-1), rows[cell[:end]] * bins + when[:end], 1)
    order = np.lexsort(((raster[:-1] > 0).argmax(axis=1), groups[shown]))
    sizes = np.bincount(groups)
    return Activity(
        names, sizes, totals, trial, candidates.size, groups[shown][order], raster[order], bin_steps
    )


def _groups(run: Run, cells: pd.DataFrame, ids: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The groups' names, one for each colour at most, and each cell's group."""
    stimulated = [stimulus.ids for stimulus in run.request.stimuli if not isinstance(stimulus, Silence)]
    driven = np.isin(ids, np.concatenate([ids[:0], *stimulated]))
    values = cells[main_annotation(cells)].iloc[run.connectome.indices(ids)].fillna("(blank)")
    commonest = values[~driven].value_counts().index
    common = commonest if len(commonest) < len(report.COLOURS) else commonest[: len(report.COLOURS) - 2]
    codes = common.get_indexer(values)
    codes = np.where(driven, 0, np.where(codes < 0, len(common), codes) + 1)
    used, groups = np.unique(codes, return_inverse=True)
    names = ["(stimulated)", *common, "(others)"]
    return [report.label(names[code]) for code in used], groups


def _sample(cells: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Evenly spaced cells of each group. Small groups get more than their share, or they would not show."""
    members = sorted((cells[groups[cells] == group] for group in np.unique(groups[cells])), key=len)
    chosen, room = [], MAX_ROWS
    for done, group_cells in enumerate(members):
        size = min(group_cells.size, room // (len(members) - done))
        chosen.append(group_cells[np.arange(size) * group_cells.size // size])
        room -= size
    return np.concatenate(chosen)


def raster(run: Run, activity: Activity) -> report.Picture:
    from matplotlib.colors import to_rgba_array

    spikes, groups, rows = activity.raster, activity.row_groups, len(activity.raster)
    shade = np.ceil(np.minimum(spikes / np.quantile(spikes[spikes > 0], 0.9), 1) * _SHADES) / _SHADES
    ink = 1 - to_rgba_array(report.COLOURS)[groups, None, :3]
    bin_ms = activity.bin_steps * run.request.parameters.dt_ms
    with report.figure(9, float(np.clip(1.2 + rows / 40, 2.2, 5))) as figure:
        axes = figure.subplots()
        extent = (0, spikes.shape[1] * bin_ms, rows, 0)
        axes.imshow(1 - shade[..., None] * ink, aspect="auto", interpolation="nearest", extent=extent)
        present, firsts = np.unique(groups, return_index=True)
        for first in firsts[1:]:
            axes.axhline(first, color="#999999", linewidth=0.5)
        axes.set(xlim=(0, run.request.duration_ms), xlabel="time (ms)", yticks=[], ylabel="cells")
        axes.set_ylim(rows + 1, 0)  # The axis would hide the last row.
        lines = [axes.plot([], [], color=report.COLOURS[group], linewidth=6)[0] for group in present]
        names = [f" {activity.names[group]}" for group in present]  # A leading _ would hide the entry.
        figure.legend(lines, names, loc="outside right upper", handlelength=1, handletextpad=0.5)
        picture = report.png(figure)
    which = "Each" if rows == activity.candidates else f"A sample of {rows:,}, even across groups,"
    return report.Picture(
        picture,
        f"Raster of trial {activity.trial}. {which} of the {activity.candidates:,} recorded cells that "
        f"fired, in order of first spike within each group. Bins of {bin_ms:.6g} ms; darker is more spikes.",
    )


def curves(run: Run, activity: Activity) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each group's mean rate in Hz, and the edges of its bins in ms."""
    request = run.request
    for spikes, size in zip(activity.totals, activity.sizes, strict=True):
        # A curve with few spikes in each bin shows only noise.
        bins = np.clip(spikes.sum() // 50, _MIN_RATE_BINS, _MAX_RATE_BINS)
        firsts = np.arange(0, spikes.size, ceil_div(spikes.size, bins))
        edges_ms = np.append(firsts * activity.bin_steps, request.steps) * request.parameters.dt_ms
        yield np.add.reduceat(spikes, firsts) / size / request.trials / (np.diff(edges_ms) / 1000), edges_ms


def rates_over_time(run: Run, activity: Activity) -> report.Picture:
    with report.figure(9, 3) as figure:
        axes = figure.subplots()
        lines = [axes.stairs(*curve, baseline=None, linewidth=1.2) for curve in curves(run, activity)]
        names = [f" {name}: {size:,}" for name, size in zip(activity.names, activity.sizes, strict=True)]
        figure.legend(lines, names, loc="outside right upper", handlelength=1, handletextpad=0.5)
        axes.set(xlim=(0, run.request.duration_ms), ylim=(0, None), xlabel="time (ms)", ylabel="rate (Hz)")
        picture = report.png(figure)
    return report.Picture(
        picture,
        "Mean rate, over all trials, of each group's recorded cells that fired at all. The legend gives the "
        "number of these cells. Groups with few spikes have wider bins.",
    )


def histograms(run: Run, cells: pd.DataFrame) -> report.Picture:
    """The distributions of rates and of spikes a trial. The run must have spikes."""
    from matplotlib.ticker import MaxNLocator

    trials, spikes = run.request.trials, cells["spikes"].to_numpy()
    panels = [(spikes[spikes > 0], 1000 / (trials * run.request.duration_ms), "rate (Hz)", "cells")]
    caption = "Rates of the cells that fired."
    if trials > 1:
        totals = np.bincount(run._counts[0], run._counts[2], trials).astype(np.int64)
        panels.append((totals, 1, "spikes in a trial", "trials"))
        caption += " Beside them, how the trials differ."
    with report.figure(9, 2.3) as figure:
        for axes, (counts, scale, x, y) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            width = int(np.ptp(counts)) // 60 + 1  # Whole spikes, or the bars would form a comb.
            heights = np.bincount((counts - counts.min()) // width)
            edges = (counts.min() - 0.5 + np.arange(heights.size + 1) * width) * scale
            axes.stairs(heights, edges, fill=True)
            axes.set(xlabel=x, ylabel=y)
            axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
        return report.Picture(report.png(figure), caption)


def traces(run: Run, ids: np.ndarray, cells: pd.DataFrame) -> report.Picture:
    request, v = run.request, next(tables.voltages(run))
    with np.errstate(all="ignore"):
        columns = np.sort(np.argsort(v.min(axis=0) - v.max(axis=0), kind="stable")[:_MAX_TRACES])
    shown, v = ids[columns], v[:, columns].astype(np.float64)
    v[~np.isfinite(v)] = np.nan
    firsts = np.arange(0, len(v), ceil_div(len(v), MAX_BINS))
    low, high = np.fmin.reduceat(v, firsts), np.fmax.reduceat(v, firsts)  # Picking steps would miss peaks.
    types = cells["type"].iloc[run.connectome.indices(shown)].fillna("")
    with report.figure(9, 0.6 + 1.1 * shown.size) as figure:
        panels = figure.subplots(shown.size, squeeze=False, sharex=True)[:, 0]
        for column, (axes, cell, kind) in enumerate(zip(panels, shown, types, strict=True)):
            time_ms = np.repeat(firsts, 2) * request.parameters.dt_ms
            axes.plot(time_ms, np.stack([high[:, column], low[:, column]], axis=1).ravel(), linewidth=0.8)
            axes.axhline(request.parameters.threshold_mv, color="#999999", linewidth=0.7, linestyle="--")
            axes.set(title=f"{cell}  {report.label(kind)}", ylabel="v (mV)")
        panels[-1].set(xlim=(0, request.duration_ms), xlabel="time (ms)")
        picture = report.png(figure)
    which = "" if shown.size == ids.size else f": the {shown.size} of {ids.size:,} that moved most"
    return report.Picture(
        picture, f"Voltage of the traced cells in trial 0{which}. The dashed line is the threshold."
    )
