"""Inputs that are the same on any machine, and digests of results, for the engines' golden checks."""

import hashlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bitforbit.core import devices, rng
from bitforbit.core.arrays import CUPY, NUMPY


def uniform(count: int, stream: int) -> np.ndarray:
    """Uniform values from 0 to 1, by SplitMix64, since NumPy's generators may change between releases."""
    first = stream << 32
    return (rng.split_mix(0, first, first + count) >> 11) * 2.0**-53


def digest_on(device: str, function: Callable[..., Sequence[Any]], *arrays: np.ndarray) -> str:
    """Run an array function on a device, and return the digest of its results."""
    where, library = devices.resolve(device), NUMPY
    if where.kind == "cuda":
        importlib.import_module("cupy")
        library = CUPY
    results = function(*(library.upload(array.copy(), where.name) for array in arrays))
    return hashlib.sha256(b"".join(library.download(array).tobytes() for array in results)).hexdigest()[:16]
