"""Device memory, and the few parts of CuPy that hold it."""

import contextlib
import ctypes
import math
import mmap
import types

import numpy as np

_PAGE = mmap.PAGESIZE


class Allocation:
    """Poisoned, aligned to 16 bytes, and followed by a page that faults."""

    device_id = 0

    def __init__(self, nbytes):
        padded = -(-nbytes // 16) * 16
        inner = -(-padded // _PAGE) * _PAGE
        whole = np.frombuffer(mmap.mmap(-1, inner + 2 * _PAGE), np.uint8)
        whole[_PAGE:-_PAGE] = 0xFF
        for guard in whole[:_PAGE], whole[-_PAGE:]:
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(_PAGE), 0)
        self.bytes, self.offset = whole, _PAGE + inner - padded
        self.ptr = whole.ctypes.data + self.offset

    def __add__(self, offset):
        moved = object.__new__(Allocation)
        moved.bytes, moved.offset, moved.ptr = self.bytes, self.offset + offset, self.ptr + offset
        return moved


class Array:
    """Passes for `cupy.ndarray`. It has views and copies, and no arithmetic. `host` is the same memory."""

    device = types.SimpleNamespace(id=0)

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        shape = shape if isinstance(shape, tuple | list) else (shape,)
        self.data = memptr or Allocation(math.prod(shape) * np.dtype(dtype).itemsize)
        self.host = np.ndarray(shape, dtype, self.data.bytes, self.data.offset, strides)

    def __getattr__(self, name):
        if name in ("dtype", "shape", "strides", "ndim", "size", "nbytes", "itemsize", "flags"):
            return getattr(self.host, name)
        if name in ("reshape", "transpose", "swapaxes", "view"):
            return lambda *arguments: self._seen(getattr(self.host, name)(*arguments))
        raise AttributeError(name)

    def _seen(self, host):
        if not np.may_share_memory(host, self.data.bytes):
            return asarray(host)
        return Array(host.shape, host.dtype, self.data + (host.ctypes.data - self.data.ptr), host.strides)

    def __getitem__(self, index):
        return self._seen(np.asarray(self.host[index]))

    def __setitem__(self, index, value):
        self.host[index] = value.host if isinstance(value, Array) else value

    def __len__(self):
        return len(self.host)

    @property
    def T(self):
        return self.transpose()

    def get(self, order="C"):
        return self.host.copy()

    def copy(self):
        return asarray(self.host)


def asarray(host, dtype=None):
    if isinstance(host, Array):
        return host
    host = np.asarray(host, dtype)
    array = Array(host.shape, host.dtype)
    array.host[...] = host
    return array


class _Pool:
    def __init__(self):
        self._total = 0

    def malloc(self, nbytes):
        self._total += nbytes
        return Allocation(nbytes)

    def total_bytes(self):
        return self._total

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass


class _Device(contextlib.nullcontext):
    def use(self):
        pass


def cupy(runtime):
    """The modules `cupy` and `cupy.cuda`."""
    top, cuda, current = (
        types.ModuleType("cupy"),
        types.ModuleType("cupy.cuda"),
        [types.SimpleNamespace(ptr=0)],
    )

    class Stream:
        def __init__(self, non_blocking=False):
            self.ptr = id(self)

        def __enter__(self):
            current.append(self)
            return self

        def __exit__(self, *_):
            current.pop()

    vars(top).update(
        cuda=cuda, ndarray=Array, asarray=asarray, array=asarray, empty=Array, __version__="emulated"
    )
    vars(cuda).update(
        runtime=runtime,
        alloc=Allocation,
        alloc_pinned_memory=bytearray,
        MemoryPool=_Pool,
        Device=_Device,
        Stream=Stream,
        get_current_stream=lambda index=0: current[-1],
        set_allocator=lambda allocator: None,
        memory=types.SimpleNamespace(OutOfMemoryError=MemoryError),
    )
    return top, cuda
