"""Sorts edges by source and target, sums the rows of a pair, and refuses rows that were saved twice."""

from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.csr import INPUT_LIMIT
from bitforbit.core.errors import Error

# Source index, target index, synapses, and perhaps a tag: a hash of the row's region or its synapse's id.
Batch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]
_MIN_DOUBLED_EDGES = 10  # Fewer may all repeat by chance.


def sparse_rows(
    batches: Iterable[Batch],
    ids: np.ndarray,
    name: str,
    repeats: Literal["allowed", "not all", "refused"],
    check_sums: Callable[[np.ndarray, np.ndarray], None],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row starts, targets and counts. `repeats` is the rule for equal rows that have no tags.

    If some pairs have several rows, `check_sums` is given the sum and the largest row of each.
    """
    pairs, counts, tags = _gathered(batches, ids.size)
    if tags.size:
        hashes = mixed(mixed(tags, pairs), counts)
        ordered = np.sort(hashes)
        if (twice := ordered[1:][ordered[1:] == ordered[:-1]]).size:
            raise _repeated(name, ids, pairs[np.argmax(hashes == twice[0])], twice.size)
        del hashes, ordered
    pairs, counts = _sorted(pairs, counts, ids.size)
    is_first = np.ones(pairs.size, bool)
    np.not_equal(pairs[1:], pairs[:-1], out=is_first[1:])
    if not is_first.all():
        equal = ~is_first[1:] & (counts[1:] == counts[:-1])
        has_twin = np.append(equal, False) | np.append(False, equal)
        doubled = has_twin.all() and counts.max() > 1 and np.count_nonzero(is_first) >= _MIN_DOUBLED_EDGES
        if not tags.size and {"allowed": False, "not all": doubled, "refused": equal.any()}[repeats]:
            raise _repeated(name, ids, pairs[equal.argmax()], int(np.count_nonzero(equal)))
        largest = counts[np.append(is_first[1:], True)]
        pairs, counts = pairs[is_first], np.add.reduceat(counts, np.flatnonzero(is_first), dtype=np.int64)
        check_sums(counts[several := counts > largest], largest[several])
        if counts[edge := counts.argmax()] >= INPUT_LIMIT:
            raise Error(
                f"{name}: the rows {_ends(ids, pairs[edge])} sum to {counts[edge]:,} synapses, and a cell's "
                "summed input must stay below 2^31. Scale the weights down."
            )
    row_starts = np.searchsorted(pairs, np.arange(ids.size + 1, dtype=np.int64) * ids.size)
    pairs %= ids.size
    return row_starts.astype(np.int64), pairs.astype(np.int32), counts.astype(np.int32, copy=False)


def mixed(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(hashes + values.astype(np.uint64))


def _ends(ids: np.ndarray, pair: int) -> str:
    return f"from {ids[pair // ids.size]} to {ids[pair % ids.size]}"


def _repeated(name: str, ids: np.ndarray, pair: int, count: int) -> Error:
    return Error(
        f"{name} has the same row twice, {_ends(ids, pair)}, so its synapses would count double; duplicate "
        f"rows: {count:,}. Remove them, or sum them if they are meant."
    )


def _gathered(batches: Iterable[Batch], cells: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's pair, as source * cells + target; its count; and its tag, if rows have any."""
    pairs, counts, tags = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)], [np.zeros(0, np.uint64)]
    for sources, targets, batch_counts, batch_tags in batches:
        pairs.append(sources.astype(np.int64) * cells + targets)
        counts.append(batch_counts)
        tags += [] if batch_tags is None else [batch_tags]
    return np.concatenate(pairs), np.concatenate(counts), np.concatenate(tags)


def _sorted(pairs: np.ndarray, counts: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """By pair and then by count, in place where that can be."""
    bits = int(counts.max(initial=0)).bit_length()
    if (cells * cells) << bits >= 2**63:
        order = np.lexsort((counts, pairs))
        return pairs[order], counts[order]
    # With the count in the low bits, one sort in place does it: several times faster than argsort.
    pairs <<= bits
    pairs |= counts
    pairs.sort()
    np.bitwise_and(pairs, (1 << bits) - 1, out=counts, casting="unsafe")
    pairs >>= bits
    return pairs, counts
