"""Which cell types keep an ignited network going: ranked by what they feed back, and tested by silencing."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.baseline import FACTOR
from bitforbit.brain.experiments.edits import edges_of
from bitforbit.brain.experiments.groups import NO_CELLS
from bitforbit.brain.experiments.ignition.continuation import Continuation
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.request import Request

TYPES_TESTED_ALONE = 10
_TESTED_TRIALS = 3
COLUMNS = ["type", "cells", "late_cells", "late_spikes", "feedback_share", "left_if_silenced"]


def late_counts(simulator: Simulator, continuation: Continuation) -> tuple[pd.DataFrame, np.ndarray]:
    """Trial, id and spikes of the cells that fired in the late window; and each trial's late spikes.

    Under a model whose cells may fire unprovoked, only what goes well beyond that counts, unless the trial
    ignites without any stimulus too.
    """

    def within_window(request: Request) -> pd.Series:
        runs = (simulator.run(replace(request, duration_ms=ms)) for ms in continuation.window_ms)
        before, after = (run.counts.set_index(["trial", "id"])["spikes"] for run in runs)
        return after - before.reindex(after.index, fill_value=0)

    request = continuation.request
    late = within_window(request)
    if request.definition is None:
        totals = late.groupby("trial").sum().reindex(range(request.trials), fill_value=0).to_numpy(np.int64)
    else:
        totals = continuation.late_and_active(simulator)[0]
        untouched = replace(continuation, request=replace(request, stimuli=(), lights=()))
        is_calm = untouched.late_and_active(simulator)[0][late.index.get_level_values("trial")] == 0
        late -= FACTOR * is_calm * within_window(untouched.request).reindex(late.index, fill_value=0)
    rows = late[late > 0].reset_index()
    return rows[totals[rows["trial"]] > 0], totals


def _feedback(cns: Connectome, cells: np.ndarray, spikes: np.ndarray) -> np.ndarray:
    """Each cell's spikes, times its synapses onto those of `cells` that excite it again by some path.

    A cell that only follows the activity, however fast it fires, has none.
    """
    from scipy import sparse

    position = np.full(cns.n_neurons, -1)
    excitatory = cns.signs[cells] > 0
    position[cells[excitatory]] = np.flatnonzero(excitatory)
    sources, edges = edges_of(cns.row_starts, cells[excitatory])
    inside = position[cns.targets[edges]] >= 0
    pre, post = position[sources[inside]], position[cns.targets[edges[inside]]]
    graph = sparse.csr_array((np.ones(pre.size, bool), (pre, post)), shape=(cells.size, cells.size))
    component = sparse.csgraph.connected_components(graph, connection="strong")[1]
    synapses = np.zeros(cells.size, np.int64)
    np.add.at(synapses, pre, np.where(component[pre] == component[post], cns.counts[edges[inside]], 0))
    return synapses * spikes


def sustainers(
    simulator: Simulator, continuation: Continuation, late: pd.DataFrame, late_spikes: np.ndarray
) -> tuple[pd.DataFrame, tuple[str, ...], np.ndarray]:
    """The ranked types; the first few of them whose joint silencing ends the activity; and their ids."""
    cns = simulator.connectome
    totals = late.groupby("id")["spikes"].sum()
    cells = cns.indices(totals.index.to_numpy())
    neurons = cns.neurons
    types = neurons["type"].astype(object).fillna("id=" + neurons["id"].astype(str).astype(object))
    members = types.groupby(types).indices
    rows = pd.DataFrame({"type": types.to_numpy()[cells], "late_cells": 1, "late_spikes": totals.to_numpy()})
    rows["feedback"] = _feedback(cns, cells, totals.to_numpy())
    ranked = rows.groupby("type").sum().sort_values("feedback", ascending=False, kind="stable").reset_index()
    ranked = ranked[ranked["feedback"] > 0]
    names = ranked["type"].tolist()

    trials = np.unique(late["trial"])[:_TESTED_TRIALS]
    first_trials = replace(continuation, request=replace(continuation.request, trials=int(trials[-1]) + 1))
    unsilenced = int(late_spikes[trials].sum())

    def ids_of(start: int, stop: int) -> np.ndarray:
        return np.concatenate([NO_CELLS, *(cns.ids[members[name]] for name in names[start:stop])])

    @functools.cache
    def share_left(start: int, stop: int) -> float:
        spikes, _ = first_trials.silenced(ids_of(start, stop)).late_and_active(simulator)
        return int(spikes[trials].sum()) / unsilenced

    table = ranked.assign(
        cells=[len(members[name]) for name in names],
        feedback_share=ranked["feedback"] / ranked["feedback"].sum(),
        left_if_silenced=[
            share_left(rank, rank + 1) if rank < TYPES_TESTED_ALONE else np.nan for rank in range(len(names))
        ],
    )
    needed = _smallest(lambda count: share_left(0, count) == 0, len(names))
    return table[COLUMNS], tuple(names[:needed]), ids_of(0, needed)


def _smallest(suffices: Callable[[int], bool], limit: int) -> int:
    """A count that suffices while one fewer does not, by doubling and bisection; 0 if `limit` does not."""
    low, high = 0, min(1, limit)
    while low < high and not suffices(high):
        low, high = high, min(2 * high, limit)
    if low == high:
        return 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
