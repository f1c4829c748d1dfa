"""Every candidate's effect on every read-out, as one clustered heat map."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.connectome import labels
from bitforbit.brain.screens.charts import IGNITED, largest
from bitforbit.report import charts

MAX_SIZE = 5_000  # rows, and columns. Clustering takes time and memory by their square.
_LINEAR_HZ = 1.0  # Effects are compared, and coloured, on a scale that is logarithmic beyond this.
_NAME_POINTS = 8.5
_TREE_IN = 0.55


class Order(NamedTuple):
    places: np.ndarray  # those kept, in the order in which they are drawn
    tree: np.ndarray  # SciPy's linkage of the first of them, renumbered to that order


def ordered(values: np.ndarray, ignited: np.ndarray, top: int) -> tuple[Order, Order]:
    """The `top` rows and columns with the largest effects, with like beside like. All have some effect."""
    scaled = np.arcsinh(np.nan_to_num(values) / _LINEAR_HZ)
    # Ignited rows look alike, and would decide the order of the columns.
    calm = scaled if ignited.all() else scaled * ~ignited[:, None]
    rows = _largest(np.abs(scaled).max(axis=1), np.abs(calm).max(axis=1), top)
    columns = _largest(np.abs(scaled[rows]).max(axis=0), np.abs(calm[rows]).max(axis=0), top)
    return _clustered(rows, scaled[rows][:, columns]), _clustered(columns, calm[rows][:, columns].T)


def _largest(sizes: np.ndarray, calm_sizes: np.ndarray, top: int) -> np.ndarray:
    """If nothing has an effect, the empty map is the result."""
    return np.sort(np.lexsort((-sizes, -calm_sizes))[: min(top, np.count_nonzero(sizes) or top)])


def _clustered(places: np.ndarray, profiles: np.ndarray) -> Order:
    """Average linkage by the angle between profiles, so that a weak and a strong form of one pattern meet."""
    from scipy.cluster import hierarchy
    from scipy.spatial import distance

    acting, tree = np.flatnonzero(profiles.any(axis=1)), np.zeros((0, 4))
    if acting.size > 1:
        tree = hierarchy.linkage(np.maximum(distance.pdist(profiles[acting], "cosine"), 0), "average")
        leaves = hierarchy.leaves_list(tree)
        is_leaf = tree[:, :2] < acting.size
        tree[:, :2][is_leaf] = np.argsort(leaves)[tree[:, :2][is_leaf].astype(int)]
        acting = acting[leaves]
    return Order(places[np.concatenate([acting, np.flatnonzero(~profiles.any(axis=1))])], tree)


def draw(
    ax: Any,
    values: np.ndarray,
    ignited: np.ndarray,
    candidates: Sequence[str],
    readouts: Sequence[str],
    top: int,
) -> Any:
    """`values` is [candidate, read-out], and `ignited` marks candidates."""
    from matplotlib.colors import SymLogNorm

    rows, columns = ordered(values, ignited, top)
    shown, ignited = values[rows.places][:, columns.places], ignited[rows.places]
    ax = charts.axes_for(ax, min(4.5 + 0.14 * shown.shape[1], 9), min(3 + 0.14 * shown.shape[0], 10))
    most = largest(shown, np.broadcast_to(ignited[:, None], shown.shape))
    norm = SymLogNorm(linear := min(_LINEAR_HZ, most), 0.5, -most, most)
    inches = ax.bbox.size / ax.figure.dpi
    bar = charts.heat_map(ax, shown, "RdBu_r", norm, "change (Hz)", pad=0.01)
    powers = 10.0 ** np.arange(np.floor(np.log10(linear)), np.floor(np.log10(most)) + 1)
    ticks = np.append(powers, 3 * powers[3 * powers <= most]) if most < 30 else powers
    bar.set_ticks([*-ticks, 0, *ticks])

    sizes = np.nan_to_num(np.abs(shown)) * (1 if ignited.all() else ~ignited[:, None])
    for side, axis, order, names, what in (
        (1, ax.yaxis, rows, candidates, "candidates"),
        (0, ax.xaxis, columns, readouts, "read-outs"),
    ):
        named = _named(sizes.max(axis=side), int(0.8 * inches[side] * 72 / _NAME_POINTS))
        axis.set_ticks(
            named, [charts.text(labels.abridged(names[place]), 24) for place in order.places[named]]
        )
        count = order.places.size
        which = (
            "" if count == len(names) else " with the largest effects" if count == top else " with an effect"
        )
        some = "; the strongest are named" * (named.size < count)
        axis.set_label_text(f"the {count:,} of " * bool(which) + f"{len(names):,} {what}{which}{some}")
        _tree(ax, order, bool(side), _TREE_IN / inches[1 - side])
    ax.tick_params(labelsize="x-small", length=2, width=0.4)
    ax.tick_params(axis="x", labelrotation=90)
    if ignited.any():
        lit = np.flatnonzero(ignited)
        beside = {"transform": ax.get_yaxis_transform(), "clip_on": False, "gid": "ignited"}
        ax.barh(lit, 0.008, 1, 1.0, color=IGNITED, edgecolor=IGNITED, linewidth=0.3, **beside)
        ax.set_ylim(len(shown) - 0.5, -0.5)
    return ax


def _named(sizes: np.ndarray, room: int) -> np.ndarray:
    """All places if there is room; else the strongest that leave room for one another's names."""
    if sizes.size <= room:
        return np.arange(sizes.size)
    free, named, gap = sizes > 0, [], -(-sizes.size // max(room, 1))
    for place in np.argsort(-sizes, kind="stable"):
        if free[place]:
            named.append(place)
            free[max(place - gap + 1, 0) : place + gap] = False
    return np.sort(np.array(named, int))


def _tree(ax: Any, order: Order, of_rows: bool, depth: float) -> None:
    """The dendrogram, to the right of the rows or above the columns. SciPy's own recurses, and overflows."""
    from matplotlib.collections import LineCollection

    if not (tree := order.tree).size:
        return
    across, height, forks = list(map(float, range(len(tree) + 1))), [0.0] * (len(tree) + 1), []
    for (a, b), level in zip(tree[:, :2].astype(int), tree[:, 2] / (tree[-1, 2] or 1), strict=True):
        forks.append([(across[a], height[a]), (across[a], level), (across[b], level), (across[b], height[b])])
        across.append((across[a] + across[b]) / 2)
        height.append(level)
    lines = np.array(forks)
    lines[..., 1] = 1.012 + depth * lines[..., 1]
    place = ax.get_yaxis_transform() if of_rows else ax.get_xaxis_transform()
    style: dict[str, Any] = {
        "colors": "#595959",
        "linewidths": 0.6 if len(tree) < 100 else 0.25,
        "clip_on": False,
    }
    ax.add_collection(
        LineCollection(list(lines[..., ::-1] if of_rows else lines), transform=place, **style), autolim=False
    )
    # Layouts make room for an inset, and not for lines.
    ax.inset_axes((1, 0, depth + 0.02, 1) if of_rows else (0, 1, 1, depth + 0.02)).set_axis_off()
