"""The 64-bit words that programs take: addresses, and the bits of scalars."""

from collections.abc import Sequence

import numpy as np

from bitforbit.fuse.plan.planner import Plan
from bitforbit.fuse.plan.values import FIRST_SCALAR, NOTHING, WORKSPACE

Slot = tuple[int, int]  # The position of a word, and what to add to it.


def codes(scalars: Sequence[np.dtype]) -> str:
    """Return the scalars' `struct` format."""
    return "".join({"i": "q", "u": "Q", "f": "d"}[dtype.kind] for dtype in scalars)


def slots(plan: Plan, given: Sequence[int], scalars: int) -> dict[int, Slot]:
    """Say where each source of a step is among a program's words: addresses, workspace, scalars and zero."""
    found = {WORKSPACE: (len(given), 0), NOTHING: (len(given) + 1 + scalars, 0)}
    found |= {FIRST_SCALAR - position: (len(given) + 1 + position, 0) for position in range(scalars)}
    found |= {buffer: (len(given), offset) for buffer, offset in plan.offsets.items()}
    return found | {buffer: (position, 0) for position, buffer in enumerate(given)}
