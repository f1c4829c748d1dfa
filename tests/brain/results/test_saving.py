import csv
import hashlib
import json
from dataclasses import fields

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from bitforbit import Error, brain
from bitforbit.brain.results import format, report, tables

pytestmark = pytest.mark.usefixtures("no_report")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("block_rows", [97, tables.BLOCK_ROWS])
def test_the_tables_hold_what_the_run_holds(run, tmp_path, monkeypatch, block_rows):
    monkeypatch.setattr(tables, "BLOCK_ROWS", block_rows)
    folder = run.save(tmp_path / "new" / "run")
    frames = {"spikes": run.spikes, "counts": run.counts, "traces": run.traces, "state": run.final_state}
    assert len(run.spikes) > 200
    for name, frame in frames.items():
        pd.testing.assert_frame_equal(pd.read_parquet(folder / f"{name}.parquet"), frame, check_exact=True)
    assert pq.read_metadata(folder / "spikes.parquet").num_row_groups == -(-len(run.spikes) // block_rows)
    rates = pd.read_parquet(folder / "cell_rates.parquet").set_index("id")["rate_hz"]
    assert rates.to_dict() == pytest.approx((run.spikes["id"].value_counts() / 0.08).to_dict())


def test_the_manifest_names_inputs_and_results(simulate, wiring, tmp_path):
    folder = simulate(brain.load(wiring), seed=5).save(tmp_path / "run")
    body = json.loads((folder / "manifest.json").read_text())["body"]
    rows = pd.read_parquet(folder / "spikes.parquet")[["trial", "step", "id"]].to_numpy("<i8")
    assert body["digests"]["spikes"] == hashlib.sha256(rows.tobytes()).hexdigest()
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in wiring.iterdir()}
    assert body["connectome"]["source"]["files"] == hashes
    assert (body["request"]["seed"], body["request"]["parameters"]["delay_ms"]) == (5, 1.8)
    assert (body["summary"]["device"], body["versions"]["numpy"]) == ("reference", np.__version__)
    assert not (folder / "connectome").exists()


def test_every_field_of_the_request_comes_back_exactly(run, tmp_path):
    back = format.read(run.save(tmp_path / "run")).request
    for one, other in [(run.request, back), *zip(run.request.stimuli, back.stimuli, strict=True)]:
        assert type(one) is type(other)
        for name in {field.name for field in fields(one)} - {"stimuli"}:
            assert np.array_equal(getattr(one, name), getattr(other, name)), name


def test_spikes_are_streamed_from_the_spill_file(simulate, tmp_path, tune):
    expected = simulate().spikes
    tune(memory_bytes=0)
    run = simulate()
    pd.testing.assert_frame_equal(pd.read_parquet(run.save(tmp_path / "run") / "spikes.parquet"), expected)
    assert "spikes" not in vars(run)


def test_a_run_without_spikes_has_empty_tables_and_one_of_counts_has_no_spikes(simulate, tmp_path):
    quiet = pd.read_parquet(simulate(stimuli=[]).save(tmp_path / "quiet") / "spikes.parquet")
    assert (list(quiet), len(quiet), quiet["id"].dtype) == (["trial", "step", "id", "time_ms"], 0, np.int64)
    assert not (simulate(record="counts").save(tmp_path / "counts") / "spikes.parquet").exists()


def test_a_name_cannot_become_a_formula(simulate, frames, tmp_path):
    cns = brain.Connectome.from_frames(frames[0].assign(type="=1+1"), frames[1])
    with (simulate(cns).save(tmp_path / "run") / "group_rates.csv").open(encoding="utf-8-sig") as file:
        assert [row["value"] for row in csv.DictReader(file) if row["annotation"] == "type"] == ["'=1+1"]


def test_an_earlier_run_is_replaced_only_when_asked(run, simulate, tmp_path):
    folder = run.save(tmp_path / "run")
    before = contents(tmp_path)
    with pytest.raises(Error, match="--overwrite"):
        simulate().save(folder)
    assert contents(tmp_path) == before
    simulate().save(folder, overwrite=True)
    assert not (folder / "traces.parquet").exists()
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    "case", ["file", "folder", "connectome", "notes", "nested notes", "below a file", "cwd"]
)
def test_overwrite_destroys_nothing_else(run, tmp_path, monkeypatch, case):
    target = tmp_path / "target"
    if case in ("file", "below a file"):
        target.write_text("mine")
        target = target if case == "file" else target / "run"
    elif case == "connectome":
        run.connectome.save(target)
    elif case == "cwd":
        monkeypatch.chdir(run.save(target))
    else:
        target.mkdir() if case == "folder" else run.save(target)
        (target / ("connectome" if case == "nested notes" else "") / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(Error, match=r"another place|new folder"):
        run.save(target, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("failure", "seen"), [(OSError(28, "No space"), Error), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_save_leaves_the_earlier_run(run, tmp_path, monkeypatch, failure, seen):
    folder = run.save(tmp_path / "run")
    before = contents(tmp_path)

    def fail(*_):
        raise failure

    monkeypatch.setattr(report, "page", fail)
    with pytest.raises(seen):
        run.save(folder, overwrite=True)
    assert contents(tmp_path) == before


def test_a_folder_that_appears_while_saving_is_left_alone(run, tmp_path):
    def arrive(*_):
        (tmp_path / "run").mkdir(exist_ok=True)
        (tmp_path / "run" / "notes.txt").write_text("mine")

    with pytest.raises(Error, match="not a saved run"):
        run.save(tmp_path / "run", overwrite=True, progress=arrive)
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine"


def test_overwriting_the_run_that_holds_the_connectome_keeps_it(run, simulate, tmp_path):
    folder = run.save(tmp_path / "run")
    simulate(brain.load(folder / "connectome")).save(folder, overwrite=True)
    assert brain.replay(folder, device="reference")


@pytest.mark.parametrize("path", ["", None, 3, "a\0b"])
def test_what_is_no_path_is_an_error(run, path):
    with pytest.raises(Error, match="not a path"):
        run.save(path)


def test_editing_a_table_changes_neither_the_digests_nor_the_saved_run(simulate, cns, tmp_path):
    run = simulate(traces=cns.ids[:2], final_state=True)
    for frame in run.spikes, run.counts, run.traces, run.final_state:
        frame.iloc[:, -1] = 0
        frame["mine"] = 1
    assert run.digests == simulate(traces=cns.ids[:2], final_state=True).digests
    assert brain.replay(run.save(tmp_path / "run"), device="reference").identical


@pytest.mark.parametrize("argument", ["duration_ms", "trials", "seed"])
@pytest.mark.parametrize("digits", [400, 5000])
def test_a_number_that_no_float_holds_is_refused(simulate, argument, digits):
    with pytest.raises(Error, match=f"{argument} is huge"):
        simulate(**{argument: 10**digits})
