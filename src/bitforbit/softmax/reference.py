"""The reference implementation in NumPy, whose bits every device must give."""

from typing import Any

import numpy as np

from bitforbit.core.lanes import to_numpy
from bitforbit.core.sizes import ceil_div
from bitforbit.softmax.arithmetic import ACCUMULATORS, COMPUTED_IN, DISTANCES, OPERATIONS, TILE, programs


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
    name: str, x: np.ndarray, temperature: Any = 1.0, *, tokens: Any = 0, g: Any = None, upstream: Any = 0
) -> np.ndarray:
    """Evaluate an operation, such as "softmax", along the rows of a matrix."""
    operation, real, (rows, width) = OPERATIONS[name], COMPUTED_IN[x.dtype], x.shape
    terms, scales, shift, exponentiate, constants, result = map(to_numpy, programs(operation, real).all)
    temperature, tokens, upstream = (np.reshape(arg, (-1, 1, 1)) for arg in (temperature, tokens, upstream))
    values, g = _tiled(x, 0, real), _tiled(x if g is None else g, 0, real)

    sums = [_row_sums(_tile_sums(np.broadcast_to(term, values.shape))) for term in terms(values, g)]
    inverse, log2_scale, cutoff = scales(temperature, width, sums[0])

    def weight(value: np.ndarray, maximum: np.ndarray) -> np.ndarray:
        return exponentiate(np.maximum(shift(value, maximum)[0], cutoff), log2_scale)[0]

    masked = _tiled(x, -np.inf, real)
    tile_maxima = masked.max(axis=2, keepdims=True, initial=np.finfo(real).min)
    maximum = tile_maxima.max(axis=1, keepdims=True)
    weights, tile_scales = weight(masked, tile_maxima), weight(tile_maxima, maximum)
    total = _row_sums(_tile_sums(weights) * tile_scales)

    chosen = np.arange(masked.shape[1] * TILE).reshape(-1, TILE) == tokens
    row = constants(inverse, width, *sums, maximum, total, upstream)
    (results,) = result(values, g, weights, tile_scales, chosen, *row)
    results = np.broadcast_to(results, values.shape).reshape(rows, masked.shape[1] * TILE).astype(x.dtype)
    return results[np.arange(rows), tokens.ravel()] if operation.per_row else results[:, :width]
