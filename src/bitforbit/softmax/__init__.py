"""Softmax and related functions, in which a row's bits depend on that row alone, on every device.

A row runs along `axis`. Arrays of temperatures, tokens and seeds have the shape of `x` without that axis, or
with it at length 1. Smaller ones broadcast as in NumPy, from the last axis: for logits of shape (batch,
positions, vocabulary), a temperature for each sequence has shape (batch, 1), and one for each position (1,
positions). Shape (n,) means the latter, and is an error if it could mean both.
"""

from bitforbit.softmax.functions import (
    entropy,
    log_softmax,
    logsumexp,
    rms_softmax,
    sample,
    softmax,
    token_logprobs,
)

__all__ = ["entropy", "log_softmax", "logsumexp", "rms_softmax", "sample", "softmax", "token_logprobs"]
