"""The canary: a known kernel and known waits, which prove that a trace is not silently empty."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from bitforbit.core.errors import Error

NAME = "bitforbit_canary"
# The driver compiles PTX for whichever GPU it has, so no compiler need be installed.
_PTX = f".version 6.0\n.target sm_70\n.address_size 64\n.visible .entry {NAME}() {{ ret; }}\n\0".encode()
_NON_BLOCKING = 1


def _call(function: str, *arguments: Any) -> Any:
    """Call a driver function, and return its last result."""
    status, *results = getattr(importlib.import_module("cuda.bindings.driver"), function)(*arguments)
    if status:
        raise Error(
            f"CUDA failed while tracing ({function} gave {status.name}). Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES; after a kernel's fault or a fork, trace in a new process."
        )
    return results[-1] if results else None


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    _call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def require_device(device: int) -> None:
    _call("cuInit", 0)
    if device not in range(count := _call("cuDeviceGetCount")):
        raise Error(f"There is no GPU {device!r}. Choose one from 0 to {count - 1}.")


def _contexts() -> list[Any]:
    """The primary contexts that exist, which every framework shares, and the calling thread's own."""
    contexts = [_call("cuCtxGetCurrent")]
    for device in range(_call("cuDeviceGetCount")):
        if _call("cuDevicePrimaryCtxGetState", device):
            contexts.append(_call("cuDevicePrimaryCtxRetain", device))
            _call("cuDevicePrimaryCtxRelease", device)
    return list({int(context): context for context in contexts if int(context)}.values())


class Canary:
    def __init__(self, device: int) -> None:
        # Never released: if nobody else held it yet, every trace would pay for a new context.
        self._context = _call("cuDevicePrimaryCtxRetain", device)
        with _current(self._context):
            self._module = _call("cuModuleLoadData", _PTX)
            self._kernel = _call("cuModuleGetFunction", self._module, NAME.encode())
            self._stream = _call("cuStreamCreate", _NON_BLOCKING)

    def launch_and_wait(self) -> int:
        """Launch once, then wait for every stream of every GPU in use. Returns how many waits that took."""
        with _current(self._context):
            _call("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, self._stream, 0, 0)
        contexts = _contexts()
        for context in contexts:
            with _current(context):
                _call("cuCtxSynchronize")
        return len(contexts)

    def close(self) -> None:
        with contextlib.suppress(Error), _current(self._context):  # After a fault nothing can be freed.
            _call("cuStreamDestroy", self._stream)
            _call("cuModuleUnload", self._module)
