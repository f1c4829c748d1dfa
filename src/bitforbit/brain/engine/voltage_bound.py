"""The proof that a cell which is not simulated stays silent: an upper bound on its voltage.

Until it first fires a cell is linear (models/linear.py), so its v - rest is at most the sum, over its
sources, of the positive weight times the source's peak: the highest PSP that its spikes ever cause through
one synapse. Every constant here errs on the high side, by enough to cover the rounding of the peaks.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitforbit.brain.models.linear import Linear
from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, maximum, where

UNIT_BITS = 30  # Bounds are summed as integers, in which the threshold is 1 << UNIT_BITS.
LEVEL_BITS = 7  # A bound's *level* is a byte, in which the threshold is 1 << LEVEL_BITS.
THRESHOLD_LEVEL = 1 << LEVEL_BITS

_Propagator = tuple[float, float, float]  # The factors over some steps: u to u, g to u, and g to g.


@dataclass(frozen=True)
class Bound:
    constants: tuple[float, float, float, float]  # what `track` takes
    scale: float  # from peak times weight to the integer unit

    @property
    def single_spike_peak(self) -> float:
        """The peak of a cell that has fired once."""
        return self.constants[3]


def _track(
    psp_v: Expr, psp_g: Expr, peak: Expr, spikes: Expr, fired: Expr, constants: Sequence[Expr]
) -> tuple[Expr, ...]:
    """Add one window's spikes to the PSP that a cell causes through one synapse, and to its peak.

    They enter at the window's end, so a true spike has decayed at least as much as it has here, and
    `v + psp_peak * g` bounds all that is still to come. The floor avoids slow subnormal arithmetic.
    """
    decay_v, gain, decay_g, psp_peak = constants
    count = lanes.popcount(fired).astype(np.int32)
    added = count.astype(peak.dtype)
    return (
        maximum(decay_v * psp_v + gain * psp_g, 1e-20),
        maximum(decay_g * psp_g + added, 1e-20),
        where(count > 0, maximum(psp_v + psp_peak * (psp_g + added), peak), peak),
        spikes + count,
    )


def track(dtype: np.dtype) -> lanes.Program:
    return lanes.trace(
        _track,
        psp_v=dtype,
        psp_g=dtype,
        peak=dtype,
        spikes=np.int32,
        fired=np.uint32,
        constants=(dtype, 4),
    )


def _compose(first: _Propagator, second: _Propagator) -> _Propagator:
    return first[0] * second[0], second[0] * first[1] + second[1] * first[2], first[2] * second[2]


@functools.lru_cache(64)
def _psp_peak(step: _Propagator) -> float:
    """The most that a unit of g ever adds to u. The response rises and then falls, so bisect."""
    powers = [step]
    for _ in range(60):
        powers.append(_compose(powers[-1], powers[-1]))
    rising = step
    for power in reversed(powers):
        later = _compose(rising, power)
        if later[1] > rising[1] and _compose(later, step)[1] > later[1]:
            rising = later
    return max(rising[1], _compose(rising, step)[1])


def bound_of(linear: Linear, dtype: np.dtype, window: int) -> Bound | None:
    """None if the proof does not hold for these parameters."""
    slack = 4 * float(np.finfo(dtype).eps)
    step = (linear.decay_v + slack, linear.gain * (1 + slack), linear.decay_g * (1 + slack))
    if max(step[0], step[2]) >= 1:
        return None
    over_window = step
    for _ in range(window - 1):
        over_window = _compose(over_window, step)
    decay_v, gain, decay_g, psp_peak = (
        max(value * (1 + slack), 1e-15) for value in (*over_window, _psp_peak(step))
    )
    return Bound((decay_v, gain, decay_g, psp_peak), 1.001 * linear.strength * 2**UNIT_BITS)
