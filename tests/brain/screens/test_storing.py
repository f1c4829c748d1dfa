import csv
import json
import shutil
import tracemalloc
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from package.released.samples import unpacked

from bitforbit import Error, brain
from bitforbit.brain.experiments.batched_silencing import Tally
from bitforbit.brain.screens import records

DIGEST_1 = "abbaaafeca44fad03e8c32867fc247d21ad776284c2b9ab27702c1d0264c67f4"


@pytest.fixture
def stored(taste, tmp_path):
    return brain.screen(taste, tmp_path / "screen", device="cpu").path


def test_a_stored_screen_reads_back_and_is_not_run_again(taste, stored, taste_digest):
    again = brain.screen(taste, stored, device="reference")
    assert (again.computed, again.digest) == (0, taste_digest)
    pd.testing.assert_frame_equal(
        brain.Screen.load(stored).effects, brain.screen(taste, device="cpu").effects
    )


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "removed"])
def test_only_damaged_conditions_are_run_again(taste, stored, damage):
    file = stored / "conditions.bin"
    whole = file.read_bytes()
    size, data = len(whole) // 25, bytearray(whole)
    if damage == "cut":
        del data[-size - 9 :]
    elif damage == "flipped":
        data[3 * size] ^= 1
        data[9 * size - 1] ^= 1
    else:
        data[: 2 * size] = whole[size : 2 * size] + whole[:size]
    file.write_bytes(data)
    with pytest.raises(Error, match=r"missing from .* or damaged"):
        brain.Screen.load(stored)
    if damage == "removed":
        file.unlink()
    assert brain.screen(taste, stored, device="cpu").computed == (25 if damage == "removed" else 2)
    assert file.read_bytes() == whole


@pytest.mark.parametrize(
    ("keys", "part"),
    [
        ({"seed": 6}, "seed"),
        ({"trials": 4}, "trials"),
        ({"model": "shiu"}, "model"),
        ({"parameters": {"delay_ms": 2}}, "parameters"),
        ({"stimuli": {"cells": "class=gustatory", "hz": 201}}, "stimuli"),
        ({"readouts": ["superclass=cb_motor"]}, "readouts"),
        ({"edits": {"min_synapses": 2}}, "connectome or edits"),
        ({"edits": {"gain": 0.99}}, "gains"),
        ({"screen": {"action": "silence", "most_active": 23, "latencies": True}}, "candidates"),
        ({"ignition": {"test": "all"}}, "ignition"),
    ],
)
def test_a_changed_experiment_is_not_resumed(taste, stored, keys, part):
    before = {each.name: each.read_bytes() for each in stored.iterdir()}
    with pytest.raises(Error, match=f"What differs: [^.]*{part}"):
        brain.screen(taste.changed(**keys), stored, device="cpu")
    assert {each.name: each.read_bytes() for each in stored.iterdir()} == before


def test_other_cells_under_the_same_name_are_a_change_and_another_spelling_is_not(on_relay, tmp_path):
    def run(senses, motor, **keys):
        groups, screen = {"senses": senses, "motor": motor}, {"action": "silence", "candidates": 3}
        keys |= {"stimuli": {"cells": "senses", "hz": 150}, "readouts": "motor"}
        return brain.screen(on_relay(groups=groups, screen=screen, **keys), tmp_path / "s", device="cpu")

    run([1], [7])
    assert run("id=1", "7", duration_ms=200.0, parameters={"dt_ms": 0.1}).computed == 0
    with pytest.raises(Error, match=r"What differs: stimuli\."):
        run([2], [7])
    with pytest.raises(Error, match=r"What differs: readouts\."):
        run([1], [8])


def test_overwriting_replaces_a_screen_and_nothing_else(taste, stored, tmp_path):
    other = taste.changed(seed=6)
    (stored / "notes.txt").write_text("mine")
    with pytest.raises(Error, match=r"holds notes\.txt"):
        brain.screen(other, stored, overwrite=True)
    assert brain.screen(taste, stored, device="cpu").computed == 0
    (tmp_path / "mine").mkdir()
    (stored / "notes.txt").rename(tmp_path / "mine" / "notes.txt")
    with pytest.raises(Error, match="left alone"):
        brain.screen(other, tmp_path / "mine", overwrite=True)
    assert brain.screen(other, stored, overwrite=True, device="cpu").computed == 25


