"""A model's parameters, which may differ from cell to cell."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitforbit.brain.quantities import check_plain
from bitforbit.core.errors import Error, finite_number

EVERY_CELL = "*"


@dataclass(frozen=True, eq=False)
class ByCell:
    """A parameter that was given as an array, or by selection."""

    array: np.ndarray | None  # [cell] float64; None until the selections have met a connectome
    selections: tuple[tuple[str, float], ...] = ()  # Later ones win.

    @property
    def numbers(self) -> np.ndarray:
        """Every value that a cell has, or may get."""
        return np.array([value for _, value in self.selections]) if self.array is None else self.array

    def resolved(self, name: str, ids: np.ndarray, indices: Callable[[str], np.ndarray]) -> "ByCell":
        """With a value for each of these cells. `indices` finds those of a selection."""
        if self.array is not None:
            if self.array.size != ids.size:
                raise Error(
                    f"{name} has {self.array.size:,} values, and the connectome has {ids.size:,} cells. Give "
                    "one for each, in the order of connectome.neurons, or a dict from selections to values."
                )
            return self
        array = np.full(ids.size, np.nan)
        for selection, value in self.selections:
            try:
                array[slice(None) if selection == EVERY_CELL else indices(selection)] = value
            except Error as error:
                raise Error(f"{name} is given for {selection!r:.80}. {error}") from None
        if np.isnan(array).any():
            raise Error(
                f"{name} has no default, and no value for cell {ids[np.isnan(array).argmax()]}. Begin its "
                f"dict with {EVERY_CELL!r}, which is every cell."
            )
        array.flags.writeable = False
        return replace(self, array=array)

    def __str__(self) -> str:
        if self.selections:
            shown = ", ".join(f"{selection:.60}: {value:.12g}" for selection, value in self.selections[:6])
            return shown + (f", and {len(self.selections) - 6:,} more" if self.selections[6:] else "")
        return f"{self.numbers.min(initial=np.inf):.12g} to {self.numbers.max(initial=-np.inf):.12g}, by cell"

    def __repr__(self) -> str:
        return f"<{self}>"


Value = float | ByCell


def numbers_of(value: Value) -> np.ndarray:
    return value.numbers if isinstance(value, ByCell) else np.array([value])


def value_of(given: Any, name: str, default: Any = None) -> Value:
    """A private, checked copy of what a user gave. Cells that a dict leaves out keep the default."""
    if isinstance(given, ByCell):
        return given
    for value in given.values() if isinstance(given, Mapping) else [given]:
        check_plain(value, name)
    if isinstance(given, Mapping):
        entries = [
            (_selection(key, name), finite_number(value, f"{name}[{key!r:.80}]"))
            for key, value in given.items()
        ]
        if isinstance(default, int | float) and (not entries or entries[0][0] != EVERY_CELL):
            entries.insert(0, (EVERY_CELL, float(default)))
        return entries[-1][1] if entries and entries[-1][0] == EVERY_CELL else ByCell(None, tuple(entries))
    if hasattr(given, "iloc") and not np.array_equal(given.index, np.arange(len(given))):
        raise Error(
            f"{name} is a Series whose index is not that of connectome.neurons, so its order is in doubt. "
            "Put it in that order and give its .to_numpy(), or give a dict from ids to values."
        )
    try:
        array = np.array(given)
    except (TypeError, ValueError):
        array = np.array(None)
    if not array.ndim:
        return finite_number(array.item() if array.dtype.kind in "iuf" else given, name)
    if array.ndim > 1 or array.dtype.kind not in "biuf":
        raise Error(
            f"{name} holds {array.dtype} values of shape {array.shape}. Give one number for each cell."
        )
    if not (finite := np.isfinite(array)).all():
        raise Error(f"{name} is {array[~finite][0]} at index {finite.argmin():,}. Give finite numbers.")
    array = array.astype(np.float64)
    array.flags.writeable = False
    return ByCell(array)


def _selection(key: Any, name: str) -> str:
    ids = key if isinstance(key, tuple) else (key,)
    if isinstance(key, str) and key.strip():
        return key
    if not ids or not all(isinstance(cell, int | np.integer) and not isinstance(cell, bool) for cell in ids):
        raise Error(f"{name} has the key {key!r:.80}. Give a selection such as 'type=DNp01', or ids.")
    return ",".join(map(str, ids))
