"""The keys of an experiment, in a file and in Python alike. Whatever needs no connectome is checked here.

This module imports pydantic, so others import it only once an experiment is made.
"""

# ruff: noqa: RUF012 (pydantic copies a mutable default for each instance)

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator

from bitforbit.brain.connectome.annotations import SIGNS, TRANSMITTERS
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.cell_keys import Cells, is_mixed_list
from bitforbit.brain.experiments.graded_keys import GradedTable, LightTable
from bitforbit.brain.experiments.toml_file import MAX_KEY_PARTS
from bitforbit.brain.experiments.validation import (
    BUILTIN,
    MAX_ENTRIES,
    UNSIGNED_ZERO,
    Many,
    Real,
    Switch,
    Table,
    Text,
    Whole,
    is_list,
    list_of_at_most,
    reject_top_level,
)
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.light import Light
from bitforbit.brain.models import choice
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Silence, Stimulus
from bitforbit.core.errors import nearest

MAX_NULLS = 10_000
MAX_EDITS = 1000  # of each kind, since each may pass over all edges
MAX_CANDIDATE_ENTRIES = 1 << 20
MAX_BINS = 1 << 24


def _distinct(values: list[float]) -> list[float]:
    if not values or len(set(values)) < len(values):
        raise ValueError(f"is {values!r:.80}. Give one or more numbers, each once.")
    return values


Gain = Annotated[Real, Field(le=1000), BUILTIN, UNSIGNED_ZERO]
Gains = Annotated[Many[Gain], AfterValidator(_distinct)]
Time = Annotated[Real, Field(le=1e12), BUILTIN, UNSIGNED_ZERO]
Rate = Annotated[Real, Field(le=1e12), BUILTIN, UNSIGNED_ZERO]
Voltage = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-1e9, le=1e9), BUILTIN, UNSIGNED_ZERO]
Sign = Annotated[Whole, Field(ge=-1, le=1), BUILTIN]
Synapses = Annotated[Whole, Field(ge=0, lt=2**31), BUILTIN]
Nulls = Annotated[Whole, Field(ge=0, le=MAX_NULLS), BUILTIN]
Unsigned = Annotated[Whole, Field(ge=0, lt=2**64), BUILTIN]

_TEXT, _RATE = TypeAdapter[str](Text), TypeAdapter[float](Rate)
_RATES = TypeAdapter[list[float]](Annotated[list[Rate], Field(fail_fast=True), list_of_at_most(MAX_BINS)])
_VOLTAGE = TypeAdapter[float](Voltage)
_VOLTAGES = TypeAdapter[list[float]](
    Annotated[list[Voltage], Field(fail_fast=True), list_of_at_most(MAX_BINS)]
)


def _hz(value: Any) -> float | str | np.ndarray:
    if is_list(value):
        return np.array(_RATES.validate_python(value))
    return (_TEXT if isinstance(value, str | os.PathLike) else _RATE).validate_python(value)


def _mv(value: Any) -> float | np.ndarray:
    return np.array(_VOLTAGES.validate_python(value)) if is_list(value) else _VOLTAGE.validate_python(value)


class SyntheticSize(Table):
    neurons: Unsigned | None = None
    edges: Unsigned | None = None
    seed: Unsigned | None = None


class ConnectomeTable(Table):
    neurons: Text | None = None
    edges: Text | None = None
    synthetic: SyntheticSize | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model_fields_set not in ({"neurons", "edges"}, {"synthetic"}):
            raise ValueError("needs the files neurons and edges, or else synthetic. Give one of the two.")
        return self


class TimeSpan(Table):
    start_ms: Time = 0
    stop_ms: Time | None = None


class Pulses(TimeSpan):
    pulse_ms: Time | None = None
    period_ms: Time | None = None

    @model_validator(mode="after")
    def _check_pulses(self) -> Self:
        if (self.pulse_ms is None) != (self.period_ms is None):
            raise ValueError("has only one of pulse_ms and period_ms. Give both; for one pulse, use stop_ms.")
        return self


