"""The softmax study from start to end."""

import contextlib
import hashlib
import platform
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from bitforbit.core import devices, pool, versions
from bitforbit.core.errors import Error
from bitforbit.studies.harness.isolation import JobError, Process
from bitforbit.studies.harness.study import OURS, Options, Study, choose, label, source_files
from bitforbit.studies.softmax import implementations, models, speed, storage
from bitforbit.studies.softmax.baselines import variants
from bitforbit.studies.softmax.checks import audited, memory, outputs, required, sanitizers
from bitforbit.studies.softmax.implementations import launch
from bitforbit.studies.softmax.results import OURS_ON_CPU, Finding, Run, Runs
from bitforbit.studies.softmax.workloads import (
    CPU,
    FULL,
    ROUNDS,
    SPEED,
    SWEEP,
    TIMEOUT_S,
    TOKENS,
    Setting,
    Sizes,
)

NO_PART = "none"
_GPU_ONLY = (ROUNDS, SPEED, "stress", "sanitizers", SWEEP)
_DEFAULT_CAPABILITY = 90  # Without a GPU, loads and stores are counted in the code for this one.


@dataclass
class SoftmaxStudy(Study):
    """One run of the study. Its jobs share a worker, and its results go into `record`, one of `merged`."""

    ENGINE, MAX_SEED = "softmax", 2**32
    LIBRARIES = "torch", "triton", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"

    sizes: Sizes
    merged: Runs
    process: Process = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.setting, gpu = Setting(self.device.name, self.sizes, self.seed), self.device.kind == "cuda"
        self.gpu_subjects = outputs.GPU_SUBJECTS if gpu else ()
        serial, self.capability = launch.identity(self.device.index) if gpu else (b"", _DEFAULT_CAPABILITY)
        with contextlib.suppress(OSError):
            serial = Path("/proc/sys/kernel/random/boot_id").read_bytes() + serial
        sources = sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in source_files(self.ENGINE))
        self.record = Run(
            id=secrets.token_hex(4), started=versions.now(), seed=self.seed, full=self.sizes == FULL,
            machine=hashlib.sha256(platform.node().encode() + serial).hexdigest()[:6], threads=self.threads,
            cpu=devices.resolve("cpu").description, gpu=self.device.description if gpu else None,
            sources=hashlib.sha256(b"".join(sources)).hexdigest()[:12], versions=self.versions,
            skipped=self.skipped, seconds=self.seconds,
        )  # fmt: skip

    def fail(self, title: str, *reasons: str) -> None:
        for reason in reasons:
            self.record.note(title, "the study", "fail", reason)

    @contextlib.contextmanager
    def checking(self, subject: str, *checks: str) -> Iterator[Callable[..., None]]:
        """Yield a function that notes a finding for each check. A failed job is noted for all of them."""

        def note(*findings: Finding) -> None:
            for check, finding in zip(checks, findings, strict=True):
                self.record.note(check, subject, *finding)

        self.announce(f"Checking {checks[0]}")
        try:
            yield note
        except JobError as error:
            note(*[(error.status, str(error))] * len(checks))


def _outputs(study: SoftmaxStudy) -> None:
    for subject in OURS_ON_CPU, *study.gpu_subjects:
        with study.checking(subject, required.OUTPUTS) as note:
            finding, results = study.process.run(outputs.outputs, study.setting, subject)
            study.record.outputs += results
            note(finding)
    for subject, finding in outputs.bitwise_groups(study.record.outputs).items():
        study.record.note(required.GROUPS, subject, *finding)
    for subject in variants.VARIANTS if study.gpu_subjects else ():
        with study.checking(subject, required.INTERMEDIATES, required.TRACES) as note:
            note(*study.process.run(outputs.traced, study.setting, subject))


def _timed(part: str, study: SoftmaxStudy) -> None:
    speed.measure(part, study.setting, study.process, study.record, study.announce)


def _stress(study: SoftmaxStudy) -> None:
    for subject in required.SUBJECTS[required.STRESS]:
        with study.checking(subject, required.STRESS) as note:
            note(study.process.run(outputs.stress, study.setting, subject))


