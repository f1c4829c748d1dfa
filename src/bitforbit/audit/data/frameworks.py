"""One interface to the arrays of NumPy, CuPy, PyTorch and JAX.

No library is imported until one of its arrays has to be made.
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

ALIGNMENT = 64  # bytes. Vectorised code may round differently at another alignment.


def dtype_named(name: str) -> np.dtype:
    return np.dtype(getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name))


def as_bytes(host: np.ndarray) -> np.ndarray:
    return host.reshape(-1).view(np.uint8)


class Framework:
    """The operations for NumPy, which the other libraries override. Strides count elements, not bytes."""

    name, array_type, mutable = "numpy", "ndarray", True

    @property
    def module(self) -> Any:
        return importlib.import_module(self.name)

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get(self.name), self.array_type, ()))

    def is_plain(self, array: Any) -> bool:
        """Whether it is an ordinary dense array. A subclass could defer its work until it is read."""
        return type(array) in (np.ndarray, np.memmap, np.recarray) and not array.dtype.hasobject

    def device(self, array: Any) -> str:
        return "cpu"

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(stride // array.itemsize for stride in array.strides)

    def origin(self, array: Any) -> tuple[int, int] | None:
        """The address of the memory that it is a view of and its offset there, if that can be rebuilt."""
        root = owner = array
        while (owner := getattr(owner, "base", None)) is not None:
            root = owner if isinstance(owner, np.ndarray) else root
        offset = array.ctypes.data - root.ctypes.data
        whole = not any(step % array.itemsize for step in (offset, *array.strides))
        return (root.ctypes.data, offset // array.itemsize) if whole else None

    def takes(self, strides: tuple[int, ...]) -> bool:
        """Whether it has views with such strides."""
        return self.mutable

    def to_host(self, array: Any) -> np.ndarray:
        """A private copy in C order."""
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def upload(self, host: np.ndarray, device: str) -> Any:
        storage = np.empty(host.nbytes + ALIGNMENT, np.uint8)
        start = -storage.ctypes.data % ALIGNMENT
        buffer = storage[start : start + host.nbytes].view(host.dtype)
        buffer[...] = host
        return buffer

    def write(self, buffer: Any, host: np.ndarray) -> None:
        """Fill a buffer that `upload` made."""
        buffer[...] = host

    def view(self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        byte_strides = [buffer.itemsize * stride for stride in strides]
        return np.ndarray(shape, buffer.dtype, as_bytes(buffer), offset * buffer.itemsize, byte_strides)

    def copy(self, target: Any, source: Any) -> None:
        """Copy in place. On a GPU, this and `clone` are queued on the caller's stream and do not wait."""
        target[...] = source

    def clone(self, array: Any) -> Any:
        return array.copy()

    def is_unchanged(self, buffer: Any, host: np.ndarray) -> bool:
        return same_bytes(buffer if type(buffer) is np.ndarray else self.to_host(buffer), host)


class _Cupy(Framework):
    name = "cupy"

    def is_plain(self, array: Any) -> bool:
        return type(array) is self.module.ndarray

    def device(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def origin(self, array: Any) -> tuple[int, int] | None:
        offset, rest = divmod(array.data.ptr - array.data.mem.ptr, array.itemsize)
        return None if rest else (array.data.mem.ptr, offset)

    def to_host(self, array: Any) -> np.ndarray:
        return array.get(order="C")

    def write(self, buffer: Any, host: np.ndarray) -> None:
        buffer[...] = self.module.array(host)

    def upload(self, host: np.ndarray, device: str) -> Any:
        self.module.cuda.Device(index_of(device)).use()
        return self.module.array(host)

    def view(self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        size = buffer.itemsize
        start = buffer.data + offset * size if offset else buffer.data
        return self.module.ndarray(shape, buffer.dtype, start, tuple(size * stride for stride in strides))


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

    def origin(self, array: Any) -> tuple[int, int] | None:
        return array.untyped_storage().data_ptr(), array.storage_offset()

    def takes(self, strides: tuple[int, ...]) -> bool:
        return min(strides, default=0) >= 0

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
        self.write(buffer, host)
        return buffer

    def write(self, buffer: Any, host: np.ndarray) -> None:
        if host.size:
            source = self.module.from_numpy(np.require(as_bytes(host), requirements="W"))
            buffer.view(self.module.uint8).copy_(source)

    def view(self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        return buffer.as_strided(shape, strides, offset).detach()

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def clone(self, array: Any) -> Any:
        return array.detach().clone()


class _Jax(Framework):
    name, array_type, mutable = "jax", "Array", False

    def is_plain(self, array: Any) -> bool:
        return not self.module.dtypes.issubdtype(array.dtype, self.module.dtypes.extended)

    def device(self, array: Any) -> str:
        first = min(array.devices(), key=lambda device: device.id)
        return "cpu" if first.platform == "cpu" else f"cuda:{first.id}"

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(range(array.ndim, 0, -1))

    def origin(self, array: Any) -> tuple[int, int] | None:
        return None

    def upload(self, host: np.ndarray, device: str) -> Any:
        jax = self.module
        if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
            raise Error(f"JAX would narrow a {host.dtype} input. Give it 32 bits, or set JAX_ENABLE_X64=1.")
        where = jax.devices("cpu" if device == "cpu" else "gpu")[index_of(device)]
        return jax.device_put(np.array(host), where).block_until_ready()

    def is_unchanged(self, buffer: Any, host: np.ndarray) -> bool:
        return not buffer.is_deleted()  # Donating it is the only way to change it.


NUMPY = Framework()
FRAMEWORKS = {framework.name: framework for framework in (NUMPY, _Cupy(), _Torch(), _Jax())}


def framework_of(value: object) -> Framework | None:
    return next((framework for framework in FRAMEWORKS.values() if framework.owns(value)), None)


def intercepting_torch(handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """Return a context in which `handler(function, arguments, options)` makes each call of PyTorch's."""

    def intercept(_: Any, function: Any, __: Any, arguments: Any = (), options: Any = None) -> Any:
        return handler(function, arguments, options or {})

    mode = FRAMEWORKS["torch"].module.overrides.TorchFunctionMode
    return type("Intercepting", (mode,), {"__torch_function__": intercept})()


def slow_libraries_of(function: Callable[..., Any]) -> list[str]:
    """Name the slow imports (PyTorch, JAX) that a function refers to directly, not through helpers."""
    while isinstance(function, functools.partial):
        function = function.func
    try:
        used = inspect.getclosurevars(function)
    except (TypeError, ValueError):  # not a plain function, or a closure variable is still unbound
        return []
    modules = filter(inspect.ismodule, (*used.globals.values(), *used.nonlocals.values()))
    return sorted({module.__name__.partition(".")[0] for module in modules} & {"torch", "jax"})


def same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    if one.nbytes != other.nbytes:
        return False
    word, chunk = np.uint8 if one.nbytes % 8 else np.uint64, 1 << 17
    a, b = as_bytes(one).view(word), as_bytes(other).view(word)
    return all(np.array_equal(a[at : at + chunk], b[at : at + chunk]) for at in range(0, a.size, chunk))
