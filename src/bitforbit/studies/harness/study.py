"""The base class of the studies: their options, the loop over their parts, and what all of them record."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from bitforbit import audit
from bitforbit.core import devices, pool, versions
from bitforbit.core.errors import Error, whole_number
from bitforbit.core.progress import Progress, quiet

OURS = "bitforbit"
TIMEOUT_S = 3600  # of one call in an audit
_SAVE_EVERY_S = 20


def device_kind(device: str) -> str:
    return "CPU" if device == "cpu" else "GPU"


def label(implementation: str, device: str) -> str:
    return f"{implementation}, {device_kind(device)}"


def choose(what: str, given: Iterable[str], known: Iterable[str]) -> list[str]:
    """Match names against `known` in any case, and return them in its spelling and order."""
    wanted, spelling = [name.casefold() for name in given], {name.casefold(): name for name in known}
    if unknown := [name for name in wanted if name not in spelling]:
        raise Error(f"There is no {what} {unknown[0]!r}. Choose among {', '.join(spelling.values())}.")
    return [name for folded, name in spelling.items() if folded in wanted]


def source_files(engine: str) -> list[Path]:
    """The code that an engine's study depends on. The audit hashes installed code only if it is named."""
    top, packages = Path(__file__).parents[2], (engine, "core", "studies/harness", f"studies/{engine}")
    paths = (path for package in packages for path in (top / package).rglob("*.*"))
    return [path for path in paths if path.suffix in (".py", ".cu", ".cuh")]


@dataclass(frozen=True)
class Options:
    """What every study takes.

    Attributes:
        device: `cpu`, `cuda` or `cuda:N`. `auto` is the CPU and the first GPU.
        parts: The parts to run; all if empty.
        seed: The seed of the inputs, and of the order within rounds.
        progress: Told what the study is doing.
        save: Called with the study between parts, and now and then within a long one.
    """

    device: str = "auto"
    parts: Sequence[str] = ()
    seed: int = 0
    progress: Progress = quiet
    save: Callable[[Any], None] = lambda _: None


@dataclass
class Study:
    """A study in progress, and what it has found. Each engine's study adds its sizes and its records.

    Attributes:
        failures: Wrong results of our own. A baseline's never count.
        skipped: What did not run, with the reason.
        seconds: How long each part took.
        determinism: For each device or thread count, its digest and the audit's statuses.
        audits: The audit's reports, by title.
    """

    ENGINE: ClassVar[str]
    LIBRARIES: ClassVar[tuple[str, ...]] = ()  # the baselines', whose versions are recorded
    MAX_SEED: ClassVar[int] = 2**63 - 1

    options: Options
    failures: list[str] = field(default_factory=list, init=False)
    skipped: dict[str, str] = field(default_factory=dict, init=False)
    seconds: dict[str, float] = field(default_factory=dict, init=False)
    determinism: dict[str, dict[str, str]] = field(default_factory=dict, init=False)
    audits: dict[str, audit.Report] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.seed = whole_number(self.options.seed, "seed", 0, self.MAX_SEED)
        self.device, automatic = devices.resolve(self.options.device), self.options.device == "auto"
        if self.device.kind == "reference":
            raise Error("The reference is always part of the study. Choose auto, cpu, cuda or cuda:N.")
        used = [devices.resolve("cpu"), self.device] if automatic else [self.device]
        self.devices = {device.name: device.description for device in used}
        self.threads, self.versions = pool.thread_count(), versions.installed(self.LIBRARIES)
        self._saved_at = time.monotonic()
        if self.device.kind == "cpu":
            self.skipped["the GPU"] = devices.cuda_problem() or "the CPU was chosen"

    def run(self, parts: Mapping[str, Callable[[Self], None]]) -> Self:
        """Run those of the parts that the options choose, in this order."""
        for number, name in enumerate(choose("part", self.options.parts or parts, parts)):
            if number:
                self.options.save(self)
            started = self._saved_at = time.monotonic()
            with self.attempt(f"Running the part {name}"):
                parts[name](self)
            self.seconds[name] = time.monotonic() - started
        return self

    def announce(self, doing: str) -> None:
        """Report progress, and save if it has been a while."""
        self.options.progress(doing, 0, 0)
        if time.monotonic() > self._saved_at + _SAVE_EVERY_S:
            self.options.save(self)
            self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def attempt(self, doing: str) -> Iterator[None]:
        """Announce a step. An error in it is recorded as a failure, and the study goes on."""
        self.announce(doing)
        try:
            yield
        except Error as error:
            self.fail(doing, str(error))

    def fail(self, title: str, *reasons: str) -> None:
        self.failures += [f"{title}: {reason}" for reason in reasons]

    def keep(self, title: str, report: audit.Report) -> None:
        """Keep an audit's report. A fault in the test itself, such as vacuous inputs, is our failure."""
        self.audits[title] = report
        self.fail(
            title, *(verdict.summary for verdict in report.verdicts.values() if verdict.status == "fail")
        )

    def audit_bits(
        self, reference: Any, candidates: Mapping[str, Any], inputs: Callable[..., Any], checks: Sequence[str]
    ) -> None:
        """Audit our own devices and thread counts, which must all give the reference's bits."""
        title = "The reference's bits"
        report = self.audits[title] = audit.check(
            reference, candidates, inputs, only=("vacuity", *checks), seed=self.seed,
            time_s=TIMEOUT_S, timeout_s=TIMEOUT_S, files=source_files(self.ENGINE),
        )  # fmt: skip
        self.fail(title, *report.findings)
        self.determinism["reference"] = {"digest": (report.reference.digest or "")[:12]}
        for name, result in report.results.items():
            statuses = {check: result.verdicts[check].status for check in checks}
            self.determinism[name] = {"digest": (result.digest or "")[:12], **statuses}
