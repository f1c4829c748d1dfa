import functools
import subprocess
import sys
from importlib.machinery import ModuleSpec

import numpy as np
import pytest
from support.circuits import circuit, random_circuit

from bitforbit import Error, brain
from bitforbit.studies.brain.baselines import pytorch
from bitforbit.studies.brain.baselines.pytorch import NAMES, unavailable_reason
from bitforbit.studies.brain.baselines.pytorch.model import Outcome

pytestmark = pytest.mark.slow

CHAINS, LINKS = 60, 5
CELLS = CHAINS * LINKS
NO_EVENTS = np.zeros(0, np.int64), np.zeros(0, np.int64)
ROUNDING_EACH_OPERATION = ("eager", "hybrid-exact")  # The others may contract a multiply and an add.

ON_CPU = [(name, "cpu") for name in ROUNDING_EACH_OPERATION]
ON_GPU = [pytest.param(name, "cuda:0", marks=pytest.mark.gpu) for name in NAMES]
everywhere = pytest.mark.parametrize(("name", "device"), ON_CPU + ON_GPU)


@functools.cache
def chains():
    """No cell has two sources, so float sums are exact. Some links inhibit, and some have no known sign."""
    rng = np.random.default_rng(1)
    signs = rng.choice([1, -1, 0], CELLS, p=[0.9, 0.05, 0.05])
    return circuit(signs, [(cell, cell + CHAINS, rng.integers(100, 900)) for cell in range(CELLS - CHAINS)])


@functools.cache
def tangle():
    """Sums have many terms and rows are longer than a block, but input never nears the threshold."""
    rng = np.random.default_rng(2)
    pre, post = np.nonzero(rng.random((CELLS, CELLS)) < rng.random((CELLS, 1)) * (np.arange(CELLS) >= CHAINS))
    pre, post = np.append(pre, np.zeros(CELLS, int)), np.append(post, np.arange(CELLS))
    return circuit(np.resize([1, -1], CELLS), np.stack([pre, post, rng.integers(1, 4, pre.size)], axis=1))


@functools.cache
def built(name, graph, device):
    if reason := unavailable_reason(name, device):
        pytest.skip(reason)
    return pytorch.build(name, graph(), device)


def events(seed, steps, count=300):
    """Unsorted, with repeats, some on refractory cells and some after the end."""
    rng = np.random.default_rng(seed)
    drawn = rng.integers(0, steps + 20, count), rng.integers(0, CHAINS, count)
    return tuple(np.append(each, each[:5]) for each in drawn)


def spikes(outcome):
    return sorted(zip(outcome.spike_steps.tolist(), outcome.spike_cells.tolist(), strict=True))


def assert_follows_reference(outcome, cns, forced, steps, exactly):
    stimulus = brain.Events(cns.ids[forced[1]], forced[0])
    run = brain.simulate(cns, stimulus, steps / 10, model="malecns", device="reference", final_state=True)
    assert [each.dtype for each in outcome] == [np.int32, np.int32, np.float32, np.float32]
    assert spikes(outcome) == sorted(zip(run.spikes["step"], cns.indices(run.spikes["id"]), strict=True))
    for found, column in (outcome.v, "v_mv"), (outcome.g, "g_mv"):
        np.testing.assert_allclose(found, run.final_state[column], rtol=0, atol=0 if exactly else 1e-3)


def assert_same(outcome, expected):
    assert spikes(outcome) == spikes(expected)
    assert (outcome.v.tobytes(), outcome.g.tobytes()) == (expected.v.tobytes(), expected.g.tobytes())


@everywhere
@pytest.mark.parametrize("steps", [1, 19, 237, 1123])
def test_exact_sums_give_the_references_spikes(name, device, steps):
    forced = events(steps, steps)
    outcome = built(name, chains, device).run(*forced, steps)
    assert outcome.spike_cells.max() >= (CELLS - CHAINS if steps > 1000 else 0)
    assert_follows_reference(outcome, chains(), forced, steps, name in ROUNDING_EACH_OPERATION)


@everywhere
def test_float_sums_stay_close_to_the_reference(name, device):
    forced = events(3, 150, count=600)
    outcome = built(name, tangle, device).run(*forced, 150)
    assert outcome.spike_cells.max() < CHAINS
    assert outcome.g[CHAINS:].all()
    assert_follows_reference(outcome, tangle(), forced, 150, exactly=False)


@everywhere
def test_a_tiny_input_is_flushed(name, device):
    forced, backend = (np.array([0]), np.array([0])), built(name, tangle, device)
    assert backend.run(*forced, 2000).g.all()
    assert not backend.run(*forced, 2400).g.any()


@everywhere
def test_driven_cells_fire_at_every_event(name, device):
    """The published CUDA graph froze its step, so that each fired once."""
    steps, cells = np.repeat(np.arange(0, 1200, 37), 3), np.tile([0, 7, 59], 33)
    outcome = built(name, chains, device).run(steps, cells, 1200)
    assert [each for each in spikes(outcome) if each[1] < CHAINS] == list(zip(steps, cells, strict=True))


