"""One GPU: its streams, its memory and the launching of kernels. `cuda.core` launches, CuPy holds memory."""

import contextlib
import ctypes
import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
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
# Graphs capture programmatic dependent launches from CUDA 12.3, but the driver is only sure to match NVRTC's
# major version.
_OVERLAPS_IN_GRAPHS = (13, 0)
_DEFAULT_SHARED_BYTES = 48 << 10
_STAGING_BYTES = 16 << 20
_MAX_UNBOUND = 16  # arguments of a cooperative launch that `Kernel.bound` leaves open
_JOINED_BYTES = 64 << 10  # Up to here, starting a copy costs more than making it.
_THREAD_BYTES = 2 << 20  # a huge page


def call(name: str, *arguments: Any) -> Any:
    """Call a function of the CUDA driver and check its status. Returns its one result, or a list."""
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

    def view(self, offset: int, shape: tuple[int, ...], dtype: Any) -> "Array":
        """Another array in the same memory, from a byte on."""
        view = object.__new__(Array)
        view.shape, view.dtype, view.size = shape, np.dtype(dtype), math.prod(shape)
        view._memory, view.pointer, view.nbytes = (
            self._memory,
            self.pointer + offset,
            view.size * view.dtype.itemsize,
        )
        return view


Argument = Array | int | float | np.generic | None


def _values(arguments: tuple[Argument, ...]) -> list[Any]:
    return [value.pointer if type(value) is Array else 0 if value is None else value for value in arguments]


def _packed(values: Iterable[Any]) -> bytes:
    """Eight bytes for each scalar, of which the driver reads as many as the kernel's parameter has."""
    return b"".join(
        [
            (x % 2**64).to_bytes(8, "little") if type(x) is int else np.asarray(x).tobytes().ljust(8, b"\0")
            for x in values
        ]
    )


class Kernel:
    """A compiled kernel. Python integers are passed as 64 bits, and NumPy scalars in their own type."""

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
        if cooperative:
            self._cooperative(grid, block, shared_bytes, _packed(_values(arguments)))()
        else:
            config = LaunchConfig(grid=grid, block=block, shmem_size=shared_bytes)
            launch(self._gpu.stream, config, self._kernel, *_values(arguments))

    def bound(
        self, grid: int, block: int, *first: Argument, cooperative: bool = False
    ) -> Callable[..., None]:
        """A launch with its first arguments bound. The rest are integers. The caller keeps arrays alive."""
        if cooperative:
            return self._cooperative(grid, block, 0, _packed(_values(first)))
        config = LaunchConfig(grid=grid, block=block)
        return functools.partial(launch, self._gpu.stream, config, self._kernel, *_values(first))

    def _cooperative(
        self, grid: int | tuple[int, ...], block: int, shared_bytes: int, first: bytes
    ) -> Callable[..., None]:
        """The launch calls the driver, which itself rejects too large a grid.

        `cuda.core` would first pass the CUkernel to an occupancy query, which needs driver 555.
        """
        words = ctypes.create_string_buffer(first, len(first) + 8 * _MAX_UNBOUND)
        pointers = np.arange(start := ctypes.addressof(words), start + len(words), 8, dtype=np.int64)
        shape = *(*(grid if isinstance(grid, tuple) else (grid,)), 1, 1)[:3], block, 1, 1, shared_bytes
        arguments = self._kernel.handle, *shape, self._gpu.stream.handle, pointers.ctypes.data

        def run(*rest: int, _kept: Any = pointers) -> None:
            struct.pack_into(f"{len(rest)}q", words, len(first), *rest)
            call("cuLaunchCooperativeKernel", *arguments)

        return run

    def on_stream(self, grid: int, block: int, cluster: int = 1, early: bool = False) -> Callable[..., None]:
        """A function that launches on a caller's stream. It takes the stream's handle, then the arguments.

        `grid` counts clusters. `early` asks for a programmatic dependent launch where the GPU `overlaps`:
        the kernel may begin before its predecessor has ended, and must wait for it, as in overlap.cuh.
        """
        options: dict[str, Any] = {"cluster": cluster} if cluster > 1 else {}
        options |= {"programmatic_stream_serialization": True} if early and self._gpu.overlaps else {}
        config, kernel = LaunchConfig(grid=grid, block=block, **options), self._kernel
        return lambda stream, *arguments: launch(_foreign_stream(stream), config, kernel, *arguments)

    def allow_cluster(self, cluster: int, block: int) -> bool:
        """Enable clusters beyond the portable size of eight blocks. Returns whether one of them fits."""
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
    """The kernels of one CUDA source, as attributes."""

    def __init__(self, gpu: "Gpu", source: str) -> None:
        self._gpu, self._code = gpu, ObjectCode.from_cubin(nvrtc.cubin(source, gpu.capability))

    def __getattr__(self, name: str) -> Kernel:
        """A kernel, by its `extern "C"` name."""
        if name.startswith("_"):
            raise AttributeError(name)
        kernel = vars(self)[name] = Kernel(self._gpu, self._code, name)
        return kernel


def _is_out_of_memory(error: Exception) -> bool:
    """Contexts and code need memory too, and each library has its own exception for a failed allocation."""
    names = "CUDA_ERROR_OUT_OF_MEMORY", "cudaErrorMemoryAllocation"
    return isinstance(error, cupy.cuda.memory.OutOfMemoryError) or any(name in str(error) for name in names)


