"""A session keeps its workers, so that several audits share one set-up."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from bitforbit.audit.candidate import Candidate, as_candidate
from bitforbit.audit.checks.auditor import run_audit
from bitforbit.audit.data import sources
from bitforbit.audit.data.frameworks import slow_libraries_of
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.tolerances import Match
from bitforbit.audit.harness import forking
from bitforbit.audit.harness.process import Failure, MemoryLimit
from bitforbit.audit.harness.worker_pool import WorkerPool, Workspace, default_memory_bytes
from bitforbit.audit.profiler import census
from bitforbit.audit.results.report import REFERENCE, Report
from bitforbit.audit.settings import Settings, number, one_or_many
from bitforbit.core.errors import Error
from bitforbit.core.files import user_path
from bitforbit.core.progress import Progress, quiet

Implementation = Callable[..., Any] | Candidate
Candidates = Mapping[str, Implementation] | Implementation


def by_name(candidates: Candidates) -> dict[str, Candidate]:
    if callable(candidates) or isinstance(candidates, Candidate):
        candidates = {"candidate": candidates}
    if not isinstance(candidates, Mapping) or not candidates:
        raise Error('There is no candidate to audit. Give a dict such as {"mine": function}.')
    if invalid := [name for name in candidates if not isinstance(name, str) or not name]:
        raise Error(f"A candidate is named {invalid[0]!r}. Name each with text.")
    return {name: as_candidate(candidates[name], f"The candidate {name!r}") for name in candidates}


class Session:
    """Workers that stay alive across several audits, so that an expensive set-up runs once.

    Use it in a `with` block. A worker that has died, or has been traced on a GPU, is set up again.

    Args:
        reference: The implementation that defines the right result: a callable or a `Candidate`.
        candidates: The implementations to audit, by name. A single one is named "candidate".
        timeout_s: The limit for one call or one set-up, in seconds.
        memory_bytes: The limit on one worker's host memory. By default half of the free memory.
        files: Data files to hash for the provenance record.
        progress: A function called with a stage's name, the work done and the total.

    Raises:
        Error: If an argument is invalid, or an implementation cannot be sent to a worker.

    Examples:
        >>> from bitforbit import audit
        >>> inputs = lambda rng, size: (rng.standard_normal(size),)
        >>> with audit.Session(lambda x: 2 * x, lambda x: x + x) as session:
        ...     [session.check(inputs, size=size, only="values").ok for size in (10, 1000)]
        [True, True]
    """

    _keeps_workers = True

    def __init__(
        self,
        reference: Implementation,
        candidates: Candidates,
        *,
        timeout_s: float = 60,
        memory_bytes: float | None = None,
        files: Iterable[str | Path] = (),
        progress: Progress | None = None,
    ) -> None:
        reference, given = as_candidate(reference, "The reference"), by_name(candidates)
        timeout_s = number("timeout_s", timeout_s, 0.001)
        memory_bytes = default_memory_bytes() if memory_bytes is None else memory_bytes
        memory = MemoryLimit(number("memory_bytes", memory_bytes, 1 << 20))
        paths = [os.path.realpath(user_path(file)) for file in one_or_many(files)]
        if missing := [path for path in paths if not Path(path).is_file()]:
            raise Error(f"{missing[0]} is not a file. Name the data files that the audit should hash.")

        self._progress = progress or quiet
        self._folder = tempfile.TemporaryDirectory(prefix="bitforbit-audit-")
        self._own_servers = forking.ForkServers()
        store, servers = Store(Path(self._folder.name)), forking.shared.get() or self._own_servers
        workspace = self._workspace = Workspace(store, timeout_s, memory, reference, servers)
        self._workspace.file_hashes.add(paths)
        try:
            self._reference = WorkerPool(REFERENCE, reference, workspace, persistent=True)
            self._pools = {name: WorkerPool(f"candidate {name}", given[name], workspace) for name in given}
        except BaseException:
            self._folder.cleanup()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers and delete the session's temporary files."""
        self._drop_workers()
        self._own_servers.close()
        self._folder.cleanup()

    def _drop_workers(self) -> None:
        for pool in self._reference, *self._pools.values():
            pool.drop()

    def _pool(self, name: str) -> WorkerPool:
        if name not in self._pools:
            raise Error(f"There is no candidate {name!r}. Choose among {', '.join(map(repr, self._pools))}.")
        return self._pools[name]

    def ask(self, name: str, question: Callable[[Any], Any]) -> Any:
        """Run a function in a candidate's worker, for example to read a counter.

        Args:
            name: The candidate's name.
            question: A function that takes the candidate's function, as its set-up made it.

        Returns:
            What `question` returned.

        Raises:
            Error: If there is no such candidate, or `question` raises or exceeds a limit.
        """
        try:
            payload = sources.packed(question, "The question")[0]
            return self._pool(name)[0].ask(self._workspace.timeout_s, "evaluate", payload, True)
        except Failure as failure:
            raise Error(f"The candidate {name!r} {failure}. Fix it or the question.") from None

    def check(
        self,
        inputs: Callable[..., Any],
        match: Match | str = "bits",
        *,
        names: str | Iterable[str] | None = None,
        **options: Any,
    ) -> Report:
        """Audit the session's candidates on some inputs.

        Args:
            inputs: A function that takes a NumPy generator, and optionally a size, and returns the arguments.
            match: When an element counts as right: "bits", `Bits`, `Ulps` or `Close`.
            names: The candidates to audit. By default all of them.
            **options: The keyword arguments of `audit.check`, other than those of `Session`.

        Returns:
            The verdicts, times and provenance of the audit.

        Raises:
            Error: If an argument is invalid, the session is closed, or the reference fails.
        """
        for name in options.keys() - (known := inspect.signature(Settings).parameters.keys()):
            if name in inspect.signature(Session).parameters:
                raise Error(f"{name} holds for a whole session. Give it to Session.")
            raise Error(f"There is no option {name!r}. Choose among {', '.join(list(known)[2:])}.")
        settings = Settings(inputs, match, **options)

        pools = {name: self._pool(name) for name in one_or_many(self._pools if names is None else names)}
        if census.active():
            raise Error("A census is open, and its times must not mix with an audit's. Close it first.")
        if not Path(self._folder.name).exists():
            raise Error("This session is closed. Open a new one.")
        sides = [settings.oracle, *(pool.candidate for pool in (self._reference, *self._pools.values()))]
        # Every worker would import PyTorch, and no set-up can need to configure it first.
        if "torch" in slow_libraries_of(inputs) and not any(one.setup or one.arrays for one in sides if one):
            self._own_servers.modules = ("torch",)
        try:
            return run_audit(self._reference, pools, settings, self._progress, self._keeps_workers)
        except BaseException as error:
            self._drop_workers()  # Some may be in the middle of a request.
            if isinstance(error, Failure):  # A candidate's failure would have become a verdict.
                raise Error(f"The reference {error}. Fix it first.") from None
            raise
        finally:
            self._workspace.store.clear(persistent=True)


class SingleUseSession(Session):
    """Stops each candidate's workers as soon as it has been audited, to free their memory."""

    _keeps_workers = False
