"""cuDNN's accurate softmax, from the wheel that comes with PyTorch or else from the system."""

import ctypes
import functools
from ctypes import byref, c_float, c_void_p
from typing import Any

from bitforbit.audit.gpu import toolkit
from bitforbit.studies.harness.isolation import Unavailable

_LIBRARY = "libcudnn.so.9"
_NCHW, _FLOAT, _ACCURATE, _BY_INSTANCE = 0, 0, 1, 0
_ONE, _ZERO = c_float(1), c_float(0)


@functools.cache
def library() -> Any:
    path = next(toolkit.in_wheels(f"lib/{_LIBRARY}"), None)
    try:
        # The library opens its parts by name, and a wheel's folder is on no search path.
        for part in ("graph", "ops") if path else ():
            ctypes.CDLL(str(path).replace(_LIBRARY, f"libcudnn_{part}.so.9"))
        loaded = ctypes.CDLL(str(path or _LIBRARY))
    except OSError as error:
        raise Unavailable(f"cuDNN 9 does not load ({error}). It comes with PyTorch for CUDA.") from None
    loaded.cudnnGetErrorString.restype = ctypes.c_char_p
    return loaded


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} gave {library().cudnnGetErrorString(status).decode()}")


@functools.cache
def handle(index: int) -> c_void_p:
    """cuDNN's handle for the current GPU, whose number is `index`."""
    pointer = c_void_p()
    try:
        _call("cudnnCreate", byref(pointer))
    except RuntimeError as error:
        raise Unavailable(f"cuDNN does not start: {error}.") from None
    return pointer


@functools.cache
def _matrix(rows: int, columns: int) -> c_void_p:
    pointer = c_void_p()
    _call("cudnnCreateTensorDescriptor", byref(pointer))
    _call("cudnnSetTensor4dDescriptor", pointer, _NCHW, _FLOAT, rows, columns, 1, 1)
    return pointer


def softmax(index: int, shape: tuple[int, int], x: int, out: int, stream: int) -> None:
    context, matrix = handle(index), _matrix(*shape)
    _call("cudnnSetStream", context, c_void_p(stream))
    _call(
        "cudnnSoftmaxForward", context, _ACCURATE, _BY_INSTANCE,
        byref(_ONE), matrix, c_void_p(x), byref(_ZERO), matrix, c_void_p(out),
    )  # fmt: skip
