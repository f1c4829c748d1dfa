"""The order of a product's sums, in plain NumPy.

Each chain of 128 consecutive terms is summed in order, in FMAs, from +0. The chains' sums are summed in the
same way, and so on until one is left. Chains start at fixed places, so zeros appended to the inner axis
change nothing, and a sum of zero is always +0.
"""

import numpy as np

from bitforbit.core.lanes.numpy_fma import multiply_add

CHAIN = 128


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, for arrays of one type and of two axes or more."""
    b = b.astype(a.dtype, copy=False)  # It may be of a half type.
    if a.dtype.kind != "f" or not a.shape[-1]:
        return a @ b  # Integers wrap, so their sum has no order.
    with np.errstate(all="ignore"):
        # The inner axis goes first: (k, ..., m, 1) and (k, ..., 1, n).
        x, y = np.broadcast_arrays(a[..., None], b[..., None, :, :])
        sums = _chains(np.moveaxis(x, -2, 0), np.moveaxis(y, -2, 0))
        while len(sums) > 1:
            sums = _chains(sums, np.ones_like(sums))
        return sums[0] + a.dtype.type(0)  # A product that underflows can leave -0.


def _chains(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The sum of each chain of the terms x[k] * y[k]."""
    sums = np.zeros(x[::CHAIN].shape, x.dtype)
    for place in range(min(CHAIN, len(x))):
        count = len(x[place::CHAIN])
        sums[:count] = multiply_add(x[place::CHAIN], y[place::CHAIN], sums[:count])
    return sums
