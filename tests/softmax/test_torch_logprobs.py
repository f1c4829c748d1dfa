"""`dtype`, `ignore_index`, the entropy and `sample` under autograd, `torch.func` and `torch.compile`."""

import numpy as np
import pytest
from softmax.cases import BFLOAT16, DEVICES, PUBLIC, bits, logits, to_host

from bitforbit import Error
from bitforbit import softmax as family
from bitforbit.core.arrays import TORCH
from bitforbit.softmax import entropy, sample, softmax, token_logprobs

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
on_each_device = pytest.mark.parametrize("device", DEVICES)


def tensor(shape, device="cpu", dtype=np.float32, seed=0):
    return TORCH.upload(logits(shape, dtype, seed), device)


def all_bits(*tensors):
    return [bits(to_host(each.detach())) for each in tensors]


@on_each_device
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("name", PUBLIC)
def test_dtype_gives_the_gradients_of_converting_first(device, learned, name):
    x = tensor((3, 3000), device, BFLOAT16).requires_grad_()
    temperature = torch.tensor([0.6, 1.0, 2.5], device=device, requires_grad=learned)
    found = []
    for given, dtype in (x, torch.float32), (x.float(), None):
        y = getattr(family, name)(
            given, *[2] * (name == "token_logprobs"), temperature=temperature, dtype=dtype
        )
        found.append(
            all_bits(y, *torch.autograd.grad(y, [x, temperature][: 1 + learned], tensor(y.shape, device)))
        )
    assert found[0] == found[1]


@on_each_device
def test_a_policy_loss_agrees_with_pytorchs_in_float64(device):
    x, labels = tensor((2, 3, 3000), device), torch.tensor([[5, -100, 7], [-100, 2999, 0]], device=device)
    x[..., 1000:2100] = -1e30
    x.requires_grad_()
    temperature = torch.tensor([[0.7], [1.4]], device=device, requires_grad=True)
    picked, entropies = token_logprobs(
        x, labels, temperature=temperature, ignore_index=-100, return_entropy=True
    )
    scaled = x.double() / temperature.double()[..., None]
    expected = -torch.nn.functional.cross_entropy(scaled.transpose(1, 2), labels, reduction="none")
    spread = torch.distributions.Categorical(logits=scaled).entropy() * (labels >= 0)
    torch.testing.assert_close([picked, entropies], [expected.float(), spread.float()])
    losses = (picked + 0.3 * entropies).sum(), (expected + 0.3 * spread).sum()
    for actual, exact in zip(*(torch.autograd.grad(loss, (x, temperature)) for loss in losses), strict=True):
        assert (actual - exact).abs().max() < 2e-5 * exact.abs().max()


@on_each_device
def test_an_ignored_row_has_no_gradient_whatever_it_holds(device):
    x, labels = tensor((3, 781), device), torch.tensor([-100, 4, -100], device=device)
    x[0], x[2, 5] = -torch.inf, torch.nan
    temperature = torch.tensor(0.8, device=device, requires_grad=True)
    for both in False, True:
        results = token_logprobs(
            x.requires_grad_(), labels, -1, temperature, ignore_index=-100, return_entropy=both
        )
        x_grad, temperature_grad = torch.autograd.grad(sum(results).sum(), (x, temperature))
        assert not x_grad[::2].any() and x_grad[1].all() and temperature_grad.isfinite()


@on_each_device
def test_one_pass_has_the_gradients_of_two(device):
    x, upstream = tensor((3, 3000), device), tensor((3,), device, seed=1)
    x[0, 5:] = -torch.inf
    picked, entropies = token_logprobs(x.requires_grad_(), 2, return_entropy=True)
    logged = torch.autograd.grad(picked, x, upstream, retain_graph=True)
    assert all_bits(*logged) == all_bits(*torch.autograd.grad(token_logprobs(x, 2), x, upstream))
    together = torch.autograd.grad(picked + entropies, x, upstream)
    assert all_bits(*together) == all_bits(
        *torch.autograd.grad(token_logprobs(x, 2) + entropy(x), x, upstream)
    )