def _counts(study: SoftmaxStudy) -> None:
    for tile in study.sizes.tiles:
        with study.checking(f"tiles of {tile:,}", required.TRAFFIC) as note:
            finding, kernels = study.process.run(memory.traffic, tile, study.capability)
            study.record.traffic += kernels
            note(finding)
    for subject in study.gpu_subjects:
        with study.checking(subject, required.KERNELS) as note:
            note(study.process.run(outputs.kernel_count, study.setting, subject))
    study.process.restart()  # The profiler leaves a process slower.


def _memory(study: SoftmaxStudy) -> None:
    study.process.restart()  # Ours may have kept a temporary of an earlier call.
    for device in dict.fromkeys(("cpu", study.device.name)):
        for call in memory.CALLS:
            with study.checking(label(OURS, device), f"memory of {call}"):
                study.record.peaks.append(study.process.run(memory.peak, study.setting, call, device))


def _audit(study: SoftmaxStudy) -> None:
    subjects, candidates = dict[str, tuple[str, str]](), {}
    for device in dict.fromkeys(("cpu", study.device.name)):
        names = OURS, *implementations.baselines(device == "cpu", study.setting)
        subjects |= {label(name, device): (name, device) for name in names}
    subjects |= {name: (name, study.device.name) for name in variants.VARIANTS if study.gpu_subjects}
    for subject, (name, device) in subjects.items():
        with study.checking(subject, required.AUDIT):
            arrays = study.process.run(implementations.library, name, device)
            candidates[subject] = audited.candidate(name, device, arrays)
    report = audited.check(study.setting, candidates, study.options.progress)
    study.merged.audits[study.record.id] = report
    for subject, result in report.results.items():
        study.record.note(required.AUDIT, subject, *audited.finding(report, result))


def _sanitizers(study: SoftmaxStudy) -> None:
    for tool, subject, finding in sanitizers.run(study.setting):
        study.record.note(tool, subject, *finding)
        study.announce("Running the sanitizers")


# The parts that tell most for their time come first, in case the run is cut short.
PARTS: dict[str, Callable[[SoftmaxStudy], None]] = {
    "outputs": _outputs, ROUNDS: partial(_timed, ROUNDS), SPEED: partial(_timed, SPEED), "stress": _stress,
    TOKENS: partial(_timed, TOKENS),
    "counts": _counts, "memory": _memory, CPU: partial(_timed, CPU), "audit": _audit,
    "sanitizers": _sanitizers, SWEEP: partial(_timed, SWEEP),
    models.PART: lambda study: models.measure(study.setting, study.record, study.announce),
}  # fmt: skip


def _compile_variants(sizes: Sizes, capability: int) -> None:
    """Fill the kernel cache in parallel. An error is reported later, by the checks that need the code."""
    from bitforbit.core import nvrtc

    sources = [variants.source(tile, tracing) for tile in sizes.tiles for tracing in (False, True)]
    with contextlib.suppress(Exception):
        pool.for_each(lambda i: nvrtc.cubin(sources[i], capability), len(sources), pool.thread_count())


def run(sizes: Sizes, options: Options, merge: Sequence[str | Path] = ()) -> Runs:
    """Run the study, and return it together with the saved ones that `merge` names."""
    parts = [part for part in choose("part", options.parts or PARTS, (*PARTS, NO_PART)) if part != NO_PART]
    merged = storage.merged(*map(storage.load, merge))
    study = SoftmaxStudy(replace(options, parts=(), save=lambda _: options.save(merged)), sizes, merged)
    if not parts and not merged.runs:
        raise Error("There is nothing to measure or to merge. Choose a part, or name a study with --merge.")
    if parts:
        merged.runs.append(study.record)
        if not sizes.inductor:
            study.skipped["Inductor"] = "it compiles for too long for a quick study"
        if study.gpu_subjects:
            study.announce("Compiling the variants")
            _compile_variants(sizes, study.capability)
        with Process(TIMEOUT_S) as study.process:
            study.run({part: PARTS[part] for part in parts if study.gpu_subjects or part not in _GPU_ONLY})
    return merged
