"""Softmax and related functions, in which a row's bits depend on that row alone, on every device.

A row runs along `axis`. Arrays of temperatures and tokens have the shape of `x` without that axis, or with
it at length 1. Smaller ones broadcast as in NumPy, from the last axis: for logits of shape (batch, positions,
vocabulary), a temperature for each sequence has shape (batch, 1), and shape (n,) means one for each position.
"""

from bitforbit.softmax.functions import log_softmax, logsumexp, rms_softmax, softmax, token_logprobs

__all__ = ["log_softmax", "logsumexp", "rms_softmax", "softmax", "token_logprobs"]
