"""Cached compilation of Numba kernels with strict IEEE arithmetic."""

import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from bitforbit.core import cache
from bitforbit.core.memory import collector_paused

_OPTIONS = {"nogil": True, "fastmath": False, "error_model": "numpy"}


@functools.cache
def _source_digest(package: str) -> str:
    """A hash of all source that a package's kernels can inline: its own, `core`'s and the top level's."""
    top, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted({*top.glob("*.py"), *top.glob("core/**/*.py"), *top.glob(f"{package}/**/*.py")}):
        digest.update(file.read_bytes())
    return digest.hexdigest()


class _Cache(caching.NullCache):
    """Keeps Numba's machine code in our cache, because Numba's own misses edits in other files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _key(self, signature: Any, codegen: Any) -> str:
        function = self._function
        return cache.key(
            _source_digest(function.__module__.split(".")[1]),
            function.__module__,
            function.__qualname__,
            signature,
            codegen.magic_tuple(),
            (numba.__version__, llvmlite.__version__, np.__version__, sys.version),
            (numba.config.OPT, numba.config.BOUNDSCHECK),
        )

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # `context.refresh()` would also import all that only compiling needs.
        data = cache.load(self._key(signature, context.codegen()))
        return data and compiler.CompileResult._rebuild(context, *pickle.loads(data))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            cache.store(self._key(signature, result.codegen), serialize.dumps(result._reduce()))


def kernel(function: Callable[..., Any], variant: str = "") -> Any:
    """Compile a function that Python calls. For a closure, `variant` identifies the captured values."""
    if function.__closure__ and not variant:
        raise TypeError(f"{function.__qualname__} is a closure, so the cache needs its variant")
    function.__qualname__ += variant
    dispatcher = numba.njit(**_OPTIONS, no_cfunc_wrapper=True)(function)
    dispatcher.compile = collector_paused()(dispatcher.compile)
    if function.__module__.startswith("bitforbit."):  # The key covers no other source.
        dispatcher._cache = _Cache(function)
    return dispatcher


def routine(function: Callable[..., Any], *, inline: bool = False) -> Any:
    """Compile a function that only kernels call, and that allocates nothing.

    Reference counting is off, since threads would contend for the counts of the arrays that they share.
    """
    bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(**_OPTIONS, **bare, forceinline=inline)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a routine that is always inlined. In a call, each array costs seven words on the stack."""
    return routine(function, inline=True)
