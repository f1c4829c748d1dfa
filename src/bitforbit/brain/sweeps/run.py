"""The entry point of sweeps."""

import itertools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments import edits
from bitforbit.brain.experiments.batched_series import Series
from bitforbit.brain.experiments.experiment import Experiment, as_experiment
from bitforbit.brain.screens.conditions import Rewiring, Work, Workload
from bitforbit.brain.screens.execution import Execution
from bitforbit.brain.sweeps import plan, storage
from bitforbit.brain.sweeps.design import Design
from bitforbit.brain.sweeps.result import Sweep
from bitforbit.core.progress import Progress, quiet


def sweep(
    experiment: Experiment | str | os.PathLike[str],
    axes: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    threads: int | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    batch: int | None = None,
    alpha: float = 0.05,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Sweep:
    """Run an experiment at every point of a grid of rates, currents, model parameters, edits and sign rules.

    A trial has the same random numbers at every point, so points can be compared trial by trial. Every point
    is also tested for ignition. Devices, workers and batches never change the result.

    Args:
        experiment: An `Experiment` with read-outs, or the path of its TOML file. Any screen in it is not run.
        axes: The values to try for each dotted key of the experiment, such as "stimuli.sugar.hz", "silence",
            "parameters.noise_mv", "edits.gain", "edits.signs.glutamate" or "edits.sign_draw". A stimulus goes
            by its name, its cells or its number from 1. None is the experiment's own `sweep`.
        out: A folder, in which points are stored as they end. If it holds part of this sweep, the rest is
            run. `Sweep.save` adds the tables and the report. None keeps nothing.
        device: As for `simulate`, but "auto" and "cuda" take every GPU, and "cuda:0,cuda:2" takes those. With
            an executor or a scheduler it is each worker's.
        threads: CPU threads; None is every core, or one for each job of an executor or a scheduler.
        executor: Any `concurrent.futures.Executor`. It is left running.
        workers: How many jobs that executor runs at once, if it is not one of the standard library's.
        scheduler: The address of a Dask scheduler.
        batch: Points in a job, up to 4,096. None aims at half a second's work.
        alpha: Intervals cover 1 - alpha. It is also the false discovery rate of `Sweep.effects`.
        overwrite: Replace a sweep that `out` holds. It stays until the new one is finished.
        progress: Called with what is being done, the work finished and the work in all.

    Returns:
        The finished sweep. If `out` was taken while it ran, it is saved beside that folder with a warning,
        and its `path` says where.

    Raises:
        Error: A key fits nothing in the experiment, some point cannot be run, a limit is exceeded, `out`
            holds something else, or a worker was lost. Points that had ended are kept in `out`.

    Examples:
        >>> from bitforbit import brain
        >>> taste = brain.Experiment(
        ...     brain.synthetic(1500),
        ...     duration_ms=60,
        ...     trials=4,
        ...     stimuli=[{"name": "sugar", "cells": "class=gustatory", "hz": 100}],
        ...     readouts=["superclass=cb_motor"],
        ... )
        >>> doses = brain.sweep(taste, {"stimuli.sugar.hz": [0, 100, 200]})
        >>> doses.table["rate_hz"].is_monotonic_increasing
        True
    """
    experiment, progress = as_experiment(experiment), progress or quiet
    given = plan.checked_axes(experiment, axes)
    execution = Execution(
        storage.FORMAT, out, overwrite, device, threads, executor, workers, scheduler, batch, alpha, progress
    )
    with execution.connected():
        design, provenance = plan.design_of(experiment, given, progress)
        cns = experiment.setup().original
        done = execution.run(cns, design, lambda: provenance, _workload)
    return Sweep(**vars(done), _provenance=provenance, _given=cns)


def _workload(design: Design) -> Workload:
    def take(first: int, stop: int) -> Work:
        wiring = design.points[design.order[first]].wiring
        points = itertools.takewhile(lambda at: design.points[at].wiring == wiring, design.order[first:stop])
        rewiring = (
            Rewiring(wiring, partial(_edited, design.edits(wiring))) if design.wirings[wiring] else None
        )
        return Work(rewiring, tuple(Series(design.request_at(point)) for point in points))

    return Workload("sweep", take, design.trials * design.duration_ms / 1000)


def _edited(declared: Sequence[edits.Edit], cns: Connectome) -> Connectome:
    return edits.applied(cns, declared)[0]
