"""The route from the stimuli to a read-out, as a diagram that runs from left to right."""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import labels
from bitforbit.report import charts

_EXCITES, _INHIBITS = "#595959", charts.COLOURS[0]
_HALF_BOX = 0.3  # of the distance between columns


def draw(edges: pd.DataFrame, stimulated: set[int], when: str, ax: Any) -> Any:
    """`edges` is what `Run.route` returns."""
    from matplotlib.patches import FancyBboxPatch

    nodes = {row.pre: (row.pre_hop, row.pre_hz, row.pre_ids) for row in edges.itertuples()}
    nodes |= {row.post: (row.post_hop, row.post_hz, row.post_ids) for row in edges.itertuples()}
    # An edge that skips a column gets a place in it, so that it passes behind no box.
    chains = [
        [row.pre, *((row.Index, hop) for hop in range(row.pre_hop + 1, row.post_hop)), row.post]
        for row in edges.itertuples()
    ]
    places = _places(chains, {name: hop for name, (hop, _, _) in nodes.items()})
    columns, half = max(hop for hop, _ in places.values()), max(abs(y) for _, y in places.values()) + 0.55
    ax = charts.axes_for(ax, 1.9 * columns + 1.5, max(0.55 * 2 * half + 0.5, 1.6))
    ax.set(xlim=(-_HALF_BOX - 0.05, columns + _HALF_BOX + 0.05), ylim=(half, -half))
    ax.set_axis_off()

    # A box that has its column to itself grows, so that its edges lie apart.
    heights = {
        name: 0.68
        if sum(x == hop for x, _ in places.values()) > 1
        else max(0.68, 0.3 * _degree(name, chains))
        for name, (hop, _, _) in nodes.items()
    }

    def port(chain: list[Any], end: int, neighbour: int) -> tuple[int, float]:
        """Edges meet a box side by side, in the order of where they come from or go."""
        others = sorted(places[other[neighbour]][1] for other in chains if other[end] == chain[end])
        rank, (x, y) = others.index(places[chain[neighbour]][1]), places[chain[end]]
        return x, y + ((rank + 0.5) / len(others) - 0.5) * heights[chain[end]]

    for chain, share in zip(chains, edges["share"], strict=True):
        _edge(ax, [port(chain, 0, 1), *(places[stop] for stop in chain[1:-1]), port(chain, -1, -2)], share)
    inhibitors = set(edges["pre"][edges["share"] < 0])
    for name, (hop, hz, ids) in nodes.items():
        colour = _INHIBITS if name in inhibitors else _EXCITES
        fill = "#fbe9c2" if stimulated.issuperset(ids) else "#e3eff7" if name in inhibitors else "#f2f2f2"
        corner = (hop - _HALF_BOX, places[name][1] - heights[name] / 2)
        style = "round,pad=0,rounding_size=0.03"
        shape = {"mutation_aspect": 3, "linewidth": 1.6 if hop == columns else 0.7, "zorder": 3}
        ax.add_patch(FancyBboxPatch(corner, 2 * _HALF_BOX, heights[name], style, fc=fill, ec=colour, **shape))
        short = labels.abridged(name)
        size = "small" if len(short) <= 16 else "x-small"
        ax.text(
            *places[name],
            f"{charts.text(short, 24)}\n{hz:.3g} Hz",
            ha="center",
            va="center",
            fontsize=size,
            zorder=4,
        )
    charts.note(ax, f"% of the target's excitation, {when}")
    return ax


def _degree(name: str, chains: list[list[Any]]) -> int:
    return max(sum(chain[end] == name for chain in chains) for end in (0, -1))


def _places(chains: list[list[Any]], hops: dict[str, int]) -> dict[Hashable, tuple[int, float]]:
    """Each node's column and height. Sorting by the mean height of neighbours undoes most crossings."""
    columns: list[list[Any]] = [[] for _ in range(max(hops.values()) + 1)]
    links = [pair for chain in chains for pair in itertools.pairwise(chain)]
    for stop in dict.fromkeys(stop for chain in chains for stop in chain):
        columns[hops[stop] if stop in hops else stop[1]].append(stop)
    heights: dict[Hashable, float] = {}

    def spread(column: list[Any]) -> None:
        sizes = np.array([1 if stop in hops else 0.4 for stop in column])
        heights.update(zip(column, (np.cumsum(sizes) - sizes / 2 - sizes.sum() / 2).tolist(), strict=True))

    def beside(stop: Any, side: int) -> float:
        return float(np.mean([heights[link[side]] for link in links if link[1 - side] == stop] or [1e6]))

    for column in columns:
        spread(column)
    for side in 0, 1, 0, 1, 0:
        for column in columns[1:] if side == 0 else columns[-2::-1]:
            column[:] = [
                column[index] for index in np.argsort([beside(stop, side) for stop in column], kind="stable")
            ]
            spread(column)
    return {stop: (hop, heights[stop]) for hop, column in enumerate(columns) for stop in column}


def _edge(ax: Any, points: list[tuple[int, float]], share: float) -> None:
    along = np.linspace(0, 1, 25)
    ease, pieces = along * along * (3 - 2 * along), []
    for (x, y), (next_x, next_y) in itertools.pairwise(points):
        pieces.append([x + _HALF_BOX + along * (next_x - x - 2 * _HALF_BOX - 0.03), y + ease * (next_y - y)])
    x, y = np.concatenate(pieces, axis=1)
    colour, width = _EXCITES if share > 0 else _INHIBITS, 0.6 + 4 * min(abs(share), 1)
    ax.plot(x, y, color=colour, linewidth=width, solid_capstyle="butt", alpha=0.8, gid="edge")
    head = {"marker": ">", "markeredgewidth": 0} if share > 0 else {"marker": "|", "markeredgewidth": 1.8}
    ax.plot(x[-1], y[-1], color=colour, markersize=4 + 1.2 * width, zorder=3.5, **head)
    percent = f"{100 * abs(share):.0f}" if abs(share) >= 0.01 else "<1"
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.6, "alpha": 0.85}
    ax.text(x[-14], y[-14], percent, ha="center", va="center", fontsize="x-small", color=colour, bbox=backing)
