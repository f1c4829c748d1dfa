"""Declared changes to a connectome's signs and edges, and the record of what each one did."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from bitforbit.brain.connectome.annotations import SIGNS
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import INPUT_LIMIT, Wiring
from bitforbit.brain.experiments import sign_draws
from bitforbit.brain.experiments.groups import CellResolver, name_of
from bitforbit.brain.graded.network import Network, Pairs
from bitforbit.core.errors import Error

if TYPE_CHECKING:
    from bitforbit.brain.experiments.config import EditsTable

MAX_PAIRS = 1 << 24  # of cells, that one edit connects
_MAX_DENOMINATOR = 10**6  # With gains up to 1,000, twice a count times a numerator fits 63 bits.


@dataclass(frozen=True, eq=False)
class Edit:
    """One change to the wiring, with its cells as ids."""

    kind: str  # min_synapses, sign, gain or synapses
    text: str
    value: float
    pre: np.ndarray | None = None  # ascending ids; None is every cell
    post: np.ndarray | None = None
    is_rule: bool = False  # a sign that follows from transmitters, and is not given to named cells


@dataclass(frozen=True)
class Change:
    """What one edit did to the connectome.

    Attributes:
        edit: The edit in words.
        cells: The number of cells whose sign changed.
        edges: The number of edges changed, added or removed.
        synapses: The number of synapses gained, or lost if negative.
    """

    edit: str
    cells: int
    edges: int
    synapses: int

    def __str__(self) -> str:
        if self.edges:
            return f"{self.edit}: {self.edges:,} edges changed, {self.synapses:+,} synapses"
        return f"{self.edit}: {f'{self.cells:,} cells' if self.cells else 'nothing'} changed"


def declared(table: "EditsTable", resolver: CellResolver) -> Iterator[Edit]:
    """The edits in the order in which they act: threshold, drawn transmitters, sign rules, cells, edges."""
    if (minimum := table.min_synapses) is not None:
        yield Edit("min_synapses", f"edges of fewer than {minimum:,} synapses removed", minimum)
    if table.sign_draw or table.signs:
        yield from _sign_rules(table, resolver.connectome)
    for number, edit in enumerate(table.cells, 1):
        ids, name = resolver.ids(edit.cells, f"edits.cells #{number}"), name_of(edit.cells)
        if edit.sign is not None:
            yield Edit("sign", f"sign {edit.sign} for {name}", edit.sign, ids)
        if (gain := edit.output_gain) is not None:
            yield Edit("gain", f"outputs of {name} times {gain:g}", gain, pre=ids)
        if (gain := edit.input_gain) is not None:
            yield Edit("gain", f"inputs of {name} times {gain:g}", gain, post=ids)
    for number, edges in enumerate(table.edges, 1):
        pre = resolver.ids(edges.pre, f"edits.edges #{number}.pre")
        post = resolver.ids(edges.post, f"edits.edges #{number}.post")
        name = f"edges from {name_of(edges.pre)} to {name_of(edges.post)}"
        if (gain := edges.gain) is not None:
            yield Edit("gain", f"{name} times {gain:g}", gain, pre, post)
        if (synapses := edges.synapses) is not None:
            yield Edit("synapses", f"{name} set to {synapses:,} synapses", synapses, pre, post)


def _sign_rules(table: "EditsTable", cns: Connectome) -> Iterator[Edit]:
    """A rule for a transmitter holds for the cells that have it after the draw."""
    transmitters = sign_draws.drawn(cns, table.sign_draw)
    if table.sign_draw:
        changed = transmitters != sign_draws.drawn(cns, 0)
        signs = np.array([SIGNS.get(name, 0) for name in transmitters])
        for sign in 1, -1:
            ids = cns.ids[changed & (signs == sign) & (cns.signs != sign)]
            yield Edit(
                "sign", f"sign {sign} by draw {table.sign_draw} of the transmitters", sign, ids, is_rule=True
            )
    for transmitter, sign in table.signs.items():
        ids = cns.ids[transmitters == transmitter]
        yield Edit("sign", f"sign {sign} for transmitter {transmitter}", sign, ids, is_rule=True)


def check_graded(cns: Connectome, edits: Sequence[Edit], network: Network) -> None:
    """Refuse an edit that the weights among graded cells would undo, since it would look like a result."""
    if not edits or not isinstance(pairs := network.weights, Pairs) or pairs.kind == "strength":
        return
    graded = cns.indices(network.ids)
    for edit in edits:
        pre, post = (
            graded if ids is None else cns.indices(ids[network.has(ids)]) for ids in (edit.pre, edit.post)
        )
        if edit.kind == "sign":
            pre, is_undone = pre[cns.signs[pre] != edit.value], not edit.is_rule
            cause = "have signs of their own. Change the sign in their table"
        elif edit.kind == "min_synapses":
            is_undone = edit.value > 1 and "stand_in" in cns._annotations.column_names
            cause = "rely on added edges of one synapse. Remove weak edges from the connectome beforehand"
        else:
            is_undone = pairs.kind == "total" and edit.value != 0 and (edit.kind, edit.value) != ("gain", 1)
            cause = "fix each cell's total input from a type. Scale that in their table"
        if is_undone and np.isin(cns.targets[edges_of(cns.row_starts, pre)[1]], post).any():
            raise Error(f"The edit '{edit.text}' cannot work among graded cells: their weights {cause}.")


def applied(cns: Connectome, edits: Sequence[Edit]) -> tuple[Connectome, tuple[Change, ...]]:
    """The edited connectome, and what each edit changed."""
    if not edits:
        return cns, ()
    editor = _Editor(cns)
    changes = tuple(map(editor.apply, edits))
    if not any(change.cells or change.edges for change in changes):
        return cns, changes
    return cns.derived(editor.wiring(), "edited", [f"Edit: {change}." for change in changes]), changes


def tried(cns: Connectome, edits: Sequence[Edit]) -> tuple[np.ndarray, tuple[Change, ...]]:
    """The signs after the edits, and what each changed, without the cost of building the connectome."""
    if not edits:
        return cns.signs, ()
    editor = _Editor(cns)
    return editor.signs, tuple(map(editor.apply, edits))


class _Editor:
    """A working copy of the wiring. Removed edges stay in it with a count of 0."""

    def __init__(self, cns: Connectome) -> None:
        self._cns = cns
        self.signs, self._counts = cns.signs.copy(), cns.counts.copy()
        self._starts, self._targets = cns.row_starts, cns.targets

    def apply(self, edit: Edit) -> Change:
        pre, post = (None if ids is None else self._cns.indices(ids) for ids in (edit.pre, edit.post))
        if edit.kind == "sign":
            changed = int(np.count_nonzero(self.signs[pre] != edit.value))
            self.signs[pre] = edit.value
            return Change(edit.text, changed, 0, 0)
        if edit.kind == "synapses" and edit.value and pre is not None and post is not None:
            self._connect(pre, post, edit.text)
        edges = self._edges(pre, post)
        old = self._counts[edges].astype(np.int64)
        if edit.kind == "gain":
            # As a fraction, 0.35 times 10 is a half, and rounds up; as a float it is a little less.
            gain = Fraction(edit.value).limit_denominator(_MAX_DENOMINATOR)
            new = (old * (2 * gain.numerator) + gain.denominator) // (2 * gain.denominator)
        else:
            new = np.full_like(old, edit.value) if edit.kind == "synapses" else old * (old >= edit.value)
        if new.max(initial=0) >= INPUT_LIMIT:
            raise Error(f"With {edit.text}, an edge has {new.max():,} synapses. Keep it below 2^31.")
        self._counts[edges] = new
        return Change(edit.text, 0, int(np.count_nonzero(new != old)), int(new.sum() - old.sum()))

    def _edges(self, pre: np.ndarray | None, post: np.ndarray | None) -> np.ndarray | slice:
        wanted = np.zeros(self.signs.size, bool)
        wanted[slice(None) if post is None else post] = True
        if pre is None:
            return slice(None) if post is None else np.flatnonzero(wanted[self._targets])
        edges = edges_of(self._starts, pre)[1]
        return edges[wanted[self._targets[edges]]]

    def _connect(self, pre: np.ndarray, post: np.ndarray, text: str) -> None:
        """Add an empty edge for each of these pairs that has none."""
        if (pairs := pre.size * post.size) > MAX_PAIRS:
            raise Error(f"With {text}, {pairs:,} pairs would be connected. Name at most {MAX_PAIRS:,}.")
        sources, edges = edges_of(self._starts, pre)
        present = sources << 32 | self._targets[edges]
        new = np.setdiff1d(pre[:, None] << 32 | post, present)
        if new.size:
            rows = new >> 32
            at = self._starts[rows] + np.searchsorted(present, new) - np.searchsorted(present, rows << 32)
            self._targets = np.insert(self._targets, at, new & 0xFFFFFFFF)
            self._counts = np.insert(self._counts, at, 0)
            self._starts = self._starts + np.searchsorted(rows, np.arange(self._starts.size))

    def wiring(self) -> Wiring:
        kept = self._counts > 0
        starts = self._starts - np.searchsorted(np.flatnonzero(~kept), self._starts)
        return Wiring(self._cns.ids, self.signs, starts, self._targets[kept], self._counts[kept])


def edges_of(row_starts: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The source and the index of each edge that leaves these cells."""
    degrees = row_starts[cells + 1] - row_starts[cells]
    offsets = row_starts[cells] - (np.cumsum(degrees) - degrees)
    return np.repeat(cells, degrees), np.repeat(offsets, degrees) + np.arange(degrees.sum())
