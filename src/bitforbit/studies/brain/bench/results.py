"""What the benchmark finds."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

OURS, ALL_CELLS, BRIAN2, CUDA_GRAPH = "bitforbit", "bitforbit, all cells", "Brian2", "CUDA graph"

# Brian2's default flags allow any rounding, and an ignited brain is chaotic, so only its total is checked.
BRIAN2_TOLERANCE = 0.1


@dataclass(frozen=True)
class Timing:
    """One simulator on one device, load and duration."""

    load: str
    duration_ms: float
    device: str
    simulator: str
    walls_s: tuple[float, ...]
    spikes: int
    digest: str
    kept_cells: int
    peak_device_bytes: int = 0
    frame_s: float | None = None
    digest_s: float | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def wall_s(self) -> float:
        return statistics.median(self.walls_s)

    @property
    def realtime_factor(self) -> float:
        return self.duration_ms / 1000 / self.wall_s

    @property
    def is_rival(self) -> bool:
        return self.simulator in (BRIAN2, CUDA_GRAPH)

    def same_work(self, other: "Timing") -> bool:
        return (self.load, self.duration_ms) == (other.load, other.duration_ms)


@dataclass(frozen=True)
class Results:
    connectome: Mapping[str, Any]
    seed: int
    devices: Mapping[str, str]  # their descriptions
    loading_s: float
    preparing_s: Mapping[str, float]  # by device; the first includes packing the edges
    timings: tuple[Timing, ...]
    notes: tuple[str, ...]  # what was not measured, and why
    versions: Mapping[str, str]

    def over_rival(self, timing: Timing) -> float | None:
        """How many times faster than the rival on the same device, if that was measured."""
        for rival in self.timings:
            if (
                rival.is_rival
                and not timing.is_rival
                and rival.same_work(timing)
                and rival.device == timing.device
            ):
                return rival.wall_s / timing.wall_s
        return None

    @property
    def differences(self) -> list[str]:
        found = []
        for timing in self.timings:
            first = next(each for each in self.timings if each.same_work(timing))
            pair = (
                f"{timing.load}, {timing.duration_ms:g} ms: {first.simulator} on {first.device} "
                f"and {timing.simulator} on {timing.device}"
            )
            if timing.simulator != BRIAN2:
                if timing.digest != first.digest:
                    found.append(f"{pair} gave the digests {first.digest} and {timing.digest}.")
            elif abs(timing.spikes - first.spikes) > BRIAN2_TOLERANCE * first.spikes:
                found.append(f"{pair} gave {first.spikes:,} and {timing.spikes:,} spikes.")
        return found

    def summary(self) -> dict[str, Any]:
        timings = [
            asdict(each)
            | {
                "wall_s": each.wall_s,
                "realtime_factor": each.realtime_factor,
                "over_rival": self.over_rival(each),
            }
            for each in self.timings
        ]
        differences = self.differences
        return {"passed": not differences, "differences": differences, **asdict(self), "timings": timings}
