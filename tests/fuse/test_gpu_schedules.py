"""A GPU's ways of saving memory traffic and launches leave every bit as it was."""

import numpy as np
import pytest
from fuse import comparing

from bitforbit import fuse
from bitforbit.fuse.codegen import cuda
from bitforbit.fuse.plan import rows
from bitforbit.fuse.plan import sweeps as passes


def normalised(x):
    gaps = x - x.mean(-1, keepdims=True)
    return gaps / np.sqrt((gaps**2).mean(-1, keepdims=True) + 1e-5)


def in_place(x):
    x -= x.max(-1, keepdims=True)


def across_rows(x):
    return x - np.roll(x.sum(1, keepdims=True), 1, 0)


def sweeps(x):
    for _ in range(7):
        x[1:-1, 1:-1] = 0.25 * (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2])


def same_bits(function, shape):
    fast = fuse.jit(function)
    comparing.check("cupy", fast, np.random.default_rng(0).standard_normal(shape), oracle=fast.reference)


@pytest.mark.parametrize(
    ("function", "shape", "launches"),
    [
        (normalised, (5, 1100), 1),
        (normalised, (3, 2048), 1),
        (in_place, (5, 1100), 1),
        (across_rows, (5, 1100), 2),
    ],
)
@pytest.mark.slow
def test_a_row_goes_through_a_reduction_and_what_follows_in_one_launch(
    emulated, monkeypatch, function, shape, launches
):
    monkeypatch.setattr(rows, "_MIN_ROWS", 2)
    same_bits(function, shape)
    assert len(emulated.launches) == launches


@pytest.mark.slow
def test_threads_that_take_several_rows_of_a_stencil(emulated, monkeypatch):
    monkeypatch.setattr(cuda, "_ENOUGH_THREADS", 256)
    same_bits(sweeps, (75, 70))
    assert any(launch.grid[0] * launch.block[0] < 75 * 70 / 4 for launch in emulated.launches)


def poisson(p, b, h=0.3):
    for _ in range(9):
        old = p.copy()
        p[1:-1, 1:-1] = (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1]) / (4 + h) - b[
            1:-1, 1:-1
        ]
        p[-1, :], p[:, 0] = p[-2, :], 0


def staggered(h, u):
    u = u[:, 1:]
    for _ in range(12):
        u = u - 0.1 * (h[:, 1:] - h[:, :-1])
        h[:, 1:-1] -= np.where(u[:, 1:] > u[:, :-1], 0.1, 0.2).astype(h.dtype) * (u[:, 1:] - u[:, :-1])
    return u


def shrinking(x, y):
    for _ in range(5):
        x = np.maximum(x[2:, :-2], x[:-2, 2:]) - (x[1:-1, 1:-1] >> 2)
    return x > y[5:-5, 5:-5], x


def jacobi(x, _):
    sweeps(x), sweeps(x), sweeps(x)


STENCILS = [(jacobi, "f8"), (poisson, "f8"), (poisson, "f4"), (staggered, "f4"), (shrinking, "i2")]


def in_passes(function, dtype, shape):
    given = list((np.random.default_rng(0).standard_normal((2, *shape)) * 50).astype(dtype))
    fast = comparing.check("cupy", function, *given)
    assert all("__shfl" in kernel.source for kernel in fast.explain(*given, device="cuda").kernels)


@pytest.mark.parametrize(("function", "dtype"), STENCILS)
@pytest.mark.parametrize("shape", [(60, 128), (53, 131)])
@pytest.mark.slow
def test_passes_that_keep_sweeps_in_registers(emulated, monkeypatch, function, dtype, shape):
    monkeypatch.setattr(passes, "MIN_POINTS", 0)
    monkeypatch.setattr(passes, "MIN_SIDE", 0)
    in_passes(function, dtype, shape)


@pytest.mark.parametrize(("function", "dtype"), STENCILS)
@pytest.mark.parametrize("shape", [(1024, 1200), (1003, 1101)])
@pytest.mark.gpu
def test_passes_at_full_size(function, dtype, shape):
    in_passes(function, dtype, shape)


@pytest.mark.parametrize("function", [normalised, in_place, across_rows, sweeps])
@pytest.mark.gpu
def test_at_full_size(function):
    same_bits(function, (1003, 1100))
