"""A saved study, read back so that it can be merged."""

import dataclasses
import json
import sys
import types
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from bitforbit import audit
from bitforbit.core import manifest
from bitforbit.core.errors import Error
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.softmax.results import Run, Study

NAME = "softmax"
_JSON = "study.json"


def _typed(kind: Any, value: Any, path: str) -> Any:
    """`value` as the record or plain type that `kind` names. No number here is negative or huge."""
    origin, inner = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind)
        if missing := [name for name in hints if name not in value]:
            raise ValueError(f"{path} lacks {missing[0]}")
        return kind(**{name: _typed(each, value[name], f"{path}.{name}") for name, each in hints.items()})
    if origin is types.UnionType:
        return None if value is None else _typed(inner[0], value, path)
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_typed(inner[0], each, f"{path}[{i}]") for i, each in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _typed(inner[1], each, f"{path}.{key}") for key, each in value.items()}
    if kind in (int, float):
        if type(value) in (int, kind) and 0 <= value <= (
            sys.float_info.max if kind is float else sys.maxsize
        ):
            return kind(value)
    elif type(value) is kind or (origin is Literal and value in inner):
        return value
    raise ValueError(f"{path} is {value!r:.40}")


def _require_sense(run: Run) -> None:
    for race in run.races:
        times_s = [each.samples_s for each in race.laps]
        if len(set(map(len, times_s))) != 1 or not all(
            own and 1e-12 < min(own) <= max(own) < 1e6 for own in times_s
        ):
            raise ValueError(f"the race on {race.work} lacks a time for a contender in a round")
        if not race.work.rows:
            raise ValueError(f"the race on {race.work} has no rows")
    if not all(each.input_bytes for each in run.peaks):
        raise ValueError("a peak of memory has no input")


def load(path: str | Path) -> Study:
    folder = keeping.FORMAT.at(path)
    if folder.is_file() and folder.name in (_JSON, keeping.PAGE, manifest.NAME):
        folder = folder.parent
    stored = keeping.FORMAT.read(folder)
    if (name := stored.body.get("study")) != NAME:
        raise Error(f"{folder} holds the study of {name!r:.40}. Name a folder of `bitforbit study softmax`.")
    manifest.verify(folder, stored, dict.fromkeys([_JSON, *stored.files]))
    try:
        fields = json.loads((folder / _JSON).read_bytes())
        runs = _typed(list[Run], fields.get("runs") if isinstance(fields, dict) else None, "runs")
        for run in runs:
            _require_sense(run)
    except (ValueError, RecursionError) as error:
        raise manifest.damaged(folder, f"in {_JSON}, {error}") from None
    audited = {run.id: name for run in runs if (name := f"audits/{run.id}.json") in stored.files}
    return Study(runs, {run: audit.load(folder / name) for run, name in audited.items()})


def merged(*studies: Study) -> Study:
    """A run that several of them hold counts once, by its fullest copy."""
    every = sorted(
        (run for each in studies for run in each.runs), key=lambda run: len(run.checks) + len(run.races)
    )
    runs = sorted({run.id: run for run in every}.values(), key=lambda run: (run.started, run.id))
    return Study(runs, {run: report for each in studies for run, report in each.reports.items()})
