"""Every target gives the bits of plain NumPy."""

import math
import operator
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

from bitforbit.core import jit, lanes
from bitforbit.core.lanes import vectors

FLOATS, INTEGERS = ["float32", "float64"], ["int32", "int64", "uint32", "uint64"]
COUNT = 4096


def bits_of(dtype):
    return np.dtype(f"u{np.dtype(dtype).itemsize}")


def values(dtype):
    """Three rows: every pair of special values, then random bits, subnormals and everyday numbers."""
    dtype, random = np.dtype(dtype), np.random.default_rng(7)
    rows = random.integers(0, 2 ** (8 * dtype.itemsize), (3, COUNT), bits_of(dtype)).view(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        special = [
            0,
            1,
            1 + info.eps,
            info.smallest_subnormal,
            info.tiny,
            info.tiny / 2,
            info.max,
            np.inf,
            np.nan,
        ]
        special += [0.5, 2.5, 2.0**31, 2.0**32, 2.0**63, 2.0**64]
        special += [-number for number in special]
        rows[:, 1024:2048] = random.uniform(-2, 2, (3, 1024)) * info.tiny
        rows[:, 2048:] = random.uniform(-8, 8, (3, COUNT - 2048))
    else:
        info = np.iinfo(dtype)
        special = [0, 1, 2, 2**24 + 1, info.min, info.min + 1, info.max // 2 + 1, info.max - 1, info.max]
        special += [-1] if info.min else []
    pairs = np.reshape(np.meshgrid(*[np.array(special, dtype)] * 2), (2, -1))
    rows[:2, : pairs.shape[1]] = pairs
    return rows


def exactly_fused(a, b, c):
    if not (np.isfinite(a) and np.isfinite(b) and a and b):
        return a * b + c
    if not np.isfinite(c):
        return c
    info, exact = np.finfo(a.dtype), Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()  # The latter is a power of 2.
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = abs(round(exact / unit) * unit)
    return (-1.0 if exact < 0 else 1.0) * (float(size) if size < 2**info.maxexp else math.inf)


class Plain:
    """What the functions of `lanes` mean."""

    where, sqrt = staticmethod(np.where), staticmethod(np.sqrt)
    equals, differs = staticmethod(operator.eq), staticmethod(operator.ne)

    floor, ceil, trunc, rint, copysign, fmod = np.floor, np.ceil, np.trunc, np.rint, np.copysign, np.fmod

    @staticmethod
    def constant(value, dtype):
        return np.array(value, dtype)

    @staticmethod
    def rarely(condition, usual, function, *arguments):
        return np.where(condition, function(*arguments), usual)

    @staticmethod
    def fma(a, b, c):
        return np.array(list(map(exactly_fused, a, b, c)), a.dtype)

    @staticmethod
    def quotient(a, b):
        pairs = zip(a.tolist(), np.broadcast_to(b, a.shape).tolist(), strict=True)
        bits = [int(Fraction(x, y) if y else 0) % 2 ** (8 * a.dtype.itemsize) for x, y in pairs]
        return np.array(bits, bits_of(a.dtype)).view(a.dtype)

    @staticmethod
    def saturate(a, dtype):
        info = np.iinfo(dtype)
        return np.array([0 if x != x else int(min(max(x, info.min), info.max)) for x in a.tolist()], dtype)

    @staticmethod
    def shifted_down(a, b):
        width = 8 * a.dtype.itemsize
        return np.array([int(x) >> int(y) % width for x, y in zip(a, b, strict=True)], a.dtype)

    @staticmethod
    def minimum(a, b):
        return np.array([x if x < y else y for x, y in zip(a, b, strict=True)], a.dtype)

    @staticmethod
    def maximum(a, b):
        return np.array([x if x > y else y for x, y in zip(a, b, strict=True)], a.dtype)

    @staticmethod
    def popcount(a):
        return np.array([int(element).bit_count() for element in a], a.dtype)

    @staticmethod
    def shifted(a, b):
        width = 8 * a.dtype.itemsize
        bits = [(int(x) << int(y) % width) % 2**width for x, y in zip(a, b, strict=True)]
        return np.array(bits, bits_of(a.dtype)).view(a.dtype)


class Traced:
    where, sqrt, maximum, popcount = lanes.where, lanes.sqrt, lanes.maximum, lanes.popcount
    equals, differs = lanes.Expr.equals, lanes.Expr.differs
    shifted, shifted_down = operator.lshift, operator.rshift
    floor, ceil, trunc, rint, copysign = lanes.floor, lanes.ceil, lanes.trunc, lanes.rint, lanes.copysign
    fma, fmod, quotient, saturate = lanes.fma, lanes.fmod, lanes.quotient, lanes.saturate
    constant, minimum, rarely = lanes.constant, lanes.minimum, lanes.rarely


def everything(m, a, b, c):
    """Each operation that the type has, by name."""
    kind, width = a.dtype.kind, 8 * a.dtype.itemsize
    found = {"add": a + b, "sub": a - b, "mul": a * b, "unfused": a * b + c, "in order": (a + b) - b}
    found |= {"reflected": 3 - a, "where": m.where(a < b, c, 5), "maximum": m.maximum(a, b)}
    tests = {"<": a < b, "<=": a <= b, ">": a > b, ">=": a >= b, "==": m.equals(a, b), "!=": m.differs(a, b)}
    tests |= {"and": (a < b) & (b < c), "or": (a < b) | (b < c), "xor": (a < b) ^ (b < c), "not": ~(a < b)}
    tests |= {"where of tests": m.where(a < b, b < c, True), "reflected test": True ^ (a < b)}
    found |= {"neg": -a, "minimum": m.minimum(a, b), "typed": a * m.constant(7, a.dtype)}
    found |= {"rarely": m.rarely(m.equals(a, b), c, operator.mul, a, b)}
    found |= {"often": m.rarely(a < b, c, operator.mul, b, c)}
    found |= {"nested": m.rarely(a < b, c, lambda x, y: m.rarely(x < y, x, operator.sub, x, y), b, c)}
    found |= {name: test.astype(np.uint32) for name, test in tests.items()}
    found |= {"bool to float": (a < b).astype(np.float32)}
    found |= {f"as {to}": a.astype(to) for to in FLOATS + (INTEGERS if kind != "f" else [])}
    if kind == "f":
        tiniest = np.finfo(a.dtype).smallest_subnormal
        found |= {"div": a / b, "third": a / 3, "inverse": 1 / a, "sqrt": m.sqrt(a), "abs": abs(a)}
        found |= {"constant": a * 0.275, "subnormal": a + tiniest, "zero": a + 0.0, "minus zero": a * -0.0}
        found |= {"infinity": m.where(a < np.inf, a, -np.inf), "view": a.view(bits_of(a.dtype))}
        found |= {"fma": m.fma(a, b, c), "residue": m.fma(a, b, -(a * b)), "fmod": m.fmod(a, b)}
        found |= {"floor": m.floor(a), "ceil": m.ceil(a), "trunc": m.trunc(a), "rint": m.rint(a)}
        found |= {"copysign": m.copysign(a, b)} | {f"saturate {to}": m.saturate(a, to) for to in INTEGERS}
    else:
        found |= {"&": a & b, "|": a | b, "^": a ^ b, "~": ~a, "view": a.view(f"float{width}")}
        found |= {"<<": a << 5, ">>": a >> 5, "<< most": a << width - 1, ">> most": a >> width - 1}
        found |= {
            "<< each": m.shifted(a, b),
            ">> each": m.shifted_down(a, b),
            "reflected bits": 9 ^ (5 | (12 & a)),
        }
        found |= {"quotient": m.quotient(a, b), "by small": m.quotient(a, b >> width - 4)}
        found |= {"by 7": m.quotient(a, 7), "by 0": m.quotient(a, 0)}
        found |= {"wraps": (a + 1 > a).astype(np.int32), "largest": a ^ int(np.iinfo(a.dtype).max)}
    if kind == "u":
        found |= {"popcount": m.popcount(a)}
    return found


def program_for(dtype):
    def operations(a, rest):
        return everything(Traced, a, *rest).values()

    return lanes.trace(operations, a=dtype, rest=(dtype, 2))


def by_numpy(program, rows):
    return lanes.to_numpy(program)(rows[0], tuple(rows[1:]))


def by_vectors(program, rows):
    outs = tuple(np.empty(COUNT, result.dtype) for result in program.results)
    # Numba indexes a mixed tuple by literals alone, so the stores are written out.
    stores = "".join(f"\n        store(outs[{n}], i, results[{n}])" for n in range(len(outs)))
    scope = {
        "__name__": __name__,
        "f": vectors.to_numba(program),
        "load": vectors.load,
        "store": vectors.store,
    }
    exec(
        f"def loop(a, b, c, outs):\n    for i in range(0, {COUNT}, {vectors.WIDTH}):\n"
        f"        results = f(load(a, i), (load(b, i), load(c, i))){stores}",
        scope,
    )
    jit.kernel(scope["loop"])(*rows, outs)
    return outs


def cuda_source(program):
    given = lanes.C_TYPES[program.arguments[0].dtype]
    outs = ", ".join(f"{lanes.C_TYPES[result.dtype]}* out{n}" for n, result in enumerate(program.results))
    results = ", ".join(f"out{n}[i]" for n in range(len(program.results)))
    return f"""{lanes.to_cuda(program)}
    extern "C" __global__ void each(const {given}* rows, {outs}) {{
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        const {given} rest[] = {{rows[{COUNT} + i], rows[2 * {COUNT} + i]}};
        {program.name}(rows[i], rest, {results});
    }}"""


def by_cuda(program, rows):
    from bitforbit.core import cuda

    gpu = cuda.gpu(0)
    with gpu.current():
        memory = cuda.Memory(gpu)
        given, outs = memory.upload(rows), [memory.zeros(COUNT, result.dtype) for result in program.results]
        gpu.module(cuda_source(program)).each(COUNT // 128, 128, given, *outs)
        return [gpu.download(out) for out in outs]


def same_bits(got, expected):
    """A NaN's sign and payload aside."""
    bits = bits_of(expected.dtype)
    same = (got.view(bits) == expected.view(bits)) | (np.isnan(got) & np.isnan(expected))
    return got.dtype == expected.dtype and bool(same.all())


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("target", [by_numpy, by_vectors, pytest.param(by_cuda, marks=pytest.mark.gpu)])
def test_every_operation_gives_numpys_bits(target, dtype):
    rows = values(dtype)
    with np.errstate(all="ignore"):
        expected = everything(Plain, *rows)
    pairs = zip(expected, target(program_for(dtype), rows), strict=True)
    assert [name for name, got in pairs if not same_bits(got, expected[name])] == []


def test_the_values_would_show_fusing_and_flushing():
    a, b, c = values("float32")
    with np.errstate(all="ignore"):
        assert not same_bits((a.astype(np.float64) * b + c).astype(np.float32), a * b + c)
        assert not same_bits(np.where(abs(a + b) < np.finfo(np.float32).tiny, (a + b) * 0, a + b), a + b)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("capability", [*(pytest.param(old, marks=pytest.mark.slow) for old in (75, 89)), 90])
def test_every_operation_compiles_for_cuda(dtype, capability):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    assert b".text.each" in nvrtc.cubin(cuda_source(program_for(dtype)), capability)


@pytest.mark.parametrize("dtype", FLOATS)
def test_numpys_fma_rounds_once_at_ties_and_at_both_ends_of_the_range(dtype):
    info, random = np.finfo(dtype), np.random.default_rng(3)
    # Few set bits make ties, and a last bit far below them decides which way they go.
    a, b, c = random.choice([-1, 1], (3, 9000)) * (
        1 + (2.0 ** -random.integers(1, info.nmant + 1, (2, 3, 9000)) * [[[1]], [[-0.5]]]).sum(0)
    )
    scale = random.choice([info.minexp - info.nmant, info.minexp - 2, 0, info.maxexp - 1], 9000)
    scale += random.integers(-2, 3, 9000)
    gap = random.choice([-300, -2 * info.nmant, -info.nmant, 0, 20, info.nmant + 1], 9000)
    with np.errstate(all="ignore"):
        rows = np.ldexp([a, b, c], [scale // 2, scale - scale // 2, scale + gap]).astype(dtype)
        expected = Plain.fma(*rows)
    fused = lanes.to_numpy(lanes.trace(lanes.fma, a=dtype, b=dtype, c=dtype))
    assert same_bits(fused(*rows)[0], expected)
    assert fused(2, 3, 4)[0].shape == ()


def test_steps_come_after_their_operands_and_include_foreign_leaves():
    a, b = (lanes.Expr("load", np.dtype("int32"), value=name) for name in "ab")
    square = b * b
    total = square + a
    assert lanes.steps_of([total, a, square]) == [b, square, a, total]


def test_rendering_to_llvm_needs_no_numba():
    code = "import sys, bitforbit.core.lanes.llvm; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


SCALE = vectors.to_numba(lanes.trace(lambda x, by: x * by, x=np.int32, by=np.int32))


@jit.kernel
def scaled(array, by):
    (result,) = SCALE(vectors.load(array, 1), by)
    vectors.store(array, 1, result)
    return vectors.nonzero(result)


def test_a_scalar_stands_for_every_lane_and_a_store_touches_only_its_own():
    before = np.arange(1, vectors.WIDTH + 3, dtype=np.int32) % 3
    array, lanes_ = before.copy(), before[1:-1]
    assert scaled(array, -2) == sum(1 << i for i in np.flatnonzero(lanes_).tolist())
    assert array.tolist() == [before[0], *(-2 * lanes_), before[-1]]


def test_a_vector_of_the_wrong_type_is_rejected():
    with pytest.raises(TypeError, match="takes x as int32, not uint32"):
        jit.kernel(lambda array: SCALE(vectors.load(array, 0), 2)[0] is None)(
            np.zeros(vectors.WIDTH, np.uint32)
        )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda f, i: f + i, "cannot combine float32 with int32"),
        (lambda f, i: f * np.float64(2), "cannot combine float32 with float64"),
        (lambda f, i: np.float64(2) * f, "cannot combine float32 with float64"),
        (lambda f, i: lanes.where(f < 0, f, i), "cannot combine"),
        (lambda f, i: i * 0.5, "0.5 is not a int32"),
        (lambda f, i: i / i, "div is not defined for int32"),
        (lambda f, i: f & f, "and is not defined for float32"),
        (lambda f, i: f >> 1, "shr is not defined"),
        (lambda f, i: abs(i), "abs is not defined"),
        (lambda f, i: lanes.sqrt(i), "sqrt is not defined"),
        (lambda f, i: lanes.popcount(i), "popcount is not defined"),
        (lambda f, i: lanes.where(i, f, f), "where is not defined for int32"),
        (lambda f, i: i << 32, "cannot shift"),
        (lambda f, i: i >> -1, "cannot shift"),
        (lambda f, i: f.astype(np.int32), "do not convert"),
        (lambda f, i: i.astype(bool), "do not convert"),
        (lambda f, i: f.astype(np.float16), "no type float16"),
        (lambda f, i: f.view(np.int64), "cannot view"),
        (lambda f, i: -(f < 0), "neg is not defined for bool"),
        (lambda f, i: lanes.fma(i, i, i), "fma is not defined for int32"),
        (lambda f, i: lanes.quotient(f, f), "quotient is not defined"),
        (lambda f, i: lanes.saturate(f, np.float64), "cannot saturate"),
        (lambda f, i: lanes.where(f < 0, 1, 2), "no lane type"),
        (lambda f, i: lanes.rarely(f < 0, f, operator.neg, i), "cannot combine"),
        (lambda f, i: lanes.rarely(f < 0, f, lambda x: x + f, f), "not among its arguments"),
        (lambda f, i: f if f > 0 else f + 1, "cannot branch"),
    ],
)
def test_what_targets_would_disagree_on_is_a_type_error(function, message):
    with pytest.raises(TypeError, match=message):
        lanes.trace(function, f=np.float32, i=np.int32)


def test_a_program_may_be_deeper_than_pythons_stack_and_shares_its_steps():
    def triple_often(x):
        for _ in range(3000):
            x = x + x + x
        return x

    program = lanes.trace(triple_often, x=np.uint32)
    assert len(program.steps) == 6000
    assert lanes.to_numpy(program)([1])[0].tolist() == [pow(3, 3000, 2**32)]
