"""Softmax and related functions, in which a row's bits depend on that row alone, on every device.

Arrays of temperatures and tokens broadcast over the rows, and may keep the row axis with a length of 1.
"""

from bitforbit.softmax.functions import log_softmax, logsumexp, rms_softmax, softmax, token_logprobs

__all__ = ["log_softmax", "logsumexp", "rms_softmax", "softmax", "token_logprobs"]
