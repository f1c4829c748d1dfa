"""The entry point of screens."""

import os
from concurrent.futures import Executor
from functools import partial

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.batched_series import Series
from bitforbit.brain.experiments.experiment import Experiment, as_experiment
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.screens import plan, storage
from bitforbit.brain.screens.conditions import Rewiring, Work, Workload
from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.execution import Execution
from bitforbit.brain.screens.null_sets import CellSampler
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.brain.screens.result import Screen
from bitforbit.brain.screens.shuffled_wiring import shuffled
from bitforbit.core.progress import Progress, quiet


def screen(
    experiment: Experiment | str | os.PathLike[str],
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
) -> Screen:
    """Silence or activate each candidate of an experiment in turn, and rank the effects on its read-outs.

    Every condition is also tested for ignition. Devices, workers and batches never change the result.

    Args:
        experiment: An `Experiment` with a screen, or the path of its TOML file.
        out: A folder, in which conditions are stored as they end. If it holds part of this screen, the rest
            is run. `Screen.save` adds the tables and the report. None keeps nothing.
        device: As for `simulate`, but "auto" and "cuda" take every GPU, and "cuda:0,cuda:2" takes those. With
            an executor or a scheduler it is each worker's.
        threads: CPU threads; None is every core, or one for each job of an executor or a scheduler.
        executor: Any `concurrent.futures.Executor`. It is left running.
        workers: How many jobs that executor runs at once, if it is not one of the standard library's.
        scheduler: The address of a Dask scheduler.
        batch: Conditions in a job, up to 4,096. None aims at five seconds' work, or half a second's if
            they activate.
        alpha: The false discovery rate of `significant`. Intervals cover 1 - alpha.
        overwrite: Replace a screen that `out` holds. It stays until the new one is finished, which can be
            interrupted and resumed like any other.
        progress: Called with what is being done, the work finished and the work in all.

    Returns:
        The finished screen. If `out` was taken while it ran, it is saved beside that folder with a warning,
        and its `path` says where.

    Raises:
        Error: The experiment cannot be run or exceeds a limit, `out` holds something else, or a worker was
            lost. Conditions that had ended are kept in `out`.

    Examples:
        >>> from bitforbit import brain
        >>> taste = brain.Experiment(
        ...     brain.synthetic(1500),
        ...     duration_ms=60,
        ...     trials=4,
        ...     stimuli=[{"cells": "class=gustatory", "hz": 200}],
        ...     readouts=["superclass=cb_motor"],
        ...     screen={"action": "silence", "most_active": 3},
        ... )
        >>> brain.screen(taste).effects["rank"].tolist()
        [1, 2, 3]
    """
    experiment, progress = as_experiment(experiment), progress or quiet
    plan.screen_table(experiment)
    execution = Execution(
        storage.FORMAT, out, overwrite, device, threads, executor, workers, scheduler, batch, alpha, progress
    )
    with execution.connected():
        cns = experiment.setup(progress).connectome
        # Planning may simulate the plain experiment. A GPU started here would be lost to forked workers.
        simulator = Simulator(cns, next(iter(execution.local), "cpu"), threads, progress)
        design = plan.design_of(experiment, simulator)
        done = execution.run(cns, design, partial(Provenance.of, experiment), partial(_workload, cns))
    return Screen(**vars(done), _made_from=experiment)


def _workload(cns: Connectome, design: Design) -> Workload:
    sampler, request = CellSampler(cns, design), design.request

    def take(first: int, stop: int) -> Work:
        _, shuffle, level, *_ = design.condition(first)
        stop = min(stop, design.control(shuffle, level) + design.block_size(shuffle))
        cells = tuple(sampler.cells(design.condition(number)) for number in range(first, stop))
        rewiring = (
            Rewiring(shuffle, partial(shuffled, seed=request.seed, number=shuffle)) if shuffle else None
        )
        return Work(rewiring, (Series(design.request_at(level), design.action_at(level), cells),))

    return Workload("screen", take, request.trials * request.duration_ms / 1000, design.action == "silence")
