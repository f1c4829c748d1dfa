"""The entry points of the simulator."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.engine.dispatch import execute
from bitforbit.brain.engine.plan import MAX_VALUES, plan_of
from bitforbit.brain.engine.spike_log import Store
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.brain.graded.cells import Graded
from bitforbit.brain.graded.light import Light
from bitforbit.brain.models.choice import Chosen
from bitforbit.brain.models.parameters import Parameters
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.brain.stimuli import Stimulus, driven_ids
from bitforbit.core import devices, memory, pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet


def simulate(
    connectome: Connectome,
    stimuli: Stimulus | Light | Iterable[Stimulus | Light] | None = (),
    duration_ms: float = 1000,
    *,
    model: Chosen | None = None,
    parameters: Parameters | Mapping[str, Any] | None = None,
    graded: Graded | None = None,
    trials: int = 1,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    silence: ArrayLike | None = None,
    record: str | ArrayLike = "spikes",
    traces: ArrayLike | None = None,
    trace_variables: str | Iterable[str] | None = None,
    final_state: bool = False,
    all_cells: bool = False,
    test_ignition: bool = False,
    spill_dir: str | Path | None = None,
    progress: Progress | None = None,
) -> Run:
    """Simulate a connectome from rest. The device, the threads and `all_cells` never change the result.

    Args:
        connectome: The wiring, from `load` or `synthetic`.
        stimuli: One `Poisson`, `Current`, `Events`, `Silence` or `Light`, or a list of them.
        duration_ms: The length of a trial in ms, which must be a whole number of steps.
        model: "malecns", "shiu", a `LIF`, or a `NeuronModel` of your own. "lif" is `LIF()`. None means the
            one published for this connectome, `connectome.model`.
        parameters: A dict of the model's parameters to change. "malecns" and "shiu" also take a `Parameters`.
        graded: The cells that signal by graded voltage, and so do not follow `model`.
        trials: The number of repetitions, up to a million. They differ only in their random input and noise.
        seed: The seed of the random input, from 0 to 2**64 - 1.
        device: "auto", "cpu", "cuda", "cuda:N", or "reference" for the slow NumPy implementation.
        threads: The number of CPU threads. None uses every core.
        silence: Ids whose spikes reach nobody for the whole run.
        record: "spikes", "counts", or the ids whose spikes to record. Counts are always kept.
        traces: Ids whose voltage to record after every step; if all are graded, after every graded step.
        trace_variables: The state variables to record for those cells instead, such as ["v", "g"].
        final_state: Whether to record every cell's last value of each state variable.
        all_cells: Whether to simulate every cell, and not skip those that are proved silent.
        test_ignition: Whether to work out `run.ignited` now, by carrying each trial on from its last state.
            Otherwise its first use simulates the run again.
        spill_dir: The folder for spikes beyond 256 MB. None is the system's temporary folder.
        progress: A function that is called with a label, the work done and the total.

    Returns:
        The spikes, counts and whatever else was recorded.

    Raises:
        Error: An argument is invalid, an id is unknown, no cell has a sign, a stimulus starts after the
            trial, the time constants are unstable, or the device is missing. Nothing has been simulated
            then. Or a cell's state becomes infinite or NaN, under a model of your own, or graded cells
            diverge.

    Examples:
        >>> from bitforbit import brain
        >>> cns = brain.synthetic(2000, 40_000)
        >>> run = brain.simulate(cns, brain.Poisson(cns.ids[:10], hz=100), duration_ms=100, trials=2)
        >>> list(run.spikes.columns)
        ['trial', 'step', 'id', 'time_ms']
        >>> run.ignited.shape
        (2,)
    """
    check_signs(connectome)
    with pool.default_float_mode():
        request = Request.checked(
            stimuli, duration_ms, connectome.model if model is None else model, parameters, trials, seed,
            silence, record, traces, final_state, all_cells, trace_variables, graded=graded,
        )  # fmt: skip
    if trials > 1 and (rows := request.trials * np.size(driven_ids(request.stimuli))) > MAX_VALUES:
        raise Error(
            f"The stimulated cells alone would have {rows:,} spike counts, and the limit is {MAX_VALUES:,}. "
            "Ask for fewer trials."
        )
    return run_request(
        connectome, request,
        device=device, threads=threads, spill_dir=spill_dir, progress=progress, test_ignition=test_ignition,
    )  # fmt: skip


def run_request(
    connectome: Connectome,
    request: Request,
    *,
    device: str = "auto",
    threads: int | None = None,
    spill_dir: str | Path | None = None,
    progress: Progress | None = None,
    test_ignition: bool = False,
    after_ms: float | None = None,
) -> Run:
    """`simulate` without its checks of the request, which a stored or derived one need not pass."""
    began = time.perf_counter()
    with pool.default_float_mode():
        plan, store = plan_of(connectome, request, test_ignition, after_ms), Store(spill_dir)
        chosen, threads = devices.resolve(device), pool.thread_count(threads)
        batches, device_bytes = execute(connectome, plan, chosen, threads, store, progress or quiet)
    return Run(
        connectome,
        plan.request,
        chosen.name,
        chosen.description,
        threads=threads if chosen.kind == "cpu" else 1,
        wall_s=time.perf_counter() - began,
        peak_host_bytes=memory.peak_host_bytes(),
        peak_device_bytes=device_bytes,
        _batches=tuple(batches),
        _tested=bool(test_ignition),
        _after_ms=after_ms,
    )


def prepare(connectome: Connectome, device: str = "auto") -> None:
    """Pack a connectome's synapses for a device now, so that the first run does not have to.

    The packed form serves every model, and stays for as long as the connectome does.

    Args:
        connectome: The wiring, from `load` or `synthetic`.
        device: "auto", "cpu", "cuda", "cuda:N" or "reference".

    Raises:
        Error: No cell has a sign, or the device is missing.

    Examples:
        >>> from bitforbit import brain
        >>> brain.prepare(brain.synthetic(2000, 40_000), "cpu")
    """
    check_signs(connectome)
    chosen = devices.resolve(device)
    if chosen.kind == "cpu":
        graph_of(connectome)
    elif chosen.kind == "cuda":
        from bitforbit.brain.engine.cuda.subgraph import graph_on_device

        graph_on_device(graph_of(connectome), chosen.index)


def check_connectome(connectome: object) -> None:
    if not isinstance(connectome, Connectome):
        raise Error(f"connectome is a {type(connectome).__name__}. Give the result of brain.load(path).")


def check_signs(connectome: Connectome) -> None:
    """Without signs no spike would spread, which would look like a result."""
    check_connectome(connectome)
    if reason := connectome.why_not_simulable:
        raise Error(reason)
