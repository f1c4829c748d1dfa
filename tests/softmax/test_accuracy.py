"""Against SciPy in float64, mpmath and PyTorch, on ordinary rows and those that break other kernels."""

import mmap

import mpmath
import numpy as np
import pytest
from softmax.cases import BFLOAT16, DEVICES, PUBLIC, bits, exact, logits, public, to_device, to_host

from bitforbit.softmax import log_softmax, logsumexp, softmax, token_logprobs

on_each_device = pytest.mark.parametrize("device", DEVICES)


def assert_probabilities(actual, expected):
    error = abs(actual - expected)
    assert (error <= 1e-12 + 2e-5 * expected).all()
    assert error.sum(axis=-1).max() < 2e-6


@on_each_device
@pytest.mark.parametrize("width", [1, 3, 513, 781, 1025, 50_257, 131_072])
def test_float32_keeps_its_bounds(device, width):
    x = logits((4, width)) * np.float32([[0.01], [1], [3], [10]]) + np.float32([[0], [-100], [30], [0]])
    for temperature in 1.0, 0.07, 3.3:
        for name in "softmax", "rms_softmax":
            actual = public(name, x, device, temperature=temperature)
            assert_probabilities(actual, exact(name, x, temperature))
        for name in "log_softmax", "logsumexp":
            actual = public(name, x, device, temperature=temperature)
            np.testing.assert_allclose(actual, exact(name, x, temperature), rtol=4e-7, atol=1e-6)


@on_each_device
@pytest.mark.slow
def test_biased_rounding_errors_keep_the_bounds(device):
    """Half the mass is in one element, and half in equal ones, whose roundings cannot cancel."""
    x = np.repeat(np.linspace(-12.5, -11, 48, dtype=np.float32)[:, None], 131_072, axis=1)
    x[:, 5] = 0.3
    for temperature in 1.0, 0.7:
        scaled = x * np.float32(temperature)
        actual = public("softmax", scaled, device, temperature=temperature)
        assert_probabilities(actual, exact("softmax", scaled, temperature))


def test_float64_against_mpmath():
    x = logits((1, 2500), np.float64)
    with mpmath.workprec(120):
        scaled = [mpmath.mpf(logit) / mpmath.mpf(0.7) for logit in x[0].tolist()]
        total = mpmath.log(mpmath.fsum(map(mpmath.exp, scaled)))
        logs, expected = ([float(f(logit - total)) for logit in scaled] for f in (mpmath.mpf, mpmath.exp))
    np.testing.assert_allclose(softmax(x, temperature=0.7)[0], expected, rtol=2e-14)
    np.testing.assert_allclose(log_softmax(x, temperature=0.7)[0], logs, rtol=1e-15)
    np.testing.assert_allclose(logsumexp(x, temperature=0.7), float(total), rtol=5e-16)


@on_each_device
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.slow
def test_half_types_are_float32_rounded_once(device, dtype):
    x = logits((3, 3000), dtype)
    for name in PUBLIC:
        assert bits(public(name, x, device)) == bits(public(name, x.astype(np.float32), device).astype(dtype))


@on_each_device
def test_masks_give_exact_zeros(device):
    x = np.full((3, 100_000), -np.inf, np.float32)
    x[0, 50_000] = -3
    x[1, [0, 70_001, 99_999]] = 1, 2, 3
    x[2, 30_000:30_050] = logits((50,))
    actual, masked = public("softmax", x, device), np.isinf(x)
    assert_probabilities(actual, exact("softmax", x))
    assert actual[0, 50_000] == 1 and not actual[masked].view(np.uint32).any()
    assert (public("log_softmax", x, device)[masked] == -np.inf).all()
    lowest = np.maximum(x, np.finfo(np.float32).min)
    assert bits(public("softmax", lowest, device)) == bits(actual)


