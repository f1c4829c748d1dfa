"""What the runtime study found, worked out from the audit's reports."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from bitforbit import audit, brain
from bitforbit.brain.results.run import DESCENDING, MOTOR
from bitforbit.studies.brain.implementations import cell_hash
from bitforbit.studies.brain.workloads import PARAMETERS

_HASHED = {"counts": "<i8", "v": "<f4", "g": "<f4"}


@dataclass(frozen=True)
class Measurement:
    """One backend on one stimulus for one duration. Errors are against the reference's final state."""

    backend: str
    stimulus: str
    duration_ms: float
    wall_s: float
    rounds: int  # of which `wall_s` is the median; 1 is a single call
    cpu_cores: float | None
    peak_device_bytes: int
    spikes: int
    descending_spikes: int
    motor_spikes: int
    active_cells: int
    mean_rate_hz: float
    hashes: Mapping[str, str]  # SHA-256 of the events, the counts, v and g
    same_events: bool
    same_state: bool
    first_other_spike_step: int | None
    first_other_spike_id: int | None  # known if that step differs by one spike
    max_v_error_mv: float
    mean_v_error_mv: float
    max_g_error_mv: float
    mean_g_error_mv: float
    repeatable: bool | None  # None: it ran once

    @property
    def steps_per_s(self) -> float:
        return self.duration_ms / PARAMETERS.dt_ms / self.wall_s

    @property
    def realtime_factor(self) -> float:
        return self.duration_ms / 1000 / self.wall_s


def _array(result: audit.Result, name: str) -> np.ndarray:
    assert result.output is not None
    return result.output[f"result[{name!r}]"]


def _first_other_spike(
    cns: brain.Connectome, own: np.ndarray, theirs: np.ndarray
) -> tuple[int | None, int | None]:
    if not (steps := np.flatnonzero(own != theirs)).size:
        return None, None
    step = slice(steps[0], steps[0] + 1)
    cells = np.flatnonzero(
        np.isin(cell_hash(np.arange(cns.n_neurons)), [own[step] - theirs[step], theirs[step] - own[step]])
    )
    return int(steps[0]), int(cns.ids[cells[0]]) if cells.size else None


def measurement(
    cns: brain.Connectome, report: audit.Report, name: str, stimulus: str, duration_ms: float, peak_bytes: int
) -> Measurement:
    own, theirs = report[name], report.reference
    counts, superclass, timing = _array(own, "counts"), cns.neurons["superclass"], own.timing
    hashes = {"events": _array(own, "events").tobytes().hex()}
    hashes |= {
        key: hashlib.sha256(_array(own, key).astype(kind).tobytes()).hexdigest()
        for key, kind in _HASHED.items()
    }
    v_error, g_error = (np.abs(_array(own, key).astype(float) - _array(theirs, key)) for key in "vg")
    step, cell = _first_other_spike(cns, _array(own, "step hashes"), _array(theirs, "step hashes"))
    return Measurement(
        backend=name,
        stimulus=stimulus,
        duration_ms=duration_ms,
        wall_s=timing.wall_s or timing.first_call_s or 0.0,
        rounds=max(1, len(timing.samples_s)),
        cpu_cores=timing.cpu_cores,
        peak_device_bytes=peak_bytes,
        spikes=int(counts.sum()),
        descending_spikes=int(counts[superclass.isin(DESCENDING).to_numpy()].sum()),
        motor_spikes=int(counts[superclass.isin(MOTOR).to_numpy()].sum()),
        active_cells=int(np.count_nonzero(counts)),
        mean_rate_hz=int(counts.sum()) / cns.n_neurons / duration_ms * 1000,
        hashes=hashes,
        same_events=np.array_equal(_array(own, "events"), _array(theirs, "events")),
        same_state=all(_array(own, key).tobytes() == _array(theirs, key).tobytes() for key in "vg"),
        first_other_spike_step=step,
        first_other_spike_id=cell,
        max_v_error_mv=float(v_error.max()),
        mean_v_error_mv=float(v_error.mean()),
        max_g_error_mv=float(g_error.max()),
        mean_g_error_mv=float(g_error.mean()),
        repeatable={"pass": True, "fail": False}.get(own.verdicts["calls"].status),
    )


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
    if "arrays" not in (found := verdict.evidence):
        return Divergence(steps) if verdict.status == "pass" else None
    first, short = (
        found["arrays"][found["first_array"]],
        {f"state[{key!r}]": key for key in ("v", "g", "counts")},
    )
    growth = {short[path]: rows for path, rows in found["growth"].items()}
    cell = int(cns.ids[first["element"][0]])
    return Divergence(
        steps, first["step"], short[found["first_array"]], cell, first["got"], first["expected"], growth
    )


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
    most = dict(launched.most_common(5))
    return Profile(breaks, (trace.launches or 0) / steps, (trace.synchronisations or 0) / steps, use, most)


@dataclass
class Findings:
    connectome: Mapping[str, Any]
    devices: Mapping[str, str]  # of each backend that ran
    ours: tuple[str, ...]
    seed: int
    skipped: dict[str, str]  # with the reason
    regression: list[Measurement] = field(default_factory=list)
    durations: list[Measurement] = field(default_factory=list)
    divergences: dict[str, Divergence] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # our own, and never a rival's
    reports: dict[str, audit.Report] = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        return not self.failures

    def eligible(self, backend: str) -> bool | None:
        """The published rule: identical spike events on every stimulus of the regression."""
        own = [each.same_events for each in self.regression if each.backend == backend]
        complete = len(own) == len({each.stimulus for each in self.regression})
        return all(own) if own and (complete or not all(own)) else None

    def over_fastest_rival(self, found: Measurement) -> float | None:
        """For one of ours, among the rivals on its device."""
        rivals = [
            each.wall_s
            for each in self.durations
            if each.backend not in self.ours
            and (each.duration_ms, self.devices[each.backend])
            == (found.duration_ms, self.devices[found.backend])
        ]
        return min(rivals) / found.wall_s if rivals and found.backend in self.ours else None

    def summary(self) -> dict[str, Any]:
        def row(each: Measurement) -> dict[str, Any]:
            return asdict(each) | {"steps_per_s": each.steps_per_s, "realtime_factor": each.realtime_factor}

        return {
            "ok": self.ok,
            **{
                name: getattr(self, name) for name in ("failures", "skipped", "connectome", "devices", "seed")
            },
            "eligible": {name: self.eligible(name) for name in self.devices},
            "regression": list(map(row, self.regression)),
            "durations": [
                row(each) | {"over_fastest_rival": self.over_fastest_rival(each)} for each in self.durations
            ],
            "divergences": {name: asdict(each) for name, each in self.divergences.items()},
            "profiles": {name: asdict(each) for name, each in self.profiles.items()},
        }
