"""C++ symbols as their authors wrote them."""

import ctypes
import functools
from typing import Any


@functools.cache
def _runtime() -> Any:
    try:
        runtime = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    runtime.free.argtypes, runtime.free.restype = [ctypes.c_void_p], None
    return runtime


def demangled(symbol: str) -> str:
    """The symbol itself if it is not mangled, or if there is no C++ runtime to ask."""
    # Without the prefix, a kernel named `f` would be read as the type `float`.
    if not symbol.startswith("_Z") or (runtime := _runtime()) is None:
        return symbol
    text = runtime.__cxa_demangle(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))
    if not text:
        return symbol
    name = ctypes.string_at(text).decode(errors="replace")
    runtime.free(text)
    return name
