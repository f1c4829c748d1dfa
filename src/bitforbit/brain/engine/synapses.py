"""A connectome's edges, packed for kernels."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.core.errors import Error
from bitforbit.core.jit import kernel
from bitforbit.core.lanes.vectors import WIDTH
from bitforbit.core.machine import zeros

MAX_EDGES = 2**31 - 2**16  # Kernels count edges in 32 bits, and read a little past a row's end.
ROW_ALIGNMENT = 4  # A GPU loads 16 bytes at a time.
_SPLIT_GROWTH = 1.1


@dataclass(frozen=True, eq=False)
class Graph:
    """An edge is `signed weight << shift | target`, and a row's targets ascend.

    A cell of sign 0 has no edges. Edges are int32, and a heavy one is split into several. If that would
    add many, or a cell's input could need more than 31 bits, they are int64.
    Zeros fill each row up to `ROW_ALIGNMENT`.
    """

    rows: np.ndarray  # [cell, 2] int32: its first edge, and the one after its last
    edges: np.ndarray
    shift: int
    lengths: np.ndarray  # [cell] int32, with the zeros
    max_input: int  # the most synapses onto one cell
    on_devices: dict[int, Any] = field(default_factory=dict)


_graphs: "weakref.WeakKeyDictionary[Connectome, Graph]" = weakref.WeakKeyDictionary()


def graph_of(cns: Connectome) -> Graph:
    if (graph := _graphs.get(cns)) is None:
        graph = _graphs[cns] = _packed(cns)
    return graph


def _packed(cns: Connectome) -> Graph:
    arrays = [
        np.asarray(source_array).view()
        for source_array in (cns.signs, cns.row_starts, cns.targets, cns.counts)
    ]
    for array in arrays:
        array.flags.writeable = False  # One type for the compiler, whatever the source.
    shift = max(cns.n_neurons - 1, 1).bit_length()
    max_weight = (1 << 31 - shift) - 1
    size, split_size, max_input = _measure(*arrays, max_weight)
    spare = (ROW_ALIGNMENT - 1) * cns.n_neurons + WIDTH
    if size > (limit := MAX_EDGES - spare):
        raise Error(f"{size:,} edges are too many. Drop weak ones, to leave at most {limit:,}.")
    if split_size <= min(_SPLIT_GROWTH * size, limit) and max_input < 1 << 30:
        edges = np.zeros(split_size + spare, np.int32)
    else:
        edges, shift, max_weight = np.zeros(size + spare, np.int64), 32, 2**31 - 1
    rows = np.empty((cns.n_neurons, 2), np.int32)
    _pack(*arrays, max_weight, shift, rows, edges)
    return Graph(
        rows, edges, shift, (rows[:, 1] - rows[:, 0] + ROW_ALIGNMENT - 1) & -ROW_ALIGNMENT, max_input
    )


@kernel
def _measure(
    signs: np.ndarray, row_starts: np.ndarray, targets: np.ndarray, counts: np.ndarray, max_weight: int
) -> tuple[int, int, int]:
    """The edges that act, their number once heavy ones are split, and the largest absolute input."""
    size = extra = limit = 0
    inputs = zeros(signs.size, np.int64)
    for source in range(signs.size):
        if signs[source]:
            size += row_starts[source + 1] - row_starts[source]
            for i in range(row_starts[source], row_starts[source + 1]):
                inputs[targets[i]] += counts[i]
                if counts[i] > max_weight:
                    extra += (counts[i] - 1) // max_weight
    for total in inputs:
        limit = max(limit, total)
    return size, size + extra, limit


@kernel
def _pack(
    signs: np.ndarray,
    row_starts: np.ndarray,
    targets: np.ndarray,
    counts: np.ndarray,
    max_weight: int,
    shift: int,
    rows: np.ndarray,
    edges: np.ndarray,
) -> None:
    size = 0
    for source in range(signs.size):
        rows[source, 0] = size
        if signs[source]:
            for i in range(row_starts[source], row_starts[source + 1]):
                for left in range(counts[i], 0, -max_weight):
                    edges[size] = signs[source] * min(left, max_weight) << shift | targets[i]
                    size += 1
        rows[source, 1] = size
        size = (size + ROW_ALIGNMENT - 1) & -ROW_ALIGNMENT
