"""Small synthetic connectomes, and the comparison of runs."""

from unittest import mock

import numpy as np
import pandas as pd

from bitforbit import brain
from bitforbit.brain.engine.backend import Foresight

NO_FORESIGHT = Foresight(0, 0, most_cells=0)


def circuit(signs, edges=()):
    """Cells 0, 1, ... with these signs, and edges as (pre, post, weight)."""
    pre, post, weight = np.array(edges, np.int64).reshape(-1, 3).T
    neurons = {"id": np.arange(len(signs)), "sign": signs}
    return brain.Connectome.from_frames(neurons, {"pre": pre, "post": post, "weight": weight})


def random_circuit(seed, cells, degree=12, heaviest=60, excitatory=0.6):
    """Ids span 63 bits, weights have a long tail, and some cells are mute or feed themselves."""
    rng = np.random.default_rng(seed)
    ids = np.unique(rng.integers(0, 2**63 - 1, cells))
    signs = rng.choice([1, -1, 0], cells, p=[excitatory, 0.95 - excitatory, 0.05])
    count = int(cells * degree)
    pre = (cells * rng.random(count) ** 2).astype(int)
    post = np.where(rng.random(count) < 0.02, pre, rng.integers(0, cells, count))
    weight = np.ceil(heaviest * rng.random(count) ** 4).astype(np.int64)
    edges = {"pre": ids[pre], "post": ids[post], "weight": weight}
    return brain.Connectome.from_frames({"id": ids, "sign": signs}, edges)


def assert_same(run, expected):
    """Tables first, since they say where the runs part."""
    if "spikes" in expected.digests:
        pd.testing.assert_frame_equal(run.spikes, expected.spikes, check_exact=True)
    if "state" in expected.digests:
        pd.testing.assert_frame_equal(run.final_state, expected.final_state, check_exact=True)
    assert run.digests == expected.digests


def keeping_few():
    return mock.patch.multiple(
        "bitforbit.brain.engine.cuda.backend.Cuda", scouts=False, foresight=NO_FORESIGHT
    )


def agrees(device, cns, stimuli, duration_ms, **options):
    """Check a device, with and without skipping, against the reference. Returns its run with skipping."""
    options = {"final_state": True, **options}
    expected = brain.simulate(cns, stimuli, duration_ms, device="reference", **options)
    assert_same(brain.simulate(cns, stimuli, duration_ms, device=device, all_cells=True, **options), expected)
    run = brain.simulate(cns, stimuli, duration_ms, device=device, **options)
    assert_same(run, expected)
    if device == "cuda":
        # In a small, short run a GPU would keep every cell, use neither tiles nor sweeps, and end no leg.
        for most_block_cells, windows_to_sweep in (0, 10**9), (0, 1), (8192, 10**9):
            sizes = {"MAX_BLOCK_CELLS": most_block_cells, "LEG_WINDOWS": 2}
            sweeping = mock.patch("bitforbit.brain.engine.cuda.resident_edges.MIN_WINDOWS", windows_to_sweep)
            with keeping_few(), mock.patch.multiple("bitforbit.brain.engine.cuda.backend", **sizes), sweeping:
                run = brain.simulate(cns, stimuli, duration_ms, device=device, **options)
            assert_same(run, expected)
    return run