class Gpu:
    """One GPU. All work is on one stream, so freed memory can be reused before its last kernel has run."""

    def __init__(self, index: int) -> None:
        card = runtime.getDeviceProperties(index)
        self.index, self.name = index, card["name"].decode()
        self.capability: int = 10 * card["major"] + card["minor"]
        self.multiprocessors: int = card["multiProcessorCount"]
        self.shared_bytes: int = card["sharedMemPerBlockOptin"] or _DEFAULT_SHARED_BYTES
        self.overlaps = self.capability >= HOPPER and nvrtc.version() >= _OVERLAPS_IN_GRAPHS
        self._device, self._lock = Device(index), threading.RLock()
        self._modules: dict[str, Module] = {}
        self._thread_state = threading.local()  # A new thread has no context until it selects one.
        with self.current():
            self.stream, self._side_stream = self._device.create_stream(), self._device.create_stream()
            pinned = (ctypes.c_uint8 * _STAGING_BYTES).from_address(runtime.hostAlloc(_STAGING_BYTES, 0))
        self._staging, self._threads = np.ctypeslib.as_array(pinned), pool.thread_count()
        self._main, self._side = int(self.stream.handle), int(self._side_stream.handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Select the GPU and lock it for this thread. The caller's current device is restored afterwards."""
        try:
            with self._lock, cupy.cuda.Device(self.index):
                self._device.set_current()
                self._thread_state.has_context = True
                yield
        except Exception as error:
            if isinstance(error, Error) or not _is_out_of_memory(error):
                raise
            raise Error(
                f"{self.name} has too little free memory ({error}). Close other programs that use it, "
                "or use device='cpu', which gives the same result."
            ) from None

    def held(self) -> contextlib.AbstractContextManager[object]:
        """`current` for calls of some microseconds, which is only the lock if the GPU is selected already."""
        return self._lock if self.is_selected() else self.current()

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Select the GPU without locking it, for work on a caller's own stream."""
        with cupy.cuda.Device(self.index):
            self._device.set_current()
            self._thread_state.has_context = True
            yield

    def is_selected(self) -> bool:
        """Whether this thread can do without `selected`, which takes some microseconds."""
        return hasattr(self._thread_state, "has_context") and runtime.getDevice() == self.index

    def module(self, source: str) -> Module:
        if source not in self._modules:
            self._modules[source] = Module(self, source)
        return self._modules[source]

    def mapped(self, count: int, dtype: Any) -> np.ndarray:
        """Zeroed pinned host memory that kernels access directly. For a few values that beats a copy."""
        memory = cupy.cuda.alloc_pinned_memory(max(1, count) * np.dtype(dtype).itemsize)
        array = np.frombuffer(memory, dtype, count)
        array[:] = 0
        return array

    def fill(self, pointer: int, byte: int, nbytes: int) -> None:
        if nbytes:
            runtime.memsetAsync(pointer, byte, nbytes, self._main)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Copy from the host or the GPU to the GPU. A host array may be changed once this returns."""
        if nbytes:
            runtime.memcpyAsync(to, source, nbytes, runtime.memcpyDefault, self._main)

    def download(self, array: Array, *, finished: bool = False) -> np.ndarray:
        """Copy an array to the host. A `finished` one, which no kernel writes, does not wait for kernels."""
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
        """Copy out of the staging buffer on several threads, as page faults cost more than the transfer."""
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
        """The size of the pool, in use or not."""
        return self._pool.total_bytes()

    def room_bytes(self) -> int:
        """The memory available: what the GPU has free, plus the pool's unused blocks."""
        return runtime.memGetInfo()[0] + self._pool.free_bytes()

    def release(self) -> None:
        """Return the pool's unused blocks to the driver."""
        self._gpu.synchronize()
        self._pool.free_all_blocks()

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        return Array(self._pool, shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        array = self.empty(shape, dtype)
        self._gpu.fill(array.pointer, 0, array.nbytes)
        return array

    def clone(self, source: Array, shape: tuple[int, ...] | None = None) -> Array:
        """Copy an array, or with a smaller `shape` its first elements."""
        array = self.empty(shape or source.shape, source.dtype)
        self._gpu.copy(array.pointer, source.pointer, array.nbytes)
        return array

    def upload(self, host: np.ndarray) -> Array:
        host = np.ascontiguousarray(host)
        array = self.empty(host.shape, host.dtype)
        self._gpu.copy(array.pointer, host.ctypes.data, array.nbytes)
        return array

    def upload_all(self, *hosts: np.ndarray) -> list[Array]:
        """Small arrays travel together."""
        if sum(host.nbytes for host in hosts) > _JOINED_BYTES:
            return [self.upload(host) for host in hosts]
        parts = [host.tobytes().ljust(-(-host.nbytes // 16) * 16, b"\0") for host in hosts]
        whole, offsets = (
            self.upload(np.frombuffer(b"".join(parts), np.uint8)),
            itertools.accumulate(map(len, parts), initial=0),
        )
        return [
            whole.view(offset, host.shape, host.dtype) for offset, host in zip(offsets, hosts, strict=False)
        ]
