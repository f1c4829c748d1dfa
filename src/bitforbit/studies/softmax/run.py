"""The softmax study from start to end."""

import contextlib
import hashlib
import platform
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bitforbit.core import devices, pool, versions
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.progress import Progress, quiet
from bitforbit.studies.aims import among
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.harness.isolation import Bench, Trouble
from bitforbit.studies.harness.study import studied
from bitforbit.studies.softmax import implementations as contenders
from bitforbit.studies.softmax import peaks
from bitforbit.studies.softmax import speed as racing
from bitforbit.studies.softmax import storage as reading
from bitforbit.studies.softmax import workloads as cases
from bitforbit.studies.softmax.baselines import variants
from bitforbit.studies.softmax.checks import audited as auditing
from bitforbit.studies.softmax.checks import memory as traffic
from bitforbit.studies.softmax.checks import outputs as inspecting
from bitforbit.studies.softmax.checks import required
from bitforbit.studies.softmax.checks import sanitizers as sanitizing
from bitforbit.studies.softmax.checks.outputs import GPU_SUBJECTS, Setting
from bitforbit.studies.softmax.results import OURS_ON_CPU, OURS_ON_GPU, Run, Study

# The cheapest for what they tell come first, in case the run is cut short.
PARTS = (
    "outputs", racing.ROUNDS, racing.SPEED, "stress", "counts", "memory", racing.CPU, auditing.NAME,
    "sanitizers", racing.SWEEP,
)  # fmt: skip
NO_PART = "none"
_GPU_ONLY = (racing.ROUNDS, racing.SPEED, "stress", "sanitizers", racing.SWEEP)
_USUAL_CAPABILITY = 90  # whose code is counted where there is no GPU
_SAVE_EVERY_S = 20


class _Examiner:
    """Each part yields what it is about to do."""

    def __init__(
        self, setting: Setting, capability: int, bench: Bench, study: Study, progress: Progress
    ) -> None:
        self._setting, self._capability, self._bench = setting, capability, bench
        self._study, self._run, self._progress = study, study.runs[-1], progress
        self._on_gpu = GPU_SUBJECTS if setting.device != "cpu" else ()

    def part(self, name: str) -> Iterator[str]:
        if name in (racing.ROUNDS, racing.SPEED, racing.CPU, racing.SWEEP):
            return racing.run(name, self._setting, self._bench, self._run)
        return getattr(self, f"_{name}")()

    def _outputs(self) -> Iterator[str]:
        setting, run = self._setting, self._run
        yield "Checking outputs"
        for subject in OURS_ON_CPU, *self._on_gpu:
            try:
                finding, outputs = self._bench.ask(inspecting.outputs, setting, subject)
            except Trouble as trouble:
                finding, outputs = trouble.finding, []
            run.note(required.OUTPUTS, subject, *finding)
            run.outputs += outputs
        for subject, finding in inspecting.groups(run.outputs).items():
            run.note(required.GROUPS, subject, *finding)
        for subject in variants.VARIANTS if self._on_gpu else ():
            yield "Checking intermediates and traces"
            try:
                findings = self._bench.ask(inspecting.traced, setting, subject)
            except Trouble as trouble:
                findings = trouble.finding, trouble.finding
            for name, finding in zip((required.INTERMEDIATES, required.TRACES), findings, strict=True):
                run.note(name, subject, *finding)

    def _stress(self) -> Iterator[str]:
        for subject in required.SUBJECTS[required.STRESS]:
            yield "Replaying under stress"
            self._run.note(
                required.STRESS, subject, *self._bench.finding(inspecting.stress, self._setting, subject)
            )

    def _counts(self) -> Iterator[str]:
        setting, run = self._setting, self._run
        yield "Counting loads, stores and kernels"
        for tile in setting.extent.tiles:
            try:
                finding, counted = self._bench.ask(traffic.counted, tile, self._capability)
            except Trouble as trouble:
                finding, counted = trouble.finding, []
            run.note(required.TRAFFIC, f"tiles of {tile:,}", *finding)
            run.traffic += counted
        for subject in self._on_gpu:
            run.note(
                required.KERNELS, subject, *self._bench.finding(inspecting.kernel_count, setting, subject)
            )
        self._bench.restart()  # The profiler leaves a process slower, and what follows wants a fresh one.

    def _memory(self) -> Iterator[str]:
        yield "Measuring memory"
        self._bench.restart()  # Ours may have kept a temporary of an earlier call.
        for device in dict.fromkeys(("cpu", self._setting.device)):
            for call in peaks.CALLS:
                try:
                    self._run.peaks.append(self._bench.ask(peaks.measured, self._setting, call, device))
                except Trouble as trouble:
                    subject = OURS_ON_CPU if device == "cpu" else OURS_ON_GPU
                    self._run.note(f"memory of {call}", subject, *trouble.finding)

    def _audit(self) -> Iterator[str]:
        yield "Auditing"
        self._study.reports[self._run.id] = auditing.run(
            self._setting, self._bench, self._run, self._progress
        )

    def _sanitizers(self) -> Iterator[str]:
        yield "Running the sanitizers"
        for tool, subject, finding in sanitizing.run(self._setting):
            self._run.note(tool, subject, *finding)
            yield "Running the sanitizers"


