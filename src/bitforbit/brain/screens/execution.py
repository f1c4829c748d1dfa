"""Runs the conditions that a screen or a sweep still lacks, here or on workers, and stores them."""

import os
import re
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Generic

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.screens.conditions import Workload
from bitforbit.brain.screens.finished import Finished
from bitforbit.brain.screens.folders import STAGED, D, ResumableFormat, Stored, remove_replacements
from bitforbit.brain.screens.job_queue import MAX_BATCH, JobQueue
from bitforbit.brain.screens.provenance import Provenance
from bitforbit.brain.screens.records import Records
from bitforbit.brain.screens.scheduler import ConnectomeSupply, dispatch
from bitforbit.brain.screens.statistics import checked_alpha
from bitforbit.brain.screens.worker import JobRunner, devices_of
from bitforbit.core import files, pool
from bitforbit.core.errors import Error, to_install, whole_number
from bitforbit.core.progress import Progress

_DEVICES = re.compile(r"(\s*(auto|cpu|reference|cuda(:[0-9]{1,4})?)\s*(,|$))+")
_JOBS_A_WORKER = 2  # One waits while another runs, so that no worker idles for a round trip.


class Execution(Generic[D]):
    """The arguments that `screen` and `sweep` share, checked before anything is loaded."""

    def __init__(
        self,
        format: ResumableFormat[D],
        out: str | os.PathLike[str] | None,
        overwrite: bool,
        device: str,
        threads: int | None,
        executor: Executor | None,
        workers: int | None,
        scheduler: str | None,
        batch: int | None,
        alpha: float,
        progress: Progress,
    ) -> None:
        self._began, self._alpha = time.perf_counter(), checked_alpha(alpha)
        _check_workers(device, executor, workers, scheduler)
        # Workers look for their devices themselves.
        self.local = devices_of(device) if executor is None and scheduler is None else []
        pool.thread_count(threads)
        self._batch = None if batch is None else whole_number(batch, "batch", 1, MAX_BATCH)
        self._folder = None if out is None else format.at(out)
        if self._folder:
            format.check_folder(self._folder, overwrite)
        self._format, self._overwrite, self._progress = format, overwrite, progress
        self._device, self._threads = device, threads
        self._executor, self._workers, self._scheduler = executor, workers, scheduler
        self._cluster: Any = None

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Planning and `run` go within this, so that a wrong address is found before any long work."""
        with ExitStack() as stack:
            if self._scheduler is not None:
                self._cluster = stack.enter_context(_dask().connected(self._scheduler))
            yield

    def run(
        self,
        cns: Connectome,
        design: D,
        provenance: Callable[[], Provenance],
        workload: Callable[[D], Workload],
    ) -> Finished[D]:
        """`workload` gets the design that is run, which for a resumed folder may keep earlier rules."""
        folder = self._folder
        stored = self._format.start(folder, design, provenance(), self._overwrite) if folder else None
        design, records = (stored.design, stored.records("r+b")) if stored else (design, Records(design))
        queue = JobQueue(design.recording, workload(design), records, self._batch, self._progress)
        self._simulate(cns, queue, stored)
        if stored and folder:
            folder, records, digest = self._finish(stored, records, folder)
        else:
            digest = records.digest()
        devices, wall_s = tuple(sorted(queue.devices)), time.perf_counter() - self._began
        return Finished(design, digest, self._alpha, folder, queue.to_run, devices, wall_s, records)

    def _simulate(self, cns: Connectome, queue: JobQueue, stored: Stored[D] | None) -> None:
        device, threads, local, cluster = self._device, self._threads, self.local, self._cluster
        on_gpu = all(name.strip().startswith("cuda") for name in local or device.split(","))
        if len(local) == 1:
            runner = JobRunner(cns)
            for job in queue.jobs(local[0], threads, on_gpu):
                queue.store(runner.run(job))
                queue.report_progress()
            return
        if not queue.to_run:
            return
        with ExitStack() as stack:
            executor = self._executor
            if local:
                executor = stack.enter_context(ThreadPoolExecutor(len(local), "bitforbit-screen"))
            supply = stack.enter_context(ConnectomeSupply(cns, stored.folder / STAGED if stored else None))
            if cluster:
                self._progress("Sending the connectome to the workers", 0, 0)
                stack.enter_context(cluster.holding(supply.key, cns, stored.salt if stored else supply.key))
                jobs = queue.jobs(device, threads or 1, on_gpu, max(cluster.threads(), 1))
                lost = _dask().LOST
                dispatch(
                    queue, jobs, cluster.executor, supply, lambda: _JOBS_A_WORKER * cluster.threads(), lost
                )
            elif executor:
                count = self._workers or getattr(executor, "_max_workers", None) or pool.thread_count()
                jobs = queue.jobs(device, threads or (None if local else 1), on_gpu, count)
                dispatch(queue, jobs, executor, supply, lambda: _JOBS_A_WORKER * count)

    def _finish(self, stored: Stored[D], records: Records, folder: Path) -> tuple[Path, Records, str]:
        """Put the result into `folder`, or beside it. Returns where it is, its records and their digest."""
        format, requested = self._format, folder
        try:
            if stored.folder == folder:
                return folder, records, format.finish(stored, records)
            format.write(folder, True, stored.design, stored.provenance, records)
        except Error as error:
            if stored.digest is not None:
                raise  # Nothing is lost: the folder had been finished before, and is damaged.
            folder = folder.resolve().with_name(
                f"{files.short_name(folder.resolve())}-{secrets.token_hex(3)}"
            )
            format.write(folder, False, stored.design, stored.provenance, records)
            warnings.warn(f"{error} The {format.kind} was saved in {folder} instead.", stacklevel=4)
        if stored.folder != requested:
            remove_replacements(requested)
        return folder, *format.open_finished(folder)[1:]


def _check_workers(device: str, executor: object, workers: int | None, scheduler: str | None) -> None:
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


def _dask() -> ModuleType:
    try:
        from bitforbit.brain.screens import dask_executor
    except ImportError as error:
        raise Error(f"Dask does not load ({error}). Run: {to_install('cluster')}") from error
    return dask_executor
