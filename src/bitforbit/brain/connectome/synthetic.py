"""A seeded synthetic brain with MaleCNS's size and annotations. Its wiring is random, and no fly's.

Hearing drives a small excitatory relay, which ignites a self-sustaining recurrent core. Taste has a
circuit of its own, which feeds neither. Only integers and correctly rounded operations are used, so the
same arguments give the same bits everywhere.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.brain.connectome.annotations import SIGNS
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.brain.connectome.provenance import Source
from bitforbit.core import rng
from bitforbit.core.errors import whole_number
from bitforbit.core.progress import Progress, quiet

NEURONS, EDGES = 166_700, 25_582_938
MIN_NEURONS, MAX_NEURONS, MAX_EDGES = 100, 2**24, 2**31 - 1

# Circuits. The senses, which receive nothing, come last.
OPTIC, RELAY, CORE, TASTE, REST, EYE, EAR, TONGUE, SKIN = range(9)
_RECEIVERS, _CIRCUITS = EYE, SKIN + 1


class _Group(NamedTuple):
    circuit: int
    cells: int  # at full size
    prefix: str  # of its types
    superclass: str
    class_: str | None = None
    subclass: str | None = None


_GROUPS = (
    _Group(OPTIC, 89_400, "OL", "ol_intrinsic"),
    _Group(OPTIC, 9_200, "VP", "visual_projection"),
    _Group(RELAY, 400, "RL", "cb_intrinsic"),
    _Group(CORE, 10_000, "CB", "cb_intrinsic"),
    _Group(CORE, 3_800, "IN", "vnc_intrinsic"),
    _Group(CORE, 600, "DN", "descending_neuron"),
    _Group(CORE, 300, "MNv", "vnc_motor"),
    _Group(TASTE, 900, "TA", "cb_intrinsic"),
    _Group(TASTE, 60, "DN", "descending_neuron"),
    _Group(TASTE, 100, "MNc", "cb_motor"),
    _Group(REST, 17_400, "CB", "cb_intrinsic"),
    _Group(REST, 4_100, "KC", "cb_intrinsic", "Kenyon_Cell"),
    _Group(REST, 10_300, "IN", "vnc_intrinsic"),
    _Group(REST, 1_850, "AN", "ascending_neuron"),
    _Group(REST, 650, "DN", "descending_neuron"),
    _Group(REST, 400, "MNv", "vnc_motor"),
    _Group(EYE, 6_100, "PR", "ol_sensory", "visual"),
    _Group(EAR, 120, "AU", "cb_sensory", "mechanosensory", "auditory"),
    _Group(TONGUE, 1_400, "GU", "cb_sensory", "gustatory"),
    _Group(SKIN, 2_620, "OR", "cb_sensory", "olfactory"),
    _Group(SKIN, 7_000, "ME", "vnc_sensory", "mechanosensory"),
)
_MIN_IN_GROUP, _CELLS_PER_TYPE = 2, 16

# Where somata lie: the centre and the radii of an ellipsoid on the right, in the rough shape of a fly's
# nervous system seen from the front. The left is its mirror image. The first entry that fits a group holds.
_REGIONS: dict[str | int, tuple[tuple[int, int, int], tuple[int, int, int]]] = {
    "PR": ((385, 10, 0), (22, 130, 70)),
    "AU": ((95, 105, -70), (16, 14, 12)),
    "GU": ((22, 165, -50), (20, 14, 14)),
    "OR": ((50, 50, -75), (36, 32, 20)),
    "ME": ((105, 430, 0), (16, 170, 30)),
    "KC": ((85, -85, 60), (42, 30, 28)),
    "OL": ((275, 10, 0), (90, 140, 90)),
    "VP": ((185, 10, 20), (28, 85, 50)),
    RELAY: ((75, 85, -30), (30, 24, 24)),
    TASTE: ((35, 120, -10), (42, 34, 40)),
    "DN": ((35, 70, 55), (38, 70, 24)),
    "CB": ((78, 0, 0), (98, 115, 85)),
    "MNv": ((62, 430, -30), (28, 160, 20)),
    "AN": ((28, 300, 0), (32, 105, 30)),
    "IN": ((38, 440, 0), (58, 200, 55)),
}

# (source, target): edges of a source cell, in proportion; and the synapses that a target cell receives this
# way. Fixing those keeps the activity alike at any size. Without them an edge has MaleCNS's mean.
_PATHWAYS: dict[tuple[int, int], tuple[int, int | None]] = {
    (EYE, OPTIC): (40, None),
    (EAR, RELAY): (100, 1200),
    (TONGUE, TASTE): (20, 350),
    (TONGUE, REST): (40, None),
    (SKIN, REST): (60, None),
    (OPTIC, OPTIC): (125, None),
    (OPTIC, REST): (8, None),
    (RELAY, RELAY): (60, 400),
    (RELAY, CORE): (250, 50),
    (CORE, CORE): (220, 420),
    (CORE, REST): (25, 20),
    (TASTE, TASTE): (20, 80),
    (TASTE, REST): (120, None),
    (REST, OPTIC): (10, None),
    (REST, CORE): (25, None),
    (REST, TASTE): (3, None),
    (REST, REST): (150, None),
}

# Of each hundred cells in a circuit. Photoreceptors use histamine; other senses and the relay excite.
_MIXTURE = {
    "acetylcholine": 57,
    "glutamate": 21,
    "gaba": 17,
    "unclear": 2,
    "dopamine": 1,
    "octopamine": 1,
    "serotonin": 1,
}

_ONE = 256  # in fixed point
# Percent of a pathway's mean count. In these circuits inhibition must win, or they would ignite too.
_BALANCED = (OPTIC, TASTE, REST)
_EXCITATION, _INHIBITION = 70, 150
_MEAN_COUNT = 485 * _ONE // 100
# Quantiles of 1 / sqrt(u) - 1: a heavy tail with a mean of about one.
_TAIL = np.array([math.isqrt((_ONE * _ONE << 13) // (2 * i + 1)) - _ONE for i in range(1 << 12)], np.int64)
_COUNT_BITS, _INDEX_BITS = 14, 24
_BATCH_EDGES = 1 << 15  # So that the work stays in the cache
_CELL_STREAM, _EDGE_STREAM, _SOMA_STREAM = 0, 1, 2


def synthetic(
    neurons: int = NEURONS, edges: int | None = None, seed: int = 0, *, progress: Progress | None = None
) -> Connectome:
    """Generates a synthetic brain, with the same bits on every machine.

    It has MaleCNS's size and kinds of annotation, but its wiring and its soma positions are random, and say
    nothing about flies. Stimulating "subclass=auditory" ignites a tenth of it, and "class=gustatory" stays
    sparse.

    Args:
        neurons: The number of cells, from 100 to 16,777,216.
        edges: The number of connected pairs, up to a third of all pairs. None is MaleCNS's 153 a cell
            (25,582,938 at full size), and fewer in a small brain.
        seed: Decides the wiring; from 0 to 2^64 - 1.
        progress: Called with a label, the work done and the work in all.

    Returns:
        A connectome with exactly so many neurons and edges.

    Raises:
        Error: A number is out of its range.

    Examples:
        >>> from bitforbit import brain
        >>> cns = brain.synthetic(1000, 20_000)
        >>> cns.n_neurons, cns.n_edges
        (1000, 20000)
    """
    neurons = whole_number(neurons, "neurons", MIN_NEURONS, MAX_NEURONS)
    edges = min(neurons * EDGES // NEURONS, neurons * neurons // 10) if edges is None else edges
    edges = whole_number(edges, "edges", 0, min(neurons * neurons // 3, MAX_EDGES))
    seed = whole_number(seed, "seed", 0, 2**64 - 1)

    # Until they are shuffled, cells are numbered by group, so each circuit is one range.
    wanted = np.array([group.cells for group in _GROUPS])
    group_sizes = _MIN_IN_GROUP + _apportioned(neurons - _MIN_IN_GROUP * len(_GROUPS), wanted)
    groups = np.repeat(np.arange(len(_GROUPS)), group_sizes)
    circuits = np.array([group.circuit for group in _GROUPS])[groups]
    shuffle, size, gap, _ = _random_words(seed, _CELL_STREAM, neurons).T
    order = np.argsort(
        shuffle, kind="stable"
    )  # Real ids are unrelated to circuits, which costs cache misses.

    annotations, signs = _annotations(groups)
    for axis, values in zip("xyz", _somata(groups, seed).T, strict=True):
        annotations = annotations.append_column(f"soma_{axis}", pa.array(values))
    circuits, signs = circuits[order], signs[order]
    degrees = _degrees(circuits, size, edges)
    row_starts = np.concatenate([[0], np.cumsum(degrees.sum(axis=1))]).astype(np.int64)
    targets, counts = _edges(seed, circuits, signs, order, degrees, row_starts, progress or quiet)
    ids = 10_000 + np.cumsum(1 + (gap & 3), dtype=np.int64)
    source = Source("synthetic", arguments={"neurons": neurons, "edges": edges, "seed": seed})
    wiring = Wiring(ids, signs, row_starts, targets, counts)
    return Connectome(wiring, annotations.take(order), "synthetic", source)


def _random_words(seed: int, stream: int, count: int) -> np.ndarray:
    """Four random words for each of so many counters."""
    counters = np.arange(count, dtype=np.uint32)
    zero = np.uint32(0)
    words = rng.philox((counters, np.uint32(stream), zero, zero), rng.halves(seed))
    return np.stack(words, axis=1).astype(np.int64)


def _split_mix(key: int, start: int, stop: int) -> np.ndarray:
    """Values `start` to `stop` of SplitMix64. In NumPy, Philox would take most of the time."""
    bits = rng.split_mix(key, start + 1, stop + 1)
    return (bits ^ bits >> 31).view(np.int64)


def _apportioned(total: int, weights: np.ndarray) -> np.ndarray:
    """Whole numbers in proportion to the weights, which sum to `total`."""
    running = np.cumsum(weights, dtype=np.int64)
    return np.diff((running / running[-1] * total).astype(np.int64), prepend=0)


def _annotations(groups: np.ndarray) -> tuple[pa.Table, np.ndarray]:
    def column(field: str) -> pa.Array:
        return pa.array([getattr(group, field) for group in _GROUPS], pa.string()).take(groups)

    numbers = np.arange(groups.size)
    circuits = np.array([group.circuit for group in _GROUPS])[groups]
    names = list(SIGNS)
    per_hundred = np.repeat([names.index(name) for name in _MIXTURE], list(_MIXTURE.values()))
    # A stride near the golden section gives even a small circuit the right mixture.
    transmitters = per_hundred[numbers * 61 % 100]
    transmitters[(circuits == RELAY) | (circuits > EYE)] = names.index("acetylcholine")
    transmitters[circuits == EYE] = names.index("histamine")
    types = pc.binary_join_element_wise(
        column("prefix"), pa.array(numbers // _CELLS_PER_TYPE).cast(pa.string()), ""
    )
    sides = pa.array(["L", "R"]).take(numbers % 2)
    table = {
        "type": types,
        "instance": pc.binary_join_element_wise(types, sides, "_"),
        "superclass": column("superclass"),
        "class": column("class_"),
        "subclass": column("subclass"),
        "side": sides,
        "transmitter": pa.array(names).take(transmitters),
    }
    return pa.table(table), np.array(list(SIGNS.values()), np.int8)[transmitters]


def _somata(groups: np.ndarray, seed: int) -> np.ndarray:
    """[cell, axis]: positions that are made up too, and have no bearing on the wiring."""
    regions = [next(_REGIONS[key] for key in _REGIONS if key in (g.prefix, g.circuit)) for g in _GROUPS]
    centres, radii = np.array(regions, np.float64)[groups].transpose(1, 0, 2)
    words = _random_words(seed, _SOMA_STREAM, groups.size)
    # Sums of four bytes are nearly normal, so their direction is nearly uniform.
    x, y, z = (sum(words[:, axis] >> shift & 0xFF for shift in (0, 8, 16, 24)) - 509.5 for axis in range(3))
    radius = np.sqrt(np.sqrt(words[:, 3] / 2**32) / (x * x + y * y + z * z))
    positions = centres + radii * np.stack([x, y, z], axis=1) * radius[:, None]
    positions[:, 0] = np.abs(positions[:, 0]) * (np.arange(groups.size) % 2 * 2 - 1)
    return np.rint(positions * 10) / 10


def _degrees(circuits: np.ndarray, words: np.ndarray, edges: int) -> np.ndarray:
    """[cell, circuit]: how many of the circuit's cells the cell reaches."""
    shares = np.zeros((_CIRCUITS, _RECEIVERS), np.int64)
    for pathway, (share, _) in _PATHWAYS.items():
        shares[pathway] = share
    sizes = _ONE + np.minimum(_TAIL[words % _TAIL.size], 32 * _ONE)
    weights = sizes[:, None] * shares[circuits]
    capacity = np.bincount(circuits)[:_RECEIVERS]
    degrees = np.zeros_like(weights)
    while remaining := edges - int(degrees.sum()):  # What a full circuit cannot take goes to the others.
        degrees += _apportioned(remaining, (weights * (degrees < capacity)).ravel()).reshape(degrees.shape)
        np.minimum(degrees, capacity, out=degrees)
    return degrees


