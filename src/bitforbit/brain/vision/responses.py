"""What one test's spikes amount to."""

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
    """Of a set of cells."""

    cells: int
    active: int
    spikes: int
    first_spike_ms: float | None


@dataclass(frozen=True)
class Outcome:
    """Downstream cells are all that were not stimulated."""

    test: str
    labelling: str
    digest: str  # of the spikes, as `Run.digest`
    spikes: int
    depth: int  # the greatest distance from the stimulated cells to one that fired
    stimulated: Activity
    downstream: Activity
    descending: Activity = field(repr=False)
    motor: Activity = field(repr=False)
    downstream_descending: Activity = field(repr=False)
    downstream_motor: Activity = field(repr=False)
    mute: Activity = field(repr=False)  # cells with outputs, whose spikes reach nobody
    by_layer: dict[str, Activity] = field(repr=False)
    by_distance: list[Activity] = field(repr=False)  # from the stimulated cells, starting at 0
    downstream_types: dict[str, int] = field(repr=False)  # spikes of the busiest
    bin_edges_ms: list[float] = field(repr=False)
    stimulated_over_time: list[int] = field(repr=False)  # spikes in each bin
    downstream_over_time: dict[str, list[int]] = field(repr=False)  # the same, by layer


def outcome_of(test: str, labelling: str, run: Run, cells: pd.DataFrame, distance: np.ndarray) -> Outcome:
    """`distance` is from the stimulated cells. Spikes are tallied as they pass, and never held as a whole."""
    cns, steps, time_ms = run.connectome, run.request.steps, run.request.parameters.time_ms
    stimulated, layers = distance == 0, cells["layer"].cat.codes.to_numpy(np.int64)
    rows = np.where(stimulated, len(GROUPS), layers)
    bin_steps = ceil_div(steps, _MAX_BINS)
    edges = np.append(np.arange(0, steps, bin_steps), steps)
    course = np.zeros((len(GROUPS) + 1, edges.size - 1), np.int64)
    spikes, first = np.zeros(cns.n_neurons, np.int64), np.full(cns.n_neurons, _NEVER)
    index = pd.Index(cns.ids)
    for block in run.iter_spikes():
        cell, step = index.get_indexer(block["id"]), block["step"].to_numpy()
        np.add.at(spikes, cell, 1)
        np.minimum.at(first, cell, step)
        np.add.at(course.reshape(-1), rows[cell] * course.shape[1] + step // bin_steps, 1)

    def activity(mask: np.ndarray) -> Activity:
        own = spikes[mask]
        onset = time_ms(int(first[mask].min())) if own.any() else None
        return Activity(own.size, int(np.count_nonzero(own)), int(own.sum()), onset)

    descending, motor = cells["descending"].to_numpy(), cells["motor"].to_numpy()
    depth = int(distance[spikes > 0].max(initial=0))
    return Outcome(
        test=test,
        labelling=labelling,
        digest=run.digest,
        spikes=int(spikes.sum()),
        depth=depth,
        stimulated=activity(stimulated),
        downstream=activity(~stimulated),
        descending=activity(descending),
        motor=activity(motor),
        downstream_descending=activity(descending & ~stimulated),
        downstream_motor=activity(motor & ~stimulated),
        mute=activity((cns.signs == 0) & (np.diff(cns.row_starts) > 0)),
        by_layer={name: activity(layers == code) for code, name in enumerate(GROUPS)},
        # One further than activity got, to show how many cells it failed to fire there.
        by_distance=[activity(distance == each) for each in range(min(depth + 1, distance.max()) + 1)],
        downstream_types=_busiest(cells["type"], np.where(stimulated, 0, spikes)),
        bin_edges_ms=time_ms(edges).tolist(),
        stimulated_over_time=course[-1].tolist(),
        downstream_over_time=dict(zip(GROUPS, course[:-1].tolist(), strict=True)),
    )


def _busiest(types: pd.Series, spikes: np.ndarray) -> dict[str, int]:
    names = types[spikes > 0].astype("string").fillna("")
    totals = pd.Series(spikes[spikes > 0], names.index).groupby(names).sum()
    return dict(islice(ranked(totals).items(), _MAX_TYPES))
