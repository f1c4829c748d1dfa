"""The pictures of a calibration's report."""

from typing import TYPE_CHECKING

import numpy as np

from bitforbit import report
from bitforbit.core.sizes import ceil_div
from bitforbit.rig.results.calibration import Calibration, Diagnosis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DRAWN = 40_000
_FAR_M = 1000.0
_BINS = 80
_SOURCE, _TARGET, _BEFORE = report.COLOURS[0], report.COLOURS[1], "#999999"


def _thinned(points: np.ndarray) -> np.ndarray:
    finite = points[np.isfinite(points).all(1)].astype(np.float64)
    return finite[:: max(1, ceil_div(len(finite), _MAX_DRAWN))]


def _view(axes: "Axes", clouds: list[np.ndarray], up: int, low: np.ndarray, high: np.ndarray) -> None:
    for points, colour, name in zip(clouds, (_SOURCE, _TARGET), ("source", "target"), strict=True):
        size = float(np.clip(150 / np.sqrt(1 + len(points)), 0.9, 2.0))
        axes.plot(points[:, 0], points[:, up], ".", ms=size, mew=0, alpha=0.6, color=colour, label=name)
    axes.set(xlim=(low[0], high[0]), ylim=(low[up], high[up]), xlabel="x (m)", ylabel=f"{'xyz'[up]} (m)")
    axes.set_aspect("equal")


def clouds(diagnosis: Diagnosis) -> report.Picture | None:
    source, before, after = map(_thinned, (diagnosis.source, diagnosis.before, diagnosis.after))
    if not len(after):
        return None
    # Matplotlib would label a map's coordinates with their first digits only.
    middle = np.median(after, axis=0)
    origin = np.round(middle) if np.abs(middle).max() > _FAR_M else np.zeros(3)
    source, before, after = source - origin, before - origin, after - origin
    # A few far returns would shrink the rest to a dot.
    low, high = np.percentile(after, [2, 98], axis=0)
    centre, half = (low + high) / 2, max(1.0, 0.55 * float((high - low).max()))
    half_sizes = np.array([half, half, max(half / 3, 0.55 * (high - low)[2])])
    aspect = half_sizes[2] / half
    with report.figure(9.0, 5.1 + 3.9 * aspect) as figure:
        grid = figure.subplots(2, 2, height_ratios=[1, aspect])
        for column, (target, title) in enumerate([(before, "At the guess"), (after, "Calibrated")]):
            for row, side in enumerate(["from above", "from the side"]):
                _view(grid[row, column], [source, target], 1 + row, centre - half_sizes, centre + half_sizes)
                grid[row, column].set_title(f"{title}, {side}")
        figure.legend(
            *grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2, markerscale=8
        )
        caption = f"{len(source):,} source points and {len(after):,} target points."
        if origin.any():
            caption += f" The axes count from ({', '.join(f'{value:.0f}' for value in origin)}) m."
        return report.Picture(report.png(figure), caption)


def residuals(result: Calibration, diagnosis: Diagnosis) -> report.Picture | None:
    total = len(diagnosis.residuals_after_m)
    before, after = (
        1e3 * values[np.isfinite(values)]
        for values in (diagnosis.residuals_before_m, diagnosis.residuals_after_m)
    )
    if not len(before) + len(after):
        return None
    wide = max(1e3 * result.gate_m, float(np.percentile(np.abs(np.concatenate([before, after])), 98)), 1.0)
    close = float(np.clip(6 * np.median(np.abs(after)), 0.01, wide)) if len(after) else wide
    with report.figure() as figure:
        for axes, limit, title in zip(figure.subplots(1, 2), (wide, close), ("All", "Close up"), strict=True):
            for values, colour, name in ((before, _BEFORE, "at the guess"), (after, _TARGET, "calibrated")):
                counts, edges = np.histogram(values, _BINS, (-limit, limit))
                axes.stairs(100 * counts / total, edges, color=colour, fill=True, alpha=0.6, label=name)
            axes.set(title=title, xlabel="distance from the plane (mm)", ylabel="% of target points")
        figure.axes[0].legend()
        return report.Picture(
            report.png(figure),
            f"Of {total:,} target points, {len(before):,} have a plane of the source nearby at the guess, "
            f"and {len(after):,} at the result.",
        )


def costs(result: Calibration, diagnosis: Diagnosis) -> report.Picture | None:
    if not len(diagnosis.offsets_s):
        return None
    with report.figure() as figure:
        axes = figure.subplots()
        axes.plot(1e3 * diagnosis.offsets_s, diagnosis.costs, ".-", color=_SOURCE)
        axes.axvline(1e3 * result.offset_s, color=_TARGET, label=f"result, {1e3 * result.offset_s:.3f} ms")
        axes.set(xlabel="offset added to the target's times (ms)", ylabel="mean robust cost", ylim=(0, None))
        axes.legend()
        return report.Picture(
            report.png(figure),
            "The cost along the offset, with the mount held. A flat curve means that the motion does not "
            "show the offset. A valley alone does not prove that it does: the mount may be able to follow.",
        )
