"""A row's bits depend on that row alone."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from softmax.cases import (
    BFLOAT16,
    DEVICES,
    PUBLIC,
    TYPES,
    Problem,
    bits,
    layouts,
    logits,
    public,
    to_device,
    to_host,
)

from bitforbit.core import machine, pool
from bitforbit.softmax import cpu, log_softmax, softmax, token_logprobs
from bitforbit.softmax.arithmetic import OPERATIONS

on_each_device = pytest.mark.parametrize("device", DEVICES)

# Any change here changes users' results.
GOLDEN = {
    ("softmax", "float32"): "4a318ca5e701c156",
    ("rms_softmax", "float32"): "454c1fceaeec24cd",
    ("log_softmax", "float32"): "5e0aea4d4b5a7a81",
    ("token_logprobs", "float32"): "a1e841008e1da7c0",
    ("logsumexp", "float32"): "0d0b6c2482e33e76",
    ("softmax_backward", "float32"): "016bdee102865a6e",
    ("log_softmax_backward", "float32"): "d542d7984d06e570",
    ("logsumexp_backward", "float32"): "20c6de9d2aff795b",
    ("token_logprobs_backward", "float32"): "8116d00bcdd50728",
    ("rms_backward", "float32"): "fc0ca67f62e222be",
    ("temperature_backward", "float32"): "704951327986791f",
    ("rms_temperature_backward", "float32"): "800f003cd978c919",
    ("softmax", "bfloat16"): "a9570f942f5fcae5",
    ("softmax", "float16"): "374d944ccfac0351",
    ("softmax", "float64"): "2e8ddfe1292e8dd3",
    ("log_softmax", "bfloat16"): "3fbad5641f64d730",
    ("log_softmax", "float16"): "67df0eccb8e0ebe2",
    ("log_softmax", "float64"): "b56aa10c5ea93c65",
    ("entropy", "float32"): "1d7a381938ad55e8",
    ("token_logprobs_entropy", "float32"): "c8b2ec1ebcd6c09b",
    ("token_logprobs_entropy", "bfloat16"): "1bfc9589871b0e22",
    ("token_logprobs_entropy", "float64"): "0e6afae33a9a511b",
    ("entropy_backward", "float32"): "f5f870c61decf57c",
    ("token_logprobs_entropy_backward", "float32"): "068e5860955a84b5",
}


def digest(name, dtype, solve):
    results = [solve(Problem(name, dtype, *shape)).ravel() for shape in [(3, 781), (2, 36_000)]]
    return bits(np.concatenate(results))[2]


@pytest.mark.parametrize("device", ["reference", *DEVICES])
@pytest.mark.parametrize(("name", "dtype"), GOLDEN)
def test_golden_digests(device, name, dtype):
    def solve(problem):
        if device == "reference":
            return problem.expected()
        return to_host(problem.solve(*[lambda array: to_device(array, device)] * 2))

    assert digest(name, dtype, solve) == GOLDEN[name, dtype]


def test_every_operation_and_type_has_a_digest():
    assert {name for name, _ in GOLDEN} == set(OPERATIONS)
    assert {np.dtype(dtype) for _, dtype in GOLDEN} == set(TYPES)


@pytest.mark.parametrize(
    ("name", "dtype", "width"),
    [
        ("softmax", np.float32, 3),
        ("softmax", np.float32, 100),
        ("softmax", np.float32, 2100),
        ("softmax", BFLOAT16, 2100),
        ("token_logprobs", np.float16, 1500),
        ("token_logprobs_backward", np.float64, 30),
        ("rms_backward", np.float32, 1030),
    ],
)
def test_no_layout_changes_a_bit(name, dtype, width):
    problem = Problem(name, dtype, 19, width)
    expected = bits(problem.expected())
    assert {key: bits(problem.solve(lay_out)) for key, lay_out in layouts().items()} == dict.fromkeys(
        layouts(), expected
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("shape", [(700, 3), (67, 200), (19, 1024), (19, 5000), (5, 50_257), (4, 1_100_000)])
def test_no_layout_changes_a_bit_on_a_gpu(dtype, shape):
    def upload(array):
        return to_device(array, "cuda:0")

    problem = Problem("softmax", dtype, *shape)
    for key, lay_out in layouts(upload).items():
        if key != "reversed":  # Tensors have no negative strides.
            assert bits(to_host(problem.solve(lay_out, upload))) == bits(problem.solve()), key


@on_each_device
@pytest.mark.parametrize("width", [1, 3, 513, 781, 50_257, 131_072])
def test_neither_batch_nor_position_changes_a_bit(device, width):
    x = logits((33, width))
    for name in "softmax", "log_softmax":
        whole = public(name, x, device)
        assert bits(public(name, x[:0:-1], device)) == bits(whole[:0:-1])
        for row in 0, 17, 32:
            assert bits(public(name, x[row], device)) == bits(whole[row])


@on_each_device
def test_masked_padding_changes_no_bit(device):
    x = logits((2, 700))
    for width in 701, 1025, 70_000:
        padded = np.pad(x, [(0, 0), (0, width - 700)], constant_values=-np.inf)
        assert bits(public("softmax", padded, device)[:, :700]) == bits(public("softmax", x, device))


@on_each_device
def test_token_logprobs_are_the_bits_of_log_softmax(device):
    x, tokens = to_device(logits((2, 5, 3000)), device), np.arange(10).reshape(2, 5) * 333
    expected = np.take_along_axis(to_host(log_softmax(x, temperature=0.8)), tokens[..., None], -1)[..., 0]
    assert bits(to_host(token_logprobs(x, to_device(tokens, device), temperature=0.8))) == bits(expected)


@on_each_device
def test_a_temperature_for_each_row_gives_the_bits_of_that_number(device):
    x, temperatures = logits((3, 781)), np.array([0.3, 1.0, 1.7])
    for name in PUBLIC:
        expected = [
            public(name, row, device, temperature=float(value))
            for row, value in zip(x, temperatures, strict=True)
        ]
        for given in temperatures, temperatures[:, None]:
            assert bits(public(name, x, device, temperature=to_device(given, device))) == bits(expected)


@pytest.mark.parametrize(
    ("name", "rows", "width", "layout"),
    [
        ("softmax", 70, 781, "dense"),
        ("rms_softmax", 1, 70_000, "dense"),
        ("token_logprobs", 4, 40_000, "dense"),
        ("softmax", 19, 9000, "transposed"),
        ("token_logprobs_entropy", 2, 40_000, "dense"),
    ],
)
@pytest.mark.usefixtures("fresh_plans")
def test_no_thread_count_changes_a_bit(monkeypatch, name, rows, width, layout):
    monkeypatch.setattr(cpu, "_THREAD_WORK", 1000)
    monkeypatch.setattr(cpu, "_TASK_WORK", 1000)
    used, for_each = [], pool.for_each
    monkeypatch.setattr(pool, "for_each", lambda *given: (used.append(given[2]), for_each(*given)))
    problem = Problem(name, np.float32, rows, width)
    found = {bits(problem.solve(layouts()[layout], threads=threads)) for threads in (1, 2, 3, 7)}
    assert (found, used) == ({bits(problem.expected())}, [2, 3, 7])


@pytest.mark.skipif(machine.DEFAULT_FLOAT_MODE != 0x1F80, reason="this sets x86's control register")
def test_a_callers_flushing_and_rounding_change_no_bit():
    x = np.float32([[0, -86, 0.1, 0.2, 0.3, 0.4]])
    expected = softmax(x, temperature=0.99)
    assert 0 < expected[0, 1] < np.finfo(np.float32).tiny
    for mode in 0x9FC0, 0x5F80, 0x3F80:
        usual = pool._exchange_float_mode(mode)
        actual = softmax(x, temperature=0.99)
        assert pool._exchange_float_mode(usual) & ~0x3F == mode
        assert bits(actual) == bits(expected)


@pytest.mark.skipif(machine.DEFAULT_FLOAT_MODE != 0x1F80, reason="this names an x86 processor")
@pytest.mark.slow
def test_a_processor_with_short_vectors_and_no_fma_gives_the_same_bits():
    code = (
        "from softmax.test_bits import *\n"
        "for key in [('softmax', 'float16'), ('rms_softmax', 'float32')]:\n"
        "    assert digest(*key, Problem.solve) == GOLDEN[key], key"
    )
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    older = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "PYTHONPATH": paths}
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | older).returncode == 0
