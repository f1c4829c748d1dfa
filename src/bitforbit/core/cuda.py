"""One GPU: its streams, its memory and the launching of kernels. `cuda.core` launches, CuPy holds memory."""

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cuda.core import Device, LaunchConfig, ObjectCode, Stream, launch
from cupy.cuda import runtime

from bitforbit.core import nvrtc, pool
from bitforbit.core.errors import Error
from bitforbit.core.sizes import ceil_div

HOPPER = 90
_OVERLAPS_IN_GRAPHS = (13, 0)  # They came with 12.3, and only the major version is surely the driver's too.
_DEFAULT_SHARED_BYTES = 48 << 10
_STAGING_BYTES = 16 << 20
_THREAD_BYTES = 2 << 20  # a huge page


def call(name: str, *arguments: Any) -> Any:
    """What a function of the driver gives besides its status: one result, or a list."""
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} gave {status.name}")
    return results[0] if len(results) == 1 else results


class Array:
    """A contiguous array on a GPU. Its memory returns to the pool when it is dropped."""

    __slots__ = ("_memory", "dtype", "nbytes", "pointer", "shape", "size")

    def __init__(self, memory_pool: Any, shape: int | tuple[int, ...], dtype: Any) -> None:
        self.shape = shape if isinstance(shape, tuple) else (shape,)
        self.dtype, self.size = np.dtype(dtype), int(math.prod(self.shape))
        self.nbytes = self.size * self.dtype.itemsize
        self._memory = memory_pool.malloc(self.nbytes)
        self.pointer: int = self._memory.ptr

    def at(self, index: int) -> int:
        """The address of an element, by its flat index."""
        return self.pointer + int(index) * self.dtype.itemsize


Argument = Array | int | float | np.generic | None


def _values(arguments: tuple[Argument, ...]) -> list[Any]:
    return [each.pointer if type(each) is Array else 0 if each is None else each for each in arguments]


class Kernel:
    """Python integers arrive as 64 bits, for a pointer or a `long long`; NumPy scalars as they are."""

    def __init__(self, gpu: "Gpu", code: Any, name: str) -> None:
        self._gpu, self._kernel = gpu, code.get_kernel(name)
        self._shared_allowed = 0
        self.most_shared_bytes: int = gpu.shared_bytes - self._kernel.attributes.shared_size_bytes

    def __call__(
        self,
        grid: int | tuple[int, ...],
        block: int,
        *arguments: Argument,
        shared_bytes: int = 0,
        cooperative: bool = False,
    ) -> None:
        """Queue a launch. With `cooperative`, every block is resident at once, or the launch fails."""
        if grid == 0:
            return
        if shared_bytes > self._shared_allowed:
            self._allow_shared_memory()
        config = LaunchConfig(grid=grid, block=block, shmem_size=shared_bytes, is_cooperative=cooperative)
        launch(self._gpu.stream, config, self._kernel, *_values(arguments))

    def bound(
        self, grid: int, block: int, *first: Argument, cooperative: bool = False
    ) -> Callable[..., None]:
        """A launch that lacks only its last arguments, which are integers. The caller keeps the arrays."""
        config = LaunchConfig(grid=grid, block=block, is_cooperative=cooperative)
        return functools.partial(launch, self._gpu.stream, config, self._kernel, *_values(first))

    def on_stream(self, grid: int, block: int, cluster: int = 1, early: bool = False) -> Callable[..., None]:
        """A launch that takes the handle of a caller's stream, then the kernel's arguments.

        `grid` counts clusters. On a GPU that `overlaps`, an `early` kernel may begin before the one ahead
        of it in the stream has ended, and must wait for that itself, as in overlap.cuh.
        """
        more: dict[str, Any] = {"cluster": cluster} if cluster > 1 else {}
        more |= {"programmatic_stream_serialization": True} if early and self._gpu.overlaps else {}
        config, kernel = LaunchConfig(grid=grid, block=block, **more), self._kernel
        return lambda stream, *arguments: launch(_foreign_stream(stream), config, kernel, *arguments)

    def allow_cluster(self, cluster: int, block: int) -> bool:
        """Ask for a cluster of more than the eight blocks that every GPU with clusters has room for."""
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        config = LaunchConfig(grid=1, block=block, cluster=cluster)
        try:
            self._set(attribute, 1)
            return self._kernel.occupancy.max_active_clusters(config, stream=self._gpu.stream) > 0
        except Exception:  # Some drivers answer with an error, whose class cuda.core keeps private.
            return False

    def _allow_shared_memory(self) -> None:
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._set(attribute, self.most_shared_bytes)
        self._shared_allowed = self.most_shared_bytes

    def _set(self, attribute: Any, value: int) -> None:
        call("cuKernelSetAttribute", attribute, value, self._kernel.handle, self._gpu.index)


