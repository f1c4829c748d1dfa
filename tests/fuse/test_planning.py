"""What the planner fuses, what it keeps in memory, and what `explain` says of both."""

import tracemalloc

import numpy as np
import pytest

import bitforbit
from bitforbit import fuse
from bitforbit.fuse.plan import planner
from bitforbit.studies.fuse.programs import isoneutral, passes, shallow_water, stencil


def ocean(shape=(23, 19, 11)):
    return isoneutral.stratified_inputs(np.random.default_rng(0), shape)


def operations(explained):
    return sum(kernel.operations for kernel in explained.kernels)


def smoothing(count):
    def smooth(x):
        for _ in range(count):
            x[1:-1, 1:-1] = 0.25 * (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2])

    return smooth


def test_isoneutral_mixing_is_one_kernel_and_allocates_no_field():
    fast, fields = fuse.jit(isoneutral.mix), ocean((60, 50, 26))
    explained = fast.explain(*fields)
    assert (len(explained.kernels), explained.workspace_bytes, explained.materialised) == (1, 0, ())
    assert set(explained.kernels[0].writes) == {fields._fields[i] for i in isoneutral.UPDATED}
    fast(*fields)
    tracemalloc.start()
    fast(*fields)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < fields.K_11.nbytes / 10


@pytest.mark.parametrize("inputs", [isoneutral.random_inputs, isoneutral.stratified_inputs])
def test_isoneutral_mixing_has_the_same_bits_everywhere(everywhere, inputs):
    fast = fuse.jit(isoneutral.mix)
    everywhere(fast, *inputs(np.random.default_rng(1), (13, 12, 11)), oracle=fast.reference)


def test_with_an_exact_taper_isoneutral_mixing_has_numpys_bits(check, monkeypatch):
    def slope_and_taper(horizontal, vertical):
        slope = -horizontal / (np.minimum(0.0, vertical) - 1e-20)
        return slope, 1 / (1 + (slope / 1e-3) ** 2)

    monkeypatch.setattr(isoneutral, "slope_and_taper", slope_and_taper)
    check(isoneutral.mix, *ocean())


@pytest.mark.parametrize("program", [shallow_water, stencil])
def test_steps_have_numpys_bits(everywhere, program):
    everywhere(program.step, *program.inputs(np.random.default_rng(2), (37, 53)))


@pytest.mark.slow
def test_chained_smoothing_grows_linearly_and_reuses_its_memory(check):
    x = np.random.default_rng(3).random((40, 45))
    check(smoothing(20), x)
    short, long = (fuse.jit(smoothing(count)).explain(x) for count in (20, 200))
    assert operations(short) <= 20 * 60
    assert operations(long) <= 12 * operations(short)
    assert long.workspace_bytes <= 3 * x.nbytes


@pytest.mark.slow
def test_every_further_pass_adds_as_much_code(monkeypatch):
    monkeypatch.setattr(planner, "_TURNS", 100)  # Six passes would count as a loop.
    two, four, six = (operations(fuse.jit(passes.repeated(n)).explain(*ocean())) for n in (2, 4, 6))
    assert six - four == pytest.approx(four - two, rel=0.25)


def test_a_program_may_be_deeper_than_pythons_stack(check):
    def deep(x):
        for step in range(3000):
            x = x * 0.5 + step
        return x

    check(deep, np.arange(9.0))


def test_a_repeated_expression_is_computed_once_and_an_unused_one_never():
    def wasteful(x, y):
        np.exp(y)
        return np.tanh(x[1:]) + np.tanh(x)[1:]

    (kernel,) = fuse.jit(wasteful).explain(np.ones(100), np.ones(100)).kernels
    assert (kernel.operations, kernel.reads) == (2, ("x",))


def test_explain_counts_bytes_names_reasons_and_runs_nothing():
    def shift(x, y):
        x[1:] += x[:-1]
        return y.sum() * 2

    x, y = np.arange(1000.0), np.ones(20, np.float32)
    explained = fuse.jit(shift).explain(x, y)
    assert (x == np.arange(1000)).all()
    assert {value.reason for value in explained.materialised} == {
        "it is a reduction",
        "it is updated in place, and its old values are read at other positions",
    }
    assert "test_planning.py:" in repr(explained)
    assert "define void" in str(explained)
    assert "__global__" in str(fuse.jit(shift).explain(x, y, device="cuda"))
    assert fuse.jit(lambda a, b: a * b + 1).explain(x, x.astype("f4")).bytes_moved == 1000 * (8 + 4 + 8)


def test_a_costly_broadcast_value_is_computed_once():
    column, field = (fuse.Layout.dense(float, shape) for shape in [(2000, 1), (2000, 2000)])
    explained = fuse.jit(lambda c, x: np.sin(np.exp(c)) * x).explain(column, field)
    assert [value.shape for value in explained.materialised] == [(2000, 1)]


def test_explain_rejects_an_unknown_device():
    with pytest.raises(bitforbit.Error, match="no device 'tpu'"):
        fuse.jit(np.negative).explain(np.ones(3), device="tpu")
