"""Varying a request, and handing it to the simulator."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from bitforbit.brain import _simulate
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import batched_silencing
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.core.progress import Progress

NOBODY = np.zeros(0, np.int64)


def with_gain(request: Request, gain: float) -> Request:
    """The gain scales a synapse's effect, and not the counts, so nothing is rounded or packed again."""
    parameters = request.parameters
    return replace(request, parameters=replace(parameters, synapse_mv=parameters.synapse_mv * gain))


def simulate(cns: Connectome, request: Request, **options: Any) -> Run:
    """`options` are further arguments of `brain.simulate`."""
    arguments = {field.name: getattr(request, field.name) for field in fields(request)}
    return _simulate.simulate(cns, **arguments | options)


@dataclass(frozen=True, eq=False)
class Simulator:
    """A connectome on a device."""

    connectome: Connectome
    device: str
    threads: int | None
    progress: Progress | None = None

    def run(self, request: Request, record: str = "counts") -> Run:
        options = {"device": self.device, "threads": self.threads, "progress": self.progress}
        return simulate(self.connectome, request, record=record, **options)

    def tally(
        self,
        request: Request,
        silencings: Sequence[np.ndarray] = (NOBODY,),
        readouts: Sequence[np.ndarray] = (),
        latencies: bool = False,
    ) -> batched_silencing.Tally:
        return batched_silencing.tally(
            self.connectome, request.stimuli, request.duration_ms, silencings, readouts, latencies=latencies,
            model=request.model, parameters=request.parameters, trials=request.trials, seed=request.seed,
            device=self.device, threads=self.threads, progress=self.progress,
        )  # fmt: skip
