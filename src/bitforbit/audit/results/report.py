"""The results of an audit."""

import html
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bitforbit.audit.tracing import Trace
from bitforbit.core.errors import Error, nearest
from bitforbit.core.jsonable import jsonable

Status = Literal["pass", "fail", "inconclusive", "not run"]
REFERENCE = "reference"


def in_notebook(page: bytes) -> str:
    """Put a page in a frame, so that its style does not spread to the notebook."""
    style = "width: 100%; height: 40em; border: 0"
    return f'<div><iframe sandbox style="{style}" srcdoc="{html.escape(page.decode())}"></iframe></div>'


@dataclass(frozen=True)
class Verdict:
    """The outcome of one check.

    Attributes:
        status: "pass", "fail", "inconclusive" or "not run". Something unknown never passes.
        summary: The reason, in a sentence or two.
        evidence: Details as JSON values, such as where the errors lie. NaN and infinity are strings.
    """

    status: Status
    summary: str
    evidence: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        # Converted now, so that it is the same after saving and loading.
        evidence = jsonable(self.evidence, lambda x: x if math.isfinite(x) else json.dumps(x))
        object.__setattr__(self, "evidence", evidence)


@dataclass(frozen=True)
class Speedup:
    """The reference's time divided by a candidate's, with a confidence interval.

    Attributes:
        value: The median of the rounds' ratios.
        low: The lower end of the interval; 0 if there is no interval.
        high: The upper end of the interval; infinity if there is no interval.
        confidence: The sign test's coverage: at least 0.99 from eight rounds up, and 0 without an interval.
        pairs: The number of rounds in which both sides were timed.
    """

    value: float
    low: float = 0.0
    high: float = math.inf
    confidence: float = 0.0
    pairs: int = 0

    def __str__(self) -> str:
        interval = f"{self.low:.3g} to {self.high:.3g}" if self.confidence else "no interval"
        return f"{self.value:.3g}x ({interval})"


