"""The source's points, sorted so that any cell of three levels is one run of records.

Only *blocks* of 4 x 4 x 4 cells are hashed, and there are few enough to stay in the processor's cache. A
block's cells are bits of a mask, in an order that keeps each coarser cell's bits together. Each thread
builds one *shard*: a range of the table, and the points of its blocks. Where a run lies decides nothing.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core import lanes, machine, pool
from bitforbit.core.errors import Error
from bitforbit.core.jit import inlined, kernel, routine
from bitforbit.core.lanes.vectors import WIDTH, load, store, to_numba
from bitforbit.rig.backends import constants
from bitforbit.rig.backends.constants import AXIS_BITS, AXIS_MASK, CELL_BITS, COARSE_CAPACITY, ONES
from bitforbit.rig.backends.cpu.rows import aligned
from bitforbit.rig.backends.voxel_hash import hash_below

DEPTH = 3
EACH_AXIS = 1 | 1 << 16 | 1 << 32
_KEY, _MASK, _FIRST = range(3)
_WITHIN = ((1 << CELL_BITS) - 1) * EACH_AXIS
_VIEW = -1 << 48
_CHUNK = 256
_NUMBER_BITS, _MAX_SLOTS = 30, 1 << 27  # With a bit of the mask, they fill an entry of a shard's list.
_MAX_SHARDS = 8  # Each reads every point to find its own.
_within_voxel = to_numba(
    lanes.trace(
        lambda record, depth, corner: (record >> depth & _WITHIN | record & _VIEW) + corner,
        record=np.int64,
        depth=np.int64,
        corner=np.int64,
    )
)


class Map(NamedTuple):
    blocks: np.ndarray  # (slots, 4) int64: a key or 0, the mask, and the number of its first cell
    begins: np.ndarray  # the records that come before each cell's
    records: np.ndarray  # int64: x, y and z within the block, and the view, in 16 bits each
    # [start // COARSE_CAPACITY, depth] of an overfull cell: start << 24 | size of the points kept
    thinned: np.ndarray
    base: int  # the finest level


@routine
def _slot(blocks: np.ndarray, key: int, slot: Any) -> Any:
    """Probe linearly from `slot` for the one that holds a key, or the free one where it belongs."""
    while (blocks[np.uint64(slot), _KEY] != key) & (blocks[np.uint64(slot), _KEY] != 0):
        slot = slot & -_CHUNK | slot + 1 & _CHUNK - 1  # Within its chunk, and so within its shard.
    return np.uint64(slot)


@routine
def _bit(x: int, y: int, z: int) -> int:
    return (x & 1 | (y & 1) << 1 | (z & 1) << 2) | (x & 2 | (y & 2) << 1 | (z & 2) << 2) << 2


@routine
def _cell_at(blocks: np.ndarray, slot: int, bits: Any) -> Any:
    """Return the index of the first cell at or past a bit of the block's mask. The bit may be 64."""
    lower = (1 << bits // 2 << bits - bits // 2) - 1
    return np.uint64(blocks[slot, _FIRST] + machine.count_bits(blocks[slot, _MASK] & lower))


@routine
def _capacity(level: int) -> int:
    return COARSE_CAPACITY if level else constants.CELL_CAPACITY


@kernel
def _list_points(quanta: np.ndarray, voxels: Map, low: int, high: int, listed: np.ndarray) -> tuple[int, int]:
    """List the points whose blocks hash to slots `low` to `high`, each as its slot, bit and index.

    Returns the points listed and the points read. It stops early if a chunk of the table gets too full.
    """
    blocks, base = voxels.blocks, voxels.base
    blocks[low:high].ravel()[:] = 0
    keys, homes = np.empty(_CHUNK, np.int64), np.empty(_CHUNK, np.int64)
    picked, filled = np.empty(_CHUNK + 1, np.uint64), np.zeros(len(blocks) // _CHUNK, np.int32)
    count, shift = 0, CELL_BITS + base
    for first in range(0, len(quanta) // 4, _CHUNK):
        chunk, size = quanta[4 * first : 4 * (first + _CHUNK)], 0
        for at in range(len(chunk) // 4):
            x, y, z = chunk[4 * at] >> shift, chunk[4 * at + 1] >> shift, chunk[4 * at + 2] >> shift
            key = x >> 2 | y >> 2 << AXIS_BITS | z >> 2 << 2 * AXIS_BITS
            keys[at], homes[at] = key << 6 | _bit(x, y, z), hash_below(key, len(blocks)) if key else -1
        for at in range(len(chunk) // 4):
            picked[np.uint64(size)] = at
            size += (low <= homes[at]) & (homes[at] < high)
        for at in range(size):
            machine.prefetch(blocks, 4 * homes[picked[at]])
        for at in range(size):
            key, bit = keys[picked[at]] >> 6, keys[picked[at]] & 63
            slot = _slot(blocks, key, homes[picked[at]])
            part = slot // np.uint64(_CHUNK)
            filled[part] += blocks[slot, _KEY] == 0
            if filled[part] > 3 * _CHUNK // 4:
                return count, first
            blocks[slot, _KEY] = key
            blocks[slot, _MASK] |= 1 << bit
            number = first + np.int64(picked[at])
            listed[np.uint64(count)] = (np.int64(slot) << 6 | bit) << _NUMBER_BITS | number
            count += 1
    return count, len(quanta) // 4


@routine
def _sort(
    quanta: np.ndarray, voxels: Map, listed: np.ndarray, cell: int, cells: int, ranks: np.ndarray
) -> None:
    """Counting-sort the records by cell, from `voxels.begins[cell]` on, with their hashed ranks."""
    blocks, begins, records, start = voxels.blocks, voxels.begins, voxels.records, voxels.begins[cell]
    for at in range(cell + 1, cell + cells + 2):
        begins[at] = 0
    for at in range(len(listed)):
        home = _cell_at(blocks, np.uint64(listed[at] >> _NUMBER_BITS + 6), listed[at] >> _NUMBER_BITS & 63)
        listed[at] = np.int64(home) + 1 << _NUMBER_BITS | listed[at] & (1 << _NUMBER_BITS) - 1
        begins[home + np.uint64(2)] += 1
    begins[cell + 1] = start
    for at in range(cell + 1, cell + cells + 1):
        begins[at + 1] += begins[at]
    for at in range(len(listed)):
        if at + 16 < len(listed):
            machine.prefetch(records, begins[np.uint64(listed[at + 16] >> _NUMBER_BITS)])
        number, after = listed[at] & (1 << _NUMBER_BITS) - 1, np.uint64(listed[at] >> _NUMBER_BITS)
        record, to = np.int64(quanta[np.uint64(4 * number + 3)]) << 48, begins[after]
        for axis in range(3):
            record |= (quanta[np.uint64(4 * number + axis)] >> voxels.base & 0xFFFF) << 16 * axis
        records[np.uint64(to)], ranks[np.uint64(to - start)] = record, hash_below(number, 1 << 32)
        begins[after] = to + 1


@routine
def _thin(voxels: Map, slot: int, ranks: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """Copy what a block's overfull cells keep to `end`. Return the new end and the largest count."""
    begins, records, max_records = voxels.begins, voxels.records, 0
    for depth in range(DEPTH):
        mask, cell = voxels.blocks[slot, _MASK], voxels.blocks[slot, _FIRST]
        capacity, span = _capacity(voxels.base + depth), 1 << 3 * depth
        if begins[cell + machine.count_bits(mask)] - begins[cell] <= capacity:
            continue
        while mask:
            group = mask & ((1 << span // 2 << span - span // 2) - 1 << (machine.lowest_bit(mask) & -span))
            mask, after, before = mask ^ group, cell + machine.count_bits(group), end
            first, count = begins[cell], begins[after] - begins[cell]
            if count > capacity:
                for at in range(first, first + count):
                    records[np.uint64(end)] = records[np.uint64(at)]
                    end += np.int64(ranks[np.uint64(at - start)]) * count >> 32 < capacity
                voxels.thinned[first // COARSE_CAPACITY, depth] = before << 24 | end - before
                max_records = max(max_records, end - before)
            cell = after
    return end, max_records


@kernel
def _fill(quanta: np.ndarray, voxels: Map, low: int, high: int, listed: np.ndarray, cell: int) -> int:
    """Sort and thin a shard, from a cell on. Return the most records that a cell kept."""
    blocks, begins, cells, start = voxels.blocks, voxels.begins, 0, (1 + DEPTH) * cell
    crowded, count = np.empty(high - low + 1, np.int64), 0
    for slot in range(low, high):
        blocks[slot, _FIRST] = cell + cells
        cells += machine.count_bits(blocks[slot, _MASK])
    ranks, begins[cell] = np.empty(len(listed), np.uint32), start
    _sort(quanta, voxels, listed, cell, cells, ranks)
    for slot in range(low, high):
        size = begins[_cell_at(blocks, slot, 64)] - begins[_cell_at(blocks, slot, 0)]
        crowded[np.uint64(count)] = slot
        count += size > COARSE_CAPACITY
    end, max_records = start + len(listed), constants.CELL_CAPACITY
    for slot in crowded[:count]:
        end, kept = _thin(voxels, slot, ranks, start, end)
        max_records = max(max_records, kept)
    return max_records


def _allocate(count: int, shards: int, slots: int, base: int) -> tuple[Map, np.ndarray]:
    """Allocate a map and the shards' lists for the worst case. Pages that are never written cost nothing.

    One allocation gets huge pages and is reused by the next. Faults on small pages would take longer than
    building the map.
    """
    if slots > _MAX_SLOTS:
        raise Error("The source's points are too many and too scattered to map. Use fewer scans.")
    cells = count + 2 * shards
    records = (1 + DEPTH) * cells + WIDTH
    sizes = 4 * slots, cells, records, (records // COARSE_CAPACITY + 1) * DEPTH, shards * count
    memory = aligned(np.empty, sum(sizes)).view(np.int64)
    parts = itertools.pairwise([0, *itertools.accumulate(sizes)])
    blocks, begins, kept, thinned, lists = (memory[start:end] for start, end in parts)
    voxels = Map(blocks.reshape(-1, 4), begins, kept, thinned.reshape(-1, DEPTH), base)
    return voxels, lists.reshape(shards, count)


def build(quanta: np.ndarray, base: int, threads: int) -> tuple[Map, int]:
    """Build the map of (4 * points,) quanta and views. Also return the most records in any cell."""
    count, shards = len(quanta) // 4, min(threads, _MAX_SHARDS)
    slots, marked = max(min(count // 2, 1 << 16), count // 8), np.zeros((shards, 2), np.int64)
    max_records: list[int] = []

    def mark(shard: int) -> None:
        marked[shard] = _list_points(quanta, voxels, shard * width, (shard + 1) * width, lists[shard])

    def fill(shard: int) -> None:
        cell, listed = int(marked[:shard, 0].sum()) + 2 * shard, lists[shard, : marked[shard, 0]]
        max_records.append(_fill(quanta, voxels, shard * width, (shard + 1) * width, listed, cell))

    while True:
        width = (slots // (shards * _CHUNK) + 1) * _CHUNK
        voxels, lists = _allocate(count, shards, shards * width, base)
        pool.for_each(mark, shards, shards)
        if (read := int(marked[:, 1].min())) == count:
            pool.for_each(fill, shards, shards)
            return voxels, max(max_records)
        slots = min(8, 2 * count // (read + 1)) * shards * width


@inlined
def _copy(records: np.ndarray, run: np.ndarray, depth: int, corner: int, near: np.ndarray, at: int) -> None:
    """Copy a run in whole vectors, even past its end, so that most runs need no branch on their length."""
    done, shift = 0, (corner & 1 | (corner >> 1 & 1) << 16 | corner >> 2 << 32) << CELL_BITS
    while True:
        store(near, at + done, _within_voxel(load(records, run[0] + done), depth, shift)[0])
        done += WIDTH
        if done >= run[1]:
            return


@inlined
def gather(voxels: Map, level: int, vertex: int, fewest: float, runs: np.ndarray, near: np.ndarray) -> int:
    """Count the records of the eight cells around a vertex, and copy them if they are enough."""
    blocks, depth = voxels.blocks, level - voxels.base
    count, span = 0, 1 << 3 * depth
    for corner in range(8):
        x, y, z = corner & 1, corner >> 1 & 1, corner >> 2
        cell = vertex - ONES + x + (y << AXIS_BITS) + (z << 2 * AXIS_BITS) << depth
        key = cell >> 2 & (AXIS_MASK >> 2) * ONES
        slot = _slot(blocks, key, hash_below(key, len(blocks)))
        bit = _bit(cell, cell >> AXIS_BITS, cell >> 2 * AXIS_BITS)
        start = voxels.begins[_cell_at(blocks, slot, bit)]
        size = voxels.begins[_cell_at(blocks, slot, bit + span)] - start
        if size > _capacity(level):
            kept = voxels.thinned[np.uint64(start // COARSE_CAPACITY), np.uint64(depth)]
            start, size = kept >> 24, kept & 0xFFFFFF
        machine.prefetch(voxels.records, start)
        runs[corner, 0], runs[corner, 1], count = start, size, count + size
    if count >= fewest:
        at = 0
        for corner in range(8):
            _copy(voxels.records, runs[corner], depth, corner, near, at)
            at += runs[corner, 1]
    return count
