"""Spikes as ticks, a row for each cell and trial."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bitforbit.brain.connectome import labels
from bitforbit.brain.results.plots import time_axis
from bitforbit.brain.results.plots.groups import Group, grouped
from bitforbit.brain.results.recording import Recording
from bitforbit.core.errors import whole_number
from bitforbit.core.sizes import ceil_div
from bitforbit.core.text import counted
from bitforbit.report import charts

MAX_ROWS = 300  # unless the user names more cells
MAX_TICKS = 100_000  # More spikes are drawn as an image.
_MAX_VECTOR_TICKS = 20_000
_NAME_POINTS = 13
_IMAGE = 1_000  # rows and bins
_MAX_GROUPS, _MAX_USUAL_GROUPS = 24, 7


def draw(
    recording: Recording, ids: Any, by: labels.By | None, trial: int | None, window: range, ax: Any
) -> Any:
    request, usual = recording.request, recording.active() if ids is None else np.zeros(0, np.int64)
    groups = grouped(
        recording, ids, by, usual, _MAX_USUAL_GROUPS if usual.size > 60 and by is None else _MAX_GROUPS
    )
    asked = sum(group.cells.size for group in groups)
    if ids is not None and by is None and not isinstance(ids, Mapping):
        groups = _by_kinds_that_fired(recording, groups)
    shown = _sampled(groups) if ids is None else groups
    sizes = np.array([group.cells.size for group in shown])
    members = recording.marked(np.concatenate([group.cells for group in shown]))
    recording.require(members)
    if trial is not None:
        trial = whole_number(trial, "trial", 0, request.trials - 1)
    elif sizes.sum() * request.trials > MAX_ROWS or request.trials == 1:
        trial = int(
            next(iter(recording.counts[0, members[recording.counts[1]]]), 0)
        )  # the first with a spike
    repeats = request.trials if trial is None else 1
    firsts = np.concatenate([[0], np.cumsum(sizes)]) * repeats
    rows = int(firsts[-1])

    ticks: list[np.ndarray] = [np.zeros((2, 0), np.int64)]
    row_size, bin_size = ceil_div(rows, _IMAGE), ceil_div(len(window), _IMAGE)
    image, total = np.zeros((ceil_div(rows, row_size), ceil_div(len(window), bin_size)), np.int64), 0
    for spikes in recording.spikes(members, window, trial):
        for first, group in zip(firsts, shown, strict=False):  # A cell may be in several.
            kept = np.flatnonzero(recording.marked(group.cells)[spikes.cell])
            row = (
                first
                + np.searchsorted(group.cells, spikes.cell[kept]) * repeats
                + spikes.trial[kept] % repeats
            )
            np.add.at(image, (row // row_size, (spikes.step[kept] - window.start) // bin_size), 1)
            if (total := total + kept.size) <= MAX_TICKS:
                ticks.append(np.stack([row, spikes.step[kept]]))

    ax = charts.axes_for(ax, 7, float(np.clip(1.8 + max(rows / 40, charts.ROW_IN * len(shown)), 2.2, 5.5)))
    colours = _colours(len(shown))[np.repeat(np.arange(len(shown)), sizes * repeats)]
    time_ms = request.parameters.time_ms
    if total <= MAX_TICKS:
        tick_rows, tick_steps = np.concatenate(ticks, axis=1)
        _ticks(ax, tick_rows, tick_steps, colours, time_ms)
    else:
        pixels = np.repeat(colours[::row_size, None], image.shape[1], axis=1)
        pixels[..., 3] = np.minimum(image / np.quantile(image[image > 0], 0.9), 1)
        stop = window.start + image.shape[1] * bin_size
        extent = (time_ms(window.start), time_ms(stop), len(image) * row_size, 0)
        ax.imshow(pixels, extent=extent, aspect="auto", interpolation="antialiased", zorder=2)
    for first in firsts[1:-1]:
        ax.axhline(first, color=charts.FAINT, linewidth=0.5, zorder=1)
    ax.set_ylim(rows * 1.005, 0)
    _name_groups(ax, [group.label(recording) for group in groups], firsts)
    time_axis.finish(ax, recording, window)
    cells = sum(group.cells.size for group in groups)
    which = f"trial {trial}" if trial is not None else f"{counted(repeats, 'trial')} for each cell"
    which += f"; without {counted(asked - cells, 'cell')} of silent types" * (cells < asked)
    charts.note(
        ax, which + f"; a sample of {sizes.sum():,} of {cells:,} active cells" * int(sizes.sum() < cells)
    )
    return ax


def _by_kinds_that_fired(recording: Recording, groups: list[Group]) -> list[Group]:
    """Too many types get a coarser name. But if few of them fired, those alone are shown, by their own."""
    cells = np.sort(np.concatenate([group.cells for group in groups]))
    kinds = np.array(labels.kinds(recording.neurons.iloc[cells]), object)
    fired = np.unique(kinds[recording.fired[cells]])
    if len(set(kinds)) <= _MAX_GROUPS or cells.size > MAX_ROWS or not 0 < fired.size < _MAX_GROUPS:
        return groups
    return [Group(kind, cells[kinds == kind]) for kind in fired]


def _colours(count: int) -> np.ndarray:
    from matplotlib.colors import to_rgba_array

    palette = to_rgba_array([charts.INK] if count == 1 else charts.COLOURS)
    return palette[np.arange(count) % len(palette)]


def _ticks(ax: Any, row: np.ndarray, step: np.ndarray, colours: np.ndarray, time_ms: Any) -> None:
    """One broken line for each colour: far quicker, and smaller in a file, than an object for each spike."""
    distinct, colour_of = np.unique(colours, axis=0, return_inverse=True)
    width, gap = (0.9, 0.12) if len(colours) <= 60 else (0.7, 0)
    for index, colour in enumerate(distinct):
        kept = colour_of.ravel()[row] == index
        x, y = np.repeat(time_ms(step[kept]), 3), (row[kept, None] + [gap, 1 - gap, np.nan]).ravel()
        style = {
            "solid_capstyle": "butt" if gap else "projecting",
            "rasterized": row.size > _MAX_VECTOR_TICKS,
        }
        ax.plot(x, y, color=colour, linewidth=width, gid="spikes", snap=False, **style)


def _rising(values: np.ndarray) -> np.ndarray:
    """The nearest values that never fall. SciPy's isotonic regression takes a third of a second to import."""
    pools: list[list[float]] = []
    for value in values.tolist():
        pools.append([value])
        while len(pools) > 1 and np.mean(pools[-2]) > np.mean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return np.array([np.mean(pool) for pool in pools for _ in pool])


