"""Ours and its baselines as functions of one array, for the workers."""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from bitforbit.audit.data.frameworks import FRAMEWORKS
from bitforbit.core import pool
from bitforbit.core.devices import index_of
from bitforbit.core.errors import to_install
from bitforbit.studies.harness.isolation import Unavailable
from bitforbit.studies.harness.study import OURS
from bitforbit.studies.softmax import language
from bitforbit.studies.softmax.baselines import cudnn
from bitforbit.studies.softmax.baselines.variants import CUDNN, VARIANTS
from bitforbit.studies.softmax.results import INDUCTOR, NUMPY, PYTORCH
from bitforbit.studies.softmax.workloads import EPSILON, PLAIN, RMS, TILES, Setting

Function = Callable[..., Any]


if TYPE_CHECKING:
    from bitforbit.studies.softmax.baselines import launch as launch
else:

    class _Launch:
        """A proxy for `baselines.launch`, which is imported on first use since it needs CuPy."""

        def __getattr__(self, name: str) -> Any:
            return getattr(importlib.import_module("bitforbit.studies.softmax.baselines.launch"), name)

    launch = _Launch()


def baselines(on_cpu: bool, setting: Setting) -> list[str]:
    """The libraries to compare with. In a study with a GPU, the CPU's slow compiles are left out."""
    if on_cpu and setting.device != "cpu":
        return [PYTORCH]
    return [PYTORCH, *[INDUCTOR] * setting.sizes.inductor, *[NUMPY] * on_cpu]


def open_device(device: str) -> None:
    if device != "cpu":
        launch.select(index_of(device))


def pytorch(device: str) -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise Unavailable(f"PyTorch is not installed. Run: {to_install('rivals')}") from None
    if device != "cpu":
        if not torch.cuda.is_available():
            raise Unavailable("This build of PyTorch cannot use the GPU.")
        torch.cuda.set_device(index_of(device))
    torch.set_num_threads(pool.thread_count())
    return torch


def library(name: str, device: str) -> str:
    """The library whose arrays an implementation takes. Raises `Unavailable` if it cannot run here."""
    if name in (PYTORCH, INDUCTOR):
        pytorch(device)
        return "torch"
    open_device(device)
    if name == CUDNN:
        cudnn.handle(index_of(device))
    return "numpy" if device == "cpu" else "cupy"


def upload(host: np.ndarray, arrays: str, device: str) -> Any:
    return FRAMEWORKS[arrays].upload(host.reshape(-1), device).reshape(host.shape)


def poison(array: Any) -> None:
    if FRAMEWORKS["cupy"].owns(array):
        launch.poison(array)  # CuPy would compile a kernel for it.
    else:
        array[...] = -1 if "int" in str(array.dtype) else np.nan


def _torch_softmax(x: Any) -> Any:
    return x.softmax(-1)


def _torch_rms_softmax(x: Any) -> Any:
    return (x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()).softmax(-1)


def _in_numpy(operator: str, x: np.ndarray) -> np.ndarray:
    out = x - x.max(-1, keepdims=True)
    if operator == RMS:
        out /= np.sqrt(np.square(x).mean(-1, keepdims=True) + np.float32(EPSILON))
    np.exp(out, out=out)
    out /= out.sum(-1, keepdims=True)
    return out


@functools.cache
def _compiled(function: Function) -> Function:
    """Compile for each shape. Cached tuning is ignored, since it may have been measured on a busy GPU."""
    dynamo, inductor = (importlib.import_module(f"torch.{part}.config") for part in ("_dynamo", "_inductor"))
    setattr(dynamo, "recompile_limit", 256)  # noqa: B010
    setattr(inductor, "autotune_local_cache", False)  # noqa: B010
    return importlib.import_module("torch").compile(function, fullgraph=True, dynamic=False)


def function(name: str, operator: str, device: str) -> Function:
    if name == OURS:
        return language.OURS.get(operator) or getattr(importlib.import_module("bitforbit.softmax"), operator)
    library(name, device)
    if name in VARIANTS:
        return functools.partial(launch.called, VARIANTS[name], TILES[0])
    if name == NUMPY:
        return functools.partial(_in_numpy, operator)
    eager = language.IN_PYTORCH.get(operator) or (_torch_softmax if operator == PLAIN else _torch_rms_softmax)
    return _compiled(eager) if name == INDUCTOR else eager
