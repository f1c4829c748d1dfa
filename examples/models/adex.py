"""The adaptive exponential cell of Brette and Gerstner 2005 (doi:10.1152/jn.00686.2005).

Currents are divided by the leak conductance, so they are in mV.
"""

# ruff: noqa: ANN001, ANN201
from dataclasses import dataclass

import numpy as np

from bitforbit import brain


@dataclass(frozen=True)
class AdEx(brain.NeuronModel):
    rest_mv: float = -70.6
    threshold_mv: float = -50.4
    slope_mv: float = 2.0
    tau_membrane_ms: float = 9.37
    coupling: float = 0.133
    adaptation_mv: float = 2.68
    tau_adaptation_ms: float = 144.0
    synapse_mv: float = 0.8
    tau_synapse_ms: float = 5.0
    refractory_ms: float = 2.0

    held = ("v",)

    def initial_state(self):
        return {"v": self.rest_mv, "w": 0, "g": 0}

    def update(self, s, inputs, dt):
        g = s.g + self.synapse_mv * inputs.synapses
        upswing = self.slope_mv * np.exp((s.v - self.threshold_mv) / self.slope_mv)
        return {
            "v": s.v + dt / self.tau_membrane_ms * (self.rest_mv - s.v + upswing - s.w + g + inputs.current),
            "w": s.w + dt / self.tau_adaptation_ms * (self.coupling * (s.v - self.rest_mv) - s.w),
            "g": g * np.exp(-dt / self.tau_synapse_ms),
        }

    def threshold(self, s):
        return s.v > self.threshold_mv + 5 * self.slope_mv

    def reset(self, s):
        return {"v": self.rest_mv, "w": s.w + self.adaptation_mv}


if __name__ == "__main__":
    cell = brain.Connectome.from_frames({"id": [1], "sign": [1]})
    run = brain.simulate(cell, brain.Current([1], mv=33), 300, model=AdEx())
    print(f"intervals between spikes: {np.diff(run.spikes['time_ms']).round(1).tolist()} ms")
