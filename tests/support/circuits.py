"""Small synthetic connectomes, and the comparison of runs."""

import numpy as np
import pandas as pd
import pytest

from bitforbit import brain
from bitforbit.brain.engine import tuning
from bitforbit.brain.engine.tuning import LookAhead

NO_LOOK_AHEAD = LookAhead(0, 0, max_cells=0)


def also_emulated(*marks):
    """Adds the emulated GPU, with these marks, to the fixture `fast`. The test must make its own circuits."""
    cases = ["cpu", pytest.param("emulated", marks=marks), pytest.param("cuda", marks=pytest.mark.gpu)]
    return pytest.mark.parametrize("fast", cases, indirect=True)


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
    """Tables first, since they say where the runs first differ."""
    if "spikes" in expected.digests:
        pd.testing.assert_frame_equal(run.spikes, expected.spikes, check_exact=True)
    if "state" in expected.digests:
        pd.testing.assert_frame_equal(run.final_state, expected.final_state, check_exact=True)
    assert run.digests == expected.digests


def skipping_many(**changes):
    """A GPU would otherwise simulate every cell of a small, short run."""
    return tuning.override(cuda_warm_up=False, cuda_look_ahead=NO_LOOK_AHEAD, **changes)


def cuda_paths():
    """Tunings that make a small run use `step_quiet`, `step_dense`, `step_resident`, and `step_sparse`."""
    yield tuning.override(max_sparse_cells=0, max_quiet_spikes=12, quiet_blocks_in_part=2)
    for max_sparse_cells, min_resident_windows in (0, 10**9), (0, 1), (8192, 10**9):
        yield skipping_many(
            max_sparse_cells=max_sparse_cells,
            min_resident_windows=min_resident_windows,
            check_windows=2,
            max_quiet_spikes=0,
        )


def agrees(device, cns, stimuli, duration_ms, **options):
    """Check a device, with and without skipping, against the reference. Returns its run with skipping."""
    options = {"final_state": True, **options}
    expected = brain.simulate(cns, stimuli, duration_ms, device="reference", **options)
    assert_same(brain.simulate(cns, stimuli, duration_ms, device=device, all_cells=True, **options), expected)
    run = brain.simulate(cns, stimuli, duration_ms, device=device, **options)
    assert_same(run, expected)
    if device == "cuda":
        for path in cuda_paths():
            with path:
                run = brain.simulate(cns, stimuli, duration_ms, device=device, **options)
            assert_same(run, expected)
    return run
