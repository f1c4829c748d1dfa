"""What running NPBench finds, and its tables."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bitforbit.report import Block, Table
from bitforbit.studies.harness.report import table
from bitforbit.studies.harness.study import OURS, device_kind
from bitforbit.studies.harness.timing import Timing


@dataclass(frozen=True)
class KernelTiming(Timing):
    version: str  # how the name of NPBench's file ends; the fastest that is right, where it has several
    first_call_s: float  # from an empty cache
    error: float  # beside NumPy, in the 2-norm
    digest: str


@dataclass(frozen=True)
class KernelRuns:
    """A kernel on one device."""

    kernel: str
    device: str
    timings: Mapping[str, KernelTiming]  # of the implementations that were right
    problems: Mapping[str, str]  # of the others
    cpu_bits: bool | None = None  # whether ours on a GPU has them

    def speedup(self, baseline: str) -> float | None:
        both = baseline != OURS and {OURS, baseline} <= self.timings.keys()
        return self.timings[baseline].wall_s / self.timings[OURS].wall_s if both else None


def _row(runs: KernelRuns) -> dict[str, object]:
    ours = runs.timings.get(OURS)
    return {
        "Kernel": runs.kernel, "On": device_kind(runs.device), "First call, s": ours and ours.first_call_s,
        "Our ms": ours and ours.wall_s * 1e3, **{f"x {name}": runs.speedup(name) for name in runs.timings},
        "Error": (ours and ours.error) or None, "CPU's bits": runs.cpu_bits,
    }  # fmt: skip


def _totals(suite: Sequence[KernelRuns]) -> Iterator[dict[str, object]]:
    tried = ((runs.device, name) for runs in suite for name in (*runs.timings, *runs.problems))
    for device, name in dict.fromkeys(tried):
        here = [runs for runs in suite if runs.device == device]
        firsts_s = [runs.timings[name].first_call_s for runs in here if name in runs.timings]
        ratios = [ratio for runs in here if (ratio := runs.speedup(name))]
        yield {
            "Implementation": name, "On": device_kind(device), "Right": f"{len(firsts_s)} of {len(here)}",
            "Slowest first call, s": max(firsts_s, default=None), "Both right": len(ratios) or None,
            "Its time over ours (geometric mean)": statistics.geometric_mean(ratios) if ratios else None,
        }  # fmt: skip


def blocks(suite: Sequence[KernelRuns]) -> Iterator[Block]:
    yield table("NPBench, preset S. `x` is a baseline's time over ours", map(_row, suite))
    yield table("NPBench in all", _totals(suite))
    problems = ([r.kernel, device_kind(r.device), *problem] for r in suite for problem in r.problems.items())
    yield Table(["Kernel", "On", "Implementation", "Why"], list(problems), "What did not run, or was wrong")
