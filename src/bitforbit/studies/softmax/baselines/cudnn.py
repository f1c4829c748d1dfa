"""cuDNN's accurate softmax, from the wheel that comes with PyTorch or else from the system."""

import ctypes
import functools
from ctypes import byref, c_float, c_void_p
from typing import Any

from bitforbit.audit.gpu import toolkit
from bitforbit.studies.softmax.results import Unavailable

_LIBRARY = "libcudnn.so.9"
_NCHW, _FLOAT, _ACCURATE, _BY_INSTANCE = 0, 0, 1, 0
_ONE, _ZERO = c_float(1), c_float(0)


@functools.cache
def library() -> Any:
    found = next(toolkit.in_wheels(f"lib/{_LIBRARY}"), None)
    try:
        # The library opens its parts by name, and a wheel's folder is on no search path.
        for part in ("graph", "ops") if found else ():
            ctypes.CDLL(str(found).replace(_LIBRARY, f"libcudnn_{part}.so.9"))
        loaded = ctypes.CDLL(str(found or _LIBRARY))
    except OSError as error:
        raise Unavailable(f"cuDNN 9 does not load ({error}). It comes with PyTorch for CUDA.") from None
    loaded.cudnnGetErrorString.restype = ctypes.c_char_p
    return loaded


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} gave {library().cudnnGetErrorString(status).decode()}")


@functools.cache
def handle(index: int) -> c_void_p:
    """For the GPU that is current, whose number is `index`."""
    made = c_void_p()
    try:
        _call("cudnnCreate", byref(made))
    except RuntimeError as error:
        raise Unavailable(f"cuDNN does not start: {error}.") from None
    return made


@functools.cache
def _matrix(rows: int, columns: int) -> c_void_p:
    made = c_void_p()
    _call("cudnnCreateTensorDescriptor", byref(made))
    _call("cudnnSetTensor4dDescriptor", made, _NCHW, _FLOAT, rows, columns, 1, 1)
    return made


def softmax(index: int, shape: tuple[int, int], x: int, out: int, stream: int) -> None:
    own, matrix = handle(index), _matrix(*shape)
    _call("cudnnSetStream", own, c_void_p(stream))
    _call(
        "cudnnSoftmaxForward", own, _ACCURATE, _BY_INSTANCE,
        byref(_ONE), matrix, c_void_p(x), byref(_ZERO), matrix, c_void_p(out),
    )  # fmt: skip
