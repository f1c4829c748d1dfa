"""Known digests of synthetic rows, with which `bitforbit doctor` checks a device."""

from functools import partial
from typing import Any

import numpy as np

from bitforbit.core import golden
from bitforbit.softmax import dispatch, reference
from bitforbit.softmax.sampling import dispatch as drawing
from bitforbit.softmax.sampling import reference as sampling

# The operation, its input, and the start of the SHA-256 of the reference's result.
_CASES: dict[str, tuple[str, Any, tuple[int, int], str]] = {
    "softmax of ragged rows": ("softmax", np.float32, (5, 781), "2b6764442e301809"),
    "softmax of long rows": ("softmax", np.float32, (2, 131_072), "6eb568714d48de7a"),
    "log_softmax in float16": ("log_softmax", np.float16, (3, 50_257), "8a1db63b39c71b11"),
    "entropy of long rows": ("entropy", np.float32, (3, 50_257), "ab1ea86fc05da177"),
    "sampled tokens": ("sample", np.float32, (8, 20_011), "67d2aae9710b26f3"),
}


def _results(name: str, by_reference: bool, x: Any) -> list[Any]:
    if name == "sample":
        draws = [(seed, 0, 0.7, 500, 0.9, 0.1) for seed in range(2)]  # in the order of `SETTINGS`
        return [
            sampling.sample(x, *each) if by_reference else drawing.run(x, -1, each, None) for each in draws
        ]
    return [reference.evaluate(name, x, 0.7) if by_reference else dispatch.run(name, x, -1, 0.7, None, None)]


def _digest(name: str, dtype: Any, shape: tuple[int, int], device: str) -> str:
    x = (golden.uniform(shape[0] * shape[1], 0) * 70).astype(dtype).reshape(shape)  # Some results underflow.
    x[0, ::3] = -np.inf
    return golden.digest_on(device, partial(_results, name, device == "reference"), x)


def check(device: str) -> dict[str, bool]:
    """Whether each case is right on this device."""
    return {case: _digest(*row[:3], device) == row[3] for case, row in _CASES.items()}
