"""What the softmax study records. A study is a list of runs, perhaps from several machines."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bitforbit import audit
from bitforbit.core.text import counted
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import Timing
from bitforbit.studies.softmax.workloads import Errors

PYTORCH, INDUCTOR, NUMPY, COPY = "PyTorch", "Inductor", "NumPy", "one read and one write"
OURS_ON_CPU, OURS_ON_GPU = f"{OURS}, CPU", f"{OURS}, GPU"

# "reduced" is a pass at sizes below the study's own.
Status = Literal["pass", "reduced", "inconclusive", "not run", "fail"]
Finding = tuple[Status, str]


@dataclass(frozen=True)
class Check:
    name: str
    subject: str
    status: Status
    detail: str

    @property
    def is_ours(self) -> bool:
        """Whether a failure is ours. The variants count, since we wrote them."""
        return self.subject.partition(",")[0] not in (PYTORCH, INDUCTOR, NUMPY, COPY)


@dataclass(frozen=True)
class Output:
    case: str
    subject: str
    tile: int  # 0 for ours
    input_digest: str
    digest: str
    errors: Errors


@dataclass(frozen=True)
class Workload:
    clock: Literal["GPU", "CPU", "host"]  # The last is the host's time to queue a call on a GPU.
    operator: str
    rows: int
    columns: int
    dtype: str = "float32"

    @property
    def batch(self) -> str:
        return counted(self.rows, "row")

    def __str__(self) -> str:
        return f"{self.operator}, {self.rows:,} x {self.columns:,}, {self.dtype}"


class Entry(NamedTuple):
    implementation: str
    tile: int = 0  # of a variant

    def __str__(self) -> str:
        return f"{self.implementation}, tile {self.tile:,}" if self.tile else self.implementation


@dataclass(frozen=True)
class EntryTiming(Timing):
    tile: int
    correct: bool
    row_digest: str  # of its first row, whose input is the same at every batch size

    @property
    def entry(self) -> Entry:
        return Entry(self.implementation, self.tile)


@dataclass(frozen=True)
class Benchmark:
    part: str
    workload: Workload
    timings: tuple[EntryTiming, ...]

    def of(self, name: str, tile: int = 0) -> EntryTiming | None:
        return next((timing for timing in self.timings if timing.entry == (name, tile)), None)


@dataclass(frozen=True)
class Peak:
    call: str
    place: Literal["CPU", "GPU"]
    input_bytes: int
    extra_bytes: int  # beyond its result


@dataclass(frozen=True)
class Traffic:
    """Instructions that move 16 bytes a thread to or from global memory, and those of any width."""

    kernel: str
    tile: int
    capability: int
    wide_loads: int
    wide_stores: int
    loads: int
    stores: int


@dataclass
class Run:
    id: str
    started: str
    machine: str  # a digest of the host, its boot and its GPU
    cpu: str
    threads: int
    gpu: str | None
    versions: dict[str, str]
    sources: str  # a digest of the code that was studied
    seed: int
    full: bool
    checks: list[Check] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    benchmarks: list[Benchmark] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)
    traffic: list[Traffic] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    seconds: dict[str, float] = field(default_factory=dict)  # by part

    def note(self, name: str, subject: str, status: Status, detail: str) -> None:
        reduced = status == "pass" and not self.full
        self.checks.append(Check(name, subject, "reduced" if reduced else status, detail))

    def hardware(self, place: str) -> str:
        return f"{self.cpu if place == 'CPU' else self.gpu} ({self.machine})"


@dataclass
class Runs:
    """This run and the merged ones."""

    runs: list[Run] = field(default_factory=list)
    audits: dict[str, audit.Report] = field(default_factory=dict, repr=False)  # by the run's id

    def benchmarks(self, part: str, clock: str) -> dict[str, list[Benchmark]]:
        """The benchmarks by hardware. If a machine repeated one, a full run wins, and then the latest."""
        latest: dict[str, dict[Workload, Benchmark]] = {}
        for run in sorted(self.runs, key=lambda run: (run.full, run.started)):
            for benchmark in run.benchmarks:
                if (benchmark.part, benchmark.workload.clock) == (part, clock):
                    latest.setdefault(run.hardware(clock), {})[benchmark.workload] = benchmark
        return {on: sorted(found.values(), key=lambda b: b.workload.rows) for on, found in latest.items()}
