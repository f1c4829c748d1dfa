"""The temporary folder through which arrays pass between processes.

Each file is named by its digest, so an output that equals the reference's is never written again.
"""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitforbit.audit.data.frameworks import as_bytes
from bitforbit.audit.data.trees import Leaf, Value
from bitforbit.core.errors import Error

_MAX_READ_BYTES = 1 << 18  # Mapping a smaller file takes longer than reading it.


@dataclass(frozen=True)
class Store:
    root: Path
    persistent: bool = True  # Inputs and reference outputs last for the audit; the rest until `clear`.

    def _folder(self, persistent: bool) -> Path:
        return self.root / ("persistent" if persistent else "temporary")

    def _find(self, leaf: Leaf) -> Path:
        path = self._folder(True) / leaf.digest
        return path if path.exists() else self._folder(False) / leaf.digest

    def put(self, value: Value) -> Value:
        """Write a value's arrays, and return the value without them."""
        for leaf, array in zip(value.leaves, value.arrays, strict=True):
            path = self._folder(self.persistent) / leaf.digest
            if not (path if self.persistent else self._find(leaf)).exists():
                partial = path.with_suffix(f".{os.getpid()}")
                try:
                    path.parent.mkdir(exist_ok=True)
                    partial.write_bytes(as_bytes(array).data)
                    partial.replace(path)
                except OSError as error:
                    raise Error(
                        f"Cannot hold {leaf.nbytes:,} bytes in {self.root}: {error.strerror or error}. "
                        "Set TMPDIR to a folder with more room."
                    ) from None
        return dataclasses.replace(value, arrays=())

    def get(self, leaf: Leaf) -> np.ndarray:
        """Map an array copy-on-write, so that it takes no memory and the caller may change it."""
        if not leaf.nbytes:
            return np.empty(leaf.shape, leaf.dtype)
        path, small = self._find(leaf), leaf.nbytes <= _MAX_READ_BYTES
        data = (
            np.frombuffer(bytearray(path.read_bytes()), np.uint8) if small else np.memmap(path, np.uint8, "c")
        )
        return np.asarray(data).view(leaf.dtype).reshape(leaf.shape)

    def copies(self, value: Value) -> dict[str, np.ndarray]:
        """Return in-memory copies of a value's arrays, by path."""
        return {leaf.path: np.array(self.get(leaf)) for leaf in value.leaves}

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """Delete the arrays that any process stores during the block."""

        def files() -> set[str]:
            folders = [folder for folder in map(self._folder, (True, False)) if folder.exists()]
            return {entry.path for folder in folders for entry in os.scandir(folder)}

        before = files()
        yield
        for file in files() - before:
            Path(file).unlink(missing_ok=True)

    def clear(self, persistent: bool = False) -> None:
        shutil.rmtree(self._folder(persistent), ignore_errors=True)
