"""The proof that a cell which is not simulated stays silent.

Until it first fires a cell is linear, so its v - rest is at most the sum, over its sources, of the positive
weight times the source's peak: the most that the source's spikes ever do to v through one synapse.
Every constant here errs on the high side, by enough to cover the rounding of the model and of the peaks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitforbit.brain.models import Linear
from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, maximum, where

UNIT_BITS = 30  # Bounds are summed as integers, in which the threshold is 1 << UNIT_BITS.
LEVEL_BITS = 7  # They are reported as bytes, in which it is 1 << LEVEL_BITS.
THRESHOLD_LEVEL = 1 << LEVEL_BITS

_Motion = tuple[float, float, float]  # Over some steps: u to u, g to u, and g to g.


@dataclass(frozen=True)
class Bound:
    constants: tuple[float, float, float, float]  # what `track` takes
    scale: float  # from peak times weight to the integer unit
    safe_g: float  # Without further input, a cell whose g is below this never fires again.

    @property
    def lone_peak(self) -> float:
        """The peak of a cell that has fired once."""
        return self.constants[3]


def _track(
    effect_v: Expr, effect_g: Expr, peak: Expr, spikes: Expr, fired: Expr, constants: Sequence[Expr]
) -> tuple[Expr, ...]:
    """Account for one window's spikes.

    They enter at its end, so a true spike is never younger than it is here, and `v + crest * g` bounds all
    that is still to come from it. The floor keeps the arithmetic clear of slow subnormals.
    """
    keep_v, gain, keep_g, crest = constants
    count = lanes.popcount(fired).astype(np.int32)
    added = count.astype(peak.dtype)
    return (
        maximum(keep_v * effect_v + gain * effect_g, 1e-20),
        maximum(keep_g * effect_g + added, 1e-20),
        where(count > 0, maximum(effect_v + crest * (effect_g + added), peak), peak),
        spikes + count,
    )


def track(dtype: np.dtype) -> lanes.Program:
    return lanes.trace(
        _track,
        effect_v=dtype,
        effect_g=dtype,
        peak=dtype,
        spikes=np.int32,
        fired=np.uint32,
        constants=(dtype, 4),
    )


def _then(first: _Motion, second: _Motion) -> _Motion:
    return first[0] * second[0], second[0] * first[1] + second[1] * first[2], first[2] * second[2]


def _crest(step: _Motion) -> float:
    """The most that a unit of g ever adds to u. The response rises and then falls, so bisect."""
    leaps = [step]
    for _ in range(60):
        leaps.append(_then(leaps[-1], leaps[-1]))
    rising = step
    for leap in reversed(leaps):
        later = _then(rising, leap)
        if later[1] > rising[1] and _then(later, step)[1] > later[1]:
            rising = later
    return max(rising[1], _then(rising, step)[1])


def bound_of(linear: Linear, dtype: np.dtype, window: int) -> Bound | None:
    """None if the proof does not hold for these parameters."""
    slack = 4 * float(np.finfo(dtype).eps)
    step = (linear.keep_u + slack, linear.gain * (1 + slack), linear.keep_g * (1 + slack))
    never_negative = linear.keep_u >= slack and linear.gain > 0 and linear.keep_g >= 0
    if not (never_negative and linear.synapse_mv >= 0 and max(step[0], step[2]) < 1):
        return None
    drift_mv = slack * abs(linear.rest_mv) / (1 - step[0])  # Rounding v errs by a share of |rest| each step.
    headroom_mv = linear.threshold_mv - linear.rest_mv - drift_mv
    if headroom_mv < 1e-6:
        return None

    motion = step
    for _ in range(window - 1):
        motion = _then(motion, step)
    keep_v, gain, keep_g, crest = (max(each * (1 + slack), 1e-15) for each in (*motion, _crest(step)))
    # v only rises to threshold while g outweighs the leak, unless a reset puts it there.
    safe_g = (
        0.99 * (1 - step[0]) * headroom_mv / step[1] if linear.reset_mv < linear.threshold_mv else -np.inf
    )
    scale = 1.001 * linear.synapse_mv / headroom_mv * 2**UNIT_BITS
    return Bound((keep_v, gain, keep_g, crest), scale, safe_g)
