"""A request's stimuli as the tables that kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Events, Poisson, Silence
from bitforbit.core import lanes, rng
from bitforbit.core.errors import Error
from bitforbit.core.lanes import Expr, where

MAX_RATES = 1 << 27
_FOREVER = 2**31 - 1  # A trial may go on past its end, in the test for ignition.


def _draw(events: Expr, words: Sequence[Expr], limit: Expr, bits: Sequence[Expr]) -> Expr:
    """Add the events that four random words give. `bits` are their steps' bits, or 0 for unwanted steps."""
    for word, bit in zip(words, bits, strict=True):
        events = where(word.astype(np.int64) < limit, events | bit, events)
    return events


DRAW = lanes.trace(_draw, events=np.uint32, words=(np.uint32, 4), limit=np.int64, bits=(np.uint32, 4))


class Drive(NamedTuple):
    """A driven cell's place in `cells` is its number here. Time is cut wherever any rate changes."""

    cells: np.ndarray  # [driven] int32, ascending
    id_low: np.ndarray  # [driven] uint32, the counter of the cell's random numbers
    id_high: np.ndarray
    columns: np.ndarray  # [driven] int32; cells that always have the same rate share a column
    stops: np.ndarray  # [segment] int64, the step after its last
    limits: np.ndarray  # [segment, column] int64; a random word below it is an event
    events: np.ndarray  # int64, ascending: driven << 32 | step


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *arrays])


def drive_of(cns: Connectome, request: Request) -> Drive:
    random = [(each, cns.indices(each.ids)) for each in request.stimuli if isinstance(each, Poisson)]
    timed = [(each, cns.indices(each.ids)) for each in request.stimuli if isinstance(each, Events)]
    cells = np.unique(_joined([indices for _, indices in random + timed]))
    random = [(each, np.searchsorted(cells, indices)) for each, indices in random]

    columns, stops, hz = _rates(request, random, cells.size)
    chance = hz * (request.parameters.dt_ms / 1000)
    if chance.size and chance.max() > 1 + 1e-12:
        segment, column = np.unravel_index(chance.argmax(), chance.shape)
        raise Error(
            f"Cell {cns.ids[cells[columns == column][0]]} gets {hz[segment, column]:,.10g} Hz in all, which "
            f"is more than one event a step. Give it at most {1000 / request.parameters.dt_ms:,.10g} Hz, or "
            "shorten dt_ms."
        )
    limits = np.floor(np.minimum(chance, 1) * 2**32).astype(np.int64)

    events = [
        (np.searchsorted(cells, indices) << 32 | each.steps)[each.steps < request.steps]
        for each, indices in timed
    ]
    low, high = rng.halves(cns.ids[cells])
    return Drive(cells.astype(np.int32), low, high, columns, stops, limits, np.sort(_joined(events)))


def _rates(
    request: Request, random: list[tuple[Poisson, np.ndarray]], driven: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each driven cell's column, the segments' stops, and the summed rates as [segment, column]."""
    columns = np.zeros(driven, np.int64)
    for stimulus, places in random:
        share = np.bincount(places, minlength=driven)
        if stimulus.table.shape[1] > 1:
            share[places] = places + 1
        columns = np.unique(columns << 32 | share, return_inverse=True)[1]
    leaders = np.unique(columns, return_index=True)[1]

    spans = [request.span(stimulus) for stimulus, _ in random]
    changes = [np.append(np.arange(span.start, span.stop, span.step), span.stop) for span in spans if span]
    bounds = np.unique(_joined([np.array([0, _FOREVER]), *changes]))
    if (bounds.size - 1) * leaders.size > MAX_RATES:
        raise Error(
            f"The stimuli give {leaders.size:,} cells a rate of their own in {bounds.size - 1:,} stretches "
            f"of time, and the limit is {MAX_RATES:,} rates. Use longer bins, or share time courses."
        )

    hz = np.zeros((bounds.size - 1, leaders.size))
    for (stimulus, places), span in zip(random, spans, strict=True):
        first, last = np.searchsorted(bounds[:-1], [span.start, span.stop])
        table = np.broadcast_to(stimulus.table, (len(stimulus.table), places.size))
        leading = np.flatnonzero(leaders[columns[places]] == places)
        rates = table[np.ix_((bounds[first:last] - span.start) // span.step, leading)]
        np.add.at(hz[first:last].T, columns[places[leading]], rates.T)
    return columns.astype(np.int32), bounds[1:].copy(), hz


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
                stops.append(cells << 32 | (span.stop if span.stop < request.steps else _FOREVER))
    if not starts:
        return _joined([])
    opens, closes = np.sort(_joined(starts)), np.sort(_joined(stops))
    merged = np.flatnonzero(opens[1:] <= closes[:-1])
    return np.sort(_joined([np.delete(opens, merged + 1), np.delete(closes, merged)]))


def with_muted(silences: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """What `silences_of` would give if these distinct cells were also silent throughout."""
    opens = cells.astype(np.int64) << 32
    others = silences[~np.isin(silences >> 32, cells)] if silences.size else silences
    return np.sort(np.concatenate([others, opens, opens | _FOREVER]))
