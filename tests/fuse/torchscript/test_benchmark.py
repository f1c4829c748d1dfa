import shutil

import numpy as np
import pytest

from bitforbit import Error
from bitforbit.fuse.ir import ops
from bitforbit.fuse.torchscript import load_ir
from bitforbit.studies.fuse.torchscript.results import Agreement, Benchmark, Group, Run
from bitforbit.studies.fuse.torchscript.run import benchmark
from bitforbit.studies.harness.study import OURS

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
]

TAPER = """graph(%s : Double(50, 40, strides=[130, 3], requires_grad=0, device=cuda:0),
      %w : Double(50, 40, strides=[0, 1], requires_grad=0, device=cuda:0)):
  %one : int = prim::Constant[value=1]()
  %width : float = prim::Constant[value=0.1]()
  %a : Tensor = aten::div(%s, %width)
  %b : Tensor = aten::tanh(%a)
  %c : Tensor = aten::add(%b, %one, %one)
  %d : Tensor = aten::mul(%c, %w)
  return (%d)
"""
EXACT = TAPER.replace("aten::tanh", "aten::abs")
ONE_OPERATION = "graph(%x : Float(8)):\n%y = aten::neg(%x)\nreturn (%y)\n"


def measured(text, *baselines, device="cpu"):
    return benchmark(text, device=device, baselines=baselines, seconds=0).groups


def test_inputs_are_seeded_and_have_the_declared_strides():
    (graph,) = load_ir(TAPER)
    assert [each.strides for each in graph.example()] == [(1040, 24), (0, 8)]
    assert np.array_equal(graph.example(1)[0], graph.example(1)[0])
    assert not np.array_equal(graph.example(1)[0], graph.example(2)[0])


def test_open_sizes_and_types_get_inputs_that_fit():
    (graph,) = load_ir("""graph(%x : Half(*, SS(-2)), %bias : Half(512), %mask : Tensor, %power : int):
      %y = aten::where(%mask, %x, %bias)
      %z = aten::pow(%y, %power)
      %root = aten::sqrt(%z)
      return (%root)""")
    x, _, mask, power = graph.example()
    assert (x.shape, mask.shape, mask.dtype, power) == ((2048, 512), (2048, 512), bool, 2) and x.min() > 0
    with pytest.raises(Error, match=r"line 1: an input spans .* more than is free"):
        load_ir("graph(%x : Float(10000000, 10000000)):\nreturn (%x)")[0].example()


def test_equal_bits_are_told_from_close_ones_where_digits_cancel():
    close, exact = measured(TAPER + EXACT, "eager")
    assert exact.runs[OURS].agreement == Agreement("bits", "eager")
    assert close.runs[OURS].agreement == Agreement("close", "eager", "eager has its own rounding of tanh")
    assert (close.bytes_moved, close.operations) == (8 * (2000 + 40 + 2000), 4)


@pytest.mark.parametrize(("text", "name", "error"), [(TAPER, "tanh", 1e-13), (EXACT, "absolute", 2e-16)])
def test_a_slightly_wrong_kernel_is_caught(monkeypatch, text, name, error):
    right = ops.TABLE[name]
    monkeypatch.setitem(ops.TABLE, name, right._replace(function=lambda x: right.function(x) * (1 + error)))
    (group,) = measured(text, "eager")
    assert not group.ok and "elements of result 0" in group.runs[OURS].agreement.reason


def test_an_operation_with_several_results_is_checked_against_eager():
    (group,) = measured("""graph(%x : Float(9, 40)):
      %sizes : int[] = prim::Constant[value=[40]]()
      %none : NoneType = prim::Constant()
      %eps : float = prim::Constant[value=1e-5]()
      %y, %mean, %scale = aten::native_layer_norm(%x, %sizes, %none, %none, %eps)
      return (%y, %scale)""", "eager")  # fmt: skip
    assert not group.skipped and group.runs[OURS].agreement.kind == "close"


def test_inputs_that_give_only_nan_are_drawn_again():
    text = """graph(%x : Float(8), %a : Float(), %b : Float()):
      %difference = aten::sub(%a, %b)
      %root = aten::sqrt(%difference)
      %y = aten::mul(%x, %root)
      return (%y)
    """
    never = text.replace("sub(%a, %b)", "neg(%a)")
    swapped = text.replace("(%a, %b)", "(%b, %a)")
    assert [len(group.notes) for group in measured(text + swapped + never)] == [0, 0, 1]


