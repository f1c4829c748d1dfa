"""Small synthetic connectomes with graded cells and eyes."""

import numpy as np
from support.circuits import random_circuit

from bitforbit import brain


def seeing_circuit(seed, cells=300, degree=14, share=0.55):
    """A random circuit whose graded cells have types and columns. One has inputs from all of them."""
    cns, rng = random_circuit(seed, cells, degree), np.random.default_rng(seed)
    types = np.where(rng.random(cells) < share, rng.choice(["R1-6", "L1", "Mi1", "T4a"], cells), "DN")
    edges, graded = cns.edges(), cns.ids[types != "DN"]
    hub = {"pre": graded, "post": np.full(graded.size, graded[-1]), "synapses": np.ones(graded.size, int)}
    neurons = {"id": cns.ids, "sign": cns.signs, "type": types}
    neurons |= {"u": rng.integers(-2, 3, cells), "v": rng.integers(-2, 3, cells)}
    return brain.Connectome.from_frames(neurons, {name: np.append(edges[name], hub[name]) for name in hub})


def graded_in(cns, **changes):
    settings = {
        "bias": {"type=Mi1": 0.1},
        "tau_ms": np.random.default_rng(1).uniform(2, 15, cns.n_neurons),
        "weights": 0.002,
        "hz_per_unit": {"*": 900, "type=L1": 300},
        "unit_per_hz": 2e-5,
        "settle_ms": 20,
    }
    return brain.Graded("type=R*|L1|Mi1|T4a", **settings | changes)


def movie(frames=12, seed=0):
    return np.random.default_rng(seed).random((frames, 9, 11), np.float32)


def every_stimulus(cns):
    """For a trial of 40 ms. Most of the times lie within a graded step."""
    spiking, graded = cns.select("type=DN"), cns.select("type!=DN")
    return [
        brain.Light(movie(), fps=330, start_ms=1.3, stop_ms=33.1),
        brain.Light.looming((3, 2), approach_ms=20, to_deg=30, start_ms=12),
        brain.Poisson(spiking[:12], hz=300, stop_ms=30),
        brain.Events(spiking[12:15], [0, 49, 50]),
        brain.Current(graded[::3], np.linspace(-1, 2, graded[::3].size), pulse_ms=1.1, period_ms=3.7),
        brain.Current(cns.ids[::7], [3, -1, 9], bin_ms=8, start_ms=2),
        brain.Silence(cns.ids[::5], start_ms=9.7, stop_ms=26),
    ]


# A synthetic motion detector in flyvis's form. T4a is inhibited, slowly, from the column to its upper left.
TYPES = {"R1": (0.2, 0.01), "L1": (1, 0.01), "Mi1": (1, 0.01), "Mi4": (1, 0.05), "T4a": (0.2, 0.01)}
OFFSETS = [
    ("R1", "L1", 0, 0, -1), ("L1", "Mi1", 0, 0, -1), ("L1", "Mi4", 0, 0, -1), ("Mi1", "T4a", 0, 0, 1),
    ("Mi4", "T4a", 0, 1, -1),
]  # fmt: skip


def write_network(folder):
    folder.mkdir()
    tables = {
        "types": [("type", "bias", "tau_s"), *((name, *values) for name, values in TYPES.items())],
        "pairs": [
            ("source", "target", "sign", "strength"),
            *((a, b, sign, 0.1) for a, b, *_, sign in OFFSETS),
        ],
        "offsets": [("source", "target", "du", "dv", "synapses"), *((*row[:4], 10) for row in OFFSETS)],
    }
    for name, rows in tables.items():
        (folder / f"{name}.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return folder
