"""Whole functions, printed by the PyTorch at hand and run as kernels."""

import math
import os
import pickle
import random
import re
from pathlib import Path

import numpy as np
import pytest
from fuse import comparing

from bitforbit import Error
from bitforbit.fuse.torchscript import load_ir
from bitforbit.fuse.torchscript.load import leaves

torch = pytest.importorskip("torch")
F = torch.nn.functional
IGNORED = "DeprecationWarning", "FutureWarning", "torch.jit.TracerWarning"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*(f"ignore::{name}" for name in IGNORED))]


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def copies(arguments):
    return [argument.clone() if torch.is_tensor(argument) else argument for argument in arguments]


def assert_equal(got, expected):
    assert type(got) is type(expected)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def gates(x, y):
    u, v = x.chunk(2, -1)
    return (1 - u) * v / 0.001 + 2 / v, F.leaky_relu(y, 0.25).masked_fill(y > 1, float("-inf"))


def views(x, y):
    rows = x.view(x.size(0) * 2, -1).t()[1:, ::2]
    return rows * y[0, 0] - rows.size(1), torch.cat([x[:, :2], y.unsqueeze(0)[0].expand(4, 6)], 1)


def mixed_types(x, y):
    steps = (x * 4).long()
    return steps * 0.5, F.hardtanh(x.half() * 0.1), (steps > 0) & ~(y < 0), x.double().type_as(y) ** 2


def in_place(x, y):
    z = x * 2
    z[1:, 0] += 1
    z.reshape(-1).mul_(3)
    z.t().reshape(-1).zero_()  # This reshape is a copy.
    z[z < -4] = 0.5
    x.add_(y, alpha=2)
    return F.relu(z, inplace=True) + x, z[0]


def control(x, y):
    pieces = []
    for turn in range(1, 4):
        x = x * y + turn
        pieces.append(x)
    if x.dim() == 2 and x.shape[-1] > 1:
        x = F.dropout(torch.stack(pieces), 0.5, training=False)
    return x / math.sqrt(y.size(1)), torch.where(y > 0, y, torch.zeros_like(y)) + torch.arange(y.size(1))


@pytest.mark.parametrize("function", [gates, views, mixed_types, in_place, control])
@pytest.mark.parametrize("way", ["traced", "scripted", "inlined"])
def test_a_printed_function_gives_eagers_bits(function, way):
    arguments = normal(4, 6), normal(4, 6, seed=1)
    made = (
        torch.jit.trace(function, tuple(copies(arguments)), check_trace=False)
        if way == "traced"
        else torch.jit.script(function)
    )
    text = str(made.inlined_graph if way == "inlined" else made.graph)
    # Tracing prints numbers as tensors, and only a square root has more digits than are shown.
    rounded = [math.sqrt(6)] if way == "traced" and function is control else []
    (graph,) = load_ir(text, exact_constants=way == "traced" and not rounded)
    ours, theirs = copies(arguments), copies(arguments)
    assert_equal((graph if way == "scripted" else graph.reference)(*ours, *rounded), function(*theirs))
    assert_equal(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64], ids=str)
