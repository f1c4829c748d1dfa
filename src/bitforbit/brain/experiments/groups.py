"""From the ways in which an experiment names cells to their ids."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.stimulus_files import Reader
from bitforbit.core.errors import Error, nearest

Cells = Sequence[str | np.ndarray]

_SELECTION = re.compile(r"[\w ]+!?=|[\d\s,;|+-]*$")


@dataclass(frozen=True, eq=False)
class Groups:
    """Named sets of cells, which may overlap."""

    names: tuple[str, ...]
    ids: np.ndarray  # one group after another, each ascending
    starts: np.ndarray  # [group + 1]

    @classmethod
    def of(cls, pairs: Sequence[tuple[str, np.ndarray]]) -> "Groups":
        ids = np.concatenate([np.zeros(0, np.int64), *(ids for _, ids in pairs)])
        starts = np.cumsum([0, *(ids.size for _, ids in pairs)], dtype=np.int64)
        return cls(tuple(name for name, _ in pairs), ids, starts)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, place: int) -> np.ndarray:
        return self.ids[self.starts[place] : self.starts[place + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[place] for place in range(len(self)))


@contextmanager
def within(where: object) -> Iterator[None]:
    """Say which file or key a refusal is about."""
    try:
        yield
    except Error as error:
        if not where:
            raise
        raise Error(f"{where}: {error}") from error


def name_of(cells: Cells) -> str:
    """Ids are named as a selection, which a spreadsheet will not take for a number and round."""

    def one(part: str | np.ndarray) -> str:
        if isinstance(part, str):
            return f"id={part}" if part.isdecimal() else part
        more = f" and {part.size - 3:,} more" if part.size > 3 else ""
        return f"id={'|'.join(map(str, part[:3]))}{more}"

    return " + ".join(map(one, cells[:3])) + (f" and {len(cells) - 3:,} more" if len(cells) > 3 else "")


def distinct(pairs: Sequence[tuple[str, np.ndarray]], where: str) -> Groups:
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise Error(f"{where} has {name} twice. Keep one, or give each a name in groups.")
        seen.add(name)
    return Groups.of(pairs)


class Namer:
    """A group may use those declared before it. Files are found from `folder`."""

    def __init__(
        self, connectome: Connectome, groups: Mapping[str, Cells], folder: Path, reader: Reader
    ) -> None:
        self.connectome, self.reader, self._folder = connectome, reader, folder
        self.groups: dict[str, np.ndarray] = {}
        for name, cells in groups.items():
            self.groups[name] = self.ids(cells, f"groups.{name}")

    def path(self, text: str) -> Path:
        return beside(self._folder, text)

    def ids(self, cells: Cells, where: str) -> np.ndarray:
        with within(where):
            return np.unique(np.concatenate([self._part(each) for each in cells]))

    def _part(self, part: str | np.ndarray) -> np.ndarray:
        if not isinstance(part, str):
            return self.connectome.ids[self.connectome.indices(part)]
        if part in self.groups:
            return self.groups[part]
        if not _SELECTION.match(part) and exists(path := self.path(part)):
            return self.reader.cells(path)
        if _SELECTION.match(part) or "=" in part:
            return self.connectome.select(part)
        close = nearest(part, self.groups, 1)
        raise Error(
            f"{part!r:.80} is neither a group declared before it, nor a selection, nor a file. "
            + (f"Did you mean {close[0]}?" if close else 'Write a column and a value, as in "type=DNa02".')
        )

    def split(self, ids: np.ndarray, by: Sequence[str], where: str) -> list[tuple[str, np.ndarray]]:
        """A group for each cell, or for each value of some annotations. Blank cells are left out."""
        if list(by) == ["id"]:
            return [(f"id={each}", ids[place : place + 1]) for place, each in enumerate(ids.tolist())]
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


def beside(folder: Path, text: str) -> Path:
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:  # an unknown user
        return folder / text


def exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # too long for a name
        return False
