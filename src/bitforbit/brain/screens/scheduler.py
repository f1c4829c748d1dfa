"""Runs a screen's jobs on any executor, a few at a time, and stores each as it ends."""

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
from bitforbit.brain.screens.job_queue import Queue
from bitforbit.brain.screens.worker import Done, Errand, Host, Job, Lacking, here
from bitforbit.core.errors import Error

_LOOK_EVERY_S = 1  # for new workers, and for Ctrl-C where a wait cannot be interrupted


class Courier:
    """Gets the graph to each worker once. An executor cannot address a worker, so workers fetch it.

    Threads find it in this process. Other processes map a stored copy, which is written when the first of
    them asks. A worker that cannot see that copy gets the graph with a job.
    """

    def __init__(self, connectome: Connectome, folder: Path | None) -> None:
        self.connectome, self.key = connectome, secrets.token_hex(16)
        self._folder, self._staged = folder, False
        self._stored: tuple[str, str] | None = None

    def __enter__(self) -> "Courier":
        self._host = here().hosts[self.key] = Host(self.connectome)
        return self

    def __exit__(self, *_: object) -> None:
        self._host.stopped = True
        here().hosts.pop(self.key, None)
        if self._staged and self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def errand(self, job: Job, enclose: bool = False) -> Errand:
        graph = self.connectome if enclose else None
        return Errand(job, self.key, secrets.token_hex(8), __version__, self._stored, graph)

    def stage(self) -> None:
        if self._stored is not None:
            return
        cns = self.connectome
        if cns.source.format == "stored" and cns.source.path:
            self._stored = cns.source.path, cns.digest
            return
        self._folder, self._staged = self._folder or Path(tempfile.mkdtemp(prefix="bitforbit-")), True
        path = self._folder.absolute() / self.key
        with contextlib.suppress(Error):  # With no room for a copy, the graph goes with the jobs.
            cns.save(path)
        self._stored = str(path), cns.digest


def dispatch(
    queue: Queue,
    jobs: Iterator[Job],
    executor: Executor,
    courier: Courier,
    room: Callable[[], int],
    lost: tuple[type[BaseException], ...] = (),
) -> None:
    """`room` gives the number of jobs to keep under way. `lost` are the executor's ways to lose a worker."""
    running: dict[Future, Errand] = {}
    carrying: dict[Future, str] = {}  # the worker whose lack each one answers
    returned: deque[Job] = deque()
    held: list[Job] = []  # while the graph is on its way

    def submit(job: Job, enclose: bool = False) -> Future:
        errand = courier.errand(job, enclose)
        try:
            future = executor.submit(errand.run)
        except BrokenExecutor:
            raise
        except RuntimeError as error:
            raise Error(f"The executor takes no work ({error}). {queue.resumable()}") from error
        running[future] = errand
        return future

    def receive(future: Future) -> None:
        answer, errand = future.result(), running[future]
        if not isinstance(answer, Lacking):
            queue.store(answer)
        elif errand.stored is None:
            courier.stage()
            returned.append(errand.job)
        elif answer.worker in carrying.values():
            held.append(errand.job)
        else:
            carrying[submit(errand.job, enclose=True)] = answer.worker
        del running[future]
        if carrying.pop(future, None):
            returned.extend(held)
            held.clear()

    try:
        while True:
            places = room()
            while len(running) + len(held) < max(places, 1):
                if (job := returned.popleft() if returned else next(jobs, None)) is None:
                    break
                submit(job)
            if not running:
                return
            # Unlike `wait`, `done` also sees a future that was cancelled and never notified.
            wait(running, _LOOK_EVERY_S, FIRST_COMPLETED)
            for future in [each for each in running if each.done()]:
                receive(future)
            queue.tell("Screening" if places else "Waiting for a worker")
    except BaseException as error:
        for future in running:
            ended = not future.cancel() and future.done() and not future.exception()
            if ended and isinstance(answer := future.result(), Done):
                queue.store(answer)
        if isinstance(error, (BrokenExecutor, CancelledError, *lost)):
            raise Error(f"A worker or its job was lost ({error!r:.200}). {queue.resumable()}") from error
        raise