def test_a_traced_constant_is_never_used_rounded(dtype):
    weights, x = normal(6, seed=1), (9 * normal(4, 6)).to(dtype)

    def function(x):
        return x * 1.0000001 + weights, x[0, 0] / 0.1234501

    (graph,) = load_ir(str(torch.jit.trace(function, x).graph))
    assert_equal(graph.reference(x, 1.0000001, weights, 0.1234501), function(x))
    with pytest.raises(Error, match="with few digits, as 1, so"):
        graph(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_the_native_norms_give_their_statistics_and_move_the_running_ones(dtype, training):
    def function(x, weight, mean, variance, training: bool):
        layer = torch.native_layer_norm(x, [3, 5], x[0], None, 1e-5)
        batch = torch.native_batch_norm(x, weight, None, mean, variance, training, 0.25, 1e-3)
        return layer, batch, torch._softmax(x, 1, False), torch._log_softmax(x, -1, False)

    arguments = [normal(4, 3, 5, dtype=dtype), *normal(3, 3, seed=1, dtype=dtype).abs(), training]
    (graph,), ours, theirs = (
        load_ir(str(torch.jit.script(function).graph)),
        copies(arguments),
        copies(arguments),
    )
    close = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close((graph(*ours), ours), (function(*theirs), theirs), rtol=close, atol=close)
    assert torch.equal(ours[2], arguments[2]) != training


def numbers(x, scale: float, count: int, flag: bool, bias: torch.Tensor | None):
    y = torch.add(x, x**count, alpha=count + 1) * (scale / count - count // 2)
    if bias is not None:
        y = y + bias
    return -y if flag else y


def test_numbers_compile_nothing_unless_they_choose_the_work():
    (graph,), x = load_ir(str(torch.jit.script(numbers).graph)), normal(32)
    for scale, count, flag, bias in (0.1, 2, False, None), (7.5, 2, False, None), (0.3, 3, True, x[:1]):
        assert_equal(graph(x, scale, count, flag, bias), numbers(x, scale, count, flag, bias))
    assert len(graph._traces) == 2
    assert_equal(graph.reference(x, 7, 2, True, None), numbers(x, 7.0, 2, True, None))


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.act = torch.nn.Parameter(normal(12), requires_grad=False), torch.nn.ReLU()

    def forward(self, x):
        return self.act(x * self.weight) + self.weight


def test_what_a_modules_text_lacks_becomes_an_argument():
    module, x = Gate().eval(), normal(2, 12, seed=1)
    traced = torch.jit.trace(module, x)
    for text in traced.inlined_graph, torch.jit.freeze(traced).graph:
        (graph,) = load_ir(str(text))
        assert_equal(graph.reference(x, module.weight), module(x))
        assert "weight, so it is a further argument" in graph.notes[0]
    with pytest.raises(Error, match=r"line \d+: .*inlined_graph"):
        load_ir(str(traced.graph))


def silu(x):
    return x + 1


def test_a_users_function_is_not_taken_for_pytorchs():
    def calling(x):
        return silu(x)

    with pytest.raises(Error, match=r"function 'silu' is not in this text.*inlined_graph"):
        load_ir(str(torch.jit.script(calling).graph))


GROUP = """graph(%x : Float(2, strides=[1], requires_grad=0, device=cuda:0),
      %y : Float(SS(-2), 2, strides=[2, 1], requires_grad=0, device=cuda:0),
      %scale : Double(requires_grad=0, device=cuda:0),
      %alpha : int):
  %on : bool = prim::Constant[value=1]()
  %off : bool = prim::Constant[value=0]()
  %half : int = prim::Constant[value=5]()
  %brain : int = prim::Constant[value=15]()
  %floor : Half(1, strides=[1], requires_grad=0, device=cuda:0) = prim::Constant[value={0.5}]()
  %a : Tensor = aten::max(%x, %floor)
  %b : Tensor = aten::add(%a, %y, %alpha)
  %c : Tensor = aten::_autocast_to_reduced_precision(%b, %on, %off, %half, %brain)
  %d : Tensor = aten::mul(%c, %scale)
  %e : Tensor, %f : Tensor = prim::ConstantChunk[chunks=2, dim=1](%d)
  %g : Tensor = aten::_autocast_to_full_precision(%f, %on, %off)
  return (%a, %e, %g)
"""
X, Y = np.float32([0.25, 3]), np.float32([[1, 2], [3, 4], [5, 6]])


def test_each_result_keeps_its_shape_and_autocasting_goes_by_the_declared_device():
    graph = pickle.loads(pickle.dumps(load_ir(GROUP)[0]))
    for scale in np.array(0.5), np.float64(0.5), 0.5:
        a, e, g = graph(X, Y, scale, np.int32(2))
        assert (a.tolist(), e.tolist(), g.tolist()) == (
            [0.5, 3],
            [[1.25], [3.25], [5.25]],
            [[3.5], [5.5], [7.5]],
        )
        assert (type(e), e.dtype, g.dtype) == (np.ndarray, np.float16, np.float32)
    assert load_ir(GROUP.replace("cuda:0", "cpu"))[0].reference(X, Y, 0.5, 2)[1].dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y, 0.5), "takes 4 arguments and got 3. Pass %x : float32"),
        ((X, Y.astype(np.float64), 0.5, 2), r"argument 1 is for %y : float32\(\*, 2\), but it holds float64"),
        ((X, Y[0], 0.5, 2), r"argument 1 .* shape is \(2,\). Give it 2 dimensions"),
        ((1.0, Y, 0.5, 2), "argument 0 .* it is of type float"),
        ((X, Y, np.float32(0.5), 2), "argument 2 .* holds float32"),
        ((X, Y, 0.5, 2.0), "argument 3 is for %alpha : int, but it is of type float"),
        ((X, Y, 0.5, X), "argument 3 .* it is an array"),
        ((X, Y.T, 0.5, 2), r"line 11: in aten::add, shapes \(2, 3\) and \(2,\) do not broadcast"),
    ],
)
def test_arguments_that_contradict_the_graph_are_rejected(arguments, message):
    with pytest.raises(Error, match=message):
        load_ir(GROUP)[0](*arguments)


def test_no_name_from_the_text_reaches_the_source():
    text = (
        GROUP.replace("%x", "%marker.1")
        .replace("%b", "%marker_b")
        .replace("%y, %alpha)", "%y, %alpha) # marker")
    )
    for device in "cpu", "cuda":
        (kernel, *_) = kernels = load_ir(text)[0].explain(device=device).kernels
        assert len(kernel.source) > 200 and not any("marker" in kernel.source for kernel in kernels)


def test_an_endless_loop_is_rejected():
    text = """graph(%go : bool, %turns : int):
      = prim::Loop(%turns, %go) block0(%turn : int): -> (%go)
      return ()"""
    with pytest.raises(Error, match="line 2: in prim::Loop, loops unroll to more than 100,000"):
        load_ir(text)[0](True, 2**62)


