"""What reinforcement learning asks of the functions: `dtype`, `ignore_index` and the entropy."""

import tracemalloc

import numpy as np
import pytest
from softmax.cases import (
    BFLOAT16,
    DEVICES,
    PUBLIC,
    Problem,
    bits,
    exact,
    layouts,
    logits,
    public,
    to_device,
    to_host,
)

from bitforbit import Error
from bitforbit.softmax import entropy, log_softmax, softmax, token_logprobs

on_each_device = pytest.mark.parametrize("device", DEVICES)


@on_each_device
@pytest.mark.parametrize("width", [1, 513, pytest.param(151_936, marks=pytest.mark.slow)])
def test_the_entropy_keeps_its_bound(device, width):
    x = logits((5, width)) * np.float32([[0], [0.01], [1], [3], [10]]) + np.float32(
        [[5], [0], [-100], [1e4], [0]]
    )
    x[2, 1::2] = -np.inf
    for temperature in 1.0, 0.07, 3.3:
        actual = public("entropy", x, device, temperature=temperature)
        np.testing.assert_allclose(actual, exact("entropy", x, temperature), rtol=4e-7, atol=1e-6)
        assert not np.signbit(actual).any()


@on_each_device
@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
def test_masks_change_no_bit_of_the_entropy_and_bad_rows_give_nan(device, mask):
    x = logits((5, 700))
    x[1, 1:], x[2, 5], x[3, 6] = -np.inf, np.nan, np.inf
    padded = np.pad(x, [(0, 0), (0, 40_000)], constant_values=mask)
    x[4], padded[4] = -np.inf, -np.inf
    actual = public("entropy", padded, device)
    assert bits(actual) == bits(entropy(x)) and actual[1] == 0 and np.isnan(actual[2:]).all()


@on_each_device
@pytest.mark.parametrize("shape", [(2, 5, 3000), pytest.param((3, 40, 3), marks=pytest.mark.slow)])
def test_one_pass_gives_the_bits_of_two(device, shape):
    x, tokens = to_device(logits(shape), device)[:, 1:], to_device(np.arange(shape[1] - 1) % 3, device)
    out = to_device(np.empty((shape[1] - 1, shape[0]), np.float32), device).T
    picked, entropies = token_logprobs(x, tokens, temperature=0.8, out=out, return_entropy=True)
    assert picked is out and bits(to_host(picked)) == bits(
        to_host(token_logprobs(x, tokens, temperature=0.8))
    )
    assert bits(to_host(entropies)) == bits(to_host(entropy(x, temperature=0.8)))


@on_each_device
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_an_ignored_row_gives_0_whatever_it_holds(device, ignore_index):
    x, tokens = logits((4, 3000)), np.array([7, ignore_index, ignore_index, 2999])
    x[1] = np.nan
    expected = np.stack([token_logprobs(x, tokens.clip(0)), entropy(x)])
    expected[:, 1:3] = 0
    given = to_device(x, device), to_device(tokens, device)
    both = token_logprobs(*given, ignore_index=ignore_index, return_entropy=True)
    assert bits(list(map(to_host, both))) == bits(expected)
    assert bits(to_host(token_logprobs(*given, ignore_index=ignore_index))) == bits(expected[0])
    assert not to_host(token_logprobs(given[0], ignore_index, ignore_index=ignore_index)).any()


@pytest.mark.parametrize("name", ["token_logprobs_entropy", "token_logprobs_entropy_backward"])
@pytest.mark.parametrize("width", [3, 2100])
@pytest.mark.slow
def test_no_layout_changes_a_bit_with_ignored_rows_or_a_wider_type(name, width):
    narrow, wide = (Problem(name, BFLOAT16, 19, width).ignoring() for _ in range(2))
    wide.x = wide.x.astype(np.float32)
    assert not wide.expected()[:, 1::3].any() if wide.operation.per_row else not wide.expected()[1::3].any()
    for key in "dense", "transposed", "reversed":
        assert bits(narrow.solve(layouts()[key], dtype=np.float32)) == bits(wide.expected()), key


@on_each_device
@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        ("log_softmax", BFLOAT16, np.float32),
        *(pytest.param(name, np.float16, np.float32, marks=pytest.mark.slow) for name in PUBLIC),
        *(
            pytest.param("softmax", given, np.float64, marks=pytest.mark.slow)
            for given in (BFLOAT16, np.float32)
        ),
    ],
)
def test_dtype_gives_the_bits_of_converting_first(device, name, given, wanted):
    x = logits((3, 3000), given)
    assert bits(public(name, x, device, 5, dtype=wanted)) == bits(public(name, x.astype(wanted), "cpu", 5))


@pytest.mark.slow
def test_dtype_makes_no_copy():
    x, out = np.zeros((1, 2**20), BFLOAT16), np.empty((1, 2**20), np.float32)
    for measured in False, True:
        tracemalloc.start()
        softmax(x, out=out, dtype=np.float32, threads=1)
        token_logprobs(x, 0, dtype=np.float32, return_entropy=True, threads=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert not measured or 4096 < peak < x.nbytes / 16


def test_dim_is_axis_and_a_type_has_many_names():
    x = logits((4, 6))
    assert bits(softmax(x.T, dim=0).T) == bits(softmax(x))
    assert {bits(softmax(x, dtype=name)) for name in ("float32", np.float32, x.dtype)} == {bits(softmax(x))}


def test_a_value_for_each_row_must_say_which_axis_it_runs_along():
    x, values = logits((2, 2, 6)), np.array([1, 2])
    with pytest.raises(
        Error, match=r"temperature has shape \(2,\), which is ambiguous.*\(2, 1\) or \(1, 2\)"
    ):
        softmax(x, temperature=values)
    with pytest.raises(Error, match=r"tokens has .* ambiguous"):
        token_logprobs(logits((3, 2, 2, 6)), values)
    assert bits(softmax(x, temperature=values[:, None])[1]) == bits(softmax(x[1], temperature=2))
    assert bits(softmax(x, temperature=values[None])[:1]) == bits(softmax(x[:1], temperature=values))
    assert bits(softmax(x[:1, :1], temperature=[2])) == bits(softmax(x[:1, :1], temperature=2))


X = logits((2, 6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: softmax(X, 0, dim=1), "axis is 0 and dim is 1"),
        (lambda: softmax(X, dtype=np.float16), "float16, which cannot hold the float32"),
        (lambda: softmax(X.astype(np.float16), dtype=BFLOAT16), "cannot hold"),
        (lambda: softmax(X.astype(float), dtype=np.float32), "cannot hold"),
        (lambda: softmax(X, dtype=np.int64), "dtype is"),
        (lambda: softmax(X, dtype=[1]), "dtype is"),
        (
            lambda: log_softmax(X.astype(BFLOAT16), out=X.astype(BFLOAT16), dtype="float32"),
            "array of float32",
        ),
        (lambda: token_logprobs(X, [-100, 0]), "tokens holds -100.*ignore_index"),
        (lambda: token_logprobs(X, [-100, -1], ignore_index=-100), "tokens holds -1,"),
        (lambda: token_logprobs(X[:, :0], [-100, -100], ignore_index=-100), "rows have 0"),
        (lambda: token_logprobs(X, 0, ignore_index=0.5), "ignore_index is 0.5"),
    ],
)
def test_bad_input_is_named_in_an_error(call, message):
    with pytest.raises(Error, match=message):
        call()
