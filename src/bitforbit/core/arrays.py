"""NumPy, CuPy and PyTorch arrays as kernels see them: an address, a layout and a stream.

CuPy and PyTorch are never imported here: a caller who passes their arrays has imported them already.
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
    """How an array lies in memory.

    Attributes:
        dtype: The type of an element.
        shape: The length of each axis.
        strides: The step along each axis, in bytes.
    """

    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(dtype: Any, shape: Sequence[int], order: Sequence[int] | None = None) -> "Layout":
        """Make the layout of an array without gaps.

        Args:
            dtype: The type of an element.
            shape: The length of each axis.
            order: The axes from the slowest in memory to the fastest. C order if left out.

        Returns:
            The layout.

        Examples:
            >>> from bitforbit import fuse
            >>> fuse.Layout.dense("float32", (2, 3), order=(1, 0)).strides
            (4, 8)
        """
        dtype, strides = np.dtype(dtype), [0] * len(shape)
        stride = dtype.itemsize
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        return Layout(dtype, tuple(shape), tuple(strides))

    @property
    def nbytes(self) -> int:
        """The size of the elements, in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The axes, from the slowest in memory to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def span(self) -> tuple[int, int]:
        """The offsets of the lowest byte and of the one past the highest, from the first element."""
        if 0 in self.shape:
            return 0, 0
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + self.dtype.itemsize

    def ghost(self, address: int = 1 << 40) -> np.ndarray:
        """An array without memory, for NumPy to work out views on. Reading an element would crash."""
        kind = self.dtype.str if self.dtype.kind in "biuf" else f"|V{self.dtype.itemsize}"
        fields = {"shape": self.shape, "strides": self.strides, "typestr": kind, "data": (address, True)}
        return np.asarray(_ArrayInterface(fields))


class _ArrayInterface:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = {**interface, "version": 3}


class Library:
    """Access to one library's arrays. This class is NumPy's, and the base of the others."""

    name = "NumPy"

    def facts(self, array: Any) -> tuple:
        """A cheap cache key, which is equal for arrays that the same kernels can take."""
        return array.dtype, array.shape, array.strides

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """A fast test of whether other arrays have the same `facts` as these, if the library has one."""
        return None

    def layout(self, array: Any) -> Layout:
        return Layout(array.dtype, array.shape, array.strides)

    def device(self, array: Any) -> str:
        return "cpu"

    def address(self, array: Any) -> int:
        return _word_at(id(array) + _DATA_OFFSET).value or 0 if _DATA_OFFSET else array.ctypes.data

    def writable(self, array: Any) -> bool:
        return array.flags.writeable

    def written(self, array: Any) -> None:
        """Tell the library that a kernel has changed the array."""

    def empty(self, layout: Layout, device: str) -> Any:
        return np.ndarray(layout.shape, layout.dtype, strides=layout.strides)

    def maker(self, layout: Layout, device: str) -> Callable[[], Any]:
        """`empty` with its arguments prepared, for low-latency calls."""
        return functools.partial(self.empty, layout, device)

    def view(self, array: Any, layout: Layout, offset: int) -> Any:
        """A view with another layout. `offset` counts bytes from the array's first element."""
        fields = {"shape": layout.shape, "strides": layout.strides, "typestr": f"|V{layout.dtype.itemsize}"}
        holder = _ArrayInterface(
            {**fields, "data": (self.address(array) + offset, not array.flags.writeable)}
        )
        vars(holder)["base"] = array
        return np.asarray(holder).view(layout.dtype)

    def scalar(self, array: Any) -> Any:
        """A 0-d array as the library's reductions return it."""
        return array[()]

    def upload(self, host: np.ndarray, device: str) -> Any:
        """A contiguous NumPy array as an array of this library on the device."""
        return host

    def download(self, array: Any) -> np.ndarray:
        return array

    def stream(self, device: str) -> int:
        """The handle of the caller's current stream on the device."""
        return 0

    def stream_finder(self, device: str) -> Callable[[], int]:
        """`stream` with its argument prepared, for low-latency calls."""
        return functools.partial(self.stream, device)


