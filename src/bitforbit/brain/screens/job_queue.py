"""Cuts the conditions that are missing into jobs, sized so that results are stored every few seconds."""

from collections.abc import Iterator

from bitforbit.brain.screens.design import Design
from bitforbit.brain.screens.null_sets import Chooser
from bitforbit.brain.screens.records import Records
from bitforbit.brain.screens.worker import Done, Job
from bitforbit.core.progress import Progress
from bitforbit.core.sizes import ceil_div

MAX_BATCH = 4096
_JOB_S = 5
_GROWTH = 8
_USUAL_MAX = 512
_MAX_BYTES = 1 << 26  # of a job's records
# Simulated seconds in a first job. If the network ignites, either takes a few minutes at worst.
_FIRST_GPU_S, _FIRST_CPU_S = 8192, 128


class Queue:
    def __init__(
        self, design: Design, chooser: Chooser, records: Records, batch: int | None, progress: Progress
    ) -> None:
        self._design, self._chooser, self._records = design, chooser, records
        self._batch, self._progress = batch, progress
        self.wanted = sum(map(len, records.missing()))
        self.stored = records.count - self.wanted
        self.devices: set[str] = set()
        self._size = 1

    def jobs(self, device: str, threads: int | None, on_gpu: bool, workers: int = 1) -> Iterator[Job]:
        design, share = self._design, ceil_div(self.wanted, workers)
        fitting = max(_MAX_BYTES // self._records.dtype.itemsize, 1)
        if design.batched:
            seconds = design.request.trials * design.request.duration_ms / 1000
            self._size = max(int((_FIRST_GPU_S if on_gpu else _FIRST_CPU_S) / seconds), 1)
        self.tell()
        for gap in self._records.missing():
            first = gap.start
            while first < gap.stop:
                lead = design.condition(first)
                block_end = design.control(lead.shuffle, lead.level) + design.block_size(lead.shuffle)
                size = min(self._batch or min(self._size, _USUAL_MAX, share), fitting)
                stop = min(first + size, gap.stop, block_end)
                cells = tuple(self._chooser.cells(design.condition(each)) for each in range(first, stop))
                if design.batched:
                    calls: tuple = ((design.request_at(lead.level), cells),)
                else:
                    calls = tuple((design.request_at(lead.level, each), (each[:0],)) for each in cells)
                yield Job(
                    first, lead.shuffle, calls, design.readouts, design.latencies, design.ignition,
                    design.after_ms, device, threads,
                )  # fmt: skip
                first = stop

    def store(self, done: Done) -> None:
        self._records.put(done.first, done.records)
        self.stored += len(done.records)
        self.devices.add(done.device)
        # Conditions that are a call each gain nothing from a long job but less traffic.
        wanted_s = _JOB_S if self._design.batched else _JOB_S / 10
        timely = int(len(done.records) * wanted_s / max(done.seconds, 1e-6))
        self._size = max(min(timely, _GROWTH * self._size, _USUAL_MAX), 1)

    def tell(self, label: str = "Screening") -> None:
        self._progress(label, self.stored, self._records.count)

    def resumable(self) -> str:
        if self._records.path is None:
            return "Give the screen a folder with out=, and it will resume after such a loss."
        return (
            f"{self.stored:,} of {self._records.count:,} conditions are stored. Run the same screen again, "
            "and it goes on from there."
        )
