"""The keys of an experiment, in a file and in Python alike. All is checked that needs no connectome."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bitforbit.brain.connectome.annotations import SIGNS, TRANSMITTERS
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import checks
from bitforbit.brain.experiments.checks import (
    Check,
    cells,
    flag,
    grid,
    many,
    named,
    one_of,
    real,
    text,
    whole,
)
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Silence, Stimulus
from bitforbit.core.errors import Error, nearest

MAX_NULLS = 10_000
MAX_EDITS = 1000  # of a kind; each may pass over all edges

GAIN = real(0, 1000)
TIME = real(0, 1e12)
_RATE = real(0, 1e12)
_SIGN = whole(-1, 1)
_SYNAPSES = whole(0, 2**31 - 1)
_SPAN = {"start_ms": TIME, "stop_ms": TIME}
_SETTINGS = ("connectome", "model", "duration_ms", "trials", "seed", "readouts", "silence", "stimuli")


def _table(fields: Mapping[str, Check], *needs: str) -> Check:
    return checks.table(fields, needs, _SETTINGS)


def _as_given(value: Any, where: str) -> Any:
    return value


def _one(given: Mapping[str, Any], keys: Collection[str], where: str) -> None:
    if sum(key in given for key in keys) != 1:
        raise Error(f"{where} needs exactly one of {', '.join(keys)}. Add one, or split the entry.")


def _connectome(value: Any, where: str) -> Any:
    if not isinstance(value, Mapping):
        return value if isinstance(value, Connectome) else text(value, where)
    if "synthetic" in value:
        sizes = _table(dict.fromkeys(["neurons", "edges", "seed"], whole(0, 2**64 - 1)))
        return _table({"synthetic": sizes})(value, where)
    return _table({"neurons": text, "edges": text, "synthetic": _as_given}, "neurons", "edges")(value, where)


def _parameters(value: Any, where: str) -> Parameters:
    for key in _SETTINGS:
        if isinstance(value, Mapping) and key in value:
            raise checks.misplaced(key, where)
    return Parameters.of(value)


def _groups(value: Any, where: str) -> dict[str, Any]:
    for name in value if isinstance(value, Mapping) else ():
        if name in _SETTINGS:
            raise checks.misplaced(name, where)
    return named(cells)(value, where)


def _hz(value: Any, where: str) -> Any:
    if checks.is_list(value):
        return np.array(many(_RATE, 1 << 24)(value, where))
    return (
        text(value, where) if isinstance(value, str) or hasattr(value, "__fspath__") else _RATE(value, where)
    )


def _stimulus(value: Any, where: str) -> Any:
    if isinstance(value, Stimulus):
        return value
    fields = {"cells": cells, "hz": _hz, **_SPAN, "bin_ms": TIME, "rates": text, "events": text, "name": text}
    given = _table(fields)(value, where)
    _one(given, ["hz", "rates", "events"], where)
    if "hz" in given and "cells" not in given:
        raise Error(f"{where} lacks the key cells. Add it.")
    in_file = "hz" not in given or isinstance(given["hz"], str)
    idle = {*_SPAN, "bin_ms"} | (set() if "hz" in given else {"cells"})
    if in_file and (extra := sorted(idle & given.keys())):
        raise Error(f"{where} takes {extra[0]} from its file. Remove the key.")
    if isinstance(given.get("hz"), np.ndarray) != ("bin_ms" in given):
        raise Error(f"{where}: a list as hz is a rate over time, in bins of bin_ms. Give both, or one rate.")
    return given


def _silence(value: Any, where: str) -> Any:
    if isinstance(value, Mapping):
        return _table({"cells": cells, **_SPAN}, "cells")(value, where)
    return value if isinstance(value, Silence) else {"cells": cells(value, where)}


def _silences(value: Any, where: str) -> list[Any]:
    only_ids = checks.is_list(value) and len(value) and all(isinstance(x, int | np.integer) for x in value)
    return many(_silence)([value] if only_ids else value, where)


def _readout(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return {"cells": cells(value, where)}
    given = _table({"cells": cells, "name": text, "by": many(text)}, "cells")(value, where)
    if "name" in given and "by" in given:
        raise Error(f"{where} has a name and is split with by, which names its parts. Remove one of them.")
    return given


def _signs(value: Any, where: str) -> dict[str, int]:
    rules: dict[str, int] = {}
    known = {**TRANSMITTERS, "missing": "missing"}
    for name, sign in named(_SIGN)(value, where).items():
        if name.casefold() not in known:
            choices = nearest(name, [*SIGNS, "missing"], 1) or [*SIGNS, "missing"]
            raise Error(f"{where} has no key {name!r:.80}. Did you mean {' or '.join(choices)}?")
        if known[name.casefold()] in rules:
            raise Error(f"{where} gives {known[name.casefold()]} twice. Keep one.")
        rules[known[name.casefold()]] = sign
    return rules


def _cell_edit(value: Any, where: str) -> dict[str, Any]:
    fields = {"cells": cells, "sign": _SIGN, "output_gain": GAIN, "input_gain": GAIN}
    if len(given := _table(fields, "cells")(value, where)) == 1:
        raise Error(f"{where} changes nothing. Add sign, output_gain or input_gain.")
    return given


def _edge_edit(value: Any, where: str) -> dict[str, Any]:
    fields = {"pre": cells, "post": cells, "synapses": _SYNAPSES, "gain": GAIN}
    given = _table(fields, "pre", "post")(value, where)
    _one(given, ["synapses", "gain"], where)
    return given


def _entries(value: Any, where: str) -> list[Any]:
    """Cells, with the entries of a list kept apart."""
    if isinstance(value, list | tuple) and not all(type(each) is int for each in value):
        return many(cells, 1 << 20)(value, where)
    return [cells(value, where)]


def _screen(value: Any, where: str) -> dict[str, Any]:
    fields = {
        "action": one_of("silence", "activate"),
        "candidates": _entries,
        "by": many(text),
        "exclude": cells,
        "most_active": whole(1, 2**31 - 1),
        "rates_hz": grid(_RATE),
        "stimulus": text,
        "gains": grid(GAIN),
        **_SPAN,
        "latencies": flag,
        "matched": whole(0, MAX_NULLS),
        "shuffles": whole(0, MAX_NULLS),
    }
    given = _table(fields, "action")(value, where)
    if not {"candidates", "most_active"} & given.keys():
        raise Error(f"{where} has no candidates. Add candidates, most_active or both.")
    if given["action"] == "activate" and "rates_hz" not in given:
        raise Error(f"{where} activates its candidates, but at no rate. Add rates_hz = [100].")
    if "stimulus" in given and (given["action"] == "activate" or "rates_hz" not in given):
        raise Error(f"{where}.stimulus says whose rate rates_hz sets in a silencing screen. Remove it.")
    return given


_EDITS = {
    "gain": GAIN,
    "min_synapses": _SYNAPSES,
    "signs": _signs,
    "cells": many(_cell_edit, MAX_EDITS),
    "edges": many(_edge_edit, MAX_EDITS),
}
_EXPERIMENT = {
    "connectome": _connectome,
    **dict.fromkeys(["model", "duration_ms", "trials", "seed"], _as_given),
    "parameters": _parameters,
    "groups": _groups,
    "stimuli": many(_stimulus),
    "silence": _silences,
    "readouts": many(_readout),
    "edits": _table(_EDITS),
    "ignition": _table({"test": one_of("suspects", "all", "none"), "after_ms": TIME}),
    "screen": _screen,
}


def checked(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A private copy, with lists as lists, and cells as lists of texts and arrays."""
    given = checks.table(_EXPERIMENT, ["connectome"])(keys, "")
    steps = request_of(given, ()).parameters.steps
    after_ms = given.get("ignition", {}).get("after_ms")
    if after_ms is not None and steps(after_ms, "ignition.after_ms") < 4:
        raise Error("ignition.after_ms is too short to show anything. Give at least four steps.")
    return given


def request_of(given: Mapping[str, Any], stimuli: Collection[Stimulus]) -> Request:
    return Request.checked(
        stimuli, given.get("duration_ms", 1000), given.get("model", "malecns"), given.get("parameters"),
        given.get("trials", 1), given.get("seed", 0), None, "counts", None, False, False,
    )  # fmt: skip
