"""The files of Shiu et al.'s model: edges name cells by row number, and carry their source's sign."""

from collections.abc import Iterator

import numpy as np

from bitforbit.brain.connectome.io import edges, neurons
from bitforbit.brain.connectome.io import ids as numbers
from bitforbit.brain.connectome.io.table import Column, Table
from bitforbit.core.progress import Progress

_ENDS = ("Presynaptic_Index", "Postsynaptic_Index")
_WEIGHT = "Excitatory x Connectivity"
COLUMNS = ("Completed", *_ENDS, _WEIGHT)


def matches(connectivity: Table) -> bool:
    return connectivity.find([_WEIGHT]) is not None


def read(completeness: Table, connectivity: Table, progress: Progress) -> tuple[neurons.Cells, edges.Rows]:
    id_column = completeness.find(neurons.ID)
    if id_column is None:  # As published, the ids have no name.
        id_column = int(completeness.find(["Completed"]) == 0 and len(completeness.header) > 1)
    found = neurons.read_cells(completeness, id_column=id_column, signed=False)
    listed = numbers.integers(completeness.whole([id_column])[0])
    indices = np.searchsorted(found.ids, listed)
    signs, zeros = np.zeros(listed.size, np.int8), 0

    places = [connectivity.need([name]) for name in (_WEIGHT, *_ENDS)]
    id_places = [connectivity.find(names) for names in (["Presynaptic_ID"], ["Postsynaptic_ID"])]
    if None not in id_places:
        places += [place for place in id_places if place is not None]

    def batches() -> Iterator[edges.Batch]:
        nonlocal zeros
        for weight, pre, post, *ids in connectivity.batches(places):
            sources = indices[_row_numbers(pre, ids[:1], listed, completeness.name)]
            targets = indices[_row_numbers(post, ids[1:], listed, completeness.name)]
            signed = numbers.integers(weight)
            counts, keep = edges.synapses(weight, np.abs(signed)), signed != 0
            _record_signs(signs, sources[keep], np.sign(signed[keep]), weight.filter(keep))
            zeros += int(np.count_nonzero(~keep))
            progress("Reading edges", round(1000 * connectivity.share_read), 1000)
            yield sources[keep], targets[keep], counts[keep]

    arrays = edges.by_source(batches(), found.ids, connectivity.name)
    if not zeros and not arrays[1].size:
        connectivity.notes.append(f"{connectivity.name} {edges.NO_ROWS}")
    if zeros:
        connectivity.notes.append(f"{connectivity.name}: edges dropped for having no synapses: {zeros:,}.")
    return found._replace(signs=signs), edges.Rows(*arrays, zeros)


def _row_numbers(column: Column, ids: list[Column], listed: np.ndarray, completeness: str) -> np.ndarray:
    remedy = "Use both files of one release, with the cells in their original order."
    rows = numbers.integers(column)
    if (wrong := (rows < 0) | (rows >= listed.size)).any():
        raise column.refusal(int(wrong.argmax()), f", but {completeness} has {listed.size:,} cells. {remedy}")
    for each in ids:
        if (wrong := numbers.integers(each) != listed[rows]).any():
            cause = f", but {completeness} has {listed[rows[wrong.argmax()]]} at that index. {remedy}"
            raise each.refusal(int(wrong.argmax()), cause)
    return rows


def _record_signs(signs: np.ndarray, sources: np.ndarray, given: np.ndarray, weight: Column) -> None:
    unset = signs[sources] == 0
    signs[sources[unset]] = given[unset]
    if (wrong := signs[sources] != given).any():
        cause = ", and other edges of that cell have the opposite sign. Give all edges of a cell one sign."
        raise weight.refusal(int(wrong.argmax()), cause)
