"""A model's `inputs.noise`: a near-normal number for each seed, trial, id and step.

It is the sum of four random digits of base 16, centred and scaled. One call of Philox so serves eight steps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bitforbit.core import lanes, rng
from bitforbit.core.lanes import Expr

STEPS = 8  # that one counter serves
_STREAM = 1 << 31  # The counters of Poisson events stay below this.
_MEAN, _VARIANCE = 30, 85


def _digit_sums(word: Expr) -> Expr:
    """Of each half of the word, in the low byte of that half."""
    pairs = (word & 0x0F0F0F0F) + (word >> 4 & 0x0F0F0F0F)
    return pairs + (pairs >> 8) & 0x00FF00FF


def _noise_bytes(
    id_low: Expr, id_high: Expr, trial: Expr, counter: Expr, key: Sequence[Expr], on_gpu: bool = True
) -> tuple[Expr, Expr]:
    """Two words, with a byte for each of the counter's steps."""
    low, high, counter, trial = (word.view(np.uint32) for word in (id_low, id_high, counter, trial))
    words = (low, high, counter | _STREAM, trial)
    if on_gpu:
        drawn = rng.philox_rounds(words, key, rng.multiply_once)
    else:
        wide = [word.astype(np.uint64) for word in (*words, *key)]
        drawn = tuple(
            word.astype(np.uint32) for word in rng.philox_rounds(wide[:4], wide[4:], rng.multiply_wide)
        )
    a, b, c, d = map(_digit_sums, drawn)
    return a | b << 8, c | d << 8


def _noise_value(word: Expr) -> Expr:
    """From the word's lowest byte. As the low bits of 2^23 it is converted without a slow instruction."""
    return ((word & 0xFF | 0x4B000000).view(np.float32) - (2**23 + _MEAN)) * (1 / float(np.sqrt(_VARIANCE)))


def _noise_values(**given: Any) -> list[Expr]:
    words = _noise_bytes(**given, on_gpu=False)
    return [_noise_value(word >> shift) for word in words for shift in (0, 8, 16, 24)]


_COUNTER = {**dict.fromkeys(("id_low", "id_high", "trial", "counter"), np.int32), "key": (np.uint32, 2)}
BYTES, VALUES = lanes.trace(_noise_bytes, **_COUNTER), lanes.trace(_noise_values, **_COUNTER)
VALUE = lanes.trace(_noise_value, word=np.uint32)