def _name_groups(ax: Any, names: list[str], firsts: np.ndarray) -> None:
    """Beside their rows, in their colours. Where groups are too thin for that, the names move apart."""
    line = min(_NAME_POINTS / (ax.bbox.height * 72 / ax.figure.dpi), 1 / len(names)) * firsts[-1]  # in rows
    apart = line * np.arange(len(names))
    middles = _rising((firsts[:-1] + firsts[1:]) / 2 - apart)
    ax.set_yticks(
        np.clip(middles, 0, firsts[-1] - apart[-1]) + apart,
        [charts.text(name) for name in names],
        fontsize="small",
    )
    ax.tick_params(axis="y", length=0)
    for name, colour in zip(ax.get_yticklabels(), _colours(len(names)), strict=True):
        name.set_color(0.8 * colour[:3])


def _sampled(groups: list[Group]) -> list[Group]:
    """Evenly spaced cells of each group. Small groups get more than their share, or they would not show."""
    sampled, room = list(groups), MAX_ROWS
    for done, index in enumerate(np.argsort([group.cells.size for group in groups], kind="stable")):
        name, cells = groups[index]
        size = max(min(cells.size, room // (len(groups) - done)), 1)
        sampled[index] = Group(name, cells[np.arange(size) * cells.size // size])
        room -= size
    return sampled
