"""Single operations through `torch.compile`, against PyTorch in float64."""

import pytest

pytestmark = pytest.mark.slow


def compiled(torch, function):
    return torch.no_grad()(torch.compile(function, backend="bitforbit", dynamic=False))


def normal(torch, *shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def test_layers_agree_with_pytorch_and_ignore_the_batch_and_the_device(torch, device):
    functional = torch.nn.functional

    def layers(x, w, labels):
        y = x.clone()
        y[:, 1:] += x[:, :-1]
        y.mul_(2)
        return (
            functional.gelu(functional.linear(functional.layer_norm(x, [40], w[0], w[1]), w, w[:, 0])),
            functional.silu(functional.rms_norm(x, [40], w[2], 1e-6)) @ w.T,
            torch.einsum("bik,bjk->bij", x, x) + torch.baddbmm(x[..., :1], x, x.mT, beta=0.5, alpha=2),
            functional.normalize(x, dim=-1).sum(1) + x.var(1) - x.std(1, unbiased=False),
            functional.glu(x).cumsum(1) * torch.arange(20, device=x.device) / 7,
            x.softmax(-1) + functional.log_softmax(x, 1) + x.logsumexp(-1, keepdim=True),
            functional.cross_entropy(x.transpose(1, 2), labels, reduction="none"),
            functional.pad(y, (1, 2)).tril().max(-1).values + x.topk(3).values.mean(-1),
            y.relu_(),
        )

    x, w = normal(torch, 3, 5, 40), normal(torch, 9, 40)
    labels = torch.tensor([[0, 39, -100, 4, 4]] * 3)
    fast = compiled(torch, layers)
    found = fast(x.to(device), w.to(device), labels.to(device))
    for got, alone, want in zip(
        found, fast(x[:1], w, labels[:1]), layers(x.double(), w.double(), labels), strict=True
    ):
        torch.testing.assert_close(got.cpu().double(), want, atol=1e-4, rtol=1e-5)
        assert torch.equal(got[:1].cpu(), alone)


def test_a_sum_lets_padding_be_appended(torch):
    pooled = compiled(torch, lambda x, mask: (x * mask).sum(1))
    x, mask = normal(torch, 2, 300, 3), (torch.arange(300) < 170)[:, None]
    assert torch.equal(pooled(x, mask), pooled(x[:, :170], mask[:170]))


def test_arguments_are_changed_in_place_even_where_they_overlap(torch):
    def step(a, b):
        a += 1
        return a * b

    x, y, fast = torch.arange(8.0), torch.arange(8.0), compiled(torch, step)
    for parts in [slice(4), slice(4, 8)], [slice(4), slice(2, 6)]:
        assert torch.equal(fast(*(x[part] for part in parts)), step(*(y[part] for part in parts)))
        assert torch.equal(x, y)


def test_a_segments_own_kernels_give_the_bits_of_the_general_ones(torch, device, monkeypatch):
    from bitforbit.backend import segments

    monkeypatch.setattr(segments, "HOT_CALLS", 2)
    functional = torch.nn.functional
    fast = compiled(torch, lambda x, w: functional.linear(functional.layer_norm(x, [300]), w, w[:, 0]).tanh())
    x, w = (normal(torch, rows, 300, device=device).bfloat16() for rows in (2, 70))
    assert torch.equal(fast(x, w), fast(x, w))


MASKS = {
    "causal": lambda i, j, row: j <= i,
    "padded on the left": lambda i, j, row: (j <= i) & (j >= 3 * row),
    "with holes": lambda i, j, row: (j <= i) & (j % (5 + row) != 2),
    "a sliding window": lambda i, j, row: (j <= i) & (j > i - 133),
    "packed texts": lambda i, j, row: (j <= i) & ((i < 40 + row) == (j < 40 + row)),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("additive", [False, True])
def test_a_query_depends_only_on_the_keys_that_it_sees(torch, device, kind, additive):
    from bitforbit.backend.attention import attention

    q, k, v = (normal(torch, 2, heads, 140, depth) for heads, depth in [(4, 8), (2, 8), (2, 12)])
    places = torch.arange(140)
    seen = MASKS[kind](places[:, None], places, torch.arange(2).view(2, 1, 1, 1)).expand(2, 1, 140, 140)
    bias = normal(torch, 1, 4, 140, 140)
    mask = bias.masked_fill(~seen, -torch.inf) if additive else seen
    found = attention(*(x.to(device) for x in (q, k, v, mask)), enable_gqa=True).cpu()
    wide = (x.double() if x.is_floating_point() else x for x in (q, k, v, mask))
    want = torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True)
    torch.testing.assert_close(found.double(), want, atol=1e-5, rtol=0)
    for query in 3, 41, 139:
        keys, one = seen[1, 0, query], slice(query, query + 1)
        own = bias[:, :, one, keys] if additive else None
        alone = attention(q[1:, :, one], k[1:, :, keys], v[1:, :, keys], own, enable_gqa=True)
        assert torch.equal(alone, found[1:, :, one])


def test_a_mask_that_changes_within_a_graph_is_read_again(torch):
    def twice(x, mask):
        first = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)
        mask[:, 0] = False
        return first, torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)

    x = normal(torch, 2, 6, 4)
    found, wanted = (each(x, torch.ones(6, 6, dtype=torch.bool)) for each in (compiled(torch, twice), twice))
    torch.testing.assert_close(found, wanted)