def _mean_counts(circuits: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """[source, target circuit]: the synapses of an edge, in fixed point."""
    cells = np.bincount(circuits)
    means = np.full((_CIRCUITS, _RECEIVERS), _MEAN_COUNT, np.int64)
    for (source, target), (_, received) in _PATHWAYS.items():
        if received is not None and (edges := int(degrees[circuits == source, target].sum())):
            means[source, target] = max(_ONE, _ONE * received * int(cells[target]) // edges)
    return means


def _edges(
    seed: int,
    circuits: np.ndarray,
    signs: np.ndarray,
    order: np.ndarray,
    degrees: np.ndarray,
    row_starts: np.ndarray,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    """Targets and counts. For k edges a circuit is cut into k ranges, so that no target comes twice."""
    total = int(row_starts[-1])
    targets, counts = np.empty(total, np.int32), np.empty(total, np.int32)
    index_of = np.argsort(order)
    cells = np.bincount(circuits)[:_RECEIVERS]
    firsts, means = np.cumsum(cells) - cells, _mean_counts(circuits, degrees)
    strengths = np.where(np.isin(circuits, _BALANCED), np.where(signs < 0, _INHIBITION, _EXCITATION), 100)
    key = int(_random_words(seed, _EDGE_STREAM, 1)[0, :2].astype("<u4").view("<u8")[0])
    bounds = np.unique([*np.searchsorted(row_starts, np.arange(0, total, _BATCH_EDGES)), circuits.size])
    for low, high in itertools.pairwise(bounds.tolist()):
        start, stop = int(row_starts[low]), int(row_starts[high])
        progress("Generating a synthetic brain", start, total)
        lengths = degrees[low:high].ravel()
        rows, circuit = np.divmod(np.arange(lengths.size), _RECEIVERS)
        strides = (cells[circuit] << 32) // np.maximum(lengths, 1) + 1
        origins = (firsts[circuit] << 32) - (np.cumsum(lengths) - lengths) * strides
        spreads = np.maximum(means[circuits[low + rows], circuit] * strengths[low + rows] // 100 - _ONE, 0)

        stride = np.repeat(strides, lengths)
        position = np.repeat(origins, lengths) + np.arange(stop - start) * stride
        begin, end = position >> 32, position + stride >> 32
        bits = _split_mix(key, start, stop)
        target = index_of[begin + ((bits & 0xFFFFFFFF) * (end - begin) >> 32)]
        extra = _TAIL[bits >> 48 & 0xFFF] * np.repeat(spreads, lengths) + (bits >> 32 & 0xFFFF) >> 16
        count = np.minimum(1 + extra, (1 << _COUNT_BITS) - 1)

        packed = np.sort((np.repeat(rows << _INDEX_BITS, lengths) | target) << _COUNT_BITS | count)
        counts[start:stop] = packed & (1 << _COUNT_BITS) - 1
        targets[start:stop] = packed >> _COUNT_BITS & (1 << _INDEX_BITS) - 1
    progress("Generating a synthetic brain", total, total)
    return targets, counts
