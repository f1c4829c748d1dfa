"""The worker processes of one implementation, and the place in which all crews work."""

import contextlib
import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from bitforbit.audit.candidate import Candidate
from bitforbit.audit.data import sources
from bitforbit.audit.data.inputs import Case
from bitforbit.audit.data.store import Store
from bitforbit.audit.harness.process import Failure, MemoryLimit, Worker
from bitforbit.audit.results.provenance import Ledger
from bitforbit.core.errors import Error

STARTING_S = 300  # for Python and the libraries to load, which is not the candidate's doing
_SLOWEST_BYTES_PER_S = 20e6  # at which the audit copies and hashes


def default_memory_bytes() -> float:
    return psutil.virtual_memory().available / 2


@dataclass
class Workplace:
    store: Store
    timeout_s: float
    memory: MemoryLimit
    reference: Candidate
    ledger: Ledger = field(default_factory=Ledger)

    def payload(self, value: object, what: str) -> Path:
        """A file from which any worker can load the value."""
        pickled, files = sources.packed(value, what)
        self.ledger.add(files)
        self.ledger.code[what] = hashlib.sha256(pickled).hexdigest()
        path = self.store.root / f"{secrets.token_hex(8)}.pickle"
        path.write_bytes(pickled)
        return path

    def worker(
        self, lasting: bool, under: Sequence[str] = (), settings: Mapping[str, str] | None = None
    ) -> Worker:
        return Worker(replace(self.store, lasting=lasting), self.memory, self.ledger.note, under, settings)

    def limit_s(self, nbytes: int) -> float:
        """For one call that takes and gives so many bytes."""
        return self.timeout_s + nbytes // _SLOWEST_BYTES_PER_S


class Crew:
    """Workers are numbered. One that has died or been dropped is started again when it is next wanted."""

    def __init__(self, name: str, candidate: Candidate, place: Workplace, lasting: bool = False) -> None:
        self.name, self.candidate, self.place, self._lasting = name, candidate, place, lasting
        self._payload = place.payload(candidate, name)
        self._workers: dict[int, Worker] = {}
        self._failure: Failure | None = None  # A set-up that has failed is not tried again.
        self.setup_s: float | None = None
        self.most_yields = 0

    def load(self, worker: Worker) -> None:
        reference = self.place.reference
        device = self.candidate.device or "cpu"
        worker.send(STARTING_S, "load", self._payload, device, reference.written, tuple(reference.outputs))

    def begin(self, most_yields: int) -> None:
        self.most_yields = most_yields
        for number, worker in list(self._workers.items()):
            try:
                worker.ask(STARTING_S, "begin", most_yields)
            except Failure:
                self.drop(number)

    def __getitem__(self, number: int) -> Worker:
        start([(self, number)])
        if self._failure:
            raise self._failure
        return self._workers[number]

    def drop(self, *numbers: int) -> None:
        """All of them, if none is named."""
        chosen = [number for number in numbers or self._workers if number in self._workers]
        workers = [self._workers.pop(number) for number in chosen]
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.close()

    def _wants(self, number: int) -> bool:
        return not self._failure and not (number in self._workers and self._workers[number].alive)

    def _spawn(self, number: int) -> None:
        self.drop(number)
        self._workers[number] = self.place.worker(self._lasting)
        self.load(self._workers[number])

    def _advance(self, number: int, loaded: bool) -> None:
        if self._failure:
            return
        worker = self._workers[number]
        try:
            reply = worker.receive()
            if not loaded:
                worker.send(self.place.timeout_s, "set_up")
                return
            self.setup_s = reply if self.setup_s is None else self.setup_s
            worker.ask(STARTING_S, "begin", self.most_yields)
        except Failure as failure:
            self._failure = Failure(
                f"{failure}, while {'setting up' if loaded else 'loading'}", failure.detail
            )
            self.drop()


def start(wanted: Iterable[tuple[Crew, int]], libraries: Sequence[str] = ()) -> None:
    """Side by side, since most of the time goes to importing.

    Code such as `x @ x` names no library. Without `libraries`, its workers import one after another, as each
    meets its first input.
    """
    missing = [(crew, number) for crew, number in wanted if crew._wants(number)]
    for crew, number in missing:
        crew._spawn(number)
    for loaded in False, True:
        for crew, number in missing:
            crew._advance(number, loaded)
    started = [crew._workers[number] for crew, number in missing if number in crew._workers]
    _prepare(started, "import_libraries", libraries)()


@contextlib.contextmanager
def opening_devices(crews: Iterable[Crew], case: Case) -> Iterator[None]:
    """In every running worker, during the block."""
    wait = _prepare([worker for crew in crews for worker in crew._workers.values()], "open_devices", case)
    yield
    wait()


def _prepare(workers: Iterable[Worker], method: str, argument: object) -> Callable[[], None]:
    """Returns what waits for them all. What goes wrong is met again at a worker's first call."""
    replies = [worker.ask_later(STARTING_S, method, argument) for worker in workers if worker.alive]

    def wait() -> None:
        for reply in replies:
            with contextlib.suppress(Failure, Error):
                reply()

    return wait
