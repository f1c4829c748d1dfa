"""Products with known digests, which show that a device on this machine gives the reference's bits."""

from typing import Any

import numpy as np

from bitforbit.core import golden
from bitforbit.core.matmul import arrays, reference

# The type; m, k and n; a scale for both operands; and the start of the SHA-256 of the reference's result.
_CASES: dict[str, tuple[Any, tuple[int, int, int], float, str]] = {
    "a matrix product with subnormals": (np.float32, (37, 300, 70), 2.0**-64, "f311a300d170ea29"),
    "a matrix times a long vector": (np.float64, (33, 16_500, 1), 1.0, "a78ce35c9270a3cf"),
}


def _digest(dtype: Any, sizes: tuple[int, int, int], scale: float, device: str) -> str:
    m, k, n = sizes
    a, b = (
        ((golden.uniform(rows * columns, stream) - 0.5) * scale).astype(dtype).reshape(rows, columns)
        for stream, (rows, columns) in enumerate([(m, k), (k, n)])
    )
    multiply = reference.matmul if device == "reference" else arrays.matmul
    return golden.digest_on(device, lambda a, b: [multiply(a, b)], a, b)


def check(device: str) -> dict[str, bool]:
    """Whether each case is right on this device."""
    return {case: _digest(*row[:3], device) == row[3] for case, row in _CASES.items()}
