"""Which cell types keep an ignited network going: ranked by what they feed back, and tested by silencing."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.edits import edges_of
from bitforbit.brain.experiments.ignition.detect import Aftermath
from bitforbit.brain.experiments.requests import NOBODY, Simulator
from bitforbit.brain.stimuli import Silence

TESTED_ALONE = 10
_TESTED_TRIALS = 3
COLUMNS = ["type", "cells", "late_cells", "late_spikes", "feedback_share", "left_if_silenced"]


def late_counts(simulator: Simulator, aftermath: Aftermath) -> pd.DataFrame:
    """Trial, id and spikes of the cells that fired late."""
    whole, before = (
        simulator.run(each).counts.set_index(["trial", "id"])["spikes"]
        for each in (aftermath.whole, aftermath.before)
    )
    late = whole - before.reindex(whole.index, fill_value=0)
    return late[late > 0].reset_index()


def feedback(cns: Connectome, cells: np.ndarray, spikes: np.ndarray) -> np.ndarray:
    """Each cell's spikes, times its synapses onto those of `cells` that excite it again by some path.

    A cell that only follows the activity, however fast it fires, has none.
    """
    from scipy import sparse

    place = np.full(cns.n_neurons, -1)
    exciting = cns.signs[cells] > 0
    place[cells[exciting]] = np.flatnonzero(exciting)
    sources, edges = edges_of(cns.row_starts, cells[exciting])
    among = place[cns.targets[edges]] >= 0
    pre, post, counts = place[sources[among]], place[cns.targets[edges[among]]], cns.counts[edges[among]]
    graph = sparse.csr_array((np.ones(pre.size, bool), (pre, post)), shape=(cells.size, cells.size))
    loop = sparse.csgraph.connected_components(graph, connection="strong")[1]
    synapses = np.zeros(cells.size, np.int64)
    np.add.at(synapses, pre, np.where(loop[pre] == loop[post], counts, 0))
    return synapses * spikes


def silenced(aftermath: Aftermath, ids: np.ndarray) -> Aftermath:
    """Silencing starts as the stimulus stops, so it tests what sustains the state and not what lights it."""
    silence = Silence(ids, aftermath.stop_ms)
    before, whole = (each.with_stimulus(silence) for each in (aftermath.before, aftermath.whole))
    return Aftermath(aftermath.stop_ms, before, whole)


def sustainers(
    simulator: Simulator, aftermath: Aftermath, late: pd.DataFrame
) -> tuple[pd.DataFrame, tuple[str, ...], np.ndarray]:
    """The ranked types; the first few of them whose joint silencing ends the activity; and their cells."""
    cns = simulator.connectome
    totals = late.groupby("id")["spikes"].sum()
    cells = cns.indices(totals.index.to_numpy())
    neurons = cns.neurons
    types = neurons["type"].astype(object).fillna("id=" + neurons["id"].astype(str).astype(object))
    members = types.groupby(types).indices
    rows = pd.DataFrame({"type": types.to_numpy()[cells], "late_cells": 1, "late_spikes": totals.to_numpy()})
    rows["feedback"] = feedback(cns, cells, totals.to_numpy())
    ranked = rows.groupby("type").sum().sort_values("feedback", ascending=False, kind="stable").reset_index()
    ranked = ranked[ranked["feedback"] > 0]
    names = ranked["type"].tolist()

    ignited = np.unique(late["trial"])[:_TESTED_TRIALS]
    first_trials = [
        replace(each, trials=int(ignited[-1]) + 1) for each in (aftermath.before, aftermath.whole)
    ]
    test = Aftermath(aftermath.stop_ms, *first_trials)
    untouched = int(late["spikes"][late["trial"].isin(ignited)].sum())

    def ids_of(first: int, last: int) -> np.ndarray:
        return np.concatenate([NOBODY, *(cns.ids[members[name]] for name in names[first:last])])

    @functools.cache
    def left(first: int, last: int) -> float:
        return int(silenced(test, ids_of(first, last)).late_spikes(simulator)[0, ignited].sum()) / untouched

    table = ranked.assign(
        cells=[len(members[name]) for name in names],
        feedback_share=ranked["feedback"] / ranked["feedback"].sum(),
        left_if_silenced=[left(i, i + 1) if i < TESTED_ALONE else np.nan for i in range(len(names))],
    )
    enough = _fewest(lambda count: left(0, count) == 0, len(names))
    return table[COLUMNS], tuple(names[:enough]), ids_of(0, enough)


def _fewest(suffices: Callable[[int], bool], most: int) -> int:
    """A count that suffices while one fewer does not, by doubling and halving; 0 if `most` does not."""
    low, high = 0, min(1, most)
    while low < high and not suffices(high):
        low, high = high, min(2 * high, most)
    if low == high:
        return 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
