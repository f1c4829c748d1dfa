"""The elementary functions are accurate over their whole range, and give the same bits on every target."""

import ctypes
import dataclasses
import functools
import hashlib
import inspect
import itertools
import math
import os
import sys

import numpy as np
import pytest
import scipy.special
from llvmlite import binding, ir
from mpmath import mp

from bitforbit.core import lanes
from bitforbit.core.lanes import functions, llvm

FLOATS = ["float32", "float64"]
CASES = [(name, dtype) for name in functions.__all__ for dtype in FLOATS]
BOUNDS = {"float32": 2, "float64": 1}

# Where a function changes its method, overflows, underflows or is ill-conditioned.
SEAMS = [
    0.1733,
    0.3466,
    0.4142,
    0.5,
    0.7071,
    0.7854,
    0.875,
    1,
    1.4142,
    2,
    2.4142,
    4,
    6,
    9,
    10,
    17,
    19,
    27,
    37,
]
SEAMS += [87.34, 88.72, 89.42, 103.97, 128, 149, 708.4, 709.78, 710.48, 745.13, 1024, 1074]
SEAMS += [2.0**-27, 2.0**-12, 2.0**17, 2.0**32]

# Of float32 and float64 results. Users keep results too: a change here breaks a promise.
GOLDEN = {
    "arccos": ("bd52e89339fc", "017c5c7463a1"),
    "arccosh": ("849c1d20f1ba", "99c8fc128b1a"),
    "arcsin": ("19260a25fdd0", "bfaf25a05a30"),
    "arcsinh": ("cb332c561193", "450e589fa1cc"),
    "arctan": ("66ffebeb3ccc", "24f2fd46d816"),
    "arctan2": ("da882b49feee", "602350bb5f1e"),
    "arctanh": ("44cd00ec6ed6", "ad93b82da0f0"),
    "cbrt": ("4a93539f3961", "be37df0df740"),
    "cos": ("a89ece60a5be", "d3816cb31ac8"),
    "cosh": ("0a779e2a5f34", "3a5b8f9f0999"),
    "erf": ("c14911eac8ef", "3364894757ee"),
    "erfc": ("2b0849416960", "25b12949de61"),
    "exp": ("dd2a85652ba5", "0ca500df9789"),
    "exp2": ("a3830ee6ddab", "d7eca3bebb3b"),
    "expm1": ("38b144b97ba6", "38abaf374485"),
    "hypot": ("01ffb9def077", "11d732e5bf72"),
    "log": ("be9b2af35fe0", "dec65e028f7b"),
    "log1p": ("3f4655dbeaa6", "a2450a5855a3"),
    "log2": ("42b2e8c0c990", "f5b14e3ee4a6"),
    "log10": ("49cb011a81c6", "56d6f20cd012"),
    "logaddexp": ("f53ff7385265", "46cf3031610a"),
    "power": ("2c47a32805ca", "d06292691633"),
    "sigmoid": ("b88fad0d6c88", "120435d1fc0e"),
    "sin": ("cf336d657a23", "97b5d980adc5"),
    "sinh": ("63759ec0dcfd", "60dc431c088c"),
    "tan": ("8586f40ef372", "a916c0b4e3fc"),
    "tanh": ("54073a6933d0", "b2eed4bcaa33"),
}


@functools.cache
def program(name, dtype):
    function = getattr(functions, name)
    return lanes.trace(function, **dict.fromkeys(inspect.signature(function).parameters, dtype))


def by_numpy(name, dtype, arguments):
    return lanes.to_numpy(program(name, dtype))(*arguments)[0]


