"""The entry point of screens."""

import os
import re
import secrets
import time
import warnings
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

from bitforbit.brain.experiments.experiment import Experiment, as_experiment
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.screens import plan, storage
from bitforbit.brain.screens.job_queue import MAX_BATCH, JobQueue
from bitforbit.brain.screens.null_sets import CellSampler
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.brain.screens.records import Records
from bitforbit.brain.screens.result import Screen, checked_alpha
from bitforbit.brain.screens.scheduler import ConnectomeSupply, dispatch
from bitforbit.brain.screens.worker import JobRunner, devices_of
from bitforbit.core import files, pool
from bitforbit.core.errors import Error, to_install, whole_number
from bitforbit.core.progress import Progress, quiet

_DEVICES = re.compile(r"(\s*(auto|cpu|reference|cuda(:[0-9]{1,4})?)\s*(,|$))+")
_JOBS_A_WORKER = 2  # One waits while another runs, so that no worker idles for a round trip.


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
        batch: Conditions in a job, up to 4,096. None aims at five seconds' work.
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
    began, progress = time.perf_counter(), progress or quiet
    experiment, alpha = as_experiment(experiment), checked_alpha(alpha)
    plan.screen_table(experiment)
    remote = _check_workers(device, executor, workers, scheduler)
    local = [] if remote else devices_of(device)
    pool.thread_count(threads)
    batch = None if batch is None else whole_number(batch, "batch", 1, MAX_BATCH)
    if folder := None if out is None else storage.FORMAT.at(out):
        storage.check_folder(folder, overwrite)

    with ExitStack() as stack:
        cluster = None if scheduler is None else stack.enter_context(_dask().connected(scheduler))
        cns = experiment.setup(progress).connectome
        # Planning may simulate the plain experiment. A GPU started here would be lost to forked workers.
        design = plan.design_of(experiment, Simulator(cns, local[0] if local else "cpu", threads, progress))
        stored = folder and storage.start(folder, design, Provenance.of(experiment), overwrite)
        design, records = (stored.design, stored.records("r+b")) if stored else (design, Records(design))
        queue = JobQueue(design, CellSampler(cns, design), records, batch, progress)
        on_gpu = all(name.strip().startswith("cuda") for name in local or device.split(","))

        if len(local) == 1:
            runner = JobRunner(cns)
            for job in queue.jobs(local[0], threads, on_gpu):
                queue.store(runner.run(job))
                queue.report_progress()
        elif queue.to_run:
            if local:
                executor = stack.enter_context(ThreadPoolExecutor(len(local), "bitforbit-screen"))
            supply = stack.enter_context(
                ConnectomeSupply(cns, stored.folder / storage.STAGED if stored else None)
            )
            if cluster:
                progress("Sending the connectome to the workers", 0, 0)
                stack.enter_context(cluster.holding(supply.key, cns, stored.salt if stored else supply.key))
                jobs = queue.jobs(device, threads or 1, on_gpu, max(cluster.threads(), 1))
                lost = _dask().LOST
                dispatch(
                    queue, jobs, cluster.executor, supply, lambda: _JOBS_A_WORKER * cluster.threads(), lost
                )
            elif executor:
                count = workers or getattr(executor, "_max_workers", None) or pool.thread_count()
                jobs = queue.jobs(device, threads or (1 if remote else None), on_gpu, count)
                dispatch(queue, jobs, executor, supply, lambda: _JOBS_A_WORKER * count)

    if stored and folder:
        folder, records, digest = _finish(stored, records, folder)
    else:
        digest = records.digest()
    wall_s, used = time.perf_counter() - began, tuple(sorted(queue.devices))
    return Screen(design, digest, alpha, folder, queue.to_run, used, wall_s, records, experiment)


def _finish(stored: storage.Stored, records: Records, folder: Path) -> tuple[Path, Records, str]:
    """Put the screen into `folder`, or else beside it. Returns where it is, its records and their digest."""
    requested = folder
    try:
        if stored.folder == folder:
            return folder, records, storage.finish(stored, records)
        storage.write(folder, True, stored.design, stored.provenance, records)
    except Error as error:
        if stored.digest is not None:
            raise  # Nothing is lost: the folder had been finished before, and is damaged.
        folder = folder.resolve().with_name(f"{files.short_name(folder.resolve())}-{secrets.token_hex(3)}")
        storage.write(folder, False, stored.design, stored.provenance, records)
        warnings.warn(f"{error} The screen was saved in {folder} instead.", stacklevel=3)
    if stored.folder != requested:
        storage.remove_replacements(requested)
    return folder, *storage.read_finished(folder)[1:]


def _check_workers(device: str, executor: object, workers: int | None, scheduler: str | None) -> bool:
    """Returns whether workers run the jobs. They look for their devices themselves."""
    if executor is not None and not isinstance(executor, Executor):
        raise Error(
            f"executor is a {type(executor).__name__}. Give a concurrent.futures.Executor, or for Dask the "
            "scheduler's address as scheduler=."
        )
    if executor is not None and scheduler is not None:
        raise Error("Both an executor and a scheduler are given. Keep one.")
    if workers is not None and executor is None:
        raise Error("workers is the size of an executor, and there is none. Give executor=, or use threads=.")
    if workers is not None:
        whole_number(workers, "workers", 1, 1 << 20)
    if scheduler is not None and not (isinstance(scheduler, str) and scheduler.strip()):
        raise Error(f"scheduler is {scheduler!r:.80}. Give an address, as in tcp://10.0.0.1:8786.")
    if not isinstance(device, str) or not _DEVICES.fullmatch(device) or device.rstrip().endswith(","):
        raise Error(f"There is no device {device!r}. Choose auto, cpu, cuda, cuda:N or reference, or a list.")
    return executor is not None or scheduler is not None


def _dask() -> ModuleType:
    try:
        from bitforbit.brain.screens import dask_executor
    except ImportError as error:
        raise Error(f"Dask does not load ({error}). Run: {to_install('cluster')}") from error
    return dask_executor
