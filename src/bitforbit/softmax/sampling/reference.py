"""The reference implementation in NumPy, by sorting. Every device must give its tokens."""

from typing import Any

import numpy as np

from bitforbit.core.lanes import to_numpy
from bitforbit.softmax.arithmetic import COMPUTED_IN
from bitforbit.softmax.sampling.arithmetic import NO_TOKEN, programs


def masses(x: np.ndarray, temperature: float, top_k: int, top_p: float, min_p: float) -> np.ndarray:
    """The mass of each logit of one row, and 0 for those that the filters remove."""
    rank, _, row_constants, mass, nucleus, _ = map(to_numpy, programs(x.dtype))
    x = x.astype(COMPUTED_IN[x.dtype])
    log2_scale, cutoff, least = row_constants(temperature, min_p)
    (kept,) = mass(*rank(x), *rank(x.max()), log2_scale, cutoff)
    falling = np.argsort(-x)
    if 0 < top_k < len(x):
        kept[x < x[falling[top_k - 1]]] = 0
    if top_p < 1:
        last = np.searchsorted(np.cumsum(kept[falling]), nucleus(kept.sum(), top_p)[0], "right")
        kept[x < x[falling[last]]] = 0
    return np.where(kept >= least, kept, 0)


@np.errstate(invalid="ignore")
def sample(
    x: np.ndarray,
    seed: Any,
    position: Any = 0,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
) -> np.ndarray:
    """A token for each row of a matrix. Each setting is a number, or has one for each row."""
    real, draw = COMPUTED_IN[x.dtype], to_numpy(programs(x.dtype).draw)
    temperature, top_p, min_p = (np.asarray(value, real) for value in (temperature, top_p, min_p))
    tokens = np.full(len(x), NO_TOKEN, np.int64)
    for row, *settings in np.broadcast(range(len(x)), seed, position, temperature, top_k, top_p, min_p):
        stream, filters = settings[:2], settings[2:]
        if np.isfinite(x[row].astype(real).max()):
            running = np.cumsum(masses(x[row], *filters))
            drawn = np.searchsorted(running, draw(running[-1], *stream)[0], "right")
            tokens[row] = drawn if filters[0] else x[row].argmax()
    return tokens
