"""Element-wise results against NumPy's, bit for bit."""

import hashlib
import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from fuse.comparing import assert_same, outcome

from bitforbit import fuse

FLOATS = ["float16", "float32", "float64"]
WHOLE = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
UNARY = (
    "negative positive absolute fabs sign square sqrt floor ceil trunc rint isnan isinf isfinite "
    "signbit invert "
    "logical_not deg2rad rad2deg"
)
BINARY = (
    "add subtract multiply divide floor_divide remainder fmod copysign less less_equal greater greater_equal "
    "equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor left_shift "
    "right_shift heaviside"
)
TRANSCENDENTAL = "exp exp2 expm1 log log2 log10 log1p tanh sinh cosh sin cos tan arcsin arccos arctan cbrt"


def awkward(dtype):
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        edges = [
            0,
            1,
            2,
            3,
            7,
            8,
            31,
            32,
            63,
            64,
            100,
            limits.max,
            limits.max - 1,
            limits.min,
            limits.min + 1,
        ]
        return np.array(
            [*edges, *([-1, -2, -7] if limits.min else []), *rng.integers(0, limits.max, 4, dtype)], dtype
        )
    limits = ml_dtypes.finfo(dtype)
    sizes = [
        0,
        limits.smallest_subnormal,
        limits.smallest_normal,
        0.1,
        0.5,
        1,
        1.5,
        2.5,
        3,
        7.3,
        1000,
        limits.max,
    ]
    sizes = np.array([*sizes, np.inf, *rng.random(3) * 50], np.float64)
    return np.array([*sizes, *-sizes, np.nan]).astype(dtype)


def defined(names, *arguments):
    found = []
    for name in names.split():
        try:
            with np.errstate(all="ignore"):
                getattr(np, name)(*arguments)
        except TypeError:
            continue
        found.append(getattr(np, name))
    return found


@pytest.mark.parametrize("dtype", ["bool", *WHOLE, *FLOATS])
def test_exact_ufuncs_give_numpys_bits_and_types(everywhere, dtype):
    values = awkward(dtype)
    x, y = np.repeat(values, len(values)), np.tile(values, len(values))
    unary, binary = defined(UNARY, x), defined(BINARY, x, y)
    assert len(unary) > 10 and len(binary) > 15
    everywhere(lambda x, y: [*(ufunc(x) for ufunc in unary), *(ufunc(x, y) for ufunc in binary)], x, y)


def test_bfloat16_computes_as_ml_dtypes_does(everywhere, request):
    if "cupy" in request.node.name:
        pytest.skip("CuPy has no bfloat16")
    values = awkward(ml_dtypes.bfloat16)
    x, y = np.repeat(values, len(values)), np.tile(values, len(values))
    everywhere(lambda x, y: (x + y, x * y - x, x / y, np.sqrt(x), x < y, x.astype(np.float64)), x, y)


@pytest.mark.parametrize("first", ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", *FLOATS])
@pytest.mark.slow
def test_mixed_types_are_promoted_as_numpy_does(check, first):
    others = [awkward(dtype)[None] for dtype in ["bool", *WHOLE, *FLOATS]]
    check(
        lambda x, *others: [(x * y, x < y, x == y, np.where(x, x, y)) for y in others],
        awkward(first)[:, None],
        *others,
    )


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "uint64", "float16", "float32"])
def test_python_numbers_are_weak_and_numpys_are_not(check, dtype):
    def mixed(x, *numbers):
        return (
            [(x * number, number + x, x > number) for number in (*numbers, 3, 0.1, True)],
            x < -1,
            x != 2**62,
            x >= 300,
        )

    check(mixed, awkward(dtype), 2, 0.3, np.float64(0.3), np.float32(0.3), np.int64(5), np.uint8(5), True)


@pytest.mark.parametrize("dtype", ["bool", *WHOLE, *FLOATS])
def test_casts_that_numpy_defines(everywhere, dtype):
    x = awkward(dtype)
    fitting = np.clip(np.nan_to_num(x), 0, 127) if x.dtype.kind == "f" else x
    everywhere(
        lambda x, y: [*(x.astype(to) for to in ["bool", *FLOATS]), *(y.astype(to) for to in WHOLE)],
        x,
        fitting,
    )


