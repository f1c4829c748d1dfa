"""The keys of an experiment, in a file and in Python alike. Whatever needs no connectome is checked here.

This module imports pydantic, so others import it only once an experiment is made.
"""

# ruff: noqa: RUF012 (pydantic copies a mutable default for each instance)

import os
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator

from bitforbit.brain.connectome.annotations import SIGNS, TRANSMITTERS
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.validation import (
    BUILTIN,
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
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Silence, Stimulus, whole_numbers
from bitforbit.core.errors import Error, nearest

MAX_NULLS = 10_000
MAX_EDITS = 1000  # of each kind, since each may pass over all edges
MAX_CANDIDATE_ENTRIES = 1 << 20
MAX_RATE_BINS = 1 << 24


def _is_mixed_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and not all(type(item) is int for item in value)


def _cells(value: Any) -> list[str | np.ndarray]:
    """Group names, selections, files and ids, which stand for all their cells together."""
    if isinstance(value, str | os.PathLike) and os.fsdecode(value).strip():
        return [os.fsdecode(value)]
    if isinstance(value, Mapping | bool | str) or (is_list(value) and not len(value)):
        raise ValueError(
            f'is {value!r:.80}. Give a group\'s name, a selection such as "type=DNa02", ids or a file of ids.'
        )
    if _is_mixed_list(value):
        if any(isinstance(item, list | tuple) and any(map(is_list, item)) for item in value):
            raise ValueError("has lists within lists. Give a list that is less deeply nested.")
        return [part for item in value for part in _cells(item)]
    try:
        return [whole_numbers(value, "")]
    except Error as error:
        raise ValueError(str(error).lstrip()) from None


def _distinct(values: list[float]) -> list[float]:
    if not values or len(set(values)) < len(values):
        raise ValueError(f"is {values!r:.80}. Give one or more numbers, each once.")
    return values


Cells = Annotated[list[str | np.ndarray], PlainValidator(_cells)]
Gain = Annotated[Real, Field(le=1000), BUILTIN, UNSIGNED_ZERO]
Gains = Annotated[Many[Gain], AfterValidator(_distinct)]
Time = Annotated[Real, Field(le=1e12), BUILTIN, UNSIGNED_ZERO]
Rate = Annotated[Real, Field(le=1e12), BUILTIN, UNSIGNED_ZERO]
Sign = Annotated[Whole, Field(ge=-1, le=1), BUILTIN]
Synapses = Annotated[Whole, Field(ge=0, lt=2**31), BUILTIN]
Nulls = Annotated[Whole, Field(ge=0, le=MAX_NULLS), BUILTIN]
Unsigned = Annotated[Whole, Field(ge=0, lt=2**64), BUILTIN]

_TEXT, _RATE = TypeAdapter[str](Text), TypeAdapter[float](Rate)
_RATES = TypeAdapter[list[float]](
    Annotated[list[Rate], Field(fail_fast=True), list_of_at_most(MAX_RATE_BINS)]
)


def _hz(value: Any) -> float | str | np.ndarray:
    if is_list(value):
        return np.array(_RATES.validate_python(value))
    return (_TEXT if isinstance(value, str | os.PathLike) else _RATE).validate_python(value)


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


class StimulusTable(TimeSpan):
    cells: Cells = []
    hz: Annotated[float | str | np.ndarray | None, PlainValidator(_hz)] = None
    bin_ms: Time | None = None
    rates: Text | None = None
    events: Text | None = None
    name: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one_of("hz", "rates", "events")
        if self.hz is not None and not self.cells:
            raise ValueError("lacks the key cells. Add it.")
        in_file = {"start_ms", "stop_ms", "bin_ms"} | ({"cells"} if self.hz is None else set())
        if isinstance(self.hz, str | None) and (unused := in_file & self.model_fields_set):
            raise ValueError(f"takes {min(unused)} from its file. Remove the key.")
        if isinstance(self.hz, np.ndarray) != (self.bin_ms is not None):
            raise ValueError(
                "needs both a list as hz and bin_ms for a rate over time. Give both, or one rate."
            )
        return self


class SilenceTable(TimeSpan):
    cells: Cells


class ReadoutTable(Table):
    cells: Cells
    name: Text | None = None
    by: Many[Text] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name and self.by is not None:
            raise ValueError("has a name and is split with by, which names its parts. Remove one of them.")
        return self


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
    signs: Annotated[dict[str, Sign], AfterValidator(_by_transmitter)] = {}
    cells: Annotated[list[CellEdit], list_of_at_most(MAX_EDITS)] = []
    edges: Annotated[list[EdgeEdit], list_of_at_most(MAX_EDITS)] = []


class IgnitionTable(Table):
    test: Literal["suspects", "all", "none"] = "suspects"  # `screens.design` says what sets these apart.
    after_ms: Time | None = None


class ScreenTable(TimeSpan):
    action: Literal["silence", "activate"]
    candidates: Annotated[
        list[Cells] | None,
        Field(fail_fast=True),
        list_of_at_most(MAX_CANDIDATE_ENTRIES),
        BeforeValidator(lambda value: value if _is_mixed_list(value) else [value]),
    ] = None
    by: Many[Text] = ["id"]
    exclude: Cells = []
    most_active: Annotated[Whole, Field(ge=1, lt=2**31), BUILTIN] | None = None
    rates_hz: Annotated[Many[Rate], AfterValidator(_distinct)] = []
    stimulus: Text | None = None
    gains: Gains = []
    latencies: Switch = False
    matched: Nulls = 0
    shuffles: Nulls = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.candidates is None and self.most_active is None:
            raise ValueError("has no candidates. Add candidates, most_active or both.")
        if self.action == "activate" and not self.rates_hz:
            raise ValueError("activates its candidates, but at no rate. Add rates_hz = [100].")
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
    return value if isinstance(value, Stimulus) else StimulusTable.model_validate(value)


def _silence(value: Any) -> Any:
    return value if isinstance(value, Silence) else SilenceTable.model_validate(_as_table(value))


def _ids_as_one_entry(value: Any) -> Any:
    only_ids = is_list(value) and len(value) and all(isinstance(item, int | np.integer) for item in value)
    return [value] if only_ids else value


class Config(Table):
    connectome: Annotated[Any, PlainValidator(_connectome)]  # a Connectome, a path or a ConnectomeTable
    transmitters: Literal["best", "labelled"] | None = None
    # `Request` checks these five, as it does for `simulate`.
    model: Any = None
    duration_ms: Any = 1000
    trials: Any = 1
    seed: Any = 0
    parameters: Annotated[Any, BeforeValidator(_without_top_level_keys), AfterValidator(Parameters.of)] = None
    groups: Annotated[dict[str, Cells], BeforeValidator(_without_top_level_keys)] = {}
    stimuli: Many[Annotated[Any, PlainValidator(_stimulus)]] = []
    silence: Annotated[
        Many[Annotated[Any, PlainValidator(_silence)]], BeforeValidator(_ids_as_one_entry)
    ] = []
    readouts: Many[Annotated[ReadoutTable, BeforeValidator(_as_table)]] = []
    edits: EditsTable = EditsTable()
    ignition: IgnitionTable = IgnitionTable()
    screen: ScreenTable | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        # Until the connectome is loaded its model is unknown, and shiu is stable with any parameters.
        self.request((), "shiu").ignition_window(self.ignition.after_ms)
        return self

    def request(self, stimuli: Collection[Stimulus], default_model: str) -> Request:
        model = default_model if self.model is None else self.model
        return Request.checked(
            stimuli, self.duration_ms, model, self.parameters, self.trials, self.seed, record="counts"
        )
