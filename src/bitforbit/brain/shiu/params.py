"""Converts the original program's `params` dict to the simulator's arguments."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import MAX_TRIALS
from bitforbit.brain.shiu.units import in_si
from bitforbit.core.errors import Error, nearest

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
default_params = dict(_PUBLISHED)
"""The published parameters, as plain numbers in seconds, volts and hertz. Scripts may edit it in place.

| Key | Default | Meaning |
|---|--:|---|
| `t_run`, `n_run` | 1, 30 | Length of a trial; number of trials |
| `v_0`, `v_rst`, `v_th` | -0.052, -0.052, -0.045 | Resting, reset and threshold potential |
| `t_mbr`, `tau` | 0.02, 0.005 | Membrane and synaptic time constant |
| `t_rfc`, `t_dly` | 0.0022, 0.0018 | Refractory period; synaptic delay |
| `w_syn` | 0.000275 | Weight of one synapse |
| `r_poi`, `r_poi2` | 150, 0 | Input rates of `neu_exc` and `neu_exc2` |
| `f_poi` | 250 | An input event raises the potential by `f_poi * w_syn` |
| `eqs`, `eq_th`, `eq_rst` | as published | The equations. Only their spacing and comments may differ |
"""

# The simulator's name, the unit, and the size from which a plain number must have been meant in ms or mV.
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
ORIGINAL_NAMES = {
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
    """Check and convert `params`. Keys that are left out have their published values."""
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
        ours: _in_milli(in_si(params[name], name, unit, implausible))
        for name, (ours, unit, implausible) in _NEURON.items()
    }
    kick, t_run = in_si(params["f_poi"], "f_poi", ""), duration_s(params["t_run"])
    try:
        parameters = Parameters(dt_ms=_in_milli(STEP_S), kick_synapses=kick, **neuron)
        parameters.steps(_in_milli(t_run), "duration_ms")
    except Error as error:
        message = str(error).replace(", or change dt_ms", "")
        raise Error(re.sub(r"\w+", lambda word: ORIGINAL_NAMES.get(word[0], word[0]), message)) from None
    rates = (_rate(params[name], name) for name in ("r_poi", "r_poi2"))
    return Settings(parameters, _in_milli(t_run), trial_count(params["n_run"]), *rates)


def duration_s(t_run: Any) -> float:
    if (seconds := in_si(t_run, "t_run", "seconds")) < STEP_S / 2:
        raise Error(f"t_run is {seconds:g} s. Give at least one step, {STEP_S:g} s.")
    return seconds


def trial_count(n_run: Any) -> int:
    if not 1 <= (count := in_si(n_run, "n_run", "")) <= MAX_TRIALS or count % 1:
        raise Error(f"n_run is {n_run}. Give a whole number of trials, 1 or more.")
    return int(count)


def _rate(value: Any, name: str) -> float:
    if not 0 <= (hz := _rounded(in_si(value, name, "hertz"))) <= 1 / STEP_S:
        raise Error(f"{name} is {hz:g} Hz. Give 0 to {1 / STEP_S:,.0f} Hz, which is one event a step.")
    return hz


def _rounded(value: float) -> float:
    """Round to 15 digits, so that -52 * mV and -0.052 both give the spikes of -52.0 mV."""
    return float(f"{value:.15g}")


def _in_milli(value: float) -> float:
    return _rounded(1000 * value)


def _statements(text: str) -> list[list[str]]:
    """The tokens of each statement, sorted: the order of the published statements does not matter."""
    lines = re.split(r"[;\n]", re.sub("#.*", "", text))
    return sorted(words for line in lines if (words := re.findall(r"\w+|\S", line)))
