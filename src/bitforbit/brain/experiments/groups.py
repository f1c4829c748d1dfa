"""Turns the group names, selections, files and ids of an experiment into sets of cells."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.stimulus_files import Reader
from bitforbit.brain.graded.cells import Graded
from bitforbit.core.errors import Error, nearest
from bitforbit.core.files import user_path

Cells = Sequence[str | np.ndarray]
NamedCells = tuple[str, np.ndarray]

MAX_NAMED_CELLS = 1 << 24  # in one experiment, counting a cell each time that it is named
NO_CELLS = np.zeros(0, np.int64)
_SELECTION = re.compile(r"[\w ]+(!?=|[<>])|[\d\s,;|+-]*$")


@dataclass(frozen=True, eq=False)
class Groups:
    """Named sets of cells, which may overlap."""

    names: tuple[str, ...]
    ids: np.ndarray  # one group after another, each ascending
    starts: np.ndarray  # [group + 1]

    @staticmethod
    def of(named: Iterable[NamedCells], where: str = "") -> "Groups":
        groups: dict[str, np.ndarray] = {}
        for name, ids in named:
            if name in groups:
                raise Error(f"{where} has {name} twice. Keep one, or give each a name in groups.")
            groups[name] = ids
        starts = np.cumsum([0, *map(len, groups.values())], dtype=np.int64)
        return Groups(tuple(groups), np.concatenate([NO_CELLS, *groups.values()]), starts)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def sums(self, cns: Connectome, values: np.ndarray) -> np.ndarray:
        """Each group's total of `values`, which has an integer for each cell of the connectome."""
        return np.add.reduceat(values[cns.indices(self.ids)], self.starts[:-1], dtype=np.int64)

    def shared(self, cns: Connectome, annotation: str) -> tuple[str, ...]:
        """For each group, the value that all its cells have, or ""."""
        values = cns._annotations[annotation].take(cns.indices(self.ids)).to_pylist()
        distinct = (set(values[start:stop]) for start, stop in itertools.pairwise(self.starts))
        return tuple("" if len(found) > 1 else found.pop() or "" for found in distinct)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.starts[index] : self.starts[index + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))


@contextmanager
def errors_about(where: object) -> Iterator[None]:
    """Start the message of an error in the block with the file or key that it is about."""
    try:
        yield
    except Error as error:
        if not where:
            raise
        raise Error(f"{where}: {error}") from error


def name_of(cells: Cells) -> str:
    """A name for some cells. Ids become a selection, which a spreadsheet will not round as a number."""

    def name(part: str | np.ndarray) -> str:
        if isinstance(part, str):
            return f"id={part}" if part.isdecimal() else part
        more = f" and {part.size - 3:,} more" if part.size > 3 else ""
        return f"id={'|'.join(map(str, part[:3]))}{more}"

    return " + ".join(map(name, cells[:3])) + (f" and {len(cells) - 3:,} more" if len(cells) > 3 else "")


class CellResolver:
    """Looks up the ids of cells. A group may use those declared before it, and paths start from `folder`."""

    def __init__(
        self, connectome: Connectome, groups: Mapping[str, Cells], folder: Path, reader: Reader
    ) -> None:
        self.connectome, self.reader, self._folder = connectome, reader, folder
        self.trained: Graded | None = None  # the graded cells that a trained network gave this connectome
        self._groups: dict[str, np.ndarray] = {}
        self._selected: dict[str, np.ndarray] = {}
        self._named_cells = 0
        for name, cells in groups.items():
            self._groups[name] = self.ids(cells, f"groups.{name}")

    def path(self, text: str) -> Path:
        return self._folder / user_path(text)

    def ids(self, cells: Cells, where: str) -> np.ndarray:
        parts = []
        with errors_about(where):
            for part in cells:
                parts.append(self._lookup(part))
                self._named_cells += parts[-1].size
                if self._named_cells > MAX_NAMED_CELLS:
                    raise Error(
                        f"The experiment names over {MAX_NAMED_CELLS:,} cells, counting repeats. Split it up."
                    )
        ids = np.concatenate(parts)
        return ids if (ids[1:] > ids[:-1]).all() else np.unique(ids)  # Most are sorted, and unique is slow.

    def _lookup(self, part: str | np.ndarray) -> np.ndarray:
        if not isinstance(part, str):
            return self.connectome.ids[self.connectome.indices(part)]
        if part in self._groups:
            return self._groups[part]
        if not _SELECTION.match(part) and exists(path := self.path(part)):
            return self.reader.cells(path)
        if _SELECTION.match(part) or "=" in part:
            if part not in self._selected:
                self._selected[part] = self.connectome.select(part)
            return self._selected[part]
        close = nearest(part[:80], self._groups, 1)
        raise Error(
            f"{part!r:.80} is neither a group declared before it, nor a selection, nor a file. "
            + (f"Did you mean {close[0]}?" if close else 'Write a column and a value, as in "type=DNa02".')
        )

    def split(self, ids: np.ndarray, by: Sequence[str], where: str) -> list[NamedCells]:
        """A group for each cell, or for each value of some annotations. Unannotated cells are left out."""
        if list(by) == ["id"]:
            return [(f"id={cell}", ids[index : index + 1]) for index, cell in enumerate(ids.tolist())]
        neurons = self.connectome.neurons.iloc[self.connectome.indices(ids)]
        for column in by or [""]:
            if column not in neurons.columns:
                choices = ", ".join(nearest(column, neurons.columns) or neurons.columns)
                raise Error(f"{where}: there is no annotation {column!r}. Choose from {choices}.")
        columns = list(dict.fromkeys(by))
        filled = neurons[columns].dropna()
        if filled.empty:
            raise Error(f"{where}: none of these cells has a {' and a '.join(by)}. Split them by id.")
        if blank := ids.size - len(filled):
            self.reader.notes.append(f"{where}: {blank:,} cells have no {' or '.join(by)}, and are left out.")
        members: dict[str, list[int]] = {}
        for cell, values in zip(neurons["id"][filled.index], filled.itertuples(index=False), strict=True):
            name = ",".join(f"{column}={value}" for column, value in zip(columns, values, strict=True))
            members.setdefault(name, []).append(cell)
        return [(name, np.array(members[name], np.int64)) for name in sorted(members)]


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises for a text too long to be a name)
