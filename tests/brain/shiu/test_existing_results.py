"""`run_exp` under a name that already has a file, and when its file cannot be written."""

import hashlib
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow.parquet as pq
import pytest
from brain.shiu.experiments import FILES, IDS, SHORT, record_of, run, spikes_in, write_edges

from bitforbit import Error
from bitforbit.brain.shiu import _run_exp, default_params, get_rate, load_exps, ms, run_exp

pytestmark = pytest.mark.usefixtures("synthetic_files")

GROUPS = {"neu_exc2": IDS[6:9], "neu_slnc": IDS[9:12]}


def test_replicates_differ_and_each_repeats():
    def digests(folder):
        paths = [run_exp(f"rep{i}", IDS[:6], folder, *FILES, SHORT, device="cpu") for i in range(3)]
        return [record_of(path)["digest"] for path in paths]

    assert len(set(digests("here"))) == 3 and digests("there") == digests("elsewhere")
    seed = int.from_bytes(hashlib.sha256(b"rep0").digest()[:6], "little")
    assert spikes_in(run(seed=seed)).equals(spikes_in("here/rep0.parquet"))


@pytest.mark.parametrize(
    "same",
    [
        {"device": "reference", "n_proc": 1},
        {"cells": IDS[5::-1], "neu_slnc": IDS[9:12] * 2},
        {"params": default_params | {"t_run": 30 * ms, "n_run": 2}},
        {"path_comp": ".", "path_con": None},
    ],
)
def test_the_same_experiment_is_kept_and_not_simulated(same):
    before = run(**GROUPS).read_bytes()
    with (
        mock.patch.object(_run_exp, "simulate", side_effect=AssertionError),
        pytest.warns(UserWarning, match=r"a\.parquet exists and is kept: it has these settings") as caught,
    ):
        assert run(**GROUPS | same).read_bytes() == before
    assert caught[0].filename == run.__code__.co_filename


def test_a_rate_that_drives_no_cell_is_no_difference():
    run()
    with pytest.warns(UserWarning, match="is kept"):
        run(params=SHORT | {"r_poi2": 200})


@pytest.mark.parametrize("key", [key for key in default_params if not key.startswith("eq")])
def test_every_other_parameter_is_named(key):
    before = run(**GROUPS).read_bytes()
    with pytest.raises(Error, match=rf"other settings: {key}\b[^;]* was [^;]* and is [^;]*force_overwrite"):
        run(**GROUPS, params=SHORT | {key: 2 * (default_params | SHORT)[key] or 10})
    assert Path("results/a.parquet").read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"cells": IDS[:5]}, f"neu_exc had 6 ids and has 5, which differ in {IDS[5]}"),
        ({"cells": [*IDS[:6], IDS[0]]}, "neu_exc had 6 ids and has 7"),
        ({"neu_exc2": IDS[7:10]}, "neu_exc2 had 3 ids and has 3"),
        ({"neu_slnc": []}, "neu_slnc had 3 ids and has 0"),
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"seed": None}, "seed was 0 and is"),
    ],
)
def test_other_cells_or_another_seed_are_named_unless_forced(changes, difference):
    before = run(**GROUPS).read_bytes()
    with pytest.raises(Error, match=difference):
        run(**GROUPS | changes)
    assert run(**GROUPS | changes, force_overwrite=True).read_bytes() != before


def test_other_wiring_in_the_same_files_is_named():
    run()
    write_edges(seed=3)
    with pytest.raises(Error, match="the connectome had other cells, edges or signs"):
        run()


@pytest.mark.parametrize("rows", [slice(None), slice(0)])
def test_the_original_programs_file_is_kept(rows):
    path = run()
    pd.DataFrame(pd.read_parquet(path)[rows].to_dict("list")).to_parquet(path, compression="brotli")
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="is kept: it records no settings"):
        assert run(seed=5).read_bytes() == before


def test_a_file_from_when_the_default_seed_was_0_is_kept_by_the_same_call():
    path = run()
    record = {key: value for key, value in record_of(path).items() if key != "exp_name"}
    pq.write_table(pq.read_table(path).replace_schema_metadata({"bitforbit": json.dumps(record)}), path)
    with pytest.warns(UserWarning, match="former default seed 0"):
        assert not get_rate(load_exps(run(seed=None)), 0.03, 2)[0].empty
    with pytest.raises(Error, match=r"settings: r_poi was 150\.0 and is 100\.0\."):
        run(seed=None, params=SHORT | {"r_poi": 100})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:4] + bytes(200) + data[204:],
        lambda data: Path(FILES[1]).read_bytes(),
    ],
)
def test_an_empty_cut_or_foreign_file_is_no_result(spoil):
    path = run()
    whole = path.read_bytes()
    path.write_bytes(spoil(whole))
    with pytest.raises(Error, match=r"a\.parquet (is no Parquet file of spikes|needs one column)"):
        run()
    assert path.read_bytes() == spoil(whole)
    assert run(force_overwrite=True).read_bytes() == whole


def saved_elsewhere(caught):
    return Path(re.search(r"This run's result is saved as (.*)\.$", str(caught.value))[1])


def test_a_result_that_another_job_forestalls_is_saved_beside_that_jobs():
    ours, theirs = run("ours").read_bytes(), run("theirs", seed=1).read_bytes()

    def another_job(name, data):
        return lambda *_: Path(f"results/{name}.parquet").write_bytes(data)

    with pytest.raises(Error, match="written by another job") as caught:
        run(progress=another_job("a", theirs))
    assert Path("results/a.parquet").read_bytes() == theirs
    assert saved_elsewhere(caught).parent == Path("results")
    assert spikes_in(saved_elsewhere(caught)).equals(spikes_in("results/ours.parquet"))
    assert run("b", progress=another_job("b", ours)).read_bytes() == ours


@pytest.mark.parametrize("full", [["results"], ["results", "."]])
def test_on_a_full_disk_the_old_result_stays_and_the_new_one_goes_where_there_is_room(full, monkeypatch):
    before, write_bytes = run().read_bytes(), Path.write_bytes
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").absolute()))

    def write_or_fail(path, data):
        if any(path.parent.samefile(folder) for folder in full):
            write_bytes(path, data[:10])
            raise OSError(28, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_or_fail)
    with pytest.raises(Error, match="No space left") as caught:
        run(seed=1, force_overwrite=True)
    assert {path.name: path.read_bytes() for path in Path("results").iterdir()} == {"a.parquet": before}
    assert record_of(saved_elsewhere(caught))["seed"] == 1


def test_an_interrupted_write_leaves_the_old_result_and_nothing_to_skip():
    before = run().read_bytes()
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt):
        for name in "ab":
            with pytest.raises(KeyboardInterrupt):
                run(name, seed=1, force_overwrite=True)
    assert {path.name: path.read_bytes() for path in Path("results").iterdir()} == {"a.parquet": before}
