from collections import Counter

import numpy as np
import pytest
from scipy import sparse, stats
from support.circuits import circuit, random_circuit

from bitforbit import brain
from bitforbit.brain.experiments.requests import Simulator
from bitforbit.brain.screens import plan
from bitforbit.brain.screens.null_sets import CellSampler
from bitforbit.brain.screens.shuffled_wiring import shuffled


def dense(cns):
    return sparse.csr_array((cns.counts, cns.targets, cns.row_starts), (cns.n_neurons,) * 2).toarray()


def test_a_shuffle_keeps_degrees_weights_and_self_loops_and_little_else():
    cns = random_circuit(1, 600)
    before, after = dense(cns), dense(shuffled(cns, 0, 1))
    assert (np.sort(before, axis=1) == np.sort(after, axis=1)).all()
    assert (np.diag(before) == np.diag(after)).all()
    for sign in -1, 0, 1:
        assert (
            (before[cns.signs == sign] > 0).sum(axis=0) == (after[cns.signs == sign] > 0).sum(axis=0)
        ).all()
    assert np.count_nonzero(before * after) < 0.15 * cns.n_edges
    assert len({shuffled(cns, seed, number).digest for seed, number in [(0, 1), (0, 1), (0, 2), (1, 1)]}) == 3


def test_shuffles_are_uniform_over_the_wirings_with_those_degrees():
    """Four sources, counts with one of four targets: 24 wirings."""
    cns = circuit([1] * 8, [(pre, pre + 4, 1) for pre in range(4)])
    seen = Counter(tuple(shuffled(cns, 0, number).targets) for number in range(1, 481))
    assert len(seen) == 24
    assert stats.chisquare(list(seen.values())).pvalue > 0.001


def test_a_wiring_that_allows_no_swap_stays():
    for edges in [], [(a, b, 1 + a) for a in range(4) for b in range(4)]:
        cns = circuit([1] * 4, edges)
        assert shuffled(cns, 0, 1).digest == cns.digest


def draws(experiment, candidate=0):
    design = plan.design_of(experiment, Simulator(experiment.connectome, "cpu", None))
    sampler, count = CellSampler(experiment.connectome, design), len(design.candidates)
    numbers = range(1 + count + candidate, design.count, count)
    return [sampler.cells(design.condition(number)) for number in numbers]


def test_matched_cells_are_drawn_evenly_from_those_alike():
    """Four kinds of 30 cells: weak and strong, exciting and inhibiting."""
    cns = circuit([1, -1] * 60 + [1], [(cell, 120, 3 if cell < 60 else 300) for cell in range(120)])
    keys = {"action": "activate", "rates_hz": 50, "candidates": [0, 2, 61], "by": "entry", "matched": 300}
    drawn = np.array(draws(brain.Experiment(cns, duration_ms=1, readouts=120, screen=keys)))
    assert (drawn[:, 0] < drawn[:, 1]).all()
    weak, strong = Counter(drawn[:, :2].ravel().tolist()), Counter(drawn[:, 2].tolist())
    assert (set(weak), set(strong)) == (set(range(0, 60, 2)), set(range(61, 120, 2)))
    assert min(stats.chisquare(list(counts.values())).pvalue for counts in (weak, strong)) > 0.001


def test_a_cell_that_fires_is_matched_with_cells_that_fire(taste):
    experiment = taste.changed(screen={"action": "silence", "most_active": 1, "matched": 40})
    drawn = set(np.concatenate(draws(experiment)).tolist())
    assert len(drawn) > 10
    assert drawn <= set(experiment.run(device="cpu").counts["id"])


def test_a_candidate_of_every_cell_can_still_be_matched(small, taste):
    keys = {"action": "silence", "candidates": small.ids, "by": "entry", "matched": 1}
    assert np.array_equal(draws(taste.changed(screen=keys))[0], small.ids)


def test_mute_cells_are_matched_only_with_mute_cells_and_others_with_others():
    """Ten excitatory cells are too few for a pool, so it widens to all cells, most of which are mute."""
    cns = circuit([1] * 10 + [-1] * 5 + [0] * 15, [(cell, 29, 5) for cell in range(29)])
    keys = {"action": "activate", "rates_hz": 50, "candidates": [0, 1, 20], "by": "entry", "matched": 100}
    drawn = np.array(draws(brain.Experiment(cns, duration_ms=1, readouts=29, screen=keys)))
    assert set(drawn[:, :2].ravel().tolist()) == set(range(15))
    assert set(drawn[:, 2].tolist()) == set(range(15, 30))


def test_null_columns_compare_each_null_with_its_own_control(taste):
    keys = {"action": "silence", "most_active": 3, "matched": 5, "shuffles": 2, "gains": [0.8, 1]}
    screen = brain.screen(taste.changed(screen=keys, readouts="class=gustatory|"), device="cpu")
    table = screen.conditions
    table["total"] = [screen.trials(number)["spikes"].sum() for number in table["condition"]]
    controls = table[table["candidate"] == "control"].set_index(["shuffle", "gain"])["total"]
    table["change"] = (
        table["total"] - controls.loc[list(zip(table["shuffle"], table["gain"], strict=True))].array
    )
    cells = len(taste.connectome.select("class=gustatory|"))
    assert table["change"].nunique() > 10
    for row in screen.effects.itertuples():
        rows = table[(table["candidate"] == row.candidate) & (table["gain"] == row.gain)]
        for null, column, count in ("matched", "draw", 5), ("shuffled", "shuffle", 2):
            changes = rows["change"][rows[column] > 0]
            assert len(changes) == count
            as_large = (changes.abs() >= abs(table["change"][row.condition])).sum()
            assert getattr(row, f"{null}_p") == (1 + as_large) / (1 + count)
            assert getattr(row, f"{null}_hz") == pytest.approx(changes.mean() / 3 / cells / 0.06)


@pytest.mark.slow
def test_a_note_counts_the_nulls_that_ignited():
    """Cells 0 and 1 excite each other. Cell 2 and its likes drive only the read-out."""
    cns = circuit([1] * 8, [(0, 1, 900), (1, 0, 900), *((cell, 7, 900) for cell in range(2, 7))])
    keys = {"action": "activate", "rates_hz": 200, "candidates": [2], "matched": 12, "shuffles": 6}
    screen = brain.screen(brain.Experiment(cns, duration_ms=50, readouts=7, screen=keys), device="cpu")
    table = screen.conditions
    table["alone"] = [screen.run(number, device="cpu").ignited.any() for number in table["condition"]]
    matched, shuffled = (table["alone"][table[column] > 0].sum() for column in ("draw", "shuffle"))
    assert 0 < matched < 12 and not table["alone"][:2].any()
    note = screen.effects["note"][0]
    assert note.startswith(f"{matched} of 12 matched nulls ignited")
    assert (f"{shuffled} of 6 shuffled nulls ignited" in note) == bool(shuffled)