@functools.cache
def compiled(traced, width=16):
    """A loop over arrays, compiled with no optimisation pass."""
    word, values = ir.IntType(64), [*traced.arguments, *traced.results]
    kinds = [llvm.vector_type(operand.dtype, width).as_pointer() for operand in values]
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [word, *kinds]), "loop")
    entry, body, end = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    builder = ir.IRBuilder(body)
    index = builder.phi(word)
    *sources, target = (builder.gep(pointer, [index]) for pointer in function.args[1:])
    (result,) = llvm.emit(builder, traced, [builder.load(source, align=4) for source in sources], width)
    builder.store(result, target, align=4)
    following = builder.add(index, word(1))
    index.add_incoming(word(0), entry)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_unsigned("<", following, function.args[0]), body, end)
    ir.IRBuilder(end).ret_void()

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(function.module)), machine)
    engine.finalize_object()

    def run(*arguments):
        count, kind = (
            len(arguments[0]),
            ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(values)),
        )
        arrays = [
            np.pad(argument, (0, -count % width)) if count % width else argument for argument in arguments
        ]
        arrays.append(np.empty(len(arrays[0]), values[-1].dtype))
        kind(engine.get_function_address("loop"))(
            -(-count // width), *(array.ctypes.data for array in arrays)
        )
        return arrays[-1][:count]

    return run


def by_llvm(name, dtype, arguments):
    return compiled(program(name, dtype))(*(np.ascontiguousarray(argument, dtype) for argument in arguments))


@functools.cache
def cuda_source(dtype):
    """A kernel for each function."""
    real, parts = lanes.C_TYPES[np.dtype(dtype)], []
    for name in functions.__all__:
        traced = dataclasses.replace(program(name, dtype), name=f"{name}_of")  # CUDA has taken the names.
        given = ", ".join(f"x[{n} * count + i]" for n in range(len(traced.arguments)))
        parts.append(f"""{lanes.to_cuda(traced)}
        extern "C" __global__ void each_{name}(const {real}* x, {real}* out) {{
            const int i = blockIdx.x * blockDim.x + threadIdx.x, count = gridDim.x * blockDim.x;
            {traced.name}({given}, out[i]);
        }}""")
    return "".join(parts)


def by_cuda(name, dtype, arguments):
    from bitforbit.core import cuda

    gpu, count = cuda.gpu(0), len(arguments[0])
    rows = np.pad(np.array(arguments, dtype), [(0, 0), (0, -count % 128)])
    with gpu.current():
        memory = cuda.Memory(gpu)
        given, out = memory.upload(rows), memory.zeros(rows.shape[1], rows.dtype)
        getattr(gpu.module(cuda_source(dtype)), f"each_{name}")(rows.shape[1] // 128, 128, given, out)
        return gpu.download(out)[:count]


def spread(random, dtype, count):
    """Any bits, everyday sizes, and both sides of each seam, by arithmetic that every machine agrees on."""
    info = np.finfo(dtype)

    def sized(low, high):
        return np.ldexp(2 * random.random(count) - 1, random.integers(low, high, count))

    kinds = [
        sized(info.minexp - info.nmant, info.maxexp + 1),
        sized(info.minexp - info.nmant, info.minexp + 5),
        sized(info.maxexp - 3, info.maxexp + 1),
        sized(-info.nmant - 5, 40),
        sized(-1, 3),
        sized(0, 11),
        random.choice(SEAMS, count) * random.choice([-1, 1], count) * (1 + sized(-8, -1)),
        random.choice(SEAMS, count) * random.choice([-1, 1], count) * (1 + sized(-info.nmant, -8)),
    ]
    return np.choose(random.integers(0, len(kinds), count), kinds)


@np.errstate(all="ignore")
def samples(name, dtype, count, seed=0):
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    x, y = spread(random, dtype, count), spread(random, dtype, count)
    most = random.random(count) < 0.8
    if name in ("log", "log2", "log10", "arccosh", "power"):
        x = np.where(most, abs(x), x)
    if name == "power":
        # Results of every size: the larger y log x is, the more it magnifies the logarithm's error.
        mantissa, exponent = np.frexp(abs(x))
        rough_log2 = exponent - 0.5 + 2.9 * (mantissa - 0.7071) / (mantissa + 0.7071)
        rough_log2 = np.where(abs(x - 1) < 0.3, 2.9 * (x - 1) / (x + 1), rough_log2)
        y = np.where(most, (2.1 * random.random(count) - 1.08) * info.maxexp / rough_log2, np.rint(y))
    elif name in ("arctan2", "hypot", "logaddexp"):
        y = np.where(random.random(count) < 0.5, x * (6 * random.random(count) - 3), y)
    return [column.astype(dtype) for column in (x, y)][: len(program(name, dtype).arguments)]


def specials(name, dtype):
    """Every combination of the values that C99 has rules for."""
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 2.5, 3]
    sizes += [2 / info.eps - 1, 2 / info.eps, info.max, np.inf, np.nan]
    values = [*sizes, *(-float(magnitude) for magnitude in sizes)]
    return list(
        np.array(list(itertools.product(values, repeat=len(program(name, dtype).arguments))), dtype).T
    )


@functools.cache
def erfc_nodes():
    """erfc and its slope at every 64th, in long double."""
    with mp.workprec(90):
        points = [mp.mpf(i) / 64 for i in range(28 * 64 + 1)]
        rows = map(mp.erfc, points), (-2 / mp.sqrt(mp.pi) * mp.exp(-x * x) for x in points)
        return np.array([[np.longdouble(mp.nstr(element, 25)) for element in row] for row in rows])


def long_erf(name, x):
    """SciPy has no long double, so this sums Taylor's series about the nearest node."""
    a = np.fmin(abs(x), 28)
    node = np.rint(a * 64) / 64
    value, term = erfc_nodes()[:, (node * 64).astype(int)]
    h, before, change = a - node, 0, 0
    for k in range(1, 20):
        change += term * h / k
        term, before = -2 * h * (node * term + h * before) / k, term
    if name == "erf":
        return np.where(np.isnan(x), x, np.copysign(1 - value - change, x))
    return np.where(np.isnan(x), x, np.where(x < 0, 2 - value - change, value + change))


@np.errstate(all="ignore")
def truth(name, arguments):
    """The C library's answer, in a wider type."""
    wider = np.float64 if arguments[0].dtype == np.float32 else np.longdouble
    if np.finfo(wider).nmant < np.finfo(arguments[0].dtype).nmant + 11:
        pytest.skip("long double is no wider than float64 here")
    x, *rest = (argument.astype(wider) for argument in arguments)
    if name in ("erf", "erfc"):
        return getattr(scipy.special, name)(x) if wider is np.float64 else long_erf(name, x)
    return 1 / (1 + np.exp(-x)) if name == "sigmoid" else getattr(np, name)(x, *rest)


@np.errstate(all="ignore")
def ulps(got, true, size=0):
    """In the last place of the true value, or of `size` if larger. Infinity counts as the next float."""
    info = np.finfo(got.dtype)
    end = np.ldexp(true.dtype.type(1), info.maxexp)
    exponent = np.frexp(np.clip(np.fmax(abs(true), size), info.tiny, info.max))[1]
    distance = abs(np.clip(got.astype(true.dtype), -end, end) - np.clip(true, -end, end))
    error = np.ldexp(distance, info.nmant + 1 - exponent)
    return np.where(np.isnan(error), np.where(np.isnan(got) == np.isnan(true), 0, np.inf), error)


def worst_error(name, dtype, arguments):
    # Where the result cancels, logaddexp is as accurate as its larger argument.
    size = abs(np.maximum(*arguments)) if name == "logaddexp" else 0
    return float(ulps(by_llvm(name, dtype, arguments), truth(name, arguments), size).max())


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.slow
def test_the_error_is_within_its_bound_over_the_whole_range(name, dtype):
    assert 0.49 < worst_error(name, dtype, samples(name, dtype, 50_000)) < BOUNDS[dtype]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_special_cases_are_c99s(name, dtype):
    arguments = specials(name, dtype)
    assert worst_error(name, dtype, arguments) < BOUNDS[dtype]
    with np.errstate(all="ignore"):
        got, expected = by_llvm(name, dtype, arguments), truth(name, arguments).astype(dtype)
    limits = (
        (expected == 0) | np.isinf(expected) | ~np.isfinite(arguments).all(0) | np.equal(arguments, 0).any(0)
    )
    limits &= (expected == np.rint(expected)) | np.isnan(expected)
    assert list(map(repr, got[limits])) == list(map(repr, expected[limits]))


def nearest_to_quarter_turns(dtype):
    """For each exponent, the mantissas of the last convergents of 2^e / (pi / 2): no others cancel more."""
    info, found = np.finfo(dtype), []
    with mp.workprec(1400):
        ratio = int(mp.ldexp(2 / mp.pi, 1300))
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        a, b, mantissas = 2 ** (1300 - exponent), ratio % 2 ** (1300 - exponent), [0, 1]
        while mantissas[-1] < 2 ** (info.nmant + 1):
            mantissas.append(a // b * mantissas[-1] + mantissas[-2])
            a, b = b, a % b
        found += [math.ldexp(convergent, exponent) for convergent in mantissas[-4:-1]]
    return np.array(found, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_hardest_angles_lose_nothing(dtype):
    angles = nearest_to_quarter_turns(dtype)
    assert {"float32": 16367173 * 2.0**72, "float64": 6381956970095103 * 2.0**797}[dtype] in angles.tolist()
    for name in "sin", "cos", "tan":
        with mp.workprec(80):
            pairs = zip(
                by_llvm(name, dtype, [angles]).tolist(), map(getattr(mp, name), angles.tolist()), strict=True
            )
            errors = [
                mp.ldexp(abs(got - true), np.finfo(dtype).nmant + 1 - mp.frexp(true)[1])
                for got, true in pairs
            ]
        assert max(errors) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", FLOATS)
def test_what_the_type_holds_exactly_comes_out_exactly(dtype):
    info = np.finfo(dtype)
    n, tens = np.arange(info.minexp - info.nmant, info.maxexp), np.arange(11 if dtype == "float32" else 23)
    twos, powers_of_ten, whole = (
        np.ldexp(1.0, n),
        [float(10**k) for k in tens.tolist()],
        np.arange(-255.0, 256),
    )
    (x,), (p, q) = samples("exp", dtype, 20_000), np.indices((60, 60)).reshape(2, -1)
    cubes = whole * whole * whole
    cases = [
        ("exp", [0], 1), ("log", [1], 0), ("exp2", [n], twos), ("log2", [twos], n),
        ("log10", [powers_of_ten], tens), ("power", [10, tens], powers_of_ten), ("power", [2, n], twos),
        ("power", [x, 1], x), ("power", [whole, 3], cubes), ("power", [whole * whole, 0.5], abs(whole)),
        ("cbrt", [cubes], whole), ("cbrt", [twos[n % 3 == 0]], np.ldexp(1.0, n[n % 3 == 0] // 3)),
        ("hypot", [p * p - q * q, 2 * p * q], p * p + q * q), ("hypot", [x, 0], abs(x)),
        ("tanh", [[-np.inf, 1e17, np.inf]], [-1, 1, 1]),
    ]  # fmt: skip
    got = [by_llvm(name, dtype, np.broadcast_arrays(*map(np.atleast_1d, given))) for name, given, _ in cases]
    assert [case[0] for case, computed in zip(cases, got, strict=True) if (computed != case[2]).any()] == []


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("target", [by_numpy, by_llvm, pytest.param(by_cuda, marks=pytest.mark.gpu)])
def test_every_target_gives_the_golden_bits(target, dtype):
    def digest(name):
        given = np.hstack([samples(name, dtype, 8000), specials(name, dtype)])
        got = target(name, dtype, given)
        return hashlib.sha256(np.where(np.isnan(got), np.nan, got).tobytes()).hexdigest()[:12]

    expected = {name: both[FLOATS.index(dtype)] for name, both in GOLDEN.items()}
    assert {name: digest(name) for name in functions.__all__} == expected


@pytest.mark.parametrize("width", [1, 4, 64])
def test_a_lane_does_not_depend_on_the_width_or_on_its_neighbours_slow_path(width):
    (x,) = samples("sin", "float64", 4096)
    assert np.array_equal(
        compiled(program("sin", "float64"), width)(x), by_numpy("sin", "float64", [x]), True
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("capability", [*(pytest.param(old, marks=pytest.mark.slow) for old in (75, 89)), 90])
def test_every_function_compiles_for_cuda(dtype, capability):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    code = nvrtc.cubin(cuda_source(dtype), capability)
    assert [name for name in functions.__all__ if f".text.each_{name}\0".encode() not in code] == []


def test_an_integer_is_rejected():
    with pytest.raises(TypeError, match="not defined for int32"):
        lanes.trace(functions.exp, x=np.int32)


def every_float32(name):
    """The worst error of all 2^32, against the float64 function."""
    function = getattr(functions, name)

    def error(x):
        got, true = function(x).astype(np.float64), function(x.astype(np.float64))
        a, b = (
            lanes.where(abs(array) > 2.0**128, lanes.copysign(2.0**128, array), array)
            for array in (got, true)
        )
        size = lanes.minimum(lanes.maximum(abs(true), 2.0**-126), 2.0**127)
        distance = abs(a - b) * 2.0**23 / (size.view(np.uint64) >> 52 << 52).view(np.float64)
        lost = lanes.where(got.equals(got) ^ true.equals(true), got.alike(np.inf), 0)
        return lanes.maximum(distance, lost).astype(np.float32)

    run, block = compiled(lanes.trace(error, x=np.float32)), np.arange(2**17, dtype=np.uint32)
    return max(run((block + start).view(np.float32)).max() for start in range(0, 2**32, len(block)))


@pytest.mark.skipif("BITFORBIT_SWEEP" not in os.environ, reason="takes minutes; set BITFORBIT_SWEEP=1")
def test_a_long_sweep_stays_within_the_bounds():
    for name, dtype in CASES:
        worst = max(worst_error(name, dtype, samples(name, dtype, 100_000, seed)) for seed in range(200))
        if dtype == "float32" and len(program(name, dtype).arguments) == 1:
            worst = max(worst, every_float32(name))
        sys.stdout.write(f"{name} {dtype} {worst:.4f} ULP\n")
        assert worst < BOUNDS[dtype]