def test_every_float16_is_read_and_every_boundary_rounds_once(everywhere):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float64))
    ties = np.append((finite[1:] + finite[:-1]) / 2, [65520, -65520, 1e300, 1e-300])
    near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    everywhere(lambda h, x: (h.astype("f4"), -h, x.astype("f2"), x.astype("f4").astype("f2")), halves, near)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_out_of_range_saturate_and_nan_gives_zero(everywhere, dtype):
    def saturated(x):
        def one(value, limits):
            return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))

        return [np.array([one(value, np.iinfo(to)) for value in x.tolist()], to) for to in WHOLE]

    everywhere(lambda x: [x.astype(to) for to in WHOLE], awkward(dtype), oracle=saturated)


def test_no_product_is_contracted(everywhere):
    a, b = np.full(40, 2396747, np.float32), np.full(40, 7, np.float32)
    everywhere(
        lambda a, b, c, d: a * b - c * d, a, b, a.copy(), b.copy(), oracle=lambda *_: np.zeros(40, "f4")
    )


def test_division_is_true_division(everywhere):
    x = np.random.default_rng(1).standard_normal(1000)
    assert (x / 0.001 != x * 1000).any()
    everywhere(lambda x, d: (x / 0.001, x / d, x / 4, x.astype("f4") / 0.001, x * 1e-310 / 1024), x, 0.001)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_pass_through_extremes(everywhere, dtype):
    values = [np.nan, np.inf, -np.inf, 1, -2]
    x, y, z = (np.array(column, dtype) for column in zip(*itertools.product(values, repeat=3), strict=True))

    def extremes(x, y, z):
        return (
            np.minimum(x, y),
            np.maximum(x, y),
            np.fmin(x, y),
            np.fmax(x, y),
            np.clip(x, y, z),
            x.clip(0, None),
        )

    everywhere(extremes, x, y, z)


def test_a_tie_of_zeros_goes_to_the_second(everywhere):
    zeros = np.array([0.0, -0.0] * 20)
    everywhere(lambda a, b: (np.minimum(a, b), np.maximum(a, b)), zeros, -zeros, oracle=lambda a, b: (b, b))
    everywhere(lambda a: (np.clip(a, 0.0, 1.0), np.clip(a, -1.0, 0.0)), zeros, oracle=lambda a: (a, a))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_short_powers_are_square_root_and_reciprocal(everywhere, dtype):
    x = np.concatenate([awkward(dtype), np.random.default_rng(2).random(500).astype(dtype)])
    expected = lambda x, p: (x * x, np.sqrt(x), 1 / x, x, np.ones_like(x), np.sqrt(x))  # noqa: E731
    everywhere(lambda x, p: (x**2, x**0.5, x**-1, x**1, x**0, x**p), x, 0.5, oracle=expected)


def test_squared_bools_have_numpys_types(check):
    check(lambda x: (x**2, x[0] ** 2, x**3), np.array([True, False]))


def test_integer_powers_wrap(everywhere):
    x, exponents = awkward("int32"), np.arange(len(awkward("int32")), dtype=np.int32)
    everywhere(lambda x, e, n: (x**3, x**0, x**n, x**e, 2**e, (x > 0) ** 2), x, exponents, 5)


def test_out_and_where(check):
    def fill(x, y, out):
        np.add(x, y, out=out)
        np.divide(x, y, out=out[::-1], where=y > 0)
        np.multiply(x, 2, x)
        return np.negative(x, dtype=np.float32), np.greater(x, 0, out=np.empty(x.shape)), *np.divmod(x, y)

    check(fill, *np.random.default_rng(3).standard_normal((2, 30)), np.zeros(30, np.float32))


