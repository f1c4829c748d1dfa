"""What the rig's study records."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bitforbit import audit
from bitforbit.studies.harness.study import Study
from bitforbit.studies.harness.timing import Timing
from bitforbit.studies.rig.scenes import Planted
from bitforbit.studies.rig.verdicts import Outcome
from bitforbit.studies.rig.workloads import SMALL_GICP, Deviation, Sizes


@dataclass(frozen=True)
class Count:
    what: str
    calls: int
    rows: int | None = None
    bytes: int | None = None
    seconds: float | None = None  # with the cost of watching


@dataclass(frozen=True)
class Diagnostic:
    """One solver's census."""

    solver: str
    device: str
    points: int
    counts: list[Count]
    checks: dict[str, audit.Verdict]


@dataclass(frozen=True)
class SolverTiming(Timing):
    """One solver on the moving rig."""

    device: str
    points: int
    speedup: audit.Speedup | None  # its time over ours on the same device; None for ours
    deviation: Deviation
    correct: bool | None  # converged, and within our bound; None for a baseline
    digests: tuple[str, ...]  # the distinct ones, over the rounds


@dataclass(frozen=True)
class PairTiming:
    """One solver on a set of static pairs."""

    setting: str
    wall_s: float  # for a pair
    deviation: Deviation  # the worst of the set
    answers: int  # distinct ones, in repeated runs on all the cores


@dataclass(frozen=True)
class Comparison:
    workload: str
    bound: Deviation  # the accuracy that small_gicp is held to
    equal_accuracy: bool  # or our looser bounds
    ours: PairTiming
    correct: bool
    baseline: PairTiming  # its fastest setting within the bound, or else its most accurate
    within: bool
    settings: int  # how many were tried
    speedup: audit.Speedup


@dataclass(frozen=True)
class Growth:
    """Ours at one length of the drive."""

    device: str
    points: int  # of each cloud
    wall_s: float
    input_bytes: int
    host_bytes: int | None  # the first call's peak over what was held before; None is unknown
    device_bytes: int | None
    bytes_a_point: float | None  # of both clouds, inputs included: on the host, or the GPU if that is more
    deviation: Deviation
    correct: bool


@dataclass
class RigStudy(Study):
    ENGINE, LIBRARIES, MAX_SEED = "rig", ("scipy", SMALL_GICP), 2**31

    sizes: Sizes
    car: Mapping[str, Planted]  # the real scans, by side
    scans: Path | None = None  # the folder of the corpus's repositories
    outcomes: list[Outcome] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    timings: list[SolverTiming] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    growth: list[Growth] = field(default_factory=list)