class StimulusTable(Pulses):
    cells: Cells = []
    hz: Annotated[float | str | np.ndarray | None, PlainValidator(_hz)] = None
    mv: Annotated[float | np.ndarray | None, PlainValidator(_mv)] = None
    bin_ms: Time | None = None
    rates: Text | None = None
    events: Text | None = None
    name: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("hz", "mv", "rates", "events")
        amount = self.hz if self.mv is None else self.mv
        if amount is not None and not self.cells:
            raise ValueError("lacks the key cells. Add it.")
        in_file = {*Pulses.model_fields, "bin_ms"} | ({"cells"} if amount is None else set())
        if isinstance(amount, str | None) and (unused := in_file & self.model_fields_set):
            raise ValueError(f"takes {min(unused)} from its file. Remove the key.")
        if isinstance(amount, np.ndarray) != (self.bin_ms is not None):
            unit, noun = ("hz", "rate") if self.mv is None else ("mv", "current")
            raise ValueError(
                f"needs both a list as {unit} and bin_ms for a {noun} over time. Give both, or one {noun}."
            )
        return self


class SilenceTable(TimeSpan):
    cells: Cells


class ReadoutTable(TimeSpan):
    cells: Cells
    name: Text | None = None
    by: Many[Text] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name and self.by is not None:
            raise ValueError("has a name and is split with by, which names its parts. Remove one of them.")
        return self

    @property
    def window(self) -> tuple[float, float | None]:
        return float(self.start_ms), self.stop_ms


class CellEdit(Table):
    cells: Cells
    sign: Sign | None = None
    output_gain: Gain | None = None
    input_gain: Gain | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model_fields_set == {"cells"}:
            raise ValueError("changes nothing. Add sign, output_gain or input_gain.")
        return self


class EdgeEdit(Table):
    pre: Cells
    post: Cells
    synapses: Synapses | None = None
    gain: Gain | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("synapses", "gain")
        return self


def _by_transmitter(given: dict[str, int]) -> dict[str, int]:
    signs, spellings = dict[str, int](), {**TRANSMITTERS, "missing": "missing"}
    for name, sign in given.items():
        if (transmitter := spellings.get(name.casefold())) is None:
            choices = nearest(name[:80], [*SIGNS, "missing"], 1) or [*SIGNS, "missing"]
            raise ValueError(f"has no key {name!r:.80}. Did you mean {' or '.join(choices)}?")
        if transmitter in signs:
            raise ValueError(f"gives {transmitter} twice. Keep one.")
        signs[transmitter] = sign
    return signs


class EditsTable(Table):
    gain: Gain = 1.0
    min_synapses: Synapses | None = None
    sign_draw: Unsigned = 0
    signs: Annotated[dict[str, Sign], AfterValidator(_by_transmitter)] = {}
    cells: Annotated[list[CellEdit], list_of_at_most(MAX_EDITS)] = []
    edges: Annotated[list[EdgeEdit], list_of_at_most(MAX_EDITS)] = []


class IgnitionTable(Table):
    test: Literal["suspects", "all", "none"] = "suspects"  # `screens.design` says what sets these apart.
    after_ms: Time | None = None


class ScreenTable(Pulses):
    action: Literal["silence", "activate"]
    candidates: Annotated[
        list[Cells] | None,
        Field(fail_fast=True),
        list_of_at_most(MAX_CANDIDATE_ENTRIES),
        BeforeValidator(lambda value: value if is_mixed_list(value) else [value]),
    ] = None
    by: Many[Text] = ["id"]
    exclude: Cells = []
    most_active: Annotated[Whole, Field(ge=1, lt=2**31), BUILTIN] | None = None
    rates_hz: Annotated[Many[Rate], AfterValidator(_distinct)] = []
    mv: Voltage | None = None
    stimulus: Text | None = None
    gains: Gains = []
    latencies: Switch = False
    matched: Nulls = 0
    shuffles: Nulls = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.candidates is None and self.most_active is None:
            raise ValueError("has no candidates. Add candidates, most_active or both.")
        if self.action == "activate" and not self.rates_hz and self.mv is None:
            raise ValueError("activates its candidates, but at no rate. Add rates_hz = [100], or mv = 20.")
        if self.rates_hz and self.mv is not None:
            raise ValueError("has both rates_hz and mv. Keep one.")
        if self.action == "silence" and (unused := {"mv", "pulse_ms"} & self.model_fields_set):
            raise ValueError(f"has {min(unused)}, which only serves to activate. Remove it.")
        if self.stimulus and (self.action == "activate" or not self.rates_hz):
            raise ValueError("has a stimulus, which only serves rates_hz in a silencing screen. Remove it.")
        return self


