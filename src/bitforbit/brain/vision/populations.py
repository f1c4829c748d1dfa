"""Which cells are photoreceptors, optic interneurons and so on, and by what rule."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.annotations import descending_cells, motor_cells
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.core.errors import Error

TITLES = {
    "photoreceptors": "photoreceptors",
    "optic": "optic interneurons",
    "projection": "projection neurons",
    "descending": "descending neurons",
    "motor": "motor neurons",
    "other_visual": "other visual cells",
}

NAMEABLE = ("photoreceptors", "optic", "projection", "descending", "motor")

# The first rule that finds a cell wins. Each maps a column to a pattern for its whole value.
_RULES: dict[str, tuple[dict[str, str], ...]] = {
    "photoreceptors": (
        {"class": "visual", "superclass": "ol_sensory"},
        {"subclass": ".*[Pp]hoto[_ ]?receptor"},
    ),
    "optic": ({"superclass": "ol_intrinsic|optic"},),
    "projection": ({"superclass": "visual_projection|visual_projection_tbc"},),
}
_OUTPUTS = {"descending": descending_cells, "motor": motor_cells}
_VISUAL = {"superclass": r"(?:ol|optic|visual)(?:_\w+)?"}


class Named(NamedTuple):
    """Cells that a command has already looked up, and the text by which its user named them."""

    ids: np.ndarray
    words: str


@dataclass(frozen=True, eq=False)
class Population:
    """One population of a visual audit, and how it was chosen.

    Attributes:
        ids: Its cells, ascending.
        rule: The selection that chose them, or None if no rule found a cell.
        named: Whether the user named them.
    """

    ids: np.ndarray
    rule: str | None
    named: bool = False

    def __repr__(self) -> str:
        return f"Population({self.ids.size:,} cells: {self.rule or 'no rule matched'})"


def populations_of(cns: Connectome, neurons: pd.DataFrame, named: Mapping[str, Any]) -> dict[str, Population]:
    populations = {
        name: _by_default(neurons, name) if given is None else _as_named(cns, name, given)
        for name, given in named.items()
    }
    if not populations["photoreceptors"].ids.size:
        raise Error(
            f"{cns.name} has no photoreceptors: no cell has class=visual,superclass=ol_sensory as in "
            "MaleCNS, or subclass=photo_receptor as in FlyWire. Name them with --photoreceptors CELLS "
            "(photoreceptors= in Python), by a selection such as 'type=R1-6|R7|R8' or by their ids."
        )
    taken = np.isin(cns.ids, np.concatenate([populations[name].ids for name in _RULES]))
    return populations | {"other_visual": _by_rules(neurons[~taken], (_VISUAL,))}


def visual_ids(populations: Mapping[str, Population]) -> np.ndarray:
    """The cells that count as higher visual, if they lie beyond the second order."""
    return np.concatenate([populations[name].ids for name in (*_RULES, "other_visual")])


def _by_default(neurons: pd.DataFrame, name: str) -> Population:
    if name in _RULES:
        return _by_rules(neurons, _RULES[name])
    members = _OUTPUTS[name](neurons)
    cells = neurons[:0] if members is None else neurons[members]
    # MANC has these labels in `class`, and no superclass.
    by_column = cells.groupby(np.where(cells["superclass"].isna(), "class", "superclass"))
    rule = " or ".join(_selection(part, [column]) for column, part in by_column)
    return Population(cells["id"].to_numpy(), rule or None)


def _by_rules(neurons: pd.DataFrame, rules: tuple[dict[str, str], ...]) -> Population:
    for rule in rules:
        cells = neurons[["id", *rule]]
        for column, pattern in rule.items():
            cells = cells[cells[column].astype("string").str.fullmatch(pattern, na=False).to_numpy(bool)]
        if len(cells):
            return Population(cells["id"].to_numpy(), _selection(cells, rule))
    return Population(np.zeros(0, np.int64), None)


def _selection(cells: pd.DataFrame, columns: Iterable[str]) -> str:
    """Lists only the values that occur, so that `Connectome.select` accepts it."""
    return ",".join(f"{column}={'|'.join(sorted(cells[column].unique()))}" for column in columns)


def _as_named(cns: Connectome, name: str, given: Any) -> Population:
    try:
        ids = cns.select(given.ids if isinstance(given, Named) else given)
    except Error as error:
        raise Error(f"Cannot find the {TITLES[name]}. {error}") from None
    if isinstance(given, Named):
        return Population(ids, given.words, named=True)
    parts = given if isinstance(given, list | tuple) else [given]
    is_selection = all(isinstance(part, str) and any(sign in part for sign in "=<>") for part in parts)
    return Population(ids, ",".join(parts) if is_selection else "a list of ids", named=True)
