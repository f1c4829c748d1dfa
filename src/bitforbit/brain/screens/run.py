"""The entry point of screens."""

import os
import re
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from types import ModuleType

from bitforbit.brain.experiments import checks
from bitforbit.brain.experiments.experiment import Experiment
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.screens import plan, storage
from bitforbit.brain.screens.job_queue import MAX_BATCH, Queue
from bitforbit.brain.screens.null_sets import Chooser
from bitforbit.brain.screens.provenance import Origin
from bitforbit.brain.screens.records import Records
from bitforbit.brain.screens.result import ALPHA, Screen
from bitforbit.brain.screens.scheduler import Courier, dispatch
from bitforbit.brain.screens.worker import Host, devices_of
from bitforbit.core import pool
from bitforbit.core.errors import Error, to_install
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
    """Run an experiment's screen. Where and in what pieces it runs never changes the result.

    Args:
        experiment: an `Experiment` with a screen, or the path of its TOML file.
        out: a folder, in which conditions are stored as they end. If it holds part of this screen, the rest
            is done. `Screen.save` adds the tables and the report.
        device: as for `simulate`, but "auto" and "cuda" take every GPU, and "cuda:0,cuda:2" takes those. With
            an executor or a scheduler it is each worker's.
        threads: CPU threads; None is every core, or one for each job of an executor or a scheduler.
        executor: any `concurrent.futures.Executor`. It is left running.
        workers: how many jobs that executor runs at once, if it is not one of the standard library's.
        scheduler: the address of a Dask scheduler.
        batch: conditions in a job. None aims at five seconds' work.
        alpha: the false discovery rate of `significant`; intervals cover 1 - alpha.
        overwrite: start afresh in a folder that holds a screen.
    """
    began, progress = time.perf_counter(), progress or quiet
    experiment, alpha = Experiment.of(experiment), ALPHA(alpha, "alpha")
    plan.check(experiment)
    remote = _check_workers(device, executor, workers, scheduler)
    local = [] if remote else devices_of(device)
    pool.thread_count(threads)
    batch = None if batch is None else checks.whole(1, MAX_BATCH)(batch, "batch")
    if folder := None if out is None else storage.FORMAT.at(out):
        storage.check_place(folder, overwrite)

    with ExitStack() as stack:
        cluster = None if scheduler is None else stack.enter_context(_dask().connected(scheduler))
        cns = experiment.setup(progress).connectome
        # Planning may simulate the plain experiment. A GPU started here would be lost to forked workers.
        design = plan.design_of(experiment, Simulator(cns, local[0] if local else "cpu", threads, progress))
        stored = folder and storage.opened(folder, design, Origin.of(experiment), overwrite)
        records = stored.records("r+b") if stored else Records(design)
        queue = Queue(design, Chooser(cns, design), records, batch, progress)
        on_gpu = all(each.strip().startswith("cuda") for each in local or device.split(","))

        if len(local) == 1:
            host = Host(cns)
            for job in queue.jobs(local[0], threads, on_gpu):
                queue.store(host.do(job))
                queue.tell()
        elif queue.wanted:
            if local:
                executor = stack.enter_context(ThreadPoolExecutor(len(local), "bitforbit-screen"))
            courier = stack.enter_context(Courier(cns, folder and folder / storage.STAGED))
            if cluster:
                progress("Sending the connectome to the workers", 0, 0)
                stack.enter_context(cluster.holding(courier.key, cns, stored.salt if stored else courier.key))
                jobs = queue.jobs(device, threads or 1, on_gpu, max(cluster.threads(), 1))
                dispatch(
                    queue,
                    jobs,
                    cluster.executor,
                    courier,
                    lambda: _JOBS_A_WORKER * cluster.threads(),
                    _dask().LOST,
                )
            elif executor:
                count = workers or getattr(executor, "_max_workers", None) or pool.thread_count()
                jobs = queue.jobs(device, threads or (1 if remote else None), on_gpu, count)
                dispatch(queue, jobs, executor, courier, lambda: _JOBS_A_WORKER * count)

    digest = storage.finish(stored, records) if stored else records.digest()
    wall_s, used = time.perf_counter() - began, tuple(sorted(queue.devices))
    return Screen(design, digest, alpha, folder, queue.wanted, used, wall_s, records, experiment)


def _check_workers(device: str, executor: object, workers: int | None, scheduler: str | None) -> bool:
    """Whether others do the work. Their devices are theirs to find."""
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
        checks.whole(1, 1 << 20)(workers, "workers")
    if scheduler is not None:
        checks.text(scheduler, "scheduler")
    if not isinstance(device, str) or not _DEVICES.fullmatch(device) or device.rstrip().endswith(","):
        raise Error(f"There is no device {device!r}. Choose auto, cpu, cuda, cuda:N or reference, or a list.")
    return executor is not None or scheduler is not None


def _dask() -> ModuleType:
    try:
        from bitforbit.brain.screens import dask_executor as cluster
    except ImportError as error:
        raise Error(f"Dask does not load ({error}). Run: {to_install('cluster')}") from error
    return cluster
