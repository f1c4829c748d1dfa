"""A connectome's cells and edges, divided into graded and spiking ones and packed for kernels.

Kernels number the spiking cells first and then the graded ones, each kind padded to whole vectors. Such a
number is a *row*. What graded cells send is a vector of *sources*: each cell's release, and then each cell's
release above its resting level, which is what spiking targets get.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.graded.network import FLUX_BITS, RELEASE_BITS, WEIGHT_BITS, Network
from bitforbit.core.errors import Error
from bitforbit.core.jit import kernel
from bitforbit.core.sizes import ceil_div

PAD = 32
KEY_CELL_BITS = 21  # A spike's key is `step << 32 | efficacy << KEY_CELL_BITS | row`.
KEY_CELL_MASK = (1 << KEY_CELL_BITS) - 1


class Shape(NamedTuple):
    """How a device wants its edges. All but the tile are powers of two."""

    tile: int  # sources
    lanes: int  # of a vector
    depth: int  # edges that a lane loads at once: 1, 2 or 4
    longest: int  # edges of a piece, so that no lane waits for a cell with thousands of inputs


class Sliced(NamedTuple):
    """The edges from graded cells, by target, in the sliced ELLPACK form.

    Sources are cut into tiles that fit a fast memory, so that 16 bits name one. A *piece* is some of one
    target's edges from one tile. A *slice* is a piece for each lane of a vector, all about as long, and its
    edges lie as [group, lane, depth], filled up with zeros.
    """

    tile: int  # sources
    starts: np.ndarray  # [slice + 1] int64: where its edges begin
    tiles: np.ndarray  # [slice] int32, ascending
    sources: np.ndarray  # [edge] uint16, within the tile
    weights: np.ndarray  # [edge] int32
    rows: np.ndarray  # [slice * lanes] int32: each piece's target, or -1
    first_pieces: np.ndarray  # [row + 1] int32: where its pieces begin in `places`
    places: np.ndarray  # [piece] int32: slice * lanes + lane
    scales: np.ndarray  # [row] float64: from a sum to a graded cell's input, or to a spiking cell's flux


class Fanout(NamedTuple):
    """The edges from spiking cells. A source's targets ascend."""

    starts: np.ndarray  # [spiking + 1] int64
    edges: np.ndarray  # [edge, 2] int32: the target's row, and sign times synapses


@dataclass(eq=False)
class Circuit:
    spiking: np.ndarray  # int32 cells, ascending
    graded: np.ndarray
    rows: np.ndarray  # [cell] int32
    spiking_rows: int  # with the padding; the first graded cell's row
    graded_rows: int
    fanout: Fanout
    kept: dict[Any, Any] = field(default_factory=dict)  # what runs share, such as each device's edges
    settled: np.ndarray | None = None  # [graded row] float32: v without stimuli

    def padded(self, values: np.ndarray, dtype: Any = np.float32) -> np.ndarray:
        """A value for each graded cell, filled up with zeros."""
        return np.append(values, np.zeros(self.graded_rows - values.size)).astype(dtype)


# Each connectome keeps its last circuit, which holds most of a run's memory and takes a second to make.
_last: "weakref.WeakKeyDictionary[Connectome, tuple[tuple[str, float], Circuit]]" = (
    weakref.WeakKeyDictionary()
)


def circuit_of(cns: Connectome, network: Network, dt_ms: float) -> Circuit:
    key, found = (network.digest, dt_ms), _last.get(cns)
    if found is None or found[0] != key:
        found = _last[cns] = key, _divided(cns, network.members(cns))
    return found[1]


def _divided(cns: Connectome, is_graded: np.ndarray) -> Circuit:
    spiking, graded = (np.flatnonzero(kind).astype(np.int32) for kind in (~is_graded, is_graded))
    if spiking.size > 1 << KEY_CELL_BITS:
        raise Error(f"A run with graded cells takes at most {1 << KEY_CELL_BITS:,} spiking ones.")
    spiking_rows, graded_rows = (ceil_div(cells.size, PAD) * PAD for cells in (spiking, graded))
    rows = np.empty(cns.n_neurons, np.int32)
    rows[spiking], rows[graded] = np.arange(spiking.size), spiking_rows + np.arange(graded.size)
    starts = np.append(0, np.cumsum((np.diff(cns.row_starts) * (cns.signs != 0))[spiking]))
    fanout = Fanout(starts, np.empty((starts[-1], 2), np.int32))
    _fill_fanout(spiking, cns.signs, cns.row_starts, cns.targets, cns.counts, rows, spiking_rows, *fanout)
    return Circuit(spiking, graded, rows, spiking_rows, graded_rows, fanout)


@kernel
def _fill_fanout(
    spiking: np.ndarray, signs: np.ndarray, row_starts: np.ndarray, targets: np.ndarray, counts: np.ndarray,
    rows: np.ndarray, first_graded: int, starts: np.ndarray, edges: np.ndarray,
) -> None:  # fmt: skip
    for local, cell in enumerate(spiking):
        at = starts[local]
        for wants_graded in range(2 if signs[cell] else 0):
            for edge in range(row_starts[cell], row_starts[cell + 1]):
                if (rows[targets[edge]] >= first_graded) == wants_graded:
                    edges[at, 0], edges[at, 1] = rows[targets[edge]], signs[cell] * counts[edge]
                    at += 1


