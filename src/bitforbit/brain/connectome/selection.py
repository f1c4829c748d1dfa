"""From ids and conditions such as "class=gustatory" to cells."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.annotations import SIDES, TRANSMITTERS
from bitforbit.brain.connectome.io.table import key
from bitforbit.core.errors import Error, nearest

_CONDITION = re.compile(r"([^=!]+)(!=|==?)(.*)", re.DOTALL)
# Values hold commas too, so only one that stands before "column=" ends a condition.
_NEXT_CONDITION = re.compile(r"(?:[,;&]| and )(?=[\w ]+!?=)")
_ID_SEPARATOR = re.compile(r"[\s,;|]+")
_ID = re.compile(r"[+-]?[0-9]{1,19}")
_SPELLINGS = {"side": SIDES, "transmitter": TRANSMITTERS}
_EXAMPLE = 'Write a column and a value, as in "class=gustatory", or give ids.'


def indices(known: np.ndarray, ids: Any, name: str) -> np.ndarray:
    """Where each of `ids` stands in the ascending array `known`."""
    wanted = _as_ids(ids)
    places = np.minimum(np.searchsorted(known, wanted), known.size - 1)
    if (missing := known[places] != wanted).any():
        unknown = pd.unique(wanted[missing])
        raise Error(
            f"{name} has no cell with the id {_listed(unknown)}. Ids differ between releases, and floats and "
            "spreadsheets round long ones: take them from this connectome, with select or neurons."
        )
    return places.astype(np.int64, copy=False)


def _as_ids(ids: Any) -> np.ndarray:
    if hasattr(ids, "__array__"):
        array = np.atleast_1d(ids)
        if array.ndim > 1:
            raise Error(f"The ids have the shape {array.shape}. Give one list of ids.")
        if array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64):
            return array.astype(np.int64, copy=False)
        values = array.tolist()
    else:  # NumPy would turn a list that mixes types into floats, and so round the ids.
        values = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    if wrong := [repr(each) for each in values if not _is_id(each)]:
        raise Error(
            f"Cell ids are 64-bit integers, unlike {_listed(wrong)}. Floats round long ids, so keep ids as "
            'int64; to choose cells by annotation, use select("class=...").'
        )
    return np.array([int(each) for each in values], np.int64)


def _is_id(value: object) -> bool:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return whole and -(2**63) <= int(value) < 2**63  # type: ignore[call-overload]


def _listed(values: Sequence[Any] | np.ndarray, most: int = 5) -> str:
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(str(each)[:60] for each in values[:most]) + more


def chosen(neurons: pd.DataFrame, conditions: Sequence[Any], name: str) -> np.ndarray:
    """Which rows meet every condition."""
    parts = [part for condition in conditions for part in _parts(condition)]
    masks = [_meeting(neurons, part, name) for part in parts]
    mask = np.ones(len(neurons), bool)
    for index, each in enumerate(masks):
        if not (mask & each).any():
            raise _empty(neurons[mask], parts[: index + 1], name)
        mask &= each
    return mask


def _parts(condition: Any) -> list[Any]:
    if isinstance(condition, str):
        return _NEXT_CONDITION.split(condition)
    if isinstance(condition, list | tuple) and condition and all(isinstance(each, str) for each in condition):
        if all(_ID.fullmatch(each.strip()) for each in condition):
            return [[int(each) for each in condition]]
        return [part for each in condition for part in _parts(each)]
    return [condition]


def _empty(left: pd.DataFrame, parts: Sequence[Any], name: str) -> Error:
    wanted = " and ".join(part.strip() if isinstance(part, str) else "the list of ids" for part in parts)
    remedy = "Give at least one id."
    if isinstance(parts[-1], str) and (found := _CONDITION.fullmatch(parts[-1])):
        column = _column(left, found[1], name)
        values = _values(left, column)[1]
        close = nearest(found[3], values) or values
        remedy = f"{'The cells left before the last condition' if parts[:-1] else 'Its cells'} have "
        remedy += f"{column} {_listed(close, 10)}." if close else f"no {column}."
    elif parts[:-1]:
        remedy = "Loosen a condition."
    return Error(f"No cell of {name} matches {wanted}. {remedy}")


def _meeting(neurons: pd.DataFrame, condition: Any, name: str) -> np.ndarray:
    if not isinstance(condition, str):
        return _among(neurons, condition, name)
    found = _CONDITION.fullmatch(condition)
    column, text = (_column(neurons, found[1], name), found[3]) if found else ("id", condition)
    if column == "id":
        words = [word for word in _ID_SEPARATOR.split(text) if word]
        if not found and not (words and all(map(_ID.fullmatch, words))):
            raise Error(f"{condition!r} is not a condition. {_EXAMPLE}")
        mask = _among(neurons, [int(word) if _ID.fullmatch(word) else word for word in words], name)
    else:
        codes, values = _values(neurons, column)
        mask = np.isin(
            codes, [code for each in text.split("|") for code in _codes(each, values, column, name)]
        )
    return ~mask if found and found[2] == "!=" else mask


def _among(neurons: pd.DataFrame, ids: Any, name: str) -> np.ndarray:
    mask = np.zeros(len(neurons), bool)
    mask[indices(neurons["id"].to_numpy(), ids, name)] = True
    return mask


def _column(neurons: pd.DataFrame, word: str, name: str) -> str:
    columns = list(neurons.columns)
    for column in columns:
        if key(column) == key(word):
            return column
    close = nearest(word.strip(), columns, 3)
    advice = f"Did you mean {' or '.join(close)}? " if close else ""
    raise Error(f"{name} has no column {word.strip()!r}. {advice}Its columns: {_listed(columns, 50)}.")


def _values(neurons: pd.DataFrame, column: str) -> tuple[np.ndarray, list[str]]:
    """A code for each row (-1 where it is blank), and the text of each code."""
    try:
        codes, values = pd.factorize(neurons[column])
    except (TypeError, NotImplementedError):
        raise Error(f"The column {column} holds lists. Filter the neurons frame, and pass its ids.") from None
    return codes, [
        str(int(each) if isinstance(each, float) and each.is_integer() else each) for each in values.tolist()
    ]


def _codes(word: str, values: list[str], column: str, name: str) -> list[int]:
    """The values that one alternative stands for. A misspelt one must not hide behind the others."""
    word = unicodedata.normalize("NFC", word.strip())
    if not word:
        return [-1]
    word = _SPELLINGS.get(column, {}).get(word.casefold(), word)
    if word in values:
        return [values.index(word)]
    pattern = fnmatch.translate(word.replace("[", "[[]"))  # Brackets are common in type names.
    for matches in (re.compile(pattern).match, re.compile(pattern, re.IGNORECASE).match):
        if codes := [code for code, value in enumerate(values) if matches(value)]:
            return codes
    if "," in word.strip(","):
        return [
            code for each in word.split(",") if each.strip() for code in _codes(each, values, column, name)
        ]
    if close := nearest(word, values):
        advice = f"The nearest values: {', '.join(close)}."
    else:
        advice = (
            f"Its values: {_listed(sorted(values), 10)}." if values else "The column is blank: use another."
        )
    raise Error(f"No cell of {name} has {column}={word}. {advice}")
