"""How a backend compares with the reference, worked out from the audit's reports."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitforbit import audit, brain
from bitforbit.brain.connectome.annotations import descending_cells, motor_cells
from bitforbit.studies.brain.implementations import cell_hash
from bitforbit.studies.brain.workloads import PARAMETERS

_HASHED = {"counts": "<i8", "v": "<f4", "g": "<f4"}


def _arrays(result: audit.Result) -> dict[str, np.ndarray]:
    assert result.output is not None
    return {name: result.output[f"result[{name!r}]"] for name in ("events", "step hashes", *_HASHED)}


def _total(counts: np.ndarray, cells: np.ndarray | None) -> int | None:
    return None if cells is None else int(counts[cells].sum())


def first_other_spike(
    cns: brain.Connectome, hashes: np.ndarray, expected: np.ndarray
) -> tuple[int | None, int | None]:
    """The first step whose spikes differ, and the cell's id if that step differs by one spike."""
    if not (steps := np.flatnonzero(hashes != expected)).size:
        return None, None
    got, wanted = hashes[steps[:1]], expected[steps[:1]]
    cells = np.flatnonzero(np.isin(cell_hash(np.arange(cns.n_neurons)), [got - wanted, wanted - got]))
    return int(steps[0]), int(cns.ids[cells[0]]) if cells.size else None


class Measurement:
    """One backend on one stimulus for one duration. Its attributes are stored under their own names."""

    def __init__(
        self, cns: brain.Connectome, report: audit.Report, name: str, load: str, ms: float, peak_bytes: int
    ) -> None:
        got, expected, timing = _arrays(report[name]), _arrays(report.reference), report[name].timing
        self.backend, self.stimulus, self.duration_ms = name, load, ms
        self.wall_s, self.rounds = timing.wall_s or timing.first_call_s or 1e-9, max(1, len(timing.samples_s))
        self.steps_per_s, self.realtime_factor = ms / PARAMETERS.dt_ms / self.wall_s, ms / 1000 / self.wall_s
        self.cpu_cores, self.peak_device_bytes = timing.cpu_cores, peak_bytes
        self.repeatable = {"pass": True, "fail": False}.get(report[name].verdicts["calls"].status)

        counts, kinds = got["counts"], (descending_cells(cns.neurons), motor_cells(cns.neurons))
        self.spikes, self.active_cells = int(counts.sum()), int(np.count_nonzero(counts))
        self.descending_spikes, self.motor_spikes = (_total(counts, kind) for kind in kinds)
        self.mean_rate_hz = self.spikes / cns.n_neurons / ms * 1000
        self.hashes = {"events": got["events"].tobytes().hex()}
        for key, dtype in _HASHED.items():
            self.hashes[key] = hashlib.sha256(got[key].astype(dtype).tobytes()).hexdigest()

        self.same_events = np.array_equal(got["events"], expected["events"])
        self.same_state = all(got[key].tobytes() == expected[key].tobytes() for key in "vg")
        difference = first_other_spike(cns, got["step hashes"], expected["step hashes"])
        self.first_other_spike_step, self.first_other_spike_id = difference
        v_error, g_error = (np.abs(got[key].astype(float) - expected[key]) for key in "vg")
        self.max_v_error_mv, self.mean_v_error_mv = float(v_error.max()), float(v_error.mean())
        self.max_g_error_mv, self.mean_g_error_mv = float(g_error.max()), float(g_error.mean())


@dataclass(frozen=True)
class Divergence:
    """Where a backend's state first leaves the NumPy reference's."""

    steps_followed: int
    step: int | None = None
    array: str | None = None
    cell_id: int | None = None
    got: str | None = None
    expected: str | None = None
    growth: Mapping[str, Any] = field(default_factory=dict)  # by array: step, greatest error, differing cells


def divergence(cns: brain.Connectome, verdict: audit.Verdict, steps: int) -> Divergence | None:
    if "arrays" not in (evidence := verdict.evidence):
        return Divergence(steps) if verdict.status == "pass" else None
    names = {f"state[{name!r}]": name for name in _HASHED}
    first, array = evidence["arrays"][evidence["first_array"]], names[evidence["first_array"]]
    growth = {names[path]: rows for path, rows in evidence["growth"].items()}
    cell_id = int(cns.ids[first["element"][0]])
    return Divergence(steps, first["step"], array, cell_id, first["got"], first["expected"], growth)


@dataclass(frozen=True)
class Profile:
    """From one traced call. None is unknown, and `unknown` says why."""

    graph_breaks: int | None  # None without torch.compile
    kernels_per_step: float | None = None
    synchronisations_per_step: float | None = None
    gpu_use: float | None = None  # the share of an untraced call for which the GPU is at work
    kernels: Mapping[str, int] = field(default_factory=dict)  # those launched most
    unknown: str | None = None


def profile(result: audit.Result, steps: int) -> Profile:
    breaks, trace = result.verdicts["compiler"].evidence.get("graph breaks"), result.trace
    if trace is None or trace.unknown:
        return Profile(breaks, unknown=result.verdicts["device"].summary)
    use = min(1.0, (trace.busy_s or 0) / (result.timing.first_call_s or 1))
    launched: Counter[str] = Counter()
    for kernel, count in trace.kernels.items():  # without types, namespaces and template arguments
        name = re.split(r"[<(]", kernel.replace("(anonymous namespace)", "").removeprefix("void "))[0]
        launched[name.rpartition("::")[2]] += count
    top = dict(launched.most_common(5))
    return Profile(breaks, (trace.launches or 0) / steps, (trace.synchronisations or 0) / steps, use, top)
