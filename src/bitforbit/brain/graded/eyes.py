"""The columns of the compound eyes, and the direction in which each looks."""

import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.annotations import SIDES
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.io import headers
from bitforbit.brain.connectome.io.arguments import as_table
from bitforbit.brain.graded.network import BLIND, UNPLACED, Retina
from bitforbit.core import numbers
from bitforbit.core.errors import Error, finite_number
from bitforbit.core.tables import FrameTable, Table, key
from bitforbit.core.text import counted

PHOTORECEPTOR_TYPES = r"R[1-8](?:[-_]R?[1-8]|[a-z_][A-Za-z_]*|R8\w*)?"  # R1, R1-6, R1-R6, R7y, R8_unclear
OVERLAP_DEG = 10  # by which each eye's field reaches past the midline
MAX_COORDINATE = 1000
_ROOT_3_HALVES = 0.8660254037844386


class _Axes(NamedTuple):
    """A publisher's coordinates, and one step along each: backwards in half columns, and upwards likewise."""

    names: tuple[str, str]
    back: tuple[int, int]
    up: tuple[int, int]
    is_checked: bool = False  # Where the publisher does not say which way is back, the wiring decides.


# The first optic chiasm mirrors the medulla, so what lies at its back looks forward.
_AXES = (
    _Axes(("p", "q"), back=(1, -1), up=(1, 1)),  # Codex
    _Axes(("assignedOlHex1", "assignedOlHex2"), back=(-1, 1), up=(1, 1), is_checked=True),  # MaleCNS
    _Axes(("hex1", "hex2"), back=(-1, 1), up=(1, 1), is_checked=True),
    _Axes(("u", "v"), back=(0, 1), up=(-2, -1)),  # flyvis
)


