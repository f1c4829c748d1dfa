"""Nothing falls back to PyTorch's arithmetic in silence."""

import copy
import subprocess
import sys

import pytest

from bitforbit import Error

pytestmark = pytest.mark.slow


def compiled(torch, function, **options):
    return torch.compile(function, backend="bitforbit", **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda torch, x: torch.conv1d(x[None], x[..., None]), r"aten\.convolution.*no kernel"),
        (lambda torch, x: torch.cdist(x, x), r"aten\.cdist.*no kernel"),
        (lambda torch, x: x.index_add(0, x[0].long(), x), r"aten\.index_add.*no kernel"),
        (lambda torch, x: x + torch.rand(3), r"aten\.rand.*random numbers"),
        (lambda torch, x: x[torch.randperm(3)], r"aten\.randperm.*random numbers"),
        (lambda torch, x: torch.nn.functional.dropout(x, 0.5), r"aten\.dropout.*eval"),
    ],
)
def test_an_operation_that_has_no_kernel_is_named_with_its_line(torch, call, message):
    with pytest.raises(Error, match=rf"{message}.*test_refusals\.py, line \d+"):
        compiled(torch, lambda x: call(torch, x))(torch.ones(3, 3))


@pytest.mark.parametrize("name", ["gather", "topk"])
def test_another_librarys_operator_is_refused_whatever_its_name(torch, name):
    schema = "(Tensor x) -> Tensor"
    operator = torch.library.custom_op(f"foreign::{name}", torch.exp, mutates_args=(), schema=schema)
    operator.register_fake(torch.empty_like)
    for call in operator, torch.compiler.disable(lambda x: operator(x)):
        with pytest.raises(Error, match=rf"foreign\.{name}"):
            compiled(torch, lambda x, call=call: call(x * 2))(torch.ones(3))


def test_code_that_the_graph_does_not_show_is_not_left_to_pytorch(torch):
    whole = torch.compiler.allow_in_graph(lambda x: torch.cdist(x / 3, x / 3).argmax())
    with pytest.raises(Error, match="cdist"):
        compiled(torch, lambda x: whole(x))(torch.eye(3).long())
    layer = torch.nn.GRU(40, 40)
    with torch.no_grad(), torch._dynamo.config.patch(allow_rnn=True):
        fast, x = compiled(torch, lambda x: layer(x)[0]), torch.randn(2, 9, 40)
        assert torch.equal(fast(x)[:, :1], fast(x[:, :1]))


def test_a_call_that_needs_gradients_is_refused_even_where_dynamo_suppresses_errors(torch):
    layer, x = compiled(torch, torch.nn.Linear(3, 2)), torch.ones(4, 3)
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(Error, match=r"linear.*gradients"):
        layer(x)
    with torch.no_grad():
        without = layer(x)
    with torch.inference_mode():
        assert torch.equal(layer(x), without)


def test_weights_may_be_viewed_and_used_where_gradients_are_off(torch):
    weight = torch.nn.Parameter(torch.ones(2, 3))

    def scaled(x):
        with torch.no_grad():
            x = x @ weight.float().T
        return x * weight.detach()[0, 0]

    assert compiled(torch, scaled)(torch.ones(3)).tolist() == [3, 3] and torch.is_grad_enabled()


def test_a_graph_break_is_refused_only_if_it_leaves_arithmetic(torch):
    def broken(outside):
        outside = torch.compiler.disable(outside)
        return compiled(torch, lambda x: outside(x * 2) + 1)(torch.ones(3))

    assert broken(lambda x: x[x > 0].flip(0)).tolist() == [3, 3, 3]
    with pytest.raises(Error, match=r"aten\.exp.*test_refusals\.py, line \d+ is outside the compiled graph"):
        broken(lambda x: x.exp())
    with pytest.raises(Error, match=r"aten\.div.*outside"):
        broken(lambda x: x.long() / 3)


def test_dynamos_limit_on_recompiling_leaves_nothing_to_pytorch(torch):
    def double(x):
        return x * 2

    fast = compiled(torch, double, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert [fast(torch.ones(size)).sum() for size in range(2, 6)] == [4, 6, 8, 10]
    assert torch._dynamo.config.recompile_limit == 8


def test_a_frame_that_dynamo_skips_is_refused(torch, monkeypatch):
    fast = compiled(torch, lambda x: x.sin())
    with torch.compiler.set_stance("force_eager"), pytest.raises(Error, match=r"aten\.sin.*outside"):
        fast(torch.ones(3))
    monkeypatch.setattr(
        torch._dynamo.output_graph.OutputGraph, "compile_subgraph", None
    )  # A bug of Dynamo's.
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(Error, match=r"aten\.sin.*outside"):
        fast(torch.ones(3))


def test_settings_that_would_change_the_bits_are_refused(torch, monkeypatch):
    def inside(x):
        with torch.autocast("cpu"):
            return x @ x

    x = torch.ones(3, 3)
    with torch.autocast("cpu"), pytest.raises(Error, match="Autocast"):
        compiled(torch, lambda x: x @ x)(x)
    with pytest.raises(Error, match="Autocast"):
        compiled(torch, inside)(x)
    with pytest.raises(Error, match="without options"):
        compiled(torch, lambda x: x @ x, mode="max-autotune")(x)
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(Error, match="default type"):
            compiled(torch, lambda x: x.long() / 3)(x)
    finally:
        torch.set_default_dtype(torch.float32)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(Error, match="TORCHDYNAMO_DISABLE"):
        compiled(torch, inside)


def test_a_model_stays_compiled_however_it_is_held_and_other_back_ends_are_left_alone(torch):
    torch.compiler.reset()  # The other back end counts our earlier graphs against its limit.
    torch.manual_seed(0)
    eager, x = torch.nn.Sequential(torch.nn.Linear(700, 50), torch.nn.Tanh()), torch.randn(9, 700)
    model, in_place = compiled(torch, eager), copy.deepcopy(eager)
    in_place.compile(backend="bitforbit")
    with torch.no_grad():
        want = model(x)
        assert not torch.equal(eager(x), want)
        assert torch.equal(torch.compile(eager, backend="eager")(x), eager(x))
        nested = torch.compile(lambda x: model(x), backend="eager")
        whole = compiled(torch, eager, fullgraph=True)
        for each in copy.deepcopy(model), in_place, nested, whole, compiled(torch, eager.forward):
            assert torch.equal(each(x), want)
    assert not hasattr(model, "generate")


def test_a_frame_that_another_back_end_has_exhausted_is_refused(torch):
    def double(x):
        return x * 2

    with torch._dynamo.config.patch(recompile_limit=1):
        for size in 2, 3:
            torch.compile(double, backend="eager", dynamic=False)(torch.ones(size))
    with pytest.raises(Error, match=r"aten\.mul.*torch\.compiler\.reset"):
        compiled(torch, double)(torch.ones(4))
    torch.compiler.reset()
    assert compiled(torch, double)(torch.ones(4)).sum() == 8


@pytest.mark.usefixtures("torch")
def test_an_untried_pytorch_is_refused_before_its_private_names_are_used():
    program = """
import torch, torch._dynamo, bitforbit
del torch.utils._python_dispatch._disable_current_modes
for torch.__version__ in "2.10.0", "2.17.0a0+git", "3.0.0":
    try:
        import bitforbit.backend.entry
    except bitforbit.Error as error:
        print(error)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert said.count("needs PyTorch 2.11 to 2.16") == 3 and "this is 2.17.0a0" in said
