"""flyvis's own simulator, with the parameters of a `brain.Flyvis`."""

import importlib.util
import warnings
from typing import Any

import numpy as np
import pandas as pd

from bitforbit import brain

MISSING = "flyvis is not installed, so it was not timed. Run: pip install flyvis"


def is_installed() -> bool:
    return importlib.util.find_spec("flyvis") is not None


class Network:
    """It keeps flyvis's own cells and edges, and takes only the trained values."""

    def __init__(self, trained: brain.Flyvis, device: str, step_ms: float) -> None:
        import torch
        from flyvis.network import Network

        self.device, self._dt = device, step_ms / 1000
        self.network = network = Network().to(device).eval().requires_grad_(False)
        offsets = trained.offsets.set_index(["source", "target", "du", "dv"])
        per_synapse = (offsets["weight"] / offsets["synapses"]).groupby(["source", "target"]).first()
        given = {
            "bias": trained.types["bias"], "time_const": trained.types["tau_ms"] / 1000,
            "sign": np.sign(per_synapse), "syn_strength": abs(per_synapse),
            "syn_count": np.log(offsets["synapses"]),
        }  # fmt: skip
        for name, parameter in {**network.node_params, **network.edge_params}.items():
            parameter.raw_values.copy_(torch.tensor(given[name][parameter.keys].to_numpy()))
        nodes = network.connectome.nodes
        self.cells = pd.DataFrame({"type": nodes.type[:].astype(str), "u": nodes.u[:], "v": nodes.v[:]})

    def settled(self, settle_ms: float, batch: int) -> Any:
        import torch

        with torch.device(self.device):
            state = self.network.steady_state(settle_ms / 1000, self._dt, 1)
        state["nodes"]["activity"] = state["nodes"]["activity"].repeat(batch, 1)
        return self.network._state_api(state)

    def simulate(self, light: np.ndarray, state: Any) -> np.ndarray:
        """From light as [stimulus, step, column], every cell's v as [stimulus, step, cell]."""
        import torch

        with torch.device(self.device), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return self.network.simulate(torch.tensor(light[:, :, None]), self._dt, state).cpu().numpy()