def _connectome(value: Any) -> Any:
    if isinstance(value, Connectome):
        return value
    return (
        ConnectomeTable.model_validate(value) if isinstance(value, Mapping) else _TEXT.validate_python(value)
    )


def _without_top_level_keys(value: Any) -> Any:
    for key in value if isinstance(value, Mapping) else ():
        reject_top_level(key)
    return value


def _as_table(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {"cells": value}


def _stimulus(value: Any) -> Any:
    return value if isinstance(value, Stimulus | Light) else StimulusTable.model_validate(value)


def _graded(value: Any) -> Any:
    return value if isinstance(value, Graded) else GradedTable.model_validate(value)


def _light(value: Any) -> Any:
    return value if isinstance(value, Light) else LightTable.model_validate(value)


def _silence(value: Any) -> Any:
    return value if isinstance(value, Silence) else SilenceTable.model_validate(_as_table(value))


def _ids_as_one_entry(value: Any) -> Any:
    only_ids = is_list(value) and len(value) and all(isinstance(item, int | np.integer) for item in value)
    return [value] if only_ids else value


def _axes(value: Any, prefix: str = "", depth: int = 0) -> dict[str, list[Any]]:
    """The values of each dotted key. TOML nests a key that is written without quotes."""
    if not isinstance(value, Mapping) or not value or depth > MAX_KEY_PARTS:
        example = '{"stimuli.sugar.hz": [10, 100]}'
        raise ValueError(f"has {value!r:.80}. Give lists of values by key, as in {example}.")
    axes: dict[str, list[Any]] = {}
    for part, values in value.items():
        if not prefix and not is_list(values) and not isinstance(values, Mapping):
            reject_top_level(part)
        key = f"{prefix}{part}"
        if isinstance(values, Mapping):
            found = _axes(values, f"{key}.", depth + 1)
        elif is_list(values) and 0 < len(values) <= MAX_ENTRIES:
            found = {key: list(values)}
        else:
            raise ValueError(f"has {key:.80} = {values!r:.80}. Give a list of 1 to {MAX_ENTRIES:,} values.")
        if twice := found.keys() & axes.keys():
            raise ValueError(f"has {min(twice):.80} twice. Keep one.")
        axes |= found
    return axes


Axes = Annotated[dict[str, list[Any]], PlainValidator(_axes)]


class Config(Table):
    connectome: Annotated[Any, PlainValidator(_connectome)]  # a Connectome, a path or a ConnectomeTable
    transmitters: Literal["best", "labelled"] | None = None
    # `Request` checks these five, as it does for `simulate`.
    model: Any = None
    duration_ms: Any = 1000
    trials: Any = 1
    seed: Any = 0
    parameters: Annotated[Any, BeforeValidator(_without_top_level_keys)] = None
    groups: Annotated[dict[str, Cells], BeforeValidator(_without_top_level_keys)] = {}
    stimuli: Many[Annotated[Any, PlainValidator(_stimulus)]] = []
    silence: Annotated[
        Many[Annotated[Any, PlainValidator(_silence)]], BeforeValidator(_ids_as_one_entry)
    ] = []
    graded: Annotated[Any, PlainValidator(_graded)] = None
    light: Many[Annotated[Any, PlainValidator(_light)]] = []
    readouts: Many[Annotated[ReadoutTable, BeforeValidator(_as_table)]] = []
    edits: EditsTable = EditsTable()
    ignition: IgnitionTable = IgnitionTable()
    screen: ScreenTable | None = None
    sweep: Axes | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (
            isinstance(self.model, str) and ":" in self.model
        ):  # A model's file is run once it is needed.
            # Until the connectome is loaded its model is unknown, and shiu is stable with any parameters.
            self.request(self.chosen_model("shiu", Path())).ignition_window(self.ignition.after_ms)
        return self

    def chosen_model(self, default: str, folder: Path) -> Any:
        """This runs the file, if the model is written as FILE.py:CLASS."""
        model = default if self.model is None else self.model
        return choice.named(model, folder) if isinstance(model, str) else model

    def request(self, model: Any) -> Request:
        """Without the stimuli."""
        return Request.checked(
            (), self.duration_ms, model, self.parameters, self.trials, self.seed, record="counts"
        )
