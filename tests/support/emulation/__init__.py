"""Runs real CUDA C++ on the host, with a fiber for each thread. Without g++, tests that use it are skipped.

One kernel, on NumPy arrays:

    kernels = emulation.compiled(source)
    kernels["add"](grid, block, x, out, np.float32(2), shared_bytes=0, cluster=None, resident=2, seed=0)

The product's own launching code, `core.cuda` included:

    with emulation.gpu(capability=90, multiprocessors=8) as card:
        import cupy  # a mock, whose arrays have views and copies but no arithmetic
        out = softmax(cupy.asarray(x)).get()
        card.launches[-1].cluster

Inside it `cuda:0` exists, and CuPy, `cuda.core` and some of the driver are mocks (card.py, memory.py).
Modules that import `core.cuda` are loaded afresh, and forgotten afterwards: import them inside, and clear any
cache elsewhere that holds on to them.

A `Fault` is raised for a deadlock, a misaligned vector, an access past an allocation or a fixed array, signed
overflow, an argument of the wrong type, or a launch that a GPU would reject. Fresh shared and device memory
hold NaN. Threads and blocks run in a seeded, shuffled order, so a missing barrier gives wrong results.

A source must keep to these rules. device.h lists the intrinsics.
- Inline PTX sits in small functions under `#ifdef __CUDACC_RTC__`, which is not defined here. Their C++ forms
  go in the `#else`, or in `header=`. `__CUDA_ARCH__` is defined, and so is `__EMULATED__`.
- `__shared__` is declared inside functions, and kernels are no templates and outside namespaces.
- A spin-wait calls `__nanosleep`, `__threadfence` or an atomic, which is where threads take turns.

It cannot show a missing fence, since memory is sequentially consistent here, nor the last bits of the GPU's
approximate functions, nor speed.
"""

import contextlib
import sys
import types

import pytest
from support.emulation.card import Card
from support.emulation.compiling import Fault, compiled

__all__ = ["Card", "Fault", "compiled", "gpu"]


def _forget_launchers():
    """Unloads `core.cuda` and the product's modules that hold it, and returns them."""
    ours = {name: each for name, each in sys.modules.items() if name.startswith("bitforbit.")}
    found, more = {}, {"bitforbit.core.cuda"} & ours.keys()
    while more:
        found |= {name: sys.modules.pop(name) for name in more}
        for name in more:
            parent, _, child = name.rpartition(".")
            vars(ours[parent]).pop(child, None)
        more = {
            name
            for name, module in ours.items()
            if name not in found and any(_home(value) in found for value in vars(module).values())
        }
    return found


def _home(value):
    if isinstance(value, types.ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, type | types.FunctionType) else None


@contextlib.contextmanager
def gpu(**options):
    """Takes the options of `Card`, and gives the card."""
    real, card = _forget_launchers(), Card(**options)
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            card.install(monkeypatch)
            yield card
    finally:
        _forget_launchers()
        sys.modules.update(real)
        for name, module in real.items():
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, module)
