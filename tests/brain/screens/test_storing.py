import csv
import json
import multiprocessing
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from package.released.samples import unpacked

from bitforbit import Error, brain
from bitforbit.brain.screens import records, storage
from bitforbit.core import manifest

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
    before = {path.name: path.read_bytes() for path in stored.iterdir()}
    with pytest.raises(Error, match=f"What differs: [^.]*{part}"):
        brain.screen(taste.changed(**keys), stored, device="cpu")
    assert {path.name: path.read_bytes() for path in stored.iterdir()} == before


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


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("overwrite_again", [True, False])
def test_the_old_screen_stays_until_its_replacement_is_whole(taste, stored, tmp_path, overwrite_again):
    def interrupt(label, done, total):
        if label == "Screening" and done >= 10:
            raise KeyboardInterrupt

    before, other = contents(stored), taste.changed(seed=6)
    for experiment in taste.changed(seed=7), other:
        with pytest.raises(KeyboardInterrupt):
            brain.screen(experiment, stored, overwrite=True, device="cpu", batch=5, progress=interrupt)
    assert contents(stored) == before and brain.screen(taste, stored, device="cpu").computed == 0
    resumed = brain.screen(other, stored, overwrite=overwrite_again, device="cpu")
    assert (resumed.computed, resumed.path) == (15, stored)
    assert brain.Screen.load(stored).digest == resumed.digest == brain.screen(other, device="cpu").digest
    assert list(tmp_path.iterdir()) == [stored]


def test_a_screen_that_was_replaced_while_it_ran_is_saved_beside_its_folder(taste, taste_digest, tmp_path):
    def replace(label, done, total):
        if label == "Screening" and done == 5:
            brain.screen(taste.changed(seed=6), tmp_path / "s", overwrite=True, device="cpu")

    with pytest.warns(UserWarning, match="saved in .*s-.* instead"):
        screen = brain.screen(taste, tmp_path / "s", device="cpu", batch=5, progress=replace)
    assert brain.Screen.load(screen.path).digest == taste_digest != brain.Screen.load(tmp_path / "s").digest


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks_read_the_same_trials(taste, stored):
    for screen in brain.Screen.load(stored), brain.screen(taste, device="cpu"):
        expected = [screen.trials(number) for number in range(25)]

        def reads_right(screen=screen, expected=expected):
            assert all(screen.trials(number).equals(expected[number]) for number in range(25))

        with ThreadPoolExecutor(4) as threads:
            assert not any(future.exception() for future in [threads.submit(reads_right) for _ in range(4)])
        if hasattr(os, "fork"):
            children = [multiprocessing.get_context("fork").Process(target=reads_right) for _ in range(3)]
            for step in "start", "join":
                for child in children:
                    getattr(child, step)()
            assert [child.exitcode for child in children] == [0, 0, 0]


