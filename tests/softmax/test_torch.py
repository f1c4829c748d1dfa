"""Tensors: gradients, `torch.compile`, streams and graphs."""

import concurrent.futures

import numpy as np
import pytest
from softmax.cases import DEVICES, PUBLIC, TYPES, bits, logits, public, to_host

from bitforbit import Error
from bitforbit import softmax as family
from bitforbit.core.arrays import TORCH
from bitforbit.softmax import log_softmax, logsumexp, row_arguments, softmax, token_logprobs

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
on_each_device = pytest.mark.parametrize("device", DEVICES)


def tensor(shape, device="cpu", dtype=np.float32, seed=0):
    return TORCH.upload(logits(shape, dtype, seed), device)


def ours(name, x, temperature=1.0, axis=-1):
    return getattr(family, name)(x, *[2] * (name == "token_logprobs"), axis, temperature)


def in_pytorch(name, x, temperature):
    if name == "rms_softmax":
        x = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    scaled = x / temperature[:, None]
    if name == "token_logprobs":
        return scaled.log_softmax(-1)[:, 2]
    if name == "entropy":
        return torch.distributions.Categorical(logits=scaled).entropy()
    return getattr(torch, name.removeprefix("rms_"))(scaled, -1)


def gradients(function, name, x, temperature, upstream=None):
    x, temperature = x.detach().requires_grad_(), temperature.detach().requires_grad_()
    y = function(name, x, temperature)
    upstream = tensor(y.shape, str(x.device), seed=1) if upstream is None else upstream
    return torch.autograd.grad(y, (x, temperature), upstream.to(y.dtype))


@on_each_device
@pytest.mark.parametrize("dtype", TYPES)
def test_a_tensor_comes_back_as_one_with_numpys_bits(device, dtype):
    x = tensor((3, 781), device, dtype)
    for given in x, torch.nn.Parameter(x):
        actual = softmax(given)
        assert (type(actual), actual.dtype, actual.device) == (torch.Tensor, x.dtype, x.device)
        assert bits(to_host(actual.detach())) == bits(public("softmax", to_host(x)))


@on_each_device
@pytest.mark.parametrize("name", PUBLIC)
def test_gradients_agree_with_pytorchs_in_float64(device, name):
    x, temperature = tensor((3, 3000), device), torch.tensor([0.6, 1.0, 2.5], device=device)
    expected = gradients(in_pytorch, name, x.double(), temperature.double())
    for actual, exact in zip(gradients(ours, name, x, temperature), expected, strict=True):
        assert (actual - exact).abs().max() < 2e-5 * exact.abs().max()


@pytest.mark.parametrize("name", PUBLIC)
def test_gradients_agree_with_finite_differences(name):
    x = tensor((2, 5, 2), dtype=np.float64).requires_grad_()
    temperature = torch.tensor([[[0.7]], [[1.4]]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda *given: ours(name, *given, axis=1), (x, temperature))


@on_each_device
@pytest.mark.parametrize("name", PUBLIC)
def test_a_rows_gradient_depends_on_that_row_alone(device, name):
    x, temperature = tensor((5, 3000)), torch.linspace(0.5, 2, 5)
    upstream = tensor(ours(name, x).shape, seed=1)
    alone = gradients(ours, name, x[3:4], temperature[3:4], upstream[3:4])
    for batch in x, x.T.contiguous().T:
        together = gradients(ours, name, *(value.to(device) for value in (batch, temperature, upstream)))
        assert [bits(to_host(value[3:4])) for value in together] == [bits(to_host(value)) for value in alone]


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "entropy", "token_logprobs"])
def test_masked_logits_get_no_gradient_and_spoil_none(name):
    x = tensor((2, 781))
    x[:, 600:] = -torch.inf
    x_grad, temperature_grad = gradients(ours, name, x, torch.ones(2))
    assert not x_grad[:, 600:].any() and x_grad.isfinite().all() and temperature_grad.isfinite().all()


def test_one_learned_temperature_sums_the_rows_gradients():
    x, shared = tensor((3, 10)), torch.tensor(0.8, requires_grad=True)
    logsumexp(x, temperature=shared).sum().backward()
    value = gradients(in_pytorch, "logsumexp", x, torch.full((3,), 0.8), torch.ones(3))[1]
    torch.testing.assert_close(shared.grad, value.sum())


