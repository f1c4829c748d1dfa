"""Which cells' spikes reached which others in a run.

A cell's drive onto another is its sign x its synapses x the rate at which its spikes arrived there. It is the
input that the simulator summed: silenced spikes and those still on their way are left out, and a spike that
was sent with less than full efficacy counts for that much.
"""

import graphlib
import itertools
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import labels, path_search
from bitforbit.brain.models.stepping import FULL_EFFICACY
from bitforbit.brain.results.recording import Recording
from bitforbit.brain.stimuli import Silence
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.text import counted

_MAX_SOURCES = 4  # stimuli with a node of their own


def arrivals(recording: Recording, members: np.ndarray, window: range) -> tuple[np.ndarray, np.ndarray]:
    """For each marked cell, its spikes that arrived within a window, and the sum of their efficacies."""
    request, delay = recording.request, recording.request.parameters.delay_steps
    silences = [
        (recording.connectome.indices(stimulus.ids), request.span(stimulus))
        for stimulus in request.stimuli
        if isinstance(stimulus, Silence)
    ]
    counts, efficacies = np.zeros(members.size, np.int64), np.zeros(members.size)
    for spikes in recording.spikes(members, range(window.start - delay, window.stop - delay), efficacy=True):
        sent = np.ones(spikes.cell.size, bool)
        for cells, span in silences:
            sent &= ~(
                recording.marked(cells)[spikes.cell] & (spikes.step >= span.start) & (spikes.step < span.stop)
            )
        counts += np.bincount(spikes.cell[sent], minlength=members.size)
        efficacies += np.bincount(spikes.cell, sent * spikes.efficacy / FULL_EFFICACY, members.size)
    return counts, efficacies


def drivers(recording: Recording, ids: Any, by: labels.By | None, window: range) -> pd.DataFrame:
    cns = recording.connectome
    columns = None if by is None else labels.filled_columns_of(recording.neurons, by)
    synapses = cns._wiring.synapses_with(cns._members(ids), "in")
    if recording.request.graded and (
        graded := np.count_nonzero(synapses[recording.request._network.members(cns)])
    ):
        raise Error(
            f"These cells get input from {counted(int(graded), 'graded cell')}, and drivers count only "
            "spikes. Trace those cells, or silence their types in a screen."
        )
    spikes, efficacies = arrivals(recording, (synapses > 0) & (cns.signs != 0), window)
    found = np.flatnonzero(efficacies)
    neurons, seconds = recording.neurons.iloc[found], recording.total_seconds(window)
    # Efficacies are multiples of a power of two, so these sums are exact, in any order.
    amounts = cns.signs[found] * synapses[found] * efficacies[found]
    table = pd.DataFrame(
        {"synapses": synapses[found], "spikes": spikes[found], "drive": amounts}, neurons.index
    )
    if columns is None:
        table = pd.concat([labels.described(neurons), table.reset_index(drop=True)], axis=1)
    else:  # Excitation and inhibition from one group must not cancel.
        table.insert(0, "cells", 1)
        keys = [neurons[name] for name in dict.fromkeys([*columns, "sign"])]
        table = table.groupby(keys, dropna=False, observed=True).sum()
    totals = np.where(table["drive"] > 0, amounts[amounts > 0].sum(), amounts[amounts < 0].sum())
    table = table.assign(drive=table["drive"] / seconds, share=table["drive"] / totals)
    table = table.sort_values("drive", key=abs, ascending=False, kind="stable")
    return table.reset_index(drop=columns is None, allow_duplicates=True)


