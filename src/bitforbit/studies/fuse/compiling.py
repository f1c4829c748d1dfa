"""Compile times, each from a new process with an empty cache."""

import importlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.core import devices
from bitforbit.studies.fuse import implementations as contenders
from bitforbit.studies.fuse.programs import isoneutral, passes
from bitforbit.studies.fuse.results import Compilation
from bitforbit.studies.fuse.torchscript import run as groups
from bitforbit.studies.fuse.workloads import OURS, Shape
from bitforbit.studies.harness.timing import in_new_process

WHOLE, LONGER, GROUPS = "the whole function", "passes", "the groups"


def _with_cache(cache: str, measure: Callable[..., Compilation], device: str, *arguments: Any) -> Compilation:
    # NVRTC and the driver keep a cache of their own.
    os.environ.update(BITFORBIT_CACHE=cache, CUDA_CACHE_DISABLE="1")
    devices.resolve(device)  # This loads NVRTC.
    importlib.import_module(f"bitforbit.fuse.runtime.{device.partition(':')[0]}")
    return measure(device, *arguments)


def _cold(measure: Callable[..., Compilation], device: str, *arguments: Any) -> Compilation:
    with tempfile.TemporaryDirectory(prefix="bitforbit-") as cache:
        return in_new_process(_with_cache, cache, measure, device, *arguments)


def _first_call(device: str, shape: Shape, count: int | None) -> Compilation:
    from bitforbit import fuse

    arguments = contenders.placed(isoneutral.stratified_inputs(np.random.default_rng(0), shape), OURS, device)
    contenders.wait(None)
    started = time.perf_counter()
    fast = fuse.jit(passes.repeated(count) if count else isoneutral.mix)
    contenders.wait(fast(*arguments))
    seconds = time.perf_counter() - started
    distinct = {each.source: each.operations for each in fast.explain(*arguments).kernels}
    name = LONGER if count else WHOLE
    return Compilation(name, count or 1, device, seconds, len(distinct), sum(distinct.values()))


def _all_groups(device: str, path: Path) -> Compilation:
    total = groups.benchmark(path, device=device, rivals=(), seconds=0.001).totals[OURS]
    return Compilation(GROUPS, total.groups, device, total.compile_s)


def of_isoneutral(device: str, shape: Shape, count: int | None = None) -> Compilation:
    """From `fuse.jit` to the end of the first call: of the function itself, or of `count` passes."""
    return _cold(_first_call, device, shape, count)


def of_groups(device: str, path: Path) -> Compilation:
    return _cold(_all_groups, device, path)
