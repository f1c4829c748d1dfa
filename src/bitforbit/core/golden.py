"""What the engines' known results share: inputs that are the same on any machine, and their digests."""

import hashlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitforbit.core import devices, rng
from bitforbit.core.arrays import CUPY, NUMPY


def uniform(count: int, stream: int) -> np.ndarray:
    """From 0 to 1, by SplitMix64. NumPy does not promise to keep its generators' values."""
    first = stream << 32
    return (rng.split_mix(0, first, first + count) >> 11) * 2.0**-53


def digest_on(device: str, function: Callable[..., Sequence[Any]], *arrays: np.ndarray) -> str:
    """Of the results of an array function, which runs where its input lives."""
    where, library = devices.resolve(device), NUMPY
    if where.kind == "cuda":
        importlib.import_module("cupy")
        library = CUPY
    results = function(*(library.upload(each.copy(), where.name) for each in arrays))
    return hashlib.sha256(b"".join(library.download(each).tobytes() for each in results)).hexdigest()[:16]
