"""A request's stimuli as the tables that kernels read."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence, distinct
from bitforbit.core import lanes, rng
from bitforbit.core.errors import Error
from bitforbit.core.lanes import Expr, where

S = TypeVar("S", bound=Poisson | Current | Events)
Courses = Sequence[tuple[Poisson | Current, np.ndarray | None]]  # as `_located` gives them

MAX_RATES = 1 << 27
_FOREVER = 2**31 - 1  # A trial may go on past its end, in the test for ignition.


def _draw(events: Expr, words: Sequence[Expr], limit: Expr, bits: Sequence[Expr]) -> Expr:
    """Add the events that four random words give. `bits` are their steps' bits, or 0 for unwanted steps."""
    for word, bit in zip(words, bits, strict=True):
        events = where(word.astype(np.int64) < limit, events | bit, events)
    return events


DRAW = lanes.trace(_draw, events=np.uint32, words=(np.uint32, 4), limit=np.int64, bits=(np.uint32, 4))


class Drive(NamedTuple):
    """The input of the driven cells. Time is cut into segments wherever any rate changes."""

    cells: np.ndarray  # [driven] int32, ascending
    id_low: np.ndarray  # [driven] uint32, the counter of the cell's random numbers
    id_high: np.ndarray
    columns: np.ndarray  # [driven] int32; cells that always have the same rate share a column
    stops: np.ndarray  # [segment] int64, the step after its last
    limits: np.ndarray  # [segment, column] int64; a random word below it is an event
    events: np.ndarray  # int64, ascending: index among the driven << 32 | step


class Currents(NamedTuple):
    """The injected currents, in segments and columns as `Drive` has its rates."""

    cells: np.ndarray  # [injected] int32, ascending
    columns: np.ndarray  # [injected] int32, from 1
    stops: np.ndarray  # [segment] int64
    table: np.ndarray  # [segment, column] in the model's type. Column 0 is all 0, for the other cells.


def _concatenated(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *arrays])


def _located(cns: Connectome, stimuli: Sequence[S]) -> tuple[np.ndarray, list[tuple[S, np.ndarray | None]]]:
    """The ascending cells that the stimuli name, and each stimulus with its cells' places among those.

    None stands for all of them in order, which spares many passes over a whole brain's.
    """
    indices = [cns.indices(stimulus.ids) for stimulus in stimuli]
    cells = distinct(indices[0] if len(indices) == 1 else _concatenated(indices))
    if indices and cells is indices[0]:
        return cells, [(stimuli[0], None)]
    places = np.empty(cns.n_neurons, np.int64)
    places[cells] = np.arange(cells.size)
    return cells, [(stimulus, places.take(own)) for stimulus, own in zip(stimuli, indices, strict=True)]


def drive_of(cns: Connectome, request: Request) -> Drive:
    cells, located = _located(cns, [each for each in request.stimuli if isinstance(each, Poisson | Events)])
    poisson = [(stimulus, places) for stimulus, places in located if isinstance(stimulus, Poisson)]
    columns, stops, hz = _summed(request, poisson, cells.size, "rate")
    probability = hz * (request.parameters.dt_ms / 1000)
    if probability.size and probability.max() > 1 + 1e-12:
        segment, column = np.unravel_index(probability.argmax(), probability.shape)
        raise Error(
            f"Cell {cns.ids[cells[columns == column][0]]} gets {hz[segment, column]:,.10g} Hz in all, which "
            f"is more than one event a step. Give it at most {1000 / request.parameters.dt_ms:,.10g} Hz, or "
            "shorten dt_ms."
        )
    limits = np.floor(np.minimum(probability, 1) * 2**32).astype(np.int64)

    events = [
        ((np.arange(cells.size) if places is None else places) << 32 | stimulus.steps)[
            stimulus.steps < request.steps
        ]
        for stimulus, places in located
        if isinstance(stimulus, Events)
    ]
    low, high = rng.halves(cns.ids if cells.size == cns.n_neurons else cns.ids.take(cells))
    return Drive(cells.astype(np.int32), low, high, columns, stops, limits, np.sort(_concatenated(events)))


def currents_of(cns: Connectome, request: Request, dtype: np.dtype) -> Currents:
    given = [stimulus for stimulus in request.stimuli if isinstance(stimulus, Current)]
    if not given:
        return Currents(
            np.zeros(0, np.int32), np.zeros(0, np.int32), np.array([_FOREVER]), np.zeros((1, 1), dtype)
        )
    cells, located = _located(cns, given)
    columns, stops, mv = _summed(request, located, cells.size, "current")
    table = np.zeros((len(mv), 1 + mv.shape[1]), dtype)
    table[:, 1:] = mv
    return Currents(cells.astype(np.int32), columns + 1, stops, table)