def _new_run(gpu: devices.Device | None, seed: int, full: bool) -> tuple[Run, int]:
    """With the compute capability to count instructions for."""
    serial, capability = contenders.launching().identity(gpu.index) if gpu else (b"", _USUAL_CAPABILITY)
    boot = b""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    sources = sorted(
        each.read_bytes().replace(b"\r\n", b"\n") for each in keeping.source_files(*auditing.SEALED)
    )
    run = Run(
        id=secrets.token_hex(4),
        started=versions.now(),
        machine=hashlib.sha256(platform.node().encode() + boot + serial).hexdigest()[:6],
        cpu=devices.resolve("cpu").description,
        threads=pool.thread_count(),
        gpu=gpu.description if gpu else None,
        versions=versions.installed(("torch", "triton", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")),
        sources=hashlib.sha256(b"".join(sources)).hexdigest()[:12],
        seed=seed,
        full=full,
    )
    return run, capability


def _compile_ahead(extent: cases.Extent, capability: int) -> None:
    """Side by side, into the cache. A source that does not compile fails the checks that need it."""
    from bitforbit.core import nvrtc

    texts = [variants.source(tile, tracing) for tile in extent.tiles for tracing in (False, True)]
    with contextlib.suppress(Exception):
        pool.for_each(lambda number: nvrtc.cubin(texts[number], capability), len(texts), pool.thread_count())


def study(
    extent: cases.Extent = cases.FULL,
    *,
    device: str = "auto",
    parts: Sequence[str] = PARTS,
    merge: Sequence[str | Path] = (),
    seed: int = 0,
    progress: Progress = quiet,
    so_far: Callable[[Study], None] = lambda _: None,
) -> Study:
    """`merge` names saved studies. `so_far` is called between parts, and now and then within a long one."""
    seed, parts = whole_number(seed, "seed", 0, 2**32), among("part", parts, (*PARTS, NO_PART))
    chosen, found = studied(device), reading.merged(*map(reading.load, merge))
    if not (parts := [each for each in parts if each != NO_PART]):
        if not found.runs:
            raise Error(
                "There is nothing to measure or to merge. Choose a part, or name a study with --merge."
            )
        return found

    gpu = chosen if chosen.kind == "cuda" else None
    run, capability = _new_run(gpu, seed, extent == cases.FULL)
    found.runs.append(run)
    if not extent.inductor:
        run.skipped["Inductor"] = "it compiles for too long for a quick study"
    if gpu:
        progress("Compiling the variants", 0, 0)
        _compile_ahead(extent, capability)
    else:
        run.skipped["the GPU"] = devices.cuda_problem() or "the CPU was chosen"
    with Bench() as bench:
        examiner = _Examiner(Setting(chosen.name, extent, seed), capability, bench, found, progress)
        for number, part in enumerate(each for each in parts if gpu or each not in _GPU_ONLY):
            if number:
                so_far(found)
            began = saved = time.monotonic()
            try:
                for doing in examiner.part(part):
                    progress(doing, 0, 0)
                    if time.monotonic() > saved + _SAVE_EVERY_S:
                        so_far(found)
                        saved = time.monotonic()
            except Error as error:
                run.note(part, "the study", "fail", str(error))
            run.seconds[part] = time.monotonic() - began
    return found
