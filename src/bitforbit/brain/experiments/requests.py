"""Hands a request to the simulator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitforbit.brain import _simulate
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import batched_silencing
from bitforbit.brain.experiments.groups import NO_CELLS
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress


def simulate(cns: Connectome, request: Request, after_ms: float | None = None, /, **options: Any) -> Run:
    """Run a request. `options` are arguments of `brain.simulate`, and replace the request's own."""
    if request.definition:  # Another model or other parameters would silently lose the request's own.
        if "parameters" in options:
            raise Error(f"The parameters of {request.model} are the experiment's. Change them there.")
        request = request.with_equations(options.pop("model", None))
    settings = request.arguments
    settings |= {name: options.pop(name) for name in (*settings, "silence") if name in options}
    if after_ms is not None:  # A run that is tested later, on demand, would go on for the default time.
        options = {"test_ignition": True, "after_ms": after_ms} | options
    # An old screen's request may be one that is no longer accepted, and must still run.
    return _simulate.run_request(cns, Request.checked(**settings, stored=True), **options)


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

    def spikes_by_cell(self, request: Request) -> np.ndarray:
        """Each cell's spikes, summed over the trials."""
        return batched_silencing.spikes_by_cell(
            self.connectome, request, self.device, self.threads, self.progress
        )

    def tally(
        self,
        request: Request,
        silencings: Sequence[np.ndarray] = (NO_CELLS,),
        readouts: Sequence[np.ndarray] = (),
        **options: Any,
    ) -> batched_silencing.Tally:
        """Spike counts for each set of silenced cells. `options` are further ones of `tally_of`."""
        options |= {"device": self.device, "threads": self.threads, "progress": self.progress}
        return batched_silencing.tally_of(self.connectome, request, silencings, readouts, **options)
