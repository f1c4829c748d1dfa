"""Counts of the edges between groups of cells, and of the cells within each group."""

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.core.progress import Progress

BREAKDOWNS = ("type", "instance", "side", "transmitter")
_EDGE_COLUMNS = (
    *("source", "target", "edges", "synapses", "source_cells", "target_cells"),
    *(f"{kind}_synapses" for kind in ("mean", "median", "most", "inhibitory", "mute", "excitatory")),
)


def edges_between(cns: Connectome, groups: pd.Categorical, progress: Progress) -> pd.DataFrame:
    """A row for each ordered pair of groups that an edge joins. Cells without a group are left out."""
    names = list(groups.categories)
    size = len(names) + 1
    codes = np.where(groups.codes < 0, len(names), groups.codes).astype(np.int8)
    sends, receives = np.zeros((2, cns.n_neurons, size), bool)  # [cell, the group at the other end]
    # A histogram over (pair of groups, sign, synapse count) is small, and gives every statistic exactly.
    histograms, done = [pd.Series([], np.zeros(0, np.int64), np.int64)], 0
    source_keys = (codes.astype(np.int64) * size * 3 + cns.signs + 1) << 32
    target_keys = codes.astype(np.int64) * 3 << 32
    wiring = Wiring(cns.ids, cns.signs, cns.row_starts, cns.targets, cns.counts)
    for sources, targets, counts in wiring.pieces():
        progress("Counting edges", done, cns.n_edges)
        done += counts.size
        sends[sources, codes[targets]] = receives[targets, codes[sources]] = True
        keys, frequencies = np.unique(
            source_keys[sources] + target_keys[targets] + counts, return_counts=True
        )
        histograms.append(pd.Series(frequencies, keys))
    histogram = pd.concat(histograms).groupby(level=0).sum()
    keys, frequencies = histogram.index.to_numpy(), histogram.to_numpy()
    (pairs, signs), counts = np.divmod(keys >> 32, 3), keys & 0xFFFFFFFF

    rows = []
    for pair in np.unique(pairs).tolist():
        source, target = divmod(pair, size)
        if len(names) in (source, target):
            continue
        in_pair = pairs == pair
        synapses = counts[in_pair] * frequencies[in_pair]
        edges, total = int(frequencies[in_pair].sum()), int(synapses.sum())
        rows.append(
            (
                *(names[source], names[target], edges, total),
                int(sends[codes == source, target].sum()),
                int(receives[codes == target, source].sum()),
                *(total / edges, _median(counts[in_pair], frequencies[in_pair]), int(counts[in_pair].max())),
                *(int(synapses[signs[in_pair] == sign].sum()) for sign in range(3)),
            )
        )
    return pd.DataFrame(rows, columns=_EDGE_COLUMNS)


def _median(values: np.ndarray, frequencies: np.ndarray) -> float:
    order = np.argsort(values)
    ends = np.cumsum(frequencies[order])
    middles = np.searchsorted(ends, [(ends[-1] - 1) // 2, ends[-1] // 2], "right")
    return int(values[order][middles].sum()) / 2


def commonest(values: pd.Series) -> dict[str, int]:
    """The number of cells with each value, commonest first. Blanks count as the empty text."""
    return ranked(values.astype("string").fillna("").value_counts())


def ranked(histogram: pd.Series) -> dict[str, int]:
    """The greatest first, and ties by name: in pandas their order depends on the processor."""
    pairs = zip(histogram.index.tolist(), histogram.tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))
