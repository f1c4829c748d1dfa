"""A leaky integrate-and-fire cell with bias, noise, adaptation and depression."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from bitforbit.brain.models.neuron_model import Conventions, NeuronModel
from bitforbit.brain.models.parameters import LARGEST
from bitforbit.brain.models.values import Value, numbers_of, value_of
from bitforbit.core.errors import Error

_RANGES = {"noise_mv": (0, LARGEST), "depression": (0, 1), "refractory_ms": (0, LARGEST)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LIF(NeuronModel):
    """A leaky integrate-and-fire cell with bias, noise, adaptation and depression, integrated exactly.

    ```
    tau_membrane   dv/dt = rest - v + g + bias + current - a + noise
    tau_synapse    dg/dt = -g     an arriving spike adds synapse_mv x sign x count x efficacy
    tau_adaptation da/dt = -a     the cell's own spike adds adaptation_mv
    ```

    A cell fires when v is above threshold, or on a stimulus event, refractory or not. v then returns to reset
    and g to 0, and both stay there for the refractory period. A spike is sent with its cell's efficacy, which
    then loses the share `depression` and recovers towards 1. The state is float32: `v`, `g`, `a`, and
    `depletion`, which is 1 - efficacy.

    Every parameter but `dt_ms` and `delay_ms` is a number, an array in the order of `connectome.neurons`, or
    a dict from selections to numbers, in which later entries win, "*" is every cell, and other cells keep the
    default.

    Args:
        dt_ms: The time step, in ms. The delay and the refractory period must be whole numbers of steps.
        delay_ms: The time from a spike to its arrival, in ms: 1 to 4,096 steps.
        rest_mv: The resting potential, at which v starts, in mV.
        reset_mv: The potential after a spike, in mV. It does not follow `rest_mv`, or exceed the threshold.
        threshold_mv: The spike threshold, in mV.
        tau_membrane_ms: The membrane time constant, in ms.
        tau_synapse_ms: The time constant of the cell's input, in ms.
        refractory_ms: The refractory period, in ms.
        synapse_mv: What a spike adds to this cell's g through one synapse, in mV.
        bias_mv: A steady input, in mV.
        noise_mv: The standard deviation of v in a cell that has no input and never fires, in mV.
        adaptation_mv: What each of the cell's spikes adds to a, in mV.
        tau_adaptation_ms: The time constant of a, in ms.
        depression: The share of its efficacy that each of the cell's spikes uses up, from 0 to 1.
        tau_depression_ms: The time constant with which the efficacy recovers, in ms.

    Raises:
        Error: A value is not a finite number, or is out of range.

    Examples:
        >>> from bitforbit import brain
        >>> model = brain.LIF(noise_mv=1.5, bias_mv=4, depression={"class=olfactory": 0.2})
        >>> cns = brain.synthetic(2000, 40_000)
        >>> brain.simulate(cns, [], 100, model=model, device="reference").n_spikes > 0
        True
    """

    dt_ms: Any = 0.1
    delay_ms: Any = 1.8
    rest_mv: Any = -52.0
    reset_mv: Any = -52.0
    threshold_mv: Any = -45.0
    tau_membrane_ms: Any = 20.0
    tau_synapse_ms: Any = 5.0
    refractory_ms: Any = 2.2
    synapse_mv: Any = 0.275
    bias_mv: Any = 0.0
    noise_mv: Any = 0.0
    adaptation_mv: Any = 0.0
    tau_adaptation_ms: Any = 200.0
    depression: Any = 0.0
    tau_depression_ms: Any = 300.0

    held = ("v", "g")
    _conventions = Conventions(event="forces", spike_is_refractory=True, in_mv=("v", "g", "a"))

    def __post_init__(self) -> None:
        defaults = {field.name: field.default for field in fields(self)}
        for name in (field.name for field in fields(LIF)):
            value = value_of(getattr(self, name), name, defaults[name])
            low, high = _RANGES.get(name, (1 / LARGEST if name.endswith("_ms") else -LARGEST, LARGEST))
            numbers = numbers_of(value)
            if (outside := numbers[(numbers < low) | (numbers > high)]).size:
                raise Error(f"{name} is {outside[0]:g}. Give a value from {low:g} to {high:g}.")
            object.__setattr__(self, name, value)

    def initial_state(self) -> dict[str, Any]:
        return {"v": self.rest_mv, "g": 0, "a": 0, "depletion": 0}

    def update(self, s: Any, inputs: Any, dt: Any) -> dict[str, Any]:
        rate = dt / self.tau_membrane_ms
        change = -np.expm1(-rate) * (self.rest_mv + self.bias_mv - s.v + inputs.current)
        change += _response(rate, dt / self.tau_synapse_ms) * s.g
        a, depletion = s.a, s.depletion
        if _is_used(self.adaptation_mv):
            change -= _response(rate, dt / self.tau_adaptation_ms) * a
            a *= np.exp(-dt / self.tau_adaptation_ms)
        if _is_used(self.noise_mv):
            change += self.noise_mv * np.sqrt(-np.expm1(-2 * rate)) * inputs.noise
        if _is_used(self.depression):
            depletion *= np.exp(-dt / self.tau_depression_ms)
        g = np.exp(-dt / self.tau_synapse_ms) * s.g + self.synapse_mv * inputs.synapses
        return {"v": s.v + change, "g": g, "a": a, "depletion": depletion}

    def threshold(self, s: Any) -> Any:
        return s.v > self.threshold_mv

    def reset(self, s: Any) -> dict[str, Any]:
        state = {"v": self.reset_mv, "g": 0}
        if _is_used(self.adaptation_mv):
            state["a"] = s.a + self.adaptation_mv
        if _is_used(self.depression):
            state["depletion"] = s.depletion + self.depression * (1 - s.depletion)
        return state

    def efficacy(self, s: Any) -> Any:
        return 1 - s.depletion if _is_used(self.depression) else None

    def __repr__(self) -> str:
        given = (
            f"{f.name}={getattr(self, f.name)!r}"
            for f in fields(self)
            if str(getattr(self, f.name)) != str(f.default)
        )
        return f"{type(self).__name__}({', '.join(given)})"


def check_reset(parameters: Mapping[str, Value], ids: np.ndarray) -> None:
    """Lowering rest and threshold alone leaves the default reset above both."""
    reset, threshold = np.broadcast_arrays(
        *(numbers_of(parameters[f"{x}_mv"]) for x in ("reset", "threshold"))
    )
    if (above := np.flatnonzero(reset > threshold)).size:
        cell = f" in cell {ids[above[0]]}" if reset.size > 1 else ""
        raise Error(
            f"reset_mv is {reset[above[0]]:g}{cell}, above its threshold_mv of {threshold[above[0]]:g}, so a "
            "cell that fires would never stop. Set reset_mv too: it does not follow rest_mv."
        )


def _is_used(parameter: Any) -> bool:
    """A term that is 0 in every cell is left out of the kernels."""
    return not parameter.is_shared or bool(parameter)


def _response(membrane: Any, source: Any) -> Any:
    """What one step adds to v for each mV of a decaying input. Both arguments are dt over a time constant."""
    gap = np.maximum(abs(membrane - source), 1e-30)  # This form also holds where the two are equal.
    return membrane * np.exp(-np.minimum(membrane, source)) * -np.expm1(-gap) / gap
