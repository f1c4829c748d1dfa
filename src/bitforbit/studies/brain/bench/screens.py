"""The workloads of `brain bench --screens`: many trials at a time. Each call includes planning."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import brain
from bitforbit.brain.connectome.annotations import descending_cells, motor_cells
from bitforbit.core.devices import Device
from bitforbit.core.errors import Error
from bitforbit.studies.brain.baselines.brian2_standalone import Standalone
from bitforbit.studies.brain.bench.results import BRIAN2, Bench, Row
from bitforbit.studies.brain.bench.workloads import MAX_BRIAN2_REPEATS
from bitforbit.studies.brain.workloads import MODEL, Load, load_on, steps_of
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import repeated

ACTIVATION_HZ, ACTIVATION_TRIALS = 100, 5
SUGAR = "subclass=sugar/water,side=L"
SILENCED_CELLS, SILENCING_RATES_HZ, TRIALS = 200, (50, 100, 150, 200), 30
SWEPT_RATES_HZ = range(10, 201, 10)
BUSY_TRIALS = 32
SHORT_SHARE = 10  # of the duration, in the trials that show what the test for ignition costs


def _cells(cns: brain.Connectome, mask: np.ndarray | None, kind: str) -> np.ndarray:
    if mask is None or not mask.any():
        raise Error(f"--screens needs {kind} cells, and {cns.name} labels none. Choose another connectome.")
    return cns.ids[mask]


def _experiment(bench: Bench, cns: brain.Connectome, **keys: Any) -> brain.Experiment:
    usual = {"duration_ms": min(bench.durations_ms), "seed": bench.seed, "model": cns.model}
    return brain.Experiment(cns, readouts=[_cells(cns, motor_cells(cns.neurons), "motor")], **usual | keys)


def _taste(bench: Bench, cns: brain.Connectome) -> tuple[str, list[dict[str, Any]]]:
    """The sugar cells where they are labelled, or else the sparse load: its name, and the stimuli."""
    with contextlib.suppress(Error):
        return "sugar", [{"cells": [cns.select(SUGAR)], "hz": 100}]
    load = load_on(cns, "sparse", bench.seed)
    return load.name, [{"cells": [load.ids], "hz": load.hz}]


def _row(bench: Bench, device: Device, workload: str, load: str, run: Callable[..., Any], of: Any) -> Row:
    """Time a screen or a sweep of an experiment."""
    bench.progress(f"{workload} on {device.name}: {load}", 0, 0)
    result, samples_s = repeated(partial(run, of, device=device.name, threads=bench.threads), bench.repeats)
    request = of.setup().request
    return Row(
        OURS, samples_s, workload=workload, load=load, model=request.model, duration_ms=request.duration_ms,
        device=device.name, trials=result.computed * request.trials, digest=result.digest,
    )  # fmt: skip


def activation(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """Each descending cell in turn, under the connectome's own model and under `LIF`."""
    cells = _cells(cns, descending_cells(cns.neurons), "descending")
    screen = {"action": "activate", "candidates": [cells], "rates_hz": [ACTIVATION_HZ]}
    timed = partial(_row, bench, device, "An activation screen", "descending", brain.screen)
    yield (ours := timed(_experiment(bench, cns, trials=ACTIVATION_TRIALS, screen=screen)))
    yield timed(_experiment(bench, cns, trials=ACTIVATION_TRIALS, screen=screen, model=brain.LIF()))
    if bench.brian2_python and device.kind == "cpu":
        # Brian2 steps all cells whichever is driven. It gets the cheaper model, one trial is timed, and it is
        # credited with running one on each core at once.
        load, repeats = (
            Load(ours.load, cells[:1], ACTIVATION_HZ, bench.seed),
            min(bench.repeats, MAX_BRIAN2_REPEATS),
        )
        with tempfile.TemporaryDirectory(prefix="bitforbit-") as folder:
            model = Standalone(bench.brian2_python, cns, load, Path(folder))
            tried = [model.run(steps_of(ours.duration_ms), threads, repeats)[0] for threads in (0, 1)]
        yield Row(
            BRIAN2, min(tried, key=statistics.median), workload=ours.workload, load=ours.load,
            model=ours.model, duration_ms=ours.duration_ms, device=device.name,
            trials=bench.threads, details={"run_as": MODEL},
        )  # fmt: skip


def silencing(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """The most active cells in turn, at several rates of the stimulus."""
    name, stimuli = _taste(bench, cns)
    screen = {"action": "silence", "most_active": SILENCED_CELLS, "rates_hz": SILENCING_RATES_HZ}
    experiment = _experiment(bench, cns, trials=TRIALS, stimuli=stimuli, screen=screen)
    yield _row(bench, device, "A silencing screen at four rates", name, brain.screen, experiment)


def sweep(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    name, stimuli = _taste(bench, cns)
    axes = {"stimuli.1.hz": list(SWEPT_RATES_HZ)}
    experiment = _experiment(bench, cns, trials=TRIALS, stimuli=stimuli, sweep=axes)
    yield _row(bench, device, "A sweep of the rate", name, brain.sweep, experiment)


def ignition_test(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """A screen of short trials, which the test lengthens most, without it and with it."""
    name, stimuli = _taste(bench, cns)
    duration_ms = max(1, steps_of(min(bench.durations_ms)) // SHORT_SHARE) * brain.Parameters().dt_ms
    keys = {"duration_ms": duration_ms, "screen": {"action": "silence", "most_active": SILENCED_CELLS}}
    for test, label in ("none", "untested"), ("suspects", "tested"):
        experiment = _experiment(bench, cns, trials=TRIALS, stimuli=stimuli, ignition={"test": test}, **keys)
        yield _row(bench, device, "The test for ignition", f"{name}, {label}", brain.screen, experiment)


def busy_trials(bench: Bench, cns: brain.Connectome, device: Device) -> Iterator[Row]:
    """Trials of the ignited load, of which only counts are kept."""
    if "ignited" not in bench.loads:
        return
    load, ms, workload = (
        load_on(cns, "ignited", bench.seed),
        min(bench.durations_ms),
        "Many trials, counts only",
    )
    bench.progress(f"{workload} on {device.name}: {load.name}", 0, 0)
    options: dict[str, Any] = {"record": "counts", "device": device.name, "threads": bench.threads}
    run, samples_s = repeated(partial(load.simulate, cns, ms, trials=BUSY_TRIALS, **options), bench.repeats)
    yield Row(
        OURS, samples_s, workload=workload, load=load.name, duration_ms=ms, device=device.name,
        trials=BUSY_TRIALS, spikes=run.n_spikes, digest=run.digests["counts"],
        details={"kept_cells": run.kept_cells, "peak_device_bytes": run.peak_device_bytes},
    )  # fmt: skip


SCREENS = activation, silencing, sweep, ignition_test, busy_trials
