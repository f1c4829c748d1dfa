"""What an audit found."""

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

Status = Literal["pass", "fail", "inconclusive", "not run"]
REFERENCE = "reference"


@dataclass(frozen=True)
class Verdict:
    status: Status
    summary: str
    evidence: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        # As it will be after saving, with NaN and infinity as text.
        object.__setattr__(self, "evidence", json.loads(json.dumps(self.evidence), parse_constant=str))


@dataclass(frozen=True)
class Speedup:
    """The reference's time over the candidate's. Without pairs the interval is 0 to infinity."""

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
    """Medians, in seconds. None was not measured."""

    setup_s: float | None = None
    first_call_s: float | None = None
    wall_s: float | None = None  # by the host's clock, until the device is idle, with warm caches
    cold_s: float | None = None
    stream_s: float | None = None  # between two events on the caller's stream
    graph_s: float | None = None  # replayed as a CUDA graph
    cold_graph_s: float | None = None
    cpu_cores: float | None = None  # processor time over wall time
    host_bytes: int | None = None  # the peak of one call, over what was held before it
    device_bytes: int | None = None
    samples_s: tuple[float, ...] = field(default=(), repr=False)  # of `wall_s`, in the order taken


@dataclass(frozen=True)
class Judged:
    verdicts: Mapping[str, Verdict] = field(repr=False)  # by check

    def _with(self, status: Status) -> list[str]:
        return [f"{check}: {each.summary}" for check, each in self.verdicts.items() if each.status == status]

    @property
    def findings(self) -> list[str]:
        """A sentence for each check that failed."""
        return self._with("fail")

    @property
    def doubts(self) -> list[str]:
        """A sentence for each that was inconclusive."""
        return self._with("inconclusive")

    @property
    def ok(self) -> bool:
        """No check failed. Slowness, and a check that could not run, leave this true."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, repr=False)
class Result(Judged):
    name: str
    digest: str | None = None  # of its first output
    timing: Timing = field(default_factory=Timing)
    speedup: Speedup | None = None
    cold_speedup: Speedup | None = None
    graph_speedup: float | None = None
    trace: Trace | None = None
    rank: int | None = None  # Those whose intervals overlap share one.
    output: Mapping[str, np.ndarray] | None = field(default=None, compare=False)  # on request; never saved

    def __repr__(self) -> str:
        return f"Result({self.name!r}, ok={self.ok}, speedup={self.speedup}, findings={self.findings})"


@dataclass(frozen=True)
class Snapshot:
    sources: Mapping[str, str]  # SHA-256 by path, data files included
    inputs: str | None
    output: str | None  # the reference's
    commit: str | None
    commit_folder: str
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Seal:
    code: Mapping[str, str]  # SHA-256 of each callable as it was sent, which covers those without a file
    before: Snapshot
    after: Snapshot


@dataclass(frozen=True, repr=False)
class Report(Judged):
    """Its own verdicts are about the test, and `findings` and `ok` cover the candidates' too."""

    match: str
    seed: int
    inputs: tuple[str, ...]
    started: str
    wall_s: float
    reference: Result
    results: Mapping[str, Result]
    seal: Seal

    def _with(self, status: Status) -> list[str]:
        theirs = [f"{name}, {line}" for name, each in self.results.items() for line in each._with(status)]
        return super()._with(status) + theirs

    def __getitem__(self, name: str) -> Result:
        if name not in self.results:
            known = nearest(str(name), self.results) or list(self.results)[:5]
            raise Error(f"There is no candidate {name!r}. Did you mean {', '.join(map(repr, known))}?")
        return self.results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    @property
    def ranking(self) -> list[str]:
        """The ranked candidates, the fastest first."""
        ranked = {
            name: each.speedup.value for name, each in self.results.items() if each.rank and each.speedup
        }
        return sorted(ranked, key=lambda name: -ranked[name])

    @property
    def groups(self) -> dict[str, list[str]]:
        """Who gave the same bits, by the digest of the first output. The reference's group comes first."""
        groups: dict[str, list[str]] = {}
        for each in self.reference, *self.results.values():
            if each.digest:
                groups.setdefault(each.digest, []).append(each.name)
        return groups

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write `report.json`, `report.html` and a manifest into a new folder."""
        from bitforbit.audit.results.storage import save

        return save(self, path, overwrite)

    def __repr__(self) -> str:
        lines = [f"Audit for {self.match}: {'ok' if self.ok else 'FAILED'}"]
        lines += [f"  {line}" for line in super()._with("fail")]
        for each in self.results.values():
            lines.append(f"  {each.name}: {'ok' if each.ok else 'FAILED'}, {each.speedup or 'not timed'}")
            lines += [f"    {line}" for line in each.findings]
            lines += [f"    inconclusive, {line}" for line in each.doubts]
        return "\n".join(lines)
