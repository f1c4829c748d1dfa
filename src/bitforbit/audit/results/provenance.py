"""Provenance: hashes of everything that an audit depended on, taken before and after it."""

import contextlib
import os
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from bitforbit.audit.data.sources import MISSING, fingerprint
from bitforbit.audit.results.report import Provenance, Verdict
from bitforbit.core import devices, versions
from bitforbit.core.text import counted

_LIBRARIES = ("torch", "triton", "jax", "jaxlib", "scipy", "cupti-python")
_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE", "CUPY_TF32", "CUBLAS_WORKSPACE_CONFIG", "XLA_FLAGS",
    "JAX_ENABLE_X64", "TORCHDYNAMO_DISABLE",
)  # fmt: skip


class FileHashes:
    """The hash of each of the user's files when it was first seen, and of each pickled callable."""

    def __init__(self) -> None:
        self.code: dict[str, str] = {}
        self._first: dict[str, str] = {}
        self._sources: set[str] = set()  # and declared data files
        self._written: set[str] = set()
        self._reverted: dict[str, str] = {}  # other hashes that later workers saw, even if since restored

    def add(self, paths: Iterable[str]) -> None:
        self.update([("source", path, fingerprint(path)) for path in paths])

    def update(self, files: Iterable[tuple[str, str, str]]) -> None:
        for role, path, digest in files:
            if role == "written":
                self._written.add(path)
                continue
            if role == "source":
                self._sources.add(path)
            if self._first.setdefault(path, digest) != digest:
                self._reverted[path] = digest

    def is_scratch(self, path: str) -> bool:
        """Whether the audited code wrote this file, which is neither source nor declared: perhaps a cache."""
        return path in self._written and path not in self._sources

    def before_and_after(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the first and the current hashes.

        Undeclared files that are gone are left out, because compilers delete temporary files that they have
        read.
        """
        now = {path: fingerprint(path) for path in self._first}
        now |= {path: digest for path, digest in self._reverted.items() if now[path] == self._first[path]}
        now = {path: digest for path, digest in now.items() if digest != MISSING or path in self._sources}
        return {path: self._first[path] for path in now}, now

    @property
    def folder(self) -> Path:
        """The folder of the audited code."""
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


def verdict(hashes: Provenance, file_hashes: FileHashes, inputs_repeat: bool) -> Verdict:
    """Return the verdict named "seal", which fails if anything changed during the audit."""
    before, after = hashes.before, hashes.after
    files = changed(before.sources, after.sources)
    scratch = [path for path in files if file_hashes.is_scratch(path)]
    changes = [path for path in files if path not in scratch] + changed(before.environment, after.environment)
    if inputs_repeat and after.inputs not in (None, before.inputs):
        changes.append("the inputs of the same seed")
    if after.output not in (None, before.output):
        changes.append("the reference's output")
    if changes:
        return Verdict("fail", f"Changed during the audit: {', '.join(changes[:5])}.", {"changed": changes})
    if scratch:
        text = f"The audited code read and then changed {', '.join(scratch[:5])}."
        return Verdict("inconclusive", text, {"changed": scratch})
    if before.commit != after.commit:
        return Verdict("inconclusive", "The commit moved during the audit, though no source changed.")
    if not inputs_repeat:
        return Verdict("inconclusive", "The inputs differ for one seed. Draw them from the generator given.")
    count = counted(len(before.sources), "file")
    return Verdict("pass", f"The same before and after: {count}, the inputs and the environment.")
