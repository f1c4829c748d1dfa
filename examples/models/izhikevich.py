"""The cell of Izhikevich 2003 (doi:10.1109/TNN.2003.820440). Its defaults give regular spiking."""

# ruff: noqa: ANN001, ANN201
from dataclasses import dataclass

from bitforbit import brain


@dataclass(frozen=True)
class Izhikevich(brain.NeuronModel):
    a: float = 0.02
    b: float = 0.2
    c: float = -65.0
    d: float = 8.0
    synapse_mv: float = 0.5

    def initial_state(self):
        return {"v": self.c, "u": self.b * self.c}

    def update(self, s, inputs, dt):
        dv = 0.04 * s.v * s.v + 5 * s.v + 140 - s.u + inputs.current
        return {
            "v": s.v + dt * dv + self.synapse_mv * inputs.synapses,
            "u": s.u + dt * self.a * (self.b * s.v - s.u),
        }

    def threshold(self, s):
        return s.v >= 30

    def reset(self, s):
        return {"v": self.c, "u": s.u + self.d}


if __name__ == "__main__":
    cell = brain.Connectome.from_frames({"id": [1], "sign": [1]})
    for name, model in {"regular spiking": Izhikevich(), "chattering": Izhikevich(c=-50, d=2)}.items():
        run = brain.simulate(cell, brain.Current([1], mv=10), 200, model=model)
        print(f"{name}: spikes at {run.spikes['time_ms'].tolist()} ms")