def _changes(span: range, pulses: range, length: int) -> np.ndarray:
    """The steps on which a stimulus begins, ends, or begins a bin, or on which a pulse does."""
    starts = np.arange(pulses.start, pulses.stop, pulses.step)
    ends = np.minimum(starts + length, span.stop)
    return np.concatenate([np.arange(span.start, span.stop, span.step), starts, ends, [span.stop]])


def _columns(courses: Courses, driven: int) -> tuple[np.ndarray, np.ndarray]:
    """Each driven cell's column, and a cell of each column. Cells that are treated alike share one."""
    columns, representatives = np.zeros(driven, np.int32), np.zeros(min(driven, 1), np.int32)
    for stimulus, driven_indices in courses:
        if driven_indices is None:
            own = np.arange(driven, dtype=np.int32) if stimulus.table.shape[1] > 1 else None
            return (columns, representatives) if own is None else (own, own)
        signature = np.bincount(driven_indices, minlength=driven)
        if stimulus.table.shape[1] > 1:
            signature[driven_indices] = driven_indices + 1
        if driven and signature.min() < signature.max():
            columns, keys = pd.factorize(signature << 32 | columns)
            representatives = np.empty(keys.size, np.int64)
            representatives[columns] = np.arange(driven)
    return columns, representatives


def _summed(
    request: Request, courses: Courses, driven: int, noun: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each driven cell's column, the segments' stops, and the summed amounts as [segment, column]."""
    columns, representatives = _columns(courses, driven)
    times = [(request.span(stimulus), *request.pulses(stimulus)) for stimulus, _ in courses]
    changes = [_changes(span, pulses, length) for span, pulses, length in times if span]
    bounds = np.unique(_concatenated([np.array([0, _FOREVER]), *changes]))
    if (bounds.size - 1) * representatives.size > MAX_RATES:
        raise Error(
            f"The stimuli give {representatives.size:,} cells a {noun} of their own in {bounds.size - 1:,} "
            f"segments of time, and the limit is {MAX_RATES:,} {noun}s. "
            "Use longer bins, or share time courses."
        )

    sums = np.zeros((bounds.size - 1, representatives.size))
    for (stimulus, driven_indices), (span, pulses, length) in zip(courses, times, strict=True):
        first, last = np.searchsorted(bounds[:-1], [span.start, span.stop])
        table = np.broadcast_to(stimulus.table, (len(stimulus.table), stimulus.ids.size))
        chosen = targets = representatives
        if driven_indices is not None:
            chosen = np.flatnonzero(representatives[columns[driven_indices]] == driven_indices)
            targets = columns[driven_indices[chosen]]
        since = bounds[first:last] - span.start
        amounts = table[np.ix_(since // span.step, chosen)]
        amounts[since % pulses.step >= length] = 0
        np.add.at(sums[first:last].T, targets, amounts.T)
    return columns.astype(np.int32, copy=False), bounds[1:].copy(), sums


def silences_of(cns: Connectome, request: Request) -> np.ndarray:
    """Where silence starts and stops, as ascending keys `cell << 32 | step`.

    A spike is silenced if an odd number of keys are at or below its own.
    """
    starts, stops = [], []
    for stimulus in request.stimuli:
        if isinstance(stimulus, Silence):
            cells = cns.indices(stimulus.ids).astype(np.int64)
            if span := request.span(stimulus):
                starts.append(cells << 32 | span.start)
                ends_in_time = request._are_graded(stimulus.ids) | (span.stop < request.steps)
                stops.append(cells << 32 | np.where(ends_in_time, span.stop, _FOREVER))
    if not starts:
        return _concatenated([])
    begins, ends = np.sort(_concatenated(starts)), np.sort(_concatenated(stops))
    merged = np.flatnonzero(begins[1:] <= ends[:-1])
    return np.sort(_concatenated([np.delete(begins, merged + 1), np.delete(ends, merged)]))


def with_silenced(silences: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """What `silences_of` would give if these distinct cells were also silent throughout."""
    begins = cells.astype(np.int64) << 32
    others = silences[~np.isin(silences >> 32, cells)] if silences.size else silences
    return np.sort(np.concatenate([others, begins, begins | _FOREVER]))
