"""The folder through which arrays pass between processes. A file is named for its digest, so an output that
equals the reference's is never written."""

import dataclasses
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitforbit.audit.data.frameworks import as_bytes
from bitforbit.audit.data.trees import Leaf, Value
from bitforbit.core.errors import Error


@dataclass(frozen=True)
class Store:
    root: Path
    lasting: bool = True  # Inputs and the reference's answers last for a check; the rest until `sweep`.

    def _folder(self, lasting: bool) -> Path:
        return self.root / ("lasting" if lasting else "passing")

    def _find(self, leaf: Leaf) -> Path:
        path = self._folder(True) / leaf.digest
        return path if path.exists() else self._folder(False) / leaf.digest

    def put(self, value: Value) -> Value:
        """Returns the value without its arrays."""
        for leaf, array in zip(value.leaves, value.arrays, strict=True):
            path = self._folder(self.lasting) / leaf.digest
            if not (path if self.lasting else self._find(leaf)).exists():
                partial = path.with_suffix(f".{os.getpid()}")
                try:
                    path.parent.mkdir(exist_ok=True)
                    with partial.open("wb") as file:
                        file.write(as_bytes(array).data)
                    partial.replace(path)
                except OSError as error:
                    raise Error(
                        f"Cannot hold {leaf.nbytes:,} bytes in {self.root}: {error.strerror or error}. "
                        "Set TMPDIR to a folder with more room."
                    ) from None
        return dataclasses.replace(value, arrays=())

    def get(self, leaf: Leaf) -> np.ndarray:
        """Mapped, so that it costs no memory, and private to the caller."""
        if not leaf.nbytes:
            return np.empty(leaf.shape, leaf.dtype)
        return np.asarray(np.memmap(self._find(leaf), np.uint8, "c")).view(leaf.dtype).reshape(leaf.shape)

    def copies(self, value: Value) -> dict[str, np.ndarray]:
        """By path. They outlast the folder."""
        return {each.path: np.array(self.get(each)) for each in value.leaves}

    def sweep(self, lasting: bool = False) -> None:
        shutil.rmtree(self._folder(lasting), ignore_errors=True)
