"""Jobs run in one of the audit's workers, so that a fault or a hang costs one check and not the study."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from bitforbit.audit.data import sources
from bitforbit.audit.data.store import Store
from bitforbit.audit.harness import worker_pool
from bitforbit.audit.harness.process import Failure, MemoryLimit, Worker
from bitforbit.studies.softmax.results import Finding, Status, Unavailable

T = TypeVar("T")

TIMEOUT_S = 120


class Trouble(Exception):
    """A job gave no result."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.finding: Finding = status, detail


def _attempted(job: Callable[[], Any]) -> Any:
    try:
        return job()
    except Unavailable as missing:
        return missing


class Bench:
    """Its worker starts with the first job, and anew after a failure, which may leave CUDA unusable."""

    def __init__(self, under: Sequence[str] = (), settings: Mapping[str, str] | None = None) -> None:
        self._under, self._settings, self._spoilt = under, settings, False
        self._folder = tempfile.TemporaryDirectory(prefix="bitforbit-study-")
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restart()
        self._folder.cleanup()

    def restart(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._spoilt = None, False

    def finish(self) -> int:
        """Lets the worker end by itself, and gives its exit status."""
        return self._worker.finish(30) if self._worker else 0

    def _evaluate(self, job: Callable[[], Any]) -> Any:
        if self._spoilt:
            self.restart()
        if not self._worker:
            store, limit = Store(Path(self._folder.name)), MemoryLimit(worker_pool.default_memory_bytes())
            self._worker = Worker(store, limit, lambda _: None, self._under, self._settings)
        return self._worker.ask(TIMEOUT_S, "evaluate", sources.packed(job, "The job")[0], False)

    def ask(self, job: Callable[..., T], *arguments: Any) -> T:
        try:
            result = self._evaluate(functools.partial(_attempted, functools.partial(job, *arguments)))
        except Failure as failure:
            self._spoilt = True
            raise Trouble("fail", f"It {failure}.") from None
        if isinstance(result, Unavailable):
            raise Trouble("not run", str(result))
        return result

    def finding(self, job: Callable[..., Finding], *arguments: Any) -> Finding:
        try:
            return self.ask(job, *arguments)
        except Trouble as trouble:
            return trouble.finding
