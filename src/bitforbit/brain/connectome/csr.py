"""A graph as five arrays, the rules that they obey, and their digest."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bitforbit.core.errors import Error

INPUT_LIMIT = 2**31  # A step's input is summed in an int32.
MAX_NEURONS = 2**31 - 1
DTYPES = {"ids": "<i8", "signs": "i1", "row_starts": "<i8", "targets": "<i4", "counts": "<i4"}
_PIECE = 1 << 20


class Wiring(NamedTuple):
    """The cells, and their edges as compressed sparse rows."""

    ids: np.ndarray  # (cells,) ascending
    signs: np.ndarray  # (cells,) -1, 0 or 1
    row_starts: np.ndarray  # (cells + 1,) cell i owns the edges from row_starts[i] to row_starts[i + 1]
    targets: np.ndarray  # (edges,) cell indices, ascending within a row
    counts: np.ndarray  # (edges,) synapses, above 0

    def pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Source index, target index and count of the edges, about a million at a time."""
        firsts = np.searchsorted(self.row_starts, np.arange(0, self.targets.size, _PIECE), "right") - 1
        bounds = [*np.unique(firsts), self.ids.size]
        for index, first in enumerate(bounds[:-1]):
            starts = self.row_starts[first : bounds[index + 1] + 1]
            sources = np.repeat(np.arange(first, bounds[index + 1], dtype=np.int32), np.diff(starts))
            yield sources, self.targets[starts[0] : starts[-1]], self.counts[starts[0] : starts[-1]]

    def synapses_with(self, members: np.ndarray, direction: str) -> np.ndarray:
        """Each cell's synapses from ("out") or onto ("in") the cells that `members` marks, as int64."""
        totals = np.zeros(self.ids.size, np.int64)
        for sources, targets, counts in self.pieces():
            ours, theirs = (sources, targets) if direction == "out" else (targets, sources)
            if (kept := members.take(ours)).any():
                np.add.at(totals, theirs[kept], counts[kept].astype(np.int64))
        return totals

    def among(self, members: np.ndarray) -> "Wiring":
        """Only the cells that `members` marks, and the edges between them."""
        renumbered = np.cumsum(members, dtype=np.int32) - 1
        sizes, targets, counts = np.zeros(self.ids.size, np.int64), [self.targets[:0]], [self.counts[:0]]
        for pre, post, synapses in self.pieces():
            kept = members.take(pre) & members.take(post)
            sizes += np.bincount(pre[kept], minlength=sizes.size)
            targets.append(renumbered.take(post[kept]))
            counts.append(synapses[kept])
        row_starts = np.concatenate([[0], np.cumsum(sizes[members])]).astype(np.int64)
        return Wiring(
            self.ids[members], self.signs[members], row_starts, *map(np.concatenate, (targets, counts))
        )


def broken_rule(wiring: Wiring) -> str | None:
    """The first rule that the arrays break. Kernels index with them unchecked, so every graph is tested."""
    ids, signs, row_starts, targets, counts = wiring
    for (name, dtype), array in zip(DTYPES.items(), wiring, strict=True):
        if array.dtype != dtype or array.ndim != 1:
            return f"{name} is not a vector of {np.dtype(dtype).name}"
    if not 1 <= ids.size <= MAX_NEURONS:
        return f"there are {ids.size:,} neurons, not 1 to {MAX_NEURONS:,}"
    if signs.size != ids.size or row_starts.size != ids.size + 1 or counts.size != targets.size:
        return "the arrays' lengths disagree"
    if (ids[1:] <= ids[:-1]).any():
        return "ids do not ascend"
    if signs.min() < -1 or signs.max() > 1:
        return "a sign is not -1, 0 or 1"
    if row_starts[0] != 0 or row_starts[-1] != targets.size or (row_starts[1:] < row_starts[:-1]).any():
        return "row_starts does not rise from 0 to the number of edges"
    if targets.size and (targets.min() < 0 or targets.max() >= ids.size):
        return "a target is not a cell's index"
    if counts.size and counts.min() < 1:
        return "a synapse count is below 1"
    rises = np.ones(targets.size + 1, bool)
    np.greater(targets[1:], targets[:-1], out=rises[1:-1])
    rises[row_starts] = True
    return None if rises.all() else "a row's targets do not ascend"


def check_input(wiring: Wiring) -> None:
    """Refuses a graph in which a cell's summed absolute input does not fit an int32."""
    if wiring.counts.sum(dtype=np.int64) < INPUT_LIMIT:
        return
    totals = np.zeros(wiring.ids.size, np.int64)
    for sources, targets, counts in wiring.pieces():
        np.add.at(totals, targets, counts.astype(np.int64) * np.abs(wiring.signs[sources]))
    if totals[cell := totals.argmax()] >= INPUT_LIMIT:
        raise Error(
            f"Cell {wiring.ids[cell]} receives {totals[cell]:,} synapses, and a cell's summed input must "
            "stay below 2^31. Scale the weights down."
        )


def array_hashes(wiring: Wiring) -> list[str]:
    return [hashlib.sha256(array.data).hexdigest() for array in wiring]


def digest_of(hashes: Iterable[str]) -> str:
    """A hash of the arrays' hashes, so that a stored connectome's manifest gives its digest."""
    return hashlib.sha256(b"".join(map(bytes.fromhex, hashes))).hexdigest()
