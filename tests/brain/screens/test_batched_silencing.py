"""Many silencings at once give what each gives alone."""

import numpy as np
import pytest
from support.circuits import circuit, random_circuit

from bitforbit import Error, brain
from bitforbit.brain.engine import scheduler
from bitforbit.brain.experiments.batched_silencing import tally_of


def tally(cns, stimuli, duration_ms, silencings, readouts, model="malecns", trials=1, seed=0, **options):
    request = brain.Request.checked(stimuli, duration_ms, model, trials=trials, seed=seed)
    return tally_of(cns, request, silencings, readouts, **options)


def one_by_one(cns, stimuli, duration_ms, silencings, readouts, **options):
    counts, firsts, spikes, active = [], [], [], []
    for silenced in silencings:
        run = brain.simulate(cns, stimuli, duration_ms, silence=silenced, device="reference", **options)
        for trial in range(options["trials"]):
            own = run.spikes[run.spikes.trial == trial]
            steps = [own.step[own.id.isin(each)].tolist() for each in readouts]
            counts += map(len, steps)
            firsts += (min(each, default=-1) for each in steps)
            spikes.append(len(own))
            active.append(own.id.nunique())
    return counts, firsts, spikes, active


def flat(found):
    return tuple(
        each.ravel().tolist() for each in (found.counts, found.first_steps, found.spikes, found.active)
    )


@pytest.fixture(scope="module", params=["malecns", pytest.param("shiu", marks=pytest.mark.slow)])
def case(request):
    cns = random_circuit(4, 3000, degree=10, heaviest=260)
    stimuli = [brain.Poisson(cns.ids[:8], 70), brain.Silence(cns.ids[:3], 10, 30)]
    options = {"model": request.param, "trials": 3, "seed": 9}
    fired = brain.simulate(cns, stimuli, 70.3, **options, device="reference").counts.id.value_counts()
    always, once = fired.index[fired == 3].to_numpy(), fired.index[fired == 1].to_numpy()
    never = np.setdiff1d(cns.ids, fired.index)
    silencings = [cns.ids[:1], [], once[:1], never[:9], always[::2], cns.ids[[4, 4, 1]], cns.ids]
    arguments = cns, stimuli, 70.3, silencings, [always[8:], always[-1:], [], once, never[:3], cns.ids]
    expected = one_by_one(*arguments, **options)
    assert len(set(expected[2])) > 9
    return arguments, options, expected


@pytest.mark.slow
def test_each_silencing_gives_what_it_gives_alone(device, case):
    arguments, options, expected = case
    found = tally(*arguments, **options, latencies=True, device=device)
    assert found.counts.shape == found.first_steps.shape == (7, 3, 6)
    assert flat(found) == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"cpu_batch_cells": 1, "cuda_batch_cells": 1},
        {"max_shared_events": 0},
        {"outgrown": 0},
        {"max_simulated_share": 0},
    ],
    ids=str,
)
@pytest.mark.slow
def test_how_they_are_batched_changes_nothing(fast, case, tune, setting):
    arguments, options, expected = case
    tune(**setting)
    assert flat(tally(*arguments, **options, latencies=True, device=fast, threads=3)) == expected


@pytest.mark.gpu
def test_step_dense_takes_each_trials_own_silencing(case, tune):
    arguments, options, expected = case
    tune(max_sparse_cells=0)
    assert flat(tally(*arguments, **options, latencies=True, device="cuda")) == expected


def test_counts_alone_and_a_single_silencing(fast, case):
    (cns, stimuli, duration_ms, silencings, readouts), options, expected = case
    found = tally(cns, stimuli, duration_ms, silencings[:1], readouts, **options, device=fast)
    assert (found.counts.ravel().tolist(), found.first_steps) == (expected[0][:18], None)
    found = tally(cns, stimuli, duration_ms, silencings, [], **options, device=fast, latencies=True)
    assert (found.spikes.ravel().tolist(), found.counts.shape) == (expected[2], (7, 3, 0))


def batches_of(monkeypatch):
    """Notes the trials and the final number of simulated cells of each batch of variants."""
    noted, run = [], scheduler._Trials.run

    def noting(self, *arguments):
        batch = run(self, *arguments)
        if self.plan.variants:
            noted.append((self.trials, batch.simulated.size))
        return batch

    monkeypatch.setattr(scheduler._Trials, "run", noting)
    return noted


def test_silencing_a_silent_cell_is_not_simulated(fast, monkeypatch):
    noted, cns = batches_of(monkeypatch), circuit([1] * 50, [(0, 1, 300), (2, 1, 300)])
    found = tally(cns, brain.Events([0], [0]), 20, [[2], [0], [3]], [[1]], trials=2, device=fast)
    assert found.counts[:, :, 0].tolist() == [[1, 1], [0, 0], [1, 1]]
    assert sum(len(trials) for trials, _ in noted) == 2


def test_a_silencing_that_sets_the_brain_firing_does_not_slow_the_later_ones(fast, monkeypatch, tune):
    """Cell 1 holds back cell 2, which would fire a relay and through it a thousand others."""
    edges = [
        (0, 2, 400),
        (1, 2, 900),
        (2, 3, 400),
        (3, 4, 400),
        *((4, cell, 400) for cell in range(100, 1100)),
    ]
    noted, cns = batches_of(monkeypatch), circuit([1, -1, *[1] * 3000], edges)
    tune(cpu_batch_cells=400, cuda_batch_cells=400)
    stimulus = brain.Events([0, 1, *range(10, 30)], [0] * 22)
    found = tally(cns, stimulus, 40, [[1], *([cell] for cell in range(10, 30))], [], trials=4, device=fast)
    assert (found.active[0] > 1000).all()
    assert (found.active[1:] == 22).all()
    assert max(cells for trials, cells in noted if trials.start >= 4) < 100


def test_errors():
    cns = circuit([1, 1])
    with pytest.raises(Error, match="at least one silencing"):
        tally(cns, [], 10, [], [])
    with pytest.raises(Error, match="counts at a time"):
        tally(cns, [], 10, [[0]] * 400, [[1]], trials=10**6)
    with pytest.raises(Error, match="no cell with the id 7"):
        tally(cns, [], 10, [[7]], [])