@on_each_device
def test_a_shared_temperatures_gradient_is_added_in_a_fixed_order(device):
    x = tensor((5, 2, 10), device, np.float64)
    shared = torch.tensor([0.8, 1.3], dtype=torch.float64, device=device)
    upstream = tensor((5, 2), device, np.float64, 1)
    a, b, c, d, e = gradients(ours, "logsumexp", x, shared.expand(5, 2), upstream)[1]
    assert torch.equal(gradients(ours, "logsumexp", x, shared, upstream)[1], (a + c) + (b + d) + e)
    assert gradients(ours, "logsumexp", x[:0], shared, upstream[:0])[1].tolist() == [0, 0]


@pytest.mark.parametrize("name", ["rms_softmax", "token_logprobs"])
@pytest.mark.parametrize("mapped", [None, 0])
def test_per_sample_gradients_have_the_bits_of_each_sample_alone(capfd, name, mapped):
    x, temperature = tensor((2, 3, 10)), torch.tensor([0.5, 1.0, 2.0] if mapped == 0 else 0.7)
    upstream = tensor(ours(name, x[:, 0]).shape, seed=1)
    loss = torch.func.grad(lambda *given: (ours(name, *given) * upstream).sum(), (0, 1))
    together = torch.vmap(loss, (1, mapped))(x, temperature)
    for i, local in enumerate(temperature.expand(3)):
        alone = gradients(ours, name, x[:, i], local, upstream)
        assert all(torch.equal(value[i], expected) for value, expected in zip(together, alone, strict=True))
    assert not capfd.readouterr().err  # PyTorch warns where it must loop.


def test_a_jacobian():
    x = tensor((5,))
    torch.testing.assert_close(torch.func.jacrev(softmax)(x), torch.func.jacrev(torch.softmax)(x, 0))


def test_lists_and_numpy_arrays_serve_with_gradients_too():
    x, value = tensor((2, 10)), np.array([1, 2])[::-1]
    expected = token_logprobs(x, value, temperature=value)
    with torch.device("meta"):
        for given in value, [2, 1]:
            assert torch.equal(token_logprobs(x.requires_grad_(), given, temperature=given), expected)


@on_each_device
def test_compiling_breaks_no_graph_and_changes_no_bit(device):
    def model(x, tokens, temperature):
        picked = token_logprobs(x, tokens, temperature=temperature)
        return picked, softmax(x.T, 0, 0.7), log_softmax(x), logsumexp(x), family.rms_softmax(x)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for rows in 3, 5:  # The second is compiled for any number of rows.
        x = tensor((rows, 781), device).requires_grad_()
        more = torch.arange(rows, device=device), torch.full((rows, 1), 0.9, device=device)
        outputs = []
        for function in model, compiled:
            results = function(x, *more)
            (gradient,) = torch.autograd.grad(results[0].sum(), x)
            outputs.append([bits(to_host(value.detach())) for value in (*results, gradient)])
        assert outputs[0] == outputs[1]


def test_a_changing_temperature_is_not_compiled_again_and_again():
    x = tensor((2, 10))
    compiled = torch.compile(lambda x, value: softmax(x, -1, value), fullgraph=True, backend="eager")
    for step in range(12):  # Beyond eight compilations, `fullgraph` fails.
        assert torch.equal(compiled(x, 1 + step / 10), softmax(x, -1, 1 + step / 10))


def test_the_operators_pass_pytorchs_own_checks():
    x = tensor((6, 4)).T.requires_grad_()
    softmax(x)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for name, tokens in ("softmax", None), ("token_logprobs", torch.arange(4)):
        given = (x, 1, 1.0, torch.ones(4), tokens, None)
        report = torch.library.opcheck(getattr(torch.ops.bitforbit, name), given, test_utils=checks)
        assert set(report.values()) == {"SUCCESS"}


def test_meta_tensors_and_vmap():
    assert logsumexp(torch.empty(2, 3, 4, device="meta"), 1).shape == (2, 4)
    x = tensor((3, 2, 10))
    assert torch.equal(torch.vmap(softmax, 1, 1)(x), softmax(x))
    tokens, picked = torch.arange(3), torch.vmap(token_logprobs)
    for value in picked, torch.compile(picked, fullgraph=True, backend="aot_eager"):
        assert torch.equal(value(x, tokens), token_logprobs(x, tokens[:, None]))


