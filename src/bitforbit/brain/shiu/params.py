"""From the original's dict of Brian2 quantities, or of numbers in SI units, to the simulator's arguments."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import MAX_TRIALS
from bitforbit.core.errors import Error, finite_number, nearest

STEP_S = 1e-4  # Brian2's default, which the original keeps.

_PUBLISHED: dict[str, Any] = {
    "t_run": 1.0,
    "n_run": 30,
    "v_0": -52e-3,
    "v_rst": -52e-3,
    "v_th": -45e-3,
    "t_mbr": 20e-3,
    "tau": 5e-3,
    "t_rfc": 2.2e-3,
    "t_dly": 1.8e-3,
    "w_syn": 0.275e-3,
    "r_poi": 150.0,
    "r_poi2": 0.0,
    "f_poi": 250,
    "eqs": (
        "dv/dt = (v_0 - v + g) / t_mbr : volt (unless refractory)\n"
        "dg/dt = -g / tau : volt (unless refractory)\n"
        "rfc : second\n"
    ),
    "eq_th": "v > v_th",
    "eq_rst": "v = v_rst; w = 0; g = 0 * mV",
}
default_params = dict(_PUBLISHED)  # Scripts edit it in place.

_POWERS = {  # of metre, kilogram, second, ampere, kelvin, mole and candela
    "seconds": (0, 0, 1, 0, 0, 0, 0),
    "hertz": (0, 0, -1, 0, 0, 0, 0),
    "volts": (2, 1, -3, -1, 0, 0, 0),
    "": (0, 0, 0, 0, 0, 0, 0),
}

# Our name, the unit, and the size from which a plain number was surely meant in ms or mV.
_NEURON = {
    "v_0": ("rest_mv", "volts", 1),
    "v_rst": ("reset_mv", "volts", 1),
    "v_th": ("threshold_mv", "volts", 1),
    "w_syn": ("synapse_mv", "volts", 0.05),
    "t_mbr": ("tau_membrane_ms", "seconds", 1),
    "tau": ("tau_synapse_ms", "seconds", 1),
    "t_rfc": ("refractory_ms", "seconds", 0.5),
    "t_dly": ("delay_ms", "seconds", 0.1),
}
_THEIR_NAMES = {
    "duration_ms": "t_run in ms",
    "kick_synapses": "f_poi",
    **{
        ours: f"{theirs} in {'mV' if unit == 'volts' else 'ms'}"
        for theirs, (ours, unit, _) in _NEURON.items()
    },
}


class Settings(NamedTuple):
    parameters: Parameters
    duration_ms: float
    trials: int
    hz: float  # of neu_exc
    hz2: float  # of neu_exc2


def settings_of(params: Mapping[str, Any]) -> Settings:
    """Keys that are left out have their published values."""
    if not isinstance(params, Mapping):
        raise Error(f"params is {params!r:.60}. Give a dict, such as a copy of default_params.")
    for name in params:
        if name not in _PUBLISHED:
            choices = nearest(str(name), _PUBLISHED, 2) or _PUBLISHED
            raise Error(
                f"params has {name!r}, which the model does not use. Did you mean {' or '.join(choices)}?"
            )
    params = _PUBLISHED | dict(params)
    for name in ("eqs", "eq_th", "eq_rst"):
        if not isinstance(params[name], str) or _statements(params[name]) != _statements(_PUBLISHED[name]):
            raise Error(
                f"params[{name!r}] is {params[name]!r}, but only the published equations can be simulated: "
                f"{_PUBLISHED[name]!r}. Restore them and change the numbers, or run this model in Brian2."
            )
    neuron = {
        ours: _thousandths(in_si(params[name], name, unit, too_large))
        for name, (ours, unit, too_large) in _NEURON.items()
    }
    kick, t_run = in_si(params["f_poi"], "f_poi", ""), duration_s(params["t_run"])
    try:
        parameters = Parameters(dt_ms=_thousandths(STEP_S), kick_synapses=kick, **neuron)
        parameters.steps(_thousandths(t_run), "duration_ms")
    except Error as error:
        message = str(error).replace(", or change dt_ms", "")
        raise Error(re.sub(r"\w+", lambda word: _THEIR_NAMES.get(word[0], word[0]), message)) from None
    rates = (_rate(params[name], name) for name in ("r_poi", "r_poi2"))
    return Settings(parameters, _thousandths(t_run), trial_count(params["n_run"]), *rates)


def in_si(value: Any, name: str, unit: str, too_large: float = math.inf) -> float:
    """A Brian2 quantity is an array in SI units that knows its dimensions, so Brian2 need not be imported."""
    is_quantity = hasattr(getattr(value, "dim", None), "get_dimension")
    wanted = f"a Brian2 quantity in {unit}, or a plain number of {unit}" if unit else "a plain number"
    if is_quantity:
        powers = tuple(map(value.dim.get_dimension, ("m", "kg", "s", "A", "K", "mol", "cd")))
        if powers != _POWERS[unit]:
            raise Error(f"{name} is {value}, which has the wrong unit. Give {wanted}.")
    # Other libraries' quantities are arrays too, but not in SI units.
    plain = np.asarray(value)[()] if is_quantity or type(value) is np.ndarray else value
    if isinstance(plain, bool) or not isinstance(plain, numbers.Real):
        raise Error(f"{name} is {value!r:.60}. Give one value: {wanted}.")
    size = finite_number(float(plain), name)
    if not is_quantity and abs(size) >= too_large:
        small = "mV" if unit == "volts" else "ms"
        raise Error(
            f"{name} is {size:g}, and a plain number means {unit}. For {size:g} {small}, give "
            f"{size / 1000:g}. If you do mean {size:g} {unit}, give a Brian2 quantity."
        )
    return size


def duration_s(t_run: Any) -> float:
    if (seconds := in_si(t_run, "t_run", "seconds")) < STEP_S / 2:
        raise Error(f"t_run is {seconds:g} s. Give at least one step, {STEP_S:g} s.")
    return seconds


def trial_count(n_run: Any) -> int:
    if not 1 <= (count := in_si(n_run, "n_run", "")) <= MAX_TRIALS or count % 1:
        raise Error(f"n_run is {n_run}. Give a whole number of trials, 1 or more.")
    return int(count)


def _rate(value: Any, name: str) -> float:
    if not 0 <= (hz := _tidy(in_si(value, name, "hertz"))) <= 1 / STEP_S:
        raise Error(f"{name} is {hz:g} Hz. Give 0 to {1 / STEP_S:,.0f} Hz, which is one event a step.")
    return hz


def _tidy(value: float) -> float:
    """Without the last bit's noise, so that -52 * mV and -0.052 both give the spikes of -52.0 mV."""
    return float(f"{value:.15g}")


def _thousandths(value: float) -> float:
    return _tidy(1000 * value)


def _statements(text: str) -> list[list[str]]:
    """The words and signs of each statement. None of the published ones depends on another's place."""
    lines = re.split(r"[;\n]", re.sub("#.*", "", text))
    return sorted(words for line in lines if (words := re.findall(r"\w+|\S", line)))
