"""Gives a real connectome the parameters of a network that flyvis trained on an idealised lattice.

Nothing here is fitted. Each step makes the real cells more like those that were trained:

1. Every column gets the photoreceptors that it lacks, since many were never traced.
2. CT1, one cell whose branches act apart, is split into two compartments a column.
3. A cell that has no input from a type that it should hear gets one from the nearest cell of that type,
   mostly in its own column. Such an edge has no direction, so any selectivity still comes from the real ones.
4. Each cell's input from each type is scaled to the total that its type has on the lattice.
5. Each cell's bias is set so that it rests where its type does on the lattice, whatever inputs it lacks.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import Wiring
from bitforbit.brain.graded.cells import Graded, network_of
from bitforbit.brain.graded.eyes import Eyes
from bitforbit.brain.graded.network import NO_TYPE, listed
from bitforbit.core.errors import Error

OUTER = "R1-6"  # Connectomes do not tell R1 to R6 apart.
COMPARTMENTS = "CT1(M10)", "CT1(Lo1)"
_SPELLINGS = {r"R[1-6]|R1[-_]R?6": OUTER, r"R7[a-z_].*": "R7", r"R8[a-z_].*": "R8", "Lai": "Am"}
_PHOTORECEPTORS = OUTER, "R7", "R8"
_STEP_MS, _SETTLING_STEPS = 5, 2000


def name_of(kind: str) -> str:
    return next((name for pattern, name in _SPELLINGS.items() if re.fullmatch(pattern, kind)), kind)


def _kinds(cns: Connectome) -> pd.Series:
    """Each cell's type, as the network spells it."""
    given = cns._frame["type"].astype("string").fillna(NO_TYPE)
    return given.map({kind: name_of(kind) for kind in given.unique()})


