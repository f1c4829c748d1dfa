"""Time what people do with the simulator: a silencing screen, a closed loop, and Shiu's model."""

import functools
import hashlib
import itertools
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit import brain
from bitforbit.brain.results.run import DESCENDING, MOTOR
from bitforbit.core import rng
from bitforbit.core.progress import Progress, quiet
from bitforbit.core.sizes import ceil_div
from bitforbit.studies.brain.baselines import brian2_standalone as standalone
from bitforbit.studies.brain.bench.run import Choices
from bitforbit.studies.brain.bench.workloads import MAX_BRIAN2_REPEATS, connectome_at
from bitforbit.studies.brain.workloads import PARAMETERS, Load, load_on
from bitforbit.studies.harness.timing import repeated, timed

SILENCED_CELLS, TRIALS = 128, 32
CALL_STEPS = 20


@dataclass(frozen=True)
class ScreenTiming:
    device: str
    duration_ms: float
    trials: int  # of all conditions, the control among them
    wall_s: float
    realtime_factor: float  # summed over trials
    over_brian2: float | None
    digest: str


@dataclass(frozen=True)
class LoopTiming:
    device: str
    duration_ms: float
    median_call_s: float
    mean_call_s: float
    slowest_hundredth_s: float  # the 99th percentile
    slowest_call_s: float
    kept_cells: int
    digest: str  # of every call's counts


@dataclass(frozen=True)
class ModelTiming:
    device: str
    load: str
    duration_ms: float
    malecns_s: float
    shiu_s: float
    malecns_spikes: int
    shiu_spikes: int
    digest: str  # Shiu's model's


@dataclass(frozen=True)
class Workflows:
    connectome: str
    seed: int
    devices: Mapping[str, str]  # their descriptions
    screens: tuple[ScreenTiming, ...]
    loops: tuple[LoopTiming, ...]
    models: tuple[ModelTiming, ...]
    notes: tuple[str, ...]

    @property
    def differences(self) -> list[str]:
        digests: dict[str, dict[str, str]] = {}
        named: list[tuple[str, ScreenTiming | LoopTiming | ModelTiming]] = [
            *(("The screen", each) for each in self.screens),
            *(("The closed loop", each) for each in self.loops),
            *((f"Shiu's model, {each.load}, {each.duration_ms:g} ms,", each) for each in self.models),
        ]
        for name, each in named:
            digests.setdefault(name, {})[each.digest] = each.device
        return [
            f"{name} differs between {' and '.join(found.values())}."
            for name, found in digests.items()
            if len(found) > 1
        ]

    def summary(self) -> dict[str, Any]:
        return {"passed": not self.differences, "differences": self.differences, **asdict(self)}


def measure(
    connectome: Path | None,
    choices: Choices,
    *,
    rivals: bool = True,
    brian2_python: str | None = None,
    progress: Progress = quiet,
) -> Workflows:
    """The screen's trials last the shortest of the durations, and the closed loop the longest."""
    on_cpu = any(device.kind == "cpu" for device in choices.devices)
    found = standalone.find(brian2_python) if rivals and on_cpu else None
    cns = connectome_at(connectome, progress)
    sparse, names = load_on(cns, "sparse", choices.seed), [device.name for device in choices.devices]
    outputs = cns.ids[cns.neurons["superclass"].isin(DESCENDING + MOTOR)]
    return Workflows(
        cns.name,
        choices.seed,
        {device.name: device.description for device in choices.devices},
        tuple(_screen(cns, sparse, outputs, each, choices, found and found[0], progress) for each in names),
        tuple(_loop(cns, sparse, outputs, each, choices, progress) for each in names),
        tuple(
            _models(cns, load_on(cns, load, choices.seed), duration_ms, device, choices, progress)
            for device, load, duration_ms in itertools.product(names, choices.loads, choices.durations_ms)
        ),
        (standalone.MISSING,) if rivals and on_cpu and not found else (),
    )


