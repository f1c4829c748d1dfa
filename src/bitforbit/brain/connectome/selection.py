"""From ids and conditions such as "class=gustatory" to cells."""

import fnmatch
import operator
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bitforbit.brain.connectome.annotations import SIDES, TRANSMITTERS
from bitforbit.core import numbers
from bitforbit.core.errors import Error, nearest
from bitforbit.core.tables import Column, key

_CONDITION = re.compile(r"([^=!<>]+)(!=|==?|[<>]=?)(.*)", re.DOTALL)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATORS = "The operators are =, != and, for numbers, <, <=, > and >=."
# What a column's name can hold, or lack, without changing the condition's meaning.
_PLAIN_NAME = re.compile(r"""[\w\s"'`]|(?<=\w)[-.](?=\w)""")
# Values hold commas too, so only one that stands before "column=" ends a condition.
_NEXT_CONDITION = re.compile(r"(?:[,;&]| and )(?=[\w ]+(?:!?=|[<>]))")
_ID_SEPARATOR = re.compile(r"[\s,;|]+")
_ID = re.compile(r"[+-]?[0-9]{1,19}")
_SPELLINGS = {"side": SIDES, "transmitter": TRANSMITTERS}
_EXAMPLE = 'Write a column and a value, as in "class=gustatory", or give ids.'


def indices(known: np.ndarray, ids: Any, name: str) -> np.ndarray:
    """Where each of `ids` stands in the ascending array `known`."""
    if np.array_equal(wanted := _as_ids(ids), known):
        return np.arange(known.size)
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
    if wrong := [repr(value) for value in values if not _is_id(value)]:
        raise Error(
            f"Cell ids are 64-bit integers, unlike {_listed(wrong)}. Floats round long ids, so keep ids as "
            'int64; to choose cells by annotation, use select("class=...").'
        )
    return np.array([int(value) for value in values], np.int64)


def _is_id(value: object) -> bool:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return whole and -(2**63) <= int(value) < 2**63  # type: ignore[call-overload]


def _listed(values: Sequence[Any] | np.ndarray, limit: int = 5) -> str:
    more = f" and {len(values) - limit:,} more" if len(values) > limit else ""
    return ", ".join(str(value)[:60] for value in values[:limit]) + more


def matching(neurons: pd.DataFrame, conditions: Sequence[Any], name: str) -> np.ndarray:
    """Which rows meet every condition."""
    parts = [part for condition in conditions for part in _parts(condition)]
    masks = [_mask_of(neurons, part, name) for part in parts]
    mask = np.ones(len(neurons), bool)
    for index, meets in enumerate(masks):
        if not (mask & meets).any():
            raise _no_match(neurons[mask], parts[: index + 1], name)
        mask &= meets
    return mask


def _parts(condition: Any) -> list[Any]:
    if isinstance(condition, str):
        return _NEXT_CONDITION.split(condition)
    if isinstance(condition, list | tuple) and condition and all(isinstance(text, str) for text in condition):
        if all(_ID.fullmatch(text.strip()) for text in condition):
            return [[int(text) for text in condition]]
        if not any(map(_CONDITION.fullmatch, condition)):  # cells' names
            return ["|".join(condition)]
        return [part for text in condition for part in _parts(text)]
    return [condition]


def _no_match(remaining: pd.DataFrame, parts: Sequence[Any], name: str) -> Error:
    wanted = " and ".join(part.strip() if isinstance(part, str) else "the list of ids" for part in parts)
    remedy = "Give at least one id."
    if isinstance(parts[-1], str) and (match := _CONDITION.fullmatch(parts[-1])) and match[2] in _COMPARISONS:
        remedy = "Loosen the comparison."
    elif isinstance(parts[-1], str) and match:
        column = _column(remaining, match[1], name)
        values = _values(remaining, column)[1]
        close = nearest(match[3], values) or values
        remedy = f"{'The cells left before the last condition' if parts[:-1] else 'Its cells'} have "
        remedy += f"{column} {_listed(close, 10)}." if close else f"no {column}."
    elif parts[:-1]:
        remedy = "Loosen a condition."
    return Error(f"No cell of {name} matches {wanted}. {remedy}")


def _mask_of(neurons: pd.DataFrame, condition: Any, name: str) -> np.ndarray:
    if not isinstance(condition, str):
        return _among(neurons, condition, name)
    match = _CONDITION.fullmatch(condition)
    column, text = (_column(neurons, match[1], name), match[3]) if match else ("id", condition)
    if match and match[2] in _COMPARISONS:
        return _compared(neurons[column], match[2], text.strip(), name)
    words = [word for word in _ID_SEPARATOR.split(text) if word]
    if column == "id" and not (words and all(map(_ID.fullmatch, words))):
        if "name" in neurons and words and not any(sign in text for sign in "=!<>"):
            column = "name"
        elif not match:
            raise Error(f"{condition!r} is not a condition. {_EXAMPLE} {_OPERATORS}")
    if column == "id":
        mask = _among(neurons, [int(word) if _ID.fullmatch(word) else word for word in words], name)
    else:
        codes, values = _values(neurons, column)
        mask = np.isin(
            codes, [code for word in text.split("|") for code in _codes(word, values, column, name)]
        )
    return ~mask if match and match[2] == "!=" else mask


def _compared(values: pd.Series, comparison: str, bound: str, name: str) -> np.ndarray:
    """Which values pass the comparison. A blank passes none."""
    if not re.fullmatch(numbers.NUMBER, bound) or "," in bound:
        raise Error(f"{values.name}{comparison}{bound} does not end in a number such as 0.8. {_OPERATORS}")
    mask = values.notna().to_numpy(copy=True)
    known = values[mask].to_numpy()
    if known.dtype.kind not in "biuf":  # Text, such as numbers with decimal commas.
        column = Column(
            name, str(values.name), pa.array(known.astype(str), pa.string()), np.flatnonzero(mask)
        )
        if not numbers.are_numbers(column.values).all():
            raise Error(
                f"{comparison} compares numbers, and the column {values.name} holds text. Use = or !=."
            )
        known = numbers.reals(column)
    mask[mask] = _COMPARISONS[comparison](known, int(bound) if _ID.fullmatch(bound) else float(bound))
    return mask


def _among(neurons: pd.DataFrame, ids: Any, name: str) -> np.ndarray:
    mask = np.zeros(len(neurons), bool)
    mask[indices(neurons["id"].to_numpy(), ids, name)] = True
    return mask


def _column(neurons: pd.DataFrame, word: str, name: str) -> str:
    columns = list(neurons.columns)
    for column in columns:
        if key(column) == key(word):
            if (
                set(_PLAIN_NAME.sub("", word)) - set(column)
                or _PLAIN_NAME.sub("", word.strip()[0]) not in column[0]
            ):
                raise Error(f"{word.strip()!r} has an operator that selections lack. {_OPERATORS}")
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
        str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for value in values.tolist()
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
            code for part in word.split(",") if part.strip() for code in _codes(part, values, column, name)
        ]
    if word[0] in "=!<>~":
        advice = _OPERATORS
    elif close := nearest(word, values):
        advice = f"The nearest values: {', '.join(close)}."
    else:
        advice = (
            f"Its values: {_listed(sorted(values), 10)}." if values else "The column is blank: use another."
        )
    raise Error(f"No cell of {name} has {column}={word}. {advice}")