class Eyes:
    """The columns of the eyes, and the direction of view of each photoreceptor.

    A photoreceptor without a column takes that of the cell, among those with one, onto which it has the most
    synapses. Each eye's lattice is laid out flat and evenly. If the cells have sides, each eye reaches 10
    degrees past the midline; a lattice without sides is centred straight ahead.

    Args:
        connectome: The wiring.
        columns: A table or its path, such as Codex's `column_assignment.csv.gz`. It has the cells' ids, any
            `hemisphere` or `side`, and their coordinates: Codex's `p` and `q`, MaleCNS's `assignedOlHex1` and
            `assignedOlHex2`, or flyvis's `u` and `v`. None takes those from `connectome.neurons`.
        photoreceptors: The cells that get light: ids, or a selection. None means the types R1 to R8.
        spacing_deg: The angle between neighbouring columns, in degrees.

    Attributes:
        columns: A row for each column: `side`, `azimuth_deg` (positive to the right) and `elevation_deg`.
        cells: A row for each cell that has a column: `id`, `type`, `column` (its row there) and those.
        photoreceptors: The ids of all photoreceptors, with a column or not.
        spacing_deg: As given.

    Raises:
        Error: There are no columns or no photoreceptors, or the table is ambiguous or names other cells.

    Examples:
        >>> from bitforbit import brain
        >>> cells = {"id": [1, 2], "type": ["R7", "R7"], "sign": [-1, -1], "u": [0, 0], "v": [0, 1]}
        >>> brain.Eyes(brain.Connectome.from_frames(cells))
        <Eyes: 2 columns, 2 of 2 photoreceptors placed>
    """

    def __init__(
        self,
        connectome: Connectome,
        columns: Any = None,
        *,
        photoreceptors: Any = None,
        spacing_deg: float = 5,
    ) -> None:
        if not isinstance(connectome, Connectome):
            raise Error(
                f"Eyes takes the connectome first, and got {connectome!r:.60}. Give brain.load(path)."
            )
        self.spacing_deg = finite_number(spacing_deg, "spacing_deg")
        if not 0 < self.spacing_deg <= 90:
            raise Error(f"spacing_deg is {self.spacing_deg:g}. Give an angle above 0, up to 90.")
        neurons = connectome._frame
        table = _annotations(connectome) if columns is None else as_table(columns, "the columns")
        cells, places, whole = _places(table, connectome)
        places, indices = np.unique(places, axis=0, return_inverse=True)
        column = np.full(connectome.n_neurons, UNPLACED, np.int32)
        column[cells] = indices.ravel()

        sees = _photoreceptors(connectome, photoreceptors)
        unplaced, columns = _strongest(connectome, sees & (column < 0), column, either_way=False)
        column[unplaced] = columns
        if not (column[sees] >= 0).any():
            raise Error(
                f"None of the {counted(int(sees.sum()), 'photoreceptor')} of {connectome.name} has a column "
                f"in {table.name}, or a target with one. Give the table of this connectome's release."
            )
        self.photoreceptors, self.columns = connectome.ids[sees], self._laid_out(places, whole)
        placed = neurons.loc[column >= 0, ["id", "type"]].assign(column=column[column >= 0])
        self.cells = placed.join(self.columns, on="column").reset_index(drop=True)
        self._columns_seen = column[sees]
        self._directions = self.columns[["azimuth_deg", "elevation_deg"]].to_numpy(copy=True)

    def _laid_out(self, places: np.ndarray, whole: np.ndarray) -> pd.DataFrame:
        """All of the table's places set each eye's rim, so a part of a connectome looks where it did."""
        side, back, up = np.concatenate([places, whole]).T
        azimuth, elevation = back * (_ROOT_3_HALVES * self.spacing_deg), up * (self.spacing_deg / 2)
        for sign in -1, 1:
            if (own := side == sign).any():
                azimuth[own] = sign * (azimuth[own] - azimuth[own].min() - OVERLAP_DEG)
                elevation[own] -= (elevation[own].min() + elevation[own].max()) / 2
        columns = {"side": np.array([None, "R", "L"], object)[side], "azimuth_deg": azimuth}
        return pd.DataFrame(columns | {"elevation_deg": elevation}).iloc[: len(places)].copy()

    def _with_cells(self, cns: Connectome, ids: np.ndarray, columns: np.ndarray, seeing: int = 0) -> "Eyes":
        """A copy in which these cells have a column too. The first are new photoreceptors, of higher ids."""
        other, types = copy.copy(self), cns._frame["type"].iloc[cns.indices(ids)].array
        added = pd.DataFrame({"id": ids, "type": types, "column": columns}).join(self.columns, on="column")
        other.cells = pd.concat([self.cells, added]).sort_values("id", ignore_index=True)
        other.photoreceptors = np.append(self.photoreceptors, ids[:seeing])
        other._columns_seen = np.append(self._columns_seen, columns[:seeing])
        return other

    def _with_partners(self, cns: Connectome, wanted: np.ndarray) -> "Eyes":
        """A copy in which those of these cells that lack a column take their strongest partner's."""
        column, known = np.full(cns.n_neurons, UNPLACED), self.cells[self.cells["id"].isin(cns.ids)]
        column[cns.indices(known["id"])] = known["column"]
        wanted = wanted & (column < 0) & ~np.isin(cns.ids, self.photoreceptors)
        cells, columns = _strongest(cns, wanted, column, either_way=True)
        return self._with_cells(cns, cns.ids[cells], columns)

    def _retina(self, graded: np.ndarray) -> Retina:
        """`graded` are ascending ids."""
        columns, found = np.full(graded.size, BLIND, np.int32), np.isin(self.photoreceptors, graded)
        columns[np.searchsorted(graded, self.photoreceptors[found])] = self._columns_seen[found]
        if not (columns >= 0).any():
            raise Error(
                "No photoreceptor with a column is among the graded cells, so nothing would see the light. "
                "Add eyes.photoreceptors to the cells of Graded."
            )
        return Retina(columns, self._directions, self.spacing_deg)

    def __repr__(self) -> str:
        placed = np.count_nonzero(self._columns_seen >= 0)
        return (
            f"<Eyes: {counted(len(self.columns), 'column')}, {placed:,} of "
            f"{counted(self.photoreceptors.size, 'photoreceptor')} placed>"
        )


def _annotations(cns: Connectome) -> Table:
    names = {key(name) for axes in _AXES for name in axes.names}
    kept = [name for name in cns._frame.columns if name in ("id", "side") or key(name) in names]
    return FrameTable(cns._frame[kept], cns.name)


