"""Runs jobs in a fresh process, so that no earlier profiler, allocation or thread pool affects them.

A crash, a hang or runaway memory then costs one job and not the study.
"""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import psutil

from bitforbit.audit.data import sources
from bitforbit.audit.data.store import Store
from bitforbit.audit.harness.process import Failure, MemoryLimit, Worker
from bitforbit.core.errors import Error

T = TypeVar("T")

_MEMORY_SHARE = 0.9  # of what is free when the process starts


class JobError(Error):
    """A job gave no result, because it raised, crashed or hung."""

    status: Literal["fail", "not run"] = "fail"


class Unavailable(JobError):
    """A library, tool or device that a job needs is missing here, which is no failure."""

    status = "not run"


def _result_or_unavailable(job: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return job(*arguments)
    except Unavailable as missing:
        return missing


class Process:
    """A worker process, borrowed from the audit. It starts with the first job, and restarts after a failure.

    `under` is the command line of a tool that launches it, and `environment` adds to its variables.
    """

    def __init__(
        self, timeout_s: float, under: Sequence[str] = (), environment: Mapping[str, str] | None = None
    ) -> None:
        self._timeout_s, self._under, self._environment = timeout_s, under, environment
        self._folder = tempfile.TemporaryDirectory(prefix="bitforbit-study-")
        self._worker: Worker | None = None
        self._failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restart()
        self._folder.cleanup()

    def restart(self) -> None:
        """End the worker, so that the next job gets a new one."""
        if self._worker:
            self._worker.close()
        self._worker, self._failed = None, False

    def finish(self) -> int:
        """Let the worker end by itself, and return its exit status."""
        return self._worker.finish(30) if self._worker else 0

    def evaluate(self, job: Callable[[], Any]) -> Any:
        """Send a job to the worker. Tests replace this, to run jobs in their own process."""
        if self._failed:  # A failure may leave CUDA unusable.
            self.restart()
        if not self._worker:
            store = Store(Path(self._folder.name))
            limit = MemoryLimit(_MEMORY_SHARE * psutil.virtual_memory().available)
            self._worker = Worker(store, limit, lambda _: None, self._under, self._environment)
        return self._worker.ask(self._timeout_s, "evaluate", sources.packed(job, "The job")[0], False)

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        """The result of `job(*arguments)` in the worker. Raises `JobError` if there is none."""
        try:
            result = self.evaluate(functools.partial(_result_or_unavailable, job, *arguments))
        except Failure as failure:
            self._failed = True
            raise JobError(f"The job {failure}.") from None
        if isinstance(result, Unavailable):
            raise result
        return result


def isolated(job: Callable[..., T], *arguments: Any, environment: Mapping[str, str] | None = None) -> T:
    """The result of one job in a process of its own, which may take up to four hours."""
    with Process(4 * 3600, environment=environment) as process:
        return process.run(job, *arguments)
