"""CUDA C++ as a library for the host, and launches of its kernels."""

import ctypes
import functools
import math
import os
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from bitforbit.core import cache

_HERE, _BUILT = Path(__file__).parent, cache.folder().with_name("emulated")
_FLAGS = ("-std=c++17", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-builtin")
_CHECKS = ("-fsanitize=alignment,signed-integer-overflow,bounds", "-fno-threadsafe-statics")
_KERNEL = re.compile(r"__global__\b([^;{]*?\bvoid\b[^;{]*?)\b(?!__)(\w+)\s*\(")
_ATTRIBUTE = re.compile(r"__(launch_bounds|cluster_dims|maxnreg)__\s*(\((?:[^()]|\([^()]*\))*\))")
_SHARED = re.compile(r"((?:\b(?:extern|static|volatile)\s+|alignas\(\w+\)\s*)*)__shared__\b([^;]*);")
_ONE_LAUNCH = threading.Lock()


class Fault(RuntimeError):
    """What a GPU would reject, fault on or hang in."""


def _gxx(*arguments, source=None):
    if not shutil.which("g++"):
        pytest.skip("emulating CUDA kernels needs g++")
    done = subprocess.run(["g++", *arguments], input=source, text=True, capture_output=True)
    if done.returncode:
        raise Fault(f"g++ rejected the source:\n{done.stderr[:6000]}")
    return done.stdout


def _built(text, *options):
    """Linked apart, so that the sanitizer's calls reach the scheduler and not libubsan."""
    path = _BUILT / f"{cache.key(text, options)}.so"
    if not path.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILT) as folder:
            _gxx(*_FLAGS, *options, "-c", "-o", f"{folder}/o", "-xc++", "-", source=text)
            _gxx("-shared", "-Wl,-Bsymbolic", "-o", f"{folder}/so", f"{folder}/o")
            Path(folder, "so").replace(path)
    return str(path)


@functools.cache
def _scheduler():
    header, text = ((_HERE / name).read_text() for name in ("runtime.h", "runtime.cpp"))
    path = _built(text.replace('#include "runtime.h"', header), "-O2", "-U_FORTIFY_SOURCE")
    launch = ctypes.CDLL(path, os.RTLD_GLOBAL).emulation_launch
    launch.restype = ctypes.c_char_p
    launch.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_uint, ctypes.c_uint64, ctypes.c_uint]
    return launch


def _in_block(found):
    """A declaration of shared memory, as references into the running block's."""
    bare = found[2]
    while (shorter := re.sub(r"\[[^][]*\]|\([^()]*\)|<[^<>]*>", "", bare)) != bare:
        bare = shorter
    names = [re.findall(r"\w+", each)[-1] for each in bare.split(",")]
    holder, declared = f"shared_{names[0]}_", re.sub(r"\b(extern|static)\b", "", found[1]) + found[2]
    if "extern" in found[1]:
        declared, place = re.sub(r"\[\s*\]", "[1 << 18]", declared), "emulation::dynamic_shared()"
    else:
        place = f"&emulation::shared<{holder}>({holder}slot)"
    references = "".join(f" auto& {name} = (({holder}*){place})->{name};" for name in names)
    return f"struct {holder} {{ {declared}; }}; static emulation::Slot {holder}slot;{references}"


def _entry(name, attributes):
    given = dict(_ATTRIBUTE.findall(attributes))
    return f"""
extern "C" void {name}_call_(void** values) {{ emulation::call({name}, values); }}
extern "C" const int* {name}_signature_() {{ return emulation::signature({name}); }}
extern "C" const int {name}_limits_[4] = {{
    emulation::first{given.get("launch_bounds", "()")}, {given.get("cluster_dims", "()")[1:-1]} }};"""


def triple(size):
    return (*map(int, size if isinstance(size, tuple) else (size,)), 1, 1)[:3]


def _word(kind, size, value):
    """As cuda.core passes it: a Python number as 64 bits, and anything else as it is."""
    if isinstance(value, np.ndarray):
        value = value.ctypes.data
    if type(value) is int:
        if kind == "i" and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
            return (value % (1 << 64)).to_bytes(8, "little")
    elif isinstance(value, float | np.generic):
        scalar = np.asarray(value)
        if scalar.itemsize == size and (kind == "s" or (kind == "f") == (scalar.dtype.kind == "f")):
            return scalar.tobytes()
    elif ctypes.sizeof(value) == size:
        return bytes(value)
    wanted = {"i": "an integer or a pointer", "f": "a float", "s": "a structure"}[kind]
    raise Fault(f"{value!r} was passed for {wanted} of {size} bytes")


class Kernel:
    def __init__(self, library, name):
        self.name, self._call = name, getattr(library, f"{name}_call_")
        self.most_threads, *cluster = (ctypes.c_int * 4).in_dll(library, f"{name}_limits_")
        self.cluster = tuple(each or 1 for each in cluster)
        signature = getattr(library, f"{name}_signature_")
        signature.restype = ctypes.POINTER(ctypes.c_int)
        words, self.parameters = signature(), []
        while word := words[len(self.parameters)]:
            self.parameters.append((chr(word & 255), word >> 8))

    def __call__(self, grid, block, *arguments, shared_bytes=0, cluster=None, resident=2, seed=0):
        """`grid` counts blocks, of which `resident` run at once, and at least one cluster."""
        self.bound(grid, block, arguments, shared_bytes, cluster, resident)(seed)

    def bound(self, grid, block, arguments, shared_bytes, cluster, resident):
        """The launch, checked and with its arguments copied, as a function of a seed."""
        grid, block, cluster = triple(grid), triple(block), triple(cluster or self.cluster)
        if not 0 < math.prod(block) <= self.most_threads or min(grid) < 1 or max(grid[1:]) > 65535:
            raise Fault(f"{self.name} cannot be launched as {grid} blocks of {block} threads")
        if grid[0] >= 1 << 31 or any(size % part for size, part in zip(grid, cluster, strict=True)):
            raise Fault(f"{self.name}: a grid of {grid} is too large, or no multiple of {cluster}")
        if len(arguments) != len(self.parameters):
            raise Fault(f"{self.name} takes {len(self.parameters)} arguments, and got {len(arguments)}")
        words = [_word(*each, value) for each, value in zip(self.parameters, arguments, strict=True)]
        buffers = [ctypes.create_string_buffer(each, len(each) + 32) for each in words]
        sizes = (ctypes.c_uint * 9)(*grid, *block, *cluster)

        def launch(seed):
            values = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
            with _ONE_LAUNCH:
                problem = _scheduler()(
                    self._call, values, sizes, shared_bytes, resident, seed * 2654435761 + 1
                )
            if problem:
                raise Fault(f"{self.name}: {problem.decode()}")

        return launch


@functools.cache
def compiled(source, capability=90, header="", optimise="-O1"):
    """The kernels of a source by name. `header` goes between the emulator's definitions and the source."""
    whole = f'#include "device.h"\n{header}\n#line 1 "source.cu"\n{source}'
    text = _gxx(*_FLAGS, f"-D__CUDA_ARCH__={capability}0", f"-I{_HERE}", "-E", "-xc++", "-", source=whole)
    found = {name: attributes for attributes, name in _KERNEL.findall(text)}
    text = _SHARED.sub(_in_block, _ATTRIBUTE.sub("", text).replace("__global__", ""))
    text += "".join(_entry(*each) for each in found.items())
    _scheduler()
    library = ctypes.CDLL(_built(text, optimise, *_CHECKS))
    return {name: Kernel(library, name) for name in found}