@dataclass(frozen=True)
class Timing:
    """The times, in seconds, and peak memory of one implementation. None means not measured.

    Attributes:
        setup_s: The time of `Candidate.setup`.
        first_call_s: The time of the first call. Compilation counts here or in the set-up, and nowhere else.
            On a GPU, the reference's second process may be loading meanwhile.
        wall_s: The median wall time of a call with warm caches, until the device is idle.
        cold_s: The median after the GPU's L2 cache, or else the CPU's caches, have been evicted.
        stream_s: The median time between two events on the caller's CUDA stream.
        graph_s: The median time of the call replayed as a CUDA graph.
        cold_graph_s: The same, with the L2 cache evicted.
        cpu_cores: Processor time divided by wall time.
        host_bytes: One call's peak host memory, above what was in use before it.
        device_bytes: The same for PyTorch's and CuPy's GPU allocators.
        samples_s: The first process's warm time in each round, in order.
    """

    setup_s: float | None = None
    first_call_s: float | None = None
    wall_s: float | None = None
    cold_s: float | None = None
    stream_s: float | None = None
    graph_s: float | None = None
    cold_graph_s: float | None = None
    cpu_cores: float | None = None
    host_bytes: int | None = None
    device_bytes: int | None = None
    samples_s: tuple[float, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class CheckResults:
    """Verdicts by check. It is true if no check failed.

    Attributes:
        verdicts: The verdict of each check, by its name.
    """

    verdicts: Mapping[str, Verdict] = field(repr=False)

    def _with(self, status: Status) -> list[str]:
        verdicts = self.verdicts.items()
        return [f"{check}: {verdict.summary}" for check, verdict in verdicts if verdict.status == status]

    @property
    def findings(self) -> list[str]:
        """A sentence for each check that failed."""
        return self._with("fail")

    @property
    def doubts(self) -> list[str]:
        """A sentence for each check that was inconclusive."""
        return self._with("inconclusive")

    @property
    def ok(self) -> bool:
        """Whether no check failed. Slowness, and checks that were inconclusive or not run, leave it true."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, repr=False)
class Result(CheckResults):
    """The verdicts and measurements of one candidate, or the measurements of the reference.

    `ok` leaves out the two checks of the test itself, so look at `Report.ok` too.

    Attributes:
        verdicts: The verdict of each check, by its name.
        name: The candidate's name, or "reference".
        digest: The SHA-256 digest of its first output.
        timing: Its times and peak memory.
        speedup: Its speed-up over the reference with warm caches.
        cold_speedup: Its speed-up with cold caches.
        graph_speedup: Its speed-up with both sides replayed as CUDA graphs, which excludes launch overhead.
        trace: The GPU trace of one call.
        rank: One more than the number of candidates whose intervals lie wholly above its own. None if it
            failed or was not timed, or if the test itself failed.
        output: The arrays of its first output by path, with `keep_outputs=True`. They are never saved.
        backward: The same for its backward pass, if that was audited. The check "gradients" sums it up.
    """

    name: str
    digest: str | None = None
    timing: Timing = field(default_factory=Timing)
    speedup: Speedup | None = None
    cold_speedup: Speedup | None = None
    graph_speedup: float | None = None
    trace: Trace | None = None
    rank: int | None = None
    output: Mapping[str, np.ndarray] | None = field(default=None, compare=False, metadata={"json": False})
    backward: "Result | None" = None

    @property
    def limits(self) -> list[str]:
        """A sentence for each limit that it declares, and each kind of input that it refuses cleanly."""
        own = [
            f"{check}: {text}"
            for check, one in self.verdicts.items()
            for text in one.evidence.get("limits", ())
        ]
        backward = self.backward.limits if self.backward is not None else []
        return own + [f"backward, {text}" for text in backward if text not in own]

    def __repr__(self) -> str:
        return f"Result({self.name!r}, ok={self.ok}, speedup={self.speedup}, findings={self.findings})"


@dataclass(frozen=True)
class Snapshot:
    """What an audit depended on, at its start or its end.

    Attributes:
        sources: SHA-256 by path, of the user's modules and data files. A saved report has short names for
            paths.
        inputs: The digest of the first draw of the inputs.
        output: The digest of the reference's output for that draw.
        commit: Git's HEAD in the folder of the audited code.
        commit_folder: That folder. A saved report has ".".
        environment: Versions, processor, GPUs, and variables such as OMP_NUM_THREADS.
    """

    sources: Mapping[str, str]
    inputs: str | None
    output: str | None
    commit: str | None
    commit_folder: str
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Provenance:
    """Hashes of everything that an audit depended on.

    Attributes:
        code: SHA-256 of each callable as it was sent to its worker. This covers code that is in no file.
        before: The state at the start of the audit.
        after: The state at its end, with the inputs and the reference's output computed again.
    """

    code: Mapping[str, str]
    before: Snapshot
    after: Snapshot


@dataclass(frozen=True, repr=False)
class Report(CheckResults):
    """The outcome of an audit. `report[name]` is a candidate's `Result`.

    `ok`, `findings` and `doubts` cover the test and every candidate.

    Attributes:
        verdicts: The two checks of the test itself: "vacuity" and "seal".
        match: The tolerance, in words.
        seed: The seed of the inputs.
        inputs: Each input array's dtype, shape, library and device.
        started: When the audit started, in UTC.
        wall_s: How long it took, in seconds.
        reference: The reference's digest, times and trace.
        results: Each candidate's result, by name.
        seal: The provenance hashes of the code, the inputs and the environment.
    """

    match: str
    seed: int
    inputs: tuple[str, ...]
    started: str
    wall_s: float
    reference: Result
    results: Mapping[str, Result]
    seal: Provenance

    def _with(self, status: Status) -> list[str]:
        lines = [f"{name}, {line}" for name in self.results for line in self[name]._with(status)]
        return super()._with(status) + lines

    def __getitem__(self, name: str) -> Result:
        if name not in self.results:
            known = nearest(str(name), self.results) or list(self.results)[:5]
            raise Error(f"There is no candidate {name!r}. Did you mean {', '.join(map(repr, known))}?")
        return self.results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    @property
    def ranking(self) -> list[str]:
        """The names of the ranked candidates, the fastest first."""
        ranked = {name: speedup for name in self if self[name].rank and (speedup := self[name].speedup)}
        return sorted(ranked, key=lambda name: -ranked[name].value)

    @property
    def groups(self) -> dict[str, list[str]]:
        """The names that gave the same bits, by their first output's digest. The reference's come first."""
        groups: dict[str, list[str]] = {}
        for result in self.reference, *self.results.values():
            if result.digest:
                groups.setdefault(result.digest, []).append(result.name)
        return groups

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write report.json, report.html and a manifest into a folder.

        Absolute paths are shortened to names, so that the report can be shared.

        Args:
            path: A new or empty folder.
            overwrite: Whether to replace a report that is already there.

        Returns:
            The folder.

        Raises:
            Error: If the folder cannot be written, or writing would lose something.
        """
        from bitforbit.audit.results.storage import save

        return save(self, path, overwrite)

    def _repr_html_(self) -> str:
        from bitforbit.audit.results.storage import as_html

        return in_notebook(as_html(self))

    def __repr__(self) -> str:
        lines = [f"Audit for {self.match}: {'ok' if self.ok else 'FAILED'}"]
        lines += [f"  {line}" for line in super()._with("fail")]
        for name, result in self.results.items():
            lines.append(f"  {name}: {'ok' if result.ok else 'FAILED'}, {result.speedup or 'not timed'}")
            lines += [f"    {line}" for line in result.findings]
            lines += [f"    inconclusive, {line}" for line in result.doubts]
            lines += [f"    limit, {line}" for line in result.limits]
        return "\n".join(lines)
