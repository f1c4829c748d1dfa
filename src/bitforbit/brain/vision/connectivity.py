"""Counts of the edges between groups of cells, and of the cells within each group."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.core.progress import Progress

BREAKDOWNS = ("type", "instance", "side", "transmitter")
_EDGE_COLUMNS = (
    "source",
    "target",
    "edges",
    "synapses",
    "source_cells",
    "target_cells",
    "mean_synapses",
    "median_synapses",
    "most_synapses",
    "inhibitory_synapses",
    "mute_synapses",
    "excitatory_synapses",
)


def edges_between(cns: Connectome, groups: pd.Categorical, progress: Progress) -> pd.DataFrame:
    """A row for each ordered pair of groups that an edge joins. Cells without a group are left out."""
    names = list(groups.categories)
    size = len(names) + 1
    codes = np.where(groups.codes < 0, len(names), groups.codes).astype(np.int8)
    sends, receives = np.zeros((2, cns.n_neurons, size), bool)  # [cell, the group at the other end]
    # Few (pair, sign, count) occur, so their frequencies are small, and give every statistic exactly.
    tallies, done = [pd.Series([], np.zeros(0, np.int64), np.int64)], 0
    kinds = (codes.astype(np.int64) * size * 3 + cns.signs + 1) << 32
    offsets = codes.astype(np.int64) * 3 << 32
    wiring = Wiring(cns.ids, cns.signs, cns.row_starts, cns.targets, cns.counts)
    for sources, targets, counts in wiring.pieces():
        progress("Counting edges", done, cns.n_edges)
        done += counts.size
        sends[sources, codes[targets]] = receives[targets, codes[sources]] = True
        keys, frequencies = np.unique(kinds[sources] + offsets[targets] + counts, return_counts=True)
        tallies.append(pd.Series(frequencies, keys))
    tally = pd.concat(tallies).groupby(level=0).sum()
    keys, frequencies = tally.index.to_numpy(), tally.to_numpy()
    (pairs, signs), counts = np.divmod(keys >> 32, 3), keys & 0xFFFFFFFF

    rows = []
    for pair in np.unique(pairs).tolist():
        source, target = divmod(pair, size)
        if len(names) in (source, target):
            continue
        ours = pairs == pair
        synapses = counts[ours] * frequencies[ours]
        edges, total = int(frequencies[ours].sum()), int(synapses.sum())
        rows.append(
            (
                *(names[source], names[target], edges, total),
                int(sends[codes == source, target].sum()),
                int(receives[codes == target, source].sum()),
                *(total / edges, _median(counts[ours], frequencies[ours]), int(counts[ours].max())),
                *(int(synapses[signs[ours] == sign].sum()) for sign in range(3)),
            )
        )
    return pd.DataFrame(rows, columns=_EDGE_COLUMNS)


def _median(values: np.ndarray, frequencies: np.ndarray) -> float:
    order = np.argsort(values)
    ends = np.cumsum(frequencies[order])
    middles = np.searchsorted(ends, [(ends[-1] - 1) // 2, ends[-1] // 2], "right")
    return int(values[order][middles].sum()) / 2


def commonest(values: pd.Series) -> dict[str, int]:
    """Cells by value. A blank is the empty text."""
    return ranked(values.astype("string").fillna("").value_counts())


def ranked(tally: pd.Series) -> dict[str, int]:
    """The greatest first, and ties by name: pandas leaves their order to the processor's sort."""
    pairs = zip(tally.index.tolist(), tally.tolist(), strict=True)
    return dict(sorted(pairs, key=lambda each: (-each[1], each[0])))


def breakdowns(cells: pd.DataFrame, groups: Mapping[str, np.ndarray]) -> dict[str, dict[str, dict[str, int]]]:
    """[group][annotation][value]: cells. `groups` holds a mask for each."""
    return {
        name: {column: commonest(cells[column][mask]) for column in BREAKDOWNS}
        for name, mask in groups.items()
    }
