"""Groups cells by their annotations, and names them as figures do: by type and side."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from bitforbit.core.errors import Error, nearest

By = str | Sequence[str]
BLANK = "(blank)"
_SHORT_ID = 6  # digits


def columns_of(neurons: pd.DataFrame, by: By) -> list[str]:
    """The annotations that `by` names, which must exist and hold single values."""
    names = list(dict.fromkeys(by)) if isinstance(by, list | tuple | pd.Index | np.ndarray) else [by]
    for name in names or [""]:
        if not isinstance(name, str) or name not in neurons.columns:
            choices = nearest(str(name), neurons.columns) or neurons.columns
            raise Error(f"There is no annotation {name!r}. Choose from {', '.join(choices)}.")
        if neurons[name].dtype == object and not all(map(np.isscalar, neurons[name].dropna()[:1])):
            raise Error(f"The annotation {name!r} holds lists. Group by another.")
    return [str(name) for name in names]


def filled_columns_of(neurons: pd.DataFrame, by: By) -> list[str]:
    """As `columns_of`, and some cell must have each: one group of blanks would answer nothing."""
    for name in (names := columns_of(neurons, by)):
        if neurons[name].isna().all():
            raise Error(f"No cell has a {name}. Add it with connectome.annotate, or group by another column.")
    return names


def coarsest(neurons: pd.DataFrame) -> str:
    """The coarsest annotation that these cells have."""
    filled = (name for name in ("superclass", "class", "type") if neurons[name].notna().any())
    return next(filled, "transmitter")


def described(neurons: pd.DataFrame) -> pd.DataFrame:
    """The columns that say which cell a row is about."""
    names = ["id", "name", "type", "side", "superclass", "class", "transmitter", "sign"]
    return neurons[[name for name in names if name in neurons]].reset_index(drop=True)


def joined(neurons: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Each cell's values of some annotations, as one text."""
    rows = zip(*(neurons[name].astype(object).fillna("").tolist() for name in columns), strict=True)
    return [" ".join(str(value) for value in row if value != "") or BLANK for row in rows]


def own_names(neurons: pd.DataFrame) -> pd.Series:
    """Each cell's name, or else its id as text."""
    ids = neurons["id"].astype(str).astype(object)
    return neurons["name"].astype(object).fillna(ids) if "name" in neurons else ids


def kinds(neurons: pd.DataFrame) -> list[str]:
    """Each cell's type and side. A cell without a type goes by its name or its id."""
    own = own_names(neurons)
    return joined(neurons.assign(type=neurons["type"].astype(object).fillna(own)), ["type", "side"])


def cells(neurons: pd.DataFrame) -> list[str]:
    """A different label for each cell: its type and side, and its name or id where those are shared."""
    return told_apart(kinds(neurons), own_names(neurons).tolist())


def told_apart(names: Sequence[str], ids: Sequence[str]) -> list[str]:
    """The names, with as much of an id as it takes after those that occur twice."""
    short = [f"…{cell[-_SHORT_ID:]}" if cell.isdigit() and cell[_SHORT_ID + 2 :] else cell for cell in ids]
    alike, still_alike = Counter(names), Counter(zip(names, short, strict=True))
    return [
        name if alike[name] == 1 else f"{name} {end if still_alike[name, end] == 1 else cell}"
        for name, end, cell in zip(names, short, ids, strict=True)
    ]


def abridged(name: str) -> str:
    """With only the end of a long id, where there is no room for FlyWire's 18 digits."""
    return re.sub(r"\b\d{4,}(\d{8})\b", r"…\1", name)


def sized(name: str, neurons: pd.DataFrame) -> str:
    """A group's name with its number of cells, unless it plainly names one cell."""
    is_plain = len(neurons) == 1 and kinds(neurons)[0].split(" ")[0] in name
    return name if is_plain else f"{name} ({len(neurons):,})"


def shared(neurons: pd.DataFrame) -> str:
    """What some cells have in common, such as "sugar/water L"; "" if nothing."""
    if len(neurons) == 1:
        return kinds(neurons)[0]

    def common(name: str) -> str:
        values = neurons[name].unique()
        return str(values[0]) if len(values) == 1 and pd.notna(values[0]) else ""

    kind = next(filter(None, map(common, ("type", "subclass", "class", "superclass"))), "")
    return kind and f"{kind} {common('side')}".strip()
