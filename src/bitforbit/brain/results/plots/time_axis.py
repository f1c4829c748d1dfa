"""The time axis that rasters, histograms and traces share, with the stimuli marked along its top."""

from typing import Any

import numpy as np

from bitforbit.brain.results import stimulus_times
from bitforbit.brain.results.recording import Recording
from bitforbit.report import charts

_MAX_MARKS = 5
_MAX_INTERVALS = 2_000
_MARK_POINTS = 16  # the height of a bar with its label


def finish(ax: Any, recording: Recording, window: range) -> None:
    """Call this once the y limits are set. It adds room for the marks."""
    start, stop = (recording.request.parameters.time_ms(step) for step in (window.start, window.stop))
    ax.set(xlim=(start, stop), xlabel="time (ms)")
    marks = [
        period._replace(times_ms=np.clip(times, start, stop))
        for period in stimulus_times.periods(recording)
        if (times := period.times_ms[(period.times_ms[:, 0] < stop) & (period.times_ms[:, 1] > start)]).size
    ]
    if len(marks) > _MAX_MARKS:
        marks, rest = marks[: _MAX_MARKS - 1], marks[_MAX_MARKS - 1 :]
        times = np.concatenate([mark.times_ms for mark in rest])
        silences = all(mark.silences for mark in rest)
        marks.append(stimulus_times.Period(f"{len(rest):,} more stimuli", silences, times))
    if not marks:
        return
    low, high = ax.get_ylim()
    ax.set_yticks([tick for tick in ax.get_yticks() if min(low, high) <= tick <= max(low, high)])
    row = min(_MARK_POINTS / (ax.bbox.height * 72 / ax.figure.dpi), 0.5 / len(marks))  # of the axes' height
    data = 1 - row * len(marks)
    ax.set_ylim(low, low + (high - low) / data)
    ax.spines["left"].set_bounds(low, high)
    across = ax.get_xaxis_transform()
    for place, (name, silences, times) in enumerate(marks):
        times = _merged(times, (stop - start) / _MAX_INTERVALS)
        colour = charts.GREY if silences else charts.STIMULUS
        bars, bottom = np.stack([times[:, 0], times[:, 1] - times[:, 0]], axis=1), 1 - row * (place + 0.88)
        ax.broken_barh(
            bars, (bottom, 0.15 * row), transform=across, color=colour, linewidth=0.5, gid="stimulus"
        )
        if not silences and bars[:, 1].sum() < stop - start:
            ax.broken_barh(
                bars, (0, data), transform=across, color="black", alpha=0.05, linewidth=0, zorder=0.5
            )
        is_late = times[0, 0] > start + 0.6 * (stop - start)
        x, side = (times[-1, 1], "right") if is_late else (times[0, 0], "left")
        ax.text(x, bottom + 0.28 * row, charts.text(name, 60), transform=across, ha=side, fontsize="x-small")


def _merged(times: np.ndarray, gap: float) -> np.ndarray:
    """Join intervals whose gap is too small to see."""
    times = times[np.argsort(times[:, 0])]
    stops = np.maximum.accumulate(times[:, 1])
    firsts = np.flatnonzero(np.append(True, times[1:, 0] - stops[:-1] > gap))
    return np.stack([times[firsts, 0], np.maximum.reduceat(times[:, 1], firsts)], axis=1)
