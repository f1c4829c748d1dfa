"""Cells that signal by graded voltage, as a user describes them."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.graded.eyes import Eyes
from bitforbit.brain.graded.network import MAX_V, NO_TYPE, UNPLACED, Network, Pairs, Retina, listed, within
from bitforbit.brain.graded.weights import PairTable, weights_of
from bitforbit.brain.models.values import EVERY_CELL, ByCell, Value, numbers_of, value_of
from bitforbit.brain.stimuli import whole_numbers
from bitforbit.core.errors import Error
from bitforbit.core.text import counted

# Each parameter that may go by cell: its default, and its range.
BY_CELL = {
    "bias": (0.5, -MAX_V / 2, MAX_V / 2),
    "tau_ms": (50.0, 1e-9, 1e9),
    "hz_per_unit": (100.0, 0.0, 1e6),
    "unit_per_hz": (1e-4, 0.0, 1e3),
}

_networks: "weakref.WeakKeyDictionary[Connectome, weakref.WeakKeyDictionary[Graded, dict[bool, Network]]]"
_networks = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Graded:
    """Cells that do not spike, in the same run as those that do. Give it to `simulate` as `graded=`.

    ```
    max(tau, step) dv/dt = -v + bias + sum(weight x max(v_pre, 0)) + input
    ```

    This is flyvis's model, by forward Euler in float32. max(v, 0) is a cell's release. Its input is the mean
    over the step of its `Current`s, of its light, and of what spikes give it. The cells start at their bias
    and settle before the trial begins, so a run without stimuli is at rest.

    `bias`, `tau_ms`, `hz_per_unit` and `unit_per_hz` are each a number, an array in the order of
    `connectome.neurons`, or a dict from selections to values, as the parameters of `LIF` are.

    Args:
        cells: The ids, or a selection such as "superclass=optic".
        bias: The v of a cell without any input.
        tau_ms: The time constant, in ms.
        weights: Those of the edges among these cells. A number is the weight of one synapse, with its
            source's sign. An array has a signed weight for each such edge, in the order of
            `connectome.edges()`. A table, or its path, has the types `source` and `target`, and one of
            `weight` (signed, for each synapse), `strength` (the same, with a column `sign` or else the
            source's) and `total` (shared out over each cell's synapses from that type). A dict maps
            `(source, target)` to a `weight`. Pairs that a table lacks get 0.
        step_ms: Their step, in ms. It must be a whole number of the spiking model's steps.
        hz_per_unit: A cell acts on a spiking target as a steady train of so many Hz for each unit by which
            its release exceeds that at rest. Below that it acts with the opposite sign.
        unit_per_hz: The input that a cell gets through one synapse from a cell that fires at 1 Hz.
        eyes: Which of the cells are photoreceptors, and where they look. None means `Eyes(connectome)` in a
            run with a `Light`, and no eyes in any other.
        grey: The photoreceptors' input where no `Light` falls, and while the cells settle.
        settle_ms: The time for settling, in ms. None means until no v moves by 0.0001 in 250 ms. With 0 the
            trial starts at the bias, which then also counts as rest.

    Raises:
        Error: A value is out of range, or the table of weights cannot be read.

    Examples:
        >>> from bitforbit import brain
        >>> edges = {"pre": [1], "post": [2], "weight": [90]}
        >>> cns = brain.Connectome.from_frames({"id": [1, 2], "sign": [1, 1]}, edges)
        >>> run = brain.simulate(cns, brain.Current([1], mv=1), 500, graded=brain.Graded([1]), traces=[1])
        >>> round(float(run.traces["v_mv"].iloc[-1]), 3), run.n_spikes > 0
        (1.5, True)
    """

    cells: Any
    bias: Any = BY_CELL["bias"][0]
    tau_ms: Any = BY_CELL["tau_ms"][0]
    weights: Any = 0.001
    step_ms: float = 5.0
    hz_per_unit: Any = BY_CELL["hz_per_unit"][0]
    unit_per_hz: Any = BY_CELL["unit_per_hz"][0]
    eyes: Eyes | None = None
    grey: float = 0.5
    settle_ms: float | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"weights": weights_of(self.weights)}
        if not isinstance(self.cells, str):
            checked["cells"] = whole_numbers(self.cells, "Graded's cells")
        for name, (default, low, high) in BY_CELL.items():
            checked[name] = value_of(getattr(self, name), name, default)
            numbers = numbers_of(checked[name])
            if (outside := numbers[(numbers < low) | (numbers > high)]).size:
                raise Error(f"{name} is {outside[0]:g}. Give a value from {low:g} to {high:g}.")
        for name, low, high in ("step_ms", 1e-9, 1e6), ("grey", -MAX_V / 2, MAX_V / 2), ("settle_ms", 0, 1e7):
            if name != "settle_ms" or self.settle_ms is not None:
                checked[name] = within(getattr(self, name), name, low, high)
        if not isinstance(self.eyes, Eyes | None):
            raise Error(f"eyes is {self.eyes!r:.60}. Give brain.Eyes(connectome, columns).")
        vars(self).update(checked)

    def notes(self, connectome: Connectome) -> tuple[str, ...]:
        """Count the cells and edges that the parameters or the eyes leave out. A run's report shows the same.

        Args:
            connectome: The wiring.

        Returns:
            A sentence for each kind of gap.

        Raises:
            Error: A cell is unknown, a selection matches none, or an array has the wrong length.
        """
        return network_of(self, connectome, False).notes

    def __repr__(self) -> str:
        cells = repr(self.cells) if isinstance(self.cells, str) else f"<{self.cells.size:,} ids>"
        return f"Graded({cells}, bias={self.bias}, tau_ms={self.tau_ms}, step_ms={self.step_ms:g})"


def network_of(graded: Graded, cns: Connectome, has_light: bool) -> Network:
    """The same object for as long as both last, since packed edges and the resting state hang on it."""
    known = _networks.setdefault(cns, weakref.WeakKeyDictionary()).setdefault(graded, {})
    if (sees := has_light or graded.eyes is not None) not in known:
        known[sees] = _resolved(graded, cns, (graded.eyes or Eyes(cns)) if sees else None)
    return known[sees]


def _resolved(graded: Graded, cns: Connectome, eyes: Eyes | None) -> Network:
    if not len(graded.cells):
        raise Error("Graded has no cells. Name some, or leave out graded=.")
    members = cns._members(graded.cells)
    kinds = cns._frame["type"][members].astype("string").fillna(NO_TYPE)
    names, types = np.unique(kinds.to_numpy(str), return_inverse=True)
    notes: list[str] = []
    values = {name: _by_cell(name, getattr(graded, name), cns, members) for name in BY_CELL}
    for name in "bias", "tau_ms":
        notes += _defaults(name, getattr(graded, name), cns, members, names[types])

    weights, wiring = graded.weights, None
    if isinstance(weights, PairTable):
        weights = _pairs(weights, names.tolist())
    elif isinstance(weights, np.ndarray):
        weights, wiring = _among(weights, cns, members), cns.digest
    retina = eyes._retina(cns.ids[members]) if eyes else None
    network = Network(
        cns.ids[members], types.astype(np.int32), tuple(names.tolist()), **values, weights=weights,
        wiring=wiring, step_ms=graded.step_ms, settle_ms=graded.settle_ms, grey=graded.grey, retina=retina,
        notes=(),
    )  # fmt: skip
    if isinstance(weights, Pairs):
        notes += _missing_pairs(network, weights, cns, members)
    if eyes and retina:
        notes += _unseeing(eyes, retina)
    return replace(network, notes=tuple(notes))


def _by_cell(name: str, value: Value, cns: Connectome, members: np.ndarray) -> np.ndarray:
    if not isinstance(value, ByCell):
        return np.full(np.count_nonzero(members), value)
    return value.resolved(name, cns.ids, lambda text: cns.indices(cns.select(text))).numbers[members]


def _defaults(name: str, value: Value, cns: Connectome, members: np.ndarray, types: np.ndarray) -> list[str]:
    """A dict by type seldom covers every type, so count those that it leaves at the default."""
    if not isinstance(value, ByCell) or value.selections[:1] != ((EVERY_CELL, BY_CELL[name][0]),):
        return []
    given = ByCell(None, ((EVERY_CELL, 0), *((selection, 1) for selection, _ in value.selections[1:])))
    if not (left := types[_by_cell(name, given, cns, members) == 0]).size:
        return []
    kinds, counts = np.unique(left, return_counts=True)
    return [
        f"{name} is not given for {counted(left.size, 'graded cell')} of {counted(kinds.size, 'type')}, "
        f"which keep {BY_CELL[name][0]:g}: {listed(kinds[np.argsort(-counts, kind='stable')].tolist())}."
    ]


def _pairs(table: PairTable, names: list[str]) -> Pairs:
    index = {name: i for i, name in enumerate(names)}
    found = [(index[a], index[b], x) for (a, b), x in table.values.items() if a in index and b in index]
    if not found:
        raise Error(
            f"No pair of types in the weights is among the graded cells. The weights have "
            f"{listed([f'{a} to {b}' for a, b in table.values], 3) or 'none'}, and the cells are of "
            f"{listed(names)}. Spell the types as connectome.neurons does."
        )
    sources, targets, values = map(np.array, zip(*found, strict=True))
    return Pairs(sources.astype(np.int64), targets.astype(np.int64), values, table.kind)


def _among(weights: np.ndarray, cns: Connectome, members: np.ndarray) -> np.ndarray:
    is_among = np.repeat(members, np.diff(cns.row_starts)) & members[cns.targets]
    if weights.size not in (count := int(np.count_nonzero(is_among)), cns.n_edges):
        raise Error(
            f"weights has {weights.size:,} values, and there are {count:,} edges among the graded cells. "
            "Give one for each row of connectome.edges() whose pre and post are both graded."
        )
    return weights if weights.size == count else weights[is_among]


def _missing_pairs(network: Network, pairs: Pairs, cns: Connectome, members: np.ndarray) -> list[str]:
    among, names = cns._wiring.among(members), network.type_names
    sources = np.repeat(network.types, np.diff(among.row_starts))
    if not (missing := network.by_pair(np.ones(pairs.values.size), sources, among.targets) == 0).any():
        return []
    keys = sources[missing].astype(np.int64) * len(names) + network.types[among.targets[missing]]
    keys, counts = np.unique(keys, return_counts=True)
    commonest = [divmod(key, len(names)) for key in keys[np.argsort(-counts, kind="stable")].tolist()]
    return [
        f"The weights lack {counted(keys.size, 'pair')} of types, so {counts.sum():,} of the "
        f"{missing.size:,} edges among graded cells do nothing: "
        f"{listed([f'{names[a]} to {names[b]}' for a, b in commonest], 4)}."
    ]


def _unseeing(eyes: Eyes, retina: Retina) -> list[str]:
    notes, graded = [], int(np.count_nonzero(retina.columns >= UNPLACED))
    if spiking := eyes.photoreceptors.size - graded:
        notes.append(
            f"{spiking:,} of {eyes.photoreceptors.size:,} photoreceptors are not graded, and get no light."
        )
    if unplaced := np.count_nonzero(retina.columns == UNPLACED):
        notes.append(f"{unplaced:,} of {graded:,} graded photoreceptors have no column, and always see grey.")
    if empty := len(retina.directions) - np.unique(retina.columns[retina.columns >= 0]).size:
        notes.append(f"{empty:,} of {len(retina.directions):,} columns have no graded photoreceptor.")
    return notes
