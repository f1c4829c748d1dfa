"""What the engines' known results share: inputs that are the same on any machine, and their digests."""

import hashlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitforbit.core import devices
from bitforbit.core.arrays import CUPY, NUMPY


def uniform(count: int, stream: int) -> np.ndarray:
    """From 0 to 1, by SplitMix64. NumPy does not promise to keep its generators' values."""
    z = (np.arange(count, dtype=np.uint64) + np.uint64(stream << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    return (z >> np.uint64(11)) * 2.0**-53


def digest_on(device: str, function: Callable[..., Sequence[Any]], *arrays: np.ndarray) -> str:
    """Of the results of an array function, which runs where its input lives."""
    where, library = devices.resolve(device), NUMPY
    if where.kind == "cuda":
        importlib.import_module("cupy")
        library = CUPY
    results = function(*(library.upload(each.copy(), where.name) for each in arrays))
    return hashlib.sha256(b"".join(library.download(each).tobytes() for each in results)).hexdigest()[:16]
