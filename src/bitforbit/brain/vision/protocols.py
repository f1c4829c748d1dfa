"""The stimuli of tests A to D."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.stimuli import Poisson
from bitforbit.brain.vision.layers import LAYERS
from bitforbit.core import pool, rng
from bitforbit.core.errors import Error, finite_number, whole_number

TONIC_HZ, AMPLITUDE_HZ, FLICKER_HZ = 30, 20, 10
MAX_STEPS = 10**6  # Test B holds a rate for each.

# Poisson input never uses this step and trial in Philox's counter, so test D's choice is independent of it.
_CHOICE_STREAM = np.uint32(0xFFFFFFFF)
_SINE_TERMS = 12  # Up to a right angle, the next term is under 1e-20.


@dataclass(frozen=True)
class Settings:
    """All that decides a visual audit's tests, besides the connectome and its populations.

    Attributes:
        model: The neuron model that ran.
        parameters: Those of "malecns" or "shiu". Under other models only its step and delay hold.
        seed: The seed of the input, and of test D's choice of cells.
        duration_ms: The length of each test, in ms.
        hz: The input rate of tests A, C and D, in Hz.
        cap: The most cells of a layer that test D stimulates.
    """

    model: str
    parameters: Parameters
    seed: int
    duration_ms: float
    hz: float
    cap: int
    _request: Request = field(repr=False, compare=False)  # without stimuli

    def _plain(self) -> dict[str, Any]:
        request = self._request
        parameters = request.described_parameters if request.definition else asdict(self.parameters)
        return {name: x for name, x in vars(self).items() if name != "_request"} | {"parameters": parameters}


def settings_of(model: Any, parameters: Any, seed: int, duration_ms: float, hz: float, cap: int) -> Settings:
    """Check the arguments of `visual_audit`."""
    request = Request.checked((), duration_ms, model, parameters, seed=seed)
    dt_ms = request.parameters.dt_ms
    if request.steps > MAX_STEPS:
        raise Error(f"duration_ms is {duration_ms:,.10g}. Give at most {MAX_STEPS * dt_ms:,.10g}.")
    if dt_ms > (longest := 1000 / (TONIC_HZ + AMPLITUDE_HZ)):
        raise Error(f"dt_ms is {dt_ms:g}, too long for the rates of test B. Give at most {longest:g}.")
    if not 0 < finite_number(hz, "hz") <= 1000 / dt_ms:
        raise Error(f"hz is {hz}. Give more than 0 and at most {1000 / dt_ms:,.10g}, one event a step.")
    cap = whole_number(cap, "cap", 1)
    return Settings(
        request.model, request.parameters, request.seed, request.duration_ms, float(hz), cap, request
    )


def stimuli_of(cells: pd.DataFrame, settings: Settings) -> Iterator[tuple[str, Poisson]]:
    """Each test's name and input. A layer without cells has no test."""
    members = {name: cells["id"].to_numpy()[cells["layer"] == name] for name in LAYERS}
    yield "A", Poisson(members["sensory"], settings.hz)
    dt_ms, steps = settings.parameters.dt_ms, settings.parameters.steps(settings.duration_ms, "duration_ms")
    yield "B", Poisson(members["sensory"], flicker_hz(steps, dt_ms), bin_ms=dt_ms)
    for name in "first order", "second order":
        if members[name].size:
            yield f"C {name}", Poisson(members[name], settings.hz)
    for name, ids in members.items():
        if ids.size:
            yield f"D {name}", Poisson(capped(ids, settings.cap, settings.seed), settings.hz)


def capped(ids: np.ndarray, cap: int, seed: int) -> np.ndarray:
    """The `cap` ids with the lowest draws, ascending. A draw depends on the seed and that id alone."""
    low, high, *_ = rng.philox((*rng.halves(ids), _CHOICE_STREAM, _CHOICE_STREAM), rng.halves(seed))
    return np.sort(ids[np.lexsort((ids, low, high))[:cap]])


def flicker_hz(steps: int, dt_ms: float) -> np.ndarray:
    """Test B's rate at the start of each step."""
    with pool.default_float_mode():
        return TONIC_HZ + AMPLITUDE_HZ * _sine_of_turns(np.arange(steps) * dt_ms * FLICKER_HZ / 1000)


def _sine_of_turns(turns: np.ndarray) -> np.ndarray:
    """sin(2 pi turns) by correctly rounded operations only: libraries differ in the last bit."""
    turns = turns - np.rint(turns)
    angle = math.tau * np.where(np.abs(turns) > 0.25, np.copysign(0.5, turns) - turns, turns)
    series = np.ones_like(angle)
    for term in range(_SINE_TERMS - 1, 0, -1):
        series = 1 - series * (angle * angle) / (2 * term * (2 * term + 1))
    return angle * series