def _places(table: Table, cns: Connectome) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells that have a column, and for each its side (-1, 0 or 1), and how far back and up it looks.

    Last come the places of all rows whose side is known, whether the connectome has their cells or not.
    """
    axes = next((axes for axes in _AXES if all(table.find([name]) is not None for name in axes.names)), None)
    if axes is None:
        raise Error(
            f"{table.name} does not say which column of the eye its cells lie in: it has no p and q, "
            "assignedOlHex1 and assignedOlHex2, or u and v. For FlyWire, download column_assignment.csv.gz "
            "from Codex, and give eyes=brain.Eyes(connectome, path) to Graded (columns= in an experiment)."
        )
    side = table.find(["hemisphere", *headers.SIDE])
    wanted = [table.need(headers.ID), *(table.need([name]) for name in axes.names)]
    read = table.whole(wanted + ([] if side is None else [side]))
    given = np.any([np.asarray(part.values.is_valid()) for part in read[1:3]], axis=0)
    named, first, second, *sides = (part.filter(given) for part in read)
    ids, coordinates = numbers.ids(named), np.stack([numbers.integers(first), numbers.integers(second)])
    if (far := ((coordinates > MAX_COORDINATE) | (coordinates < -MAX_COORDINATE))).any():
        axis, row = np.argwhere(far)[0]
        raise (first, second)[axis].error(row, f". Give the column's coordinate, within ±{MAX_COORDINATE}.")

    known = np.isin(ids, cns.ids)
    if not known.any():
        raise Error(
            f"{table.name} gives a column to no cell of {cns.name}. Ids differ between releases, so give the "
            "table of this one."
        )
    cells = np.searchsorted(cns.ids, ids)
    if sides:
        words = pd.Series(sides[0].values.to_pylist(), dtype="string").str.strip().str.casefold()
        if (wrong := (words.notna() & ~words.isin(SIDES)).to_numpy()).any():
            raise sides[0].error(int(wrong.argmax()), ". Give left or right.")
        spelt = words.map(SIDES)
    else:
        spelt = cns._frame["side"].iloc[np.where(known, cells, 0)]
    signs = np.diff([spelt.isin([letter]).to_numpy(np.int64) for letter in "LR"], axis=0)[0]
    if signs.any():  # A cell of unknown side could be in either eye.
        known &= signs != 0
    places = np.stack([signs, np.array(axes.back) @ coordinates, np.array(axes.up) @ coordinates], axis=1)
    rows = pd.DataFrame(places).assign(id=ids).drop_duplicates()
    if (twice := rows["id"].duplicated()).any():
        raise named.error(
            int(twice.idxmax()), ", which came before with another column. Keep one row a cell."
        )
    if axes.is_checked and _is_mirrored(cns, cells[known], places[known, 1]):
        places[:, 1] *= -1
    return cells[known], places[known], places if sides else places[known]


def _photoreceptors(cns: Connectome, given: Any) -> np.ndarray:
    if given is not None:
        return cns._members(given)
    types = cns._frame["type"].astype("string")
    if not (found := types.str.fullmatch(PHOTORECEPTOR_TYPES, na=False).to_numpy(bool)).any():
        raise Error(f"{cns.name} has no cell of the types R1 to R8. Name its photoreceptors to Eyes.")
    return found


def _strongest(
    cns: Connectome, wanted: np.ndarray, column: np.ndarray, either_way: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The wanted cells that have a target (or a source) with a column, and the column of the strongest."""
    found = [np.zeros((3, 0), np.int64)]
    for pre, post, counts in cns._wiring.pieces():
        for own, other in [(pre, post), (post, pre)][: 1 + either_way]:
            edges = np.flatnonzero(wanted[own] & (column >= 0)[other])
            found.append(np.stack([own[edges], other[edges], counts[edges]]))
    own, other, counts = np.concatenate(found, axis=1)
    order = np.lexsort([other, -counts])
    cells, firsts = np.unique(own[order], return_index=True)
    return cells, column[other[order[firsts]]]


def _is_mirrored(cns: Connectome, cells: np.ndarray, back: np.ndarray) -> bool:
    """T4a prefers motion from front to back, and so hears Mi9 from further forward than Mi4."""
    places, types = np.full(cns.n_neurons, np.nan), cns._frame["type"].astype("string")
    places[cells], is_t4a = back, types.isin(["T4a"]).to_numpy()
    edges = pd.concat(
        [
            pd.DataFrame({"pre": pre[is_t4a[post]], "post": post[is_t4a[post]]})
            for pre, post, _ in cns._wiring.pieces()
        ]
        or [pd.DataFrame({"pre": cells[:0], "post": cells[:0]})]
    )
    means = (
        pd.Series(places[edges["pre"]])
        .groupby([edges["post"].to_numpy(), types.to_numpy(object, na_value="")[edges["pre"]]])
        .mean()
    )
    means = means.unstack().reindex(columns=["Mi9", "Mi4"])
    return bool((means["Mi9"] - means["Mi4"]).mean() > 0)
