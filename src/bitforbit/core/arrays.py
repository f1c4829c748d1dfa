"""NumPy, CuPy and PyTorch arrays as kernels see them: an address, a layout and a stream.

A library is used only once one of its arrays has arrived, so none is imported here but NumPy.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from bitforbit.core.devices import index_of
from bitforbit.core.errors import Error


class Layout(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.

    @staticmethod
    def dense(dtype: Any, shape: Sequence[int], order: Sequence[int] | None = None) -> "Layout":
        """`order` lists the axes from the slowest in memory to the fastest."""
        dtype, strides = np.dtype(dtype), [0] * len(shape)
        stride = dtype.itemsize
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        return Layout(dtype, tuple(shape), tuple(strides))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def span(self) -> tuple[int, int]:
        """Its lowest byte and the one past its highest, counted from its first element."""
        if 0 in self.shape:
            return 0, 0
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(each, 0) for each in reach), sum(max(each, 0) for each in reach) + self.dtype.itemsize

    def ghost(self, address: int = 1 << 40) -> np.ndarray:
        """An array with no memory, to ask NumPy about. Reading an element would crash."""
        kind = self.dtype.str if self.dtype.kind in "biuf" else f"|V{self.dtype.itemsize}"
        face = {"shape": self.shape, "strides": self.strides, "typestr": kind, "data": (address, True)}
        return np.asarray(_Face(face))


class _Face:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = {**interface, "version": 3}


class Library:
    """NumPy, and what the others share with it."""

    name = "NumPy"

    def facts(self, array: Any) -> tuple:
        """Quick to get, and equal for arrays that the same kernels can take."""
        return array.dtype, array.shape, array.strides

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """Tells whether other arrays have these ones' facts, if the library has a quicker way than asking."""
        return None

    def layout(self, array: Any) -> Layout:
        return Layout(array.dtype, array.shape, array.strides)

    def device(self, array: Any) -> str:
        return "cpu"

    def address(self, array: Any) -> int:
        return _word_at(id(array) + _DATA).value or 0 if _DATA else array.ctypes.data

    def writable(self, array: Any) -> bool:
        return array.flags.writeable

    def written(self, array: Any) -> None:
        """Tell the library that a kernel has changed the array."""

    def empty(self, layout: Layout, device: str) -> Any:
        return np.ndarray(layout.shape, layout.dtype, strides=layout.strides)

    def maker(self, layout: Layout, device: str) -> Callable[[], Any]:
        """`empty`, for calls that count their microseconds."""
        return functools.partial(self.empty, layout, device)

    def view(self, array: Any, layout: Layout, offset: int) -> Any:
        """`offset` counts bytes from the array's first element."""
        face = {"shape": layout.shape, "strides": layout.strides, "typestr": f"|V{array.itemsize}"}
        holder = _Face({**face, "data": (self.address(array) + offset, not array.flags.writeable)})
        vars(holder)["base"] = array
        return np.asarray(holder).view(array.dtype)

    def scalar(self, array: Any) -> Any:
        """What the library gives for one element."""
        return array[()]

    def upload(self, host: np.ndarray, device: str) -> Any:
        """Of a contiguous array."""
        return host

    def download(self, array: Any) -> np.ndarray:
        return array

    def stream(self, device: str) -> int:
        """The stream that the caller's own work on this device goes down."""
        return 0

    def stream_finder(self, device: str) -> Callable[[], int]:
        """`stream`, for calls that count their microseconds."""
        return functools.partial(self.stream, device)


def _find_data() -> int:
    """Where an ndarray keeps its address. Reading it there is five times as fast as asking."""
    sample, at = np.arange(3)[1:], object.__basicsize__
    known = sys.implementation.name == "cpython" and _word_at(id(sample) + at).value == sample.ctypes.data
    return at if known else 0


_word_at = ctypes.c_void_p.from_address
_DATA = _find_data()


class _Cupy(Library):
    name = "CuPy"

    def facts(self, array: Any) -> tuple:
        return array.dtype, array.shape, array.strides, array.data.device_id

    def device(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def address(self, array: Any) -> int:
        return array.data.ptr

    def writable(self, array: Any) -> bool:
        return True

    def empty(self, layout: Layout, device: str) -> Any:
        return self.maker(layout, device)()

    def maker(self, layout: Layout, device: str) -> Callable[[], Any]:
        cupy, index, nbytes = sys.modules["cupy"], index_of(device), layout.nbytes

        def make() -> Any:
            if cupy.cuda.runtime.getDevice() != index:
                with cupy.cuda.Device(index):
                    return make()
            return cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.alloc(nbytes), layout.strides)

        return make

    def view(self, array: Any, layout: Layout, offset: int) -> Any:
        start = array.data + offset if offset else array.data
        return sys.modules["cupy"].ndarray(layout.shape, layout.dtype, start, layout.strides)

    def upload(self, host: np.ndarray, device: str) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(index_of(device)):
            return cupy.asarray(host)

    def download(self, array: Any) -> np.ndarray:
        return array.get()

    def stream(self, device: str) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(index_of(device)).ptr


