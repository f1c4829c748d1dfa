"""Whether an experiment ignites the network, what sustains that, and at which gain it begins."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bitforbit.brain.experiments.experiment import Experiment, as_experiment
from bitforbit.brain.experiments.ignition import feedback
from bitforbit.brain.experiments.ignition.continuation import Continuation
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.request import Request
from bitforbit.brain.results.run import Run
from bitforbit.core import devices, pool
from bitforbit.core.progress import Progress, quiet
from bitforbit.core.sizes import ceil_div
from bitforbit.core.text import counted

GAINS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_HIGHER_GAINS = (1.25, 1.5, 2.0, 3.0, 4.0)  # tried until one ignites
_EDGE_STEPS = 100  # The critical gain is found to a hundredth.
_TIME_BINS = 150

Sweep = bool | Sequence[float]


@dataclass(frozen=True, eq=False, repr=False)
class Ignition:
    """Which trials kept firing long after their stimuli ended, and which cell types sustained that.

    Attributes:
        name: The connectome's name.
        model: The neuron model's name.
        gain: The synaptic gain that was tested.
        stop_ms: When the last stimulus ends, in ms.
        window_ms: The start and end of the time, in ms, in which any spike means that a trial has ignited.
            Where cells fire unprovoked, as with noise, only spikes well beyond that baseline count.
        trials: A row for each trial: `trial`, `ignited`, `late_spikes` and `late_cells`.
        sustainers: The types that fire late and lie on excitatory loops, by falling `feedback_share`. For
            the first ten, `left_if_silenced` is the share of late spikes left with that type silenced.
        quenchers: The first of those types, which end the activity when they are silenced together.
        sweep: A row for each gain that was tried: `gain`, `ignited_trials`, and a trial's mean `late_spikes`
            and `active_cells`. None without a sweep.
        edge: The gain just under the lowest one that ignited a trial, and that one. Either may be None.
        course: One trial's spikes a second by `time_ms`, with a column for each gain or silencing shown.
    """

    name: str
    model: str
    gain: float
    stop_ms: float
    window_ms: tuple[float, float]
    trials: pd.DataFrame
    sustainers: pd.DataFrame
    quenchers: tuple[str, ...]
    sweep: pd.DataFrame | None
    edge: tuple[float | None, float | None]
    course: pd.DataFrame

    @property
    def n_ignited(self) -> int:
        """The number of trials that ignited."""
        return int(self.trials["ignited"].sum())

    def summary(self) -> dict[str, Any]:
        """Gather the main findings.

        Returns:
            Plain values by name, as `bitforbit brain ignition --json` prints them.
        """
        swept = {} if self.sweep is None else {"edge": self.edge, "sweep": self.sweep.to_dict("records")}
        return {
            "model": self.model,
            "gain": self.gain,
            "stop_ms": self.stop_ms,
            "window_ms": self.window_ms,
            "trials": len(self.trials),
            "ignited_trials": self.trials["trial"][self.trials["ignited"]].tolist(),
            "sustainers": self.sustainers["type"].head(feedback.TYPES_TESTED_ALONE).tolist(),
            "quenchers": self.quenchers,
            **swept,
        }

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the tables and a report to a new folder.

        Args:
            path: The folder.
            overwrite: Replace an earlier ignition test there. Nothing else is ever replaced.

        Returns:
            The folder.

        Raises:
            Error: The folder is taken, or cannot be written.
        """
        from bitforbit.brain.experiments.ignition import report

        return report.save(self, path, overwrite)

    def __repr__(self) -> str:
        edge = "" if self.sweep is None else f"; edge between gains {self.edge[0]} and {self.edge[1]}"
        trials = f"{self.n_ignited:,} of {len(self.trials):,} trials"
        return f"Ignition({trials} of {self.model} at gain {self.gain:g}{edge})"


