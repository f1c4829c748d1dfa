"""What the rig's study found."""

from dataclasses import dataclass, field

from bitforbit import audit
from bitforbit.studies.harness.study import CommonFindings
from bitforbit.studies.rig.workloads import Deviation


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
class Lap:
    """One solver on the moving rig."""

    solver: str
    device: str
    points: int
    wall_s: float  # the median of the rounds
    samples_s: tuple[float, ...]
    our_lead: audit.Speedup | None  # its time over ours on the same device; None for ours
    miss: Deviation
    right: bool | None  # converged, and within our bound; None for a rival
    digests: tuple[str, ...]  # the distinct ones, over the rounds


@dataclass(frozen=True)
class Side:
    """One solver on a set of static pairs."""

    setting: str
    wall_s: float  # for a pair
    miss: Deviation  # the worst of the set
    answers: int  # distinct ones, in repeated runs on all the cores


@dataclass(frozen=True)
class Duel:
    work: str
    bound: Deviation  # the accuracy that small_gicp is held to
    judged: bool  # whether that is the equal accuracy of the target
    ours: Side
    right: bool
    rival: Side  # its fastest setting within the bound, or else its most accurate
    within: bool
    settings: int  # how many were tried
    our_lead: audit.Speedup


@dataclass(frozen=True)
class Size:
    device: str
    points: int  # of each cloud
    wall_s: float
    input_bytes: int
    host_bytes: int | None  # the first call's peak over what was held before; None is unknown
    device_bytes: int | None
    miss: Deviation
    right: bool

    @property
    def bytes_a_point(self) -> float | None:
        """Of both clouds, their own arrays included, on the host or the GPU, whichever holds more."""
        if self.host_bytes is None or (self.device != "cpu" and self.device_bytes is None):
            return None
        return max(self.input_bytes + self.host_bytes, self.device_bytes or 0) / (2 * self.points)


@dataclass
class Findings(CommonFindings):
    diagnostics: list[Diagnostic] = field(default_factory=list)
    laps: list[Lap] = field(default_factory=list)
    duels: list[Duel] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)
