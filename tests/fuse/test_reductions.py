import math

import numpy as np
import pytest
from fuse import comparing
from fuse.comparing import assert_same

from bitforbit import fuse
from bitforbit.fuse.plan import loop_order

SHAPES = [(1,), (9,), (33,), (257,), (1025,), (40_001,), (3, 1100), (1100, 3), (37, 5, 41)]


def axes_of(x):
    return [None, *range(x.ndim), *([(0, -1)] if x.ndim > 2 else [])]


def in_the_documented_tree(values):
    """Written from the manual, for one axis."""

    def in_order(values):
        total = values.dtype.type(0)
        for value in values:
            total = total + value
        return total

    while len(values) > 32:
        lanes = 8 if len(values) <= 256 else 32
        runs = [values[start : start + 32 * lanes] for start in range(0, len(values), 32 * lanes)]
        values = np.array([in_order(run[lane::lanes]) for run in runs for lane in range(lanes)])
    return in_order(values)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sums_follow_the_tree(everywhere, shape):
    def expected(x):
        total = x
        for _ in shape:
            total = np.apply_along_axis(in_the_documented_tree, 0, total)
        return total, np.apply_along_axis(in_the_documented_tree, -1, x)

    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    everywhere(lambda x: (x.sum(), x.sum(-1)), x, oracle=expected)


@pytest.mark.parametrize("shape", [(5,), (300,), (40, 70), (9, 4, 35)], ids=str)
@pytest.mark.slow
def test_reductions_with_no_rounding_are_numpys(check, shape):
    def reductions(x, n):
        return [
            (x.min(axis), np.max(x, axis, keepdims=True), (x > 2).any(axis), np.all(x > -2, axis),
             n.sum(axis),
             n.mean(axis), n.max(axis), np.count_nonzero(n, axis), n.prod(axis))
            for axis in axes_of(x)
        ]  # fmt: skip

    rng = np.random.default_rng(1)
    x = rng.standard_normal(shape)
    x.flat[3] = np.nan
    check(reductions, x, rng.integers(-128, 127, shape).astype(np.int8))


@pytest.mark.parametrize("shape", [(300, 700), (2100, 20), (1024, 300)], ids=str)
@pytest.mark.slow
def test_passes_down_long_columns_keep_the_tree(either_planner, shape):
    x, fast = np.random.default_rng(5).standard_normal(shape), fuse.jit(lambda x: (x.sum(0), (2 * x).max(0)))
    comparing.check("cpu", fast, x, oracle=fast.reference)


@pytest.mark.parametrize("shape", [(140_001,), (131, 1100), (4, 40_000), (7, 9, 2100)], ids=str)
@pytest.mark.slow
def test_parts_read_side_by_side_keep_the_tree_and_the_sign_of_zero(monkeypatch, shape):
    split, stores = loop_order.side_by_side, []

    def recording(kernel):
        parts = split(kernel)
        stores.append(len(parts[0].stores) // len(kernel.stores))
        return parts

    monkeypatch.setattr(loop_order, "side_by_side", recording)
    rng = np.random.default_rng(6)
    x, zeros = rng.standard_normal(shape, "f4"), rng.choice([-1.0, -0.0, 0.0], shape)
    total, largest = fuse.jit(lambda x: x.sum(-1)), fuse.jit(lambda x: x.max(-1))
    assert_same(total(x), np.apply_along_axis(in_the_documented_tree, -1, x)[()])
    assert_same(largest(zeros), largest.reference(zeros))
    zeros.flat[[5, zeros.size // 2]] = np.nan
    assert np.array_equal(largest(zeros), zeros.max(-1), equal_nan=True)
    assert stores.count(4) == 2


def test_types_options_and_empty_axes(everywhere):
    def function(x, empty, out):
        whole = x.astype(np.uint8)
        np.sum(x, 0, out=out)
        typed = (
            x.astype("f2").sum(),
            x.astype("f2").mean(1),
            whole.sum(dtype=np.uint8),
            (x > 3).sum(),
            np.add.reduce(x),
        )
        limited = x.sum(where=x > 2), x.max(initial=100), x.min(1, where=x > 5, initial=50), x[0, 0].sum()
        return *typed, *limited, empty.sum(0), empty.all(), empty.max(1), (0 * -x).sum()

    everywhere(function, np.arange(60.0).reshape(3, 20) % 9, np.zeros((0, 4)), np.zeros(20, np.float32))


def test_a_rows_bits_ignore_its_batch_layout_and_threads():
    x = np.random.default_rng(2).standard_normal((40, 50_021)).astype(np.float32)
    alone = fuse.jit(lambda row: row.sum())(x[7])
    for threads, rows in [(1, x), (2, x), (5, np.asfortranarray(x)), (1, x[:8])]:
        assert_same(fuse.jit(lambda x: x.sum(1), threads=threads)(rows)[7], alone)
    assert_same(fuse.jit(lambda x: x.sum(0))(x.T)[7], alone)


def test_long_sums_are_as_accurate_as_numpys():
    x = np.random.default_rng(3).random(3_000_000).astype(np.float32)
    total, mean, spread = fuse.jit(lambda x: (x.sum(), x.mean(), x.std(ddof=1)))(x)
    exact = math.fsum(x.tolist())
    assert abs(total - exact) <= 2 * np.spacing(total)
    assert (mean, spread) == pytest.approx((exact / x.size, x.astype(float).std(ddof=1)), rel=3e-7)


def test_a_reduction_feeds_what_follows(everywhere):
    def normalise(x):
        x -= x.max(1, keepdims=True)
        x /= abs(x).max() + x[:, :3].sum(1)[:, None]

    everywhere(normalise, np.random.default_rng(4).standard_normal((50, 70)))


@pytest.mark.parametrize("shape", [(33, 5), (50, 7), (257, 40), (1030, 300), (3, 2049), (1100,)])
@pytest.mark.slow
def test_a_last_run_stops_where_the_array_does(shape):
    def function(x):
        padded = np.pad(x[1:] * 2, 1, constant_values=0.5)
        return [(x.sum(axis), (x > 0).all(axis), x[:-1].max(axis), padded.sum(axis)) for axis in (0, -1)]

    fast = fuse.jit(function)
    comparing.check("cpu", fast, np.random.default_rng(0).standard_normal(shape, "f4"), oracle=fast.reference)
