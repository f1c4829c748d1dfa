"""Programs with known digests, which show that a device on this machine gives the reference's bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitforbit.core import golden
from bitforbit.core.matmul import golden as products
from bitforbit.fuse.function import jit


def _stencil(x: Any, y: Any) -> tuple[Any, ...]:
    x[1:] += 0.1 * np.tanh(x[:-1] * y[1:] - x[1:] * y[:-1])
    return x, (x * 1e-310).sum(0), np.exp(-100 * y.astype(np.float32))


def _divisions(x: Any, y: Any) -> tuple[Any, ...]:
    return (sum(x / (y - n / 8) for n in range(9)),)


def _clamp(x: Any, y: Any) -> tuple[Any, ...]:
    clamped = np.maximum(np.minimum((20 * (x - y)).astype(np.int32), 4), 0)
    return clamped, clamped == 4


def _picking(x: Any, y: Any) -> tuple[Any, ...]:
    rows = (150 * y[:, 0]).astype(np.int64)
    np.add.at(x, rows, 1e-310 * y + y[rows])
    z = np.exp(1j * x) / (y + 2j)
    return x.cumsum(0), z.real.copy(), abs(z), y.argmax(1)


def _recurrence(x: Any, y: Any) -> tuple[Any, ...]:
    for row in range(1, 60):
        x[row, :row] += np.tanh(x[row - 1, :row]) * (x[row - 1, :row] @ y[row, :row]) / y[:row].sum()
    return (x,)


# With the start of the SHA-256 of the reference's results.
_CASES: dict[str, tuple[Callable[..., Any], str]] = {
    "a fused stencil with subnormals": (_stencil, "f630834e406ae3e6"),
    "fused divisions": (_divisions, "4de2a36b8d1a8508"),
    "a fused clamp": (_clamp, "cb839f0e9c7fe739"),
    "index arrays and complex numbers": (_picking, "b62c1c8a1626ec08"),
    "a long loop": (_recurrence, "9741ff2442ffeb06"),
}


def _digest(function: Callable[..., Any], device: str) -> str:
    x, y = (golden.uniform(301 * 67, stream).reshape(301, 67) for stream in range(2))
    fast = jit(function)
    return golden.digest_on(device, fast.reference if device == "reference" else fast, x, y)


def check(device: str) -> dict[str, bool]:
    """Whether each case is right on this device."""
    ours = {case: _digest(function, device) == known for case, (function, known) in _CASES.items()}
    return ours | products.check(device)
