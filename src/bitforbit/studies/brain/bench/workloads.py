"""The workloads of `brain bench`. Each is a function that yields the rows of one device.

To add one, write such a function and list it in `SIMULATIONS` or `WORKFLOWS`. Its table, its JSON, its ratios
to any baseline that it yields and the comparison of digests between devices then follow from its rows.
"""

import contextlib
import hashlib
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import brain
from bitforbit.brain.connectome.annotations import descending_cells, motor_cells
from bitforbit.core import rng
from bitforbit.core.devices import Device
from bitforbit.core.sizes import ceil_div
from bitforbit.studies.brain.baselines.brian2_standalone import Standalone
from bitforbit.studies.brain.bench.own_model import OWN_MODEL, OwnMalecns, first_result
from bitforbit.studies.brain.bench.results import ALL_CELLS, BRIAN2, CUDA_GRAPH, Bench, Row
from bitforbit.studies.brain.workloads import EVERY_CELL, LOADS, MODEL, Load, load_on, steps_of
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import repeated, timed

TUNING_MS = 300  # The ignited load is in full swing for most of it.
MAX_BRIAN2_REPEATS = 3  # One takes a minute.
SILENCED_CELLS, TRIALS = 128, 32
CALL_STEPS, WARM_UP_CALLS = 20, 100
_MAX_RATES = 1 << 19  # that a closed loop is given, before they repeat
_SIMULATE = "One call of simulate"


def _row(bench: Bench, workload: str, load: Load, duration_ms: float, device: Device) -> partial[Row]:
    """Announce a case, and return the constructor of its rows."""
    bench.progress(f"{workload} on {device.name}: {load.name}, {duration_ms:g} ms", 0, 0)
    return partial(
        Row, workload=workload, load=load.name, model=load.model, duration_ms=duration_ms, device=device.name
    )


def _timed_run(
    bench: Bench, cns: brain.Connectome, load: Load, duration_ms: float, device: Device, **options: Any
) -> tuple[brain.Run, tuple[float, ...]]:
    call = partial(load.simulate, cns, duration_ms, device=device.name, threads=bench.threads, **options)
    return repeated(call, bench.repeats)


def _stimulated_loads(bench: Bench) -> list[str]:
    return [name for name in bench.loads if name in LOADS]


def _readouts(cns: brain.Connectome) -> np.ndarray:
    masks = [mask for mask in (descending_cells(cns.neurons), motor_cells(cns.neurons)) if mask is not None]
    return cns.ids[np.any(masks, axis=0)] if masks else cns.ids[:0]


@contextlib.contextmanager
def _brian2(python: str, cns: brain.Connectome, load: Load) -> Iterator[Standalone]:
    with tempfile.TemporaryDirectory(prefix="bitforbit-") as folder:
        yield Standalone(python, cns, load, Path(folder))


