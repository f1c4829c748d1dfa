"""Questions about the wiring, and its export to other libraries."""

import functools
import math
from typing import Any, Literal

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import labels, path_search, selection
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.extras import optional


class Queries:
    """The methods of `Connectome` that ask who talks to whom."""

    name: str
    _wiring: Wiring

    @functools.cached_property
    def _frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def _members(self, cells: Any) -> np.ndarray:
        """A bool for each cell: whether it is among these ids, or meets this selection."""
        return selection.matching(self._frame, [cells], self.name)

    def partners(
        self,
        ids: Any,
        direction: Literal["out", "in"] = "out",
        *,
        by: labels.By | None = None,
        min_synapses: int = 1,
    ) -> pd.DataFrame:
        """Ranks the cells that some cells talk to, or listen to.

        Args:
            ids: The cells, taken together: ids, or a selection as for `select`.
            direction: "out" for the cells downstream, or "in" for those upstream.
            by: An annotation such as "type", or several, by which to sum. None gives a row for each cell.
            min_synapses: Leaves out the partner cells that have fewer, with all of `ids` together.

        Returns:
            The partners, strongest first, with `synapses` and their `share` of all synapses in that
            direction. A row for a cell has its id and main annotations, and one for a group its `cells`.
            Partners without the annotation form one blank group.

        Raises:
            Error: A cell or an annotation is unknown.

        Examples:
            >>> from bitforbit import brain
            >>> cns = brain.Connectome.from_frames(
            ...     {"id": [1, 2, 3], "type": ["A", "B", "B"], "sign": [1, 1, -1]},
            ...     {"pre": [1, 1], "post": [2, 3], "weight": [30, 10]},
            ... )
            >>> cns.partners("type=A", by="type")
              type  cells  synapses  share
            0    B      2        40    1.0
        """
        if direction not in ("out", "in"):
            raise Error(f"direction is {direction!r:.60}. Give 'out' (downstream) or 'in' (upstream).")
        columns = None if by is None else labels.filled_columns_of(self._frame, by)
        synapses = self._wiring.synapses_with(self._members(ids), direction)
        found = np.flatnonzero(synapses >= whole_number(min_synapses, "min_synapses", 1))
        neurons = self._frame.iloc[found]
        if columns is None:
            table = labels.described(neurons).assign(synapses=synapses[found])
        else:
            cells = pd.DataFrame({"cells": 1, "synapses": synapses[found]}, neurons.index)
            table = cells.groupby([neurons[name] for name in columns], dropna=False, observed=True).sum()
        table["share"] = table["synapses"] / max(synapses.sum(), 1)
        table = table.sort_values("synapses", ascending=False, kind="stable")
        return table.reset_index(drop=columns is None, allow_duplicates=True)

    @functools.cached_property
    def _input_synapses(self) -> np.ndarray:
        totals = np.zeros(self._wiring.ids.size, np.int64)
        for _, targets, counts in self._wiring.pieces():
            np.add.at(totals, targets, counts.astype(np.int64))
        return totals

    def paths(
        self, sources: Any, targets: Any, max_hops: int = 3, *, top: int = 20, min_synapses: int = 1
    ) -> pd.DataFrame:
        """Finds the strongest paths from some cells to others.

        An edge's weight is its share of all the synapses that its target receives, and a path's strength is
        the product of its weights. No path visits a cell twice. The answer is exact.

        Args:
            sources: Where paths start: ids, or a selection as for `select`.
            targets: Where they end.
            max_hops: The most edges in a path, up to 10.
            top: The most paths to return, up to 10,000.
            min_synapses: Edges with fewer are not followed.

        Returns:
            A row for each path, strongest first: `path` (ids), `cells` (their types and sides, as text),
            `hops`, each edge's `synapses` and `signs`, the path's `sign` and its `strength`. Two
            inhibitions make a sign of 1, and a cell without a sign makes it 0. No row means no path.

        Raises:
            Error: A cell is unknown, or the search was stopped after 200,000 partial paths.

        Examples:
            >>> from bitforbit import brain
            >>> cns = brain.Connectome.from_frames(
            ...     {"id": [1, 2, 3], "type": ["A", "B", "C"], "sign": [1, -1, 1]},
            ...     {"pre": [1, 2, 1], "post": [2, 3, 3], "weight": [20, 30, 10]},
            ... )
            >>> cns.paths("type=A", "type=C")[["cells", "sign", "strength"]]
                   cells  sign  strength
            0  A > B > C    -1      0.75
            1      A > C     1      0.25
        """
        ids, signs, row_starts, posts, counts = self._wiring
        starts, goals = (np.flatnonzero(self._members(cells)) for cells in (sources, targets))
        least = whole_number(min_synapses, "min_synapses", 1)
        amounts = counts if least == 1 else counts * (counts >= least)
        graph = path_search.Shares(row_starts, posts, amounts, np.maximum(self._input_synapses, 1))
        found = path_search.strongest(graph, starts, goals, max_hops, top)
        visited = sorted({cell for path in found for cell in path.cells})
        names = dict(zip(visited, labels.kinds(self._frame.iloc[visited]), strict=True))
        rows = [
            (
                tuple(ids[list(path.cells)].tolist()),
                " > ".join(names[cell] for cell in path.cells),
                len(path.edges),
                tuple(counts[list(path.edges)].tolist()),
                along := tuple(signs[list(path.cells[:-1])].tolist()),
                math.prod(along),
                path.strength,
            )
            for path in found
        ]
        table = pd.DataFrame(rows, columns=["path", "cells", "hops", "synapses", "signs", "sign", "strength"])
        return table.astype({"hops": np.int64, "sign": np.int64, "strength": np.float64})

    def to_scipy(self, *, signed: bool = False) -> Any:
        """Makes the adjacency matrix.

        Args:
            signed: Whether to multiply each row by its cell's sign. Cells of sign 0 then have no entries.

        Returns:
            A `scipy.sparse.csr_array` of int64 synapse counts, which you may change. Rows are presynaptic and
            columns postsynaptic, both in the order of `ids`.
        """
        from scipy import sparse

        ids, signs, row_starts, targets, counts = self._wiring
        values, index = counts.astype(np.int64), np.int32 if targets.size < 2**31 else np.int64
        if signed:
            values *= np.repeat(signs, np.diff(row_starts))
        matrix = sparse.csr_array((values, targets.astype(index), row_starts.astype(index)), (ids.size,) * 2)
        if signed:
            matrix.eliminate_zeros()
        return matrix

    def to_networkx(self, *, min_synapses: int = 1, max_edges: int = 3_000_000) -> Any:
        """Makes a NetworkX graph. This needs the extra `networkx`.

        Args:
            min_synapses: Edges with fewer are left out.
            max_edges: More edges are refused, since NetworkX takes about 400 bytes for each.

        Returns:
            A `DiGraph` whose nodes are ids, with the main annotations that each cell has. An edge has its
            synapses as `weight`, and its source's `sign`.

        Raises:
            Error: There are too many edges, or NetworkX is missing.
        """
        ids, signs, row_starts, targets, counts = self._wiring
        strong = counts >= whole_number(min_synapses, "min_synapses", 1)
        if (edges := np.count_nonzero(strong)) > whole_number(max_edges, "max_edges", 0):
            raise Error(
                f"{self.name} has {edges:,} edges, which NetworkX would hold in about {edges * 4e-7:.2g} GB. "
                "Take a subgraph, raise min_synapses or max_edges, or use to_scipy."
            )
        graph = optional("networkx", "to_networkx", "networkx").DiGraph(name=self.name)
        for cell in labels.described(self._frame).to_dict("records"):
            graph.add_node(cell.pop("id"), **{name: value for name, value in cell.items() if pd.notna(value)})
        kept = np.flatnonzero(strong)
        sources = np.searchsorted(row_starts, kept, "right") - 1
        columns = (
            column.tolist() for column in (ids[sources], ids[targets[kept]], counts[kept], signs[sources])
        )
        graph.add_edges_from(
            (pre, post, {"weight": weight, "sign": sign})
            for pre, post, weight, sign in zip(*columns, strict=True)
        )
        return graph