def test_per_sample_gradients_of_both_results():
    def loss(x, labels):
        picked, entropies = token_logprobs(
            x, labels, -1, [0.5, 2], ignore_index=-100, return_entropy=True, dtype=x.double().dtype
        )
        return (picked - entropies).sum()

    x, labels = tensor((2, 2, 10)), torch.tensor([[1, -100], [3, 4]])
    alone = [
        torch.autograd.grad(loss(row.requires_grad_(), own), row)[0]
        for row, own in zip(x, labels, strict=True)
    ]
    assert torch.equal(torch.vmap(torch.func.grad(loss))(x, labels), torch.stack(alone))
    seeds = torch.arange(2)
    mapped = torch.vmap(lambda x, seed: sample(x, seed=seed, position=[5, 6], temperature=9.0))(x, seeds)
    assert torch.equal(mapped, sample(x, seed=seeds[:, None], position=[[5, 6]], temperature=9.0))


@on_each_device
def test_compiling_breaks_no_graph_and_changes_no_bit(device):
    def step(x, labels, seed):
        both = token_logprobs(x, labels, ignore_index=-100, return_entropy=True, dtype=torch.float32, dim=1)
        tokens = sample(x, seed=seed, position=2**63 + 1, temperature=3, top_k=50, top_p=0.9, min_p=0.01)
        return *both, entropy(x, dtype=np.float32), softmax(x, dtype="float32"), tokens

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for rows in 3, 5:  # The second is compiled for any number of rows.
        x, seed = tensor((rows, 781), device, BFLOAT16).requires_grad_(), torch.arange(rows, device=device)
        outputs = []
        for function in step, compiled:
            results = function(x, seed * 100 - 100, seed)
            outputs.append(all_bits(*results, *torch.autograd.grad((results[0] + results[1]).sum(), x)))
        assert outputs[0] == outputs[1]


def test_changing_settings_are_not_compiled_again_and_again():
    def draw(x, step, top_p):
        settings = {"temperature": 5 + top_p, "top_k": 20 + step, "top_p": top_p}
        one = sample(x[0], seed=7 * step, position=step, **settings)
        return torch.cat([one[None], sample(x, seed=torch.arange(len(x)), position=step, **settings)])

    x, compiled = tensor((20, 100)), torch.compile(draw, fullgraph=True, backend="aot_eager")
    for step in range(14):  # Beyond eight compilations, `fullgraph` fails.
        assert torch.equal(compiled(x, step, 0.5 + step / 30), draw(x, step, 0.5 + step / 30))


def test_the_operators_pass_pytorchs_own_checks():
    x, rows = tensor((6, 4), dtype=BFLOAT16).T.requires_grad_(), torch.arange(4)
    softmax(x)
    for operator, given in (
        (torch.ops.bitforbit.token_logprobs_entropy, (x, 1, 1.0, None, rows, None, torch.float32, 2)),
        (torch.ops.bitforbit.sample, (x.detach(), 1, rows, None, None, rows, None, None, None)),
    ):
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        assert set(torch.library.opcheck(operator, given, test_utils=checks).values()) == {"SUCCESS"}


def test_a_dtensor_is_named_in_an_error():
    from torch.distributed import tensor as distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh, x = distributed.DeviceMesh("cpu", [0, 1]), tensor((2, 10))
        sharded, rows = (distributed.DTensor.from_local(each, mesh) for each in (x, torch.arange(2)))
        for call, name in (
            (lambda: softmax(sharded), "x"),
            (lambda: sample(sharded, seed=0, position=0), "x"),
            (lambda: sample(x, seed=rows, position=0), "seed"),
            (lambda: token_logprobs(x, rows), "tokens"),
            (lambda: softmax(x, temperature=rows), "temperature"),
            (lambda: token_logprobs(x.requires_grad_(), rows), "tokens"),
        ):
            with pytest.raises(Error, match=f"{name} is a DTensor"):
                call()
    finally:
        torch.distributed.destroy_process_group()


def test_an_ambiguous_temperature_is_an_error_with_gradients_too():
    with pytest.raises(Error, match="ambiguous"):
        softmax(tensor((2, 2, 5)).requires_grad_(), temperature=torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 256])
def test_a_graph_captures_a_step_of_decoding(rows):
    def step(x, seed, position):
        tokens = sample(x, seed=seed, position=position, top_k=500, top_p=0.9)
        return tokens, *token_logprobs(x, tokens, dtype=torch.float32, return_entropy=True)

    x, seed = tensor((4, 151_936), "cuda:0", BFLOAT16).repeat(rows // 4, 1), torch.arange(rows, device="cuda")
    position, graph = torch.zeros((), dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    step(x, seed, position)
    with torch.cuda.graph(graph):
        actual = step(x, seed, position)
    for _ in range(2):
        position += 1
        graph.replay()
        assert all_bits(*actual) == all_bits(*step(x.cpu(), seed.cpu(), position.cpu()))
