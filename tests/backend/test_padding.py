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


def across_a_graph_break(torch, x, padding):
    weights = scores(x, padding)[:, None].softmax(-1)
    torch._dynamo.graph_break()
    return weights[:, 0] @ x


@pytest.mark.parametrize("attend", [by_hand, scaled, with_our_softmax, across_a_graph_break, None])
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
