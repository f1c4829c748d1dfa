"""What the fuser's study records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bitforbit import audit
from bitforbit.studies.fuse.npbench.results import KernelRuns
from bitforbit.studies.fuse.npbench.suite import Kernel
from bitforbit.studies.fuse.torchscript.results import Benchmark
from bitforbit.studies.fuse.workloads import Sizes
from bitforbit.studies.harness.study import Study
from bitforbit.studies.harness.timing import Timing


@dataclass(frozen=True)
class ProgramTiming(Timing):
    workload: str
    device: str
    speedup: audit.Speedup | None  # its time over ours on the same device; None for ours
    agrees: bool  # with NumPy, as nearly as ours must
    same_bits: bool  # as NumPy
    max_error: float
    extra_bytes: int | None  # a warm call's peak on its device, over what was held before; None is unknown
    digest: str


@dataclass(frozen=True)
class Layout:
    """What the fuser says that it made of a workload."""

    workload: str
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
class FuseStudy(Study):
    ENGINE, LIBRARIES = "fuse", ("jax", "torch")

    sizes: Sizes
    graphs: Path | None
    baselines: Sequence[str]
    npbench: Sequence[Kernel] = ()
    npbench_runs: list[KernelRuns] = field(default_factory=list)
    timings: list[ProgramTiming] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    groups: list[Benchmark] = field(default_factory=list)
