"""Summarises the spikes of one test."""

from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pandas as pd

from bitforbit.brain.results.run import Run
from bitforbit.brain.vision.connectivity import ranked
from bitforbit.brain.vision.layers import GROUPS
from bitforbit.core.sizes import ceil_div

_MAX_BINS = 50
_MAX_TYPES = 20
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Activity:
    """The activity of a set of cells in one test.

    Attributes:
        cells: The size of the set.
        active: How many of them fired.
        spikes: Their spikes.
        first_spike_ms: The time of the first, in ms, or None.
    """

    cells: int
    active: int
    spikes: int
    first_spike_ms: float | None


@dataclass(frozen=True)
class Outcome:
    """The result of one visual test under one labelling.

    Attributes:
        test: Its name, such as "A" or "C first order".
        labelling: Which signs the cells had; see `VisualAudit.outcome`.
        digest: The SHA-256 of its spikes, as `Run.digest`.
        spikes: The spikes of all cells.
        depth: The greatest distance, in edges, from the stimulated cells to a cell that fired.
        ignited: Whether the network kept firing long after the input ended, as `Run.ignited`.
        stimulated: The activity of the cells that got input.
        downstream: That of all other cells.
        descending: That of the descending neurons.
        motor: That of the motor neurons.
        downstream_descending: That of the descending neurons that got no input.
        downstream_motor: That of the motor neurons that got no input.
        mute: That of the cells that have outputs but no known sign, whose spikes reach no other cell.
        by_layer: That of each layer.
        by_distance: That at each distance from the stimulated cells, from 0 to one beyond `depth`.
        downstream_types: The downstream spikes of the 20 most active cell types.
        bin_edges_ms: The edges of the time bins, in ms.
        stimulated_over_time: The stimulated cells' spikes in each bin.
        downstream_over_time: The other cells' spikes in each bin, by layer.
    """

    test: str
    labelling: str
    digest: str
    spikes: int
    depth: int
    ignited: bool
    stimulated: Activity
    downstream: Activity
    descending: Activity = field(repr=False)
    motor: Activity = field(repr=False)
    downstream_descending: Activity = field(repr=False)
    downstream_motor: Activity = field(repr=False)
    mute: Activity = field(repr=False)
    by_layer: dict[str, Activity] = field(repr=False)
    by_distance: list[Activity] = field(repr=False)
    downstream_types: dict[str, int] = field(repr=False)
    bin_edges_ms: list[float] = field(repr=False)
    stimulated_over_time: list[int] = field(repr=False)
    downstream_over_time: dict[str, list[int]] = field(repr=False)


def outcome_of(test: str, labelling: str, run: Run, cells: pd.DataFrame, distance: np.ndarray) -> Outcome:
    """`distance` is from the stimulated cells. Spikes are counted a block at a time, to save memory."""
    cns, steps, time_ms = run.connectome, run.request.steps, run.request.parameters.time_ms
    stimulated, layers = distance == 0, cells["layer"].cat.codes.to_numpy(np.int64)
    rows = np.where(stimulated, len(GROUPS), layers)
    bin_steps = ceil_div(steps, _MAX_BINS)
    edges = np.append(np.arange(0, steps, bin_steps), steps)
    histogram = np.zeros((len(GROUPS) + 1, edges.size - 1), np.int64)
    spikes, first = np.zeros(cns.n_neurons, np.int64), np.full(cns.n_neurons, _NEVER)
    index = pd.Index(cns.ids)
    for block in run.iter_spikes():
        cell, step = index.get_indexer(block["id"]), block["step"].to_numpy()
        np.add.at(spikes, cell, 1)
        np.minimum.at(first, cell, step)
        np.add.at(histogram.reshape(-1), rows[cell] * histogram.shape[1] + step // bin_steps, 1)

    def activity(mask: np.ndarray) -> Activity:
        counts = spikes[mask]
        onset = time_ms(int(first[mask].min())) if counts.any() else None
        return Activity(counts.size, int(np.count_nonzero(counts)), int(counts.sum()), onset)

    descending, motor = cells["descending"].to_numpy(), cells["motor"].to_numpy()
    depth = int(distance[spikes > 0].max(initial=0))
    return Outcome(
        test=test,
        labelling=labelling,
        digest=run.digest,
        spikes=int(spikes.sum()),
        depth=depth,
        ignited=bool(run.ignited[0]),
        stimulated=activity(stimulated),
        downstream=activity(~stimulated),
        descending=activity(descending),
        motor=activity(motor),
        downstream_descending=activity(descending & ~stimulated),
        downstream_motor=activity(motor & ~stimulated),
        mute=activity((cns.signs == 0) & (np.diff(cns.row_starts) > 0)),
        by_layer={name: activity(layers == code) for code, name in enumerate(GROUPS)},
        # One further than activity got, to show how many cells it failed to fire there.
        by_distance=[activity(distance == hops) for hops in range(min(depth + 1, distance.max()) + 1)],
        downstream_types=_most_active_types(cells["type"], np.where(stimulated, 0, spikes)),
        bin_edges_ms=time_ms(edges).tolist(),
        stimulated_over_time=histogram[-1].tolist(),
        downstream_over_time=dict(zip(GROUPS, histogram[:-1].tolist(), strict=True)),
    )


def _most_active_types(types: pd.Series, spikes: np.ndarray) -> dict[str, int]:
    names = types[spikes > 0].astype("string").fillna("")
    totals = pd.Series(spikes[spikes > 0], names.index).groupby(names).sum()
    return dict(islice(ranked(totals).items(), _MAX_TYPES))