def test_a_full_disk_is_named_and_the_screen_resumes(taste, tmp_path, taste_digest):
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=100)),
        pytest.raises(Error, match="100 free"),
    ):
        brain.screen(taste, tmp_path / "s", device="cpu")
    full = mock.patch.object(records.Records, "sync", side_effect=OSError(28, "No space left on device"))
    with full, mock.patch.object(records, "_SYNC_EVERY_S", -1), pytest.raises(Error, match="Make room"):
        brain.screen(taste, tmp_path / "s", device="cpu", batch=5)
    with pytest.raises(Error, match="unfinished, with 5 of 25"):
        brain.Screen.load(tmp_path / "s")
    assert brain.screen(taste, tmp_path / "s", device="cpu").digest == taste_digest


def test_a_moved_screen_finds_its_connectome_and_edits_it_again(relay, on_relay, tmp_path):
    relay.save(tmp_path / "a" / "wiring")
    keys = {
        "screen": {"action": "silence", "candidates": 5},
        "edits": {"cells": {"cells": 3, "output_gain": 2}},
    }
    experiment = on_relay(**keys).changed(connectome=tmp_path / "a" / "wiring")
    expected = brain.screen(experiment, tmp_path / "a" / "s", device="cpu").run(1, device="cpu").digest
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert brain.Screen.load(moved / "s").run(1, device="cpu").digest == expected
    shutil.rmtree(moved / "wiring")
    for wrong in None, brain.synthetic(100):
        with pytest.raises(Error, match="--connectome"):
            brain.Screen.load(moved / "s", connectome=wrong).run(1)
    assert brain.Screen.load(moved / "s", connectome=relay).run(1, device="cpu").digest == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_format_1_is_read_resumed_and_reproduced_with_its_nulls(tmp_path, device):
    """The folder was written by the first release with screens. Never write it again."""
    unpacked("screen-1", tmp_path)
    screen = brain.Screen.load(tmp_path)
    assert screen.digest == DIGEST_1
    assert screen.effects["effect_hz"].any()
    assert all(
        screen.agrees(number, screen.run(number, device=device)) for number in range(screen.n_conditions)
    )
    with (tmp_path / "conditions.bin").open("r+b") as file:
        file.truncate(1000)
    resumed = brain.screen(tmp_path / "experiment.toml", tmp_path, device=device)
    assert 0 < resumed.computed < resumed.n_conditions and resumed.digest == DIGEST_1


def test_a_later_format_and_an_edited_design_are_refused(stored):
    design = (stored / "design.json").read_text()
    (stored / "design.json").write_text(design.replace('"seed": 5', '"seed": 6'))
    with pytest.raises(Error, match=r"design\.json has changed"):
        brain.Screen.load(stored)
    fields = json.loads((stored / "manifest.json").read_text())
    (stored / "manifest.json").write_text(json.dumps(fields | {"format_version": 2}))
    with pytest.raises(Error, match="Upgrade bitforbit"):
        brain.Screen.load(stored)


def test_saved_tables_hold_the_results_and_names_stay_text(on_relay, tmp_path):
    name = "=<script>alert($1$)</script>"
    keys = {"action": "silence", "candidates": [name, 5], "by": "entry", "gains": [1, 2], "latencies": True}
    screen = brain.screen(on_relay(groups={name: [3]}, readouts=[name, 7], screen=keys), device="cpu")
    folder = screen.save(tmp_path / "s")
    assert brain.Screen.load(folder).digest == screen.digest
    with (folder / "effects.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["candidate"] for row in rows} == {f"'{name}", "id=5"}
    assert [float(row["effect_hz"]) for row in rows] == screen.effects["effect_hz"].tolist()
    assert pd.read_csv(folder / "conditions.csv")["spikes"].tolist() == screen.conditions["spikes"].tolist()
    trials = pd.read_parquet(folder / "trials.parquet")
    assert trials["spikes"][trials["condition"] == 4].tolist() == screen.trials(4)["spikes"].tolist()
    page = (folder / "report.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and screen.digest in page
    assert (folder / "effects.png").read_bytes().startswith(b"\x89PNG")


def test_memory_does_not_grow_with_the_number_of_conditions(on_relay, tmp_path):
    """The simulator is left out, so that many conditions are quick. Their records take 10 and 80 MB."""

    def nothing(cns, stimuli, duration_ms, silencings, readouts, *, trials, **_):
        totals = np.ones((len(silencings), trials), np.int64)
        return Tally(np.ones((*totals.shape, len(readouts)), np.int64), None, totals, totals, "cpu")

    def peak(levels):
        keys = {"action": "silence", "candidates": "type=*", "gains": np.arange(levels) / 10}
        tracemalloc.start()
        with mock.patch("bitforbit.brain.experiments.batched_silencing.tally", nothing):
            brain.screen(on_relay(trials=1000, screen=keys), tmp_path / str(levels), device="cpu")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(256) < 1.2 * peak(32)
    assert (tmp_path / "256" / "conditions.bin").stat().st_size > 80e6
