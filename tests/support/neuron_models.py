"""Neuron models for tests: the two examples, and others that reach each path of the engine."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitforbit import brain
from bitforbit.brain.models.choice import named

EXAMPLES = Path(__file__).parents[2] / "examples" / "models"
Izhikevich, AdEx = named("izhikevich.py:Izhikevich", EXAMPLES), named("adex.py:AdEx", EXAMPLES)


@dataclass(frozen=True)
class Facilitating(brain.NeuronModel):
    """Synapses act on v at once, no cell is ever refractory, and a delay spans two windows."""

    delay_ms: float = 3.7
    tau_ms: float = 8.0
    use: float = 0.3

    def initial_state(self):
        return {"x": 0, "release": 0}

    def update(self, s, inputs, dt):
        x = s.x * np.exp(-dt / self.tau_ms) + 0.04 * inputs.synapses + dt / self.tau_ms * inputs.current
        return {"x": x, "release": s.release * (1 - dt / 30)}

    def threshold(self, s):
        return s.x > 5

    def reset(self, s):
        return {"x": -2, "release": s.release + self.use}

    def efficacy(self, s):
        return self.use + s.release


def by_cell(cns, low, high, seed=0):
    return np.random.default_rng(seed).uniform(low, high, cns.n_neurons)


def some(cns, every):
    return tuple(cns.ids[::every].tolist())


# Each is made for a connectome. Those in SKIPPING are provably linear in most cells.
MODELS = {
    "malecns": lambda cns: "malecns",
    "shiu": lambda cns: "shiu",
    "lif": lambda cns: brain.LIF(),
    "depressing": lambda cns: brain.LIF(
        adaptation_mv=1.5,
        depression={"sign=1": 0.2},
        tau_depression_ms=40,
        tau_membrane_ms=by_cell(cns, 12, 25),
        refractory_ms={"sign=-1": 0.4},
        noise_mv={some(cns, 50): 4},
    ),
    "living": lambda cns: brain.LIF(
        noise_mv=3, bias_mv=4, adaptation_mv=1.5, threshold_mv=by_cell(cns, -47, -44)
    ),
    "izhikevich": lambda cns: Izhikevich(d=by_cell(cns, 2, 8), synapse_mv=0.25),
    "adex": lambda cns: AdEx(),
    "facilitating": lambda cns: Facilitating(),
}
SKIPPING = "malecns", "shiu", "lif", "depressing", "facilitating"
