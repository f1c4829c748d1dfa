"""The calls in which NumPy reads what it has just written, against NumPy."""

import itertools

import numpy as np
import pytest
from fuse import comparing
from fuse.numpy_api import cases

from bitforbit import Error, fuse

IN_NUMPYS_ORDER = [
    "np.fill_diagonal(Z, Z.diagonal()[::-1])",
    "np.fill_diagonal(a=A, val=A[::-1, 1])",
    "x[::2] = x[:6]",
    "Q[0, :, 4] = Q[0, 1]",
    "np.copyto(x[1::2], x[1:7])",
    "m[1:][m[:-1]] = True",
    "np.concatenate([x[3:], x[:3]], out=x)",
    "np.stack([A[1], A[0]], 0, A[:2])",
    "np.ptp(A, 0, out=A[1])",
    "np.arange(9).take(i[:-1], out=i[1:], mode='wrap')",
    "np.choose(u[:-1], [1, 2, 0], out=u[1:], mode='wrap')",
]
FUSED = [
    "A[:2] = A[1], A[0]",
    "T[:2, :2] = [[T[1, 1], T[0, 0]], (T[0, 1], T[0, 0] * 2)]",
    "T[:, :2] = [T[1, 0], T[0, 0]]",
    "x[:6] = x[::2]",
    "Q[0, :, 2] = Q[0, 2]",
    "np.fill_diagonal(A, A[0])",
    "m[m] = False",
    "np.concatenate([x[1:], y[:1]], out=x)",
]


@pytest.mark.parametrize("line", IN_NUMPYS_ORDER + FUSED)
@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_the_result_is_numpys(device, line):
    function, arguments = cases.compiled(line)
    comparing.check(device, function, *arguments)


@pytest.mark.parametrize("line", FUSED)
@pytest.mark.slow
def test_a_harmless_overlap_needs_no_cut(line):
    function, arguments = cases.compiled(line)
    assert not fuse.jit(function).explain(*(argument.copy() for argument in arguments)).cuts


@pytest.mark.slow
def test_arguments_may_overlap_with_any_strides():
    def assign(target, source):
        target[:] = source

    x = np.arange(12.0)
    views = [x[start::step][:4][::sign] for start in range(3) for step in (1, 2, 3) for sign in (1, -1)]
    for pair in itertools.product(views, views):
        comparing.check("reference", assign, *pair)


@pytest.mark.slow
def test_tensors_are_refused_and_stay_as_they_were():
    torch = pytest.importorskip("torch")
    function, x = cases.compiled("x[::2] = x[:6]")[0], torch.arange(12.0)
    with pytest.raises(Error, match="Read from a copy"):
        fuse.jit(function)(x)
    assert x.tolist() == list(range(12))
