"""What a worker does: simulate some conditions, on a connectome that it keeps between jobs."""

import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from bitforbit import __version__
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.load import load
from bitforbit.brain.experiments.batched_series import tally_series
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.screens.conditions import Recording, Rewiring, Work
from bitforbit.brain.screens.design import BUSY_SHARE
from bitforbit.brain.screens.records import NOT_COUNTED
from bitforbit.core import devices
from bitforbit.core.errors import Error

_MAX_CACHED = 2  # connectomes that a worker keeps, since an executor's is never told that a screen has ended


@dataclass(frozen=True, eq=False)
class Job:
    first: int  # the number of its first condition
    work: Work
    recording: Recording
    device: str
    threads: int | None


@dataclass(frozen=True, eq=False)
class JobResult:
    first: int
    records: np.ndarray
    device: str
    seconds: float


@dataclass(frozen=True)
class ConnectomeMissing:
    """The answer of a worker that does not have the connectome."""

    worker: str


class Cancelled(Exception):
    """Ends a job, on one of the driver's own threads, whose screen was interrupted."""


class JobRunner:
    """Runs jobs on one connectome, and keeps the shuffled or edited copy of it that was last used."""

    def __init__(self, connectome: Connectome) -> None:
        self._connectome, self.cancelled = connectome, False
        self._rewired: dict[object, Connectome] = {}
        self._lock = threading.Lock()

    def _wiring(self, rewiring: Rewiring | None) -> Connectome:
        if rewiring is None:
            return self._connectome
        with self._lock:
            if rewiring.key not in self._rewired:
                self._rewired.clear()
                self._rewired[rewiring.key] = rewiring.apply(self._connectome)
            return self._rewired[rewiring.key]

    def _check_cancelled(self, label: str, done: int, total: int) -> None:
        if self.cancelled:
            raise Cancelled

    def run(self, job: Job) -> JobResult:
        cns = self._wiring(job.work.rewiring)
        began = time.perf_counter()
        with _least_busy(job.device) as device:
            simulator = Simulator(cns, device, job.threads, self._check_cancelled)
            records = _simulate(simulator, job.recording, job.work)
        return JobResult(job.first, records, device, time.perf_counter() - began)


def _simulate(simulator: Simulator, recording: Recording, work: Work) -> np.ndarray:
    tested = recording.ignition != "none"
    tally = tally_series(
        simulator, work.series, recording.readouts,
        latencies=recording.latencies, test_ignition=tested, after_ms=recording.after_ms,
    )  # fmt: skip
    records = np.zeros(work.size, recording.dtype)
    records["counts"], records["spikes"], records["active"] = tally.counts, tally.spikes, tally.active
    if recording.latencies:
        records["first_steps"] = tally.first_steps
    records["late"] = tally.late_spikes if tested else NOT_COUNTED
    if recording.ignition == "suspects":
        # Version 1 did not test quiet conditions. One that does not ignite keeps that record, and its digest.
        busy = tally.active.max(axis=1) * BUSY_SHARE > simulator.connectome.n_neurons
        newly_ignited = records["late"].any(axis=1) & recording.tests_every_condition
        records["late"][~(busy | newly_ignited)] = NOT_COUNTED
    return records


def devices_of(device: str) -> list[str]:
    """The devices that a screen uses: auto and cuda mean every GPU, and names may be listed with commas."""
    names = []
    for name in map(str.strip, device.split(",")):
        chosen = devices.resolve(name)
        every_gpu = chosen.kind == "cuda" and name in ("auto", "cuda")
        names += [gpu.name for gpu in devices.available()[1:]] if every_gpu else [chosen.name]
    return list(dict.fromkeys(names))


@dataclass
class ProcessState:
    runners: dict[str, JobRunner] = field(default_factory=dict)  # by the key that a screen's tasks carry
    cached: list[str] = field(default_factory=list)  # the keys of those that a task set up, oldest first
    jobs_on: Counter[str] = field(default_factory=Counter)  # by device
    lock: threading.Lock = field(default_factory=threading.Lock)


_states: dict[int, ProcessState] = {}


def process_state() -> ProcessState:
    """Keyed on the process id, since a fork may copy a lock that is held."""
    return _states.setdefault(os.getpid(), ProcessState())


@contextmanager
def _least_busy(device: str) -> Iterator[str]:
    names, state = devices_of(device), process_state()
    offset = os.getpid() % len(names)  # Processes on one machine then start on different GPUs.
    with state.lock:
        name = min(names[offset:] + names[:offset], key=state.jobs_on.__getitem__)
        state.jobs_on[name] += 1
    try:
        yield name
    finally:
        with state.lock:
            state.jobs_on[name] -= 1


@dataclass(frozen=True)
class StoredConnectome:
    path: str
    transmitters: str | None
    digest: str

    def load(self) -> Connectome | None:
        """None if this worker cannot see the folder, or sees another connectome there."""
        with suppress(Error):
            if (cns := load(self.path, transmitters=self.transmitters)).digest == self.digest:
                return cns
        return None


@dataclass(frozen=True, eq=False)
class Task:
    """A job as an executor gets it. The connectome comes with it only if a worker could not find it."""

    job: Job
    key: str
    nonce: str  # Some executors would answer an equal call from their cache.
    version: str
    stored: StoredConnectome | None = None
    connectome: Connectome | None = None

    def run(self) -> JobResult | ConnectomeMissing:
        if self.version != __version__:
            raise Error(
                f"A worker has bitforbit {__version__}, and the driver {self.version}. Install one release."
            )
        state = process_state()
        with state.lock:
            if self.key not in state.runners and (
                cns := self.connectome or (self.stored and self.stored.load())
            ):
                state.runners[self.key] = JobRunner(cns)
                state.cached.append(self.key)
                if len(state.cached) > _MAX_CACHED:
                    state.runners.pop(state.cached.pop(0), None)
            runner = state.runners.get(self.key)
        return runner.run(self.job) if runner else ConnectomeMissing(f"{socket.gethostname()} {os.getpid()}")
