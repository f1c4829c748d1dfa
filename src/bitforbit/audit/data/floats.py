"""Floating-point arrays as bits, for NumPy's formats and those of ml_dtypes, such as bfloat16."""

from collections.abc import Iterator
from typing import Any

import numpy as np

CHUNK = 1 << 18  # elements, so that no temporary grows with the data


def is_float(dtype: np.dtype) -> bool:
    """Whether the dtype is a real or complex floating-point type."""
    return dtype.kind in "fc" or "float" in dtype.type.__name__


def info(dtype: np.dtype) -> Any:
    if issubclass(dtype.type, np.inexact):
        return np.finfo(dtype)
    import ml_dtypes  # Loading it takes longer than the rest of a worker's start.

    return ml_dtypes.finfo(dtype)


def wide(values: np.ndarray) -> np.ndarray:
    """Convert to float64 or complex128, unless the values are wider already."""
    return values.astype(np.promote_types(values.dtype if values.dtype.kind in "fc" else "f8", "f8"))


def parts(flat: np.ndarray) -> np.ndarray:
    """Return a view of shape [element, part], with two parts for a complex number."""
    return flat.view(flat.real.dtype).reshape(-1, 2) if flat.dtype.kind == "c" else flat.reshape(-1, 1)


def bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def ulps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the distance between real numbers in ULP, as uint64. 0 and -0 are no distance apart."""
    a, b = bits(one).astype(np.uint64), bits(other).astype(np.uint64)
    sign = np.uint64(1 << 8 * one.itemsize - 1)
    size_a, size_b = a & ~sign, b & ~sign
    return np.where((a ^ b) & sign, size_a + size_b, np.maximum(size_a, size_b) - np.minimum(size_a, size_b))


def chunks(*arrays: np.ndarray) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield the flat index at which each chunk starts, and that chunk of every array."""
    flats = [array.reshape(-1) for array in arrays]
    for start in range(0, flats[0].size, CHUNK):
        yield start, [flat[start : start + CHUNK] for flat in flats]


def largest(array: np.ndarray, minus: np.ndarray | None = None) -> float:
    """The greatest finite magnitude in an array, or in its difference from another."""
    maximum = 0.0
    with np.errstate(all="ignore"):
        for _, chunk in chunks(array, *([] if minus is None else [minus])):
            sizes = np.abs(wide(chunk[0]) - (0 if minus is None else wide(chunk[1])))
            maximum = max(maximum, float(sizes.max(initial=0, where=np.isfinite(sizes))))
    return maximum


def all_finite(array: np.ndarray) -> bool:
    return not is_float(array.dtype) or all(np.isfinite(chunk).all() for _, (chunk,) in chunks(array))
