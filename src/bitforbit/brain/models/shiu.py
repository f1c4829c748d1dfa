"""The model of Shiu et al. 2024 as their Brian2 code behaves. `v` is counted from rest here."""

from dataclasses import dataclass, field
from typing import Any

from bitforbit.brain.models.neuron_model import Conventions, NeuronModel
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.models.tracing import flushed


@dataclass(frozen=True)
class Shiu(Parameters, NeuronModel):
    decay_v: float = field(default=0, init=False)
    g_to_v: float = field(default=0, init=False)
    decay_g: float = field(default=0, init=False)

    held = ("v", "g")
    _conventions = Conventions("float64", "kicks", spike_is_refractory=True, published=True, in_mv=("v", "g"))

    def __post_init__(self) -> None:
        vars(self).update(zip(("decay_v", "g_to_v", "decay_g"), self.exact_step, strict=True))

    @property
    def kick_mv(self) -> float:
        return self.kick_synapses * self.synapse_mv

    def initial_state(self) -> dict[str, Any]:
        return {"v": 0, "g": 0}

    def update(self, s: Any, inputs: Any, dt: Any) -> dict[str, Any]:
        v = self.decay_v * s.v + self.g_to_v * s.g + (1 - self.decay_v) * inputs.current
        return {"v": flushed(v), "g": flushed(self.decay_g * s.g) + self.synapse_mv * inputs.synapses}

    def threshold(self, s: Any) -> Any:
        return s.v > self.threshold_mv - self.rest_mv

    def reset(self, s: Any) -> dict[str, Any]:
        return {"v": self.reset_mv - self.rest_mv, "g": 0}
