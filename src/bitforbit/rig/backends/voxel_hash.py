"""The hash that the host's kernels share."""

from typing import Any

import numpy as np

from bitforbit.core.jit import routine
from bitforbit.rig.backends.constants import HASH

_HASH = np.uint64(HASH)


@routine
def hash_below(value: Any, size: int) -> Any:
    """Hash a value to an integer from 0 to `size` - 1."""
    return np.int64(((np.uint64(value) * _HASH) >> np.uint64(32)) * np.uint64(size) >> np.uint64(32))
