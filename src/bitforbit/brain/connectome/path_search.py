"""The strongest paths through a graph whose weights lie between 0 and 1.

A path's strength is the product of its weights. One pass over the edges for each hop gives every cell the
best strength with which it can still reach a goal. A best-first search with that bound (A*) then meets the
paths in order of strength, and looks at little else.
"""

import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitforbit.core.errors import Error, whole_number

MAX_HOPS = 10
MAX_PATHS = 10_000
MAX_TRIED = 200_000  # partial paths
_PIECE = 1 << 18  # edges


class Shares(NamedTuple):
    """Compressed sparse rows. An edge's weight is its amount over its target's total."""

    row_starts: np.ndarray
    targets: np.ndarray
    amounts: np.ndarray  # An edge of 0 is no edge.
    totals: np.ndarray  # (cells,) above 0


class Path(NamedTuple):
    strength: float
    cells: tuple[int, ...]
    edges: tuple[int, ...]


def strongest(graph: Shares, starts: np.ndarray, goals: np.ndarray, max_hops: int, top: int) -> list[Path]:
    """The `top` strongest paths from a start to a goal that visit no cell twice, strongest first."""
    max_hops, top = whole_number(max_hops, "max_hops", 1, MAX_HOPS), whole_number(top, "top", 1, MAX_PATHS)
    found: list[Path] = []
    for tried, path in enumerate(_best_first(graph, starts, goals, max_hops)):
        if path is not None:
            found.append(path)
        if len(found) == top:
            break
        if tried == MAX_TRIED:
            fewer = f", or for top={len(found)}" if found else ""
            raise Error(
                f"The search was stopped after {MAX_TRIED:,} partial paths, with the {len(found):,} "
                f"strongest of {top:,} paths found. Ask for a smaller max_hops{fewer}."
            )
    return sorted(found, key=lambda path: (-path.strength, path.cells))


def _best_onward(graph: Shares, best: np.ndarray) -> np.ndarray:
    """For each cell, the largest product of one of its weights and that target's `best`."""
    rows = np.flatnonzero(np.diff(graph.row_starts))
    firsts, value, most = graph.row_starts[rows], best / graph.totals, np.zeros(best.size)
    cuts = np.unique([*np.searchsorted(firsts, np.arange(0, graph.targets.size, _PIECE)), rows.size])
    for low, high in itertools.pairwise(cuts.tolist()):
        edges = slice(firsts[low], graph.row_starts[rows[high - 1] + 1])
        products = value.take(graph.targets[edges])
        products *= graph.amounts[edges]
        most[rows[low:high]] = np.maximum.reduceat(products, firsts[low:high] - firsts[low])
    return most


def _bounds(graph: Shares, starts: np.ndarray, is_goal: np.ndarray, max_hops: int) -> list[np.ndarray]:
    """[hops][cell]: the most strength that is left on reaching a goal within so many hops."""
    bounds: list[np.ndarray] = []
    for _ in range(max_hops):
        bounds.append(np.maximum(is_goal, _best_onward(graph, bounds[-1]) if bounds else 0.0))
        if starts.size == 1:  # No path comes back to its start.
            bounds[-1][starts] = 0
    return bounds


def _best_first(graph: Shares, starts: np.ndarray, goals: np.ndarray, max_hops: int) -> Iterator[Path | None]:
    """Yield once for each partial path that is tried: the path if it ends at a goal, and otherwise None."""
    is_goal = np.zeros(graph.totals.size, bool)
    is_goal[goals] = True
    bounds = _bounds(graph, starts, is_goal, max_hops)

    @functools.lru_cache(maxsize=1 << 15)
    def onward(cell: int, hops: int) -> tuple[np.ndarray, np.ndarray]:
        """The edges by which a cell reaches a goal within so many hops, best first, and their bounds."""
        row = slice(graph.row_starts[cell], graph.row_starts[cell + 1])
        targets = graph.targets[row]
        values = graph.amounts[row] / graph.totals[targets] * bounds[hops - 1][targets]
        order = np.argsort(-values, kind="stable")[: np.count_nonzero(values)]
        return row.start + order, values[order]

    # An entry stands for a path's nth best way on, and all later ones. Among equals the longest goes first.
    first = _best_onward(graph, bounds[-1])
    heap = [
        (-float(first[cell]), 0, Path(1.0, (cell,), ()), 0) for cell in starts[first[starts] > 0].tolist()
    ]
    heapq.heapify(heap)

    def push(path: Path, nth: int) -> None:
        edges, values = onward(path.cells[-1], max_hops - len(path.edges))
        if nth < edges.size:
            heapq.heappush(heap, (-path.strength * float(values[nth]), -len(path.edges), path, nth))

    while heap:
        _, _, path, nth = heapq.heappop(heap)
        push(path, nth + 1)
        edge = int(onward(path.cells[-1], max_hops - len(path.edges))[0][nth])
        if (cell := int(graph.targets[edge])) in path.cells:
            yield None
            continue
        strength = path.strength * float(graph.amounts[edge] / graph.totals[cell])
        path = Path(strength, (*path.cells, cell), (*path.edges, edge))
        if len(path.edges) < max_hops and not (is_goal[cell] and goals.size == 1):
            push(path, 0)
        yield path if is_goal[cell] else None
