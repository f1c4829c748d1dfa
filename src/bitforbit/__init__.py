"""GPU speed with the same bits as your laptop.

- `bitforbit.brain` simulates a whole nervous system, spike by spike.
- `bitforbit.audit` tells whether fast code is right, repeatable and really faster.
- `bitforbit.fuse` runs NumPy code as a few fused kernels.
- `bitforbit.softmax` takes softmaxes and log-probabilities of long rows.
- `bitforbit.rig` calibrates LiDARs against each other.
"""

from bitforbit.core.errors import Error

__all__ = ["Error", "__version__"]
__version__ = "0.1.0"
