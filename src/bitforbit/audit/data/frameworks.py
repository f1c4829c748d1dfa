"""The few things that the audit does to an array, for each of NumPy, CuPy, PyTorch and JAX.

Nothing here imports a library until one of its arrays has to be made.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core.devices import index_of
from bitforbit.core.errors import Error

_ALIGNMENT = 64  # bytes. Vector code may round differently at another.


def dtype_named(name: str) -> np.dtype:
    return np.dtype(getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name))


def as_bytes(host: np.ndarray) -> np.ndarray:
    return host.reshape(-1).view(np.uint8)


class Framework:
    """NumPy, and what the others share with it. A buffer is a flat array; strides count elements."""

    name, array_type, mutable = "numpy", "ndarray", True

    @property
    def module(self) -> Any:
        return importlib.import_module(self.name)

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get(self.name), self.array_type, ()))

    def is_plain(self, array: Any) -> bool:
        """A subclass could put its work off until it is read."""
        return type(array) in (np.ndarray, np.memmap, np.recarray) and not array.dtype.hasobject

    def device(self, array: Any) -> str:
        return "cpu"

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(each // array.itemsize for each in array.strides)

    def to_host(self, array: Any) -> np.ndarray:
        """A private copy in C order."""
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def upload(self, host: np.ndarray, device: str) -> Any:
        room = np.empty(host.nbytes + _ALIGNMENT, np.uint8)
        start = -room.ctypes.data % _ALIGNMENT
        buffer = room[start : start + host.nbytes].view(host.dtype)
        buffer[...] = host
        return buffer

    def view(self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        size = buffer.itemsize
        return np.ndarray(
            shape, buffer.dtype, as_bytes(buffer), offset * size, [size * each for each in strides]
        )

    def copy(self, to: Any, source: Any) -> None:
        """On a GPU this and `clone` are queued on the caller's stream, and wait for nothing."""
        to[...] = source

    def clone(self, array: Any) -> Any:
        return array.copy()

    def holds(self, buffer: Any, host: np.ndarray) -> bool:
        return same_bytes(buffer if type(buffer) is np.ndarray else self.to_host(buffer), host)


class _Cupy(Framework):
    name = "cupy"

    def is_plain(self, array: Any) -> bool:
        return type(array) is self.module.ndarray

    def device(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def to_host(self, array: Any) -> np.ndarray:
        return array.get(order="C")

    def upload(self, host: np.ndarray, device: str) -> Any:
        self.module.cuda.Device(index_of(device)).use()
        return self.module.array(host)

    def view(self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        size = buffer.itemsize
        start = buffer.data + offset * size if offset else buffer.data
        return self.module.ndarray(shape, buffer.dtype, start, tuple(size * each for each in strides))


class _Torch(Framework):
    name, array_type = "torch", "Tensor"

    def is_plain(self, array: Any) -> bool:
        torch = self.module
        dense = array.layout == torch.strided and not (array.is_quantized or array.is_nested or array.is_meta)
        return type(array) in (torch.Tensor, torch.nn.Parameter) and dense

    def device(self, array: Any) -> str:
        return str(array.device)

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(array.stride())

    def to_host(self, array: Any) -> np.ndarray:
        host = np.empty(tuple(array.shape), dtype_named(str(array.dtype).removeprefix("torch.")))
        if host.size:
            self.module.from_numpy(as_bytes(host)).view(array.dtype).view(array.shape).copy_(array.detach())
        return host

    def upload(self, host: np.ndarray, device: str) -> Any:
        torch = self.module
        if device != "cpu":
            torch.cuda.set_device(index_of(device))
        buffer = torch.empty(host.size, dtype=getattr(torch, host.dtype.name), device=device)
        if host.size:
            buffer.view(torch.uint8).copy_(torch.from_numpy(np.require(as_bytes(host), requirements="W")))
        return buffer

    def view(self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        return buffer.as_strided(shape, strides, offset).detach()

    def copy(self, to: Any, source: Any) -> None:
        to.copy_(source)

    def clone(self, array: Any) -> Any:
        return array.detach().clone()


class _Jax(Framework):
    name, array_type, mutable = "jax", "Array", False

    def is_plain(self, array: Any) -> bool:
        return not self.module.dtypes.issubdtype(array.dtype, self.module.dtypes.extended)

    def device(self, array: Any) -> str:
        first = min(array.devices(), key=lambda each: each.id)
        return "cpu" if first.platform == "cpu" else f"cuda:{first.id}"

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(range(array.ndim, 0, -1))

    def upload(self, host: np.ndarray, device: str) -> Any:
        jax = self.module
        if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
            raise Error(f"JAX would narrow a {host.dtype} input. Give it 32 bits, or set JAX_ENABLE_X64=1.")
        where = jax.devices("cpu" if device == "cpu" else "gpu")[index_of(device)]
        return jax.device_put(np.array(host), where).block_until_ready()

    def holds(self, buffer: Any, host: np.ndarray) -> bool:
        return not buffer.is_deleted()  # Donating it is the only way to change it.


NUMPY = Framework()
FRAMEWORKS = {each.name: each for each in (NUMPY, _Cupy(), _Torch(), _Jax())}


def framework_of(value: object) -> Framework | None:
    return next((each for each in FRAMEWORKS.values() if each.owns(value)), None)


def slow_libraries_of(function: Callable[..., Any]) -> list[str]:
    """Which of those that take seconds to import its own code refers to. Its helpers are not followed."""
    while isinstance(function, functools.partial):
        function = function.func
    try:
        used = inspect.getclosurevars(function)
    except (TypeError, ValueError):  # It is no plain function, or a variable is not bound yet.
        return []
    modules = filter(inspect.ismodule, (*used.globals.values(), *used.nonlocals.values()))
    return sorted({each.__name__.partition(".")[0] for each in modules} & {"torch", "jax"})


def same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    if one.nbytes != other.nbytes:
        return False
    word, chunk = np.uint8 if one.nbytes % 8 else np.uint64, 1 << 17
    a, b = as_bytes(one).view(word), as_bytes(other).view(word)
    return all(np.array_equal(a[at : at + chunk], b[at : at + chunk]) for at in range(0, a.size, chunk))
