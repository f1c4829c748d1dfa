"""What a language model asks of its logits, in ours and in PyTorch, and the checks of the results."""

import importlib
from typing import Any

import numpy as np

from bitforbit.studies.softmax import workloads

LOGPROBS, TOP_P = "log-probabilities with entropy", "top-p sampling"
_SHARE = 0.9
_BOUND = 2e-5  # of a log-probability, an entropy, and the probability before a token


def _our_logprobs(x: Any, numbers: Any) -> Any:
    family = importlib.import_module("bitforbit.softmax")
    return family.token_logprobs(x, numbers, dtype="float32", return_entropy=True)


def _our_top_p(x: Any, numbers: Any) -> Any:
    return (importlib.import_module("bitforbit.softmax").sample(x, seed=numbers, position=0, top_p=_SHARE),)


def _torch_logprobs(x: Any, numbers: Any) -> Any:
    """Inductor makes faster code of this form than of one with `log_softmax`."""
    x = x.float()
    total = x.logsumexp(-1)
    return x.gather(-1, numbers[:, None])[:, 0] - total, total - ((x - total[:, None]).exp() * x).sum(-1)


def _torch_top_p(x: Any, numbers: Any) -> Any:
    """It draws from the sorted row, which spares it the scatter that transformers has."""
    probabilities, order = x.softmax(-1).sort(descending=True)
    nucleus = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= _SHARE, 0)
    return (order.gather(-1, nucleus.multinomial(1))[:, 0],)


# Each takes the logits and the rows' numbers, as tokens or as seeds, and returns a tuple.
OURS = {LOGPROBS: _our_logprobs, TOP_P: _our_top_p}
IN_PYTORCH = {LOGPROBS: _torch_logprobs, TOP_P: _torch_top_p}


def is_right(operator: str, distinct: np.ndarray, results: list[np.ndarray]) -> bool:
    """Check every row against float64. The logits repeat the rows of `distinct`."""
    probabilities, numbers = workloads.expected(distinct, workloads.PLAIN), np.arange(len(results[0]))
    rows = numbers % len(distinct)
    if operator == LOGPROBS:
        logarithms = np.log(probabilities)
        wanted = logarithms[rows, numbers], -(probabilities * logarithms).sum(1)[rows]
        return workloads.excess(np.stack(results), np.stack(wanted), _BOUND, _BOUND) <= 1
    (tokens,) = results
    if not ((tokens >= 0) & (tokens < distinct.shape[1])).all():
        return False
    before = np.array([p[p > p[token]].sum() for p, token in zip(probabilities[rows], tokens, strict=True)])
    # A draw lies in the nucleus, and 16 draws are not all in its likeliest tenth.
    return bool(before.max() < _SHARE + _BOUND and (len(tokens) < 16 or before.max() > _SHARE / 10))
