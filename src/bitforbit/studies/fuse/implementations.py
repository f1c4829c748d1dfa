"""The fuser and its rivals as the audit calls them. All of this runs in workers.

Each is called with a work's title and the tuple of its arguments, and returns what the program made.
"""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitforbit import audit
from bitforbit.audit.data.frameworks import FRAMEWORKS
from bitforbit.audit.gpu import driver
from bitforbit.core import pool
from bitforbit.studies.fuse import baselines as rivals
from bitforbit.studies.fuse.workloads import EAGER, INDUCTOR, NUMPY, OURS, XLA, Program, Work


def library(name: str, device: str) -> str:
    """Whose arrays a contender works on."""
    return {XLA: "jax", INDUCTOR: "torch", EAGER: "torch"}.get(name, "numpy" if device == "cpu" else "cupy")


def placed(arguments: Sequence[Any], name: str, device: str) -> list[Any]:
    framework = FRAMEWORKS[library(name, device)]

    def upload(host: np.ndarray) -> Any:
        if framework.mutable:  # Those take flat arrays.
            return framework.upload(host.reshape(-1), device).reshape(host.shape)
        return framework.upload(host, device)

    return [upload(each) if isinstance(each, np.ndarray) else each for each in arguments]


def wait(result: Any) -> None:
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
    driver.synchronize()


def _configure(name: str, device: str) -> None:
    if name == XLA:
        import jax

        jax.config.update("jax_enable_x64", True)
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
        numbers = [i for i, each in enumerate(arguments) if isinstance(each, float)]
        return rivals.xla(program.function, program.updated, numbers)
    if name == NUMPY:
        return program.function
    return (rivals.inductor if name == INDUCTOR else rivals.eager)(program.function)


class Contender:
    """It compiles as it is made, since the audit sets its workers up side by side."""

    def __init__(self, name: str, device: str, works: Sequence[Work]) -> None:
        _configure(name, device)
        self._donates = name == XLA
        self._programs = {each.title: each.program for each in works}
        self._functions: dict[str, Any] = {}
        for work in {(each.program.name, each.shape): each for each in works}.values():
            arguments = placed(work.arguments(np.random.default_rng(0)), name, device)
            if work.program.name not in self._functions:
                self._functions[work.program.name] = _compiled(name, work.program, arguments)
            wait(self._functions[work.program.name](*arguments))

    def __call__(self, title: str, arguments: Sequence[Any]) -> Any:
        program = self._programs[title]
        result = self._functions[program.name](*arguments)
        wait(result)
        # Only now, or freeing the earlier arguments would hide some of this call's memory.
        self._program, self._arguments = program, list(arguments)
        if self._donates:
            self._adopt(result)
        return [self._arguments[i] for i in program.updated] or result

    def _adopt(self, result: Sequence[Any]) -> None:
        for number, position in enumerate(self._program.updated):
            self._arguments[position] = result[number]

    def _repeat(self, calls: int) -> None:
        function, arguments, result = self._functions[self._program.name], self._arguments, None
        for _ in range(calls):
            result = function(*arguments)
            if self._donates:
                self._adopt(result)
        wait(result)

    def seconds_a_call(self, calls: int) -> float:
        """Of calls one after another on the latest arguments, as in a model's loop over time."""
        if calls > 1:
            self._repeat(1)  # The first after a pause wakes the threads and the GPU.
        started = time.perf_counter()
        self._repeat(calls)
        return (time.perf_counter() - started) / calls

    def layout(self) -> tuple[int, int, int]:
        """Ours only: the kernels, the bytes that they move and those of temporaries."""
        explained = self._functions[self._program.name].explain(*self._arguments)
        return len(explained.kernels), explained.bytes_moved, explained.workspace_bytes


def candidate(name: str, device: str, works: Sequence[Work]) -> audit.Candidate:
    setup = functools.partial(Contender, name, device, works)
    return audit.Candidate(setup=setup, device=device, arrays=library(name, device), in_place=[1])


def in_numpy(works: Sequence[Work], title: str, arguments: Sequence[Any]) -> Any:
    """The reference. It works on copies, because the audit could not compare JAX's donated arguments."""
    program = next(each.program for each in works if each.title == title)
    own = [each.copy() if i in program.updated else each for i, each in enumerate(arguments)]
    result = program.function(*own)
    return [own[i] for i in program.updated] or result
