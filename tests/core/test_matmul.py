import contextlib
import importlib
import itertools
from fractions import Fraction

import numpy as np
import pytest
from support import emulation

from bitforbit.core import llvm
from bitforbit.core.arrays import NUMPY
from bitforbit.core.lanes import halves
from bitforbit.core.matmul import cpu, cpu_kernels, golden, reference
from bitforbit.core.matmul.arrays import matmul

slow, gpu = pytest.mark.slow, pytest.mark.gpu
FLOATS = [np.float32, np.float64]
# m, k and n, which between them reach each kernel, with ragged edges and each level of the sum.
SIZES = [
    (3, 3, 3),
    (5, 0, 40),
    (0, 4, 3),
    (40, 1, 50),
    (1, 301, 70),
    (150, 259, 1),
    (1, 2500, 1),
    (9, 140, 135),
    (37, 150, 61),
    (200, 9, 330),
    (2, 16_700, 2),
    (1, 16_390, 35),
]
VIEWS = [
    lambda x, put: put(x),
    lambda x, put: put(x.swapaxes(-1, -2).copy()).swapaxes(-1, -2),
    lambda x, put: put(np.repeat(x, 2, -1)[..., ::-1, :].copy())[..., ::-1, 1::2],
]


def values(shape, dtype, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtype is np.bool_:
        return rng.random(shape) < 0.1
    if np.dtype(dtype).kind != "f":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-8, 8, shape)).astype(dtype)


def same(got, want):
    got = got.get() if hasattr(got, "get") else got
    return got.shape == want.shape and got.dtype == want.dtype and got.tobytes() == want.tobytes()


@contextlib.contextmanager
def placed(device):
    """A function that copies an array to the device."""
    with emulation.gpu(multiprocessors=2) if device == "emulated" else contextlib.nullcontext():
        yield np.array if device == "cpu" else importlib.import_module("cupy").asarray


@pytest.fixture(params=["cpu", pytest.param("emulated", marks=slow), pytest.param("cuda", marks=gpu)])
def put(request):
    with placed(request.param) as function:
        yield function


def test_the_reference_rounds_once_for_each_term_in_chains_of_128():
    def chains(terms):
        sums = []
        for start in range(0, len(terms), 128):
            total = 0.0
            for term in terms[start : start + 128]:
                total = float(Fraction(total) + term)
            sums.append(Fraction(total))
        return sums if len(sums) == 1 else chains(sums)

    for k in 5, 129, 16_384, 16_600:
        a, b = values((1, k), np.float64), values((k, 1), np.float64)
        (exact,) = chains([Fraction(x) * Fraction(y) for x, y in zip(a.flat, b.flat, strict=True)])
        assert reference.matmul(a, b).item() == exact


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.slow
def test_every_size_and_layout_has_the_references_bits(put, dtype):
    for m, k, n in SIZES:
        a, b = values((m, k), dtype), values((k, n), dtype, 1)
        want = reference.matmul(a, b)
        assert (abs(want - a.astype(float) @ b) <= 20 * np.finfo(dtype).eps * (abs(a) @ abs(b))).all()
        for left, right in itertools.product(VIEWS, repeat=2):
            assert same(matmul(left(a, put), right(b, put)), want), (m, k, n)


def test_batches_broadcast_and_change_no_bit(put):
    for left, right in [
        ((3, 20, 130), (130, 9)),
        ((20, 130), (3, 130, 1)),
        ((2, 1, 9, 130), (3, 130, 40)),
        ((7, 1, 600), (7, 600, 1)),
        ((2, 1, 16_400), (2, 16_400, 3)),
        ((2, 1, 2, 1, 2, 1, 3, 5), (3, 1, 2, 1, 2, 5, 4)),
    ]:
        a, b = values(left, np.float32), values(right, np.float32)
        got = matmul(put(a), put(b))
        assert same(got, reference.matmul(a, b)), (left, right)
        first = tuple(x[(0,) * (x.ndim - 2)] for x in (a, b))
        assert same(got[(0,) * (got.ndim - 2)][:1], matmul(first[0][:1], first[1]))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int32, np.int64])
def test_integers_wrap_as_numpys_do(put, dtype):
    for m, k, n in (7, 30, 9), (1, 16_400, 2):
        a, b = values((m, k), dtype), values((k, n), dtype, 1)
        assert same(matmul(put(a), put(b)), a @ b)


def test_appended_zeros_change_nothing_not_even_the_sign_of_zero(put):
    for m, n in (1, 1), (1, 40), (40, 1), (20, 40):
        for a, b in [
            (values((m, 100), np.float32), values((100, n), np.float32)),
            (np.full((m, 128), 1e-30, np.float32), np.full((128, n), -1e-30, np.float32)),
            (np.full((m, 1), -1, np.float32), np.zeros((1, n), np.float32)),
        ]:
            want = reference.matmul(a, b)
            assert not np.signbit(want[want == 0]).any()
            for more, zero in (0, 0.0), (3, -0.0), (600, 0.0):
                longer = np.pad(a, [(0, 0), (0, more)], constant_values=zero), np.pad(b, [(0, more), (0, 0)])
                assert same(matmul(*map(put, longer)), want)


def test_a_nan_or_an_infinity_reaches_only_its_own_row_and_column(put):
    a, b = values((21, 131), np.float32), values((131, 35), np.float32)
    a[20, 130], b[130, 34], b[0, 0] = np.inf, np.nan, -np.inf
    for rows in a, a[20:]:
        got = matmul(put(rows), put(b))
        np.testing.assert_array_equal(getattr(got, "get", got.copy)(), reference.matmul(rows, b))


