"""NumPy's functions against NumPy, and each planner's kernels against the reference."""

import functools

import numpy as np
import pytest
from fuse import comparing
from fuse.numpy_api import cases

import bitforbit
from bitforbit import fuse
from bitforbit.fuse.plan import planner

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SLOW = pytest.mark.slow
ALL = cases.EXACT + cases.CLOSE
QUICK = [line for line in ALL if line.startswith(("x[i] +=", "long.cumsum", "A[:] = A @", "z.real ="))]


def assert_close(got, expected):
    if isinstance(expected, list):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_close(*pair)
    elif expected is not None:
        assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape)
        # The bound allows for cancellation, which is in units of the operands and not of the result.
        error = 100 * np.finfo(got.dtype).eps if got.dtype.kind in "fc" else 0
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(got), part(expected), error, error)


@pytest.mark.parametrize("line", cases.EXACT)
def test_exact_functions_have_numpys_bits(line):
    function, arguments = cases.compiled(line)
    comparing.check("reference", function, *arguments)


@pytest.mark.parametrize("line", cases.CLOSE)
def test_the_others_have_its_types_and_nearly_its_values(line):
    function, arguments = cases.compiled(line)
    got, expected = (
        comparing.outcome(f, arguments, "cpu")[:2] for f in (fuse.jit(function).reference, function)
    )
    assert_close(list(got), list(expected))


@pytest.fixture(params=[False, True], ids=["fused", "sequential"])
def either_planner(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(
            planner, "plan", functools.partial(lambda plan, graph, *_: plan(graph, True), planner.plan)
        )


def same_as_reference(device, line):
    function, arguments = cases.compiled(line)
    fast = fuse.jit(function)
    comparing.check(device, fast, *arguments, oracle=fast.reference)


@pytest.mark.parametrize("line", [line if line in QUICK else pytest.param(line, marks=SLOW) for line in ALL])
def test_the_cpu_has_the_references_bits(either_planner, line):
    same_as_reference("cpu", line)


@pytest.mark.parametrize("line", QUICK)
@SLOW
def test_emulated_cuda_has_the_references_bits(either_planner, emulated, line):
    same_as_reference("cupy", line)


@pytest.mark.parametrize("line", ALL)
@pytest.mark.gpu
def test_a_gpu_has_the_references_bits(either_planner, line):
    same_as_reference("cupy", line)


@pytest.mark.parametrize(("kind", "line"), cases.ERRORS)
@SLOW
def test_numpys_errors_are_errors_and_nothing_changes(kind, line):
    function, arguments = cases.compiled(line)
    copies = [argument.copy() for argument in arguments]
    with pytest.raises(kind):
        function(*(argument.copy() for argument in arguments))
    with pytest.raises((kind, bitforbit.Error)):
        fuse.jit(function)(*copies)
    comparing.assert_same(copies, arguments)
