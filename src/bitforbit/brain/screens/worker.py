"""What a worker does: some conditions of one block, on a graph that it already holds."""

import os
import socket
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from bitforbit import __version__
from bitforbit.brain.connectome import load
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.experiments.groups import Groups
from bitforbit.brain.experiments.ignition.detect import aftermath_of, is_tested
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.request import Request
from bitforbit.brain.screens.records import UNTESTED, record_of
from bitforbit.brain.screens.shuffled_wiring import shuffled
from bitforbit.core import devices
from bitforbit.core.errors import Error

_MAX_GRAPHS = 2  # that a worker keeps for screens which never said that they had ended


@dataclass(frozen=True, eq=False)
class Job:
    first: int  # the number of its first condition
    shuffle: int
    calls: tuple[tuple[Request, tuple[np.ndarray, ...]], ...]  # each with its silencings, a condition each
    readouts: Groups
    latencies: bool
    ignition: str
    after_ms: float | None
    device: str
    threads: int | None

    @property
    def size(self) -> int:
        return sum(len(silencings) for _, silencings in self.calls)


@dataclass(frozen=True, eq=False)
class Done:
    first: int
    records: np.ndarray
    device: str
    seconds: float


@dataclass(frozen=True)
class Lacking:
    """The answer of a worker that does not have the graph."""

    worker: str


class Stopped(Exception):
    """Ends a job, on one of the driver's own threads, whose screen was interrupted."""


class Host:
    """A connectome, and the shuffle of it that was last asked for."""

    def __init__(self, connectome: Connectome) -> None:
        self.connectome, self.stopped = connectome, False
        self._shuffles: dict[tuple[int, int], Connectome] = {}
        self._shuffling = threading.Lock()

    def wiring(self, seed: int, shuffle: int) -> Connectome:
        if not shuffle:
            return self.connectome
        with self._shuffling:
            if (seed, shuffle) not in self._shuffles:
                self._shuffles.clear()
                self._shuffles[seed, shuffle] = shuffled(self.connectome, seed, shuffle)
            return self._shuffles[seed, shuffle]

    def _watch(self, label: str, done: int, total: int) -> None:
        if self.stopped:
            raise Stopped

    def do(self, job: Job) -> Done:
        cns = self.wiring(job.calls[0][0].seed, job.shuffle)
        began = time.perf_counter()
        with _least_busy(job.device) as device:
            simulator = Simulator(cns, device, job.threads, self._watch)
            records = np.concatenate([_records(simulator, job, *call) for call in job.calls])
        return Done(job.first, records, device, time.perf_counter() - began)


def _records(
    simulator: Simulator, job: Job, request: Request, silencings: tuple[np.ndarray, ...]
) -> np.ndarray:
    found = simulator.tally(request, silencings, list(job.readouts), job.latencies)
    records = np.zeros(len(silencings), record_of(request.trials, len(job.readouts), job.latencies))
    records["counts"], records["spikes"], records["active"] = found.counts, found.spikes, found.active
    if job.latencies:
        records["first_steps"] = found.first_steps
    records["late"] = UNTESTED
    busiest = enumerate(found.active.max(axis=1).tolist())
    if tested := [
        place for place, active in busiest if is_tested(job.ignition, active, simulator.connectome)
    ]:
        aftermath = aftermath_of(request, job.after_ms)
        whole = found.spikes[tested] if aftermath.whole.steps == request.steps else None
        records["late"][tested] = aftermath.late_spikes(
            simulator, [silencings[each] for each in tested], whole
        )
    return records


def devices_of(device: str) -> list[str]:
    """Here auto and cuda mean every GPU, and names may be listed with commas."""
    names = []
    for name in device.split(",") if isinstance(device, str) else [device]:
        chosen = devices.resolve(name := name.strip() if isinstance(name, str) else name)
        every = chosen.kind == "cuda" and name in ("auto", "cuda")
        names += [each.name for each in devices.available()[1:]] if every else [chosen.name]
    return list(dict.fromkeys(names))


@dataclass
class _Process:
    hosts: dict[str, Host] = field(default_factory=dict)  # by the key that a screen's jobs carry
    guests: list[str] = field(default_factory=list)  # the keys of those that came with a job, oldest first
    busy: Counter[str] = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)


_processes: dict[int, _Process] = {}


def here() -> _Process:
    """Keyed on the process, since a fork may copy a lock that is held."""
    return _processes.setdefault(os.getpid(), _Process())


@contextmanager
def _least_busy(device: str) -> Iterator[str]:
    names, process = devices_of(device), here()
    turn = os.getpid() % len(names)  # Processes on one machine then start on different GPUs.
    with process.lock:
        name = min(names[turn:] + names[:turn], key=lambda each: process.busy[each])
        process.busy[name] += 1
    try:
        yield name
    finally:
        with process.lock:
            process.busy[name] -= 1


@dataclass(frozen=True, eq=False)
class Errand:
    """A job as an executor gets it. The graph is named, and enclosed only if a worker cannot find it."""

    job: Job
    key: str
    ticket: str  # Some executors would answer an equal call from their cache.
    version: str
    stored: tuple[str, str] | None = None  # a folder that holds the graph, and its digest
    graph: Connectome | None = None

    def run(self) -> Done | Lacking:
        if self.version != __version__:
            raise Error(
                f"A worker has bitforbit {__version__}, and the screen {self.version}. Install one release."
            )
        process = here()
        with process.lock:
            if self.key not in process.hosts and (graph := self.graph or self._found()):
                process.hosts[self.key] = Host(graph)
                process.guests.append(self.key)
                if len(process.guests) > _MAX_GRAPHS:
                    process.hosts.pop(process.guests.pop(0), None)
            host = process.hosts.get(self.key)
        return host.do(self.job) if host else Lacking(f"{socket.gethostname()} {os.getpid()}")

    def _found(self) -> Connectome | None:
        if self.stored is None:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                found = load.load(self.stored[0])
        except Error:
            return None
        return found if found.digest == self.stored[1] else None
