"""Stepping equals one long run of the reference, and a checkpoint goes on anywhere."""

import itertools
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from package.released.samples import unpacked
from support.circuits import also_emulated, circuit, random_circuit

from bitforbit import Error, brain
from bitforbit.brain.closed_loop import Checkpoint, Simulation

MODELS = ["malecns", pytest.param("shiu", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def skipping(tune):
    """A GPU would simulate every cell of such small circuits."""
    tune(loop_cells_per_multiprocessor=0)


def random_calls(rng, cns, inputs, count, longest=45):
    """Each is the arguments of `step`."""
    return [
        (
            int(rng.integers(0, longest)),
            [None, float(rng.uniform(0, 300)), rng.uniform(0, 900, inputs.size), 0][
                rng.choice(4, p=[0.3, 0.3, 0.3, 0.1])
            ],
            [None, [], rng.choice(cns.ids, cns.n_neurons // 3 + 1)][rng.choice(3, p=[0.6, 0.3, 0.1])],
        )
        for _ in range(count)
    ]


def long_run(cns, inputs, outputs, calls, trial=0, **options):
    """The counts of each call and the last state, from one run of the reference."""
    stimuli, bounds, rates, silenced = [], [0], 0, []
    for steps, hz, silence in calls:
        rates, silenced = rates if hz is None else hz, silenced if silence is None else silence
        times = bounds[-1] / 10, (bounds[-1] + steps) / 10
        if steps:
            stimuli += [brain.Poisson(inputs, rates, *times), brain.Silence(silenced, *times)]
        bounds.append(bounds[-1] + steps)
    run = brain.simulate(
        cns, stimuli, bounds[-1] / 10, trials=trial + 1, final_state=True, device="reference", **options
    )
    spikes, state = run.spikes[run.spikes.trial == trial], run.final_state[run.final_state.trial == trial]
    counts = np.zeros((len(calls), cns.n_neurons), np.int64)
    np.add.at(counts, (np.searchsorted(bounds, spikes.step, "right") - 1, cns.indices(spikes.id)), 1)
    return counts[:, cns.indices(outputs)], state.drop(columns="trial").reset_index(drop=True)


def assert_goes_on(simulation, calls, counts, state):
    np.testing.assert_array_equal([simulation.step(*each) for each in calls], counts)
    pd.testing.assert_frame_equal(simulation.state(), state, check_exact=True)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 16))]
)
@pytest.mark.parametrize("model", MODELS)
def test_stepping_equals_one_long_run(fast, tune, model, seed):
    rng = np.random.default_rng(seed)
    cns = random_circuit(
        seed, int(rng.choice([1, 33, 700, 2500])), rng.choice([4, 12]), rng.choice([100, 400])
    )
    inputs, outputs = rng.permutation(cns.ids)[:10], np.append(rng.permutation(cns.ids), cns.ids[0])
    parameters = {"delay_ms": [1.8, 0.1, 3.5, 9.1][seed % 4], "refractory_ms": rng.choice([0, 0.7, 2.2, 6])}
    options = {"model": model, "parameters": parameters, "seed": int(rng.integers(2**63)), "trial": seed % 2}
    calls = [(30, 900, None), *random_calls(rng, cns, inputs, 20)]
    counts, state = long_run(cns, inputs, outputs, calls, **options)
    assert counts.any()
    assert_goes_on(Simulation(cns, inputs, outputs, **options, device=fast), calls, counts, state)
    tune(loop_max_simulated_share=1, loop_log_room=0)
    assert_goes_on(Simulation(cns, inputs, outputs, **options, device=fast), calls, counts, state)


@also_emulated(pytest.mark.slow)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("unsplit_cells", [2048, 1], ids=["one block", "several"])
def test_a_small_loop_with_a_checkpoint(fast, tune, model, unsplit_cells):
    tune(loop_unsplit_cells=unsplit_cells, loop_max_simulated_share=1)
    cns, rng = random_circuit(3, 700, heaviest=130), np.random.default_rng(0)
    calls = [(30, 900, None), *random_calls(rng, cns, cns.ids[:6], 8)]
    counts, state = long_run(cns, cns.ids[:6], cns.ids, calls, model=model)
    simulation = Simulation(cns, cns.ids[:6], cns.ids, model=model, device=fast, all_cells=unsplit_cells == 1)
    np.testing.assert_array_equal([simulation.step(*call) for call in calls[:4]], counts[:4])
    assert_goes_on(Simulation.resume(cns, simulation.checkpoint(), device=fast), calls[4:], counts[4:], state)
    assert np.count_nonzero(counts.sum(axis=0)) > 6


