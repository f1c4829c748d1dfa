"""One implementation of one kernel, in a process of its own."""

import hashlib
import importlib
import pickle
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.core import devices
from bitforbit.core.arrays import CUPY, library_of
from bitforbit.core.errors import Error
from bitforbit.studies.fuse import implementations
from bitforbit.studies.fuse.npbench.suite import Kernel, relative_error
from bitforbit.studies.fuse.workloads import NUMPY, XLA
from bitforbit.studies.harness.isolation import Unavailable
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import timed


@dataclass(frozen=True)
class FirstCall:
    version: str
    seconds: float  # with all its compiling
    agrees: bool  # with NumPy, by NPBench's rule
    error: float  # the largest of the arrays' relative errors
    digest: str


@dataclass
class _Runner:
    kernel: Kernel
    name: str
    device: str
    function: Callable[..., Any]
    arguments: list[Any]

    def call(self) -> tuple[Any, list[Any], float]:
        """The result, the arguments and the seconds. Each call gets fresh copies, made off the clock."""
        arguments = [self._copy(each) if isinstance(each, np.ndarray) else each for each in self.arguments]
        implementations.wait(arguments)
        result, calling_s = timed(self.function, *arguments)
        return result, arguments, calling_s + timed(implementations.wait, result)[1]

    def _copy(self, host: np.ndarray) -> Any:
        if self.name == XLA:
            return importlib.import_module("jax.numpy").array(host)
        return host.copy("K") if self.device == "cpu" else CUPY.upload(host, self.device)

    def outcome(self) -> tuple[list[np.ndarray], float]:
        """The results, the outputs and then the other arrays. JAX's versions return their outputs."""
        result, arguments, seconds = self.call()
        values = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
        if self.name != XLA:
            named = dict(zip(self.kernel.inputs, arguments, strict=True))
            values += [named.pop(name) for name in self.kernel.outputs]
            values += filter(library_of, named.values())
        return [each.get() if library_of(each) is CUPY else np.asarray(each) for each in values], seconds


_runners: dict[str, _Runner] = {}  # by version


def _digest(arrays: list[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
        for part in parts:  # A NaN's payload and sign are no part of the promise.
            digest.update(
                (np.where(np.isnan(part), np.nan, part) if part.dtype.kind == "f" else part).tobytes()
            )
    return digest.hexdigest()[:16]


def _quiet() -> None:
    sys.dont_write_bytecode = True  # The work tree is the user's.
    warnings.simplefilter("ignore")


def define(kernel: Kernel, case: Path, seed: int) -> FirstCall:
    """Make the arguments, run NumPy, and leave both in `case` for the others."""
    _quiet()
    np.random.seed(seed % 2**32)
    runner = _Runner(kernel, NUMPY, "cpu", kernel.version("numpy"), kernel.arguments())
    _runners.clear()
    _runners["numpy"], (expected, seconds) = runner, runner.outcome()
    with case.open("wb") as file:
        pickle.dump((runner.arguments, expected), file, pickle.HIGHEST_PROTOCOL)
    return FirstCall("numpy", seconds, True, 0.0, _digest(expected))


def first_call(kernel: Kernel, case: Path, name: str, device: str, version: str) -> FirstCall:
    _quiet()
    implementations.configure(name, device)
    for stale in [key for key, runner in _runners.items() if runner.kernel != kernel]:
        del _runners[stale]
    with case.open("rb") as file:
        arguments, expected = pickle.load(file)
    if device != "cpu" and not any(isinstance(each, np.ndarray) for each in arguments):
        raise Unavailable("it takes no array, so nothing says where to run it")
    function = kernel.version(version)
    if name == OURS:
        from bitforbit import fuse

        importlib.import_module(
            f"bitforbit.fuse.runtime.{devices.resolve(device).kind}"
        )  # These load compilers.
        function = fuse.jit(function)
    runner = _runners[version] = _Runner(kernel, name, device, function, arguments)
    try:
        got, seconds = runner.outcome()
    except Error as refusal:
        raise Unavailable(str(refusal)) from None
    pairs = list(zip(got, expected, strict=False))
    if name == OURS:
        fits = [(a.shape, a.dtype) for a in got] == [(a.shape, a.dtype) for a in expected]
    else:
        fits = bool(pairs) and all(a.shape == b.shape for a, b in pairs)
    error = max((relative_error(*pair) for pair in pairs), default=0.0) if fits else np.inf
    return FirstCall(
        version, seconds, fits and all(kernel.accepts(*pair) for pair in pairs), error, _digest(got)
    )


def seconds(version: str) -> float:
    return _runners[version].call()[2]
