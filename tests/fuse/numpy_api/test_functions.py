"""NumPy's functions against NumPy, and each planner's kernels against the reference."""

import numpy as np
import pytest
from fuse import comparing
from fuse.numpy_api import cases

import bitforbit
from bitforbit import fuse
from bitforbit.fuse.codegen import cuda_routine
from bitforbit.fuse.plan import planner

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SLOW = pytest.mark.slow
ALL = cases.EXACT + cases.CLOSE
QUICK = [line for line in ALL if line.startswith(("x[i] +=", "long.cumsum", "A[:] = A @", "z.real ="))]


def tiered(lines, quick):
    return [line if line in quick else pytest.param(line, marks=SLOW) for line in lines]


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


@pytest.mark.parametrize("line", [*tiered(cases.EXACT, cases.EXACT[::5]), *cases.SPELLINGS])
def test_exact_functions_have_numpys_bits(line):
    function, arguments = cases.compiled(line)
    comparing.check("reference", function, *arguments)


@pytest.mark.parametrize("line", tiered(cases.CLOSE, cases.CLOSE[:5]))
def test_the_others_have_its_types_and_nearly_its_values(line):
    function, arguments = cases.compiled(line)
    got, expected = (
        comparing.outcome(f, arguments, "cpu")[:2] for f in (fuse.jit(function).reference, function)
    )
    assert_close(list(got), list(expected))


def same_as_reference(device, line):
    function, arguments = cases.compiled(line)
    fast = fuse.jit(function)
    comparing.check(device, fast, *arguments, oracle=fast.reference)


@pytest.mark.parametrize("line", tiered(ALL, QUICK))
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


@pytest.mark.parametrize("capability", [75, 89, 90])
@SLOW
def test_each_kind_of_routine_compiles_for_a_gpu(monkeypatch, capability):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    routines, plan = set(), planner.plan

    def noted(graph, *_):
        made = plan(graph, True)
        routines.update(step.routine for step in made.steps if hasattr(step, "routine"))
        return made

    monkeypatch.setattr(planner, "plan", noted)
    function, arguments = cases.compiled(
        "np.add.at(h, u, h[:3]); x[:] = n.cumsum(1, 'i1')[0] * m.cumsum() + long.sum()"
    )
    fuse.jit(function)(*(argument.copy() for argument in arguments))
    assert {routine.mode for routine in routines} == {"map", "fold", "scan", "scatter"}
    for routine in routines:
        assert nvrtc.cubin(cuda_routine.source(routine), capability).startswith(b"\x7fELF")


@SLOW
def test_factorisations_of_larger_matrices_leave_small_residuals():
    a, b = np.random.default_rng(1).standard_normal((2, 150, 150))
    a[0, 0] = 0  # It needs a pivot.
    factor, solution = fuse.jit(lambda a, b: (np.linalg.cholesky(a @ a.T), np.linalg.solve(a, b)))(a, b)
    assert np.array_equal(factor, np.tril(factor))
    np.testing.assert_allclose(factor @ factor.T, a @ a.T, atol=1e-12)
    assert abs(a @ solution - b).max() <= 10 * abs(a @ np.linalg.solve(a, b) - b).max()


@pytest.mark.parametrize(
    "line", ["np.searchsorted(x, y)", "np.interp(t, x, y)", "np.maximum(z, w)", "z.prod()"]
)
@SLOW
def test_what_has_no_defined_answer_is_refused(line):
    function, arguments = cases.compiled(line)
    with pytest.raises((ValueError, bitforbit.Error), match=r"increasing order|complex numbers"):
        fuse.jit(function)(*arguments)


@SLOW
def test_complex_tensors_go_in_and_come_out():
    torch = pytest.importorskip("torch")
    z, fast = torch.from_numpy(cases.ARRAYS["Z"].copy()), fuse.jit(lambda z: (z + 1j, z.imag[1:]))
    shifted, part = fast(z)
    assert torch.equal(shifted, z + 1j) and torch.equal(part, z.imag[1:])
    with pytest.raises(bitforbit.Error, match="no plain array"):
        fast(z.conj())
