"""Rates over time and by group, with their standard errors over the trials."""

from typing import Any

import numpy as np

from bitforbit.brain.connectome import labels
from bitforbit.brain.results.plots import time_axis
from bitforbit.brain.results.plots.groups import Group, grouped
from bitforbit.brain.results.recording import Recording
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.sizes import ceil_div
from bitforbit.report import charts

_BINS, _MAX_BINS = 50, 100_000
_MAX_CURVES, _MAX_USUAL_CURVES = 20, 7
_MAX_DOTS = 30  # trials


def mean_and_error(counts: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of each column of a sparse [trial, column] matrix. One trial has no error."""
    trials, counts = counts.shape[0], counts.astype(np.float64)
    mean = counts.sum(axis=0) / trials
    spread = np.maximum(counts.multiply(counts).sum(axis=0) / trials - mean * mean, 0)
    return mean, np.sqrt(spread / (trials - 1)) if trials > 1 else np.full(mean.shape, np.nan)


def over_trials(trials: int) -> str:
    return "one trial" if trials == 1 else f"mean ± s.e.m. of {trials:,} trials"


def bin_steps(recording: Recording, window: range, bin_ms: float | None, name: str, most: int) -> int:
    """The width of a bin. Without `bin_ms` it is a round number of steps that gives up to 50 bins."""
    if bin_ms is None:
        widths = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
        return next(width for width in widths if width * _BINS >= len(window))
    width, dt_ms = recording.request.parameters.steps(bin_ms, name), recording.request.parameters.dt_ms
    if width < (least := ceil_div(len(window), most)):
        raise Error(f"{name} is {bin_ms:g}. Give at least {least * dt_ms:.10g}, or a shorter window.")
    return width


def psth(
    recording: Recording, ids: Any, by: labels.By | None, bin_ms: float | None, window: range, ax: Any
) -> Any:
    usual = recording.active() if ids is None else np.zeros(0, np.int64)
    most = _MAX_USUAL_CURVES if by is None and not isinstance(ids, dict) else _MAX_CURVES
    groups = grouped(recording, ids, by, usual, most)
    width = bin_steps(recording, window, bin_ms, "bin_ms", _MAX_BINS)
    time_ms, edges = recording.request.parameters.time_ms, np.append(window[::width], window.stop)
    curves = []
    for group in groups:
        counts = recording.tally(
            recording.marked(group.cells),
            window,
            edges.size - 1,
            lambda spikes: (spikes.step - window.start) // width,
        )
        curves.append(np.array(mean_and_error(counts)) * 1000 / (group.cells.size * time_ms(np.diff(edges))))

    ax, lines = charts.axes_for(ax, 7, max(2.8, 0.8 + charts.ROW_IN * len(groups))), []
    for (mean, error), colour in zip(curves, charts.colours(len(groups)), strict=True):
        lines.append(ax.stairs(mean, time_ms(edges), baseline=None, color=colour, linewidth=1.2, gid="mean"))
        if recording.request.trials > 1:
            band = {"fill": True, "color": colour, "alpha": 0.25, "linewidth": 0, "gid": "error"}
            ax.stairs(mean + error, time_ms(edges), baseline=mean - error, **band)
    ax.set(ylim=(0, 1.04 * max(np.nansum(curve, axis=0).max() for curve in curves) or 1), ylabel="rate (Hz)")
    charts.legend(ax, lines, [group.label(recording) for group in groups], "cells that fired" * (ids is None))
    time_axis.finish(ax, recording, window)
    charts.note(ax, f"{over_trials(recording.request.trials)}; bins of {time_ms(width):.6g} ms")
    return ax


def _kin(recording: Recording, by: labels.By | None) -> np.ndarray:
    """The cells that may share a group with one that fired. Naming all cells would take most of the time."""
    kin = recording.fired | recording.stimulated | (by is not None)
    for column in (recording.neurons[name] for name in ("type", "name") if name in recording.neurons):
        kin |= column.isin(column[recording.fired].dropna()).to_numpy()
    return np.flatnonzero(kin)


def bars(recording: Recording, ids: Any, by: labels.By | None, top: int, window: range, ax: Any) -> Any:
    from scipy import sparse

    top, trials = whole_number(top, "top", 1, 500), recording.request.trials
    groups = grouped(recording, ids, by, _kin(recording, by), None)
    cells, sizes = np.concatenate([group.cells for group in groups]), np.array([g.cells.size for g in groups])
    membership = sparse.csr_array(
        (np.ones(cells.size, np.int64), (cells, np.repeat(np.arange(len(groups)), sizes))),
        (recording.connectome.n_neurons, len(groups)),
    )
    counts = recording.by_trial(recording.marked(cells), window) @ membership
    hz = trials / (sizes * recording.total_seconds(window))  # of one spike in a trial
    mean, error = np.array(mean_and_error(counts)) * hz
    ranked = np.argsort(-mean, kind="stable")[: np.count_nonzero(mean) if ids is None else None]
    if not ranked.size:
        raise Error(f"No cell fired from {recording.in_words(window)}. Name some cells, or widen the window.")
    shown = np.sort(ranked[:top]) if isinstance(ids, dict) else ranked[:top]

    ax = charts.axes_for(ax, 5, 1 + charts.ROW_IN * max(shown.size, 4))
    rows = charts.name_rows(ax, [groups[index].label(recording) for index in shown])
    ax.barh(rows, mean[shown], 0.72, color=[_colour(recording, groups[index]) for index in shown], alpha=0.55)
    if trials > 1:
        ax.hlines(
            rows, (mean - error)[shown], (mean + error)[shown], "black", linewidth=1.3, zorder=3, gid="error"
        )
    if 1 < trials <= _MAX_DOTS:
        heights = rows + np.linspace(-0.24, 0.24, trials)[:, None]
        ax.plot(
            (counts[:, shown].toarray() * hz[shown]).ravel(),
            heights.ravel(),
            ".",
            color=charts.GREY,
            markersize=2,
        )
    ax.set(xlim=(0, None if mean.any() else 1), xlabel=f"rate, {recording.in_words(window)} (Hz)")
    some = f"top {shown.size} of {ranked.size:,}; " * (shown.size < ranked.size)
    charts.note(ax, some + over_trials(trials))
    return ax


def _colour(recording: Recording, group: Group) -> str:
    return charts.STIMULUS if recording.stimulated[group.cells].all() else charts.COLOURS[0]