def _screen(
    cns: brain.Connectome,
    load: Load,
    outputs: np.ndarray,
    device: str,
    choices: Choices,
    python: str | None,
    progress: Progress,
) -> ScreenTiming:
    """The most active cells fire in every trial, so no trial can be copied from the control."""
    duration_ms = min(choices.durations_ms)
    common: dict[str, Any] = {"duration_ms": duration_ms, "trials": TRIALS, "seed": load.seed}
    fired = brain.simulate(cns, load.stimulus, **common, record="counts", device=device).counts
    cells = fired.groupby("id")["spikes"].sum().nlargest(SILENCED_CELLS).index.to_numpy()

    def whole() -> brain.Screen:
        screen = {"action": "silence", "candidates": [cells]}
        experiment = brain.Experiment(
            cns, **common, stimuli=[load.stimulus], readouts=[outputs], screen=screen
        )
        return brain.screen(experiment, device=device, threads=choices.threads)

    screen, walls_s = repeated(whole, choices.repeats, f"A screen on {device}", progress)
    trials, wall_s, over_brian2 = (1 + cells.size) * TRIALS, statistics.median(walls_s), None
    if python and device == "cpu":
        progress("One trial in Brian2", 0, 0)
        with standalone.Standalone(python, cns, load) as rival:
            steps, repeats = (
                PARAMETERS.steps(duration_ms, "duration_ms"),
                min(choices.repeats, MAX_BRIAN2_REPEATS),
            )
            trial_s = min(statistics.median(rival.run(steps, threads, repeats)[0]) for threads in (0, 1))
        over_brian2 = trials * trial_s / choices.threads / wall_s  # It would run a trial on each core.
    return ScreenTiming(
        device, duration_ms, trials, wall_s, trials * duration_ms / 1000 / wall_s, over_brian2, screen.digest
    )


def _loop(
    cns: brain.Connectome, load: Load, outputs: np.ndarray, device: str, choices: Choices, progress: Progress
) -> LoopTiming:
    """Each call gives every driven cell a new rate, within half of the load's."""
    progress(f"A closed loop on {device}", 0, 0)
    duration_ms = max(choices.durations_ms)
    calls = ceil_div(PARAMETERS.steps(duration_ms, "duration_ms"), CALL_STEPS)
    words = rng.philox((np.arange(calls)[:, None], np.arange(load.ids.size), 0, 0), rng.halves(load.seed))[0]
    rates = load.hz * (0.5 + words / 2**32)
    for _ in range(2):  # The first warms up.
        simulation = brain.Simulation(
            cns, load.ids, outputs, seed=load.seed, device=device, threads=choices.threads
        )
        digest, walls_s = hashlib.sha256(), []
        for hz in rates:
            counts, wall_s = timed(simulation.step, CALL_STEPS, hz)
            digest.update(counts.astype("<i8", copy=False).data)
            walls_s.append(wall_s)
    median, hundredth, slowest = np.percentile(walls_s, [50, 99, 100]).tolist()
    mean = statistics.fmean(walls_s)
    return LoopTiming(
        device, duration_ms, median, mean, hundredth, slowest, simulation.kept_cells, digest.hexdigest()
    )


def _models(
    cns: brain.Connectome, load: Load, duration_ms: float, device: str, choices: Choices, progress: Progress
) -> ModelTiming:
    call = functools.partial(
        brain.simulate,
        cns,
        load.stimulus,
        duration_ms,
        seed=load.seed,
        device=device,
        threads=choices.threads,
    )
    (ours, ours_s), (theirs, theirs_s) = (
        repeated(
            functools.partial(call, model=model),
            choices.repeats,
            f"{model} on {device}: {load.name}",
            progress,
        )
        for model in ("malecns", "shiu")
    )
    return ModelTiming(
        device, load.name, duration_ms, statistics.median(ours_s), statistics.median(theirs_s),
        ours.n_spikes, theirs.n_spikes, theirs.digest,
    )  # fmt: skip
