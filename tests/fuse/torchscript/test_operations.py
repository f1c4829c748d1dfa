"""One operation at a time against eager PyTorch, through the interpreter. Kernels are test_programs.py's."""

import itertools
import math

import numpy as np
import pytest

from bitforbit import Error
from bitforbit.fuse.torchscript import load_ir

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
F = torch.nn.functional

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
WHOLE = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *WHOLE, *FLOATS]
SPECIAL = [0.0, -0.0, 0.5, -1.5, 2.5, 3.0, -3.0, 1e-40, 30.0, math.inf, -math.inf, math.nan]


def values(dtype, seed=0):
    """128 of them, so that eager's vector code takes all. Two seeds pair each special value with others."""
    rng = np.random.default_rng(seed)
    if not dtype.is_floating_point:
        return torch.tensor(
            rng.integers(1, 100, 128) * rng.choice([-1, 1], 128)
            if dtype != torch.bool
            else rng.integers(0, 2, 128)
        ).to(dtype)
    return torch.tensor([*rng.permutation(SPECIAL * 4), *rng.normal(0, 3, 80)]).to(dtype)


def ours(name, *operands):
    """Every operand is an argument, so numbers are run-time numbers."""

    def declared(value):
        if isinstance(value, list):
            return f"{declared(value[0])}[]"
        return "NoneType" if value is None else type(value).__name__

    names = ", ".join(f"%{at}" for at in range(len(operands)))
    inputs = ", ".join(f"%{at} : {declared(operand)}" for at, operand in enumerate(operands))
    (graph,) = load_ir(f"graph({inputs}):\n%y = aten::{name}({names})\nreturn (%y)")
    return graph.reference(*operands)


def assert_same(got, expected, zeros=True):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    if zeros and got.dtype.is_floating_point:
        assert torch.equal(got.signbit() & ~got.isnan(), expected.signbit() & ~got.isnan())


def assert_close(got, expected, floor=0.0):
    """Within 4 ULP, or of `floor` where terms of that size cancel."""
    kind = torch.finfo(expected.dtype)
    close = 4 * kind.eps if kind.bits > 16 else kind.eps
    torch.testing.assert_close(got, expected, rtol=close, atol=close * max(floor, kind.tiny), equal_nan=True)


@pytest.mark.parametrize("name", ["add", "mul", "div", "lt", "where", "clamp_min"])
def test_types_promote_as_in_pytorch(name):
    kinds = [torch.bool, torch.uint8, torch.int8, torch.int64, *FLOATS]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in kinds for shape in [(2,), ()]]
    pairs = list(itertools.product(tensors, [*tensors, True, 3, 2.5]))
    lead = [torch.tensor(True)] * (name == "where")
    for x, y in pairs[:: 1 if name == "add" else 5]:
        if name != "clamp_min" or torch.result_type(x, y) != torch.bool:
            assert_same(ours(name, *lead, x, y), getattr(torch, name)(*lead, x, y))


BINARY = (
    "add sub mul div eq ne lt le gt ge min max fmin fmax remainder fmod floor_divide logical_and logical_xor"
)