def test_no_misuse_of_an_operation_gives_anything_but_an_error():
    from bitforbit.fuse.torchscript import lowering

    rng, ran = random.Random(0), 0
    given = {
        "Tensor": [Y, Y > 2, Y.astype(np.uint8)[:, :1], X[:0], np.array(2), np.ones((1, 1, 2), np.float16)],
        "int": [0, 1, -1, 2, 6, 2**62],
        "float": [0.0, math.nan, -2.5],
        "bool": [True, False],
        "NoneType": [None],
        "str": ["floor"],
        "int[]": [[], [0], [2, -1], [1, 0]],
        "Tensor[]": [[], [Y, X], [Y > 2]],
    }
    kinds = ["Tensor", "Tensor", "int", *given]
    for name in sorted(lowering.names()) * 8:
        name += "_" * (rng.random() < 0.1)
        count = rng.choice([n for n in range(10) if lowering.takes(name, n)][:4] or [1])
        chosen = [rng.choice(kinds) if at or rng.random() < 0.3 else "Tensor" for at in range(count)]
        inputs = ", ".join(f"%{at} : {kind}" for at, kind in enumerate(chosen))
        results = "%y" if lowering.gives(name, 1) else "%y, %u, %v"
        text = f"graph({inputs}):\n{results} = {name}({re.sub(' : [^,]+', '', inputs)})\nreturn (%y)"
        arguments = pickle.loads(pickle.dumps([rng.choice(given[kind]) for kind in chosen]))
        try:
            load_ir(text)[0].explain(*arguments, device="cuda")
            ran += 1
        except Error as error:
            assert re.match(r"the text, line \d", str(error)), (text, arguments, error)
    assert ran > 300


def in_torchscript(text, arguments):
    """PyTorch's own parser and interpreter, with none of our code."""
    graph = torch._C.parse_ir(text.replace("cuda:0", "cpu"))
    graph.makeMultiOutputIntoTuple()
    with torch.jit.optimized_execution(False):
        results = torch._C._create_function_from_graph("group", graph)(*arguments)
    return results if isinstance(results, tuple) else (results,)


def test_the_shared_graphs_agree_with_pytorch(shared):
    paths = sorted((shared / "fuse").glob("*/*.ir"))
    assert len(paths) == 38
    for path in paths:
        text, (graph,) = path.read_text(), load_ir(path)
        arguments = [
            torch.from_numpy(arg) if isinstance(arg, np.ndarray) else arg for arg in graph.example(4)
        ]
        results = graph(*arguments)
        rounds = re.search("aten::(tanh|log|sqrt)", text)
        for got, expected in zip(
            results if isinstance(results, tuple) else (results,),
            in_torchscript(text, arguments),
            strict=True,
        ):
            # 1 + tanh(x) cancels, so its error is that of the terms.
            close = 64 * torch.finfo(got.dtype).eps if rounds else 0
            torch.testing.assert_close(
                got, expected, rtol=close, atol=close * float(expected.double().abs().max()), msg=path.name
            )


@pytest.mark.parametrize("number", range(78))
def test_torchbenchs_graphs_agree_with_pytorch(number):
    if not (path := os.environ.get("BITFORBIT_TORCHBENCH")):
        pytest.skip("set BITFORBIT_TORCHBENCH to userbenchmark/nvfuser/ir.py of pytorch/benchmark")
    text = re.findall(r'"""(graph.*?)"""', Path(path).read_text(), re.DOTALL)[number]
    (graph,) = load_ir(text)
    ours = [torch.from_numpy(arg) if isinstance(arg, np.ndarray) else arg for arg in graph.example(4)]
    for arg in ours:  # As in the models. `n - (n - sigmoid(x))` would magnify the last bit by a larger n.
        if isinstance(arg, torch.Tensor) and arg.dtype == torch.int64 and not arg.ndim:
            arg.fill_(1)
    theirs = copies(ours)
    got, expected = leaves(graph(*ours)), list(in_torchscript(text, theirs))
    for one, other in zip([*got, *ours], [*expected, *theirs], strict=True):
        scale = float(np.abs(np.nan_to_num(np.asarray(other), posinf=0, neginf=0)).max(initial=0))
        torch.testing.assert_close(one, other, rtol=1e-5, atol=1e-6 * scale)


@pytest.mark.gpu
def test_the_shared_graphs_have_the_cpus_bits_on_a_gpu(shared):
    for graph in *load_ir(shared / "fuse" / "isoneutral"), *load_ir(shared / "fuse" / "public"):
        arguments = graph.example(4)
        comparing.assert_same(
            *(comparing.outcome(graph, arguments, device)[0] for device in ("torch-cuda", "cpu"))
        )


@pytest.mark.gpu
@pytest.mark.parametrize("function", [gates, views, mixed_types, in_place, control])
def test_a_gpu_gives_the_cpus_bits(function):
    (graph,) = load_ir(str(torch.jit.script(function).graph))
    arguments = normal(4, 6), normal(4, 6, seed=1)
    on_gpu = graph(*(argument.cuda() for argument in arguments))
    assert all(tensor.is_cuda for tensor in on_gpu)
    assert_equal(tuple(tensor.cpu() for tensor in on_gpu), graph(*arguments))
