"""What `brain bench` is asked for, and the rows that it measures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bitforbit.core import devices, pool
from bitforbit.core.errors import whole_number
from bitforbit.core.progress import Progress, quiet
from bitforbit.studies.brain.workloads import LIVING, LOADS, MODEL, steps_of
from bitforbit.studies.harness.study import choose
from bitforbit.studies.harness.timing import Timing

ALL_CELLS, BRIAN2, CUDA_GRAPH = "bitforbit, all cells", "Brian2", "CUDA graph"
FLYVIS = "flyvis"
BASELINES = BRIAN2, CUDA_GRAPH, FLYVIS

# Brian2's default flags allow any rounding, its noise is its own, and an ignited brain is chaotic, so only
# its total is checked.
_BRIAN2_TOLERANCE = 0.1
# flyvis sums floats in an order of its own, so its rows give their distance from our voltages.
LARGEST_DIFFERENCE, _FLYVIS_TOLERANCE = "largest_difference", 1e-3


@dataclass(frozen=True, kw_only=True)
class Row(Timing):
    """One implementation on one device. Rows of the same `case` must agree, and are compared for speed.

    Attributes:
        workload: What was run. Each workload gets a table, with this as its caption.
        trials: How many trials of `duration_ms` one call simulates.
        digest: Of the result; None if it cannot be compared.
        details: Further columns. A name that ends in `_bytes` is shown in MB.
        settings: How the implementation was tuned. They are saved in the JSON.
    """

    DERIVED = ("wall_s", "realtime_factor")

    workload: str
    load: str
    duration_ms: float
    device: str
    model: str = MODEL
    neurons: int | None = None  # where the connectome differs from row to row
    trials: int = 1
    spikes: int | None = None
    digest: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def case(self) -> str:
        size = f", {self.neurons:,} cells" if self.neurons else ""
        return f"{self.workload}, {self.model}, {self.load}{size}, {self.duration_ms:g} ms"

    @property
    def realtime_factor(self) -> float:
        """Simulated seconds a second, summed over the trials."""
        return self.trials * self.duration_ms / 1000 / self.wall_s


@dataclass
class Bench:
    """The options of `brain bench`, and what it has measured. Empty devices, loads or durations mean all."""

    device_names: Sequence[str] = ()
    loads: Sequence[str] = ()
    durations_ms: Sequence[float] = ()
    repeats: int = 5
    seed: int = 0
    threads: int = field(default_factory=pool.thread_count)
    all_cells: bool = True
    baselines: bool = True
    brian2_python: str | None = None
    progress: Progress = quiet
    facts: dict[str, Any] = field(default_factory=dict)  # about the connectome and the software
    notes: list[str] = field(default_factory=list)  # what was not measured, and why
    rows: list[Row] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.devices = tuple(dict.fromkeys(map(devices.resolve, self.device_names or ("cpu", "auto"))))
        self.loads = choose("load", self.loads or [*LOADS, LIVING], [*LOADS, LIVING])
        self.durations_ms = tuple(dict.fromkeys(self.durations_ms or (10_000.0, 1000.0)))
        for duration_ms in self.durations_ms:
            steps_of(duration_ms)
        whole_number(self.repeats, "repeats", 1)
        whole_number(self.seed, "seed", 0, 2**64 - 1)

    def speedup(self, ours: Row) -> float | None:
        """How many times faster a row of ours is than the fastest baseline on its device and case."""
        peers = [row for row in self.rows if (row.case, row.device) == (ours.case, ours.device)]
        best = max((row.realtime_factor for row in peers if row.implementation in BASELINES), default=None)
        return ours.realtime_factor / best if best and ours.implementation not in BASELINES else None

    def differences(self) -> Iterator[str]:
        """A sentence for each row whose result is not that of the first row of its case."""
        firsts: dict[str, Row] = {}
        for row in self.rows:
            first = firsts.setdefault(row.case, row)
            pair = f"{row.case}: " + " and ".join(f"{r.implementation} on {r.device}" for r in (first, row))
            if row.implementation == FLYVIS:
                if not (apart := row.details[LARGEST_DIFFERENCE]) <= _FLYVIS_TOLERANCE:
                    yield f"{pair} gave voltages up to {apart:.3g} apart."
            elif row.implementation != BRIAN2:
                if row.digest != first.digest:
                    yield f"{pair} gave the digests {first.digest} and {row.digest}."
            elif abs((row.spikes or 0) - (first.spikes or 0)) > _BRIAN2_TOLERANCE * (first.spikes or 0):
                yield f"{pair} gave {first.spikes:,} and {row.spikes:,} spikes."
