"""Small models of the real architectures, through `torch.compile`."""

import copy
import hashlib

import pytest

from bitforbit import Error

pytestmark = pytest.mark.slow

ENDS = {"bos_token_id": 0, "eos_token_id": 0}
SMALL = {
    "gpt2": {"n_layer": 2, "n_embd": 160, "n_head": 5, "vocab_size": 301} | ENDS,
    "llama": {
        "num_hidden_layers": 2, "hidden_size": 144, "intermediate_size": 272, "num_attention_heads": 6,
        "num_key_value_heads": 2, "vocab_size": 301,
    } | ENDS,
}  # fmt: skip
DIGESTS = {("gpt2", "float32"): "a52a9882a565c0a3", ("llama", "bfloat16"): "79232db6793340e1"}
TEXTS = "06b7019ce2dc7513"


@pytest.fixture
def models(torch):
    pytest.importorskip("transformers")
    from bitforbit.studies.softmax import language_models

    return language_models


def digest(tensor):
    return hashlib.sha256(tensor.float().cpu().numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(("kind", "dtype"), DIGESTS)
def test_a_text_has_one_digest_in_every_way_and_is_as_accurate_as_pytorch(torch, models, kind, dtype, device):
    model = models.synthetic(kind, SMALL[kind]).to(device)
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))
    ids = models.tokens(model, 3, 131)  # The decoded tokens cross the end of a chain of sums.
    found = models.ways(torch.compile(model, backend="bitforbit"), ids, decoded=9)
    assert {way: digest(logits) for way, logits in found.items()} == dict.fromkeys(
        found, DIGESTS[kind, dtype]
    )
    with torch.no_grad():
        exact, eager = (each(ids[:1]).logits[0] for each in (copy.deepcopy(model).double(), model))
    assert (found["alone"] - exact).abs().max() <= 2 * (eager - exact).abs().max()


def test_generate_gives_a_seeds_text_in_any_batch_on_any_device(torch, models, device):
    eager = models.synthetic("gpt2", SMALL["gpt2"] | {"n_layer": 1}).to(device)
    model, ids = torch.compile(eager, backend="bitforbit"), models.tokens(eager, 3, 9)
    mask = torch.ones_like(ids)
    mask[1, :4] = 0

    def generate(rows, start=0, model=model, **options):
        given = {"attention_mask": mask[rows, start:], "max_new_tokens": 12, "min_new_tokens": 12}
        return model.generate(ids[rows, start:], pad_token_id=0, **given, **options)[:, -12:]

    options = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.0}
    texts = generate([0, 1, 2], seed=[5, 6, 7], **options)
    assert torch.equal(generate([1, 1], 4, seed=[6, 8], **options)[0], texts[1])
    assert not torch.equal(generate([0, 1, 2], seed=[8, 9, 10], **options), texts)
    groups = [generate([0, 0, 0], seed=seed, **options) for seed in (6, 7)]
    assert len(torch.cat(groups).unique(dim=0)) == 6  # Successive seeds share no row.
    assert torch.equal(groups[0][0], generate([0, 1], seed=[6, 8], **options)[0])
    assert torch.equal(generate([0, 1, 2]), generate([0, 1, 2], model=eager))
    repeats = [generate([0, 0], **options) for _ in range(2) if torch.manual_seed(1)]
    assert torch.equal(*repeats) and not torch.equal(*repeats[0])
    assert digest(torch.cat([texts, repeats[0]])) == TEXTS


@pytest.mark.parametrize(
    "option",
    [
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 1.5},
        {"encoder_no_repeat_ngram_size": 1},
    ],
)
def test_a_penalty_does_not_read_the_padding(torch, models, option):
    eager = models.synthetic("gpt2", SMALL["gpt2"] | {"n_layer": 1})
    model, ids = torch.compile(eager, backend="bitforbit"), models.tokens(eager, 2, 9)
    ids[0, :4] = 0
    mask = (ids != 0).long()

    def scores(model, ids, mask):
        options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_scores": True} | option
        return torch.stack(model.generate(ids, attention_mask=mask, pad_token_id=0, **options).scores)[:, 0]

    found = scores(model, ids, mask)
    assert torch.equal(found, scores(model, ids[:, 4:], mask[:, 4:]))
    torch.testing.assert_close(found, scores(eager, ids[:1, 4:], mask[:1, 4:]))


def test_a_new_length_is_not_traced_and_reuses_the_kernels(torch, models):
    from bitforbit.fuse.runtime import executor

    eager = models.synthetic("llama", SMALL["llama"] | {"num_hidden_layers": 1})
    model, ids = torch.compile(eager, backend="bitforbit"), models.tokens(eager, 6, 60)
    with torch.no_grad():
        model(ids[:, :6])
        with torch.compiler.set_stance("fail_on_recompile"):
            model(ids)  # The fuser has other kernels for a few loops once they are long.
            loaded = executor.kernels_loaded()
            for rows, length in (6, 7), (5, 24), (3, 41):
                model(ids[:rows, :length])
    assert executor.kernels_loaded() == loaded


def test_what_would_change_a_models_bits_is_refused(torch, models):
    eager = models.synthetic("gpt2", SMALL["gpt2"] | {"n_layer": 1, "attn_implementation": "eager"})
    model, ids = torch.compile(eager, backend="bitforbit"), models.tokens(eager, 2, 140)
    mask = torch.ones_like(ids)
    mask[0, 135:] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    @torch.no_grad()
    def call(ids, mask):
        return model(ids, attention_mask=mask, position_ids=positions[:, : ids.shape[1]]).logits

    assert torch.equal(call(ids, mask)[0, :100], call(ids[:, :100], mask[:, :100])[0])
    with pytest.raises(Error, match=r"padding on the left.*sdpa"):
        call(ids, mask.flip(1))
    with pytest.raises(Error, match="outside an embedding of 301 rows"):
        call(ids + 300, mask)
    with pytest.raises(Error, match="Pass position_ids"):
        model(ids, attention_mask=mask.flip(1))


def test_the_study_times_a_model_beside_pytorch(models):
    from bitforbit.studies.softmax import models as part
    from bitforbit.studies.softmax import results, workloads

    setting = workloads.Setting("cpu", workloads.QUICK, 0)
    benchmark = part.prepared(setting, part.workloads_of("SmolLM2-135M", setting)[1])()
    assert [(len(each.samples_s), each.correct) for each in benchmark.timings] == [(8, True)] * 2
    run = results.Run("a", "2026", "a", "a CPU", 2, None, {}, "abc", 0, False, benchmarks=[benchmark])
    ((row,),) = (table.rows for table in part.tables(results.Runs([run])))
    assert tuple(row[:3]) == ("SmolLM2-135M, decoding", 1, 16)
