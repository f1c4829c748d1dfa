"""Axes, shapes, `out`, memory and errors."""

import concurrent.futures
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from softmax.cases import BFLOAT16, DEVICES, PUBLIC, bits, logits, public, to_device, to_host

from bitforbit import Error
from bitforbit.softmax import log_softmax, logsumexp, rms_softmax, softmax, token_logprobs

on_each_device = pytest.mark.parametrize("device", DEVICES)
X = logits((4, 6))


@on_each_device
@pytest.mark.parametrize("axis", range(-1, 3))
def test_any_axis_of_any_view_gives_the_bits_of_plain_rows(device, axis):
    base = logits((6, 5, 9, 14))
    x, given = (array[1:, :, ::2, 2:9].swapaxes(0, 2) for array in (base, to_device(base, device)))
    rows = np.ascontiguousarray(np.moveaxis(x, axis, -1))
    tokens = np.arange(rows[..., 0].size).reshape(rows.shape[:-1]) % rows.shape[-1]
    temperature = np.linspace(0.5, 2, rows.shape[-2])[None, None]
    expected, temperatures = log_softmax(rows, temperature=temperature), to_device(temperature, device)
    assert bits(to_host(log_softmax(given, axis, temperatures))) == bits(np.moveaxis(expected, -1, axis))
    picked = np.take_along_axis(expected, tokens[..., None], -1)[..., 0]
    assert bits(to_host(token_logprobs(given, to_device(tokens, device), axis, temperatures))) == bits(picked)


def test_broadcast_and_unaligned_arrays():
    for x in np.broadcast_to(X[0], (5, 6)), np.broadcast_to(X[:, :1], (4, 6)):
        assert bits(softmax(x)) == bits(softmax(x.copy())) and softmax(x).flags.c_contiguous
    odd = np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)
    assert bits(softmax(odd)) == bits(softmax(X))


@on_each_device
@pytest.mark.parametrize("name", PUBLIC)
def test_an_empty_batch_gives_an_empty_result(device, name):
    shape = (2, 0) if name in ("logsumexp", "entropy", "token_logprobs") else (2, 0, 6)
    assert bits(public(name, np.empty((2, 0, 6), np.float16), device)) == bits(np.empty(shape, np.float16))


@on_each_device
def test_rows_of_no_elements(device):
    x = np.empty((3, 0), np.float32)
    assert public("softmax", x, device).shape == (3, 0)
    assert public("logsumexp", x, device).tolist() == [-np.inf] * 3


@on_each_device
@pytest.mark.parametrize("width", [6, 3000])
@pytest.mark.parametrize("function", [softmax, log_softmax, rms_softmax])
def test_out_may_be_x_or_interleave_with_it(device, width, function):
    x = logits((5, width))
    expected, both = bits(function(x)), to_device(np.stack([x, x], axis=-1), device)
    source, out = both[..., 0], both[..., 1]
    assert function(source, out=out) is out
    assert (bits(to_host(out)), bits(to_host(source))) == (expected, bits(x))
    copy = to_device(x.copy(), device)
    assert bits(to_host(function(copy, out=copy))) == expected


@pytest.mark.parametrize("order", "CF")
def test_nothing_around_out_is_written(order):
    x, frame = np.array(logits((19, 37)), order=order), np.full((21, 39), 7, np.float32, order)
    softmax(x, out=frame[1:-1, 1:-1])
    logsumexp(x, out=frame[1:-1, 0])
    expected = np.pad(softmax(x), 1, constant_values=7)
    expected[1:-1, 0] = logsumexp(x)
    assert bits(frame) == bits(expected)


