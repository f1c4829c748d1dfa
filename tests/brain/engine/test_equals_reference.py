"""The kernels give the reference's spikes, counts, traces and final state, however awkward the case."""

import numpy as np
import pytest
from support.circuits import NO_LOOK_AHEAD, agrees, also_emulated, assert_same, circuit, random_circuit

from bitforbit import brain
from bitforbit.brain._simulate import run_request
from bitforbit.brain.engine.synapses import graph_of
from bitforbit.brain.engine.tuning import LookAhead

# A GPU compiles once for each length of window, so these delays share a few: 1, 5, 18 and 31 steps.
DELAYS_MS = [0.1, 0.5, 1.8, 1.8, 3.1, 3.5, 3.6, 9.1]


def random_case(seed):
    rng = np.random.default_rng(seed)
    cells = int(rng.choice([1, 2, 31, 33, 65, 200, 700, 2500]))
    cns = random_circuit(seed, cells, rng.choice([0.5, 4, 30]), rng.choice([30, 150, 1000]))
    steps = int(rng.integers(1, 700))

    def some(share):
        return rng.choice(cns.ids, int(np.ceil(share * cells)))

    def span():
        start, stop = np.minimum(np.sort(rng.integers(0, steps + 20, 2)), [steps - 1, 10**6]) / 10
        return {"start_ms": start, "stop_ms": stop}

    driven, timed = some(0.02), some(0.02).repeat(3)
    stimuli = [
        brain.Poisson(some(0.02), rng.choice([20, 300, 2000])),
        brain.Poisson(driven, rng.uniform(0, 400, driven.size), **span()),
        brain.Poisson(
            driven, rng.uniform(0, 900, (9, driven.size)), bin_ms=rng.choice([0.1, 0.7, 5]), **span()
        ),
        brain.Events(timed, rng.integers(0, steps + 5, timed.size) * (np.arange(timed.size) > 0)),
        brain.Silence(some(0.3), **span()),
        brain.Silence(some(0.3), **span()),
    ]
    parameters = {
        "delay_ms": DELAYS_MS[seed % len(DELAYS_MS)],
        "refractory_ms": rng.choice([0, 0.1, 0.7, 2.2, 6]),
        "reset_mv": rng.choice([-52, -60, -46]),
        "threshold_mv": rng.choice([-45, -50]),
        "tau_membrane_ms": rng.choice([20, 5, 1]),
        "tau_synapse_ms": rng.choice([5, 0.4, 30]),
    }
    options = {
        "parameters": parameters,
        "trials": int(rng.choice([1, 1, 3])),
        "seed": int(rng.integers(2**63)),
    }
    chosen = [each for each in stimuli[1:] if rng.random() < 0.6]
    return cns, [stimuli[0], *chosen], steps / 10, {**options, "traces": some(0.05)}


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 48))]
)
@pytest.mark.parametrize("model", ["malecns", "shiu"])
def test_random_graphs_stimuli_and_parameters(fast, model, seed):
    cns, stimuli, duration_ms, options = random_case(seed)
    agrees(fast, cns, stimuli, duration_ms, model=model, **options)


@also_emulated()
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"model": "shiu", "trials": 4}, marks=pytest.mark.slow)],
    ids=["one trial", "more trials than an emulated GPU has multiprocessors"],
)
@pytest.mark.slow
def test_a_small_run_on_every_stepping_kernel(fast, options):
    cns = random_circuit(3, 600, degree=4, heaviest=120)
    stimuli = [brain.Poisson(cns.ids[:4], 400), brain.Silence(cns.ids[2:40], start_ms=5.1, stop_ms=9)]
    run = agrees(fast, cns, stimuli, 20.3, traces=cns.ids[-2:], **options)
    assert 4 < run.n_active < run.kept_cells < cns.n_neurons


def test_no_edges(fast):
    run = agrees(fast, circuit([1] * 5), brain.Poisson([1, 3], 500), 30)
    assert set(run.spikes.id) == {1, 3}