@everywhere
def test_no_spike_is_dropped_when_every_cell_fires_as_fast_as_it_can(name, device):
    steps, cells = np.divmod(np.arange(1100 * CELLS), CELLS)
    outcome = built(name, chains, device).run(steps, cells, 1100)
    assert spikes(outcome) == [(step, cell) for step in range(0, 1100, 23) for cell in range(CELLS)]


@everywhere
@pytest.mark.parametrize("steps", [0, 45])
def test_without_events_cells_stay_at_rest(name, device, steps):
    outcome = built(name, chains, device).run(*NO_EVENTS, steps)
    assert (spikes(outcome), set(outcome.v), set(outcome.g)) == ([], {-52}, {0})


@everywhere
def test_calls_are_independent_and_results_are_fresh(name, device):
    backend, forced = built(name, chains, device), events(4, 130)
    first = backend.run(*forced, 130)
    kept = Outcome(*map(np.copy, first))
    backend.run(*events(5, 77, count=2000), 77)  # It ends with spikes under way.
    assert_same(first, kept)
    assert_same(backend.run(*forced, 130), kept)


@everywhere
@pytest.mark.parametrize(("steps", "stride"), [(45, 1), (100, 7), (2100, 1050)])
def test_stepping_agrees_with_run(name, device, steps, stride):
    backend, forced = built(name, chains, device), events(6, steps)
    seen = [
        {key: tensor.cpu().numpy().copy() for key, tensor in state.items()}
        for state in backend.stepping(*forced, steps, stride)
    ]
    assert len(seen) == steps // stride
    for strides in 1, len(seen):
        outcome, state = backend.run(*forced, strides * stride), seen[strides - 1]
        counts = np.bincount(outcome.spike_cells, minlength=CELLS).astype(np.int32)
        for key, expected in {"v": outcome.v, "g": outcome.g, "counts": counts}.items():
            np.testing.assert_array_equal(state[key], expected, strict=True)


def test_hybrid_gives_eagers_bits_where_sums_have_an_order():
    def busy():
        return random_circuit(7, CELLS, heaviest=200)

    eager, hybrid = (built(name, busy, "cpu").run(*events(7, 600), 600) for name in ROUNDING_EACH_OPERATION)
    assert eager.spike_steps.size > 1000
    assert_same(hybrid, eager)


@pytest.mark.parametrize(("name", "device"), [("compile-default", "cpu"), *ON_GPU[2:4]])
def test_nothing_is_compiled_after_the_build(name, device):
    backend, forced = built(name, chains, device), events(8, 237)
    import torch

    with torch.compiler.set_stance("fail_on_recompile"):
        backend.run(*NO_EVENTS, 3)
        list(backend.stepping(*forced, 30))
        outcome = backend.run(*forced, 237)
    assert_follows_reference(outcome, chains(), forced, 237, exactly=False)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_misuse_is_refused():
    backend = built("eager", chains, "cpu")
    for cell in -1, CELLS:
        with pytest.raises(Error, match="names no cell"):
            backend.run(np.array([0]), np.array([cell]), 5)
    with pytest.raises(Error, match="Give one each"):
        backend.run(np.array([0]), np.array([0, 1]), 5)
    with pytest.raises(Error, match="stride is 0"):
        next(backend.stepping(*NO_EVENTS, 5, 0))
    paused = backend.stepping(*NO_EVENTS, 5)
    next(paused)
    backend.run(*NO_EVENTS, 1)
    with pytest.raises(Error, match="later call"):
        next(paused)


@pytest.mark.parametrize("capability", [75, 89, 90])
def test_the_kernels_compile(capability):
    pytest.importorskip("cuda.core")
    from bitforbit.studies.brain.baselines.pytorch.model import cubin

    assert all(name in cubin(capability) for name in (b"force", b"update", b"fan_out", b"tick"))


def test_an_unavailable_backend_says_what_is_missing(monkeypatch, tmp_path):
    assert all("needs a GPU" in unavailable_reason(name, "cpu") for name in NAMES[3:])
    with pytest.raises(Error, match="needs a GPU"):
        pytorch.build("custom-cuda", chains(), "cpu")
    for name, device in ("lazy", "cpu"), ("eager", "reference"):
        with pytest.raises(Error, match="Choose"):
            unavailable_reason(name, device)

    monkeypatch.setattr(pytorch, "find_spec", lambda name: None)
    assert "bitforbit[rivals]" in unavailable_reason("eager", "cpu")

    spec = ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(pytorch, "find_spec", lambda name: spec)
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    assert unavailable_reason("eager", "cpu") is None
    assert "C++ compiler" in unavailable_reason("compile-default", "cpu")
    (tmp_path / "version.py").write_text("cuda = None")
    assert "without CUDA" in unavailable_reason("eager", "cuda:0")
    (tmp_path / "version.py").write_text("cuda = '13.0'")
    assert "'cuda:99'" in unavailable_reason("eager", "cuda:99")


def test_asking_what_is_available_loads_no_pytorch():
    code = """import sys
from bitforbit.studies.brain.baselines.pytorch import NAMES, unavailable_reason
[unavailable_reason(name, device) for name in NAMES for device in ("cpu", "cuda:0")]
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
