"""Traced variables over time, one cell above another."""

import bisect
import itertools
from typing import Any

import numpy as np

from bitforbit.brain.connectome import labels
from bitforbit.brain.results.plots import time_axis
from bitforbit.brain.results.plots.rates import over_trials
from bitforbit.brain.results.recording import Recording
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.sizes import ceil_div
from bitforbit.report import charts

_MAX_CELLS, _MAX_USUAL_CELLS = 50, 6
_MAX_POINTS = 10_000


def draw(
    recording: Recording, ids: Any, variable: str | None, trial: int | None, window: range, ax: Any
) -> Any:
    from matplotlib.transforms import Affine2D

    request, column = recording.request, recording.traces(variable)[0]
    traced = recording.connectome.indices(request.traces)
    trial = None if trial is None else whole_number(trial, "trial", 0, request.trials - 1)
    places = np.arange(traced.size) if ids is None else _places(recording, traced, ids)
    every = request.traced_steps
    rows = range(bisect.bisect_left(every, window.start), bisect.bisect_left(every, window.stop))
    if not rows:
        raise Error(f"No graded step ends within {recording.in_words(window)}. Choose a longer window.")
    values, error = _values(recording, variable, trial, rows, places)
    lows, highs = (
        np.nan_to_num(f.reduce(values + sign * error)) for f, sign in ((np.fmin, -1), (np.fmax, 1))
    )
    shown = np.arange(places.size)
    if ids is None:
        shown = np.sort(np.argsort(lows - highs, kind="stable")[:_MAX_USUAL_CELLS])
    # A graded cell has no threshold, and its v has no unit.
    has_graded = (
        bool(request.graded) and request._network.members(recording.connectome)[traced[places[shown]]].any()
    )
    threshold = request.threshold_mv if column == "v_mv" and not has_graded else None
    if threshold is not None:
        lows, highs = np.minimum(lows, threshold), np.maximum(highs, threshold)
    cells, gap = traced[places[shown]], 0.25 * float(np.mean((highs - lows)[shown])) or 1.0

    ax, time_ms = charts.axes_for(ax, 7, min(1.7 + 0.6 * cells.size, 10)), request.parameters.time_ms
    firsts = np.arange(0, len(rows), ceil_div(len(rows), _MAX_POINTS))
    times, shift, heights = time_ms(every[rows.start] + every.step * firsts), 0.0, []
    for index, cell in zip(shown, cells, strict=True):
        # Each line keeps its true values, and is only drawn lower.
        shift -= highs[index] + gap if cells.size > 1 else 0
        on_row = {"transform": Affine2D().translate(0, shift) + ax.transData}
        y, margin = values[:, index], error[:, index]
        if firsts.size == len(rows):
            ax.plot(times, y, color=charts.COLOURS[0], linewidth=0.8, gid="trace", **on_row)
        else:  # Picking steps would miss peaks.
            extremes = np.stack([np.fmax.reduceat(y, firsts), np.fmin.reduceat(y, firsts)], axis=1).ravel()
            ax.plot(
                np.repeat(times, 2), extremes, color=charts.COLOURS[0], linewidth=0.8, gid="trace", **on_row
            )
        if trial is None:
            band = {"color": charts.COLOURS[0], "alpha": 0.25, "linewidth": 0}
            ax.fill_between(times, (y - margin)[firsts], (y + margin)[firsts], **band, **on_row)
        elif recording.recorded[cell]:
            steps = [spikes.step for spikes in recording.spikes(recording.marked(cell), window, trial)]
            ticks = highs[index] + 0.1 * gap, highs[index] + 0.6 * gap
            ax.vlines(time_ms(np.concatenate([[], *steps])), *ticks, charts.INK, linewidth=0.7, **on_row)
        if threshold is not None:
            ax.plot(times[[0, -1]], [threshold] * 2, "--", color=charts.GREY, linewidth=0.6, **on_row)
        heights.append((shift + lows[index], shift + highs[index]))
        shift += lows[index]

    ax.set_ylim(heights[-1][0] - 0.3 * gap, heights[0][1] + 0.8 * gap)
    name, unit = column.removesuffix("_mv"), " mV" * (column.endswith("_mv") and not has_graded)
    names, quantity = labels.cells(recording.neurons.iloc[cells]), f"{name} (mV)" if unit else name
    ax.set_ylabel(charts.text(quantity if cells.size == 1 else name))
    if cells.size > 1:
        ax.set_yticks(np.mean(heights, axis=1), [charts.text(name) for name in names], fontsize="small")
        ax.tick_params(axis="y", length=0)
        ax.spines["left"].set_visible(False)
        _scale_bar(ax, heights[-1][0], charts.round_below(3 * gap), unit)
    time_axis.finish(ax, recording, window)
    notes = [names[0]] * (cells.size == 1) + [
        over_trials(request.trials) if trial is None else f"trial {trial}"
    ]
    notes += [f"the {cells.size} of {places.size:,} that moved most"] * (cells.size < places.size)
    charts.note(
        ax, "; ".join(notes + [f"dashed: threshold, {threshold or 0:g} mV"] * (threshold is not None))
    )
    return ax


def _places(recording: Recording, traced: np.ndarray, ids: Any) -> np.ndarray:
    cells = recording.cells(ids)
    if (missing := recording.connectome.ids[np.setdiff1d(cells, traced)]).size:
        raise Error(f"Cell {missing[0]} was not traced. Add it to traces= of simulate.")
    if cells.size > _MAX_CELLS:
        raise Error(f"{cells.size:,} traces do not fit in one plot. Choose up to {_MAX_CELLS}.")
    return np.searchsorted(traced, cells)


def _values(
    recording: Recording, variable: str | None, trial: int | None, window: range, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """[step, cell]: one trial's values, or their mean; and its standard error, or 0."""
    trials = recording.traces(variable)[1]
    chosen = trials if trial is None else itertools.islice(trials, trial, trial + 1)
    mean, squares = np.zeros((2, len(window), places.size))
    for count, values in enumerate(chosen, 1):  # Welford's update
        values = values[window.start : window.stop, places]
        change = np.where(np.isfinite(values), values, np.nan) - mean
        mean += change / count
        squares += change * change * (1 - 1 / count)
    return mean, np.sqrt(squares / max(count - 1, 1) / count)


def _scale_bar(ax: Any, bottom: float, size: float, unit: str) -> None:
    beside = {"transform": ax.get_yaxis_transform(), "clip_on": False}
    ax.plot(
        [1.015] * 2, [bottom, bottom + size], color=charts.INK, linewidth=1.5, solid_capstyle="butt", **beside
    )
    ax.text(1.025, bottom + size / 2, f"{size:g}{unit}", va="center", fontsize="small", **beside)