@pytest.mark.parametrize("version", [1, 2])
def test_verify_covers_every_file(tmp_path, version):
    unpacked(f"screen-{version}", tmp_path)
    if version == 1:  # As that release left it: with tables, and no hashes of them.
        listing = (tmp_path / "manifest.json").read_bytes()
        brain.Screen.load(tmp_path).save()
        (tmp_path / "manifest.json").write_bytes(listing)

    def check():
        manifest.verify(tmp_path, storage.FORMAT.read(tmp_path))
        storage.FORMAT.verify(tmp_path)

    check()
    assert contents(tmp_path).keys() >= {*storage.DERIVED, "conditions.bin"}
    for name, whole in contents(tmp_path).items():
        for damaged in b"", whole[: len(whole) // 2], None:
            (tmp_path / name).unlink() if damaged is None else (tmp_path / name).write_bytes(damaged)
            with pytest.raises(Error):
                check()
        (tmp_path / name).write_bytes(whole)
    effects = pd.read_csv(tmp_path / "effects.csv")
    effects.assign(effect_hz=effects["effect_hz"] + 1).to_csv(tmp_path / "effects.csv", index=False)
    with pytest.raises(Error, match=r"effects\.csv"):
        check()


def test_a_table_that_the_user_edited_is_not_written_over(taste, tmp_path):
    table = unpacked("screen-2", tmp_path / "s") / "effects.csv"
    table.write_text("my notes")
    with pytest.raises(Error, match=r"effects\.csv has changed"):
        brain.Screen.load(tmp_path / "s").save()
    with pytest.raises(Error, match=r"effects\.csv has changed"):
        brain.screen(taste, tmp_path / "s", overwrite=True, device="cpu")
    assert table.read_text() == "my notes"


@pytest.mark.slow
def test_the_report_and_tables_hold_no_folders(relay, tmp_path):
    home = tmp_path / "Ada Lovelace"
    relay.save(home / "wiring")
    files = [str(folder / "motor.txt") for folder in (home, tmp_path)]
    for file in files:
        Path(file).write_text("7\n8\n")
    keys = f"connectome = '{home / 'wiring'}'\nreadouts = {json.dumps(files)}\nduration_ms = 10\n"
    keys += f"screen = {{ action = 'activate', candidates = '{files[0]}', by = 'entry', rates_hz = 500 }}"
    (home / "e.toml").write_text(keys)
    folder = brain.screen(home / "e.toml", device="cpu").save(home / "s")
    for name in "report.html", "effects.csv", "conditions.csv":
        text = (folder / name).read_text("utf-8")
        assert "motor.txt" in text and "Lovelace" not in text and tmp_path.name not in text
    assert set(pd.read_parquet(folder / "trials.parquet")["readout"]) == {"motor.txt #1", "motor.txt #2"}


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
@pytest.mark.slow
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


@pytest.mark.slow
def test_format_1_is_copied_and_reported_without_claiming_what_it_did_not_test(tmp_path):
    copy = brain.Screen.load(brain.Screen.load(unpacked("screen-1", tmp_path / "a")).save(tmp_path / "b"))
    assert copy.digest == DIGEST_1 and copy.summary()["mute_candidates"] is None
    assert all(
        copy.agrees(number, copy.run(number, device="cpu")) for number in range(0, copy.n_conditions, 3)
    )


def test_format_2_is_read_and_reproduced(tmp_path):
    """The folder was written when the format was new. Never write it again."""
    screen = brain.Screen.load(unpacked("screen-2", tmp_path))
    assert screen.summary()["mute_candidates"] == 1 and screen.ignited[:2] == (0, screen.n_conditions)
    assert brain.screen(tmp_path / "experiment.toml", device="cpu").digest == screen.digest


def test_a_later_format_and_an_edited_design_are_refused(stored):
    design = (stored / "design.json").read_text()
    (stored / "design.json").write_text(design.replace('"seed": 5', '"seed": 6'))
    with pytest.raises(Error, match=r"design\.json has changed"):
        brain.Screen.load(stored)
    fields = json.loads((stored / "manifest.json").read_text())
    (stored / "manifest.json").write_text(json.dumps(fields | {"format_version": 999}))
    with pytest.raises(Error, match="Upgrade bitforbit"):
        brain.Screen.load(stored)


@pytest.mark.slow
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


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_conditions(on_relay, tmp_path):
    """The simulator is left out, so that many conditions are quick. Their records take 10 and 80 MB."""

    def nothing(simulator, series, readouts, **_):
        totals = np.ones((sum(len(each.ids) for each in series), series[0].request.trials), np.int64)
        return SimpleNamespace(counts=totals[..., None], spikes=totals, active=totals, late_spikes=0 * totals)

    def peak(levels):
        keys = {"action": "silence", "candidates": "type=*", "gains": np.arange(levels) / 10}
        tracemalloc.start()
        with mock.patch("bitforbit.brain.screens.worker.tally_series", nothing):
            brain.screen(on_relay(trials=1000, screen=keys), tmp_path / str(levels), device="cpu")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)  # The first screen of a process also pays for imports.
    assert peak(256) < 1.2 * peak(32)
    assert (tmp_path / "256" / "conditions.bin").stat().st_size > 80e6


def test_editing_the_effects_does_not_change_what_is_saved(on_relay, tmp_path):
    screen = brain.screen(on_relay(screen={"action": "silence", "candidates": [3, 5, 6]}), device="cpu")
    expected, summary = screen.effects["effect_hz"].tolist(), screen.summary()
    screen.effects.loc[:, "effect_hz"] *= 100
    screen.effects["significant"] = True
    assert screen.effects["significant"].all() and screen.summary() == summary
    saved = pd.read_csv(screen.save(tmp_path / "screen") / "effects.csv")
    assert saved["effect_hz"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["effects.csv", "conditions.csv"])
@pytest.mark.parametrize("edit", [lambda table: table.assign(mine="look again"), lambda table: table[::-1]])
def test_an_edited_table_of_format_1_is_not_written_over(tmp_path, name, edit):
    screen = brain.Screen.load(folder := unpacked("screen-1", tmp_path))
    table = screen.effects if name == "effects.csv" else screen.conditions
    table.to_csv(folder / name, index=False)
    storage.FORMAT.check_folder(folder, overwrite=True)
    edit(table).to_csv(folder / name, index=False)
    before = (folder / name).read_bytes()
    for write in screen.save, lambda: brain.screen(folder / "experiment.toml", folder, overwrite=True):
        with pytest.raises(Error, match=f"{name} has changed"):
            write()
    assert (folder / name).read_bytes() == before


def test_a_candidate_without_effect_may_be_mute_where_the_folder_does_not_say(on_relay):
    screen = brain.screen(on_relay(screen={"action": "silence", "candidates": [3, 6]}), device="cpu")
    old = replace(screen, design=replace(screen.design, mute_cells=np.full(2, np.nan)))
    assert old.effects["note"].str.startswith("perhaps mute").tolist() == [False, True]
