"""The `malecns` model: float32, forward Euler, and input kept while refractory."""

from dataclasses import dataclass
from typing import Any

from bitforbit.brain.models.neuron_model import Conventions, NeuronModel
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.models.tracing import flushed


@dataclass(frozen=True)
class Malecns(Parameters, NeuronModel):
    held = ("v",)
    _conventions = Conventions(published=True, in_mv=("v", "g"))

    def initial_state(self) -> dict[str, Any]:
        return {"v": self.rest_mv, "g": 0}

    def update(self, s: Any, inputs: Any, dt: Any) -> dict[str, Any]:
        g = s.g + self.synapse_mv * inputs.synapses
        v = s.v + dt / self.tau_membrane_ms * ((self.rest_mv - s.v) + g + inputs.current)
        return {"v": v, "g": flushed(g * (1 - dt / self.tau_synapse_ms))}

    def threshold(self, s: Any) -> Any:
        return s.v >= self.threshold_mv

    def reset(self, s: Any) -> dict[str, Any]:
        return {"v": self.reset_mv}
