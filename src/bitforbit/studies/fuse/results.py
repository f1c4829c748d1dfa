"""What the fuser's study found."""

from dataclasses import dataclass, field

from bitforbit import audit
from bitforbit.studies.fuse.torchscript.results import Benchmark
from bitforbit.studies.fuse.workloads import Work
from bitforbit.studies.harness.study import CommonFindings, place


@dataclass(frozen=True)
class Lap:
    """One contender on one work."""

    work: str
    contender: str
    device: str
    wall_s: float  # of one call: the median of the rounds
    samples_s: tuple[float, ...] = field(repr=False)
    our_lead: audit.Speedup | None  # its time over ours on the same device; None for ours
    agrees: bool  # with NumPy, as nearly as we must
    same_bits: bool  # as NumPy
    max_error: float
    extra_bytes: int | None  # a warm call's peak on its device, over what was held before; None is unknown
    digest: str


@dataclass(frozen=True)
class Layout:
    """What the fuser says that it made of a work."""

    work: str
    device: str
    kernels: int
    bytes_moved: int
    temporary_bytes: int


@dataclass(frozen=True)
class Compilation:
    program: str
    count: int  # of passes or of groups
    device: str
    seconds: float
    kernels: int | None = None  # Equal ones count once, since they are compiled once.
    operations: int | None = None  # at one point of each of those


@dataclass
class Findings(CommonFindings):
    laps: list[Lap] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    groups: list[Benchmark] = field(default_factory=list)

    def laps_on(self, work: Work, where: str) -> dict[str, Lap]:
        """By contender. `where` is CPU or GPU."""
        return {
            each.contender: each
            for each in self.laps
            if (each.work, place(each.device)) == (work.title, where)
        }

    def compiled(self, program: str, where: str) -> list[Compilation]:
        return [each for each in self.compilations if (each.program, place(each.device)) == (program, where)]
