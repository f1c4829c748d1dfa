"""Log-probabilities of GPT-2's own logits from bitforbit and PyTorch, alone and in batches.

    pip install torch transformers
    python examples/softmax_gpt2.py [cpu|cuda]

The model, 550 MB, is downloaded once. It runs once on the CPU, so every implementation sees the same logits.
"""

import sys

import torch

from bitforbit.softmax import log_softmax, token_logprobs

MODEL = "openai-community/gpt2"
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "A fruit fly's brain has about one hundred and forty thousand neurons.",
    "Floating-point addition is not associative, so the order of a sum matters.",
    "She poured the tea, sat down by the window, and opened the letter.",
]


def logits_and_next_tokens() -> tuple[torch.Tensor, torch.Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    encoded = [tokenizer(sentence, return_tensors="pt").input_ids for sentence in SENTENCES]
    with torch.no_grad():
        logits = torch.cat([model(ids).logits[0, :-1] for ids in encoded])
    return logits, torch.cat([ids[0, 1:] for ids in encoded])


def compare(logits: torch.Tensor, tokens: torch.Tensor, device: str, compiled: bool = True) -> None:
    implementations = {"bitforbit": log_softmax, "PyTorch": torch.log_softmax}
    if compiled:
        implementations["torch.compile"] = torch.compile(
            lambda x, axis: torch.log_softmax(x, axis), dynamic=False
        )
    exact, x = torch.log_softmax(logits.double(), -1), logits.to(device)
    print(f"{len(x)} rows of {x.shape[1]:,} logits on {device}. Rows whose bits differ from the row's alone:")
    print(f"{'':14}{'in a batch':>12}{'transposed':>12}{'on the CPU':>12}{'worst error':>13}")
    for name, function in implementations.items():
        alone = torch.cat([function(row[None].clone(), -1) for row in x]).cpu()
        others = function(x, -1), function(x.T.contiguous(), 0).T, function(logits, -1)
        changed = "".join(f"{(other.cpu() != alone).any(-1).sum():12}" for other in others)
        print(f"{name:14}{changed}{(alone - exact).abs().max():13.1e}")

    ours, at = token_logprobs(x, tokens.to(device)).cpu(), (torch.arange(len(x)), tokens)
    print(f"token_logprobs has the bits of log_softmax: {torch.equal(ours, log_softmax(logits)[at])}")
    theirs = torch.log_softmax(x, -1).cpu()[at]
    for name, logprobs in ("float64", exact[at]), ("bitforbit", ours), ("PyTorch", theirs):
        print(f"Log-likelihood of the text, {name}: {logprobs.double().sum():.6f}")


if __name__ == "__main__":
    compare(*logits_and_next_tokens(), device=sys.argv[1] if sys.argv[1:] else "cpu")
