"""The pictures of a visual audit's report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bitforbit import report
from bitforbit.brain.vision.labellings import AS_LABELLED, EXCITE, INHIBIT, UNMUTED
from bitforbit.brain.vision.layers import LAYERS
from bitforbit.brain.vision.result import VisualAudit
from bitforbit.core.sizes import ceil_div

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GREY = "#999999"
_LAYER_COLOURS = dict(zip(LAYERS, report.COLOURS, strict=False))
_LABELLING_COLOURS = {AS_LABELLED: report.COLOURS[-1]} | dict(
    zip((INHIBIT, EXCITE, UNMUTED), report.COLOURS, strict=False)
)
_SIGNS = {1: ("excitatory", report.COLOURS[1]), -1: ("inhibitory", report.COLOURS[0]), 0: ("mute", _GREY)}
_MAX_DISTANCES = 12  # Greater distances share the last column.


def _distance_names(count: int) -> list[str]:
    names = list(map(str, range(min(count, _MAX_DISTANCES))))
    return [*names[:-1], f"{names[-1]}+"] if count > _MAX_DISTANCES else names


def _capped_distances(counts: Sequence[int]) -> np.ndarray:
    return np.add.reduceat(np.array(counts), np.arange(min(len(counts), _MAX_DISTANCES)))


def layers(audit: VisualAudit) -> report.Picture:
    cells = audit.cells
    with report.figure(9, 2.8) as figure:
        left, right = figure.subplots(1, 2)
        counts = _capped_distances(audit.distances)
        bars = left.bar(_distance_names(len(audit.distances)), counts, color=_GREY)
        left.bar_label(bars, [f"{count:,}" for count in counts], fontsize=7, padding=1)
        left.set(xlabel="edges from the nearest photoreceptor", ylabel="cells")
        left.locator_params(axis="y", integer=True)
        starts = np.zeros(len(audit.layers))
        for sign, (name, colour) in _SIGNS.items():
            sizes = cells["layer"][cells["sign"] == sign].value_counts(sort=False).to_numpy()
            right.barh(list(audit.layers), sizes, left=starts, color=colour, label=name)
            starts = starts + sizes
        right.set(xlabel="cells", xlim=(0, 1.03 * starts.max()))
        right.locator_params(axis="x", integer=True, nbins=5)
        right.invert_yaxis()
        figure.legend(loc="outside upper right", ncols=len(_SIGNS), handlelength=1)
        return report.Picture(report.png(figure), "Cells by distance, and each layer's cells by sign.")


def _abbreviated(number: float) -> str:
    for unit, size in ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if number >= 0.9995 * size:
            return f"{number / size:.3g} {unit}"
    return f"{number:.0f}"


def _heatmap(axes: "Axes", shades: np.ndarray, texts: np.ndarray, colours: str) -> None:
    """Shades run from 0 to 1, and are NaN where there is nothing to show."""
    axes.imshow(shades, cmap=colours, vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere(~np.isnan(shades)):
        shade = shades[row, column]
        dark = shade > 0.6 if colours == "Blues" else abs(shade - 0.5) > 0.3
        ink = "white" if dark else "black"
        axes.text(column, row, texts[row, column], ha="center", va="center", fontsize=8, color=ink)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def wiring(edges: pd.DataFrame, groups: Sequence[str], what: str) -> report.Picture:
    def matrix(column: str) -> np.ndarray:
        wide = edges.pivot(index="source", columns="target", values=column)
        return wide.reindex(index=groups, columns=groups).to_numpy(float)

    synapses = matrix("synapses")
    balance = (matrix("excitatory_synapses") - matrix("inhibitory_synapses")) / synapses
    with report.figure(9, 1 + 0.4 * len(groups)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        shades = np.log1p(synapses) / np.log1p(np.nanmax(synapses))
        _heatmap(left, shades**3, np.vectorize(_abbreviated)(np.nan_to_num(synapses)), "Blues")
        _heatmap(right, (balance + 1) / 2, np.char.mod("%+.2f", balance), "RdBu_r")
        for axes, title in (left, "synapses"), (right, "(excitatory - inhibitory) / all"):
            axes.set_xticks(range(len(groups)), [name.replace(" ", "\n") for name in groups], fontsize=8)
            axes.set(title=title, xlabel="to")
        left.set_yticks(range(len(groups)), groups)
        left.set_ylabel("from")
        return report.Picture(report.png(figure), f"Synapses between {what}, and the balance of their signs.")


def depths(audit: VisualAudit) -> report.Picture:
    outcomes = [audit.outcome(test) for test in audit.stimuli]
    names = _distance_names(max(len(outcome.by_distance) for outcome in outcomes))
    shades = np.full((len(outcomes), len(names)), np.nan)
    texts = np.full(shades.shape, "", object)
    for row, outcome in enumerate(outcomes):
        active = _capped_distances([activity.active for activity in outcome.by_distance])
        cells = _capped_distances([activity.cells for activity in outcome.by_distance])
        shades[row, : cells.size] = np.sqrt(active / cells)
        between = " of " if len(names) <= 6 else "\nof "
        texts[row, : cells.size] = [f"{a:,}{between}{b:,}" for a, b in zip(active, cells, strict=True)]
    with report.figure(9, 0.7 + 0.32 * len(outcomes)) as figure:
        axes = figure.subplots()
        _heatmap(axes, shades, texts, "Blues")
        axes.set_xticks(range(len(names)), names)
        axes.set_yticks(range(len(outcomes)), list(audit.stimuli))
        axes.set_xlabel("edges from the nearest stimulated cell")
        picture = report.png(figure)
    return report.Picture(
        picture, "Propagation: the cells that fired at each distance, up to one beyond the test's depth."
    )


def time_courses(audit: VisualAudit) -> report.Picture:
    rows = ceil_div(len(audit.stimuli), 3)
    with report.figure(9, 0.6 + 1.7 * rows) as figure:
        panels = figure.subplots(rows, 3, squeeze=False).ravel()
        for axes, test in zip(panels, audit.stimuli, strict=False):
            outcome = audit.outcome(test)
            edges = np.array(outcome.bin_edges_ms)
            curves = [(outcome.stimulated_over_time, _GREY)]
            curves += [(outcome.downstream_over_time[name], rgb) for name, rgb in _LAYER_COLOURS.items()]
            for spikes, colour in curves:
                if any(spikes):
                    axes.stairs(spikes / np.diff(edges), edges, baseline=None, color=colour, linewidth=1.1)
            peak = max(np.max(spikes / np.diff(edges)) for spikes, _ in curves)
            axes.set_yscale("symlog", linthresh=1, linscale=0.5)
            axes.yaxis.set_major_formatter("{x:,.0f}")
            axes.set(title=test, xlim=(0, edges[-1]), ylim=(0, 2 * max(peak, 1)))
        for axes in panels[len(audit.stimuli) :]:
            axes.remove()
        figure.supxlabel("time (ms)", fontsize=9)
        figure.supylabel("spikes a millisecond", fontsize=9)
        colours = {"stimulated": _GREY} | _LAYER_COLOURS
        lines = [panels[0].plot([], [], color=colour, linewidth=3)[0] for colour in colours.values()]
        figure.legend(lines, list(colours), loc="outside upper center", ncols=len(colours), handlelength=1)
        picture = report.png(figure)
    return report.Picture(
        picture,
        "Spikes of the stimulated cells, and of each layer's other cells. Above 1 the scale is logarithmic.",
    )


def labellings(audit: VisualAudit) -> report.Picture:
    tried, tests = audit._tests["labelling"].unique(), list(audit.stimuli)
    height = 0.8 / len(tried)
    with report.figure(9, 0.9 + 0.14 * len(tests) * len(tried)) as figure:
        axes = figure.subplots()
        for place, labelling in enumerate(tried):
            spikes = [audit.outcome(test, labelling).downstream.spikes for test in tests]
            places = np.arange(len(tests)) - 0.4 + (place + 0.5) * height
            bars = axes.barh(places, spikes, height, color=_LABELLING_COLOURS[labelling], label=labelling)
            axes.bar_label(bars, [f"{count:,}" for count in spikes], fontsize=7, padding=2)
        axes.set_yticks(range(len(tests)), tests)
        axes.set(xlabel="downstream spikes", ylim=(len(tests) - 0.5, -0.5))
        axes.set_xlim(0, 1.08 * max(axes.dataLim.xmax, 1))
        axes.locator_params(axis="x", integer=True)
        figure.legend(loc="outside upper center", ncols=len(tried), handlelength=1)
        picture = report.png(figure)
    return report.Picture(picture, "The same input events, under each labelling.")
