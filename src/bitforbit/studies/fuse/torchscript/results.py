"""What timing TorchScript graphs finds."""

from collections.abc import Mapping
from dataclasses import dataclass

from bitforbit.studies.harness.study import OURS

BASELINES = ("eager", "NNC", "nvFuser", "Inductor")


@dataclass(frozen=True)
class Agreement:
    """With eager PyTorch, or without it the NumPy interpreter. `kind` is "bits", "close" or "differs"."""

    kind: str
    against: str
    reason: str = ""


@dataclass(frozen=True)
class Run:
    """One implementation on one graph. Times are for one call, as the median of the rounds."""

    compile_s: float
    stream_s: float  # Called from Python, back to back.
    graph_s: float | None  # Replayed as a CUDA graph; None on a CPU, and where capturing failed.
    agreement: Agreement | None  # None for eager, which the others are compared with.
    remark: str = ""  # Such as the operations that a fuser left out.


@dataclass(frozen=True)
class Group:
    DERIVED = ("ok", "bandwidth_share")

    id: int
    name: str
    operations: int
    bytes_moved: int  # Every distinct element of the inputs and results, once.
    copy_s: float  # A plain copy that moves as many bytes.
    runs: Mapping[str, Run]  # OURS first, then the baselines that really ran.
    skipped: Mapping[str, str]  # Why each other baseline did not.
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        agreement = self.runs[OURS].agreement
        return agreement is not None and agreement.kind != "differs"

    @property
    def bandwidth_share(self) -> float:
        ours = self.runs[OURS]
        return self.copy_s / (ours.graph_s or ours.stream_s)


@dataclass(frozen=True)
class Total:
    """An implementation's sums over the groups that it ran, and our speed-up on those."""

    name: str
    groups: int
    equal_bits: int | None
    compile_s: float
    stream_s: float
    graph_s: float | None
    stream_speedup: float
    graph_speedup: float | None


@dataclass(frozen=True)
class Benchmark:
    DERIVED = ("ok", "totals", "bandwidth_share")

    device: str
    description: str
    threads: int | None  # None on a GPU.
    seed: int
    torch_version: str | None
    groups: tuple[Group, ...]
    refused: Mapping[int, str]  # Why we could not run each other graph.

    @property
    def ok(self) -> bool:
        """Whether our own results are right. A baseline's never count."""
        return all(group.ok for group in self.groups)

    @property
    def totals(self) -> dict[str, Total]:
        names = [name for name in (OURS, *BASELINES) if any(name in group.runs for group in self.groups)]
        return {name: self._total(name) for name in names}

    @property
    def bandwidth_share(self) -> float:
        ours = self._total(OURS)
        return sum(group.copy_s for group in self.groups) / (ours.graph_s or ours.stream_s)

    def _total(self, name: str) -> Total:
        groups = [group for group in self.groups if name in group.runs]
        runs, ours = ([group.runs[which] for group in groups] for which in (name, OURS))
        stream_s, our_stream_s = (sum(run.stream_s for run in side) for side in (runs, ours))
        graph_s, our_graph_s = (
            sum(run.graph_s or 0 for run in side) if all(run.graph_s for run in side) else None
            for side in (runs, ours)
        )
        kinds = [run.agreement.kind for run in runs if run.agreement]
        return Total(
            name, len(runs), kinds.count("bits") if kinds else None, sum(run.compile_s for run in runs),
            stream_s, graph_s, stream_s / our_stream_s, graph_s and our_graph_s and graph_s / our_graph_s,
        )  # fmt: skip
