"""GPU traces: the kernels, copies and synchronisations of a block of code, from any framework."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from bitforbit.audit.gpu import cupti, cupti_selftest, cupti_subscription
from bitforbit.audit.gpu.cupti_records import Activity
from bitforbit.audit.gpu.toolkit import demangled
from bitforbit.core.errors import Error


@dataclass(frozen=True)
class Trace:
    """What a block of code made the GPUs do.

    Attributes:
        unknown: Why nothing is known, or None. If it is set, the counts are None or empty, never zero.
        kernels: Launches by demangled kernel name, the most launched first.
        launches: Kernel launches, including those inside CUDA graphs.
        graph_launches: How many of the launches were nodes of a CUDA graph.
        copies: Copies by direction: "upload", "download" and "on device". "other" appears for copies between
            GPUs or within the host.
        copied_bytes: Bytes copied, by the same keys.
        synchronisations: Host waits for a stream, an event or a device, and blocking uploads and downloads.
            Asking whether work is done does not count.
        streams: How many streams ran kernels or copies.
        busy_s: Seconds for which at least one kernel, copy or memset was running.
    """

    unknown: str | None = None
    kernels: dict[str, int] = field(default_factory=dict)
    launches: int | None = None
    graph_launches: int | None = None
    copies: dict[str, int] = field(default_factory=dict)
    copied_bytes: dict[str, int] = field(default_factory=dict)
    synchronisations: int | None = None
    streams: int | None = None
    busy_s: float | None = None


class Recorder:
    """What `tracing` yields.

    Attributes:
        trace: The block's `Trace`. It is filled in when the block ends.
    """

    def __init__(self) -> None:
        self.trace = Trace(unknown="The traced block has not ended. Read the trace after it.")


def _union_ns(intervals: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for start, end in sorted(intervals):
        if start and end > reached:  # CUPTI gives unfinished work no time.
            total += max(0, end - max(start, reached))
            reached = end
    return total


def _summary(activities: list[Activity]) -> Trace:
    work = [work_item for activity in activities for work_item in activity.work]
    launches = [work_item for work_item in work if work_item.kind == "kernel"]
    kernels: Counter[str] = Counter()
    for symbol, count in Counter(work_item.symbol for work_item in launches).items():
        kernels[demangled(symbol)] += count
    copies, copied_bytes = (Counter({"upload": 0, "download": 0, "on device": 0}) for _ in range(2))
    for work_item in work:
        if work_item.kind not in ("kernel", "memset"):
            copies[work_item.kind] += 1
            copied_bytes[work_item.kind] += work_item.bytes
    return Trace(
        kernels=dict(sorted(kernels.items(), key=lambda item: (-item[1], item[0]))),
        launches=len(launches),
        graph_launches=sum(work_item.in_graph for work_item in launches),
        copies=dict(copies),
        copied_bytes=dict(copied_bytes),
        synchronisations=sum(activity.waits for activity in activities),
        streams=len({work_item.stream for work_item in work if work_item.kind != "memset"}),
        busy_s=_union_ns((work_item.start_ns, work_item.end_ns) for work_item in work) / 1e9,
    )


class _Tracer:
    """Shares CUPTI's single stream of records among traced blocks, so that they may nest or overlap.

    The records are flushed whenever a block starts or ends, and go to every block that is open.
    """

    def __init__(self) -> None:
        self._lock, self._stack = threading.Lock(), contextlib.ExitStack()
        self._open: dict[Recorder, list[Activity]] = {}

    def start(self, recorder: Recorder, device: int) -> None:
        with self._locked(recorder):
            cupti_subscription.library()
            cupti_selftest.require_device(device)
            if not self._open:
                self._canary = self._stack.enter_context(cupti.recording(device))
            self._flush()
            self._open[recorder] = []

    def stop(self, recorder: Recorder) -> None:
        with self._locked(recorder):
            if recorder in self._open:
                try:
                    self._flush()
                    recorder.trace = _summary(self._open[recorder])
                finally:
                    self._open.pop(recorder, None)

    @contextlib.contextmanager
    def _locked(self, recorder: Recorder) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Error as error:
                recorder.trace = Trace(unknown=str(error))
            finally:
                if not self._open:
                    self._stack.close()

    def _flush(self) -> None:
        try:
            activity = cupti.flush(self._canary)
        except Error as error:
            for recorder in self._open:  # Every open block has lost these records.
                recorder.trace = Trace(unknown=str(error))
            self._open.clear()
            raise
        for activities in self._open.values():
            activities.append(activity)


_tracer = _Tracer()


@contextlib.contextmanager
def tracing(device: int = 0) -> Iterator[Recorder]:
    """Record what this process makes its GPUs do inside the block, on all threads and streams.

    Both ends of the block wait for the GPUs. This needs the `trace` extra. Where tracing is not possible the
    block still runs, and `Trace.unknown` says why: without a GPU or CUPTI, under a debugger or sanitizer,
    once `torch.profiler` has run in the process, or if records are lost or a kernel faults.

    Traces may nest. One creates a context on `device`, and must not begin or end during a graph capture.
    Work that is launched after the block is not seen, so with JAX wait for the result inside it. Nor are
    JAX's waits, or migrations of managed memory.

    Args:
        device: The index of the GPU on which a test kernel checks that tracing works.

    Yields:
        A recorder, whose `trace` is filled in when the block ends.

    Examples:
        >>> from bitforbit.audit.tracing import tracing
        >>> with tracing() as recorder:
        ...     pass  # GPU work goes here.
        >>> recorder.trace.kernels
        {}
    """
    recorder = Recorder()
    _tracer.start(recorder, device)
    try:
        yield recorder
    finally:
        _tracer.stop(recorder)
