"""Matches and intervals, against NumPy's own functions and the binomial distribution."""

import ml_dtypes
import numpy as np
import pytest

from bitforbit import Error, audit
from bitforbit.audit.checks import confidence
from bitforbit.audit.data import floats
from bitforbit.audit.data.tolerances import difference
from bitforbit.audit.data.trees import freeze

FLOATS = [np.float16, np.float32, np.float64, ml_dtypes.bfloat16]


def wrong(expected, got, match, dtype=np.float32):
    return difference("x", np.array(expected, dtype), np.array(got, dtype), match).wrong


@pytest.mark.parametrize("dtype", FLOATS)
def test_ulps_count_the_steps_of_nextafter_across_zero_too(dtype):
    start = np.array([1, -1, 0, 3e-5, -2 * float(ml_dtypes.finfo(dtype).smallest_subnormal), 1000], dtype)
    moved = start
    for steps in range(1, 6):
        moved = np.nextafter(moved, np.array(np.inf, dtype))
        assert floats.ulps(start, moved).tolist() == [steps] * start.size
        assert wrong(start, moved, audit.Ulps(steps), dtype) == 0
        assert wrong(start, moved, audit.Ulps(steps - 1), dtype) == start.size


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("seed", range(3))
def test_close_judges_each_element_as_isclose_does(dtype, seed):
    rng = np.random.default_rng(seed)
    size = 2 * floats.CHUNK + 17
    expected = rng.standard_normal(size * (2 if dtype is np.complex128 else 1)).view(dtype)
    got = expected + rng.standard_normal(size) * 1e-4
    got[rng.integers(size, size=9)] = [np.nan, np.inf, -np.inf] * 3
    bad = ~np.isclose(got, expected, 1e-4, 5e-5)
    found = difference("x", expected, got, audit.Close(1e-4, 5e-5))
    assert (found.wrong, found.first, sum(found.histogram)) == (bad.sum(), (bad.argmax(),), bad.sum())
    errors = np.where(np.isfinite(got), np.abs(got - expected), 0)
    assert (found.max_error, found.worst) == (errors.max(), (errors.argmax(),))
    assert found.mean_error == pytest.approx(errors.mean())


@pytest.mark.parametrize("match", [audit.Bits(), audit.Ulps(2**40), audit.Close(np.inf, np.inf)], ids=str)
def test_nan_equals_only_nan_and_infinity_only_itself(match):
    other_nan = np.array([0xFFC0_1234], np.uint32).view(np.float32)
    assert wrong([np.nan], other_nan, match) == 0
    assert wrong([np.inf, -np.inf], [np.inf, -np.inf], match) == 0
    most = np.finfo(np.float32).max
    assert wrong([np.nan, 1, np.inf, np.inf, most], [1, np.nan, -np.inf, most, np.inf], match) == 5


def test_the_sign_of_zero_counts_for_bits_alone_unless_asked():
    counted = [audit.Bits(), audit.Ulps(1, signed_zeros=True), audit.Close(atol=1, signed_zeros=True)]
    assert [wrong([0.0], [-0.0], match) for match in counted] == [1, 1, 1]
    ignored = [audit.Bits(signed_zeros=False), audit.Ulps(0), audit.Close()]
    assert [wrong([0.0], [-0.0], match) for match in ignored] == [0, 0, 0]


def test_integers_take_no_relative_tolerance_and_do_not_wrap():
    assert wrong([10**6, 2**62], [10**6 + 1, 2**62 + 1], audit.Close(rtol=0.1), np.int64) == 2
    assert wrong([-128, 5], [127, 6], audit.Close(atol=1), np.int8) == 1
    assert wrong([True, False], [True, True], audit.Close(atol=9), bool) == 1


def test_a_cluster_of_errors_is_boxed():
    expected = np.ones((100, 70))
    got = expected.copy()
    got[96:, 64:] = 0
    assert "24 of 7,000 elements are wrong, all in [96:100, 64:70]" in str(
        difference("y", expected, got, audit.Bits())
    )


@pytest.mark.slow
def test_a_digest_names_no_library_layout_or_nan_payload():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    x = np.array([[1, np.nan], [-0.0, 4]], np.float32)
    other_nan = np.where(np.isnan(x), -np.float32("nan"), x)
    alike = [x, np.asfortranarray(x), x.astype(">f4"), other_nan, torch.tensor(x), jax.numpy.array(x)]
    assert len({freeze(value).digest for value in alike}) == 1
    assert freeze(torch.tensor(x).bfloat16()).digest == freeze(x.astype(ml_dtypes.bfloat16)).digest
    unlike = [x, x.ravel(), x.view(np.int32), x + 0, (x,), {"x": x}]
    assert len({freeze(value).digest for value in unlike}) == len(unlike)


@pytest.mark.parametrize("size", [1 << 18, (1 << 18) + 1])
def test_an_earlier_value_never_changes_a_digest(size):
    x = np.arange(size, dtype=np.float32)
    last_differs, earlier = np.append(x[:-1], np.float32(-1)), freeze((x, x))
    for value in (x, x), (x, last_differs), (x.view(np.int32), x), (x[None], x), (x[1:], x), {"x": x}:
        assert freeze(value, like=earlier) == freeze(value)


def test_nesting_and_parts_are_limited():
    loop = []
    loop.append(loop)
    with pytest.raises(Error, match="nested more than 32"):
        freeze(loop)
    with pytest.raises(Error, match="more than 10,000 parts"):
        freeze(tuple(range(10_001)))
    assert freeze(list(range(10_001))).leaves[0].shape == (10_001,)


def test_the_interval_of_twenty_is_the_sign_tests():
    found = confidence.of_median(range(1, 21))  # Tables give ranks 4 and 17 for 99%.
    assert (found.low, found.value, found.high) == (4, 10.5, 17)
    assert found.confidence == pytest.approx(0.9974, abs=1e-4)


@pytest.mark.parametrize(("count", "coverage"), [(2, 0.5), (7, 0.984375), (8, 0.9921875)])
def test_few_ratios_give_their_range_with_its_true_coverage(count, coverage):
    speedup = confidence.of_median(range(1, count + 1))
    assert (speedup.low, speedup.high, speedup.confidence) == (1, count, pytest.approx(coverage))


@pytest.mark.slow
def test_the_interval_covers_the_truth_through_drift_outliers_and_unequal_processes():
    rng, covered, decided = np.random.default_rng(0), 0, 0
    for _ in range(500):
        drift = np.linspace(1, 3, 20)
        noise = np.exp(0.05 * rng.standard_cauchy((4, 20)).clip(-50, 50)) * rng.lognormal(0, 0.02, (4, 1))
        times = drift * noise * [[2], [2], [1], [1]]
        found, controls = confidence.paired(times[:2].tolist(), times[2:].tolist())
        covered += found.low <= 2 <= found.high
        decided += found.low > 1
        assert len(controls) == 2
    assert covered >= 495 and decided >= 475