def busy(x, y):
    z = torch.nn.functional.leaky_relu(x * 0.25, 0.5) + torch.ones(x.size(1), dtype=torch.float64)
    z[z < 0] = 0.5
    u, v = torch.cat([z, y.double()], 1).chunk(2, 1)
    x.add_(y)
    return (u * v).view(x.size(0) * 2, -1).to(torch.bfloat16).contiguous(), x.size(0) * y[0].clamp(min=0.0)


def test_pytorch_runs_whatever_we_do_from_the_same_text():
    traced = torch.jit.trace(busy, (torch.ones(4, 6), torch.ones(4, 6)), check_trace=False)
    scripted = str(torch.jit.script(busy).graph).replace("1 : Tensor,", "1 : Float(4, 6),", 1)
    for group in measured(str(traced.graph) + scripted, "eager"):
        assert (group.runs[OURS].agreement, group.skipped) == (Agreement("bits", "eager"), {})


@pytest.fixture
def nnc(monkeypatch):
    """NNC's slow interpreter replaces the LLVM that a wheel may lack."""
    from bitforbit.studies.fuse.torchscript import baselines

    before = torch._C._jit_get_te_must_use_llvm_cpu()
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    monkeypatch.setattr(baselines, "nnc_works_on_cpu", lambda: True)
    yield baselines
    torch._C._jit_set_te_must_use_llvm_cpu(before)


def test_nnc_is_named_only_where_it_fuses(nnc):
    partly = EXACT.replace("  return (%d)", "  %e : Tensor = aten::t(%d)\n  return (%e)")
    fused, partly, single = measured(EXACT + partly + ONE_OPERATION, "nnc", "nvfuser")
    assert fused.runs["NNC"].agreement.kind != "differs" and not fused.runs["NNC"].remark
    assert partly.runs["NNC"].remark == "leaves t unfused"
    assert single.skipped == {"NNC": "it fuses nothing in this graph", "nvFuser": "it needs a GPU"}


def test_each_baseline_stays_what_it_is_called_and_an_absent_nvfuser_is_noticed(nnc):
    from bitforbit.studies.fuse.torchscript.replica import replicate

    (graph,) = load_ir(EXACT)
    tensors = list(map(torch.from_numpy, graph.example()))
    module, _ = replicate(graph.parsed, tensors, "cpu")
    for name, fused in ("eager", False), ("NNC", True):
        function = nnc.prepare(name, module, tensors, "cpu").function
        with nnc._nnc_switched(not fused):
            for _ in range(5):
                function(*tensors)
        assert ("TensorExprGroup" in str(torch.jit.last_executed_optimized_graph())) == fused
    with pytest.raises(nnc.Unavailable, match="fuses nothing"):
        nnc.prepare("nvFuser", module, tensors, "cuda:0")


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_is_timed_and_compared_when_it_generates_a_kernel():
    (group,) = measured(TAPER, "inductor")
    assert not group.skipped and group.runs["Inductor"].agreement.kind != "differs"


def test_inductor_is_not_named_when_it_falls_back(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    (group,) = measured(EXACT, "inductor")
    assert group.skipped == {"Inductor": "it generates no kernel for this graph"}


def test_totals_compare_each_baseline_on_the_graphs_that_it_ran():
    def group(**times):
        runs = {name: Run(1.0, time, time / 2, Agreement("bits", "eager")) for name, time in times.items()}
        return Group(0, "", 1, 8, 0.25, runs, {})

    found = Benchmark("cuda:0", "", None, 0, None, (group(bitforbit=1, NNC=3), group(bitforbit=7)), {})
    nnc = found.totals["NNC"]
    assert (nnc.groups, nnc.stream_speedup, nnc.graph_speedup, found.totals[OURS].stream_s) == (1, 3, 3, 8)
    assert found.bandwidth_share == 0.125


@pytest.mark.gpu
def test_on_a_gpu_every_implementation_is_timed_as_a_graph_too():
    (group,) = measured(TAPER, "eager", "nnc", "nvfuser", "inductor", device="cuda")
    assert group.ok and list(group.runs) == [OURS, "eager", "NNC", "Inductor"]
    assert all(run.graph_s for run in group.runs.values())
    (alone,) = measured(TAPER, device="cuda")
    assert alone.runs[OURS].agreement.kind == "bits" and alone.runs[OURS].graph_s
