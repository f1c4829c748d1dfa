"""The reference implementation in NumPy, whose bits every device must give."""

from typing import Any

import numpy as np

from bitforbit.core.lanes import to_numpy
from bitforbit.core.sizes import ceil_div
from bitforbit.softmax.arithmetic import (
    ACCUMULATORS,
    COMPUTED_IN,
    DISTANCES,
    NONE_IGNORED,
    OPERATIONS,
    TILE,
    programs,
)


def _tiled(rows: np.ndarray, fill: float, real: np.dtype) -> np.ndarray:
    """[rows, width] as [rows, tiles, TILE]."""
    tiles = max(1, ceil_div(rows.shape[1], TILE))
    padded = np.full((len(rows), tiles * TILE), fill, real)
    padded[:, : rows.shape[1]] = rows
    return padded.reshape(len(rows), tiles, TILE)


def _tile_sums(values: np.ndarray) -> np.ndarray:
    for distance in DISTANCES:
        values = values + values[..., np.arange(TILE) ^ distance]
    return values[..., :1]


def _row_sums(tile_sums: np.ndarray) -> np.ndarray:
    accumulators = np.zeros((len(tile_sums), ACCUMULATORS, 1), np.float64)
    for tile in range(tile_sums.shape[1]):
        accumulators[:, tile % ACCUMULATORS] += tile_sums[:, tile]
    folded = accumulators.astype(tile_sums.dtype)
    while folded.shape[1] > 1:
        folded = np.add(*np.split(folded, 2, axis=1))
    return folded


@np.errstate(all="ignore")
def evaluate(
    name: str,
    x: np.ndarray,
    temperature: Any = 1.0,
    *,
    tokens: Any = 0,
    g: Any = None,
    upstream: Any = 0,
    entropy_upstream: Any = 0,
    ignore_index: int = NONE_IGNORED,
) -> np.ndarray:
    """Evaluate an operation, such as "softmax", along the rows of a matrix. Two results come stacked."""
    operation, real, (rows, width) = OPERATIONS[name], COMPUTED_IN[x.dtype], x.shape
    terms, scales, shift, exponentiate, constants, result = map(to_numpy, programs(operation, real).all)
    per_row = temperature, tokens, upstream, entropy_upstream
    temperature, tokens, *upstreams = (np.reshape(argument, (-1, 1, 1)) for argument in per_row)
    values, g = _tiled(x, 0, real), _tiled(x if g is None else g, 0, real)

    sums = [_row_sums(_tile_sums(np.broadcast_to(term, values.shape))) for term in terms(values, g)]
    inverse, log2_scale, cutoff = scales(temperature, width, sums[0])

    def shifts_and_weights(value: np.ndarray, maximum: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clamped = np.maximum(shift(value, maximum)[0], cutoff)
        return clamped, exponentiate(clamped, log2_scale)[0]

    masked = _tiled(x, -np.inf, real)
    tile_maxima = masked.max(axis=2, keepdims=True, initial=np.finfo(real).min)
    maximum = tile_maxima.max(axis=1, keepdims=True)
    shifts, weights = shifts_and_weights(masked, tile_maxima)
    tile_shifts, tile_scales = shifts_and_weights(tile_maxima, maximum)
    tile_totals = _tile_sums(weights)
    total = _row_sums(tile_totals * tile_scales)
    moment = _row_sums((tile_totals * tile_shifts + _tile_sums(weights * shifts)) * tile_scales)

    chosen = np.arange(masked.shape[1] * TILE).reshape(-1, TILE) == tokens
    ignored = tokens == ignore_index
    row = constants(inverse, width, *sums, maximum, total, moment, *upstreams)
    both = result(values, g, weights, tile_scales, chosen, ignored, row)
    results = np.stack([np.broadcast_to(each, values.shape) for each in both]).astype(x.dtype)
    results = results.reshape(2, rows, masked.shape[1] * TILE)
    if not operation.per_row:
        return results[0, :, :width]
    picked = results[:, np.arange(rows), np.where(ignored, 0, tokens).ravel()]
    return picked if operation.entropies else picked[0]
