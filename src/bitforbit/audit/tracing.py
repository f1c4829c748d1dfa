"""Where it ran: the kernels, copies and waits of a block of code, whichever framework made them."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from bitforbit.audit.gpu import cupti, cupti_selftest, cupti_subscription
from bitforbit.audit.gpu.cupti_records import Stretch
from bitforbit.audit.gpu.symbols import demangled
from bitforbit.core.errors import Error


@dataclass(frozen=True)
class Trace:
    unknown: str | None = None  # Why nothing is known. The counts are then None or empty, never zero.
    kernels: dict[str, int] = field(default_factory=dict)  # launches by name, the most launched first
    launches: int | None = None  # those inside graphs included
    graph_launches: int | None = None  # how many of them were nodes of a graph
    copies: dict[str, int] = field(default_factory=dict)  # "upload", "download", "on device", maybe "other"
    copied_bytes: dict[str, int] = field(default_factory=dict)
    synchronisations: int | None = None  # times that the host waited
    streams: int | None = None  # that ran kernels or copies
    busy_s: float | None = None  # for how long at least one kernel, copy or memset ran


class Recorder:
    """`trace` is filled in when the block ends."""

    def __init__(self) -> None:
        self.trace = Trace(unknown="The traced block has not ended. Read the trace after it.")


def _covered_ns(intervals: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for start, end in sorted(intervals):
        if start and end > reached:  # CUPTI gives unfinished work no time.
            total += max(0, end - max(start, reached))
            reached = end
    return total


def _summary(stretches: list[Stretch]) -> Trace:
    work = [each for stretch in stretches for each in stretch.work]
    launches = [each for each in work if each.kind == "kernel"]
    kernels: Counter[str] = Counter()
    for symbol, count in Counter(each.symbol for each in launches).items():
        kernels[demangled(symbol)] += count
    copies, copied_bytes = (Counter({"upload": 0, "download": 0, "on device": 0}) for _ in range(2))
    for each in work:
        if each.kind not in ("kernel", "memset"):
            copies[each.kind] += 1
            copied_bytes[each.kind] += each.bytes
    return Trace(
        kernels=dict(sorted(kernels.items(), key=lambda item: (-item[1], item[0]))),
        launches=len(launches),
        graph_launches=sum(each.in_graph for each in launches),
        copies=dict(copies),
        copied_bytes=dict(copied_bytes),
        synchronisations=sum(stretch.waits for stretch in stretches),
        streams=len({each.stream for each in work if each.kind != "memset"}),
        busy_s=_covered_ns((each.start_ns, each.end_ns) for each in work) / 1e9,
    )


class _Tracer:
    """CUPTI has one stream of records a process. It is cut wherever a block starts or ends, and each
    stretch goes to all the blocks that are open, so they may nest or overlap."""

    def __init__(self) -> None:
        self._lock, self._stack = threading.Lock(), contextlib.ExitStack()
        self._open: dict[Recorder, list[Stretch]] = {}

    def start(self, recorder: Recorder, device: int) -> None:
        with self._step(recorder):
            cupti_subscription.library()
            cupti_selftest.require_device(device)
            if not self._open:
                self._canary = self._stack.enter_context(cupti.recording(device))
            self._cut()
            self._open[recorder] = []

    def stop(self, recorder: Recorder) -> None:
        with self._step(recorder):
            if recorder in self._open:
                try:
                    self._cut()
                    recorder.trace = _summary(self._open[recorder])
                finally:
                    self._open.pop(recorder, None)

    @contextlib.contextmanager
    def _step(self, recorder: Recorder) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Error as error:
                recorder.trace = Trace(unknown=str(error))
            finally:
                if not self._open:
                    self._stack.close()

    def _cut(self) -> None:
        try:
            stretch = cupti.cut(self._canary)
        except Error as error:
            for recorder in self._open:  # All of them have lost this stretch.
                recorder.trace = Trace(unknown=str(error))
            self._open.clear()
            raise
        for stretches in self._open.values():
            stretches.append(stretch)


_tracer = _Tracer()


@contextlib.contextmanager
def tracing(device: int = 0) -> Iterator[Recorder]:
    """Record what this process gives its GPUs to do during the block. The canary runs on `device`.

    Both ends of the block wait for the GPUs. Where tracing is not possible the block still runs, and
    `trace.unknown` says why.
    """
    recorder = Recorder()
    _tracer.start(recorder, device)
    try:
        yield recorder
    finally:
        _tracer.stop(recorder)
