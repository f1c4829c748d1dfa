import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from package.released.samples import unpacked

from bitforbit import Error, brain
from bitforbit.brain._simulate import run_request
from bitforbit.brain.connectome import synthetic
from bitforbit.brain.results import tables
from bitforbit.core import manifest

pytestmark = pytest.mark.usefixtures("no_report")
DEVICES = ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def folder(run, tmp_path):
    return run.save(tmp_path / "run")


def replay(folder, **options):
    return brain.replay(folder, device="reference", **options)


def edit_manifest(folder, edit):
    fields = json.loads((folder / "manifest.json").read_text())
    edit(fields)
    (folder / "manifest.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_repeats_on_every_device(run, folder, device):
    result = brain.replay(folder, device=device)
    assert (result.differences, result.identical, bool(result)) == ((), True, True)
    assert result.run.device.startswith(device)
    assert result.run.digests == result.saved_digests == run.digests


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_in_format_1_still_repeats(tmp_path, device):
    """The archive holds the `run` fixture as release 0.1.0 saved it. Never write it again."""
    unpacked("run-1", tmp_path)
    result = brain.replay(tmp_path, device=device)
    assert result.differences == ()
    assert set(result.saved_digests) == {"spikes", "counts", "traces", "state"}


@pytest.mark.parametrize(
    "options",
    [
        {"record": "counts"},
        {"record": []},
        {"record": [720575940600000001], "trials": 3},
        {"stimuli": [], "traces": []},
        {"all_cells": True, "duration_ms": 0.1},
    ],
)
@pytest.mark.slow
def test_odd_runs_repeat(simulate, tmp_path, options):
    assert brain.replay(simulate(**options).save(tmp_path / "run"), device="cpu").differences == ()


def test_a_run_that_would_now_be_rejected_still_repeats(cns, tmp_path):
    """It has a stimulus after its end, and unstable time constants that end in NaN."""
    stimuli = [brain.Poisson(cns.ids[:8], 200), brain.Poisson(cns.ids[:1], 5, start_ms=90)]
    request = brain.Request.checked(
        stimuli, 40, "malecns", {"tau_synapse_ms": 0.001}, final_state=True, stored=True
    )
    run = run_request(cns, request, device="reference")
    assert run.final_state.v_mv.isna().any()
    assert brain.replay(run.save(tmp_path / "run"), device="cpu").differences == ()


def test_ignition_is_saved_and_compared(simulate, tmp_path):
    run = simulate(parameters={"synapse_mv": 1}, trials=2, device="cpu")
    folder = run.save(tmp_path / "run")
    saved = manifest.read(folder, "run", 2).body["ignition"]
    assert saved["ignited"] == replay(folder).run.ignited.tolist() == [True, True]
    edit_manifest(folder, lambda fields: fields["body"]["ignition"].update(late_spikes=[0, 0]))
    assert [difference.what for difference in brain.replay(folder).differences] == ["ignition"]


@pytest.fixture
def released(tmp_path):
    """Synthetic tables in FlyWire's layout, with blank transmitters and photoreceptors, and the run and
    checkpoint that release 0.1.0 made straight from them under its defaults. Never write it again."""
    shutil.unpack_archive(Path(__file__).with_name("synthetic-codex-0.1.0.zip"), tmp_path)
    return tmp_path


def test_a_released_run_on_flywire_tables_keeps_its_model_and_transmitters(released):
    today = brain.load(released / "tables")
    results = [
        brain.replay(released / "run", connectome=given) for given in (None, released / "tables", today)
    ]
    for result in results:
        assert result.differences == ()
        assert (result.run.request.model, result.run.connectome.transmitters) == ("malecns", "labelled")
        assert result.run.ignited.shape == (2,)
    assert today.model == "shiu"
    assert today.digest != results[0].run.connectome.digest


def test_a_released_checkpoint_names_the_option_that_gives_its_wiring(released):
    with pytest.raises(Error, match='Load it with transmitters="labelled"'):
        brain.Simulation.resume(brain.load(released / "tables"), released / "checkpoint")
    labelled = brain.load(released / "tables", transmitters="labelled")
    resumed = brain.Simulation.resume(labelled, released / "checkpoint")
    spikes = pd.read_parquet(released / "run" / "spikes.parquet").query("trial == 0 and step >= 200")
    assert resumed.model == "malecns"
    assert resumed.step(200).tolist() == [(spikes["id"] == cell).sum() for cell in labelled.ids]


def test_a_synthetic_brain_is_generated_again(simulate, tmp_path):
    folder = simulate(synthetic.synthetic(2000, 9000, seed=3), duration_ms=10).save(tmp_path / "run")
    assert not (folder / "connectome").exists()
    assert replay(folder)


@pytest.mark.parametrize("block_rows", [50, tables.BLOCK_ROWS])
@pytest.mark.parametrize("row", [0, 50, 123, -1])
@pytest.mark.slow
def test_a_lost_spike_is_located_even_if_the_files_hash_is_right(run, folder, monkeypatch, row, block_rows):
    monkeypatch.setattr(tables, "BLOCK_ROWS", block_rows)
    run.spikes.drop(run.spikes.index[row]).to_parquet(folder / "spikes.parquet", index=False)
    manifest.write(folder, "run", 2, manifest.read(folder, "run", 2).body)
    (found,) = replay(folder).differences
    assert [found.trial, found.step, found.id] == [
        run.spikes[name].iloc[row] for name in ("trial", "step", "id")
    ]
    assert "only the repeat has this spike" in found.message


def test_an_added_spike_is_located(run, folder):
    added = pd.DataFrame({"trial": [1], "step": [400], "id": [5], "time_ms": [40.0]})
    pd.concat([run.spikes, added]).to_parquet(folder / "spikes.parquet", index=False)
    changed, found = replay(folder).differences
    assert changed.what == "spikes.parquet"
    assert "trial 1, step 400 (40 ms), cell 5: only the saved run has" in found.message


@pytest.mark.parametrize(("name", "column"), [("traces", "v_mv"), ("state", "g_mv")])
def test_one_bit_of_a_voltage_is_located(folder, name, column):
    frame = pd.read_parquet(folder / f"{name}.parquet")
    frame.loc[45, column] = np.nextafter(frame[column][45], np.float32(np.inf))
    frame.to_parquet(folder / f"{name}.parquet")
    found = replay(folder).differences[-1]
    assert (found.what, found.trial, found.id) == (name, frame["trial"][45], frame["id"][45])
    assert f"{column} is" in found.message


@pytest.mark.parametrize("name", ["spikes.parquet", "counts.parquet", "group_rates.csv"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99])])
@pytest.mark.slow
def test_a_damaged_table_does_not_pass(folder, name, damage):
    damage(folder / name)
    result = replay(folder)
    assert not result
    assert result.differences[0].what == name


