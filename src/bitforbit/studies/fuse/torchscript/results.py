"""What timing TorchScript graphs finds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

OURS = "bitforbit"
RIVALS = ("eager", "NNC", "nvFuser", "Inductor")


@dataclass(frozen=True)
class Agreement:
    """With eager PyTorch, or without it the NumPy interpreter. `kind` is "bits", "close" or "differs"."""

    kind: str
    against: str
    reason: str = ""


@dataclass(frozen=True)
class Run:
    """One contender on one graph. Times are for one call, in the best of several rounds."""

    compile_s: float
    stream_s: float  # Called from Python, back to back.
    graph_s: float | None  # Replayed as a CUDA graph; None on a CPU, and where capturing failed.
    agreement: Agreement | None  # None for eager, which the others are compared with.
    remark: str = ""  # Such as the operations that a fuser left out.


@dataclass(frozen=True)
class Group:
    id: int
    name: str
    operations: int
    bytes_moved: int  # Every distinct element of the inputs and results, once.
    copy_s: float  # A plain copy that moves as many bytes.
    runs: Mapping[str, Run]  # OURS first, then the rivals that really ran.
    skipped: Mapping[str, str]  # Why each other rival did not.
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
    """A contender's sums over the groups that it ran, and how many times faster we are on those."""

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
    device: str
    description: str
    threads: int | None  # None on a GPU.
    seed: int
    torch_version: str | None
    groups: tuple[Group, ...]

    @property
    def ok(self) -> bool:
        """Whether our own results are right. A rival's never count."""
        return all(group.ok for group in self.groups)

    @property
    def totals(self) -> dict[str, Total]:
        names = [name for name in (OURS, *RIVALS) if any(name in group.runs for group in self.groups)]
        return {name: self._total(name) for name in names}

    @property
    def bandwidth_share(self) -> float:
        ours = self._total(OURS)
        return sum(group.copy_s for group in self.groups) / (ours.graph_s or ours.stream_s)

    def _total(self, name: str) -> Total:
        ran = [group.runs for group in self.groups if name in group.runs]

        def sums(name: str) -> tuple[float, float | None]:
            replays = [runs[name].graph_s for runs in ran]
            whole = None if None in replays else sum(each or 0 for each in replays)
            return sum(runs[name].stream_s for runs in ran), whole

        (stream_s, graph_s), (our_stream_s, our_graph_s) = sums(name), sums(OURS)
        kinds = [agreement.kind for runs in ran if (agreement := runs[name].agreement)]
        return Total(
            name,
            len(ran),
            kinds.count("bits") if kinds else None,
            sum(runs[name].compile_s for runs in ran),
            stream_s,
            graph_s,
            stream_s / our_stream_s,
            graph_s / our_graph_s if graph_s and our_graph_s else None,
        )

    def summary(self) -> dict[str, Any]:
        """Everything, ready for JSON."""
        groups = [
            asdict(each) | {"ok": each.ok, "bandwidth_share": each.bandwidth_share} for each in self.groups
        ]
        totals = {name: asdict(total) for name, total in self.totals.items()}
        found = {"ok": self.ok, "groups": groups, "totals": totals, "bandwidth_share": self.bandwidth_share}
        return asdict(self) | found

    def __repr__(self) -> str:
        times = ", ".join(f"{name} {total.stream_s * 1e6:,.0f} us" for name, total in self.totals.items())
        return f"<Benchmark of {len(self.groups)} graphs on {self.device}: {times}>"
