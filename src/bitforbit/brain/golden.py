"""Small synthetic runs whose digests are known, which show that a device gives the right bits."""

import functools
import hashlib
from typing import Any

import numpy as np

from bitforbit.brain._simulate import simulate
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.models.lif import LIF
from bitforbit.brain.stimuli import Current, Events, Poisson, Silence
from bitforbit.core import rng

_CELLS, _EDGES = 4000, 80_000
_IDS = 2**59 + (2**31 + 12_345) * np.arange(_CELLS)  # Both halves of an id feed the random numbers.

# Each case's arguments, and the start of the SHA-256 of the reference's digests, joined in order of name.
_CASES: dict[str, tuple[dict[str, Any], str]] = {
    "few cells, three trials": (
        {"stimuli": Poisson(_IDS[:8], 150), "duration_ms": 60, "trials": 3, "seed": 2**40 + 1},
        "517598b4e62d3a3a0fb985188d76e7af",
    ),
    "most cells, with silencing": (
        {"stimuli": [Poisson(_IDS[:1500], 200), Silence(_IDS[::3], 10, 25)], "duration_ms": 40.7},
        "88c30bd4778d9fa8434f28a6ea0fff9b",
    ),
    "subnormal voltages": (
        {
            "stimuli": Events(_IDS[:50], np.arange(50) * 4),
            "duration_ms": 50,
            "parameters": {
                "rest_mv": 0,
                "reset_mv": 0,
                "threshold_mv": 7,
                "tau_membrane_ms": 0.4,
                "tau_synapse_ms": 0.2,
            },
            "traces": _IDS[:400],
        },
        "a86bfa8915055fc4ec6a2808788f3e28",
    ),
    "Shiu's model": (
        {"stimuli": Poisson(_IDS[:40], 400), "duration_ms": 60, "trials": 2, "model": "shiu"},
        "7bf2d157aa812bcc91dda44081518dcd",
    ),
    "noise, adaptation, depression and current": (
        {
            "stimuli": Current(_IDS[:40], 60, pulse_ms=5, period_ms=12),
            "duration_ms": 40,
            "trials": 2,
            "model": LIF(noise_mv=3, bias_mv=2, adaptation_mv=1.5, depression={"sign=1": 0.2}),
        },
        "5f0fd4a67af94b4c8ae5b200ebbcdce6",
    ),
}


@functools.cache
def _circuit() -> Connectome:
    pre, post, weight, sign = rng.philox((np.arange(_EDGES, dtype=np.uint32), 0, 0, 0), (1, 2))
    neurons = {"id": _IDS, "sign": np.where(sign[:_CELLS] % 3, 1, -1)}
    edges = {"pre": _IDS[pre % _CELLS], "post": _IDS[post % _CELLS], "weight": 1 + 90 // (1 + weight % 12)}
    return Connectome.from_frames(neurons, edges, name="synthetic circuit")


def _digest(arguments: dict[str, Any], device: str) -> str:
    digests = simulate(_circuit(), **arguments, final_state=True, device=device).digests
    return hashlib.sha256("".join(digests[name] for name in sorted(digests)).encode()).hexdigest()


def check(device: str) -> dict[str, bool]:
    """Whether each case's spikes, counts, traces and final state are right on this device."""
    return {name: _digest(case, device).startswith(known) for name, (case, known) in _CASES.items()}