def sliced(cns: Connectome, network: Network, circuit: Circuit, dt_ms: float, shape: Shape) -> Sliced:
    tile, lanes, depth, longest = shape
    count, tiles = circuit.spiking_rows + circuit.graded_rows, ceil_div(2 * circuit.graded_rows, tile)
    edges = (
        circuit.graded, cns.signs, cns.row_starts, cns.targets, cns.counts, circuit.rows,
        circuit.spiking_rows, circuit.graded_rows, network.edge_weights(cns), network.hz_per_unit, tile,
    )  # fmt: skip
    sizes, strengths = np.zeros((count, tiles), np.int32), np.zeros(count)
    unused = (
        np.zeros(0, np.int32),
        np.zeros(0, np.int64),
        0,
        0,
        0,
        np.zeros(0, np.uint16),
        np.zeros(0, np.int32),
    )
    _visit(*edges, sizes, strengths, *unused)

    pieces = ceil_div(sizes.ravel(), longest)
    firsts = np.append(0, np.cumsum(pieces)).astype(np.int32)
    owners = np.repeat(np.arange(pieces.size), pieces)
    lengths = sizes.ravel()[owners] - (np.arange(owners.size) - firsts[owners]) * longest
    groups, piece_tiles = ceil_div(np.minimum(lengths, longest), depth), owners % tiles
    order = np.argsort(piece_tiles * (longest + 1) - groups, kind="stable")
    in_tile = np.bincount(piece_tiles, minlength=tiles)
    slices = ceil_div(in_tile, lanes)
    padding = np.cumsum(slices * lanes - in_tile) - (slices * lanes - in_tile)
    places = np.empty(owners.size, np.int32)
    places[order] = np.arange(owners.size) + padding[piece_tiles[order]]
    rows, heights = np.full(slices.sum() * lanes, -1, np.int32), np.zeros(slices.sum() * lanes, np.int64)
    rows[places], heights[places] = owners // tiles, groups
    starts = np.append(0, np.cumsum(heights[::lanes] * lanes * depth))

    # Each target's weights are scaled by a power of two, so that their magnitudes sum to under 2^WEIGHT_BITS.
    shifts = WEIGHT_BITS - np.frexp(strengths)[1]
    sources, weights = np.zeros(starts[-1], np.uint16), np.zeros(starts[-1], np.int32)
    begins = starts[places // lanes] + places % lanes * depth
    sizes[:] = 0
    _visit(
        *edges,
        sizes,
        np.ldexp(1.0, shifts),
        firsts,
        begins,
        lanes,
        depth,
        longest.bit_length() - 1,
        sources,
        weights,
    )
    scales = np.ldexp(1.0, -shifts - RELEASE_BITS)
    scales[: circuit.spiking_rows] *= dt_ms / 1000 * 2**FLUX_BITS
    slice_tiles = np.repeat(np.arange(tiles, dtype=np.int32), slices)
    return Sliced(tile, starts, slice_tiles, sources, weights, rows, firsts[::tiles].copy(), places, scales)


@kernel
def _visit(
    graded: np.ndarray, signs: np.ndarray, row_starts: np.ndarray, targets: np.ndarray, counts: np.ndarray,
    rows: np.ndarray, first_graded: int, graded_rows: int, among: np.ndarray, hz_per_unit: np.ndarray,
    tile: int, sizes: np.ndarray, by_row: np.ndarray, firsts: np.ndarray, begins: np.ndarray, lanes: int,
    depth: int, piece_bits: int, sources: np.ndarray, weights: np.ndarray,
) -> None:  # fmt: skip
    """Count the edges into `sizes`. Without `lanes`, sum their magnitudes `by_row`; with it, lay them out."""
    taken, depth_bits = 0, depth >> 1
    for local, cell in enumerate(graded):
        inner, outer = divmod(local, tile), divmod(graded_rows + local, tile)
        for edge in range(row_starts[cell], row_starts[cell + 1]):
            row = rows[targets[edge]]
            if row >= first_graded:
                (in_tile, source), weight = inner, np.float64(among[taken])
                taken += 1
            else:
                (in_tile, source), weight = outer, signs[cell] * counts[edge] * hz_per_unit[local]
            if weight == 0:
                continue
            position = sizes[row, in_tile]
            sizes[row, in_tile] += 1
            if lanes:
                at = begins[firsts[row * sizes.shape[1] + in_tile] + (position >> piece_bits)]
                at += ((position & (1 << piece_bits) - 1) >> depth_bits) * lanes * depth + (
                    position & depth - 1
                )
                sources[at], weights[at] = source, np.rint(weight * by_row[row])
            else:
                by_row[row] += abs(weight)
