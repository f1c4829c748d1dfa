"""Reads a mask of attention as the keys that each query sees.

Sums keep their bits when zeros are appended, but not when zeros go in front or between. So the keys that a
run of queries sees are gathered at the front, until each query sees the first so many and no others.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from bitforbit.core.arrays import TORCH
from bitforbit.core.errors import Error

HIDDEN = -9000.0  # A float mask hides a key at or below this. Models write -10,000 or less.
MOVED_POSITIONS = (
    "attention_mask has padding before a token, which would move that token's position. Pass "
    "position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0), for the tokens of this call, or pad on the "
    "right."
)


class Run(NamedTuple):
    """Consecutive queries. The arrays' first two axes are the batch and the heads, or have length 1."""

    start: int
    keys: int | np.ndarray  # Which keys, in order: all from this one on, or an index of (batch, heads, keys).
    counts: np.ndarray  # (batch, heads, queries): how many of those keys a query sees.


def runs_of(mask: torch.Tensor, counts_padding: bool) -> list[Run]:
    """`mask` has the shape (batch, heads, queries, keys), and may be a broadcast view.

    If the model `counts_padding` among its positions, none may come before a token.
    """
    distinct = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    seen = TORCH.download(distinct if mask.dtype == torch.bool else ~(distinct <= HIDDEN))
    if seen.all():
        return [Run(0, 0, np.full((1, 1, mask.shape[2]), mask.shape[3], np.int32))]
    if seen.shape[1] > 1 and (seen == seen[:, :1]).all():
        seen = seen[:, :1]
    seen = np.broadcast_to(seen, (*seen.shape[:2], *mask.shape[2:]))
    if counts_padding and _has_padding_in_front(seen):
        raise Error(MOVED_POSITIONS)
    return list(_runs(seen, 0))


def _has_padding_in_front(seen: np.ndarray) -> bool:
    """A sliding window also leaves keys of a cache unused, but the same in every row, and none of its own."""
    used = np.asarray(seen.any(axis=2))
    if _is_leading(used):
        return False
    starts = used[..., 1:] > used[..., :-1]
    return bool(seen.shape[2] == seen.shape[3] or (starts != starts[:1]).any() or not seen.any(axis=3).all())


def check_written_out(scores: torch.Tensor, dim: int = -1) -> None:
    check_hidden_last(scores <= HIDDEN, dim)


def check_hidden_last(hidden: torch.Tensor, dim: int) -> None:
    """Where attention is written out, the product with the values cannot skip a hidden key."""
    hidden = hidden.movedim(dim, -1)
    if hidden.ndim and (hidden[..., :-1] & ~hidden[..., 1:]).any():
        raise Error(
            "A hidden key comes before one that is seen, as with padding on the left, and would change the "
            "order of attention's sums. Pad on the right, or use scaled_dot_product_attention, as "
            'attn_implementation="sdpa" and need_weights=False do.'
        )


def _is_leading(seen: np.ndarray) -> bool:
    return not (seen[..., 1:] > seen[..., :-1]).any()


def _runs(seen: np.ndarray, start: int) -> Iterator[Run]:
    queries, used = seen.shape[2], np.asarray(seen.any(axis=2))
    first = int(used.any(axis=(0, 1)).argmax())
    counts = seen.view(np.uint8).sum(axis=3, dtype=np.int32)
    if _is_leading(seen[..., first:]):
        yield Run(start, first, counts)
        return
    order = np.argsort(~used, axis=2, kind="stable")[..., : used.sum(axis=2).max()]
    rows = np.ndindex(*order.shape[:2])
    if queries == 1 or all(_is_leading(seen[row].take(order[row], axis=1)) for row in rows):
        yield Run(start, order, counts)
    else:  # A sliding window, or texts packed in one row.
        yield from _runs(seen[:, :, : queries // 2], start)
        yield from _runs(seen[:, :, queries // 2 :], start + queries // 2)
