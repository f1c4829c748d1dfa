"""The hash that the host's kernels share."""

from typing import Any

import numpy as np

from bitforbit.core.jit import routine
from bitforbit.rig.backends.constants import HASH

_HASH = np.uint64(HASH)


@routine
def hashed(value: Any, size: int) -> Any:
    """A number under `size`."""
    return np.int64(((np.uint64(value) * _HASH) >> np.uint64(32)) * np.uint64(size) >> np.uint64(32))