def merged(types: pd.DataFrame, totals: pd.DataFrame, grey: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The types with their `rest`, and each pair's `total`, with R1 to R6 as one type."""
    source, target = (types.index.get_indexer(totals[end]) for end in ("source", "target"))
    names = pd.Index([name_of(kind) for kind in types.index])
    drive, v = types["bias"].to_numpy() + grey * names.isin(_PHOTORECEPTORS), types["bias"].to_numpy()
    rate, weights = _STEP_MS / np.maximum(types["tau_ms"].to_numpy(), _STEP_MS), totals["total"].to_numpy()
    with np.errstate(all="ignore"):
        # On an endless lattice under grey, the cells of a type are all alike.
        for _ in range(_SETTLING_STEPS):
            v = v + rate * (drive - v + np.bincount(target, weights * np.maximum(v[source], 0), v.size))
    if not (abs(v) < 100).all():
        raise Error(f"On its own lattice these types diverge: {listed(list(types.index[~(abs(v) < 100)]))}.")
    codes, kept = names.factorize()
    sizes = np.bincount(codes)
    means = {name: np.bincount(codes, x) / sizes for name, x in (("tau_ms", types["tau_ms"]), ("rest", v))}
    pairs, pair = np.unique(codes[source] * kept.size + codes[target], return_inverse=True)
    sources, targets = np.divmod(pairs, kept.size)
    summed = {
        "source": kept[sources],
        "target": kept[targets],
        "total": np.bincount(pair, weights) / sizes[targets],
    }
    return pd.DataFrame(means, kept), pd.DataFrame(summed)


class _Cells:
    """A connectome's cells and edges, to which more are added. Cells are indices."""

    def __init__(self, cns: Connectome, eyes: Eyes) -> None:
        self.cns, self.eyes, self.templates = cns, eyes, np.arange(cns.n_neurons)
        self.kinds = _kinds(cns).to_numpy(object)
        self.columns = np.full(cns.n_neurons, -1)
        self.columns[cns.indices(eyes.cells["id"])] = eyes.cells["column"]
        self.pre = np.repeat(self.templates, np.diff(cns.row_starts))
        self.post, self.counts = cns.targets.astype(np.int64), cns.counts

    def add(self, kind: str, template: int, columns: np.ndarray) -> np.ndarray:
        """A new cell in each of these columns. Returns [column]: its cell, or -1."""
        cells = np.full(len(self.eyes.columns), -1)
        cells[columns] = self.kinds.size + np.arange(columns.size)
        self.kinds = np.append(self.kinds, [kind] * columns.size)
        self.columns = np.append(self.columns, columns)
        self.templates = np.append(self.templates, np.full(columns.size, template))
        return cells

    def of(self, kind: str) -> np.ndarray:
        """The cells of a type that have a column."""
        return np.flatnonzero((self.kinds == kind) & (self.columns >= 0))

    def add_photoreceptors(self, kind: str) -> int:
        """A stand-in for each column that has none of this kind."""
        if not (present := self.of(kind)).size:
            return 0
        lacking = np.setdiff1d(np.arange(len(self.eyes.columns)), self.columns[present])
        self.add(kind, present[0], lacking)
        return lacking.size

    def add_inputs(self, totals: pd.DataFrame) -> int:
        """Connect each cell to the nearest cell of every type that it should hear, and does not."""
        columns, codes, added = self.eyes.columns, pd.Index(self.kinds).factorize()[0], []
        x, y, side = (columns[name].to_numpy() for name in ("azimuth_deg", "elevation_deg", "side"))
        apart = np.where(pd.factorize(side)[0][:, None] == pd.factorize(side)[0], 0, np.inf)
        apart += (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2
        cells = {kind: self.of(kind) for kind in {*totals["source"], *totals["target"]}}
        speaking = self.columns[self.pre] >= 0
        for kind, targets in totals[totals["total"] != 0].groupby("source")["target"]:
            if (sources := cells[kind]).size:
                hears = np.zeros(codes.size, bool)
                hears[self.post[speaking & (codes[self.pre] == codes[sources[0]])]] = True
                deaf = np.concatenate([cells[target] for target in targets])
                deaf, distances = deaf[~hears[deaf]], apart[:, self.columns[sources]]
                deaf = deaf[np.isfinite(distances.min(axis=1))[self.columns[deaf]]]
                added.append(np.stack([sources[distances.argmin(axis=1)][self.columns[deaf]], deaf]))
        pre, post = np.concatenate([np.zeros((2, 0), np.int64), *added], axis=1)
        self.pre, self.post = np.append(self.pre, pre), np.append(self.post, post)
        self.counts = np.append(self.counts, np.ones(pre.size, np.int32))
        return pre.size

    def split_ct1(self, totals: pd.DataFrame) -> int:
        """Move each of its edges to the partner's column, in the compartment most tied to that type."""
        if not (is_ct1 := self.kinds == "CT1").any():
            return 0
        every, template = np.arange(len(self.eyes.columns)), int(is_ct1.argmax())
        ranked = totals.sort_values("total", key=abs, kind="stable")
        names = [name for name in COMPARTMENTS if name in set(totals["source"])]
        compartments = {name: self.add(name, template, every) for name in names}
        for own, other, end, far in (
            (self.pre, self.post, "source", "target"),
            (self.post, self.pre, "target", "source"),
        ):
            pairs, edges = ranked[ranked[end].isin(names)], np.flatnonzero((self.kinds == "CT1")[own])
            edges = edges[self.columns[other[edges]] >= 0]
            chosen = pd.Series(self.kinds[other[edges]]).map(dict(zip(pairs[far], pairs[end], strict=True)))
            for name, cells in compartments.items():
                moved = edges[(chosen == name).to_numpy()]
                own[moved] = cells[self.columns[other[moved]]]
        return every.size * len(names)

    def connectome(self, note: str) -> Connectome:
        from scipy import sparse

        cns, size = self.cns, self.kinds.size
        if int(cns.ids[-1]) + size >= 2**63:
            raise Error(f"The ids of {cns.name} leave no room above them for further cells. Renumber them.")
        edges = sparse.csr_array((self.counts, (self.pre, self.post)), (size, size))
        edges.sum_duplicates()
        ids = np.append(cns.ids, cns.ids[-1] + 1 + np.arange(size - cns.n_neurons))
        wiring = Wiring(
            ids,
            cns.signs[self.templates],
            edges.indptr.astype(np.int64),
            edges.indices.astype(np.int32),
            edges.data,
        )
        annotations, added = cns._annotations.take(self.templates), slice(cns.n_neurons, None)
        sides = self.eyes.columns["side"].to_numpy(object)[self.columns[added]]
        for name, values in ("type", self.kinds[added]), ("side", sides):
            old = cns._annotations[name]
            column = pa.array(
                [*old.to_pylist(), *(value if isinstance(value, str) else None for value in values)], old.type
            )
            annotations = annotations.set_column(annotations.column_names.index(name), name, column)
        annotations = annotations.append_column("stand_in", pa.array(np.arange(size) >= cns.n_neurons))
        return Connectome(wiring, annotations, f"{cns.name}, with stand-ins", cns._derived_source([note]))


def completed(cns: Connectome, eyes: Eyes, totals: pd.DataFrame) -> tuple[Connectome, Eyes]:
    """Steps 1 to 3."""
    if "stand_in" in cns._annotations.column_names:
        raise Error(f"{cns.name} has stand-ins already. Give the connectome as it was loaded.")
    eyes = eyes._with_partners(cns, _kinds(cns).isin([*totals["source"], *totals["target"]]).to_numpy())
    cells = _Cells(cns, eyes)
    added = sum(map(cells.add_photoreceptors, _PHOTORECEPTORS))
    split, edges = cells.split_ct1(totals), cells.add_inputs(totals)
    whole = cells.connectome(
        f"Added: {added:,} stand-ins for photoreceptors, {split:,} compartments of CT1, and "
        f"{edges:,} edges for missing inputs."
    )
    new = slice(cns.n_neurons, None)
    return whole, eyes._with_cells(whole, whole.ids[new], cells.columns[new], added)


def graded_of(
    cns: Connectome, eyes: Eyes, types: pd.DataFrame, totals: pd.DataFrame, options: dict[str, Any]
) -> Graded:
    """Steps 4 and 5."""
    given = cns._frame["type"].astype("string").fillna(NO_TYPE)
    names = pd.Series({kind: name_of(kind) for kind in given.unique()}, name="name")
    by_cell = types.reindex(given.map(names))
    if not (members := by_cell["rest"].notna().to_numpy()).any():
        raise Error(f"{cns.name} has none of the network's types, such as {listed(list(types.index), 4)}.")
    spelt = names.rename_axis("type").reset_index()
    table = totals.merge(spelt, left_on="source", right_on="name").merge(
        spelt, left_on="target", right_on="name"
    )
    weights = {"source": table["type_x"], "target": table["type_y"], "total": table["total"]}
    rest, tau_ms = (by_cell[name].fillna(1).to_numpy() for name in ("rest", "tau_ms"))
    settings = {"tau_ms": tau_ms, "weights": weights, "unit_per_hz": 0, "eyes": eyes} | options
    network = network_of(Graded(cns.ids[members], **settings), cns, True)

    among, bias = cns._wiring.among(members), rest.copy()
    release = np.repeat(np.maximum(rest[members], 0), np.diff(among.row_starts))
    bias[members] -= np.bincount(among.targets, network.edge_weights(cns) * release, network.ids.size)
    bias -= network.grey * np.isin(cns.ids, eyes.photoreceptors)
    return Graded(network.ids, **{"bias": bias} | settings)
