"""Whether an experiment ignites the network, what sustains that, and at which gain it begins."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.experiments import checks, schema
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.ignition import feedback
from bitforbit.brain.experiments.ignition.detect import Aftermath, aftermath_of
from bitforbit.brain.experiments.requests import Simulator, with_gain
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.core import devices, pool
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet
from bitforbit.core.sizes import ceil_div
from bitforbit.core.text import counted

GAINS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_HIGHER_GAINS = (1.25, 1.5, 2.0, 3.0, 4.0)  # tried until one ignites
_EDGE_STEPS = 100  # The edge is found to a hundredth.
_BINS = 150

Sweep = bool | Sequence[float]


@dataclass(frozen=True, eq=False, repr=False)
class Ignition:
    """A trial has ignited if cells still fire in `window_ms`, long after its stimuli ended at `stop_ms`."""

    name: str  # the connectome's
    gain: float
    stop_ms: float
    window_ms: tuple[float, float]
    trials: pd.DataFrame  # trial, ignited, late_spikes, late_cells
    sustainers: pd.DataFrame  # the types in excitatory loops, those that feed back most first
    quenchers: tuple[str, ...]  # the first of those types; silenced together, they end the activity
    sweep: pd.DataFrame | None  # gain, ignited_trials, late_spikes (a trial's mean), active_cells (likewise)
    edge: tuple[float | None, float | None]  # the gain under the lowest one that ignited, and that one
    course: pd.DataFrame  # one trial's spikes a second over time_ms, a column for each of its variants

    @property
    def n_ignited(self) -> int:
        return int(self.trials["ignited"].sum())

    def summary(self) -> dict[str, Any]:
        swept = {} if self.sweep is None else {"edge": self.edge, "sweep": self.sweep.to_dict("records")}
        return {
            "gain": self.gain,
            "stop_ms": self.stop_ms,
            "window_ms": self.window_ms,
            "trials": len(self.trials),
            "ignited_trials": self.trials["trial"][self.trials["ignited"]].tolist(),
            "sustainers": self.sustainers["type"].head(feedback.TESTED_ALONE).tolist(),
            "quenchers": self.quenchers,
            **swept,
        }

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the tables and a report to a new folder."""
        from bitforbit.brain.experiments.ignition import report

        return report.save(self, path, overwrite)

    def __repr__(self) -> str:
        edge = "" if self.sweep is None else f"; edge between gains {self.edge[0]} and {self.edge[1]}"
        return f"Ignition({self.n_ignited:,} of {len(self.trials):,} trials at gain {self.gain:g}{edge})"


