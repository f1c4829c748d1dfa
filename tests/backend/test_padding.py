"""Padding on the left keeps a token's bits or is refused, however a model is wrapped or written."""

import pytest

from bitforbit import Error

pytestmark = pytest.mark.slow


def compiled(torch, function):
    return torch.no_grad()(torch.compile(function, backend="bitforbit"))


def scores(x, padding):
    return (x @ x.mT / 9).masked_fill(padding[:, None], -1e9)


def by_hand(torch, x, padding):
    weights = (scores(x, padding) - 9).exp()
    return weights / weights.sum(-1, keepdim=True) @ x


def scaled(torch, x, padding):
    return (scores(x, padding).softmax(dim=-1) * 0.5).nan_to_num() @ x


def with_our_softmax(torch, x, padding):
    from bitforbit.softmax import softmax

    return softmax(scores(x, padding), temperature=2.0) @ x


def pooled_by_attention(torch, x, padding):
    weights = x[..., 0].masked_fill(padding, -torch.inf).softmax(1)
    return x + (weights[..., None] * x).sum(1, keepdim=True)


def across_a_graph_break(torch, x, padding):
    weights = scores(x, padding)[:, None].softmax(-1)
    torch._dynamo.graph_break()
    return weights[:, 0] @ x


@pytest.mark.parametrize(
    "attend", [by_hand, scaled, with_our_softmax, pooled_by_attention, across_a_graph_break, None]
)
def test_attention_that_is_written_out_takes_padding_on_the_right_alone(torch, attend):
    torch.manual_seed(0)
    layer, x = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 40, 16)
    padding = torch.arange(40) >= torch.tensor([[33], [40]])

    def model(x, padding):
        return attend(torch, x, padding) if attend else layer(x, x, x, key_padding_mask=padding)[0]

    fast = compiled(torch, model)
    found = fast(x, padding)
    torch.testing.assert_close(found, model(x, padding))
    assert torch.equal(found[0, :33], fast(x[:, :33].clone(), padding[:, :33].clone())[0])
    with pytest.raises(Error, match="padding on the left"):
        fast(x, padding.flip(1))


def test_a_wrapper_hides_no_missing_positions(torch):
    pytest.importorskip("transformers")
    from bitforbit.studies.softmax import language_models as models

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    eager = models.synthetic(
        "mistral", sizes | {"num_hidden_layers": 1, "vocab_size": 64, "sliding_window": 4}
    )
    ids, mask = models.tokens(eager, 2, 9), (torch.arange(9) < torch.tensor([[6], [9]])).long()
    model = compiled(torch, lambda x, seen, **more: eager(x, seen, use_cache=False, **more).logits)
    right, left = model(ids, mask), (ids.roll(3, 1), mask.roll(3, 1))
    with pytest.raises(Error, match="Pass position_ids"):
        model(*left)
    assert torch.equal(model(*left, position_ids=(left[1].cumsum(1) - 1).clamp(min=0))[0, 3:], right[0, :6])


def test_a_window_that_has_moved_is_not_taken_for_padding(torch):
    def attend(x, mask):
        position_ids = torch.arange(x.shape[2])
        return torch.nn.functional.scaled_dot_product_attention(
            x[:, :, 4:], x + position_ids[:, None], x, mask
        )

    x, mask = torch.rand(2, 2, 6, 4), torch.ones(2, 1, 2, 6, dtype=torch.bool).triu(2).tril(4)
    fast = compiled(torch, attend)
    torch.testing.assert_close(fast(x, mask), attend(x, mask))
    mask[0, ..., :3] = False
    with pytest.raises(Error, match="Pass position_ids"):
        fast(x, mask)


def padded_on_each_side(torch):
    """Rows of 200 tokens, of which the first has 150. A chain of sums ends after 128."""
    x = torch.randn(2, 200, 8, generator=torch.Generator().manual_seed(0))
    seen = torch.arange(200) < torch.tensor([[150], [200]])
    return (x, seen), (x.roll(50, 1), seen.roll(50, 1))


WITHOUT_SOFTMAX = {
    "relu": lambda torch, x, seen: scores(x, ~seen).relu() @ x,
    "sigmoid": lambda torch, x, seen: (x @ x.mT + (1.0 - seen[:, None].float()) * -1e4).sigmoid() @ x,
    "linear": lambda torch, x, seen: x @ ((x.relu() * seen[..., None]).transpose(1, 2) @ x),
    "masked after exp": lambda torch, x, seen: torch.bmm((x @ x.mT / 9).exp() * seen[:, None], x),
    "einsum": lambda torch, x, seen: torch.einsum(
        "...ij,...jd->...id", torch.where(seen[:, None], x @ x.mT, 0), x
    ),
}


@pytest.mark.parametrize("kind", WITHOUT_SOFTMAX)
def test_attention_without_a_softmax_takes_padding_on_the_right_alone(torch, kind):
    attend, ((x, seen), left) = WITHOUT_SOFTMAX[kind], padded_on_each_side(torch)
    fast = compiled(torch, lambda x, seen: attend(torch, x, seen))
    found = fast(x, seen)
    torch.testing.assert_close(found.double(), attend(torch, x.double(), seen), atol=2e-3, rtol=1e-4)
    assert torch.equal(found[0, :150], fast(x[:, :150].clone(), seen[:, :150].clone())[0])
    with pytest.raises(Error, match=r"padding on the left.*test_padding\.py"):
        fast(*left)


def test_a_masked_sum_ignores_padding_on_either_side(torch):
    def pooled(x, seen):
        weights = seen.long().unsqueeze(-1).expand(x.size()).type_as(x)
        mean = torch.sum(x * weights, 1) / weights.sum(1).clamp(min=1e-9)
        return torch.cat([mean, x.masked_fill(~seen[..., None], 0).square().mT.sum(dim=-1)], 1)

    fast, ((x, seen), left) = compiled(torch, pooled), padded_on_each_side(torch)
    alone = fast(x[:, :150].clone(), seen[:, :150].clone())[0]
    torch.testing.assert_close(alone, pooled(x.double(), seen)[0].float())
    assert torch.equal(fast(x, seen)[0], alone) and torch.equal(fast(*left)[0], alone)


@pytest.mark.parametrize("source", ["range", "table", "caller"])
def test_positions_are_found_under_any_name(torch, source):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = torch.randn(300, 8), torch.nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x, seen):
            count = seen.cumsum(1) if source == "caller" else torch.arange(x.shape[1])
            x = x + (self.table[: x.shape[1]] if source == "table" else self.table[count])
            x = x[torch.arange(len(x))]
            return self.layer(x, x, x, key_padding_mask=~seen, need_weights=False)[0]

    torch.manual_seed(0)
    fast, (right, left) = compiled(torch, Encoder().eval()), padded_on_each_side(torch)
    wanted = fast(*right)[0, :150]
    if source == "caller":
        assert torch.equal(fast(*left)[0, 50:], wanted)
    else:
        with pytest.raises(Error, match="would move that token's position"):
            fast(*left)
