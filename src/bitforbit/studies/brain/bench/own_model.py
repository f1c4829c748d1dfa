"""The equations of `malecns`, written as a user would write them, and what that costs."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bitforbit import brain
from bitforbit.core.devices import Device
from bitforbit.studies.brain.bench.results import Bench, Row
from bitforbit.studies.brain.workloads import MODEL, load_on
from bitforbit.studies.harness.isolation import isolated
from bitforbit.studies.harness.timing import timed

OWN_MODEL = "bitforbit, a user's model"
_FIRST_MS = 100


@dataclass(frozen=True)
class OwnMalecns(brain.NeuronModel):
    rest_mv: float = -52.0
    threshold_mv: float = -45.0
    tau_membrane_ms: float = 20.0
    tau_synapse_ms: float = 5.0
    synapse_mv: float = 0.275
    refractory_ms: float = 2.2

    held = ("v",)

    def initial_state(self) -> dict[str, Any]:
        return {"v": self.rest_mv, "g": 0}

    def update(self, s: Any, inputs: Any, dt: Any) -> dict[str, Any]:
        g = s.g + self.synapse_mv * inputs.synapses
        v = s.v + dt / self.tau_membrane_ms * (self.rest_mv - s.v + g)
        return {"v": v, "g": g * (1 - dt / self.tau_synapse_ms)}

    def threshold(self, s: Any) -> Any:
        return s.v >= self.threshold_mv

    def reset(self, s: Any) -> dict[str, Any]:
        return {"v": self.rest_mv}


def _first_result(device: str, seed: int) -> tuple[brain.Run, float]:
    """In a new process, which has the kernels that all models share, but none of this one's."""
    cns = brain.synthetic(2000, 40_000)
    load = load_on(cns, "sparse", seed)
    load.simulate(cns, _FIRST_MS, MODEL, device=device)
    with tempfile.TemporaryDirectory(prefix="bitforbit-") as empty:
        os.environ["BITFORBIT_CACHE"] = empty
        return timed(lambda: load.simulate(cns, _FIRST_MS, OwnMalecns(), device=device))


def first_result(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """Tracing and compiling a new model, and a short run of a small brain."""
    workload = "A new model, to its first result"
    bench.progress(f"{workload} on {device.name}", 0, 0)
    run, seconds = isolated(_first_result, device.name, bench.seed)
    yield Row(
        OWN_MODEL, (seconds,), workload=workload, load="sparse", duration_ms=_FIRST_MS, device=device.name,
        neurons=run.connectome.n_neurons, spikes=run.n_spikes, digest=run.digest,
    )  # fmt: skip
