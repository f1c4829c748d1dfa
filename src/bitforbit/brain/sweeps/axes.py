"""A sweep's dotted keys: which place of the experiment each means, and how a value is put there."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit import report
from bitforbit.brain.experiments.config import Config
from bitforbit.brain.experiments.groups import name_of
from bitforbit.brain.experiments.validation import Table, is_list, validated
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.light import Light
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.models.values import EVERY_CELL, ByCell
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Stimulus
from bitforbit.brain.sweeps.design import Label
from bitforbit.core.errors import Error, nearest

Place = tuple[str | int, ...]  # the keys and list indices that lead to a value

VARIABLE = ("stimuli", "silence", "model", "parameters", "edits", "graded", "light")
_FIXED = ("connectome", "duration_ms", "trials", "seed")
_MAX_DEPTH = 4  # of the lists and tables that a label spells out
_LISTS = {("stimuli",), ("silence",), ("light",), ("edits", "cells"), ("edits", "edges")}
_OF_EYES = ("flyvis", "columns", "photoreceptors", "spacing_deg")
_CELLS = ("silence", "cells", "pre", "post", "ids")  # keys whose values are cells


@dataclass(frozen=True, eq=False)
class Axis:
    key: str
    places: tuple[Place, ...]  # several if stimuli share a name
    values: list[Any]
    labels: tuple[Label, ...]

    @property
    def section(self) -> str:
        return str(self.places[0][0])


class Grid:
    """The experiment's keys at each point."""

    def __init__(self, config: Config, request: Request, given: Mapping[str, list[Any]]) -> None:
        """`request` is the experiment's own, whose parameters a selection's value is added to."""
        self._keys = {name: _plain(getattr(config, name)) for name in (*_FIXED, *VARIABLE)}
        self._keys["parameters"] = dict(self._keys["parameters"] or {})
        self.axes = [self._axis(key, values) for key, values in given.items()]
        for first, second in itertools.combinations(self.axes, 2):
            for a, b in itertools.product(first.places, second.places):
                if a[: len(b)] == b[: len(a)]:
                    raise Error(
                        f"The sweep's keys {first.key} and {second.key} set the same thing. Keep one."
                    )
        for axis in self.axes:
            if axis.section == "parameters" and len(place := axis.places[0]) == 3:
                self._by_selection(str(place[1]), request)

    def config(self, indices: Sequence[int]) -> Config:
        """At the point that has these values of the axes. It lacks the keys that a sweep cannot vary."""
        keys = self._keys
        for axis, index in zip(self.axes, indices, strict=True):
            for place in axis.places:
                keys = _with_value(keys, place, axis.values[index])
        return validated(Config, keys)

    def _axis(self, key: str, values: list[Any]) -> Axis:
        places = tuple(self._places(key))
        labels = [_label(value, places[0][-1] in _CELLS) for value in values]
        counts = Counter(labels)
        for value, label in zip(values, labels, strict=True):
            if counts[label] > 1 and (
                not isinstance(label, str) or (isinstance(value, str) and value == label)
            ):
                raise Error(f"The sweep's key {key} has {label} twice. Give each value once.")
        numbered = (label if counts[label] == 1 else f"{label} #{n}" for n, label in enumerate(labels, 1))
        return Axis(key, places, values, tuple(numbered))

    def _places(self, key: str) -> list[Place]:
        """Names of entries and selections may hold dots themselves."""
        section, _, rest = key.partition(".")
        if section not in VARIABLE or (section == "model" and rest):
            guess = "".join(f"Did you mean {name}? " for name in nearest(section[:80], VARIABLE, 1))
            raise Error(f"A sweep cannot vary {key!r:.80}. {guess}Its keys begin with {', '.join(VARIABLE)}.")
        place: Place = (section,)
        if section in ("edits", "parameters", "graded") and rest:
            name, _, rest = rest.partition(".")
            place = (section, name)
        if section == "graded" and (len(place) == 1 or place[1] in _OF_EYES):
            raise Error(
                f"A sweep cannot vary {key!r:.80}, since the eyes are set up once. Make a sweep for each."
            )
        if not rest:
            return [place]
        if place not in _LISTS:
            if section != "parameters" and place[1] != "signs":
                raise Error(f"A sweep cannot vary {key!r:.80}: {section}.{place[1]} has no keys of its own.")
            return [(*place, rest)]
        entries = self._keys[section] if len(place) == 1 else self._keys[section].get(place[1], [])
        name, _, field = rest.rpartition(".")
        return [(*place, index, field) for index in _entries(entries, name, key, ".".join(map(str, place)))]

    def _by_selection(self, name: str, request: Request) -> None:
        """Spell a parameter out as a dict, so that cells outside the swept selection keep their value."""
        if request.definition is None:
            raise Error(
                f'Under {request.model} all cells share {name}. To vary it by cell, use model = "lif".'
            )
        if any(axis.section == "model" for axis in self.axes):
            raise Error(f"The sweep varies the model, and {name} by selection. Make a sweep for each model.")
        value = request.definition.parameters.get(name)
        if isinstance(value, ByCell) and not value.selections:
            raise Error(f"{name} is an array, so no selection of it can be swept. Give it as a dict.")
        spelt = dict(value.selections) if isinstance(value, ByCell) else {EVERY_CELL: value}
        self._keys["parameters"][name] = spelt


