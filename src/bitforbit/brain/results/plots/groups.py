"""Sorts the cells that a plot shows into named groups."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import labels
from bitforbit.brain.results.recording import Recording
from bitforbit.core.errors import Error

_MAX_STIMULATED = 3  # stimuli with a group of their own


class Group(NamedTuple):
    name: str
    cells: np.ndarray  # indices, ascending

    def label(self, recording: Recording) -> str:
        return labels.sized(self.name, recording.neurons.iloc[self.cells])


def grouped(
    recording: Recording, ids: Any, by: labels.By | None, usual: np.ndarray, most: int | None
) -> list[Group]:
    """The groups of a dict; or else `ids` (or the `usual` cells) by `by`; or else by type and side.

    Where those would be more than `most`, a coarser annotation is taken. Then the least active are merged.
    """
    if isinstance(ids, Mapping):
        if by is not None or not 0 < len(ids) <= (most or len(ids)):
            raise Error(f"Give a dict of one to {most or 'many'} groups, and leave out by.")
        return [Group(str(name), recording.cells(cells)) for name, cells in ids.items()]
    cells, first = usual if ids is None else recording.cells(ids), []
    if ids is None and by is None:
        for driven in recording.driven(_MAX_STIMULATED):
            if (own := np.intersect1d(driven, cells)).size:
                first.append(
                    Group(f"stimulated {labels.shared(recording.neurons.iloc[driven])}".strip(), own)
                )
        cells = cells[~recording.stimulated[cells]]
    room, neurons = (most or cells.size + 1) - len(first), recording.neurons.iloc[cells]
    if by is None:
        names = _finest(neurons, room)
    elif (columns := labels.filled_columns_of(recording.neurons, by)) == ["id"]:
        names = labels.cells(neurons)
    else:
        names = labels.joined(neurons, columns)
    places = pd.Series(cells).groupby(np.array(names, object)).indices
    groups = [Group(name, cells[members]) for name, members in places.items()]
    if len(groups) > room:
        spikes = recording.totals(recording.fired, range(recording.request.steps))
        order = np.argsort([-spikes[group.cells].sum() for group in groups], kind="stable")
        others = Group(
            "others", np.sort(np.concatenate([groups[index].cells for index in order[room - 1 :]]))
        )
        groups = [*(groups[index] for index in sorted(order[: room - 1])), others]
    return first + groups


def _finest(neurons: pd.DataFrame, most: int) -> list[str]:
    if len(set(names := labels.kinds(neurons))) <= most:
        return names
    for column in "type", "subclass", "class":
        if neurons[column].notna().all() and neurons[column].nunique() <= most:
            return labels.joined(neurons, [column])
    return labels.joined(neurons, [labels.coarsest(neurons)])
