"""From a table of edges, read a batch at a time, to compressed sparse rows."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa

from bitforbit.brain.connectome.csr import INPUT_LIMIT, Wiring
from bitforbit.brain.connectome.io import headers, overlaps, pairs
from bitforbit.brain.connectome.io.identities import UNKNOWN, CellIndex, text
from bitforbit.brain.connectome.io.neurons import stated_signs
from bitforbit.core import numbers
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress
from bitforbit.core.tables import Column, FrameTable, Table

_REGION = ("neuropil", "roi", "region")
# Only a table with a row for each synapse has such columns.
_OF_A_SYNAPSE = re.compile(
    r"size|cleftscore|.*position.*|(pre|post|ctr)?[xyz](pre|post)?|(synapse|connector)id"
)
_LIKE_A_WEIGHT = re.compile(r"n|syn|nb?syn\w*|\w*(count|cnt|weight)|total|strength")
_ROW_KEYS = ("", "id", "index", "unnamed0")
_SAMPLE = 1000


class EdgeReader:
    """Reads the edges among some cells. What it leaves out or sums goes into the table's notes.

    Args:
        signs: The cells' signs. Those that the edges state must agree with them, or stand in for a 0.
        signed_weights: Whether a weight carries its source's sign.
        checked: False applies only the rules of version 1 of the reader, to repeat an import made by it.
    """

    def __init__(
        self,
        table: Table,
        cells: CellIndex,
        signs: np.ndarray,
        source_format: str,
        signed_weights: bool,
        checked: bool,
    ) -> None:
        self.table, self.cells, self.signs = table, cells, signs.copy()
        self.stated = np.zeros(signs.size, bool)  # the cells whose sign the edges state
        self._format, self._signed_weights, self._checked = source_format, signed_weights, checked
        self._tally: Counter[str] = Counter()
        self._first_unknown: list[Column] = []  # of each end, in the first batch that has any
        # What the columns of regions and of animals hold, by their place.
        self._labels: dict[int, set[str]] = {
            place: set()
            for place, name in enumerate(table.keys)
            if checked and (name == "roi" or overlaps.ANIMAL.fullmatch(name))
        }
        self._per_synapse = (
            table.find([*headers.WEIGHT, headers.SHIU_WEIGHT]) is None
            and not any(map(_LIKE_A_WEIGHT.fullmatch, table.keys))
            and (
                any(map(_OF_A_SYNAPSE.fullmatch, table.keys))
                or {*table.keys} - {*_ROW_KEYS} == {"preptrootid", "postptrootid"}
            )
        )

    @property
    def dropped(self) -> int:
        return sum(self._tally[reason] for reason in ("unknown_ends", "zeros", *overlaps.LEFT_OUT))

    def read(self, progress: Progress) -> Wiring:
        table, tally = self.table, self._tally
        one_row_a_pair = self._format in ("malecns", "neuprint", "shiu") and not self._per_synapse
        row_starts, targets, counts = pairs.sparse_rows(
            self._batches(progress) if table.header else [], self.cells.ids, table.name,
            repeats="allowed" if not self._checked else "refused" if one_row_a_pair else "not all",
            check_sums=self._check_sums,
        )  # fmt: skip
        summed = tally["rows"] - self.dropped - targets.size
        self._check_strays()
        if tally[overlaps.RECEIVED] > 2 * (tally["rows"] - self.dropped):
            raise Error(f"{table.name} lists received synapses without the sent ones. Swap their two ends.")
        of_all = f"of {tally['rows']:,}"
        if tally["unknown_ends"]:
            table.note(
                f"dropped {tally['unknown_ends']:,} {of_all} edges ({tally['their synapses']:,} synapses) "
                "with an end that is not among the neurons; "
                f"the first is in row {self._first_unknown[0].rows[0]}."
            )
        if tally["zeros"]:
            table.note(f"dropped {tally['zeros']:,} {of_all} edges with no synapses.")
        for kind in filter(tally.get, overlaps.LEFT_OUT):
            table.note(f"dropped {tally[kind]:,} {of_all} edges as {kind}.")
        if not tally["rows"] and not isinstance(table, FrameTable):
            if self._checked:
                raise Error(f"{table.name} has no rows. Check that it was saved or downloaded in full.")
            table.note("it has no rows, so no cell is connected. Check that it is whole.")
        if self._per_synapse:
            table.note("it has no weights, so each row counts as one synapse.")
        elif summed and table.find(_REGION) is None:
            table.note(f"summed {summed:,} {of_all} rows into an earlier row's edge.")
        return Wiring(self.cells.ids, self.signs, row_starts, targets, counts)

    def _end_columns(self) -> list[int]:
        return [self.table.need(headers.PRE), self.table.need(headers.POST)]

    def _weight_columns(self) -> list[int]:
        columns = [column for name in headers.WEIGHT if (column := self.table.find([name])) is not None]
        if not (columns or self._per_synapse):
            self.table.need(headers.WEIGHT)
        return columns if self._checked else columns[:1]

    def _indices(self, ends: list[Column]) -> tuple[np.ndarray, np.ndarray]:
        return self.cells.find(ends[0]), self.cells.find(ends[1])

    def _distinguishing_columns(self, used: list[int]) -> list[int]:
        """The columns in which two rows of one pair and weight must differ, in a table that has such rows."""
        if self._per_synapse:
            return [column for column in [self.table.find(["id", "synapse_id"])] if column is not None]
        by_region = self.table.find(_REGION) is not None
        return [
            c
            for c, name in enumerate(self.table.keys)
            if by_region and c not in used and name not in _ROW_KEYS
        ]

    def _batches(self, progress: Progress) -> Iterator[pairs.Batch]:
        table, ends, weights = self.table, self._end_columns(), self._weight_columns()
        sign = table.find(["sign"]) if self._checked else None
        kinds = [c for c, name in enumerate(table.keys) if self._checked and overlaps.KIND.fullmatch(name)]
        others = self._distinguishing_columns([*ends, *weights]) if self._checked else []
        wanted = [
            c for c in dict.fromkeys([*ends, *weights, *others, *kinds, *self._labels, sign]) if c is not None
        ]
        for columns in table.batches(wanted):
            batch = dict(zip(wanted, columns, strict=True))
            self._tally["rows"] += columns[0].rows.size
            for place, (kind, words) in product(kinds, overlaps.LEFT_OUT.items()):
                if (left_out := overlaps.rows_of_kind(batch[place], words)).any():
                    self._tally[kind] += int(np.count_nonzero(left_out))
                    batch = {c: column.filter(~left_out) for c, column in batch.items()}
            for place, labels in self._labels.items():
                labels.update(text(batch[place]).unique().drop_null().to_pylist())
            sources, targets = self._indices([batch[end] for end in ends])
            signed = _weights([batch[weight] for weight in weights], self._signed_weights, sources.size)
            counts = np.abs(signed) if self._signed_weights else signed
            keep = self._kept(batch[ends[0]], batch[ends[1]], sources, targets, counts)
            if self._signed_weights and weights:
                self._record_signs(batch[weights[0]], sources, np.sign(signed), keep)
            if sign is not None:
                given, stated = stated_signs(batch[sign])
                self._record_signs(batch[sign], sources, stated, keep & given)
            progress("Reading edges", round(1000 * table.share_read), 1000)
            tags = _hashes([batch[column] for column in others])[keep] if others else None
            yield sources[keep], targets[keep], counts[keep], tags

    def _kept(
        self, pre: Column, post: Column, sources: np.ndarray, targets: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        stray = (sources < 0) | (targets < 0)
        keep = ~stray & (counts > 0)
        if unknown_ends := int(np.count_nonzero(stray)):
            if not self._first_unknown:
                ends = (pre.filter(sources < 0), post.filter(targets < 0))
                self._first_unknown = sorted(
                    (end for end in ends if end.rows.size), key=lambda end: end.rows[0]
                )
            self._tally["unknown_ends"] += unknown_ends
            self._tally["their synapses"] += int(counts[stray].sum(dtype=np.int64))
            self._tally["unknown"] += int(np.count_nonzero((sources == UNKNOWN) | (targets == UNKNOWN)))
        self._tally["zeros"] += keep.size - unknown_ends - int(np.count_nonzero(keep))
        return keep

    def _record_signs(self, column: Column, sources: np.ndarray, signs: np.ndarray, rows: np.ndarray) -> None:
        sources, signs = sources[rows], signs[rows]
        unset = ((self.signs == 0) & ~self.stated)[sources]
        self.signs[sources[unset]] = signs[unset]
        self.stated[sources] = True
        if (wrong := self.signs[sources] != signs).any():
            cause = (
                ", but its source's transmitter, sign or other edges have the opposite sign. Give each cell "
                "one sign, or remove one of the columns."
            )
            raise column.filter(rows).error(int(wrong.argmax()), cause)

    def _check_strays(self) -> None:
        """Refuses where dropping the edges to unknown cells would hide a mistake."""
        if not self._tally["unknown"]:
            return
        first, ids = self._first_unknown[0], self.cells.ids
        if not self.cells.by_name(first):
            unknown = np.unique(np.concatenate([numbers.integers(end) for end in self._first_unknown]))[
                :_SAMPLE
            ]
            step, above = numbers.rounding_step(unknown), np.searchsorted(ids, unknown)
            neighbours = ids[np.clip([above - 1, above], 0, ids.size - 1)]
            close = (np.abs(neighbours - unknown) < step) & ((unknown % step == 0) | (neighbours % step == 0))
            if (step > 1).all() and close.any(axis=0).all():
                cause = ", which matches a neuron but for its last digits: one of the two has been rounded. "
                raise first.error(0, cause + numbers.ROUNDED)
        lost, rows = self._tally["unknown"], self._tally["rows"]
        rows -= sum(self._tally[kind] for kind in overlaps.LEFT_OUT)
        # These publishers list the synapses of every fragment, and most fragments are no neurons.
        expected = (
            self._format == "malecns" or self._per_synapse or self.table.find([headers.NEO4J_PRE]) is not None
        )
        if lost == rows or (2 * lost > rows and self._checked and not expected):
            loss = (
                "no edge joins two of them"
                if lost == rows
                else f"{lost:,} of {rows:,} edges have such an end"
            )
            remedy = "Use tables of one release; for a part of a connectome, keep only the edges within it."
            raise first.error(0, f", which is not among the neurons, and {loss}. {remedy}")

    def _check_sums(self, sums: np.ndarray, largest: np.ndarray) -> None:
        for place, labels in self._labels.items():
            if self.table.keys[place] == "roi":
                overlaps.check_regions(self.table.name, labels, sums, largest)
            else:
                overlaps.check_animals(self.table.name, self.table.header[place], labels)


def _weights(columns: list[Column], signed: bool, size: int) -> np.ndarray:
    """Each row's synapses as int32: 1 if there is no column of them."""
    if not (columns and size):
        return np.ones(size, np.int32)
    column, values = columns[0], numbers.integers(columns[0])
    for other in columns[1:]:
        if (wrong := numbers.integers(other) != values).any():
            cause = f", but {column.name} is {values[wrong.argmax()]}. Keep the column of synapses."
            raise other.error(int(wrong.argmax()), cause)
    if not signed and values.min() < 0:
        cause = ', a negative count. For signed weights, pass signs="weights" (--signs weights).'
        raise column.error(int(np.argmax(values < 0)), cause)
    if values.max() >= INPUT_LIMIT or values.min() <= -INPUT_LIMIT:
        cause = ", and a cell's summed input must stay below 2^31. Scale the weights down."
        raise column.error(int(np.argmax((values >= INPUT_LIMIT) | (values <= -INPUT_LIMIT))), cause)
    return values.astype(np.int32)


def _hashes(columns: list[Column]) -> np.ndarray:
    """A number for each row, which is equal where its values are."""
    hashes = np.zeros(columns[0].rows.size, np.uint64)
    for column in columns:
        with suppress(pa.ArrowException):  # A column of lists tells no rows apart.
            distinct = column.values.cast(pa.string()).fill_null("").dictionary_encode()
            words = distinct.dictionary.to_numpy(zero_copy_only=False)
            hashes = pairs.mixed(
                hashes, pd.util.hash_array(words, categorize=False)[distinct.indices.to_numpy()]
            )
    return hashes
