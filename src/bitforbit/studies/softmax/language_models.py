"""Language models with synthetic weights, and the ways in which a text can go through one."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from bitforbit.core import golden

# The published configurations. GPT-2's is its class's default.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "GPT-2": ("gpt2", {}),
    "SmolLM2-135M": ("llama", {
        "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5, "rope_theta": 100_000.0, "tie_word_embeddings": True,
    }),
}  # fmt: skip
_DRAWN = 1_000_003  # Weights repeat after this many. It is a prime, so no two rows are alike.


def synthetic(kind: str, settings: Mapping[str, Any], seed: int = 0) -> Any:
    """A model in float32 whose weights have the same bits on any machine."""
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.to_empty(device="cpu").tie_weights()
    drawn = ((golden.uniform(_DRAWN, seed) - 0.5) * 0.125).astype(np.float32)
    for number, (name, weight) in enumerate(sorted(model.named_parameters())):
        values = np.resize(np.roll(drawn, 7919 * number), weight.shape)
        weight.data = torch.from_numpy(values + 1 if weight.ndim == 1 and name.endswith("weight") else values)
    for name, buffer in model.named_buffers():
        assert name.endswith("inv_freq"), name
        # The model's own are from PyTorch's `pow`, whose last bit may depend on the processor.
        count, base = len(buffer), config.rope_parameters["rope_theta"]
        buffer.copy_(torch.tensor([base ** (-index / count) for index in range(count)]))
    return model.eval()


def tokens(model: Any, rows: int, length: int, seed: int = 0) -> torch.Tensor:
    """Synthetic token ids. A row does not depend on the number of rows."""
    drawn = golden.uniform(rows * length, seed + 1).reshape(rows, length) * model.config.vocab_size
    return torch.from_numpy(drawn.astype(np.int64)).to(model.device)


@torch.no_grad()
def ways(model: Any, ids: torch.Tensor, decoded: int = 4) -> dict[str, torch.Tensor]:
    """The logits of the first row of `ids`, by each way. The last `decoded` tokens may come from a cache."""
    length, text = ids.shape[1], ids[:1]

    def logits(ids: torch.Tensor, mask: torch.Tensor | None = None, steps: int = 0) -> torch.Tensor:
        ends, found, more = range(ids.shape[1] - steps, ids.shape[1] + 1), [], dict[str, Any]()
        for start, stop in itertools.pairwise([0, *ends]):
            if mask is not None:
                positions = (mask.cumsum(1) - 1).clamp(min=0)
                more |= {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
            result = model(ids[:, start:stop], **more)
            found.append(result.logits[0])
            more |= _cache(result)
        return torch.cat(found)

    def padded(before: int, after: int) -> tuple[torch.Tensor, torch.Tensor]:
        longer = torch.cat([ids[:, :before], ids, ids[:, :after]], 1)
        mask = torch.ones_like(longer)
        mask[0, :before] = mask[0, before + length :] = 0
        return longer, mask

    return {
        "alone": logits(text),
        "in a batch": logits(*padded(0, 0))[:length],
        "padded on the right": logits(*padded(0, 7))[:length],
        "padded on the left": logits(*padded(5, 0))[5:],
        "decoded": logits(text, steps=decoded),
        "decoded in a padded batch": logits(*padded(3, 0), decoded)[3:],
    }


def decoder(model: Any, text: torch.Tensor, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A function that decodes the next column of `ids`, after as many rows of `text` as that has."""
    cache, columns = _cache(model(text)), iter(ids.split(1, 1))
    for each in cache.values():
        each.batch_select_indices(torch.arange(len(ids), device=ids.device))
    return lambda: model(next(columns), **cache).logits


def _cache(result: Any) -> dict[str, Any]:
    """The argument that continues from a result. Releases of transformers name it differently."""
    return {name: value for name, value in result.items() if isinstance(value, transformers.Cache)}