def test_a_table_of_other_types_does_not_pass(run, folder):
    run.spikes.astype(float).to_parquet(folder / "spikes.parquet")
    assert "is damaged" in replay(folder).differences[-1].message


@pytest.mark.parametrize(
    "edit",
    [
        lambda fields: fields["body"]["request"].update(seed=1),
        lambda fields: fields["body"]["digests"].update(spikes="0" * 64),
        lambda fields: fields["body"]["digests"].clear(),
    ],
)
@pytest.mark.slow
def test_an_edited_manifest_is_told_from_a_faulty_device(folder, edit):
    edit_manifest(folder, edit)
    assert [difference.what for difference in replay(folder).differences][:2] == ["manifest.json", "spikes"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields.update(format_version=3), "Upgrade"),
        (lambda fields: fields.update(kind="connectome"), "not a run"),
        (lambda fields: fields["body"].pop("request"), "malformed"),
        (lambda fields: fields["body"]["request"].update(stimuli=[3]), "malformed"),
        (lambda fields: fields["body"]["request"].update(traces={"array": "other"}), "malformed"),
        (lambda fields: fields["body"]["request"].update(trials=-1), "trials is -1"),
        (lambda fields: fields["body"]["request"].update(trials=10**9), "trials of 400 steps are too many"),
        (lambda fields: fields["body"]["connectome"].update(relative_path=3), "malformed"),
        (lambda fields: fields["files"]["inputs.npz"].update(sha256="0"), "inputs.npz has changed"),
    ],
)
def test_a_run_that_cannot_be_repeated_is_an_error(folder, edit, message):
    edit_manifest(folder, edit)
    with pytest.raises(Error, match=message):
        replay(folder)


def test_a_moved_connectome_can_be_named(simulate, cns, wiring, tmp_path):
    folder = simulate(brain.load(wiring)).save(tmp_path / "run")
    moved = wiring.rename(tmp_path / "moved")
    with pytest.raises(Error, match=r"does not exist.*--connectome"):
        replay(folder)
    assert replay(folder, connectome=moved)
    assert replay(folder, connectome=cns)


def test_a_run_and_its_connectome_can_move_together(simulate, wiring, tmp_path):
    simulate(brain.load(wiring)).save(wiring.parent / "runs" / "one")
    assert replay(wiring.parent.rename(tmp_path / "laptop") / "runs" / "one")


def test_changed_wiring_is_reported_as_such_and_changed_names_are_not(simulate, frames, wiring, tmp_path):
    folder = simulate(brain.load(wiring)).save(tmp_path / "run")
    frames[0].assign(type="renamed").to_csv(wiring / "neurons.csv", index=False)
    assert replay(folder)
    frames[1][1:].to_csv(wiring / "edges.csv", index=False)
    with pytest.raises(Error, match=r"has changed since the run.*edges\.csv"):
        replay(folder)
