"""Time the simulator and its rivals on the same loads."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from bitforbit import brain
from bitforbit.brain.connectome import synthetic
from bitforbit.core import versions
from bitforbit.core.devices import Device
from bitforbit.core.progress import Progress, quiet
from bitforbit.studies.brain.baselines import brian2_standalone as standalone
from bitforbit.studies.brain.bench.results import ALL_CELLS, BRIAN2, CUDA_GRAPH, OURS, Results, Timing
from bitforbit.studies.brain.bench.run import Choices
from bitforbit.studies.brain.workloads import PARAMETERS, Load, load_on
from bitforbit.studies.harness.timing import repeated, timed

TUNING_MS = 300  # The ignited load is in full swing for most of it.
MAX_BRIAN2_REPEATS = 3  # One takes a minute.


def measure(
    connectome: Path | None,
    choices: Choices,
    *,
    all_cells: bool = True,
    rivals: bool = True,
    brian2_python: str | None = None,
    progress: Progress = quiet,
) -> Results:
    """Without a connectome, the full-size synthetic brain is generated."""
    installed, notes, python = versions.installed(), [], None
    if rivals and any(device.kind == "cpu" for device in choices.devices):
        if found := standalone.find(brian2_python):
            python, installed["brian2"] = found
        else:
            notes.append(standalone.MISSING)

    cns, loading_s = timed(connectome_at, connectome, progress)
    loads = [load_on(cns, name, choices.seed) for name in choices.loads]
    progress("Preparing the connectome", 0, 0)
    preparing_s = {device.name: timed(brain.prepare, cns, device.name)[1] for device in choices.devices}

    timings: list[Timing] = []
    for device, load in itertools.product(choices.devices, loads):
        for duration_ms, simulator in itertools.product(
            choices.durations_ms, [OURS, ALL_CELLS][: 1 + all_cells]
        ):
            timings.append(_ours(cns, load, duration_ms, device, simulator, choices, progress))
        if device.kind == "cuda" and rivals:
            timings += _cuda_graph(cns, load, device, choices, progress)
        if device.kind == "cpu" and python:
            timings += _brian2(cns, load, python, choices, progress)

    about = {"name": cns.name, "neurons": cns.n_neurons, "edges": cns.n_edges, "digest": cns.digest}
    return Results(
        connectome=about | {"generated": connectome is None},
        seed=choices.seed,
        devices={device.name: device.description for device in choices.devices},
        loading_s=loading_s,
        preparing_s=preparing_s,
        timings=tuple(timings),
        notes=tuple(notes),
        versions=installed,
    )


def connectome_at(path: Path | None, progress: Progress) -> brain.Connectome:
    return synthetic.synthetic(progress=progress) if path is None else brain.load(path, progress)


def _ours(
    cns: brain.Connectome,
    load: Load,
    duration_ms: float,
    device: Device,
    simulator: str,
    choices: Choices,
    progress: Progress,
) -> Timing:
    call = functools.partial(
        brain.simulate, cns, load.stimulus, duration_ms,
        seed=load.seed, device=device.name, threads=choices.threads, all_cells=simulator == ALL_CELLS,
    )  # fmt: skip
    label = f"{simulator} on {device.name}: {load.name}, {duration_ms:g} ms"
    run, walls_s = repeated(call, choices.repeats, label, progress)
    digest, digest_s = timed(lambda: run.digest)
    return Timing(
        load.name, duration_ms, device.name, simulator, walls_s, run.n_spikes, digest, run.kept_cells,
        peak_device_bytes=run.peak_device_bytes,
        frame_s=timed(lambda: run.spikes)[1] if simulator == OURS else None,
        digest_s=digest_s,
        settings={"threads": run.threads} if device.kind == "cpu" else {},
    )  # fmt: skip


def _steps(duration_ms: float) -> int:
    return PARAMETERS.steps(duration_ms, "duration_ms")


def _cuda_graph(
    cns: brain.Connectome, load: Load, device: Device, choices: Choices, progress: Progress
) -> Iterator[Timing]:
    from bitforbit.studies.brain.baselines.cuda_graph import StepGraph

    progress(f"{CUDA_GRAPH} on {device.name}: {load.name}, trying launch shapes", 0, 0)
    rival = StepGraph(cns, load, device.index)
    shape = rival.fastest_shape(_steps(min(TUNING_MS, max(choices.durations_ms))))
    for duration_ms in sorted(choices.durations_ms):  # Its log only grows.
        progress(f"{CUDA_GRAPH} on {device.name}: {load.name}, {duration_ms:g} ms", 0, 0)
        walls_s, spikes = rival.run(_steps(duration_ms), shape, choices.repeats)
        yield Timing(
            load.name, duration_ms, device.name, CUDA_GRAPH, tuple(walls_s),
            spikes.cells.size, spikes.digest(cns.ids), cns.n_neurons,
            peak_device_bytes=rival.device_bytes, settings=shape._asdict(),
        )  # fmt: skip


def _brian2(
    cns: brain.Connectome, load: Load, python: str, choices: Choices, progress: Progress
) -> Iterator[Timing]:
    tuning_ms = min(TUNING_MS, max(choices.durations_ms))
    with standalone.Standalone(python, cns, load) as rival:
        tried = {}
        for threads in range(1 + choices.threads):
            progress(f"{BRIAN2}: {load.name}, trying thread counts", threads, 1 + choices.threads)
            tried[threads] = min(rival.run(_steps(tuning_ms), threads, 2)[0])
        threads = min(tried, key=tried.__getitem__)
        for duration_ms in choices.durations_ms:
            progress(f"{BRIAN2}: {load.name}, {duration_ms:g} ms", 0, 0)
            walls_s, spikes = rival.run(
                _steps(duration_ms), threads, min(choices.repeats, MAX_BRIAN2_REPEATS)
            )
            yield Timing(
                load.name, duration_ms, "cpu", BRIAN2, tuple(walls_s),
                spikes.cells.size, spikes.digest(cns.ids), cns.n_neurons,
                settings={"openmp_threads": threads, "tuning_ms": tuning_ms, "tuning_s": tried},
            )  # fmt: skip