def route(
    recording: Recording, readout: Any, sources: Any, by: labels.By | None, window: range, max_hops: int,
    top: int, inhibitors: int,
) -> pd.DataFrame:  # fmt: skip
    """The edges of the strongest paths of excitation. Node 0 is the read-out, and the sources follow it."""
    from scipy import sparse

    cns, everyone = recording.connectome, np.ones(recording.connectome.n_neurons, bool)
    ends = _ends(recording, readout, sources)
    efficacies = arrivals(recording, everyone, window)[1]
    node_of = _nodes(recording, ends, efficacies > 0, by)
    count = int(node_of.max()) + 1
    matrices = {sign: sparse.csr_array((count, count)) for sign in (1, -1)}
    for pre, post, synapses in cns._wiring.pieces():
        kept = np.flatnonzero((efficacies > 0).take(pre))
        kept = kept[node_of[post[kept]] >= 0]
        pre, post, amounts = pre[kept], post[kept], synapses[kept] * efficacies[pre[kept]]
        for sign in matrices:
            of = cns.signs[pre] == sign
            matrices[sign] += sparse.csr_array(
                (amounts[of], (node_of[pre[of]], node_of[post[of]])), (count, count)
            )
    excitation, inhibition = matrices.values()
    totals = excitation.sum(axis=0)

    # A path does not pass through a source, whose stimulus and not its input makes it fire.
    amounts = excitation.data * ((excitation.indices == 0) | (excitation.indices >= len(ends)))
    graph = path_search.Shares(
        excitation.indptr, excitation.indices, amounts, np.where(totals > 0, totals, 1)
    )
    paths = path_search.strongest(graph, np.arange(1, len(ends)), np.array([0]), max_hops, top)
    edges, hops = _layered(paths)
    rows = [(pre, post, excitation[pre, post]) for pre, post in edges]
    onto = inhibition[:, [0]].toarray()[:, 0] * (np.arange(count) > 0)
    for pre in np.argsort(-onto, kind="stable")[
        : whole_number(inhibitors, "inhibitors", 0, 100) if rows else 0
    ]:
        if onto[pre]:
            rows.append((pre, 0, -onto[pre]))
            hops.setdefault(pre, 0 if pre < len(ends) else hops[0] - 1)

    seconds = recording.total_seconds(window)
    nodes = _described(recording, node_of, hops, len(ends), by, recording.totals(everyone, window) / seconds)
    columns = [f"{end}{field}" for end in ("pre", "post") for field in ("", "_ids", "_hz", "_hop")]
    return pd.DataFrame(
        [(*nodes[pre], *nodes[post], amount / seconds, amount / totals[post]) for pre, post, amount in rows],
        columns=[*columns, "drive", "share"],
    )


def _ends(recording: Recording, readout: Any, sources: Any) -> list[np.ndarray]:
    """The cells of the read-out, and then those of each source. No cell comes twice."""
    ends = [recording.cells(readout)]
    for cells in recording.driven(_MAX_SOURCES) if sources is None else [recording.cells(sources)]:
        if (own := np.setdiff1d(cells, ends[0])).size:
            ends.append(own)
    if len(ends) == 1:
        raise Error(
            "A route needs a stimulated cell outside the read-out. Name where it starts, with sources=."
        )
    return ends


def _nodes(
    recording: Recording, ends: list[np.ndarray], active: np.ndarray, by: labels.By | None
) -> np.ndarray:
    """Each cell's node, or -1. Cells without the first annotation of `by` stay apart."""
    cells = np.flatnonzero(active & ~recording.marked(np.concatenate(ends)))
    codes = np.arange(cells.size)
    if by is not None:
        columns, neurons = labels.filled_columns_of(recording.neurons, by), recording.neurons.iloc[cells]
        groups = neurons.groupby(columns, dropna=False, observed=True).ngroup().to_numpy()
        codes = np.unique(np.where(neurons[columns[0]].isna(), -1 - codes, groups), return_inverse=True)[1]
    node_of = np.full(active.size, -1)
    node_of[cells] = len(ends) + codes
    for node, members in enumerate(ends):
        node_of[members] = node
    return node_of


def _layered(paths: list[path_search.Path]) -> tuple[list[tuple[int, int]], dict[int, int]]:
    """The paths' edges, and each node's column. A path that runs against stronger ones is left out."""
    edges: dict[tuple[int, int], None] = {}
    hops: dict[int, int] = {}
    for path in paths:
        more = edges | dict.fromkeys(itertools.pairwise(path.cells))
        if more.keys() == edges.keys():
            continue
        before: dict[int, list[int]] = {}
        for pre, post in more:
            before.setdefault(post, []).append(pre)
        try:
            order = list(graphlib.TopologicalSorter(before).static_order())
        except graphlib.CycleError:
            continue
        edges = more
        for node in order:
            hops[node] = max((hops[pre] + 1 for pre in before.get(node, [])), default=0)
    return list(edges), hops


def _described(
    recording: Recording,
    node_of: np.ndarray,
    hops: dict[int, int],
    ends: int,
    by: labels.By | None,
    hz: np.ndarray,
) -> dict[int, tuple[str, tuple[int, ...], float, int]]:
    """Each node's label, ids, mean rate and column."""
    members, names = [np.flatnonzero(node_of == node) for node in hops], []
    columns = [] if by is None else labels.columns_of(recording.neurons, by)
    for node, cells in zip(hops, members, strict=True):
        neurons = recording.neurons.iloc[cells]
        is_group = node >= ends and columns and neurons[columns[0]].notna().all()
        name = labels.joined(neurons[:1], columns)[0] if is_group else labels.shared(neurons)
        names.append(labels.sized(name, neurons) if name else counted(cells.size, "cell"))
    ids = [tuple(recording.connectome.ids[cells].tolist()) for cells in members]
    firsts = recording.neurons.iloc[[cells[0] for cells in members]]
    names = labels.told_apart(names, labels.own_names(firsts).tolist())
    rates = [float(hz[cells].mean()) for cells in members]
    return dict(zip(hops, zip(names, ids, rates, hops.values(), strict=True), strict=True))