def test_writing_into_a_saved_tensor_is_noticed():
    x, out = tensor((2, 10)).requires_grad_(), tensor((2, 10))
    product = x * out
    softmax(out, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_gpus_tensors_of_temperatures_are_made_dense_by_pytorch():
    local = row_arguments.RowArguments(TORCH, "cuda:0", (2, 3, 4), 2, np.dtype(np.float32))
    dense = local._converted(torch.tensor([[[1]], [[2]]], dtype=torch.bfloat16), (2, 1), np.dtype(np.float32))
    assert (dense.dtype, dense.stride(), dense.tolist()) == (torch.float32, (3, 1), [[1] * 3, [2] * 3])


def _second_derivative(x):
    (first,) = torch.autograd.grad(softmax(x.requires_grad_())[0, 0], x, create_graph=True)
    first.sum().backward()


def _freed(x):
    (local := x.clone()).untyped_storage().resize_(0)
    softmax(local)


def _forward_mode(x):
    with torch.autograd.forward_ad.dual_level():
        softmax(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: softmax(x.long()), "x holds int64"),
        (lambda x: softmax(x.to(torch.float8_e5m2)), "no plain array"),
        (lambda x: softmax(x.to_sparse()), "no plain array"),
        (lambda x: softmax(x.requires_grad_(), 2), "axis is 2"),
        (lambda x: softmax(x.requires_grad_(), temperature=0), "temperature is 0"),
        (lambda x: softmax(x.requires_grad_(), temperature=torch.ones(3)), "temperature has shape"),
        (lambda x: token_logprobs(x.requires_grad_(), torch.tensor([0, 10])), "tokens holds 10"),
        (lambda x: softmax(x, out=x.numpy()), "Give a PyTorch array"),
        (lambda x: softmax(x.requires_grad_(), out=torch.empty(2, 10)), "no gradients"),
        (lambda x: softmax(x, out=torch.empty(2, 10, requires_grad=True)), "needs gradients"),
        (lambda x: softmax(x.numpy(), temperature=torch.ones((), requires_grad=True)), "needs gradients"),
        (lambda x: softmax(x.requires_grad_(), temperature=np.ones(2, bool)), "temperature holds bool"),
        (lambda x: softmax(x.requires_grad_(), temperature=torch.ones(2, device="meta")), "is on meta"),
        (lambda x: softmax(x.requires_grad_(), threads=1.5), "threads is 1.5"),
        (lambda x: token_logprobs(x.requires_grad_(), 2**70), "tokens holds"),
        (lambda x: softmax(torch.nested.as_nested_tensor([x], layout=torch.jagged)), "nested"),
        (lambda x: torch.func.jacrev(torch.func.jacrev(softmax))(x), "no second derivative"),
        (_freed, "no memory"),
        (_second_derivative, "no second derivative"),
        (_forward_mode, "no forward-mode"),
    ],
)
def test_bad_tensors_are_named_in_an_error(call, message):
    with pytest.raises(Error, match=message):
        call(tensor((2, 10)))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [781, 131_072, 1_100_000])
def test_calls_are_captured_on_the_callers_stream(width):
    """Capture fails at a synchronisation, and misses work on any other stream. Each call reads the last."""
    x, tokens = tensor((4, width), "cuda:0"), torch.arange(4, device="cuda", dtype=torch.int32)
    temperature = torch.linspace(0.5, 2, 4, device="cuda", dtype=torch.float64)

    def chain(x, tokens, temperature):
        for _ in range(8):
            x = log_softmax(log_softmax(x * 1.25, temperature=temperature), temperature=1.1)
        return token_logprobs(x, tokens)

    eager, graph = chain(x, tokens, temperature), torch.cuda.CUDAGraph()
    assert torch.equal(eager.cpu(), chain(x.cpu(), tokens.cpu(), temperature.cpu()))
    with torch.cuda.graph(graph):
        actual = chain(x, tokens, temperature)
    for seed in 1, 2:
        x.copy_(tensor((4, width), seed=seed))
        graph.replay()
        assert torch.equal(actual.cpu(), chain(x.cpu(), tokens.cpu(), temperature.cpu()))


@pytest.mark.gpu
def test_a_gpu_gives_nan_for_a_bad_token_or_temperature_and_rejects_host_arrays():
    x, tokens = tensor((4, 781), "cuda:0"), torch.tensor([-1, 781, 5, 5], device="cuda")
    actual = token_logprobs(x, tokens, temperature=torch.tensor([1.0, 1, 0, 1], device="cuda"))
    assert actual.isnan().tolist() == [True, True, True, False]
    with pytest.raises(Error, match="Move it there"):
        token_logprobs(x, tokens.cpu())


@pytest.mark.gpu
def test_a_new_thread_may_call_first():
    x = tensor((4, 781), "cuda:0")
    expected = softmax(x)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert all(torch.equal(value, expected) for value in thread.map(softmax, [x, x]))