def test_threads_and_the_results_layout_change_nothing(monkeypatch):
    monkeypatch.setattr(cpu, "_THREAD_WORK", 1000)
    for (m, k, n), view, threads in itertools.product(SIZES[3:], VIEWS, (1, 5)):
        a, b = values((m, k), np.float32), values((k, n), np.float32)
        whole = []
        out = view(np.full((m, n), np.nan, np.float32), lambda x, whole=whole: whole.append(x) or x)
        product = cpu.Product(*map(NUMPY.layout, (out, a, b)), threads)
        workspace = np.full(product.workspace_bytes + 64, 255, np.uint8)
        product(*map(NUMPY.address, (out, a, b, workspace)))
        assert same(out, matmul(a, b, 1))
        assert np.isfinite(whole[0]).sum() == out.size and (workspace[-64:] == 255).all()


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_get_equal_shares_of_a_vector_times_a_matrix(monkeypatch, threads):
    monkeypatch.setattr(cpu, "_THREAD_WORK", 1000)
    a, b, out = values((1, 9), np.float32), values((9, 9001), np.float32), np.empty((1, 9001), np.float32)
    product = cpu.Product(*map(NUMPY.layout, (out, a, b)), threads)
    workspace = np.empty(product.workspace_bytes, np.uint8)
    product(*map(NUMPY.address, (out, a, b, workspace)))
    assert product.stages[0].units % threads == 0 and same(out, reference.matmul(a, b))


def test_rows_a_whole_number_of_pages_apart_change_nothing():
    pages = values((19, 17 * 1024), np.float32)
    for k in 1024, 1300, 16_384 + 5:
        a, b = pages[:, :k], values((k, 2), np.float32)[:, :1]
        assert same(matmul(a, b), reference.matmul(a, b))


def test_nothing_is_read_past_an_operands_end():
    """The emulator's arrays end at a page that faults."""
    for (m, k, n), *views in itertools.product(
        [(4, 131, 52), (1, 132, 37), (1, 1100, 1)], VIEWS[:2], VIEWS[:2]
    ):
        a, b = values((m, k), np.float64), values((k, n), np.float64)
        guarded = [
            view(x, lambda x: emulation.memory.asarray(x).host) for view, x in zip(views, (a, b), strict=True)
        ]
        assert same(matmul(*guarded), matmul(a, b))


@slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_width_of_vectors_changes_nothing(monkeypatch, dtype):
    width = 96 - llvm.vector_bytes()
    monkeypatch.setattr(llvm, "vector_bytes", lambda: width)
    test_every_size_and_layout_has_the_references_bits(np.array, dtype)


def test_a_new_shape_compiles_nothing(monkeypatch):
    matmul(values((30, 30), np.float32), values((30, 30), np.float32))
    monkeypatch.delattr(cpu_kernels, "source")
    a, b = values((2, 41, 217), np.float32), values((2, 217, 33), np.float32)
    assert same(matmul(a, b), reference.matmul(a, b))


@slow
@pytest.mark.parametrize("half", halves.TYPES, ids=str)
def test_a_half_type_is_widened_as_it_is_read(half, put):
    for m, k, n in (3, 3, 3), (1, 301, 70), (150, 259, 1), (9, 140, 135), (200, 37, 5), (1, 16_390, 35):
        a, b = values((m, k), np.float32), values((k, n), np.float32, 1)
        b[::7] *= 2.0**-12  # float16's subnormals
        want = reference.matmul(a, b.astype(half).astype(np.float32))
        for view in VIEWS:
            assert same(matmul(put(a), view(b.astype(half), put)), want), (m, k, n)


@pytest.mark.parametrize("device", ["reference", "cpu", pytest.param("cuda", marks=gpu)])
def test_the_golden_digests(device):
    assert set(golden.check(device).values()) == {True}


@slow
def test_long_work_is_cut_into_launches(monkeypatch):
    a, b = values((300, 40), np.float32), values((40, 260), np.float32)
    with emulation.gpu(multiprocessors=2) as card:
        monkeypatch.setitem(importlib.import_module("bitforbit.core.matmul.cuda")._TILED_WORK, 4, 1)
        put = importlib.import_module("cupy").asarray
        assert same(matmul(put(a), put(b)), matmul(a, b))
    assert [launch.grid[0] for launch in card.launches] == [2] * 12 + [1]  # 5 x 5 tiles of 64 x 64


@gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_large_products_on_a_gpu_have_the_cpus_bits(dtype):
    with placed("cuda") as put:
        for m, k, n in (
            (1700, 520, 1500),
            (3000, 3001, 1),
            (16, 768, 9000),
            (1, 3_000_000, 1),
            (70, 40_000, 70),
        ):
            a, b = values((m, k), dtype), values((k, n), dtype, 1)
            for view in VIEWS[:2]:
                assert same(matmul(view(a, put), view(b, put)), matmul(a, b)), (m, k, n)


@slow
@pytest.mark.parametrize("capability", [75, 89, 90])
def test_the_gpus_kernels_compile(capability):
    nvrtc = pytest.importorskip("bitforbit.core.nvrtc")
    from bitforbit.core.matmul import cuda_kernels, steps

    for dtype, (m, k, n) in (np.float32, (999, 99, 999)), (np.float64, (999, 99, 1)), (np.int8, (9, 9, 9)):
        (step,), _ = steps.plan(*(NUMPY.layout(np.empty(shape, dtype)) for shape in ((m, n), (m, k), (k, n))))
        source = cuda_kernels.source(*cuda_kernels.choose(step, np.dtype(dtype), 8), np.dtype(dtype))
        assert nvrtc.cubin(source, capability).startswith(b"\x7fELF")
