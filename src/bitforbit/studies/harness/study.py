"""What a study on a CPU and a GPU finds, whichever engine it studies."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from bitforbit import audit
from bitforbit.core import devices, pool, versions
from bitforbit.core.errors import Error, whole_number


def place(device: str) -> str:
    return "CPU" if device == "cpu" else "GPU"


def label(contender: str, device: str) -> str:
    return f"{contender}, {place(device)}"


def studied(device: str) -> devices.Device:
    if (chosen := devices.resolve(device)).kind == "reference":
        raise Error("The reference is always part of the study. Choose auto, cpu, cuda or cuda:N.")
    return chosen


@dataclass
class CommonFindings:
    devices: Mapping[str, str]  # descriptions, by name
    threads: int
    seed: int
    versions: Mapping[str, str]
    _: KW_ONLY
    sameness: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # the audit's statuses, by label
    seconds: dict[str, float] = field(default_factory=dict)  # by part
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    failures: list[str] = field(default_factory=list)  # our own, and never a rival's
    reports: dict[str, audit.Report] = field(default_factory=dict, repr=False)

    @classmethod
    def begun(cls, device: str, seed: int, libraries: Sequence[str]) -> Self:
        """`device="auto"` is the CPU and the first GPU."""
        seed, chosen = whole_number(seed, "seed", 0), studied(device)
        used = [devices.resolve("cpu"), chosen] if device == "auto" else [chosen]
        installed = {name: each for name, each in versions.installed(libraries).items() if name in libraries}
        found = cls({each.name: each.description for each in used}, pool.thread_count(), seed, installed)
        if chosen.kind == "cpu":
            found.skipped["the GPU"] = devices.cuda_problem() or "the CPU was chosen"
        elif device != "auto":
            found.skipped["the CPU"] = "the GPU was chosen"
        return found

    @property
    def ok(self) -> bool:
        return not self.failures

    @contextlib.contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        """Our own refusal is a failure, and the rest still runs."""
        try:
            yield
        except Error as error:
            self.failures.append(f"{title}: {error}")

    def examine(self, examiner: object, parts: Sequence[str], so_far: Callable[[Self], None]) -> Self:
        """The examiner has a method for each part. `so_far` is called between them."""
        for number, part in enumerate(parts):
            if number:
                so_far(self)
            began = time.monotonic()
            with self.attempt(f"The part {part}"):
                getattr(examiner, part)()
            self.seconds[part] = time.monotonic() - began
        return self

    def facts(self, other_inputs: str = "") -> dict[str, str]:
        return {
            "devices": "; ".join(self.devices.values()),
            "CPU threads": str(self.threads),
            "libraries": versions.in_words(self.versions),
            "inputs": "; ".join(filter(None, (f"synthetic, seed {self.seed}", other_inputs))),
            "took": ", ".join(f"{part} {seconds:.0f} s" for part, seconds in self.seconds.items()),
            **{f"skipped {name}": why for name, why in self.skipped.items()},
        }

    def plain(self) -> dict[str, Any]:
        names = "ok", "failures", "skipped", "devices", "threads", "versions", "seed", "seconds", "sameness"
        return {name: getattr(self, name) for name in names}
