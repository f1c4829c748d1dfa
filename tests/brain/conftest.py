import contextlib

import pytest
from support import emulation

from bitforbit.brain.engine import tuning

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", CUDA])
def fast(request):
    """Each device with kernels. Small tests add "emulated" with `support.circuits.also_emulated`."""
    is_emulated = request.param == "emulated"
    with emulation.gpu(multiprocessors=3) if is_emulated else contextlib.nullcontext():
        yield "cuda" if is_emulated else request.param


@pytest.fixture(params=["reference", "cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture
def tune():
    """Overrides fields of `Tuning` until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.enter_context(tuning.override(**changes))


@pytest.fixture
def ax():
    """Axes that pyplot does not know, under Matplotlib's default settings."""
    from matplotlib.figure import Figure

    return Figure().subplots()
