"""A small synthetic model for the examples of guides/language-models.md, in a folder of GPT-2's name."""

import pytest
from support import entry_point

FOLDER = "openai-community/gpt2"


def prepare():
    transformers = pytest.importorskip("transformers")
    from bitforbit.studies.softmax import language_models

    entry_point.declare()
    letters = ["<|endoftext|>", "Ġ", *map(chr, range(33, 127))]
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(FOLDER)
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": len(letters)}
    language_models.synthetic("gpt2", sizes | {"bos_token_id": 0, "eos_token_id": 0}).save_pretrained(FOLDER)


def check(names, printed):
    assert len(names["logprobs"]) == len(names["texts"][0]) - 1
