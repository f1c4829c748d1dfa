"""The entry points of the simulator."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine import scheduler
from bitforbit.brain.engine.backend import Engine
from bitforbit.brain.engine.batch import by_reference
from bitforbit.brain.engine.cpu import backend as cpu
from bitforbit.brain.engine.plan import Plan, plan_of
from bitforbit.brain.engine.spike_log import Store
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.brain.stimuli import Stimulus
from bitforbit.core import devices, memory, pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet


def simulate(
    connectome: Connectome,
    stimuli: Stimulus | Iterable[Stimulus] | None = (),
    duration_ms: float = 1000,
    *,
    model: str = "malecns",
    parameters: Parameters | Mapping[str, float] | None = None,
    trials: int = 1,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    silence: ArrayLike | None = None,
    record: str | ArrayLike = "spikes",
    traces: ArrayLike | None = None,
    final_state: bool = False,
    all_cells: bool = False,
    spill_dir: str | Path | None = None,
    progress: Progress | None = None,
) -> Run:
    """Simulate a connectome from rest. Device, threads and `all_cells` never change the result.

    Args:
        stimuli: `Poisson`, `Events` and `Silence`.
        parameters: a `Parameters`, or a dict of those that differ from the defaults.
        trials: repetitions, which differ only in their random input.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference".
        threads: CPU threads; None uses every core.
        silence: ids whose spikes reach nobody for the whole run.
        record: "spikes", "counts", or the ids whose spikes to record. Counts are always kept.
        traces: ids whose voltage to record after every step.
        final_state: also return every cell's last v and g.
        all_cells: simulate every cell, instead of skipping those that are proved silent.
        spill_dir: where spikes beyond 256 MB wait; None is the system's temporary folder.
    """
    began = time.perf_counter()
    check_connectome(connectome)
    with pool.default_float_mode():
        request = Request.checked(
            stimuli,
            duration_ms,
            model,
            parameters,
            trials,
            seed,
            silence,
            record,
            traces,
            final_state,
            all_cells,
        )
        plan, store, progress = plan_of(connectome, request), Store(spill_dir), progress or quiet
        chosen, threads = devices.resolve(device), pool.thread_count(threads)
        if chosen.kind == "reference":
            batches = [by_reference(connectome, plan, store, trial, progress) for trial in range(trials)]
            device_bytes = 0
        else:
            engine = engine_for(connectome, plan, chosen, threads)
            with engine.running():
                batches = list(scheduler.batches(engine, plan, store, progress))
                device_bytes = engine.device_bytes()
    return Run(
        connectome,
        request,
        chosen.name,
        chosen.description,
        threads=threads if chosen.kind == "cpu" else 1,
        wall_s=time.perf_counter() - began,
        peak_host_bytes=memory.peak_host_bytes(),
        peak_device_bytes=device_bytes,
        _batches=tuple(batches),
    )


def prepare(connectome: Connectome, device: str = "auto") -> None:
    """Pack the connectome for a device now, and not in the first run. It stays while the connectome does."""
    check_connectome(connectome)
    chosen = devices.resolve(device)
    if chosen.kind == "cpu":
        graph_of(connectome)
    elif chosen.kind == "cuda":
        from bitforbit.brain.engine.cuda.subgraph import resident

        resident(graph_of(connectome), chosen.index)


def check_connectome(connectome: object) -> None:
    if not isinstance(connectome, Connectome):
        raise Error(f"connectome is a {type(connectome).__name__}. Give the result of brain.load(path).")


def engine_for(connectome: Connectome, plan: Plan, device: devices.Device, threads: int) -> Engine:
    if device.kind == "cpu":
        return cpu.Cpu(graph_of(connectome), plan, threads)
    from bitforbit.brain.engine.cuda.backend import Cuda

    return Cuda(graph_of(connectome), plan, device.index)
