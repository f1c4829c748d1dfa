"""Importing this refuses a PyTorch whose private functions, which the back end calls, may mean other things.

To widen the range, run tests/backend on the new release.
"""

import torch

from bitforbit.core.errors import Error

if not (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 16):
    raise Error(
        f"The back end bitforbit needs PyTorch 2.11 to 2.16, and this is {torch.__version__}. "
        "Run: pip install 'torch>=2.11,<2.17'"
    )