def _find_data_offset() -> int:
    """The offset of the data pointer in an ndarray, or 0. Reading it is much faster than `.ctypes.data`."""
    sample, at = np.arange(3)[1:], object.__basicsize__
    known = sys.implementation.name == "cpython" and _word_at(id(sample) + at).value == sample.ctypes.data
    return at if known else 0


_word_at = ctypes.c_void_p.from_address
_DATA_OFFSET = _find_data_offset()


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
        needs_grad = array.requires_grad and sys.modules["torch"].is_grad_enabled()
        return (
            array.dtype,
            array.shape,
            array.stride(),
            array.device,
            needs_grad,
            array.is_neg(),
            array.is_conj(),
        )

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """Dynamo's tensor guards are much faster than `facts`, but are private and ignore `no_grad`."""
        try:
            guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
            check = guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            return check if check(*arrays) and not any(array.requires_grad for array in arrays) else None
        except (AttributeError, TypeError, RuntimeError):
            return None

    def layout(self, array: Any) -> Layout:
        torch, name = sys.modules["torch"], str(array.dtype).removeprefix("torch.")
        kind = ml_dtypes.bfloat16 if name == "bfloat16" else getattr(np, name, None)
        is_lazy = array.is_neg() or array.is_conj()
        if kind is None or array.layout != torch.strided or array.is_nested or is_lazy:
            raise Error(f"This tensor ({array.dtype}, {array.layout}) is no plain array. Convert it first.")
        if array.requires_grad and torch.is_grad_enabled():
            raise Error("This tensor needs gradients, and would get none. Detach it, or use torch.no_grad().")
        size = array.element_size()
        return Layout(np.dtype(kind), tuple(array.shape), tuple(size * stride for stride in array.stride()))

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
        strides, dtype = [stride // size for stride in layout.strides], getattr(torch, layout.dtype.name)
        return functools.partial(
            torch.empty_strided, layout.shape, strides, dtype=dtype, device=torch.device(device)
        )

    def view(self, array: Any, layout: Layout, offset: int) -> Any:
        """Tensors have no negative strides, so a reversed view is a copy."""
        if array.is_complex() and layout.dtype.kind != "c":
            array = sys.modules["torch"].view_as_real(array)
        strides, start, backward = _forwards(layout, offset)
        view = array.as_strided(layout.shape, strides, array.storage_offset() + start)
        return view.flip(backward) if backward else view

    def upload(self, host: np.ndarray, device: str) -> Any:
        torch = sys.modules["torch"]
        plain = host.view("i2") if host.itemsize == 2 else host  # from_numpy rejects bfloat16.
        bits = torch.from_numpy(plain.copy())
        return bits.view(getattr(torch, host.dtype.name)).to(device)

    def download(self, array: Any) -> np.ndarray:
        layout, torch = self.layout(array), sys.modules["torch"]
        plain = array.detach().view(torch.int16) if layout.dtype.itemsize == 2 else array.detach()
        return plain.cpu().numpy().view(layout.dtype)

    def stream(self, device: str) -> int:
        return (
            sys.modules["torch"].cuda.current_stream(index_of(device)).cuda_stream if device != "cpu" else 0
        )

    def stream_finder(self, device: str) -> Callable[[], int]:
        """Uses the call that Inductor does, which makes no Stream object."""
        raw = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
        if raw is None or device == "cpu":
            return super().stream_finder(device)
        return functools.partial(raw, index_of(device))


@functools.lru_cache(1024)
def _forwards(layout: Layout, offset: int) -> tuple[list[int], int, list[int]]:
    """A view's strides and start in elements, with the axes turned that run backwards; and those axes."""
    size, backward = layout.dtype.itemsize, [i for i, step in enumerate(layout.strides) if step < 0]
    return [abs(step) // size for step in layout.strides], (offset + layout.span[0]) // size, backward


NUMPY, CUPY, TORCH = Library(), _Cupy(), _Torch()


def library_of(value: object) -> Library | None:
    """The library of an array. None for other values, and for subclasses, whose arithmetic may differ."""
    kind = type(value)
    if kind in (np.ndarray, np.memmap):
        return NUMPY
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return CUPY
    torch = sys.modules.get("torch")
    return TORCH if torch and kind in (torch.Tensor, torch.nn.Parameter) else None
