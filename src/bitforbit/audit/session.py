"""A session keeps its workers, so that several checks pay for one set-up."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from bitforbit.audit.candidate import Candidate, candidate_of
from bitforbit.audit.checks.run import Auditor
from bitforbit.audit.data import sources
from bitforbit.audit.data.store import Store
from bitforbit.audit.data.tolerances import Match
from bitforbit.audit.harness.process import Failure, MemoryLimit
from bitforbit.audit.harness.worker_pool import Crew, Workplace, default_memory_bytes
from bitforbit.audit.profiler import census
from bitforbit.audit.results.report import REFERENCE, Report
from bitforbit.audit.settings import number, settings_of
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress, quiet

Implementation = Callable[..., Any] | Candidate
Candidates = Mapping[str, Implementation] | Implementation


def named(candidates: Candidates) -> dict[str, Candidate]:
    if callable(candidates) or isinstance(candidates, Candidate):
        candidates = {"candidate": candidates}
    if not isinstance(candidates, Mapping) or not candidates:
        raise Error('There is no candidate to judge. Give a dict such as {"mine": function}.')
    if odd := [name for name in candidates if not isinstance(name, str) or not name]:
        raise Error(f"A candidate is named {odd[0]!r}. Name each with text.")
    return {name: candidate_of(each, f"The candidate {name!r}") for name, each in candidates.items()}


class Session:
    """Use it in a `with` block. `timeout_s` and `memory_bytes` limit each call and each worker."""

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
        reference, given = candidate_of(reference, "The reference"), named(candidates)
        timeout_s = number("timeout_s", timeout_s, 0.001)
        if memory_bytes is None:
            memory_bytes = default_memory_bytes()
        memory_bytes = number("memory_bytes", memory_bytes, 1 << 20)
        paths = [os.path.realpath(each) for each in ([files] if isinstance(files, str | Path) else files)]
        if missing := [each for each in paths if not Path(each).is_file()]:
            raise Error(f"{missing[0]} is not a file. Name the files that the audit should seal.")

        self._progress = progress or quiet
        self._folder = tempfile.TemporaryDirectory(prefix="bitforbit-audit-")
        self._place = Workplace(
            Store(Path(self._folder.name)), timeout_s, MemoryLimit(memory_bytes), reference
        )
        self._place.ledger.add(paths)
        try:
            self._reference = Crew(REFERENCE, reference, self._place, lasting=True)
            self._crews = {name: Crew(f"candidate {name}", each, self._place) for name, each in given.items()}
        except BaseException:
            self._folder.cleanup()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self._drop_workers()
        self._folder.cleanup()

    def _drop_workers(self) -> None:
        for each in self._reference, *self._crews.values():
            each.drop()

    def _crew(self, name: str) -> Crew:
        if name not in self._crews:
            raise Error(f"There is no candidate {name!r}. Choose among {', '.join(map(repr, self._crews))}.")
        return self._crews[name]

    def ask(self, name: str, question: Callable[[Any], Any]) -> Any:
        """`question(function)`, run in a candidate's worker on the function that its set-up made."""
        try:
            payload = sources.packed(question, "The question")[0]
            return self._crew(name)[0].ask(self._place.timeout_s, "evaluate", payload, True)
        except Failure as failure:
            raise Error(f"The candidate {name!r} {failure}. Mend it or the question.") from None

    def check(
        self,
        inputs: Callable[..., Any],
        match: Match | str = "bits",
        *,
        names: str | Iterable[str] | None = None,
        **options: Any,
    ) -> Report:
        """Judge the named candidates, or all. The options are those of `audit.check` that `Session` lacks."""
        for name in options.keys() - (known := inspect.signature(settings_of).parameters.keys()):
            if name in inspect.signature(Session).parameters:
                raise Error(f"{name} holds for a whole session. Give it to Session.")
            raise Error(f"There is no option {name!r}. Choose among {', '.join(list(known)[2:])}.")
        settings = settings_of(inputs, match, **options)
        names = [names] if isinstance(names, str) else names
        crews = {name: self._crew(name) for name in (self._crews if names is None else names)}
        if census.active():
            raise Error("A census is open, and its times must not mix with an audit's. Close it first.")
        if not Path(self._folder.name).exists():
            raise Error("This session is closed. Open a new one.")
        try:
            return Auditor(self._reference, crews, settings, self._progress, self._keeps_workers).report()
        except BaseException as error:
            self._drop_workers()  # Some may be in the middle of a request.
            if isinstance(error, Failure):  # A candidate's would have become a finding.
                raise Error(f"The reference {error}. Mend it first.") from None
            raise
        finally:
            self._place.store.sweep(lasting=True)


class OneCheck(Session):
    _keeps_workers = False