def ignition(
    subject: Experiment | Run | str | os.PathLike[str],
    *,
    sweep: Sweep = False,
    after_ms: float | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Ignition:
    """Find out whether activity outlasts the stimuli, which cell types sustain it, and from which gain on.

    Args:
        subject: An experiment, the path of its TOML file, or a run.
        sweep: Also find the gain at which trials begin to ignite. True starts from gains of 0.1 to 1, and
            goes up to 4 if none ignites; a list gives the gains to start from. They replace an experiment's
            own gain, and multiply the strength of a run's synapses.
        after_ms: How long to go on after the last stimulus, in ms. None is the experiment's, or else ten
            time constants (200 ms).
        device: "auto", "cpu", "cuda", "cuda:N" or "reference".
        threads: CPU threads; None uses every core.
        progress: Called with what is being done, the work finished and the work in all.

    Returns:
        The trials that ignited, the types that sustain them, and any sweep.

    Raises:
        Error: The experiment cannot be run, or an argument is out of range.

    Examples:
        >>> from bitforbit import brain
        >>> sound = brain.Experiment(
        ...     brain.synthetic(1500), duration_ms=80, stimuli=[{"cells": "subclass=auditory", "hz": 200}]
        ... )
        >>> brain.ignition(sound)
        Ignition(1 of 1 trials of malecns at gain 1)
    """
    device, progress = devices.resolve(device).name, progress or quiet
    pool.thread_count(threads)
    sweep = checked_sweep(sweep)
    if isinstance(subject, Run):
        request = replace(subject.request, traces=None, final_state=False)
        cns, gain = subject.connectome, 1.0
    else:
        experiment = as_experiment(subject)
        setup = experiment.setup(progress)
        cns, request, gain = setup.connectome, setup.request, setup.gain
        after_ms = experiment.config.ignition.after_ms if after_ms is None else after_ms
    return analyse(Simulator(cns, device, threads), request, gain, after_ms, sweep, progress)


def checked_sweep(sweep: Sweep) -> Sweep:
    from bitforbit.brain.experiments import config, validation

    return sweep if isinstance(sweep, bool) else validation.validated(config.Gains, sweep, "sweep")


def analyse(
    simulator: Simulator,
    request: Request,
    gain: float,
    after_ms: float | None,
    sweep: Sweep,
    progress: Progress,
) -> Ignition:
    """Test `request`, whose own gain is 1, at `gain`."""

    def at_gain(gain: float) -> Continuation:
        return Continuation.of(request.with_gain(gain), after_ms)

    result = _test(simulator, at_gain(gain), gain, progress)
    if sweep is False:
        return result
    return _with_sweep(result, simulator, at_gain, None if sweep is True else sweep, progress)


def _test(simulator: Simulator, continuation: Continuation, gain: float, progress: Progress) -> Ignition:
    progress("Testing for ignition", 0, 0)
    request, (late, spikes) = continuation.request, feedback.late_counts(simulator, continuation)
    cells = np.bincount(late["trial"], minlength=request.trials)
    trials = pd.DataFrame(
        {"trial": range(request.trials), "ignited": spikes > 0, "late_spikes": spikes, "late_cells": cells}
    )
    shown = int(trials["ignited"].argmax())
    course = _time_course(simulator, request, shown, f"gain {gain:g}")
    types, quenchers = pd.DataFrame(columns=feedback.COLUMNS), tuple[str, ...]()
    if not late.empty:
        progress("Silencing the types that may sustain it", 0, 0)
        types, quenchers, ids = feedback.sustainers(simulator, continuation, late, spikes)
        if quenchers:
            name = f"gain {gain:g}, {counted(len(quenchers), 'type')} silenced"
            course = course.join(_time_course(simulator, continuation.silenced(ids).request, shown, name))
    return Ignition(
        simulator.connectome.name, request.model, gain, continuation.stop_ms, continuation.window_ms, trials,
        types, quenchers, None, (None, None), course,
    )  # fmt: skip


def _time_course(simulator: Simulator, request: Request, trial: int, name: str) -> pd.DataFrame:
    width = ceil_div(request.steps, _TIME_BINS)
    starts = np.arange(request.steps // width) * width  # The last bin takes what is left over.
    spikes = np.zeros(starts.size, np.int64)
    for block in simulator.run(replace(request, trials=trial + 1), "spikes").iter_spikes():
        bins = np.minimum(block["step"][block["trial"] == trial] // width, starts.size - 1)
        spikes += np.bincount(bins, minlength=starts.size)
    time_ms = request.parameters.time_ms
    seconds = time_ms(np.diff(starts, append=request.steps)) / 1000
    return pd.DataFrame({name: spikes / seconds}, pd.Index(time_ms(starts), name="time_ms"))


def _with_sweep(
    result: Ignition,
    simulator: Simulator,
    at_gain: Callable[[float], Continuation],
    gains: Sequence[float] | None,
    progress: Progress,
) -> Ignition:
    """Try the gains, and then bisect the gap under the lowest one that ignites."""
    rows: dict[float, tuple[int, float, float]] = {}

    def ignites(gain: float) -> bool:
        progress("Sweeping the gain", 0, 0)
        late, active = at_gain(gain).late_and_active(simulator)
        rows[gain] = int(np.count_nonzero(late)), float(late.mean()), float(active.mean())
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

    course = result.course
    if low is not None and (name := f"gain {low:g}") not in course:
        shown = int(result.trials["ignited"].argmax())
        course = course.join(_time_course(simulator, at_gain(low).request, shown, name))
    columns = ["gain", "ignited_trials", "late_spikes", "active_cells"]
    table = pd.DataFrame([(gain, *rows[gain]) for gain in sorted(rows)], columns=columns)
    return replace(result, sweep=table, edge=(low, high), course=course)
