"""Slices, assignments and the functions made of them, against NumPy."""

import numpy as np
import pytest

from bitforbit import fuse


def field(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def shifted_copy(x, y):
    x[1:] = x[:-1].copy()


def running_sum(x, y):
    x[1:] += x[:-1]


def copy_then_change(x, y):
    x[:] = y
    y += 1


def swap(x, y):
    x[...], y[...] = y.copy(), x.copy()


def through_views(x, y):
    flat, turned = x.reshape(-1), y.T
    flat[::7] = 0
    turned[2] = x[:, 3]
    row = x[4]
    x[4, 5:] *= 2
    return row + 1, y.T.reshape(-1)


def a_reshape_that_copies(x, y):
    flat = x.T.reshape(-1)
    flat += 1
    doubled = (2 * y.T).reshape(-1)
    kept = (2 * y.T).T
    kept.reshape(-1)[::2] = 0
    return flat, doubled, kept


def periodic_edges(x, y):
    x[1:-1, 1:-1] += y[2:, 1:-1] - y[:-2, 1:-1]
    x[0], x[-1] = x[-2], x[1]
    x[:, 0], x[:, -1] = x[:, -2], x[:, 1]


def edges_alone(x, y):
    x[0] += 1
    x[:, 0] += 1
    x[-1] += 1
    x[:, -1] += 1


def red_and_black(x, y):
    for i, j in ((1, 1), (2, 2), (1, 2), (2, 1)):
        x[i:-1:2, j:-1:2] = (x[i - 1 : -2 : 2, j:-1:2] + x[i:-1:2, j + 1 :: 2]) / 2 + y[i:-1:2, j:-1:2]


def recurrence(x, y):
    for k in range(1, x.shape[1]):
        x[:, k] -= y[:, k] * x[:, k - 1] / 3
    for k in reversed(range(x.shape[1] - 1)):
        y[:, k] = x[:, k] - y[:, k + 1] / 2


def masks(x, y):
    x[x < 0] = 0
    y[y > 1] *= 2
    y[y < -1] = -y[y < -1] + x[y < -1]
    x[x[:, 0] > 0] = 7
    x[..., y[0] > 0] = y[1, 1]
    np.copyto(y, x, where=x > 3)


def elements(x, y):
    first = x[0, 0]
    x[0, 0] = 5
    first += 1
    x[1, 2], x[2, 1] = x[2, 1], x[1, 2]
    y[0, 0, ...] += first
    return first, x[0, 0]


def odd_keys(x, y):
    return (
        x[::-1, None, 5:2:-1],
        y[..., None, -1],
        x[100:],
        y[3:1],
        x[-1000:1000:9],
        y[()],
        x[1][2:][::-2] + 1,
    )


def transposed_in_place(x, y):
    x[:19, :19] = x[:19, :19].T
    y[...] = y[::-1, ::-1]


ASSIGNMENTS = [
    shifted_copy, running_sum, copy_then_change, swap, through_views, a_reshape_that_copies, periodic_edges,
    edges_alone, red_and_black, recurrence, masks, elements, odd_keys, transposed_in_place,
]  # fmt: skip


@pytest.mark.parametrize("function", ASSIGNMENTS)
def test_assignments_do_what_numpys_do(everywhere, function):
    everywhere(function, field(19, 37), field(19, 37, seed=1))


@pytest.mark.parametrize("function", ASSIGNMENTS)
def test_any_strides_will_do(check, function):
    check(function, field(37, 19, dtype="f4").T, field(19, 37, 3, seed=1)[::-1, :, 1], at_end=False)


@pytest.mark.parametrize("function", [copy_then_change, swap, periodic_edges, running_sum])
@pytest.mark.parametrize(
    "second", ["base[:20]", "base[1:]", "base[:0:-1]", "base[:20].T", "base.view('i8')[1:]"]
)
def test_arguments_may_overlap(check, function, second):
    base = field(21, 20)
    if "view" in second and function is not running_sum:
        base = np.arange(420).reshape(21, 20) % 9
        second = "base.view('u8')[1:]"
        function = swap
    check(function, base[:20], eval(second))


def test_values_from_before_a_write_to_an_overlapping_argument_are_kept(everywhere):
    def function(a, b):
        old, view = b * 2, b[1:]
        a += 1
        middle = b.copy()
        b[::2] = old[::2]
        return old + view.sum(where=False), middle, a * 1

    base = field(50)
    everywhere(function, base[5:], base[:-5])


def test_interleaved_arguments_do_not_overlap():
    state = field(40, 2)
    explained = fuse.jit(copy_then_change).explain(state[:, 0], state[:, 1])
    assert (len(explained.kernels), explained.workspace_bytes) == (1, 0)


SHAPING = [
    "np.roll(x, 3), np.roll(x, -2, 0), np.roll(x, (1, 40), (0, 2)), np.roll(x.T, 1, 0), np.roll(x, 0, 1)",
    "x.transpose(1, 2, 0), x.T, np.swapaxes(x, 0, 1), np.moveaxis(x, 0, -1), x.mT, np.flip(x), np.flip(x, 1)",
    "x.reshape(-1, 6) + 1, x[:, 1:].reshape(3, -1), x.ravel(), x.T.ravel(), x.flatten(), "
    "x.reshape(10, -1, order='F')",
    "np.concatenate([x, x[:, :2] * 2, x[:, :0]], 1), np.concatenate([x, x > 0], None), "
    "np.concatenate([x.T, x.T])",
    "np.stack([x, -x, x]), np.stack([x, 2 * x], -1), np.vstack([x[0], x[1, 0]]), np.hstack([x[0, 0], 1.5])",
    "np.pad(x, 2), np.pad(x, ((1, 0), (0, 2), (3, 1)), constant_values=((1, 2), (3, 4), (5, 6))), "
    "np.pad(x.T, 1)",
    "[np.pad(x[0], (2, 13), mode) for mode in ('edge', 'wrap', 'reflect', 'symmetric')]",
    "np.diff(x), np.diff(x, 2, 1), np.diff(x > 0), np.diff(x, axis=0, prepend=0, append=x[:1]), "
    "np.gradient(x, 0.3)",
    "np.zeros((2, 3)), np.ones(4, int), np.full((2, 6), x[0, 0]), np.full(3, 2), np.zeros_like(x.T, bool)",
    "np.ones_like(x, shape=(2, 2)), np.full_like(x, 2.5, int), np.zeros((2, 3), order='F'), "
    "np.empty_like(x).shape",
    "np.arange(7), np.arange(9, 2, -3), np.arange(0.1, 2, 0.3), np.arange(6, dtype='f4') * x, "
    "np.arange(3, 3)",
    "np.linspace(0, 1, 6) * x, np.array([[1, 2, 3, 4, 5, 6.5]]) + x, x * [1, 2, 3, 4, 5, 6], "
    "np.eye(6)[2] * x",
    "np.array([x[0, 0, 0], 2.0]), np.asarray(x, 'f4'), np.ascontiguousarray(x.T), np.copy(x.T), "
    "x.T.copy(), np.float32(x)",
    "np.squeeze(x[:1]), np.expand_dims(x, (0, 2)), np.broadcast_to(x[0], (3, 5, 6)) + 0, *np.split(x, 2), *x",
    "np.repeat(x, 2, 1), np.tile(x[0], (2, 1, 3)), *np.meshgrid(x[0, 0], x[1, :, 0]), np.append(x, 1)",
]


@pytest.mark.parametrize("expression", SHAPING)
def test_shaping_functions_give_numpys_values_and_layouts(check, expression):
    function, x = eval(f"lambda x: ({expression})", {"np": np, "__name__": "mine"}), field(4, 5, 6)
    fast = check(function, x)
    for got, expected in zip(fast(x), function(x), strict=True):
        if isinstance(expected, np.ndarray) and expected.size:
            assert (got.flags.c_contiguous, got.flags.f_contiguous) == (
                expected.flags.c_contiguous,
                expected.flags.f_contiguous,
            )
            assert np.shares_memory(got, x) == np.shares_memory(expected, x)


def test_results_keep_their_shapes(everywhere):
    everywhere(lambda x, y: (x * 2, x * 2 + y, y[:1] - 1, x[0] * 3, y[:, :0] + 1), field(2), field(2, 2))


def test_results_alias_as_numpys_do():
    def function(x):
        new = x + 1
        return x, x[1:], new, new[::-1], new, {"half": new[0] / 2}

    x = field(9)
    same, view, new, backwards, again, named = fuse.jit(function)(x)
    assert same is x and again is new and type(named["half"]) is np.float64
    view[0], new[0] = 10, 20
    assert (x[1], backwards[-1]) == (10, 20)


@pytest.mark.parametrize("length", [1, 2, 3, 7, 8, 9, 31, 32, 33, 67, 4097])
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.slow
def test_no_length_reaches_past_the_ends(check, length, at_end):
    def function(x, small, pairs):
        pairs[1:, 0], pairs[:, 2] = x[:-1], x[::-1] * pairs[:, 1]
        small[::-1] += np.roll(small, 1)
        return np.pad(x, 1), pairs[::-1, 2] + 1

    check(
        function,
        field(length),
        np.arange(length).astype(np.int8),
        field(length, 3, dtype="f4"),
        at_end=at_end,
    )


def test_unaligned_fields_of_records():
    records = np.zeros(50, [("flag", "u1"), ("x", "f8"), ("y", "f4")])
    records["x"] = field(50)
    fuse.jit(copy_then_change)(records["y"], records["x"])
    assert np.array_equal(records["y"], field(50).astype("f4")) and np.array_equal(
        records["x"], field(50) + 1
    )
    assert not records["flag"].any()
