"""Reads a mask of attention as the keys that each query sees.

Sums keep their bits when zeros are appended, but not when zeros go in front or between. So the keys that a
run of queries sees are gathered at the front, until each query sees the first so many and no others.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from bitforbit.core.arrays import TORCH

HIDDEN = -9000.0  # A float mask hides a key at or below this. Models write -10,000 or less.


class Run(NamedTuple):
    """Consecutive queries. The arrays' first two axes are the batch and the heads, or have length 1."""

    start: int
    stop: int
    keys: slice | torch.Tensor  # Which keys, in order: a range, or an index of (batch, heads, keys).
    counts: np.ndarray  # (batch, heads, queries): how many of those keys a query sees.


def runs_of(mask: torch.Tensor, queries: int, keys: int) -> list[Run]:
    """`mask` has four axes, and broadcasts to (batch, heads, queries, keys)."""
    distinct = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    seen = TORCH.download(distinct if mask.dtype == torch.bool else ~(distinct <= HIDDEN))
    if seen.shape[1] > 1 and (seen == seen[:, :1]).all():
        seen = seen[:, :1]
    return list(_runs(np.broadcast_to(seen, (*seen.shape[:2], queries, keys)), 0, mask.device))


def _is_leading(seen: np.ndarray) -> bool:
    return not (seen[..., 1:] > seen[..., :-1]).any()


def _runs(seen: np.ndarray, start: int, device: torch.device) -> Iterator[Run]:
    queries, used = seen.shape[2], np.asarray(seen.any(axis=2))
    first = int(used.any(axis=(0, 1)).argmax())
    counts = seen.view(np.uint8).sum(axis=3, dtype=np.int32)
    if _is_leading(seen[..., first:]):
        yield Run(start, start + queries, slice(first, None), counts)
        return
    order = np.argsort(~used, axis=2, kind="stable")[..., : used.sum(axis=2).max()]
    if all(_is_leading(seen[row].take(order[row], axis=1)) for row in np.ndindex(*order.shape[:2])):
        yield Run(start, start + queries, torch.from_numpy(order).to(device), counts)
    else:  # A sliding window, or texts packed in one row. A single query always fits.
        yield from _runs(seen[:, :, : queries // 2], start, device)
        yield from _runs(seen[:, :, queries // 2 :], start + queries // 2, device)
