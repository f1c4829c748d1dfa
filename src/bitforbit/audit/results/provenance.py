"""Hashes of what an audit depended on, taken before and after it."""

import contextlib
import os
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from bitforbit.audit.data.sources import MISSING, fingerprint
from bitforbit.audit.results.report import Seal, Verdict
from bitforbit.core import devices, versions
from bitforbit.core.text import counted

_LIBRARIES = ("torch", "triton", "jax", "jaxlib", "scipy", "cupti-python")
_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE", "CUPY_TF32", "CUBLAS_WORKSPACE_CONFIG", "XLA_FLAGS",
    "JAX_ENABLE_X64", "TORCHDYNAMO_DISABLE",
)  # fmt: skip


class Ledger:
    """The user's files, as each was when somebody first saw it."""

    def __init__(self) -> None:
        self.code: dict[str, str] = {}
        self.first: dict[str, str] = {}
        self._sources: set[str] = set()  # and declared data
        self._written: set[str] = set()
        self.wavered: dict[str, str] = {}  # A later worker saw this instead, even if it was then put back.

    def add(self, paths: Iterable[str]) -> None:
        self.note([("source", path, fingerprint(path)) for path in paths])

    def note(self, sightings: Iterable[tuple[str, str, str]]) -> None:
        for role, path, hashed in sightings:
            if role == "written":
                self._written.add(path)
                continue
            if role == "source":
                self._sources.add(path)
            if self.first.setdefault(path, hashed) != hashed:
                self.wavered[path] = hashed

    def is_scratch(self, path: str) -> bool:
        """Written by the audited code, and neither a source nor declared: perhaps its own cache."""
        return path in self._written and path not in self._sources

    def hashes(self) -> tuple[dict[str, str], dict[str, str]]:
        """At first and now. Undeclared data that has gone is left out: compilers delete what they read."""
        now = {path: fingerprint(path) for path in self.first}
        now |= {path: each for path, each in self.wavered.items() if now[path] == self.first[path]}
        now = {path: each for path, each in now.items() if each != MISSING or path in self._sources}
        return {path: self.first[path] for path in now}, now

    @property
    def home(self) -> Path:
        """Where the audited code is."""
        return Path(min(self._sources)).parent if self._sources else Path.cwd()


def commit_at(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.strip()
    return None


def environment() -> dict[str, str]:
    machine = {"cpu": devices.resolve("cpu").description, "cores": str(os.cpu_count())}
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return versions.installed(_LIBRARIES) | machine | variables


def changed(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))


def verdict(seal: Seal, ledger: Ledger, inputs_repeat: bool) -> Verdict:
    before, after = seal.before, seal.after
    files = changed(before.sources, after.sources)
    scratch = [path for path in files if ledger.is_scratch(path)]
    moved = [path for path in files if path not in scratch] + changed(before.environment, after.environment)
    if inputs_repeat and after.inputs not in (None, before.inputs):
        moved.append("the inputs of the same seed")
    if after.output not in (None, before.output):
        moved.append("the reference's output")
    if moved:
        return Verdict("fail", f"Changed during the audit: {', '.join(moved[:5])}.", {"changed": moved})
    if scratch:
        text = f"The audited code read and then changed {', '.join(scratch[:5])}."
        return Verdict("inconclusive", text, {"changed": scratch})
    if before.commit != after.commit:
        return Verdict("inconclusive", "The commit moved during the audit, though no source changed.")
    if not inputs_repeat:
        return Verdict("inconclusive", "The inputs differ for one seed. Draw them from the generator given.")
    return Verdict(
        "pass",
        f"The same before and after: {counted(len(before.sources), 'file')}, the inputs and the environment.",
    )
