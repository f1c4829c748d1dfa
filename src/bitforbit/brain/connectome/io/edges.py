"""From a table of edges, read a batch at a time, to rows by source."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.csr import INPUT_LIMIT
from bitforbit.brain.connectome.io import ids as numbers
from bitforbit.brain.connectome.io.table import Column, FrameTable, Table
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet

# Where a table has several of a list's names, the earliest wins.
PRE = (
    *("pre", "source", "pre_root_id", "bodyId_pre", "body_pre", "pre_pt_root_id", "pre_id"),
    *("presynaptic_id", "presynaptic", "source_id", "from"),
)
POST = (
    *("post", "target", "post_root_id", "bodyId_post", "body_post", "post_pt_root_id", "post_id"),
    *("postsynaptic_id", "postsynaptic", "target_id", "to"),
)
WEIGHT = ("weight", "syn_count", "synapses", "count", "synapse_count", "n_synapses", "connectivity")
NO_ROWS = "has no rows, so no cell is connected. Check that it is whole."
_REGION = ("neuropil", "roi")
_SAMPLE = 1000

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # source index, target index, synapses


class Rows(NamedTuple):
    row_starts: np.ndarray
    targets: np.ndarray
    counts: np.ndarray
    dropped: int


def read_edges(table: Table, ids: np.ndarray, progress: Progress = quiet) -> Rows:
    """The edges among `ids`. What is left out or summed goes into the table's notes."""
    reader = _Reader(table, ids)
    empty = isinstance(table, FrameTable) and not table.header
    row_starts, targets, counts = by_source([] if empty else reader.batches(progress), ids, table.name)
    reader.judge_strangers()
    if reader.strays:
        table.notes.append(
            f"{table.name}: dropped {reader.strays:,} of {reader.rows:,} edges ({reader.stray_synapses:,} "
            f"synapses) with an end that is not among the neurons; the first is in row {reader.first_row}."
        )
    if reader.zeros:
        table.notes.append(
            f"{table.name}: dropped {reader.zeros:,} of {reader.rows:,} edges with no synapses."
        )
    if not reader.rows and not isinstance(table, FrameTable):
        table.notes.append(f"{table.name} {NO_ROWS}")
    dropped = reader.strays + reader.zeros
    if (repeats := reader.rows - dropped - targets.size) and table.find(_REGION) is None:
        table.notes.append(
            f"{table.name}: summed {repeats:,} of {reader.rows:,} rows into an earlier row's edge."
        )
    return Rows(row_starts, targets, counts, dropped)


def synapses(column: Column, values: np.ndarray) -> np.ndarray:
    """The column's values as int32 counts."""
    if values.size and values.min() < 0:
        cause = ", a negative count. Give numbers of synapses; the sign comes from the table of neurons."
        raise column.refusal(int(np.argmax(values < 0)), cause)
    if values.size and values.max() >= INPUT_LIMIT:
        cause = ", and a cell's summed input must stay below 2^31. Scale the weights down."
        raise column.refusal(int(np.argmax(values >= INPUT_LIMIT)), cause)
    return values.astype(np.int32)


class _Reader:
    """Turns ids into indices, and keeps account of the rows that it leaves out."""

    def __init__(self, table: Table, ids: np.ndarray) -> None:
        self.table, self.ids = table, ids
        self.rows = self.zeros = self.strays = self.stray_synapses = self.first_row = 0
        self._strangers: list[Column] = []  # the first unknown ids of each end

    def batches(self, progress: Progress) -> Iterator[Batch]:
        table, index = self.table, pd.Index(self.ids)
        for pre, post, weight in table.batches([table.need(PRE), table.need(POST), table.need(WEIGHT)]):
            sources, targets = (index.get_indexer(numbers.ids(end)) for end in (pre, post))
            counts = synapses(weight, numbers.integers(weight))
            stray = (sources < 0) | (targets < 0)
            if stray.any() and not self.strays:
                self.first_row = pre.rows[stray.argmax()]
                ends = (pre.filter(sources < 0), post.filter(targets < 0))
                self._strangers = sorted((end for end in ends if end.rows.size), key=lambda end: end.rows[0])
            keep = ~stray & (counts > 0)
            self.rows += counts.size
            self.strays += int(np.count_nonzero(stray))
            self.stray_synapses += int(counts[stray].sum(dtype=np.int64))
            self.zeros += int(np.count_nonzero(~stray & ~keep))
            progress("Reading edges", round(1000 * table.share_read), 1000)
            yield sources[keep], targets[keep], counts[keep]

    def judge_strangers(self) -> None:
        """Refuse where dropping the edges to unknown ids would hide a mistake."""
        if not self._strangers:
            return
        first = self._strangers[0]
        unknown = np.unique(np.concatenate([numbers.integers(end) for end in self._strangers]))[:_SAMPLE]
        step = numbers.lost_place(unknown)
        above = np.searchsorted(self.ids, unknown)
        neighbours = self.ids[np.clip([above - 1, above], 0, self.ids.size - 1)]
        close = (np.abs(neighbours - unknown) < step) & ((unknown % step == 0) | (neighbours % step == 0))
        if (step > 1).all() and close.any(axis=0).all():
            cause = ", which matches a neuron but for its last digits: one of the two has been rounded. "
            raise first.refusal(0, cause + numbers.ROUNDED)
        if self.strays == self.rows:
            cause = (
                ", which is not among the neurons, and no edge joins two of them. Use tables of one release."
            )
            raise first.refusal(0, cause)


def by_source(
    batches: Iterable[Batch], ids: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row starts, targets and counts, with the counts of a repeated pair summed."""
    pairs, counts = _sorted(batches, ids.size)
    new = np.ones(pairs.size, bool)
    np.not_equal(pairs[1:], pairs[:-1], out=new[1:])
    if not new.all():
        pairs, counts = pairs[new], np.add.reduceat(counts, np.flatnonzero(new), dtype=np.int64)
        if counts[edge := counts.argmax()] >= INPUT_LIMIT:
            source, target = ids[list(divmod(pairs[edge], ids.size))]
            raise Error(
                f"{name}: the rows from {source} to {target} sum to {counts[edge]:,} synapses, and a cell's "
                "summed input must stay below 2^31. Scale the weights down."
            )
    row_starts = np.searchsorted(pairs, np.arange(ids.size + 1, dtype=np.int64) * ids.size)
    pairs %= ids.size
    return row_starts.astype(np.int64), pairs.astype(np.int32), counts.astype(np.int32, copy=False)


def _sorted(batches: Iterable[Batch], cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Each edge's pair, as source * cells + target, in order; and its count."""
    pair_parts, count_parts = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
    for sources, targets, part in batches:
        pair_parts.append(sources.astype(np.int64) * cells + targets)
        count_parts.append(part)
    pairs, counts = np.concatenate(pair_parts), np.concatenate(count_parts)
    del pair_parts, count_parts
    bits = int(counts.max(initial=0)).bit_length()
    if (cells * cells) << bits >= 2**63:
        order = np.argsort(pairs)
        return pairs[order], counts[order]
    # With the count in the low bits, one sort in place does it: several times faster than argsort.
    pairs <<= bits
    pairs |= counts
    pairs.sort()
    np.bitwise_and(pairs, (1 << bits) - 1, out=counts, casting="unsafe")
    pairs >>= bits
    return pairs, counts
