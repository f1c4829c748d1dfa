"""Runs jobs on any executor, a few at a time, and stores each as it ends."""

import contextlib
import secrets
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from pathlib import Path

from bitforbit import __version__
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.screens.job_queue import JobQueue
from bitforbit.brain.screens.worker import (
    ConnectomeMissing,
    Job,
    JobResult,
    JobRunner,
    StoredConnectome,
    Task,
    process_state,
)
from bitforbit.core.errors import Error

_POLL_S = 1  # for new workers, and for Ctrl-C where a wait cannot be interrupted


class ConnectomeSupply:
    """Gets the connectome to each worker once. An executor cannot address a worker, so they fetch it.

    Threads find it in this process. Other processes map a stored copy, which is written when the first of
    them asks. A worker that cannot see that copy gets the connectome with a job.
    """

    def __init__(self, connectome: Connectome, folder: Path | None) -> None:
        self.connectome, self.key = connectome, secrets.token_hex(16)
        self._folder, self._staged = folder, False
        self._stored: StoredConnectome | None = None

    def __enter__(self) -> "ConnectomeSupply":
        self._runner = process_state().runners[self.key] = JobRunner(self.connectome)
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.cancelled = True
        process_state().runners.pop(self.key, None)
        if self._staged and self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def task(self, job: Job, attach: bool = False) -> Task:
        connectome = self.connectome if attach else None
        return Task(job, self.key, secrets.token_hex(8), __version__, self._stored, connectome)

    def stage(self) -> None:
        if self._stored is not None:
            return
        cns = self.connectome
        if cns.source.format == "stored" and cns.source.path:
            self._stored = StoredConnectome(cns.source.path, cns.transmitters, cns.digest)
            return
        self._folder, self._staged = self._folder or Path(tempfile.mkdtemp(prefix="bitforbit-")), True
        path = self._folder.absolute() / self.key
        with contextlib.suppress(Error):  # Without room for a copy, the connectome goes with the jobs.
            cns.save(path)
        self._stored = StoredConnectome(str(path), None, cns.digest)


def dispatch(
    queue: JobQueue,
    jobs: Iterator[Job],
    executor: Executor,
    supply: ConnectomeSupply,
    capacity: Callable[[], int],
    lost: tuple[type[BaseException], ...] = (),
) -> None:
    """`capacity` gives the number of jobs to keep under way. `lost` are the exceptions of a lost worker."""
    running: dict[Future, Task] = {}
    delivering: dict[Future, str] = {}  # tasks that carry the connectome, and the worker that lacked it
    retries: deque[Job] = deque()
    waiting: list[Job] = []  # while the connectome is on its way

    def submit(job: Job, attach: bool = False) -> Future:
        task = supply.task(job, attach)
        try:
            future = executor.submit(task.run)
        except BrokenExecutor:
            raise
        except RuntimeError as error:
            raise Error(f"The executor takes no work ({error}). {queue.how_to_resume()}") from error
        running[future] = task
        return future

    def receive(future: Future) -> None:
        answer, task = future.result(), running[future]
        if not isinstance(answer, ConnectomeMissing):
            queue.store(answer)
        elif task.stored is None:
            supply.stage()
            retries.append(task.job)
        elif answer.worker in delivering.values():
            waiting.append(task.job)
        else:
            delivering[submit(task.job, attach=True)] = answer.worker
        del running[future]
        if delivering.pop(future, None):
            retries.extend(waiting)
            waiting.clear()

    try:
        while True:
            slots = capacity()
            while len(running) + len(waiting) < max(slots, 1):
                if (job := retries.popleft() if retries else next(jobs, None)) is None:
                    break
                submit(job)
            if not running:
                return
            # Unlike `wait`, `done` also sees a future that was cancelled and never notified.
            wait(running, _POLL_S, FIRST_COMPLETED)
            for future in [future for future in running if future.done()]:
                receive(future)
            queue.report_progress("" if slots else "Waiting for a worker")
    except BaseException as error:
        for future in running:
            ended = not future.cancel() and future.done() and not future.exception()
            if ended and isinstance(answer := future.result(), JobResult):
                queue.store(answer)
        if isinstance(error, (BrokenExecutor, CancelledError, *lost)):
            raise Error(f"A worker or its job was lost ({error!r:.200}). {queue.how_to_resume()}") from error
        raise
