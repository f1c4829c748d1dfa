"""A GPU kernel may do its float64 divisions without branches. They must still be IEEE's."""

import itertools

import numpy as np
import pytest
from fuse import comparing
from fuse.conftest import ROUGH_RECIPROCAL
from support import emulation

from bitforbit import fuse
from bitforbit.fuse.codegen import cuda
from bitforbit.fuse.plan import loop_order

CONSTANTS = [0.001, -3.0, 2 - 2.0**-52, 1 + 2.0**-52, 1e-250, 7e200]


def divisions(a, b):
    return a / b, 1 / b, b / a, *(a / constant for constant in CONSTANTS)


def nearly_ties(count):
    """Quotients within 2^-104 of the middle between two floats: b m = a 2^54 + k, for an odd m."""
    rng, found = np.random.default_rng(0), []
    while len(found) < count:
        # Half the divisors lie just under 2, where a reciprocal is hardest to round.
        b = (int(rng.integers(2**52, 2**53)) if len(found) % 2 else 2**53 - int(rng.integers(1, 999))) | 1
        k = int(rng.choice([-3, -1, 1, 3]))
        m = k * pow(b, -1, 2**54) % 2**54
        found += [((b * m - k) >> 54, b)] if m >= 2**53 else []
    return np.array(found, np.float64).T * 2.0 ** rng.integers(-80, 80, (2, count))


def test_the_method_is_in_use():
    x = np.ones(4)
    assert "slow_path(" in fuse.jit(divisions).explain(x, x + 1, device="cuda").kernels[0].source


def test_quotients_that_are_nearly_ties(everywhere):
    everywhere(lambda a, b: (a / b, 1 / b, *(a / (b * 2.0**n) for n in range(1, 8))), *nearly_ties(20_000))
    everywhere(divisions, *nearly_ties(1000))


def test_the_ends_of_the_range(everywhere):
    sizes = [0, 5e-324, 3e-310, np.inf, np.nan, np.finfo(float).max, 2 - 2.0**-52]
    sizes += [2.0**n * f for n in (-1022, -970, -901, -600, -300, 0, 300, 600, 1016) for f in (0.9, 1, 1.7)]
    a, b = np.array(list(itertools.product([*sizes, *np.negative(sizes)], repeat=2))).T
    # One inexact division redoes the whole point, which would hide a case that another missed.
    everywhere(lambda a, b, c: (a / b, *(c / n for n in range(3, 20, 2))), a, b, np.ones(len(a)))
    everywhere(lambda b, c: (1 / b, *(c / n for n in range(3, 20, 2))), b, np.ones(len(a)))
    everywhere(divisions, a, b)


def test_any_bits(everywhere):
    everywhere(divisions, *np.random.default_rng(1).integers(0, 2**64, (2, 20_000), np.uint64).view(float))


def test_the_slow_path_finds_its_inputs_and_leaves_no_stray_store(everywhere):
    def update(a, b, flagged):
        flagged[~(1 / b > 1e250)] = 5.0  # NaN, on the first attempt at a subnormal.
        a[...] = sum(a / (b + n) for n in range(9))
        b[1:-1] *= 3

    b = np.resize([1.5, 0.0, 1e-310, -2.0, np.inf, 7.25, 1e-260], 500)
    everywhere(update, np.linspace(1, 2, 500), b, np.zeros(500))


def test_several_points_a_thread(everywhere, monkeypatch):
    def update(a, b):
        a[1:] /= b[:-1]

    monkeypatch.setattr(cuda, "_ENOUGH_THREADS", 64)
    a, b = np.linspace(1, 2, 5000), np.linspace(3, 4, 5000)
    b[::701] = 0
    assert "first + 768" in fuse.jit(update).explain(a, b, device="cuda").kernels[0].source
    everywhere(update, a, b)


@pytest.mark.parametrize("divisor, again", [(3.0, False), (-1e-20, False), (0.0, True), (1e-300, True)])
def test_zeros_and_ordinary_numbers_need_no_slow_path(divisor, again):
    a = np.array([0.0, -0.0, 1.0, -1e30, 1e-30])
    with emulation.gpu(header=f"{ROUGH_RECIPROCAL}#define __ddiv_rn(a, b) 777.0\n"):
        fast = fuse.jit(lambda a, b: [a / (b * n) for n in range(1, 9)])
        got = comparing.outcome(fast, [a, divisor], "cupy")[0][0]
    comparing.assert_same(got, np.full(5, 777.0) if again else a / divisor)


def test_a_divisor_that_is_never_used_needs_no_slow_path(monkeypatch):
    monkeypatch.setattr(
        loop_order, "interior_regions", lambda kernel: []
    )  # The edges take the branchless path too.

    def slopes(out, a, b):
        out[...] = 1
        for n in range(1, 9):
            out[n:] += a[n:] / b[:-n] + a[:-n] / (b[n:] - b[:-n])

    given = np.zeros(12), np.arange(12.0), np.arange(1.0, 13) ** 2
    with emulation.gpu(header=f"{ROUGH_RECIPROCAL}#define __ddiv_rn(a, b) 777.0\n"):
        comparing.check("cupy", slopes, *given)
