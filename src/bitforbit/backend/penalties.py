"""Keeps the padding from those options of transformers' `generate` that read a text's tokens."""

from collections.abc import Callable
from typing import Any

import torch

# Their classes, and the options that they are made from.
_READERS = {
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
}


def without_padding(model: Any) -> Callable[..., Any]:
    """What takes the place of the model's `_get_logits_processor`."""

    def processors(**given: Any) -> Any:
        found = type(model)._get_logits_processor(model, **given)
        mask, prompts = (given.get("model_kwargs") or {}).get("attention_mask"), given["encoder_input_ids"]
        if mask is None or mask.shape[1:] != prompts.shape[1:] or mask.all():
            return found
        # The mask has a row for each beam and each returned text already.
        seen, prompts = mask.bool(), prompts.repeat_interleave(len(mask) // len(prompts), 0)
        own_tokens = seen[:, :0] if model.config.is_encoder_decoder else seen
        for number, each in enumerate(found):
            if (option := _READERS.get(type(each).__name__)) and each not in given["logits_processor"]:
                value, of_prompt = getattr(given["generation_config"], option), option.startswith("encoder")
                rows = [
                    type(each)(value, prompt[kept][None]) if of_prompt else type(each)(value)
                    for prompt, kept in zip(prompts, seen, strict=True)
                ]
                found[number] = _row_by_row(rows, own_tokens)
        return found

    return processors


def _row_by_row(processors: list[Any], seen: torch.Tensor) -> Callable[..., torch.Tensor]:
    """`seen` tells the tokens from the padding at the start of each row."""

    def process(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        kept = torch.cat([seen, seen.new_ones(len(seen), input_ids.shape[1] - seen.shape[1])], 1)
        rows = zip(processors, input_ids, kept, scores, strict=True)
        return torch.cat([each(ids[own][None], row[None]) for each, ids, own, row in rows])

    return process