class _Torch(Library):
    name = "PyTorch"

    def facts(self, array: Any) -> tuple:
        graded = array.requires_grad and sys.modules["torch"].is_grad_enabled()
        return array.dtype, array.shape, array.stride(), array.device, graded, array.is_neg()

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """Dynamo's check takes a seventh of the time. It is private, and blind to `no_grad`."""
        try:
            guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
            check = guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            return check if check(*arrays) and not any(each.requires_grad for each in arrays) else None
        except (AttributeError, TypeError, RuntimeError):
            return None

    def layout(self, array: Any) -> Layout:
        torch, name = sys.modules["torch"], str(array.dtype).removeprefix("torch.")
        kind = ml_dtypes.bfloat16 if name == "bfloat16" else getattr(np, name, None)
        if kind is None or array.layout != torch.strided or array.is_nested or array.is_neg():
            raise Error(f"This tensor ({array.dtype}, {array.layout}) is no plain array. Convert it first.")
        if array.requires_grad and torch.is_grad_enabled():
            raise Error("This tensor needs gradients, and would get none. Detach it, or use torch.no_grad().")
        size = array.element_size()
        return Layout(np.dtype(kind), tuple(array.shape), tuple(size * each for each in array.stride()))

    def device(self, array: Any) -> str:
        if array.device.type not in ("cpu", "cuda"):
            raise Error(f"This tensor is on {array.device}. Move it to the CPU or a CUDA device.")
        return str(array.device)

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def writable(self, array: Any) -> bool:
        return True

    def written(self, array: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(array)

    def empty(self, layout: Layout, device: str) -> Any:
        return self.maker(layout, device)()

    def maker(self, layout: Layout, device: str) -> Callable[[], Any]:
        torch, size = sys.modules["torch"], layout.dtype.itemsize
        strides, dtype = [each // size for each in layout.strides], getattr(torch, layout.dtype.name)
        return functools.partial(
            torch.empty_strided, layout.shape, strides, dtype=dtype, device=torch.device(device)
        )

    def view(self, array: Any, layout: Layout, offset: int) -> Any:
        """Tensors have no negative strides, so a reversed view is a copy."""
        size, backward = layout.dtype.itemsize, [i for i, each in enumerate(layout.strides) if each < 0]
        start = array.storage_offset() + (offset + layout.span[0]) // size
        seen = array.as_strided(layout.shape, [abs(each) // size for each in layout.strides], start)
        return seen.flip(backward) if backward else seen

    def upload(self, host: np.ndarray, device: str) -> Any:
        torch = sys.modules["torch"]
        whole = torch.from_numpy(host.view(f"i{host.itemsize}").copy())  # bfloat16 cannot cross as itself.
        return whole.view(getattr(torch, host.dtype.name)).to(device)

    def download(self, array: Any) -> np.ndarray:
        layout, torch = self.layout(array), sys.modules["torch"]
        whole = getattr(torch, f"int{8 * layout.dtype.itemsize}")
        return array.detach().view(whole).cpu().numpy().view(layout.dtype)

    def stream(self, device: str) -> int:
        return (
            sys.modules["torch"].cuda.current_stream(index_of(device)).cuda_stream if device != "cpu" else 0
        )

    def stream_finder(self, device: str) -> Callable[[], int]:
        """Inductor's own way, which makes no Stream object."""
        raw = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
        if raw is None or device == "cpu":
            return super().stream_finder(device)
        return functools.partial(raw, index_of(device))


NUMPY, CUPY, TORCH = Library(), _Cupy(), _Torch()


def library_of(value: object) -> Library | None:
    """None for anything else, subclasses with arithmetic of their own included."""
    kind = type(value)
    if kind in (np.ndarray, np.memmap):
        return NUMPY
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return CUPY
    torch = sys.modules.get("torch")
    return TORCH if torch and kind in (torch.Tensor, torch.nn.Parameter) else None
