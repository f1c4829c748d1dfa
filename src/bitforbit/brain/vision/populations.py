"""Which cells are photoreceptors, optic interneurons and so on, and by what rule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.results.run import DESCENDING, MOTOR
from bitforbit.core.errors import Error

TITLES = {
    "photoreceptors": "photoreceptors",
    "optic": "optic interneurons",
    "projection": "projection neurons",
    "descending": "descending neurons",
    "motor": "motor neurons",
    "other_visual": "other visual cells",
}

# The first rule that finds a cell wins. Each maps a column to a pattern for its whole value.
_RULES: dict[str, tuple[dict[str, str], ...]] = {
    "photoreceptors": ({"class": "visual", "superclass": "ol_sensory"}, {"subclass": "photo_receptor"}),
    "optic": ({"superclass": "ol_intrinsic|optic"},),
    "projection": ({"superclass": "visual_projection|visual_projection_tbc"},),
    "descending": ({"superclass": "|".join(DESCENDING)},),
    "motor": ({"superclass": "|".join(MOTOR)},),
}
_VISUAL = {"superclass": r"(?:ol|optic|visual)(?:_\w+)?"}
_NAMED_VISUAL = ("photoreceptors", "optic", "projection")


class Named(NamedTuple):
    """Cells that a command has already looked up, and the words in which its user asked for them."""

    ids: np.ndarray
    words: str


@dataclass(frozen=True, eq=False)
class Population:
    ids: np.ndarray  # ascending
    rule: str | None  # None if no rule found a cell
    named: bool = False  # by the user, and not by one of our rules

    def __repr__(self) -> str:
        return f"Population({self.ids.size:,} cells: {self.rule or 'no rule matched'})"


def populations_of(cns: Connectome, neurons: pd.DataFrame, named: Mapping[str, Any]) -> dict[str, Population]:
    found = {
        name: _by_rules(neurons, rules) if named.get(name) is None else _as_named(cns, name, named[name])
        for name, rules in _RULES.items()
    }
    if not found["photoreceptors"].ids.size:
        raise Error(
            f"{cns.name} has no photoreceptors: no cell has class=visual,superclass=ol_sensory as in "
            "MaleCNS, or subclass=photo_receptor as in FlyWire. Name them with --photoreceptors CELLS "
            "(photoreceptors= in Python), by a selection such as 'type=R1-6|R7|R8' or by their ids."
        )
    taken = np.isin(cns.ids, np.concatenate([found[name].ids for name in _NAMED_VISUAL]))
    return found | {"other_visual": _by_rules(neurons[~taken], (_VISUAL,))}


def visual_ids(populations: Mapping[str, Population]) -> np.ndarray:
    """The cells that count as higher visual, if they lie beyond the second order."""
    return np.concatenate([populations[name].ids for name in (*_NAMED_VISUAL, "other_visual")])


def _by_rules(neurons: pd.DataFrame, rules: tuple[dict[str, str], ...]) -> Population:
    for rule in rules:
        cells = neurons[["id", *rule]]
        for column, pattern in rule.items():
            cells = cells[cells[column].astype("string").str.fullmatch(pattern, na=False).to_numpy(bool)]
        if len(cells):
            # Only the values that occur, so that `select` accepts the rule as it stands.
            text = ",".join(f"{column}={'|'.join(sorted(cells[column].unique()))}" for column in rule)
            return Population(cells["id"].to_numpy(), text)
    return Population(np.zeros(0, np.int64), None)


def _as_named(cns: Connectome, name: str, given: Any) -> Population:
    try:
        ids = cns.select(given.ids if isinstance(given, Named) else given)
    except Error as error:
        raise Error(f"Cannot find the {TITLES[name]}. {error}") from None
    if isinstance(given, Named):
        return Population(ids, given.words, named=True)
    parts = given if isinstance(given, list | tuple) else [given]
    selection = all(isinstance(each, str) and "=" in each for each in parts)
    return Population(ids, ",".join(parts) if selection else "a list of ids", named=True)
