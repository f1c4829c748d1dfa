"""A connectome's totals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.csr import Wiring


@dataclass(frozen=True)
class Summary:
    """A connectome's totals.

    Attributes:
        neurons: The number of cells.
        edges: The number of connected pairs, whatever the sign of their source.
        synapses: The number of synapses in those edges.
        self_loops: The number of cells with an edge to themselves.
        isolated_cells: The number of cells with no edge, in or out.
        mute_cells: The number of cells of sign 0, whose spikes reach nobody.
        excitatory_cells: The number of cells of sign 1.
        inhibitory_cells: The number of cells of sign -1.
        transmitters: The number of cells with each, the commonest first; "missing" where none is known.
    """

    neurons: int
    edges: int
    synapses: int
    self_loops: int
    isolated_cells: int
    mute_cells: int
    excitatory_cells: int
    inhibitory_cells: int
    transmitters: dict[str, int]


def summary_of(wiring: Wiring, transmitters: pd.Series) -> Summary:
    connected, self_loops = np.diff(wiring.row_starts) > 0, 0
    for sources, targets, _ in wiring.pieces():
        connected[targets] = True
        self_loops += int(np.count_nonzero(sources == targets))
    inhibitory, mute, excitatory = np.bincount(wiring.signs + 1, minlength=3).tolist()
    tally = transmitters.fillna("missing").value_counts()
    return Summary(
        neurons=wiring.ids.size,
        edges=wiring.targets.size,
        synapses=int(wiring.counts.sum(dtype=np.int64)),
        self_loops=self_loops,
        isolated_cells=int(np.count_nonzero(~connected)),
        mute_cells=mute,
        excitatory_cells=excitatory,
        inhibitory_cells=inhibitory,
        transmitters=dict(sorted(tally.to_dict().items(), key=lambda item: (-item[1], item[0]))),
    )
