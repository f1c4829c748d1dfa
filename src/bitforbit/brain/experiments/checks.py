"""Checks of plain values, which nest into a schema. Each takes a value and where it stands."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from bitforbit.brain.stimuli import whole_numbers
from bitforbit.core.errors import Error, finite_number, nearest, whole_number

Check = Callable[[Any, str], Any]

MAX_ENTRIES = 10_000


def _wrong(value: object, where: str, wanted: str) -> Error:
    return Error(f"{where} is {value!r:.80}. Give {wanted}.")


def text(value: Any, where: str) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str) or not value.strip():
        raise _wrong(value, where, "some text, in quotes")
    return value


def flag(value: Any, where: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _wrong(value, where, "true or false, without quotes")
    return bool(value)


def real(least: float, most: float) -> Check:
    def check(value: Any, where: str) -> float:
        if not least <= finite_number(value, where) <= most:
            raise _wrong(value, where, f"a number from {least:,.10g} to {most:,.10g}")
        return float(value) + 0.0  # -0.0 would be stored as another number.

    return check


def whole(least: int, most: int) -> Check:
    return lambda value, where: whole_number(value, where, least, most)


def one_of(*choices: str) -> Check:
    def check(value: Any, where: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise _wrong(value, where, " or ".join(f'"{each}"' for each in choices))
        return value

    return check


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def many(each: Check, most: int = MAX_ENTRIES) -> Check:
    """A list. A lone value counts as a list of one."""

    def check(value: Any, where: str) -> list[Any]:
        if not is_list(value):
            return [each(value, where)]
        if len(value) > most:
            raise Error(f"{where} has {len(value):,} entries. Give at most {most:,}.")
        return [each(entry, f"{where} #{place}") for place, entry in enumerate(value, 1)]

    return check


def grid(each: Check) -> Check:
    def check(value: Any, where: str) -> tuple[float, ...]:
        values = many(each)(value, where)
        if not values or len(set(values)) < len(values):
            raise _wrong(value, where, "one or more numbers, each once")
        return tuple(values)

    return check


def cells(value: Any, where: str) -> list[str | np.ndarray]:
    """Names, selections, files and ids, which stand for all their cells together."""
    if isinstance(value, str | os.PathLike):
        return [text(value, where)]
    if isinstance(value, Mapping | bool) or (is_list(value) and not len(value)):
        raise _wrong(value, where, 'a group\'s name, a selection such as "type=DNa02", ids or a file of ids')
    if isinstance(value, list | tuple) and not all(type(each) is int for each in value):
        if any(isinstance(each, list | tuple) and any(map(is_list, each)) for each in value):
            raise _wrong(value, where, "a list that is less deeply nested")
        return [part for each in value for part in cells(each, where)]
    return [whole_numbers(value, where)]


def _mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise _wrong(value, where, "a table of keys and values")
    return value


def named(each: Check) -> Check:
    """A table whose keys are the user's own."""
    return lambda value, where: {
        name: each(entry, f"{where}.{name}") for name, entry in _mapping(value, where).items()
    }


def misplaced(key: str, where: str) -> Error:
    return Error(
        f"{key} stands in {where}, where it means nothing. In TOML a key belongs to the [table] above it, so "
        f"move {key} above the first table."
    )


def table(fields: Mapping[str, Check], needs: Collection[str] = (), top: Collection[str] = ()) -> Check:
    """A table with known keys. `top` are those of the whole file, which are easily written too far down."""

    def check(value: Any, where: str) -> dict[str, Any]:
        given = {key: each for key, each in _mapping(value, where).items() if each is not None}
        for key in value:
            if key in fields:
                continue
            if key in top:
                raise misplaced(key, where)
            close = nearest(key, fields, 1)
            raise Error(
                f"{where or 'An experiment'} has no key {key!r:.80}. "
                f"{f'Did you mean {close[0]}? ' if close else ''}Its keys: {', '.join(fields)}."
            )
        for key in needs:
            if key not in given:
                raise Error(f"{where or 'The experiment'} lacks the key {key}. Add it.")
        return {key: fields[key](each, f"{where}.{key}" if where else key) for key, each in given.items()}

    return check
