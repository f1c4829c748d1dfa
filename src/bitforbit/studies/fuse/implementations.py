"""The fuser and its baselines as the audit calls them. All of this runs in its workers.

Each is called with a workload's title and the tuple of its arguments, and returns what the program made.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitforbit import audit
from bitforbit.audit.data.frameworks import FRAMEWORKS
from bitforbit.audit.gpu import driver
from bitforbit.core import pool
from bitforbit.studies.fuse import baselines
from bitforbit.studies.fuse.workloads import EAGER, INDUCTOR, NUMPY, XLA, Program, Workload
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.harness.timing import timed


def library(name: str, device: str) -> str:
    """The library whose arrays an implementation works on."""
    return {XLA: "jax", INDUCTOR: "torch", EAGER: "torch"}.get(name, "numpy" if device == "cpu" else "cupy")


def uploaded(arguments: Sequence[Any], name: str, device: str) -> list[Any]:
    framework = FRAMEWORKS[library(name, device)]

    def upload(host: np.ndarray) -> Any:
        if framework.mutable:  # These libraries upload flat arrays.
            return framework.upload(host.reshape(-1), device).reshape(host.shape)
        return framework.upload(host, device)

    return [upload(value) if isinstance(value, np.ndarray) else value for value in arguments]


def wait(result: Any) -> None:
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
    driver.synchronize()


def configure(name: str, device: str) -> None:
    if name == XLA:
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")  # No TF32, as in PyTorch by default.
        if device == "cpu":
            jax.config.update("jax_platforms", "cpu")
    elif name in (INDUCTOR, EAGER):
        import torch

        torch.set_num_threads(pool.thread_count())
        torch.set_grad_enabled(False)


def _compiled(name: str, program: Program, arguments: Sequence[Any]) -> Callable[..., Any]:
    if name == OURS:
        from bitforbit import fuse

        return fuse.jit(program.function)
    if name == XLA:
        numbers = [i for i, value in enumerate(arguments) if isinstance(value, float)]
        return baselines.xla(program.function, program.updated, numbers)
    if name == NUMPY:
        return program.function
    return (baselines.inductor if name == INDUCTOR else baselines.eager)(program.function)


class Implementation:
    """All the workloads of one library. It compiles as it is made, since workers are set up side by side."""

    def __init__(self, name: str, device: str, workloads: Sequence[Workload]) -> None:
        configure(name, device)
        self._donates = name == XLA
        self._programs = {workload.title: workload.program for workload in workloads}
        self._functions: dict[str, Any] = {}
        for workload in {(w.program.name, w.shape): w for w in workloads}.values():
            arguments = uploaded(workload.arguments(np.random.default_rng(0)), name, device)
            if workload.program.name not in self._functions:
                self._functions[workload.program.name] = _compiled(name, workload.program, arguments)
            wait(self._functions[workload.program.name](*arguments))

    def __call__(self, title: str, arguments: Sequence[Any]) -> Any:
        program = self._programs[title]
        result = self._functions[program.name](*arguments)
        wait(result)
        # Only now, or freeing the earlier arguments would hide some of this call's memory.
        self._program, self._arguments = program, list(arguments)
        if self._donates:
            self._take_donated(result)
        return [self._arguments[i] for i in program.updated] or result

    def _take_donated(self, result: Sequence[Any]) -> None:
        for number, position in enumerate(self._program.updated):
            self._arguments[position] = result[number]

    def _repeat(self, calls: int) -> None:
        function, arguments, result = self._functions[self._program.name], self._arguments, None
        for _ in range(calls):
            result = function(*arguments)
            if self._donates:
                self._take_donated(result)
        wait(result)

    def seconds_per_call(self, calls: int) -> float:
        """The mean of calls in a row on the latest arguments, as in a model's loop over time."""
        if calls > 1:
            self._repeat(1)  # The first after a pause wakes the threads and the GPU.
        return timed(self._repeat, calls)[1] / calls

    def layout(self) -> tuple[int, int, int]:
        """Ours only: the number of kernels, the bytes that they move, and the bytes of temporaries."""
        explained = self._functions[self._program.name].explain(*self._arguments)
        return len(explained.kernels), explained.bytes_moved, explained.workspace_bytes


def candidate(name: str, device: str, workloads: Sequence[Workload]) -> audit.Candidate:
    setup = functools.partial(Implementation, name, device, workloads)
    return audit.Candidate(setup=setup, device=device, arrays=library(name, device), in_place=[1])


def in_numpy(workloads: Sequence[Workload], title: str, arguments: Sequence[Any]) -> Any:
    """The reference. It works on copies, because the audit could not compare JAX's donated arguments."""
    program = next(workload.program for workload in workloads if workload.title == title)
    copies = [value.copy() if i in program.updated else value for i, value in enumerate(arguments)]
    result = program.function(*copies)
    return [copies[i] for i in program.updated] or result