@pytest.mark.parametrize("name", BINARY.split())
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, *FLOATS], ids=str)
def test_exact_operations_on_two_tensors_give_eagers_bits(name, dtype):
    x, y = values(dtype), values(dtype, 1)
    if name in ("remainder", "fmod", "floor_divide") and dtype.is_floating_point:
        x, y = (t.where(t.abs() != torch.tensor(1e-40).to(dtype), 1) for t in (x, y))  # Eager's overflow.
    expected = getattr(torch, name)(x, y)
    if name == "floor_divide" and dtype in HALVES:  # Eager rounds after each of its steps, and we round once.
        expected = (x.float() // y.float()).to(dtype)
    assert_same(ours(name, x, y), expected, zeros=name[-3:] not in ("min", "max", "der"))


@pytest.mark.parametrize("name", ["__and__", "__or__", "__xor__", "__lshift__", "__rshift__", "pow"])
@pytest.mark.parametrize("dtype", WHOLE, ids=str)
def test_operations_on_integers_wrap_as_eagers_do(name, dtype):
    x, y = values(dtype) // 20, values(dtype, 1) // 8
    assert_same(ours(name, x, y), getattr(x, name)(y))


UNARY = (
    "neg abs sign floor ceil round trunc frac reciprocal square relu relu6 hardtanh hardswish hardsigmoid "
    "leaky_relu hardshrink isnan isinf isfinite logical_not nan_to_num"
)


@pytest.mark.parametrize("name", UNARY.split())
def test_exact_functions_give_eagers_bits(name):
    for dtype in FLOATS:
        assert_same(ours(name, values(dtype)), getattr(torch.ops.aten, name)(values(dtype)))


SMOOTH = (
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc sigmoid silu mish softplus elu selu celu log_sigmoid"
)


@pytest.mark.parametrize("name", SMOOTH.split())
def test_smooth_functions_are_within_a_few_ulp(name):
    for x in values(torch.bfloat16), values(torch.float32), values(torch.float64):
        assert_close(ours(name, x), getattr(torch.ops.aten, name)(x))


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_has_both_forms(form):
    for dtype in FLOATS:
        x = values(dtype).nan_to_num(1, 2, 3)
        assert_close(ours("gelu", x, form), F.gelu(x.double(), approximate=form).to(dtype), floor=1)


def test_integers_become_float32_in_a_function():
    assert_close(ours("sqrt", values(torch.int64)), values(torch.int64).sqrt())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_numbers_and_exponents_round_as_eagers_do(dtype):
    x, tenth = values(dtype), torch.tensor(0.1234567, dtype=torch.float64)
    for name, y in itertools.product(["mul", "div", "lt", "clamp_max"], [0.001, 7, tenth]):
        assert_same(ours(name, x, y), getattr(torch, name)(x, y))
    assert_same(ours("mul", tenth, x), tenth * x)
    assert_same(ours("add", x, tenth), x + tenth)
    for exponent in 0, 1, 2, 3.0, -1, -2:
        assert_same(ours("pow", x, exponent), x**exponent)
    for exponent in 0.5, -0.5, 1.7:
        positive = x.nan_to_num(1, 2, 3).abs()
        assert_close(ours("pow", positive, exponent), positive**exponent)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_number_added_to_a_half_stays_float32_as_on_cuda(dtype):
    x = values(dtype)
    assert_same(ours("add", x, 0.1234567), (x.float() + 0.1234567).to(dtype))
    assert_same(ours("rsub", x, 0.1234567), (0.1234567 - x.float()).to(dtype))


def test_alpha_is_one_fused_multiply_add():
    x, y = torch.tensor([-16777228.0]), torch.tensor([2396747.0])
    assert (ours("add", x, y, 7), ours("sub", -x, y, 7), ours("rsub", y, -x, 7)) == (1, -1, -1)
    assert_same(
        ours("sub", values(torch.int32), values(torch.int8), 3),
        values(torch.int32) - 3 * values(torch.int8).int(),
    )


def test_nan_passes_through_clamp_from_either_side_and_infinity_stays():
    x, low, high = (values(torch.float32, seed) for seed in range(3))
    for bounds in (low, high), (-1.0, None), (None, 2), (math.nan, 1.0), (0, math.inf), (3, -3):
        assert_same(ours("clamp", x, *bounds), x.clamp(*bounds), zeros=False)


def test_every_conversion_gives_eagers_bits():
    numbers = {torch.uint8: 0, torch.int8: 1, torch.int32: 3, torch.int64: 4, torch.bool: 11}
    numbers |= {torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bfloat16: 15}
    for source, (target, number) in itertools.product(DTYPES, numbers.items()):
        x = values(source)
        if source.is_floating_point:  # Rounding this twice, through float32, loses its last bit.
            x[0] = 1 + 2**-11 + 2**-30
            x = x.nan_to_num(0, 0, 0) if target in WHOLE else x
        assert_same(ours("to", x, number, False, False, None), x.to(target))


BLOCK = torch.arange(120.0).reshape(2, 3, 4, 5)
MOVED = BLOCK.permute(0, 3, 1, 2)
REARRANGEMENTS = [
    ("reshape", MOVED, [-1, 6]),
    ("flatten", BLOCK, 1, 2),
    ("unflatten", BLOCK, -2, [2, -1]),
    ("squeeze", BLOCK[:1, :, :1]),
    ("squeeze", BLOCK[:1, :, :1], -2),
    ("unsqueeze", BLOCK, -2),
    ("expand", BLOCK[:, :1], [2, -1, 3, 4, 5]),
    ("permute", BLOCK, [2, 0, -1, 1]),
    ("transpose", BLOCK, 1, -1),
    ("slice", BLOCK, 3, -4, 2**63 - 1, 2),
    ("slice", BLOCK, 1, 2, 1, 1),
    ("narrow", BLOCK, 2, -3, 2),
    ("select", BLOCK, -2, -1),
    ("chunk", BLOCK, 4, 3),
    ("split", BLOCK, [1, 3], 2),
    ("unbind", BLOCK, 1),
    ("cat", [BLOCK.half(), BLOCK[:, :1].long(), torch.empty(0)], -3),
    ("cat", [MOVED, MOVED], 1),
    ("stack", [BLOCK, -BLOCK], 2),
    ("flip", BLOCK, [0, -1]),
    ("roll", BLOCK, [1, -7], [1, 3]),
    ("contiguous", MOVED),
    ("clone", MOVED),
    ("add", MOVED, MOVED.contiguous()),
    ("mul", BLOCK[0, 0, 0, :, None, None], MOVED),
    ("masked_fill", BLOCK, BLOCK[0] > 7, -math.inf),
    ("index_put", BLOCK, [BLOCK[..., 0] > 9], torch.tensor(2.0)),
    ("div", values(torch.int32), values(torch.int32, 1) // 9 | 1, "trunc"),
    ("sum", BLOCK.int(), [1, -1], True),
    ("mean", BLOCK, [2], False),
    ("amax", BLOCK, [0, 2]),
    ("min", BLOCK),
    ("any", BLOCK > 100, 1),
    ("all", BLOCK > 100, -1, True),
]


@pytest.mark.parametrize("case", REARRANGEMENTS, ids=lambda case: case[0])
def test_results_have_eagers_shapes_and_strides(case):
    name, *operands = case
    got = ours(name, *operands)
    expected = (
        torch.div(*operands[:2], rounding_mode="trunc")
        if name == "div"
        else getattr(torch.ops.aten, name)(*operands)
    )
    for one, other in zip(
        *(value if isinstance(value, list) else [value] for value in (got, expected)), strict=True
    ):
        assert_same(one, other)
        long = [axis for axis, size in enumerate(other.shape) if size > 1 and other.numel()]
        assert [one.stride(axis) for axis in long] == [other.stride(axis) for axis in long]


def test_composite_operations_are_close_to_eagers():
    x, y, z = torch.randn(3, 4, 6, 40, generator=torch.Generator().manual_seed(0))
    row, channel = x[0, 0], y[0, :, 0]
    for name, *operands in [
        ("softmax", x, -1),
        ("log_softmax", x, 1),
        ("layer_norm", x, [40], row, None, 1e-5),
        ("batch_norm", x, channel, -channel, channel, channel.abs(), False, 0.1, 1e-5, True),
        ("lerp", x, y, z),
        ("addcmul", x, y, z),
        ("addcdiv", x, y, z),
        ("atan2", x, y),
        ("pow", 2, x),
        ("tanh_backward", x, y),
        ("sigmoid_backward", x, y),
        ("threshold_backward", x, y, 0),
    ]:
        assert_close(ours(name, *operands), getattr(torch.ops.aten, name)(*operands), floor=2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (("add", BLOCK, MOVED), r"shapes \(2, 3, 4, 5\) and \(2, 5, 3, 4\) do not broadcast"),
        (("add", BLOCK.int(), 1, 0.5), "alpha is a float"),
        (("add", BLOCK, "x"), r"operands of \(Tensor, str\)"),
        (("sub", BLOCK > 0, BLOCK > 1), "for bool"),
        (("view", BLOCK, [7, -1]), "cannot become"),
        (("select", BLOCK, 4, 0), "no dimension 4"),
        (("where", BLOCK, BLOCK, BLOCK), "the condition is float32"),
        (("div_", BLOCK.int(), 2), "float32 result cannot be written into int32"),
        (("add_", BLOCK[:1].expand(2, 3, 4, 5), 1), "expanded"),
        (("dropout", BLOCK, 0.1, True), r"eval\(\)"),
        (("Int", BLOCK[0, 0, 0, 0]), "value is needed before"),
    ],
    ids=lambda each: each[0] if isinstance(each, tuple) else "",
)
def test_what_pytorch_rejects_or_we_cannot_fuse_is_rejected_with_its_line(case, message):
    with pytest.raises(Error, match=f"line 2: in aten::{case[0]}, .*{message}"):
        ours(*case)