@also_emulated(pytest.mark.slow)
def test_a_gpu_takes_all_cells_at_once_and_its_log_wraps_around(fast, tune):
    tune(loop_cells_per_multiprocessor=4096, loop_log_room=0)
    cns, options = circuit([1] * 60, [(0, 1, 30), (1, 2, 300)]), {"parameters": {"refractory_ms": 0}}
    inputs, calls = np.array([0, *range(54, 60)]), [(1400, 9000, None), (401, None, None), (50, 0, None)]
    counts, state = long_run(cns, inputs, cns.ids, calls, **options)
    simulation = Simulation(cns, inputs, cns.ids, device=fast, **options)
    assert (simulation.kept_cells == 60) == (fast == "cuda")
    np.testing.assert_array_equal([simulation.step(*call) for call in calls[:2]], counts[:2])
    assert_goes_on(Simulation.resume(cns, simulation.checkpoint(), device=fast), calls[2:], counts[2:], state)


@pytest.fixture(scope="module", params=MODELS)
def spreading(request):
    """Activity that reaches new cells all through the run."""
    cns, rng = random_circuit(4, 9000, degree=6, heaviest=80), np.random.default_rng(1)
    inputs = cns.ids[11::-1]
    calls = [(20, rng.uniform(0, 4 * call + 20, 12), inputs[call // 9 :: 5]) for call in range(45)]
    arguments, options = (cns, inputs, cns.ids), {"model": request.param, "seed": 5}
    return arguments, options, calls, *long_run(*arguments, calls, **options)


def test_cells_join_as_they_come_near_threshold(fast, spreading):
    arguments, options, calls, counts, _ = spreading
    simulation, kept = Simulation(*arguments, **options, device=fast), set()
    for call, expected in zip(calls, counts, strict=True):
        np.testing.assert_array_equal(simulation.step(*call), expected)
        kept.add(simulation.kept_cells)
    assert len(kept - {9000}) > 5
    assert (simulation.now, simulation.time_ms) == (900, 90)


@pytest.mark.parametrize("all_cells", [False, True])
def test_threads_short_launches_and_a_spilled_history_change_nothing(fast, spreading, tune, all_cells):
    arguments, options, calls, *expected = spreading
    tune(
        memory_bytes=0, loop_cells_per_thread=1, loop_cell_steps=1, loop_unsplit_cells=1, loop_launch_blocks=1
    )
    simulation = Simulation(*arguments, **options, device=fast, threads=3, all_cells=all_cells)
    assert (simulation.kept_cells == 9000) == all_cells
    assert_goes_on(simulation, calls, *expected)


@pytest.mark.slow
def test_a_long_run_keeps_a_short_log(fast, tune):
    """A late cell is replayed through many rounds of the log, and all cells need no history."""
    tune(loop_log_room=100)
    cns = circuit([1] * 400, [(0, 2, 1), (1, 2, 400)])
    inputs, options = [0, 1, *range(10, 40)], {"parameters": {"refractory_ms": 0}}
    calls = [(1500, [500, 0, *[10_000] * 30], None), (100, 5000, None)]
    expected = long_run(cns, np.array(inputs), [2, 10], calls, **options)
    assert expected[0][:, 0].astype(bool).tolist() == [False, True]
    for all_cells in False, True:
        simulation = Simulation(cns, inputs, [2, 10], **options, device=fast, all_cells=all_cells)
        assert_goes_on(simulation, calls, *expected)
        assert (simulation.checkpoint()._snapshot.spikes.size < 1000) == all_cells


@pytest.mark.parametrize("gap", [1, 7, 18, 40])
@pytest.mark.slow
def test_the_bound_holds_when_stepping_singly(fast, gap):
    """Targets of every weight leave no slack: a bound that is too low would miss the first to fire."""
    options = {"parameters": {"refractory_ms": 0}}
    calls = [(1, 10_000 * (step % gap == 0 and step < 5 * gap), None) for step in range(400)]
    ladder = circuit([1] * 200, [(0, weight, weight) for weight in range(1, 200)])
    weakest = np.flatnonzero(long_run(ladder, [0], ladder.ids, calls, **options)[0].any(axis=0))[1]
    simulation = Simulation(circuit([1] * 50, [(0, 1, weakest)]), [0], [1], **options, device=fast)
    assert sum(simulation.step(*each)[0] for each in calls) > 0


@pytest.mark.parametrize("method", ["load", "run"])
@pytest.mark.slow
def test_an_interrupted_call_loses_nothing(fast, spreading, monkeypatch, method):
    arguments, options, calls, counts, _ = spreading
    simulation = Simulation(*arguments, **options, device=fast)
    stepper, entries, interrupted = simulation._scheduler._stepper, itertools.count(), 0
    real = getattr(stepper, method)

    def interrupting(*given):
        real(*given)
        if next(entries) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(stepper, method, interrupting)
    total = 0
    for number, (steps, *controls) in enumerate(calls, 1):
        while simulation.now < number * steps:
            try:
                total += simulation.step(number * steps - simulation.now, *controls)
            except KeyboardInterrupt:
                interrupted += 1
    assert interrupted > 1
    np.testing.assert_array_equal(total, counts.sum(axis=0))


def test_a_simulation_without_inputs_or_outputs(fast):
    simulation = Simulation(random_circuit(0, 50), device=fast)
    assert simulation.step(100, hz=5).shape == (0,)
    assert set(Simulation.resume(simulation.connectome, simulation.checkpoint()).state().v_mv) == {-52}


@pytest.mark.parametrize(("saved_whole", "resumed_whole"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("there", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_checkpoint_continues_on_another_device(
    fast, there, spreading, tmp_path, saved_whole, resumed_whole
):
    arguments, options, calls, counts, state = spreading
    simulation = Simulation(*arguments, **options, device=fast, all_cells=saved_whole)
    for call in calls[:20]:
        simulation.step(*call)
    begun = simulation.step(7, *calls[20][1:])
    checkpoint = simulation.checkpoint()
    simulation.step(50, 900, [])  # It leaves the checkpoint as it was.
    for saved in checkpoint, checkpoint.save(tmp_path / "saved"), checkpoint:
        resumed = Simulation.resume(arguments[0], saved, device=there, all_cells=resumed_whole)
        np.testing.assert_array_equal(begun + resumed.step(13), counts[20])
        assert_goes_on(resumed, calls[21:], counts[21:], state)


def test_a_branch_shares_its_past_and_takes_its_own_input(fast):
    cns = random_circuit(3, 500, heaviest=150)
    simulation = Simulation(cns, cns.ids[:20], cns.ids[:5], device=fast)
    simulation.step(300, 200)
    checkpoint, before = simulation.checkpoint(), simulation.state()
    branches = [
        Simulation.resume(cns, checkpoint, outputs=cns.ids, device=fast, **each)
        for each in ({}, {"seed": 1}, {"trial": 1})
    ]
    assert all(each.state().equals(before) for each in branches)
    counts = [each.step(500) for each in branches]
    assert len({each.tobytes() for each in counts}) == 3
    np.testing.assert_array_equal(counts[0][:5], simulation.step(500))


@pytest.mark.slow
def test_a_stored_checkpoint_of_format_1_continues(fast, tmp_path):
    unpacked("checkpoint-1", tmp_path)
    cns, calls = sample()
    counts, state = long_run(cns, cns.ids[:4], cns.ids, calls, model="shiu", seed=3)
    assert_goes_on(Simulation.resume(cns, tmp_path, device=fast), calls[1:], counts[1:], state)


def sample():
    """The synthetic circuit and the calls of that checkpoint, which was saved after the first."""
    edges = [(cell, (3 * cell + hop) % 200, 90 // hop) for cell in range(200) for hop in (1, 2, 9)]
    return circuit([1, 1, 1, -1] * 50, edges), [(205, [300, 0, 500, 100], [3]), (400, None, None)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": -1}, "steps is -1"),
        ({"steps": 2.0}, "whole number"),
        ({"steps": 10**9}, "from 0 to 999,999,995"),
        ({"hz": [1, 2, 3]}, r"shape \(3,\)"),
        ({"hz": [5]}, r"shape \(1,\)"),
        ({"hz": "fast"}, "hz cannot be used"),
        ({"hz": [1, np.nan]}, "Cell 0 is given nan"),
        ({"hz": [-1, 3]}, "Cell 1 is given -1"),
        ({"hz": 10_001}, "0 to 10,000 Hz"),
        ({"hz": 9, "silence": [7]}, "no cell with the id 7"),
        ({"silence": [1.0]}, "64-bit integers"),
    ],
    ids=str,
)
def test_a_rejected_call_changes_nothing(arguments, message):
    simulation = Simulation(circuit([1, 1, 1]), [1, 0], [0], device="cpu")
    simulation.step(5, [20, 30], [2])
    with pytest.raises(Error, match=message):
        simulation.step(**arguments)
    assert (simulation.now, simulation.hz.tolist(), simulation.silenced.tolist()) == (5, [20, 30], [2])


def test_other_errors(tmp_path):
    cns = circuit([1, 1, 1])
    for options, message in [
        ({"inputs": [1, 2, 1]}, "holds 1 twice"),
        ({"outputs": [9]}, "no cell with the id 9"),
        ({"device": "reference"}, "cannot be stepped"),
        ({"trial": -1}, "trial is -1"),
    ]:
        with pytest.raises(Error, match=message):
            Simulation(cns, **options)

    simulation = Simulation(cns, [0], device="cpu")
    simulation.step(30, 5000)
    folder = simulation.checkpoint().save(tmp_path / "saved")
    with pytest.raises(Error, match="already holds a checkpoint"):
        simulation.checkpoint().save(folder)
    with pytest.raises(Error, match="other cells, signs or edges"):
        Simulation.resume(circuit([1, 1, -1]), folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["body"]["step"] = 3
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(Error, match="after the step"):
        Checkpoint.load(folder)
    (simulation.checkpoint().save(folder, overwrite=True) / "arrays.npz").write_bytes(b"")
    with pytest.raises(Error, match=r"arrays\.npz has 0 bytes"):
        Checkpoint.load(folder)


@pytest.mark.slow
def test_the_example_steers_towards_the_smell(fast, capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/closed_loop.py"))["main"](fast)
    early, intact, injured = map(float, re.findall(r"(\S+) degrees", capsys.readouterr().out))
    assert 30 < early < 60
    assert abs(intact) < 10
    assert injured < -20
