"""A screen's design as JSON and arrays. The keys are fixed by the stored format."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bitforbit.brain.experiments.groups import Groups
from bitforbit.brain.experiments.readouts import WHOLE_TRIAL, Readouts
from bitforbit.brain.results import format
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.folders import fingerprint

# Spelt out, so that a change to `Design` cannot change the format unnoticed.
_VALUES = ("action", "start_ms", "stop_ms", "latencies", "matched", "shuffles", "ignition", "after_ms")
_SINCE_FORMAT_3 = ("pulse_ms", "period_ms", "mv")
_LISTS = ("gains", "rates_hz", "varied")


def encode(design: Design, arrays: dict[str, Any]) -> dict[str, Any]:
    arrays.update(activity=design.activity, mute_cells=design.mute_cells)
    return {
        "request": format.encoded(design.request, arrays),
        **{
            name: getattr(design, name)
            for name in (*_VALUES, *_SINCE_FORMAT_3, *_LISTS, "labels", "sides", "version")
        },
        **encode_readouts(design.readouts, arrays),
        **_encode_groups(design.candidates, "candidates", arrays),
    }


def decode(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Design:
    values: dict[str, Any] = {name: fields[name] for name in _VALUES}
    values |= {name: fields.get(name) for name in _SINCE_FORMAT_3}
    values |= {name: tuple(fields[name]) for name in (*_LISTS, "labels")}
    values["version"] = fields.get("version", 1)
    counts = values["matched"], values["shuffles"], values["version"], *values["varied"]
    levels = *values["gains"], *values["rates_hz"], *(values[name] or 0 for name in _SINCE_FORMAT_3)
    if (
        any(type(count) is not int or count < 0 for count in counts)
        or any(type(level) not in (int, float) for level in levels)
        or values["latencies"] not in (False, True)
    ):
        raise TypeError("a count, a level or a switch is something else")
    candidates = Groups(*_decode_groups(fields, "candidates", arrays))
    return Design(
        request=format.decoded(fields["request"], arrays),
        readouts=decode_readouts(fields, arrays),
        candidates=candidates,
        sides=tuple(fields.get("sides", [""] * len(candidates))),
        mute_cells=arrays.get("mute_cells", np.full(len(candidates), np.nan)),
        activity=arrays["activity"],
        **values,
    )


def decisive(design: Design) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    request = format.encoded(design.request, arrays)
    parts = {name: getattr(design, name) for name in (*_VALUES, *_SINCE_FORMAT_3, *_LISTS)}
    parts["stimulus"] = parts.pop("varied")
    parts |= with_contents(request, arrays, fingerprint)
    if "definition" in parts:
        parts["parameters or equations"] = parts.pop("definition")
    return parts | {"readouts": decisive_in(design.readouts), "candidates": decisive_in(design.candidates)}


def with_contents(value: Any, arrays: Mapping[str, np.ndarray], name: Callable[[np.ndarray], str]) -> Any:
    """An encoded request in which each array has the name that its contents give it."""
    if isinstance(value, list):
        return [with_contents(item, arrays, name) for item in value]
    if not isinstance(value, dict):
        return value
    if {"array", "shape"} <= value.keys() and isinstance(value["array"], str):
        return value | {"array": name(arrays[value["array"]])}
    return {key: with_contents(item, arrays, name) for key, item in value.items()}


def decisive_in(groups: Groups) -> list[Any]:
    windows = groups.windows if isinstance(groups, Readouts) else ()
    return [groups.names, fingerprint(groups.ids), fingerprint(groups.starts), windows]


def encode_readouts(readouts: Readouts, arrays: dict[str, Any]) -> dict[str, Any]:
    described = {f"readouts_{name}": getattr(readouts, name) for name in ("windows", "types", "sides")}
    return _encode_groups(readouts, "readouts", arrays) | described


def decode_readouts(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Readouts:
    count = len(fields["readouts"])
    windows = tuple(
        (float(start), None if stop is None else float(stop))
        for start, stop in fields.get("readouts_windows", [WHOLE_TRIAL] * count)
    )
    types, sides = (tuple(fields.get(f"readouts_{name}", [""] * count)) for name in ("types", "sides"))
    if not len(windows) == len(types) == len(sides) == count:
        raise ValueError("the read-outs' windows, types or sides are too few or too many")
    return Readouts(*_decode_groups(fields, "readouts", arrays), windows, types, sides)


def _encode_groups(groups: Groups, name: str, arrays: dict[str, Any]) -> dict[str, Any]:
    arrays[f"{name}_ids"], arrays[f"{name}_starts"] = groups.ids, groups.starts
    return {name: groups.names}


def _decode_groups(
    fields: Mapping[str, Any], name: str, arrays: Mapping[str, np.ndarray]
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    return tuple(fields[name]), arrays[f"{name}_ids"], arrays[f"{name}_starts"]
