"""Reads a work tree of spcl/npbench. Its kernels are code, so only workers import them."""

import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.core.errors import Error

PRESET = "S"
_TOLERANCES = {"rtol": 1e-5, "atol": 1e-8, "norm_error": 1e-5}  # NPBench's, unless a kernel has its own


@dataclass(frozen=True)
class Kernel:
    root: Path
    name: str
    module: str
    function: str
    parameters: dict[str, Any]
    initialiser: dict[str, Any] | None
    inputs: list[str]
    outputs: list[str]  # the arguments that it changes
    tolerances: dict[str, float]

    def _imported(self, suffix: str, name: str) -> Callable[..., Any]:
        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))
        return getattr(importlib.import_module(self.module + suffix), name)

    def has(self, version: str) -> bool:
        return self.root.joinpath(f"{self.module.replace('.', '/')}_{version}.py").is_file()

    def version(self, version: str) -> Callable[..., Any]:
        """The function in the file that ends in `numpy`, `numba_n` or the like."""
        return self._imported(f"_{version}", self.function)

    def arguments(self) -> list[Any]:
        values = dict(self.parameters)
        if init := self.initialiser:
            made = self._imported("", init["func_name"])(*(values[name] for name in init["input_args"]))
            values.update(
                zip(init["output_args"], made if len(init["output_args"]) > 1 else [made], strict=False)
            )
        return [values[name] for name in self.inputs]

    def accepts(self, got: np.ndarray, wanted: np.ndarray) -> bool:
        """NPBench's own rule: every element is close, or the whole is."""
        rtol, atol, norm_error = (self.tolerances[name] for name in _TOLERANCES)
        return (
            np.allclose(wanted, got, rtol, atol, equal_nan=True) or relative_error(got, wanted) < norm_error
        )


def relative_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """In the 2-norm. Where either side is not finite, both must be the same."""
    got, wanted = (array.astype(np.result_type(array, float)) for array in (got, wanted))
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return np.inf
    got, wanted = got[finite], wanted[finite]
    scale = np.abs(wanted).max(initial=0) or 1  # The squares must not overflow.
    difference, size = (np.linalg.norm(each / scale) for each in (got - wanted, wanted))
    return float(difference / (size or 1))


def kernels(root: Path) -> list[Kernel]:
    if not (files := sorted((root / "bench_info").glob("*.json"))):
        raise Error(f"{root} has no bench_info/*.json. Give a work tree of spcl/npbench.")
    return [_kernel(root.absolute(), file) for file in files]


def _kernel(root: Path, file: Path) -> Kernel:
    try:
        info = json.loads(file.read_bytes())["benchmark"]
        module = ".".join(["npbench.benchmarks", *info["relative_path"].split("/"), info["module_name"]])
        tolerances = {name: float(info.get(name, default)) for name, default in _TOLERANCES.items()}
        return Kernel(
            root, file.stem, module, info["func_name"], info["parameters"][PRESET], info.get("init"),
            info["input_args"], info["output_args"], tolerances,
        )  # fmt: skip
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{file} describes no kernel ({error!r}). Restore it from spcl/npbench.") from None