def test_no_stimulus(fast):
    run = agrees(fast, random_circuit(0, 100), [], 30, traces=[], trials=3)
    assert (run.n_spikes, run.kept_cells, len(run.spikes)) == (0, 0, 0)


def test_a_self_loop_keeps_a_cell_firing(fast):
    run = agrees(fast, circuit([1, 1], [(0, 0, 500)]), brain.Events([0], [0]), 100)
    assert run.spikes.step.max() > 950


@pytest.mark.parametrize("cells", [40, 2600])
@pytest.mark.parametrize(
    ("weight", "edge_type"),
    [(2**26 + 1, np.int32), pytest.param(2**31 - 100, np.int64, marks=pytest.mark.slow)],
)
def test_huge_weights(fast, cells, weight, edge_type):
    """Beyond 2^24 the conversion to float32 rounds, and the largest sums leave no spare bit."""
    ring = [(cell, (cell + hop) % cells, 1) for cell in range(cells) for hop in range(1, 9)]
    cns = circuit([1, -1] * (cells // 2), [*ring, (0, 20, weight), (1, 21, weight), (20, 30, 2**24 + 1)])
    assert graph_of(cns).edges.dtype == edge_type
    run = agrees(fast, cns, brain.Events([0, 1, 1], [3, 3, 90]), 30, traces=[20, 21, 30])
    assert {20, 30} <= set(run.spikes.id)
    assert run.traces.v_mv.min() < -1e5


@pytest.mark.parametrize("cells", [300, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("delay_ms", sorted(set(DELAYS_MS)))
@pytest.mark.slow
def test_every_cell_firing_on_every_step_loses_no_spike(fast, cells, delay_ms):
    cns = random_circuit(1, cells, degree=40)
    parameters = {"refractory_ms": 0, "delay_ms": delay_ms}
    run = agrees(fast, cns, brain.Poisson(cns.ids, 10_000), 12.1, parameters=parameters)
    assert run.n_spikes == cells * 121


@pytest.mark.parametrize(
    ("delay_ms", "refractory_ms"), [(1.8, 1.6), (1.8, 1.7), (1.8, 1.8), (3.1, 3.0), (3.1, 3.1), (3.1, 9.5)]
)
@pytest.mark.parametrize("reset_mv", [-60, -40])
@pytest.mark.slow
def test_a_refractory_period_of_about_a_window(fast, delay_ms, refractory_ms, reset_mv):
    """Kernels take a shorter way once no cell can fire twice in a window."""
    cns = random_circuit(2, 700, heaviest=200)
    parameters = {"delay_ms": delay_ms, "refractory_ms": refractory_ms, "reset_mv": reset_mv}
    run = agrees(fast, cns, brain.Poisson(cns.ids[:60], 3000), 80, parameters=parameters)
    assert run.spikes.groupby("id").step.diff().min() == round(refractory_ms * 10) + 1


@pytest.mark.parametrize("steps", [1, 17, 18, 19, 269, 270, 271, 1081])
def test_a_duration_that_is_no_multiple_of_the_delay(fast, steps):
    cns = random_circuit(2, 400, heaviest=200)
    assert agrees(fast, cns, brain.Poisson(cns.ids[:20], 3000), steps / 10).n_spikes


def test_a_run_that_reaches_the_flush(fast):
    cns = circuit([1, 1, 1, 1], [(0, 1, 3), (3, 2, 3)])
    run = agrees(fast, cns, brain.Events([0, 3], [0, 800]), 300)
    flushed, not_yet = run.final_state.g_mv[[1, 2]]
    assert flushed == 0 < not_yet < 1e-18
    assert run.final_state.v_mv[1] != -52  # A disturbed cell never comes exactly back to rest.


@pytest.mark.slow
def test_cells_that_hover_under_threshold_and_first_fire_late(fast):
    """A steady train holds a ladder of cells ever nearer threshold; one more spike tips the top rungs."""
    ladder = range(2, 402)
    cns = circuit([1] * 3000, [(0, c, 4500 + 2 * c) for c in ladder] + [(1, c, 300) for c in ladder])
    train = np.arange(0, 6000, 10)
    stimuli = [brain.Events(np.zeros_like(train), train), brain.Events([1], [5500])]
    run = agrees(fast, cns, stimuli, 600, parameters={"synapse_mv": 0.000275, "refractory_ms": 0.5})
    first = run.spikes[run.spikes.id > 1].groupby("id").step.min()
    assert (first > 5500).any()
    assert len(first) < len(ladder)


@pytest.mark.parametrize("gap", [1, 9, 18, 40, 150])
@pytest.mark.parametrize("model", ["malecns", "shiu"])
@pytest.mark.slow
def test_the_bound_keeps_the_weakest_target_that_fires(fast, model, gap):
    """Targets of every weight leave no slack: a bound that is too low would miss the first to fire."""
    train = np.arange(5) * gap + 7
    stimuli = brain.Events(np.zeros_like(train), train)
    options = {"model": model, "parameters": {"refractory_ms": 0}}
    ladder = circuit([1] * 400, [(0, weight, weight) for weight in range(1, 400)])
    spikes = brain.simulate(ladder, stimuli, 100, **options, device="reference").spikes
    alone = circuit([1] * 50, [(0, 1, spikes.id[spikes.id > 0].min())])
    assert 1 in set(agrees(fast, alone, stimuli, 100, **options).spikes.id)


@pytest.mark.parametrize(
    "parameters",
    [
        {"threshold_mv": -52},
        {"rest_mv": -44},
        {"synapse_mv": -0.275},
        {"tau_membrane_ms": 1e9},
    ],
    ids=str,
)
def test_parameters_for_which_the_bound_does_not_hold(fast, parameters):
    cns = random_circuit(3, 300, heaviest=200)
    run = agrees(fast, cns, brain.Poisson(cns.ids[:5], 200), 50, parameters=parameters)
    assert run.kept_cells == cns.n_neurons


@pytest.mark.parametrize(
    "parameters", [{"tau_membrane_ms": 0.07}, {"tau_synapse_ms": 0.06}, {"tau_synapse_ms": 0.01}], ids=str
)
def test_a_stored_request_with_unstable_time_constants_keeps_its_bits(fast, parameters):
    """The last grows without limit, to infinities and NaN."""
    cns = random_circuit(3, 300, heaviest=200)
    request = brain.Request.checked(
        brain.Poisson(cns.ids[:5], 200), 50, "malecns", parameters, final_state=True, stored=True
    )
    assert_same(*(run_request(cns, request, device=device) for device in (fast, "reference")))


@pytest.fixture(scope="module")
def spreading():
    """Activity that reaches new cells all through the run, and differently in each trial."""
    cns = random_circuit(4, 12_000, degree=6, heaviest=90)
    arguments = {
        "stimuli": brain.Poisson(cns.ids[:12], 60),
        "duration_ms": 150,
        "trials": 5,
        "final_state": True,
    }
    return cns, arguments, brain.simulate(cns, **arguments, device="reference")


@pytest.mark.parametrize("all_cells", [False, True])
@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.slow
def test_threads_and_skipping_change_nothing(spreading, threads, all_cells):
    cns, arguments, expected = spreading
    run = brain.simulate(cns, **arguments, device="cpu", threads=threads, all_cells=all_cells)
    assert_same(run, expected)
    assert expected.n_active < run.kept_cells
    assert (run.kept_cells == cns.n_neurons) == all_cells


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"first_chunk_steps": 1},
        {"near_level": 128},
        {"near_level": 1},
        {"max_expansions": 3},
        {"max_simulated_share": 0.02},
    ],
    ids=str,
)
@pytest.mark.slow
def test_how_cells_are_found_changes_nothing(fast, spreading, tune, setting):
    cns, arguments, expected = spreading
    tune(**setting)
    assert_same(brain.simulate(cns, **arguments, device=fast), expected)


@pytest.mark.parametrize(
    "look_ahead", [NO_LOOK_AHEAD, LookAhead(1, 1, 10**6), LookAhead(64, 16, 900)], ids=str
)
def test_look_ahead_changes_nothing(fast, spreading, tune, look_ahead):
    cns, arguments, expected = spreading
    tune(cpu_look_ahead=look_ahead, cuda_look_ahead=look_ahead)
    assert_same(brain.simulate(cns, **arguments, device=fast), expected)


def test_look_ahead_keeps_the_target_of_a_cell_that_may_fire(fast, tune):
    """Cell 1's bound passes threshold, but inhibition holds it back. One spike of it would fire cell 2."""
    cns = circuit([1, 1, 1, -1, *[1] * 20], [(0, 1, 400), (3, 1, 400), (1, 2, 400)])
    stimulus = brain.Events([0, 3], [5, 5])
    run = brain.simulate(cns, stimulus, 500, device=fast)
    assert (run.n_active, run.kept_cells) == (2, 4)
    tune(cpu_look_ahead=NO_LOOK_AHEAD, cuda_look_ahead=NO_LOOK_AHEAD)
    assert brain.simulate(cns, stimulus, 500, device=fast).kept_cells == 3


@pytest.mark.parametrize("batch_cells", [1, 5000])
def test_batches_change_nothing(fast, spreading, tune, batch_cells):
    cns, arguments, expected = spreading
    tune(cpu_batch_cells=batch_cells, cuda_batch_cells=batch_cells)
    run = brain.simulate(cns, **arguments | {"final_state": False}, device=fast)
    assert run.digest == expected.digest


def test_a_trial_does_not_depend_on_how_many_there_are(fast):
    cns = random_circuit(5, 500, heaviest=100)
    few, many = (
        brain.simulate(cns, brain.Poisson(cns.ids[:4], 80), 50, trials=n, device=fast) for n in (3, 300)
    )
    assert few.spikes.equals(many.spikes[many.spikes.trial < 3])
    assert many.counts.groupby("trial").spikes.sum().nunique() > 10


def test_sources_that_peak_in_different_trials_do_not_add_up(tune):
    """Either source alone leaves cell 2 at two thirds of threshold. Only in some trials do both fire."""
    cns, stimulus = circuit([1] * 40, [(0, 2, 100), (1, 2, 100)]), brain.Poisson([0, 1], 60, stop_ms=2)
    tune(cpu_look_ahead=NO_LOOK_AHEAD)
    many = brain.simulate(cns, stimulus, 30, trials=400, device="cpu")
    assert_same(many, brain.simulate(cns, stimulus, 30, trials=400, device="cpu", all_cells=True))
    first = many.spikes.trial[many.spikes.id == 2].min()
    fewer = brain.simulate(cns, stimulus, 30, trials=first, device="cpu")
    assert (fewer.n_active, fewer.kept_cells) == (2, 2)


def test_a_history_that_grows_too_large_gives_way_to_all_cells(fast, spreading, tune):
    cns, arguments, expected = spreading
    tune(max_history_bytes=1000, max_launch_windows=8)  # A GPU counts each chunk during the next one.
    run = brain.simulate(cns, **arguments, record="counts", device=fast)
    assert run.kept_cells == cns.n_neurons
    assert run.digests == {name: expected.digests[name] for name in ("counts", "state")}


@pytest.mark.slow
@pytest.mark.parametrize("threads", [5, 16])
def test_many_parts_add_short_pieces_and_sum_their_bounds_apart(threads):
    cns = random_circuit(11, 30_000, degree=30, heaviest=12)
    stimuli = [brain.Poisson(cns.ids[:7000], 300), brain.Silence(cns.ids[:500], 2, 5)]
    run = brain.simulate(cns, stimuli, 8, device="cpu", threads=threads, final_state=True)
    assert_same(run, brain.simulate(cns, stimuli, 8, device="reference", final_state=True))
    assert 7000 < run.kept_cells < cns.n_neurons
