"""The worker processes of one implementation, and the workspace that all pools share."""

import contextlib
import hashlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from bitforbit.audit.candidate import Candidate, written_arguments
from bitforbit.audit.data import sources
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.store import Store
from bitforbit.audit.harness.forking import ForkServers
from bitforbit.audit.harness.process import Failure, MemoryLimit, Worker
from bitforbit.audit.results.provenance import FileHashes
from bitforbit.core.errors import Error

STARTUP_TIMEOUT_S = 300  # for Python and the libraries to load, which does not count against a candidate
_SLOWEST_BYTES_PER_S = 20e6  # at which the audit copies and hashes


def default_memory_bytes() -> float:
    return psutil.virtual_memory().available / 2


@dataclass
class Workspace:
    """The temporary folder, limits and file hashes of one session."""

    store: Store
    timeout_s: float
    memory: MemoryLimit
    reference: Candidate
    servers: ForkServers
    file_hashes: FileHashes = field(default_factory=FileHashes)
    # The draws for timed calls. A session's workers outlive an audit, so the numbers do too.
    unseen_draws: Iterator[int] = field(default_factory=lambda: itertools.count(1000))

    def payload(self, value: object, what: str) -> Path:
        """Pickle a value into a file that any worker can load, and record its hash and source files."""
        pickled, files = sources.packed(value, what)
        self.file_hashes.add(files)
        self.file_hashes.code[what] = hashlib.sha256(pickled).hexdigest()
        path = self.store.root / f"{secrets.token_hex(8)}.pickle"
        path.write_bytes(pickled)
        return path

    def limit_s(self, nbytes: int) -> float:
        """Return the time limit for a call whose inputs and outputs total `nbytes`."""
        return self.timeout_s + nbytes // _SLOWEST_BYTES_PER_S


class WorkerPool:
    """Numbered workers. `pool[n]` starts worker n if it is not running, also after a crash or a `drop`."""

    def __init__(
        self, name: str, candidate: Candidate, workspace: Workspace, persistent: bool = False
    ) -> None:
        self.name, self.candidate, self.workspace, self._persistent = name, candidate, workspace, persistent
        self._payload = workspace.payload(candidate, name)
        self._workers: dict[int, Worker] = {}
        self._failure: Failure | None = None  # A set-up that has failed is not tried again.
        self.setup_s: float | None = None
        self.max_yields, self.own_weights = 0, False
        # Solutions often give their extensions one name, and would load each other's from a shared folder.
        self._variables = {"TORCH_EXTENSIONS_DIR": str(self._payload.with_suffix(".build"))}

    def new_worker(
        self, number: int | None = None, under: Sequence[str] = (), variables: Mapping[str, str] | None = None
    ) -> Worker:
        """Start a process. One without a number is not part of the pool, and is never forked."""
        workspace = self.workspace
        store = replace(workspace.store, persistent=self._persistent)
        server = None if number is None else workspace.servers.for_worker(number)
        settings = {**self._variables, **(variables or {})}
        return Worker(store, workspace.memory, workspace.file_hashes.update, under, settings, server)

    def _load(self, worker: Worker) -> None:
        reference, device = self.workspace.reference, self.candidate.device or "cpu"
        written = written_arguments(reference)
        worker.send(STARTUP_TIMEOUT_S, "load", self._payload, device, written, tuple(reference.outputs))

    def set_up_extra(self, worker: Worker, timeout_s: float) -> None:
        """Load and set up the candidate in a worker that is not part of the pool."""
        self._load(worker)
        worker.receive()
        worker.ask(timeout_s, "set_up")
        worker.ask(timeout_s, "begin", self.max_yields, self.own_weights)

    def begin(self, max_yields: int, own_weights: bool = False) -> None:
        self.max_yields, self.own_weights = max_yields, own_weights
        for number, worker in list(self._workers.items()):
            try:
                worker.ask(STARTUP_TIMEOUT_S, "begin", max_yields, own_weights)
            except Failure:
                self.drop(number)

    def __getitem__(self, number: int) -> Worker:
        start([(self, number)])
        if self._failure:
            raise self._failure
        return self._workers[number]

    def drop(self, *numbers: int) -> None:
        """Kill the numbered workers, or all of them if no number is given."""
        chosen = [number for number in numbers or self._workers if number in self._workers]
        workers = [self._workers.pop(number) for number in chosen]
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.close()

    def drop_if_faulted(self, number: int) -> None:
        """Kill a worker whose GPU has had a fault, such as a failed assertion: no later call would work."""
        try:
            if number in self._workers and self._workers[number].alive:
                self._workers[number].ask(self.workspace.timeout_s, "probe", "synchronize")
        except (Failure, Error):
            self.drop(number)

    def _needs_start(self, number: int) -> bool:
        return not self._failure and not (number in self._workers and self._workers[number].alive)

    def _spawn(self, number: int) -> None:
        self.drop(number)
        self._workers[number] = self.new_worker(number)
        self._load(self._workers[number])

    def _advance(self, number: int, loaded: bool, starting: Sequence[int]) -> None:
        if self._failure:
            return
        worker = self._workers[number]
        try:
            reply = worker.receive()
            if not loaded:
                worker.send(self.workspace.timeout_s, "set_up")
                return
            self.setup_s = reply if self.setup_s is None else self.setup_s
            worker.ask(STARTUP_TIMEOUT_S, "begin", self.max_yields, self.own_weights)
        except Failure as failure:
            stage, cause = "setting up" if loaded else "loading", failure
            # Of two processes that build one extension, the one that waited finds only that it is missing.
            if loaded and "ImportError" in str(failure) and number + 1 in starting:
                try:
                    self._workers[number + 1].receive()
                except Failure as other:
                    cause = other
            self._failure = Failure(f"{cause}, while {stage}", cause.detail)
            self.drop()


def start(wanted: Iterable[tuple[WorkerPool, int]], libraries: Sequence[str] = ()) -> None:
    """Start workers concurrently, since most of their start-up time is spent importing.

    `libraries` are imported in all of them at once. Code such as `x @ x` names no library, so otherwise each
    worker would import it in turn, on its first input.
    """
    missing = [(pool, number) for pool, number in wanted if pool._needs_start(number)]
    for pool, number in missing:
        pool.workspace.servers.for_worker(number)  # Both servers import at once.
    for pool, number in missing:
        pool._spawn(number)
    for loaded in False, True:
        for pool, number in missing:
            pool._advance(number, loaded, [other for same, other in missing if same is pool])
    started = [pool._workers[number] for pool, number in missing if number in pool._workers]
    if libraries:
        _broadcast(started, "import_libraries", libraries)()


@contextlib.contextmanager
def opening_devices(pools: Iterable[WorkerPool], case: Case) -> Iterator[None]:
    """Have every running worker open the devices of a case while the block runs."""
    wait = _broadcast([worker for pool in pools for worker in pool._workers.values()], "open_devices", case)
    yield
    wait()


def _broadcast(workers: Iterable[Worker], method: str, argument: object) -> Callable[[], None]:
    """Send a request to every worker, and return a function that waits for them all.

    Failures are ignored here, because each recurs at the worker's first call and is reported there.
    """
    replies = [worker.ask_later(STARTUP_TIMEOUT_S, method, argument) for worker in workers if worker.alive]

    def wait() -> None:
        for reply in replies:
            with contextlib.suppress(Failure, Error):
                reply()

    return wait