def test_functions_that_are_not_ufuncs(check):
    def others(x, n):
        chosen = np.select([x > 1, x < -1], [x, 2 * x], 0.5)
        clipped = np.clip(n, -1000, 3), n.clip(max=2), np.clip(x, x[::-1], 2)
        return chosen, np.round(x, 2), x.round(-1), np.round(x), np.nan_to_num(x), np.outer(n, n), *clipped

    check(
        others, np.append(np.random.default_rng(4).standard_normal(40) * 9, [np.nan, np.inf]), awkward("int8")
    )


def _transcendentals(x):
    special = scipy.special.erf(x), scipy.special.erfc(x), scipy.special.expit(x)
    pairs = np.arctan2(x, x[::-1]), np.hypot(x, x[::-1]), abs(x) ** x[::-1], x**3, x**4, x**-2
    return [*(getattr(np, name)(x) for name in TRANSCENDENTAL.split()), *special, *pairs]


def _spread(dtype):
    return np.concatenate([awkward(dtype), (np.arange(-300, 301) ** 3 / 700_001).astype(dtype)])


@pytest.mark.parametrize(("dtype", "ulps"), [("float32", 2), ("float64", 1)])
def test_transcendentals_are_close_to_a_wider_numpy(dtype, ulps):
    if dtype == "float64" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("long double is no wider than double here")

    def named(x):
        return [
            *(getattr(np, name)(x) for name in TRANSCENDENTAL.split()),
            abs(x) ** x[::-1],
            x**3,
            x**4,
            x**-2,
        ]

    x = _spread(dtype)
    with np.errstate(all="ignore"):
        for got, wide in zip(fuse.jit(named)(x), named(x.astype(np.longdouble)), strict=True):
            finite = np.isfinite(wide.astype(dtype))
            assert_same(got[~finite], wide[~finite].astype(dtype))
            spacing = np.spacing(np.minimum(abs(wide[finite]).astype(dtype), np.finfo(dtype).max / 2))
            assert (abs(got[finite] - wide[finite]) / spacing).max() < ulps


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_small_integer_powers_are_within_an_ulp_over_the_whole_range(dtype):
    exponents, limits, rng = [*range(-8, -1), *range(3, 9)], np.finfo(dtype), np.random.default_rng(5)
    for exponent in exponents:
        low, high = sorted([(limits.minexp - limits.nmant) / exponent, limits.maxexp / exponent])
        x = (2 ** rng.uniform(low, high, 300) * rng.choice([-1, 1], 300)).astype(dtype)
        got = fuse.jit(lambda x, n: x**n)(
            np.append(x, np.array([0.0, -0.0, -np.inf, np.nan], dtype)), exponent
        )
        for value, result in zip(x.tolist(), got[:300], strict=True):
            error = abs(Fraction(float(result)) - Fraction(value) ** exponent)
            assert error < Fraction(float(np.spacing(abs(result))))
        with np.errstate(all="ignore"):
            assert_same(got[300:], np.array([0.0, -0.0, -np.inf, np.nan], dtype) ** exponent)


@pytest.mark.slow
def test_transcendentals_have_the_same_bits_everywhere(everywhere):
    fast = fuse.jit(_transcendentals)
    for dtype in FLOATS:
        everywhere(fast, _spread(dtype), oracle=fast.reference)


def test_a_mixed_program_has_a_known_digest(everywhere):
    """It pins what NumPy cannot: the order of sums and the bits of transcendentals."""

    def program(x):
        y = np.tanh(x[1:] - x[:-1]) * np.exp(-(x[1:] ** 2)) + np.log1p(abs(x[:-1])) ** 1.5 + x[1:] ** 3
        return y.sum(), y.mean(0), y.astype(np.float32).sum(1), np.sin(y * 1e-310)

    x = (np.arange(1100 * 35).reshape(1100, 35) * 7919 % 10007 - 5000) / 1024
    everywhere(fast := fuse.jit(program), x, oracle=fast.reference)
    digest = hashlib.sha256(b"".join(result.tobytes() for result in outcome(fast, [x], "cpu")[0]))
    assert digest.hexdigest()[:16] == "3df58ee942573879"