def _entries(entries: list[Any], name: str, key: str, where: str) -> list[int]:
    """The entries with this name, or else the one with these cells or this number."""
    tables = [entry if isinstance(entry, dict) else {} for entry in entries]
    names = [table.get("name") or table.get("pattern") or name_of(table.get("cells", [])) for table in tables]
    if found := [index for index, table in enumerate(tables) if table.get("name") == name]:
        return found
    if len(found := [index for index, known in enumerate(names) if name and known == name]) > 1:
        raise Error(f"The sweep's key {key} fits {len(found)} entries of {where}. Use a name or a number.")
    found = found or [index for index in range(len(entries)) if name.removeprefix("#") == str(index + 1)]
    if not found:
        known = ", ".join(known or str(number) for number, known in enumerate(names[:10], 1))
        remedy = f"NAME is one of: {known}" if entries else f"the experiment has no {where} yet"
        raise Error(f"The sweep's key {key!r:.80} fits no entry. Write {where}.NAME.KEY, where {remedy}.")
    return found


def _plain(value: Any) -> Any:
    """Validated keys, as a user could have given them."""
    if isinstance(value, Table):
        return {name: _plain(getattr(value, name)) for name in value.model_fields_set}
    if isinstance(value, Parameters):
        return dataclasses.asdict(value)
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _with_value(node: Any, place: Place, value: Any) -> Any:
    """A copy of the keys along `place`, with the value at its end."""
    if not place:
        return value
    step, rest = place[0], place[1:]
    if isinstance(node, Light) or node is None:
        raise Error(
            f"There is no table in which to sweep {step!r:.80}. Give the graded cells or the light as one."
        )
    if isinstance(node, Stimulus | Graded):
        if step not in (fields := [field.name for field in dataclasses.fields(node)]):
            raise Error(f"{node} has no {step!r:.80} to sweep. Choose from {', '.join(fields)}.")
        return dataclasses.replace(node, **{str(step): value})
    changed = node.copy()
    changed[step] = _with_value(node[step] if isinstance(step, int) else node.get(step, {}), rest, value)
    return changed


def _label(value: Any, is_cells: bool, depth: int = 0) -> Label:
    """What tables show. An id is text, which neither a column of floats nor a spreadsheet will round."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or ((is_list(value) or isinstance(value, Mapping)) and not len(value)):
        return "none"
    if isinstance(value, str | os.PathLike):
        return report.names_only(name_of([os.fsdecode(value)]) if is_cells else os.fsdecode(value))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"id={value}" if is_cells else value
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, Mapping):
        shown = (
            f"{key}={_label(item, key in _CELLS, depth + 1)}"
            for key, item in itertools.islice(value.items(), 6)
        )
        return ", ".join(shown)
    if is_list(value):
        more = f" and {len(value) - 3:,} more" if len(value) > 3 else ""
        parts = (str(_label(item, is_cells, depth + 1)) for item in itertools.islice(value, 3))
        return (" + " if is_cells else ", ").join(parts) + more
    return str(getattr(value, "__name__", value))
