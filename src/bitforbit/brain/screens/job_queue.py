"""Cuts the conditions that are missing into jobs, sized so that results are stored every few seconds."""

from collections.abc import Iterator

from bitforbit.brain.screens.conditions import Recording, Workload
from bitforbit.brain.screens.records import Records
from bitforbit.brain.screens.worker import Job, JobResult
from bitforbit.core.progress import Progress
from bitforbit.core.sizes import ceil_div

MAX_BATCH = 4096
_JOB_S = 5
_GROWTH = 8  # of a job's size over the last one's
_MAX_AUTOMATIC_BATCH = 512
_MAX_BYTES = 1 << 26  # of a job's records
# Simulated seconds in a first job. If the network ignites, either takes a few minutes at worst.
_FIRST_GPU_S, _FIRST_CPU_S = 8192, 128
_SHORTER = 10  # A job that has no control to repeat gains little from its length.


class JobQueue:
    def __init__(
        self,
        recording: Recording,
        workload: Workload,
        records: Records,
        batch: int | None,
        progress: Progress,
    ) -> None:
        self._recording, self._workload, self._records = recording, workload, records
        self._batch, self._progress = batch, progress
        self.to_run = sum(map(len, records.missing()))
        self.stored = records.count - self.to_run
        self.devices: set[str] = set()
        self._size = 1

    def jobs(self, device: str, threads: int | None, on_gpu: bool, workers: int = 1) -> Iterator[Job]:
        share = ceil_div(self.to_run, workers)
        fitting = max(_MAX_BYTES // self._records.dtype.itemsize, 1)
        first_s = (_FIRST_GPU_S if on_gpu else _FIRST_CPU_S) / (
            1 if self._workload.shares_control else _SHORTER
        )
        self._size = max(int(first_s / self._workload.simulated_s), 1)
        self.report_progress()
        for gap in self._records.missing():
            first = gap.start
            while first < gap.stop:
                size = min(self._batch or min(self._size, _MAX_AUTOMATIC_BATCH, share), fitting)
                work = self._workload.take(first, min(first + size, gap.stop))
                yield Job(first, work, self._recording, device, threads)
                first += work.size

    def store(self, result: JobResult) -> None:
        self._records.put(result.first, result.records)
        self.stored += len(result.records)
        self.devices.add(result.device)
        target_s = _JOB_S / (1 if self._workload.shares_control else _SHORTER)
        size = int(len(result.records) * target_s / max(result.seconds, 1e-6))
        self._size = max(min(size, _GROWTH * self._size, _MAX_AUTOMATIC_BATCH), 1)

    def report_progress(self, label: str = "") -> None:
        self._progress(label or self._workload.activity, self.stored, self._records.count)

    def how_to_resume(self) -> str:
        kind = self._workload.kind
        if self._records.path is None:
            return f"Give the {kind} a folder with out=, and it will resume after such a loss."
        return (
            f"{self.stored:,} of {self._records.count:,} conditions are stored. Run the same {kind} again, "
            "and it goes on from there."
        )