def ignition(
    subject: Experiment | Run | str | os.PathLike[str],
    *,
    sweep: Sweep = False,
    after_ms: float | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Ignition:
    """Carry each trial of an experiment or a run on without its stimuli, and see whether it keeps firing.

    Args:
        sweep: also find the gain at which trials begin to ignite, starting from these gains or from `GAINS`.
            They replace an experiment's own gain, and multiply a run's `synapse_mv`.
        after_ms: how long to go on. The default is the experiment's, or else ten time constants (200 ms).
    """
    device, progress = devices.resolve(device).name, progress or quiet
    pool.thread_count(threads)
    sweep = checked_sweep(sweep)
    if isinstance(subject, Run):
        request = replace(subject.request, traces=None, final_state=False)
        cns, gain = subject.connectome, 1.0
    else:
        experiment = Experiment.of(subject)
        setup = experiment.setup(progress)
        cns, request, gain = setup.connectome, setup.request, setup.gain
        after_ms = experiment.keys.get("ignition", {}).get("after_ms") if after_ms is None else after_ms
    if after_ms is not None and request.parameters.steps(after_ms, "after_ms") < 4:
        raise Error("after_ms is too short to show anything. Give at least four steps.")
    return examine(Simulator(cns, device, threads), request, gain, after_ms, sweep, progress)


def checked_sweep(sweep: Sweep) -> Sweep:
    return sweep if isinstance(sweep, bool) else checks.grid(schema.GAIN)(sweep, "sweep")


def examine(
    simulator: Simulator,
    request: Request,
    gain: float,
    after_ms: float | None,
    sweep: Sweep,
    progress: Progress,
) -> Ignition:
    """`request` is at a gain of 1."""
    found = _tested(simulator, request, gain, after_ms, progress)
    if sweep is False:
        return found
    return _swept(found, simulator, request, None if sweep is True else sweep, after_ms, progress)


def _tested(
    simulator: Simulator, request: Request, gain: float, after_ms: float | None, progress: Progress
) -> Ignition:
    progress("Testing for ignition", 0, 0)
    aftermath = aftermath_of(with_gain(request, gain), after_ms)
    late = feedback.late_counts(simulator, aftermath)
    totals = late.groupby("trial")["spikes"].agg(late_spikes="sum", late_cells="size")
    trials = totals.reindex(pd.RangeIndex(request.trials, name="trial"), fill_value=0).reset_index()
    trials.insert(1, "ignited", trials["late_spikes"] > 0)
    shown = int(trials["ignited"].argmax())
    course = _course(simulator, aftermath, shown, f"gain {gain:g}")
    types, quenchers = pd.DataFrame(columns=feedback.COLUMNS), tuple[str, ...]()
    if not late.empty:
        progress("Silencing the types that may sustain it", 0, 0)
        types, quenchers, ids = feedback.sustainers(simulator, aftermath, late)
        if quenchers:
            name = f"gain {gain:g}, {counted(len(quenchers), 'type')} silenced"
            course = course.join(_course(simulator, feedback.silenced(aftermath, ids), shown, name))
    window = aftermath.before.duration_ms, aftermath.whole.duration_ms
    name = simulator.connectome.name
    return Ignition(
        name, gain, aftermath.stop_ms, window, trials, types, quenchers, None, (None, None), course
    )


def _course(simulator: Simulator, aftermath: Aftermath, trial: int, name: str) -> pd.DataFrame:
    request = aftermath.whole
    width = ceil_div(request.steps, _BINS)
    starts = np.arange(request.steps // width) * width  # The last bin takes what is left over.
    spikes = np.zeros(starts.size, np.int64)
    for block in simulator.run(replace(request, trials=trial + 1), "spikes").iter_spikes():
        bins = np.minimum(block["step"][block["trial"] == trial] // width, starts.size - 1)
        spikes += np.bincount(bins, minlength=starts.size)
    time_ms = request.parameters.time_ms
    seconds = time_ms(np.diff(starts, append=request.steps)) / 1000
    return pd.DataFrame({name: spikes / seconds}, pd.Index(time_ms(starts), name="time_ms"))


def _swept(
    found: Ignition,
    simulator: Simulator,
    request: Request,
    gains: Sequence[float] | None,
    after_ms: float | None,
    progress: Progress,
) -> Ignition:
    rows: dict[float, tuple[int, float, float]] = {}

    def ignites(gain: float) -> bool:
        progress("Sweeping the gain", 0, 0)
        aftermath = aftermath_of(with_gain(request, gain), after_ms)
        whole = simulator.tally(aftermath.whole)
        late = aftermath.late_spikes(simulator, whole=whole.spikes)
        rows[gain] = int(np.count_nonzero(late)), float(late.mean()), float(whole.active.mean())
        return bool(late.any())

    high = min([gain for gain in gains or GAINS if ignites(gain)], default=None)
    if high is None and gains is None:
        high = next(filter(ignites, _HIGHER_GAINS), None)
    low = max((gain for gain in rows if high is None or gain < high), default=None)
    while high is not None:
        floor = low or 0
        if not floor < (middle := round((floor + high) / 2 * _EDGE_STEPS) / _EDGE_STEPS) < high:
            break
        low, high = (low, middle) if ignites(middle) else (middle, high)

    course = found.course
    if low is not None and (name := f"gain {low:g}") not in course:
        shown = int(found.trials["ignited"].argmax())
        course = course.join(_course(simulator, aftermath_of(with_gain(request, low), after_ms), shown, name))
    columns = ["gain", "ignited_trials", "late_spikes", "active_cells"]
    table = pd.DataFrame([(gain, *rows[gain]) for gain in sorted(rows)], columns=columns)
    return replace(found, sweep=table, edge=(low, high), course=course)