@on_each_device
@pytest.mark.parametrize("width", [5, 781, 50_257])
@pytest.mark.slow
def test_rows_with_no_answer_are_as_in_pytorch_and_spare_the_others(device, width):
    torch = pytest.importorskip("torch")
    clean = logits((7, width))
    x = clean.copy()
    x[1], x[2, -1], x[3, 0], x[4, :2] = -np.inf, np.nan, np.inf, (np.inf, np.nan)
    x[5], x[5, 2] = -np.inf, np.nan
    for name in "softmax", "log_softmax", "logsumexp":
        actual = public(name, x, device)
        assert bits(actual[1:6]) == bits(getattr(torch, name)(torch.from_numpy(x), -1).numpy()[1:6])
        assert bits(actual[::6]) == bits(public(name, clean, device)[::6])
    for name in "rms_softmax", "token_logprobs":
        actual = public(name, x, device)
        assert np.isnan(actual[1:6]).all() and np.isfinite(actual[::6]).all()


@on_each_device
def test_a_large_offset_costs_no_accuracy(device):
    x = (np.random.default_rng(0).random((4, 3)) - 1e7).astype(np.float32)
    np.testing.assert_allclose(public("log_softmax", x, device), exact("log_softmax", x), atol=2e-7)
    low = logits((3, 50_257)) - np.float32(6e4)
    assert_probabilities(public("softmax", low, device), exact("softmax", low))


@on_each_device
@pytest.mark.parametrize("factor", [1e14, 2e37])
def test_huge_logits_are_one_hot(device, factor):
    x = logits((3, 50_257)) * np.float32(factor)
    assert (public("softmax", x, device) == (x == x.max(axis=1, keepdims=True))).all()


@on_each_device
@pytest.mark.parametrize(("dtype", "factor"), [(np.float32, 1e14), (np.float64, 1e150)])
def test_rms_softmax_takes_any_row_whose_squares_have_a_sum(device, dtype, factor):
    x = logits((2, 3000), dtype) * dtype(factor)
    assert_probabilities(public("rms_softmax", x, device), exact("rms_softmax", x))
    assert np.isnan(public("rms_softmax", x * dtype(1e6), device)).all()


@on_each_device
def test_the_extreme_temperatures_give_the_argmax_and_the_uniform(device):
    x = logits((2, 2048))
    assert (public("softmax", x, device, temperature=2.0**-100) == (x == x.max(axis=1, keepdims=True))).all()
    assert (public("softmax", x, device, temperature=2.0**100) == 1 / 2048).all()


@pytest.fixture
def vast():
    """Over 2^32 zeros. Pages that are only read take no memory."""
    try:
        memory = mmap.mmap(-1, 2 * (2**32 + 2**18), flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
        memory.madvise(mmap.MADV_HUGEPAGE)
    except (OSError, AttributeError) as error:
        pytest.skip(f"8 GB of untouched memory cannot be mapped here: {error}")
    return np.frombuffer(memory, BFLOAT16)


@pytest.mark.slow
def test_more_than_2_to_the_32_elements(vast):
    x, last = vast.reshape(-1, 2**17), logits((2**17,), BFLOAT16)
    x[-1] = last
    actual = token_logprobs(x, 77)
    assert bits(actual[-1]) == bits(log_softmax(last)[77])
    assert (actual[:-1] == BFLOAT16.type(-np.log(2**17))).all()

    ends = x[:: len(x) - 1]
    softmax(ends, out=ends)
    assert bits(x[-1]) == bits(softmax(last)) and (x[0] == 2.0**-17).all()

    vast[-1] = 22  # As one row, about half of whose mass is here.
    expected = 22 - np.log(vast.size + np.exp(22))
    assert bits(token_logprobs(vast, vast.size - 1)) == bits(BFLOAT16.type(expected))


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements_on_a_gpu():
    torch = pytest.importorskip("torch")
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("this needs 10 GB of GPU memory")
    x, last = torch.zeros(2**15 + 2, 2**17, dtype=torch.bfloat16, device="cuda"), logits((2**17,), BFLOAT16)
    x[-1] = to_device(last, "cuda:0")
    softmax(x, out=x)
    assert bits(to_host(x[-1])) == bits(softmax(last))
    assert x[:-1].min() == x[:-1].max() == 2.0**-17
    x.zero_()[-1, -1] = 22
    actual = token_logprobs(x.view(-1), x.numel() - 1)
    assert bits(to_host(actual)) == bits(BFLOAT16.type(22 - np.log(x.numel() + np.exp(22))))
