"""Activity at the cells' positions, still and in motion."""

from typing import Any

import numpy as np

from bitforbit.brain.connectome.positions import positions_of
from bitforbit.brain.results.plots.rates import bin_steps
from bitforbit.brain.results.recording import Recording
from bitforbit.brain.results.stimulus_times import periods
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.text import counted
from bitforbit.report import charts

_VIEWS = ("xy", "xz", "yx", "yz", "zx", "zy")
_PIXELS = 240  # along the longer side of the silhouette
_MAX_DOTS = 5_000  # Fewer cells are drawn one by one, and stay vectors.
_MAX_FRAMES = 2_000
_DECADES = 3


def rate_colours(hz: np.ndarray) -> Any:
    """A logarithmic scale from yellow to purple, on which 0 is grey."""
    from matplotlib import cm, colormaps, colors

    high = float(hz.max(initial=0)) or 1.0
    low = float(np.clip(hz[hz > 0].min(initial=high), high / 10**_DECADES, high / 10))
    shades = colors.ListedColormap(colormaps["inferno_r"](np.linspace(0.1, 0.82, 256)))
    return cm.ScalarMappable(colors.LogNorm(low, high), shades.with_extremes(bad=charts.GREY))


def still(recording: Recording, ids: Any, view: str | None, window: range, ax: Any) -> Any:
    members = recording.fired if ids is None else recording.connectome._members(ids)
    hz = recording.totals(members, window) / recording.total_seconds(window)
    ax, points, dots = _scene(recording, view, hz, int(np.count_nonzero(hz)), ax)
    _show(dots, points, np.flatnonzero(hz), hz[hz > 0])
    charts.note(ax, f"{recording.in_words(window)}; {_census(points, np.flatnonzero(hz))}")
    return ax


def animation(
    recording: Recording,
    ids: Any,
    view: str | None,
    frame_ms: float | None,
    trial: int | None,
    window: range,
    ax: Any,
) -> Any:
    from matplotlib.animation import FuncAnimation
    from scipy import sparse

    request = recording.request
    members = recording.fired if ids is None else recording.connectome._members(ids)
    trial = None if trial is None else whole_number(trial, "trial", 0, request.trials - 1)
    width = bin_steps(recording, window, frame_ms, "frame_ms", _MAX_FRAMES)
    edges_ms = request.parameters.time_ms(np.append(window[::width], window.stop))
    hz = sparse.csr_array((edges_ms.size - 1, members.size))  # [frame, cell]
    for spikes in recording.spikes(members, window, trial):
        hz += sparse.csr_array(
            (np.ones(spikes.cell.size), ((spikes.step - window.start) // width, spikes.cell)), hz.shape
        )
    hz.data *= np.repeat(1000 / np.diff(edges_ms), np.diff(hz.indptr)) / (
        request.trials if trial is None else 1
    )
    is_ours = ax is None
    ax, points, dots = _scene(recording, view, hz.data, int(np.diff(hz.indptr).max()), ax)
    stimuli = periods(recording)
    caption = ax.text(
        0, 1, "", transform=ax.transAxes, va="top", fontsize="small", color="#9c6500", in_layout=False
    )

    def show(frame: int) -> None:
        row, (start, stop) = slice(*hz.indptr[frame : frame + 2]), edges_ms[frame : frame + 2]
        _show(dots, points, hz.indices[row], hz.data[row])
        charts.note(ax, f"{start:,.10g} to {stop:,.10g} ms")
        on = [name for name, _, times in stimuli if ((times[:, 0] < stop) & (times[:, 1] > start)).any()]
        caption.set_text("\n".join(map(charts.text, on[:3])))

    class Movie(FuncAnimation):
        def _repr_html_(self) -> str:  # Matplotlib's own shows nothing until a setting is changed.
            return self.to_jshtml()

    show(0)
    if is_ours:
        from matplotlib import pyplot

        ax.figure.draw_without_rendering()
        ax.figure.set_layout_engine("none")  # The frames must not shift.
        if "inline" in pyplot.get_backend():  # A notebook would show the first frame as well.
            pyplot.close(ax.figure)
    return Movie(ax.figure, show, hz.shape[0], interval=100, cache_frame_data=False)


def _scene(
    recording: Recording, view: str | None, hz: np.ndarray, active: int, ax: Any
) -> tuple[Any, np.ndarray, Any]:
    """Draw all that does not move. Returns the axes, every cell's point, and the dots that `_show` fills."""
    from scipy import ndimage

    points, in_um = positions_of(recording.connectome)
    if view is None:  # the two widest axes
        spread = np.diff(np.nanquantile(points, [0.01, 0.99], axis=0), axis=0)[0]
        view = "xyz".replace("zyx"[spread[::-1].argmin()], "")
    if view not in _VIEWS:
        raise Error(f"view is {view!r:.40}. Give the axes that run right and down: {', '.join(_VIEWS)}.")
    points = points[:, ["xyz".index(axis) for axis in view]]
    known = points[~np.isnan(points[:, 0])]
    margin = 0.03 * float(np.ptp(known, axis=0).max()) or 1.0
    low, high = known.min(axis=0) - margin, known.max(axis=0) + margin
    shape = (high - low) / (high - low).max()

    ax = charts.axes_for(ax, 1.2 + max(5 * shape[0], 3), 0.5 + max(5 * shape[1], 2))
    if len(known) <= _MAX_DOTS:
        ax.scatter(*known.T, 6, charts.FAINT, linewidths=0)
    else:
        bins = np.ceil(shape * _PIXELS).astype(int)
        density = np.histogram2d(known[:, 0], known[:, 1], bins, list(zip(low, high, strict=True)))[0].T
        density = np.sqrt(ndimage.gaussian_filter(density, 0.8))
        extent = (low[0], high[0], high[1], low[1])
        ax.imshow(
            density, "binary", vmin=0, vmax=4.5 * np.quantile(density[density > 0], 0.98), extent=extent
        )
    scale, size = rate_colours(hz), float(np.clip(350 / np.sqrt(active + 1), 2.5, 22))
    style = {"linewidths": 0, "rasterized": active > _MAX_DOTS, "gid": "cells"}
    dots = ax.scatter([], [], size, [], cmap=scale.cmap, norm=scale.norm, **style)
    ax.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect="equal")
    ax.set_axis_off()
    ticks = [digit * 10.0**power for power in range(-9, 9) for digit in (1, 3)]
    ticks = [tick for tick in ticks if scale.norm.vmin <= tick <= scale.norm.vmax]
    charts.colour_bar(ax, scale, "rate (Hz)", ticks=ticks)
    if in_um:
        length = charts.round_below((high - low)[0] / 5)
        ax.plot(
            low[0] + margin + np.array([0, length]), [high[1] - margin] * 2, color=charts.INK, linewidth=2
        )
        place = {"xytext": (0, 4), "textcoords": "offset points", "ha": "center", "fontsize": "small"}
        ax.annotate(f"{length:g} µm", (low[0] + margin + length / 2, high[1] - margin), **place)
    return ax, points, dots


def _show(dots: Any, points: np.ndarray, cells: np.ndarray, hz: np.ndarray) -> None:
    order = np.argsort(hz, kind="stable")  # The fastest lie on top.
    order = order[~np.isnan(points[cells[order], 0])]
    dots.set_offsets(points[cells[order]])
    dots.set_array(hz[order])


def _census(points: np.ndarray, cells: np.ndarray) -> str:
    unplaced = int(np.isnan(points[cells, 0]).sum())
    return counted(cells.size, "active cell") + f", {unplaced:,} without a position" * bool(unplaced)
