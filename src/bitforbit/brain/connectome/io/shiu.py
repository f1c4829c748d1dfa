"""The files of Shiu et al.'s model: edges name cells by row number, and carry their source's sign."""

import numpy as np

from bitforbit.brain.connectome.io import headers
from bitforbit.brain.connectome.io.edges import EdgeReader
from bitforbit.brain.connectome.io.identities import CellIndex
from bitforbit.core import numbers
from bitforbit.core.tables import Column, Table

_SAME_RELEASE = "Use both files of one release, with the cells in their original order."


def matches(neurons: Table | None, edges: Table) -> bool:
    # With Shiu's list of cells, it is the edges that an error should name if they are of another kind.
    lists_cells = neurons and neurons.find(["Completed"]) is not None and not headers.id_columns(neurons)
    return bool(lists_cells) or edges.find([headers.SHIU_WEIGHT]) is not None


def id_column(completeness: Table) -> int:
    """As published, the ids' column has no name."""
    named = completeness.find(headers.ID)
    return int(completeness.keys[0] == "completed" and len(completeness.keys) > 1) if named is None else named


class ShiuReader(EdgeReader):
    """Without a `completeness` table, it goes by the ids that the edges also carry."""

    def __init__(self, table: Table, cells: CellIndex, completeness: Table | None, checked: bool) -> None:
        super().__init__(table, cells, np.zeros(cells.ids.size, np.int8), "shiu", True, checked)
        self._completeness = completeness
        if completeness:
            listed = completeness.whole([id_column(completeness)])[0]
            self._listed, self._index_of_row = numbers.integers(listed), cells.find(listed)

    def _weight_columns(self) -> list[int]:
        return [self.table.need([headers.SHIU_WEIGHT])]  # The only weight that the published model reads.

    def _end_columns(self) -> list[int]:
        if not self._completeness:
            return super()._end_columns()
        ids = [
            c for name in ("Presynaptic_ID", "Postsynaptic_ID") if (c := self.table.find([name])) is not None
        ]
        return [self.table.need([name]) for name in headers.SHIU_ENDS] + (ids if len(ids) == 2 else [])

    def _indices(self, ends: list[Column]) -> tuple[np.ndarray, np.ndarray]:
        if not self._completeness:
            return super()._indices(ends)
        name, listed, rows = (
            self._completeness.name,
            self._listed,
            [numbers.integers(end) for end in ends[:2]],
        )
        for column, row in zip(ends, rows, strict=False):
            if (wrong := (row < 0) | (row >= listed.size)).any():
                raise column.error(
                    int(wrong.argmax()), f", but {name} has {listed.size:,} cells. {_SAME_RELEASE}"
                )
        for column, row in zip(ends[2:], rows, strict=False):
            if (wrong := numbers.integers(column) != listed[row]).any():
                cause = f", but {name} has {listed[row[wrong.argmax()]]} at that index. {_SAME_RELEASE}"
                raise column.error(int(wrong.argmax()), cause)
        return self._index_of_row[rows[0]], self._index_of_row[rows[1]]
