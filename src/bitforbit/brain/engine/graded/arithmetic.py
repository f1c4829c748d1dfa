"""A graded cell's step, and its effect on spiking cells, written once for the CPU and the GPU.

Release and weights are integers, so a cell's input is a sum without an order. `graded/reference.py` states
the same model in plain NumPy.
"""

import numpy as np

from bitforbit.brain.graded.network import FLUX_BITS, MAX_FLUX, MAX_V, RELEASE_BITS
from bitforbit.core import lanes
from bitforbit.core.lanes import Expr, where

f32, f64, i32, i64 = np.float32, np.float64, np.int32, np.int64


def _relax(
    v: Expr, rate: Expr, bias: Expr, total: Expr, scale: Expr, arrived: Expr, per_spike: Expr, light: Expr,
    current: Expr,
) -> tuple[Expr, Expr]:  # fmt: skip
    """The next v, and whether it has diverged."""
    network = (total.astype(f64) * scale).astype(f32)
    v = v + rate * (((bias - v) + network) + ((light + current) + per_spike * arrived.astype(f32)))
    return where(abs(v) < 1e-20, 0, v), where(abs(v) < MAX_V, lanes.constant(0, i32), 1)


def _release_of(v: Expr, level: Expr) -> tuple[Expr, Expr]:
    """What graded targets get, and what spiking ones do."""
    release = lanes.saturate(lanes.maximum(v, 0) * 2.0**RELEASE_BITS, i32)
    return release, release - level


def _flux_of(total: Expr, scale: Expr) -> Expr:
    flux = lanes.rint(total.astype(f64) * scale)
    return lanes.saturate(lanes.minimum(lanes.maximum(flux, -MAX_FLUX), MAX_FLUX), i32)


def _activate(arriving: Expr, phase: Expr, flux: Expr, efficacy: Expr) -> tuple[Expr, Expr]:
    """Add one step's whole synapses to a spiking cell's input. The fraction waits in `phase`."""
    phase = phase + flux
    return arriving + (phase >> FLUX_BITS) * efficacy, phase & (1 << FLUX_BITS) - 1


RELAX = lanes.trace(
    _relax, v=f32, rate=f32, bias=f32, total=i64, scale=f64, arrived=i64, per_spike=f32, light=f32,
    current=f32,
)  # fmt: skip
RELEASE = lanes.trace(_release_of, v=f32, level=i32)
FLUX = lanes.trace(_flux_of, total=i64, scale=f64)
ACTIVATE = lanes.trace(_activate, arriving=i32, phase=i32, flux=i32, efficacy=i32)
