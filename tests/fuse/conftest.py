import functools

import pytest
from fuse import comparing
from support import emulation

from bitforbit.fuse.plan import planner

GPU = pytest.param("cupy", marks=pytest.mark.gpu)

# As poor as the hardware's may be: it sees 20 bits of the divisor, and gives 20.
ROUGH_RECIPROCAL = """
static double upper_half(double x) { return __longlong_as_double(__double_as_longlong(x) >> 32 << 32); }
static double rough_reciprocal(double b) { return upper_half(1 / upper_half(b)); }
"""


@pytest.fixture
def emulated():
    """A card beneath the emulated CuPy, which runs the CUDA source on the host."""
    with emulation.gpu(header=ROUGH_RECIPROCAL, optimise="-O0") as card:
        yield card


def _checker(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return functools.partial(comparing.check, "cupy" if request.param == "emulated" else request.param)


@pytest.fixture(params=["cpu", GPU])
def check(request):
    """For what the front end decides, which is the same on every device."""
    return _checker(request)


@pytest.fixture(params=["reference", "cpu", pytest.param("emulated", marks=pytest.mark.slow), GPU])
def everywhere(request):
    return _checker(request)


@pytest.fixture(params=["fused", "sequential"])
def either_planner(request, monkeypatch):
    plan = planner.plan
    monkeypatch.setattr(planner, "plan", lambda graph, *_: plan(graph, request.param == "sequential"))