def test_a_result_can_be_viewed_as_pytorchs_can(torch):
    def flat(x):
        x = x.transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x[..., :3]).view(-1)

    x = normal(torch, 2, 5, 3, 4)
    torch.testing.assert_close(compiled(torch, flat)(x), flat(x))


def test_repeated_heads_keep_the_order_that_they_were_given(torch):
    def attend(q, x):
        swapped, both = (
            each.expand(2, 2, 2, 3, 4).reshape(q.shape) for each in (x[:, [1, 0], None], x[:, :, None])
        )
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(q, swapped, q), attention(q, both, both)

    q, x = normal(torch, 2, 4, 3, 4), normal(torch, 2, 2, 3, 4)
    torch.testing.assert_close(compiled(torch, attend)(q, x), attend(q, x))


def test_the_softmax_functions_and_exact_writes_run_inside_a_graph(torch):
    from bitforbit import softmax

    def filtered(x, tokens):
        x = x.scatter(1, tokens[:, None], -torch.inf).index_put((tokens, tokens), x[0, 0])
        functions = softmax.softmax, softmax.log_softmax, softmax.logsumexp, softmax.entropy
        return softmax.token_logprobs(x * 2, tokens.roll(1)), *[
            each(x, temperature=0.5) for each in functions
        ]

    x, tokens = normal(torch, 3, 5), torch.tensor([2, 0, 1])
    assert all(map(torch.equal, compiled(torch, filtered)(x, tokens), filtered(x, tokens)))


def test_the_mean_of_many_half_losses_does_not_overflow(torch):
    loss = torch.nn.functional.cross_entropy
    x, labels = normal(torch, 4099, 8).half() * 30, torch.arange(4099) % 8
    torch.testing.assert_close(compiled(torch, loss)(x, labels), loss(x.double(), labels).half())


def test_pytorchs_own_transformer_layer_runs(torch):
    torch.manual_seed(0)
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval(), normal(torch, 3, 7, 16)
    fast = compiled(torch, layer)
    torch.testing.assert_close(fast(x), layer(x))
    assert torch.equal(fast(x)[:1], fast(x[:1]))


def test_repeated_calls_follow_their_arguments_and_weights_and_keep_earlier_results(torch, device):
    """On a GPU they become replays of a CUDA graph."""
    layers = torch.nn.Sequential(torch.nn.LayerNorm(200), torch.nn.Linear(200, 30)).to(device)
    fast, found, wanted = torch.compile(layers, backend="bitforbit"), [], []
    for step, x in enumerate(normal(torch, 24, 3, 200, device=device)):
        if step == 9:
            layers[1].weight.data *= 2
        if step == 12:
            layers[1].weight.data = layers[1].weight.data + 1
        with torch.inference_mode() if step < 20 else torch.no_grad():
            found.append(fast(x.clone()))
            wanted.append(layers(x))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-5)