@functools.lru_cache(256)
def _foreign_stream(handle: int) -> Any:
    """Wrapping a handle takes longer than a launch."""
    return Stream.from_handle(handle)


class Module:
    def __init__(self, gpu: "Gpu", source: str) -> None:
        self._gpu, self._code = gpu, ObjectCode.from_cubin(nvrtc.cubin(source, gpu.capability))

    def __getattr__(self, name: str) -> Kernel:
        """A kernel, by its `extern "C"` name."""
        if name.startswith("_"):
            raise AttributeError(name)
        kernel = vars(self)[name] = Kernel(self._gpu, self._code, name)
        return kernel


def _is_out_of_memory(error: Exception) -> bool:
    """Contexts and code need memory too, and each library has its own exception for the driver's refusal."""
    names = "CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation"
    return isinstance(error, cupy.cuda.memory.OutOfMemoryError) or any(each in str(error) for each in names)


class Gpu:
    """All work goes down one stream, so freed memory can be handed out again before its last user has run."""

    def __init__(self, index: int) -> None:
        card = runtime.getDeviceProperties(index)
        self.index, self.name = index, card["name"].decode()
        self.capability: int = 10 * card["major"] + card["minor"]
        self.multiprocessors: int = card["multiProcessorCount"]
        self.shared_bytes: int = card["sharedMemPerBlockOptin"] or _DEFAULT_SHARED_BYTES
        self.overlaps = self.capability >= HOPPER and nvrtc.version() >= _OVERLAPS_IN_GRAPHS
        self._device, self._lock = Device(index), threading.RLock()
        self._modules: dict[str, Module] = {}
        self._seen = threading.local()  # A new thread has no context until it selects one.
        with self.current():
            self.stream, self._side_stream = self._device.create_stream(), self._device.create_stream()
            pinned = (ctypes.c_uint8 * _STAGING_BYTES).from_address(runtime.hostAlloc(_STAGING_BYTES, 0))
        self._staging, self._threads = np.ctypeslib.as_array(pinned), pool.thread_count()
        self._main, self._side = int(self.stream.handle), int(self._side_stream.handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Have the GPU to one thread, and leave the caller's own choice of device as it was."""
        try:
            with self._lock, cupy.cuda.Device(self.index):
                self._device.set_current()
                yield
        except Exception as error:
            if isinstance(error, Error) or not _is_out_of_memory(error):
                raise
            raise Error(
                f"{self.name} has too little free memory ({error}). Close other programs that use it, "
                "or use device='cpu', which gives the same result."
            ) from None

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """For work on a caller's own stream, which need not wait for other threads."""
        with cupy.cuda.Device(self.index):
            self._device.set_current()
            self._seen.by_thread = True
            yield

    def is_selected(self) -> bool:
        """Whether this thread can do without `selected`, which takes some microseconds."""
        return hasattr(self._seen, "by_thread") and runtime.getDevice() == self.index

    def module(self, source: str) -> Module:
        if source not in self._modules:
            self._modules[source] = Module(self, source)
        return self._modules[source]

    def mapped(self, count: int, dtype: Any) -> np.ndarray:
        """Zeros on the host, which kernels reach at the same address. A few cost less so than by a copy."""
        memory = cupy.cuda.alloc_pinned_memory(max(1, count) * np.dtype(dtype).itemsize)
        array = np.frombuffer(memory, dtype, count)
        array[:] = 0
        return array

    def fill(self, pointer: int, byte: int, nbytes: int) -> None:
        if nbytes:
            runtime.memsetAsync(pointer, byte, nbytes, self._main)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """From the host or the GPU, to the GPU. A host array may change as soon as this returns."""
        if nbytes:
            runtime.memcpyAsync(to, source, nbytes, runtime.memcpyDefault, self._main)

    def download(self, array: Array, *, finished: bool = False) -> np.ndarray:
        """An array that is known to be `finished` comes while later kernels run."""
        host, stream = np.empty(array.shape, array.dtype), self._side if finished else self._main
        flat = host.reshape(-1).view(np.uint8)
        for start in range(0, flat.size, _STAGING_BYTES):
            piece = flat[start : start + _STAGING_BYTES]
            runtime.memcpyAsync(
                self._staging.ctypes.data,
                array.pointer + start,
                piece.size,
                runtime.memcpyDeviceToHost,
                stream,
            )
            runtime.streamSynchronize(stream)
            self._unstage(piece)
        return host

    def _unstage(self, piece: np.ndarray) -> None:
        """Touching fresh pages takes far longer than the transfer, so threads share it."""
        staged = self._staging[: piece.size]

        def copy(share: int) -> None:
            part = slice(share * _THREAD_BYTES, (share + 1) * _THREAD_BYTES)
            piece[part] = staged[part]

        if piece.size <= _THREAD_BYTES:
            copy(0)
        else:
            pool.for_each(copy, ceil_div(piece.size, _THREAD_BYTES), self._threads)

    def download_columns(self, array: Array, columns: slice) -> np.ndarray:
        """Some columns of an array, seen as a matrix with a row for each index of its first axis."""
        rows, size = array.shape[0], array.dtype.itemsize
        host = np.empty((rows, columns.stop - columns.start), array.dtype)
        width, source = host.shape[1] * size, array.at(columns.start)
        pitch, kind = array.nbytes // rows, runtime.memcpyDeviceToHost
        runtime.memcpy2DAsync(host.ctypes.data, width, source, pitch, width, rows, kind, self._main)
        self.synchronize()
        return host

    def synchronize(self) -> None:
        runtime.streamSynchronize(self._main)


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


class Memory:
    """A pool of one GPU's memory, which goes back to the driver when the pool and its arrays are dropped."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._pool = gpu, cupy.cuda.MemoryPool()

    @property
    def held_bytes(self) -> int:
        """In use or not."""
        return self._pool.total_bytes()

    def room_bytes(self) -> int:
        """What the card has free, and what this pool holds unused."""
        return runtime.memGetInfo()[0] + self._pool.free_bytes()

    def release(self) -> None:
        """Give back what no array uses."""
        self._gpu.synchronize()
        self._pool.free_all_blocks()

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return Array(self._pool, shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        array = self.empty(shape, dtype)
        self._gpu.fill(array.pointer, 0, array.nbytes)
        return array

    def clone(self, source: Array, shape: tuple[int, ...] | None = None) -> Array:
        """A smaller `shape` takes the first elements."""
        array = self.empty(shape or source.shape, source.dtype)
        self._gpu.copy(array.pointer, source.pointer, array.nbytes)
        return array

    def upload(self, host: np.ndarray) -> Array:
        host = np.ascontiguousarray(host)
        array = self.empty(host.shape, host.dtype)
        self._gpu.copy(array.pointer, host.ctypes.data, array.nbytes)
        return array