def test_lists_and_numbers_of_any_kind_serve_as_temperatures_and_tokens():
    expected = bits(token_logprobs(X, np.full(4, 2), temperature=2.0))
    for temperature in 2, np.float16(2), np.array(2.0), [2, 2, 2, 2], np.full((1,), 2, BFLOAT16):
        for tokens in 2, np.uint8(2), [2] * 4, np.full((4, 1), 2, np.int32):
            assert bits(token_logprobs(X, tokens, temperature=temperature)) == expected


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"), [(BFLOAT16, (1, 2**20), 1), (np.float32, (2**16, 16), 0)]
)
def test_no_temporary_is_as_large_as_the_input(dtype, shape, axis):
    x = np.zeros(shape, dtype)
    softmax(x, axis, out=x, threads=1)
    tracemalloc.start()  # It sees what Numba allocates too.
    softmax(x, axis, out=x, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 4096 < peak < x.nbytes / 16


def test_python_threads_may_call_at_once():
    inputs = [logits((8, 3000), seed=seed) for seed in range(4)] * 20
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(map(bits, threads.map(softmax, inputs))) == [bits(softmax(x)) for x in inputs]


def _shifted():
    memory = np.zeros(25, np.float32)
    return softmax(memory[:24].reshape(4, 6), out=memory[1:].reshape(4, 6))


def _into_temperatures():
    temperatures = np.ones(4, np.float32)
    return logsumexp(X, temperature=temperatures, out=temperatures)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: softmax([1.0, 2.0]), "x is a list"),
        (lambda: softmax(np.ma.masked_array(X)), "x is a MaskedArray"),
        (lambda: softmax(np.array(1.0)), "no axes"),
        (lambda: softmax(np.arange(3)), "x holds int"),
        (lambda: softmax(X.astype(np.complex64)), "x holds complex64"),
        (lambda: softmax(X.astype(X.dtype.newbyteorder())), "x holds .f4"),
        (lambda: softmax(X, 2), "axis is 2.*from -2 to 1"),
        (lambda: softmax(X, -3), "axis is -3"),
        (lambda: softmax(X, None), "axis is None"),
        (lambda: softmax(X, (0, 1)), r"axis is \(0, 1\)"),
        (lambda: (softmax(X, 1), softmax(X, True)), "axis is True"),
        (lambda: softmax(X, threads=0), "threads is 0"),
        (lambda: softmax(X, temperature=np.ones(6)), r"temperature has shape \(6,\).*\(4,\)"),
        (lambda: softmax(X, temperature=np.ones((4, 6))), "temperature has shape"),
        (lambda: softmax(X, temperature=np.ones(4, bool)), "temperature holds bool"),
        (lambda: softmax(X, temperature=[[1], [1, 2]]), "temperature is"),
        (lambda: token_logprobs(X, [0, 1, 6, 2]), "tokens holds 6, and rows have 6"),
        (lambda: token_logprobs(X, np.array([0, -100, 1, 2])), "tokens holds -100"),
        (lambda: token_logprobs(X, 2**70), "tokens holds"),
        (lambda: token_logprobs(X[:, :0], 0), "rows have 0"),
        (lambda: token_logprobs(X, np.zeros(4)), "tokens holds float64"),
        (lambda: token_logprobs(X, np.zeros(3, int)), "tokens has shape"),
        (lambda: token_logprobs(X, None), "tokens is None"),
        (lambda: softmax(X, out=[0]), "out is a list"),
        (lambda: softmax(X, out=np.empty((4, 6))), "out is float64"),
        (lambda: logsumexp(X, out=np.empty_like(X)), r"float32 \(4,\)"),
        (lambda: softmax(X, out=np.frombuffer(X.tobytes(), X.dtype).reshape(4, 6)), "read-only"),
        (
            lambda: softmax(X, out=np.lib.stride_tricks.as_strided(X.copy(), strides=(8, 4))),
            "elements overlap",
        ),
        (lambda: softmax(X, out=X[::-1]), "out overlaps x"),
        (lambda: logsumexp(X, out=X[:, 0]), "out overlaps x"),
        (_shifted, "out overlaps x"),
        (_into_temperatures, "out overlaps temperature"),
    ],
)
def test_bad_input_is_named_in_an_error(call, message):
    with pytest.raises(Error, match=message):
        call()


@pytest.mark.parametrize(
    "temperature",
    [0.0, np.float16(0), -1, np.nan, np.inf, 1e-40, None, "1", True, 1j, [1, 1, 0, 1], np.full(4, 1e300)],
)
def test_a_bad_temperature_is_an_error(temperature):
    with pytest.raises(Error, match=r"temperature is .* positive"):
        softmax(X, temperature=temperature)


@pytest.mark.slow
def test_importing_loads_no_compiler_and_no_framework():
    code = "import sys, bitforbit.softmax; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "bitforbit.softmax" in loaded and not {"numba", "llvmlite", "cupy", "torch"} & set(loaded.split())