def simulate(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """Ours on each load and duration, with and without skipping the cells that cannot fire."""
    loads = [load_on(cns, name, bench.seed) for name in bench.loads]
    names = (OURS, ALL_CELLS) if bench.all_cells else (OURS,)
    for load, ms, name in itertools.product(loads, bench.durations_ms, names):
        if load.lif and name == ALL_CELLS:  # With noise on every cell, none is skipped anyway.
            continue
        row = _row(bench, _SIMULATE, load, ms, device)
        run, samples_s = _timed_run(bench, cns, load, ms, device, all_cells=name == ALL_CELLS)
        digest, digest_s = timed(getattr, run, "digest")
        details = {"kept_cells": run.kept_cells, "peak_device_bytes": run.peak_device_bytes}
        frame_s = timed(getattr, run, "spikes")[1] if name == OURS else None
        yield row(
            name, samples_s, spikes=run.n_spikes, digest=digest,
            details={**details, "frame_s": frame_s, "digest_s": digest_s},
            settings={"threads": run.threads} if device.kind == "cpu" else {},
        )  # fmt: skip
        del run  # Its spikes would otherwise be held through the next row.


def cuda_graph(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """The GPU baseline, in its fastest launch shape."""
    for name in _stimulated_loads(bench) if bench.baselines and device.kind == "cuda" else ():
        from bitforbit.studies.brain.baselines.cuda_graph import StepGraph

        bench.progress(f"{CUDA_GRAPH} on {device.name}: {name}, trying launch shapes", 0, 0)
        graph = StepGraph(cns, load := load_on(cns, name, bench.seed), device.index)
        shape = graph.fastest_shape(steps_of(min(TUNING_MS, max(bench.durations_ms))))
        for ms in sorted(bench.durations_ms):  # Its log only grows.
            row = _row(bench, _SIMULATE, load, ms, device)
            samples_s, spikes = graph.run(steps_of(ms), shape, bench.repeats)
            yield row(
                CUDA_GRAPH, samples_s, spikes=spikes.cells.size, digest=spikes.digest(cns.ids),
                details={"peak_device_bytes": graph.device_bytes}, settings=shape._asdict(),
            )  # fmt: skip


def brian2(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """The CPU baseline, at its fastest thread count. 0 threads means no OpenMP."""
    if not bench.brian2_python or device.kind != "cpu":
        return
    tuning_ms = min(TUNING_MS, max(bench.durations_ms))
    for name in bench.loads:
        bench.progress(f"{BRIAN2}: {name}, trying thread counts", 0, 0)
        with _brian2(bench.brian2_python, cns, load := load_on(cns, name, bench.seed)) as model:
            tried = {n: min(model.run(steps_of(tuning_ms), n, 2)[0]) for n in range(1 + bench.threads)}
            threads = min(tried, key=tried.__getitem__)
            settings = {"openmp_threads": threads, "tuning_ms": tuning_ms, "tuning_s": tried}
            for ms in bench.durations_ms:
                row = partial(_row(bench, _SIMULATE, load, ms, device), BRIAN2, settings=settings)
                samples_s, spikes = model.run(steps_of(ms), threads, min(bench.repeats, MAX_BRIAN2_REPEATS))
                yield row(samples_s, spikes=spikes.cells.size, digest=spikes.digest(cns.ids))


def screen(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """Silence the most active cells in turn. They always fire, so no trial can be copied from the control."""
    load, ms = load_on(cns, "sparse", bench.seed), min(bench.durations_ms)
    row = _row(bench, "A silencing screen", load, ms, device)
    counts = load.simulate(cns, ms, trials=TRIALS, record="counts", device=device.name).counts
    cells = counts.groupby("id")["spikes"].sum().nlargest(SILENCED_CELLS).index.to_numpy()
    readouts = _readouts(cns)

    def whole_screen() -> brain.Screen:
        experiment = brain.Experiment(
            cns, duration_ms=ms, trials=TRIALS, seed=load.seed, model=MODEL, stimuli=[load.stimulus],
            readouts=[readouts], screen={"action": "silence", "candidates": [cells]},
        )  # fmt: skip
        return brain.screen(experiment, device=device.name, threads=bench.threads)

    result, samples_s = repeated(whole_screen, bench.repeats)
    yield row(OURS, samples_s, trials=(1 + cells.size) * TRIALS, digest=result.digest)
    if bench.brian2_python and device.kind == "cpu":
        with _brian2(bench.brian2_python, cns, load) as model:
            tried = [model.run(steps_of(ms), n, min(bench.repeats, MAX_BRIAN2_REPEATS))[0] for n in (0, 1)]
        # One trial is timed, and Brian2 is credited with running one on each core at once.
        yield row(BRIAN2, min(tried, key=statistics.median), trials=bench.threads)


def every_cell(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """Background input to the whole brain, so that no cell can be skipped."""
    load = load_on(cns, EVERY_CELL, bench.seed)
    for ms in bench.durations_ms:
        row = _row(bench, f"Every cell driven at {load.hz} Hz", load, ms, device)
        run, samples_s = _timed_run(bench, cns, load, ms, device)
        yield row(OURS, samples_s, spikes=run.n_spikes, digest=run.digest)


def threads(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """The ignited load on one thread of the CPU, and on all."""
    if device.kind != "cpu" or "ignited" not in bench.loads:
        return
    load, medians_s = load_on(cns, "ignited", bench.seed), {}
    for ms, count in itertools.product(bench.durations_ms, sorted({1, bench.threads})):
        row = _row(bench, "One thread, and all", load, ms, device)
        run, samples_s = repeated(partial(load.simulate, cns, ms, device="cpu", threads=count), bench.repeats)
        medians_s[count] = statistics.median(samples_s)
        details = {"threads": count, "speed_over_one": medians_s[1] / medians_s[count]}
        yield row(OURS, samples_s, spikes=run.n_spikes, digest=run.digest, details=details)


def closed_loop(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """Each call gives every driven cell a new rate, within half of the load's."""
    for name in *_stimulated_loads(bench), EVERY_CELL:
        load, ms = load_on(cns, name, bench.seed), max(bench.durations_ms)
        row = _row(bench, "A closed loop in calls of 2 ms", load, ms, device)
        calls = ceil_div(steps_of(ms), CALL_STEPS)
        turns = np.arange(min(calls, ceil_div(_MAX_RATES, load.ids.size)))[:, None]
        words = rng.philox((turns, np.arange(load.ids.size), 0, 0), rng.halves(load.seed))[0]
        rates = list(load.hz * (0.5 + words / 2**32))
        for count in min(calls, WARM_UP_CALLS), calls:
            where: dict[str, Any] = {"device": device.name, "threads": bench.threads}
            simulation = brain.Simulation(cns, load.ids, _readouts(cns), model=MODEL, seed=load.seed, **where)
            digest, calls_us = hashlib.sha256(), []
            for rates_hz in itertools.islice(itertools.cycle(rates), count):
                counts, seconds = timed(simulation.step, CALL_STEPS, rates_hz)
                digest.update(counts.astype("<i8", copy=False).data)
                calls_us.append(1e6 * seconds)
        median, p99, slowest = np.percentile(calls_us, [50, 99, 100]).tolist()
        details = {"median_call_us": median, "mean_us": statistics.fmean(calls_us), "p99_us": p99}
        details |= {"max_us": slowest, "kept_cells": simulation.kept_cells}
        yield row(OURS, (sum(calls_us) / 1e6,), digest=digest.hexdigest(), details=details)


def models(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """Shiu's model beside `malecns`."""
    for name, ms in itertools.product(_stimulated_loads(bench), bench.durations_ms):
        load, medians_s = load_on(cns, name, bench.seed), {}
        row = partial(_row(bench, "Each neuron model", load, ms, device), OURS)
        for model in MODEL, "shiu":
            run, samples_s = _timed_run(bench, cns, load, ms, device, model=model)
            medians_s[model] = statistics.median(samples_s)
            details = {f"time_over_{MODEL}": medians_s[model] / medians_s[MODEL]}
            yield row(samples_s, model=model, spikes=run.n_spikes, digest=run.digest, details=details)


def own_model(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """A user's model with the equations of `malecns` beside the built-in one, both with all cells."""
    for name, ms in itertools.product(_stimulated_loads(bench), bench.durations_ms):
        load, medians_s = load_on(cns, name, bench.seed), []
        row = _row(bench, "A user's model, with all cells", load, ms, device)
        for implementation, model in (ALL_CELLS, MODEL), (OWN_MODEL, OwnMalecns()):
            run, samples_s = _timed_run(bench, cns, load, ms, device, model=model, all_cells=True)
            medians_s.append(statistics.median(samples_s))
            details = {"time_over_built_in": medians_s[-1] / medians_s[0]}
            yield row(implementation, samples_s, spikes=run.n_spikes, digest=run.digest, details=details)


SIMULATIONS = simulate, cuda_graph, brian2
WORKFLOWS = screen, every_cell, threads, closed_loop, models, own_model, first_result
