import json
import shutil

import pytest

from bitforbit import Error, brain
from bitforbit.cli.main import main

ARRAYS = ["ids.int64", "signs.int8", "row_starts.int64", "targets.int32", "counts.int32"]
FILES = [*ARRAYS, "annotations.parquet", "about.json"]


@pytest.fixture
def stored(folder):
    return brain.load(folder).save(folder.with_name("stored"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_opens_as_it_was_saved_even_when_moved_and_its_source_is_gone(folder, stored, check):
    original = brain.load(folder)
    shutil.rmtree(folder)
    check(cns := brain.load(stored.rename(stored.with_name("moved"))))
    assert cns.neurons.equals(original.neurons)
    assert (cns.digest, cns.source.format, cns.source.origin) == (original.digest, "stored", original.source)


def test_a_graph_without_edges_is_stored(neurons, tmp_path):
    cns = brain.load(brain.Connectome.from_frames(neurons).save(tmp_path))
    assert (cns.n_neurons, cns.n_edges) == (60, 0)


@pytest.mark.parametrize("file", FILES)
def test_a_flipped_bit_a_cut_and_a_missing_file_are_found(stored, file):
    data = bytearray((stored / file).read_bytes())
    data[len(data) // 8 * 4] ^= 1
    for damaged, cause in [(data, "has changed"), (data[:-1], "has .* bytes"), (None, "is missing")]:
        (stored / file).unlink() if damaged is None else (stored / file).write_bytes(damaged)
        with pytest.raises(Error, match=f"is damaged: {file} {cause}"):
            brain.load(stored)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda fields: fields["files"]["counts.int32"].update(sha256="0" * 64), "a hash .* has changed"),
        (lambda fields: fields.update(format_version=2), "Upgrade bitforbit"),
        (lambda fields: fields.update(kind="run"), "holds a stored run"),
    ],
)
def test_another_manifest_is_refused(stored, edit, cause):
    edit(fields := json.loads((stored / "manifest.json").read_text()))
    (stored / "manifest.json").write_text(json.dumps(fields))
    with pytest.raises(Error, match=cause):
        brain.load(stored)


def test_it_is_replaced_only_when_asked(stored, neurons):
    other, before = brain.Connectome.from_frames(neurons), contents(stored)
    with pytest.raises(Error, match="--overwrite"):
        other.save(stored)
    assert contents(stored) == before
    other.save(stored, overwrite=True)
    assert brain.load(stored).n_edges == 0


def test_nothing_else_is_ever_replaced(folder, stored):
    cns = brain.load(folder)
    (stored / "my notes.txt").write_text("keep")
    before = contents(folder), contents(stored)
    for place in (folder, folder / "edges.csv", stored):
        with pytest.raises(Error, match="another place"):
            cns.save(place, overwrite=True)
    assert (contents(folder), contents(stored)) == before


@pytest.mark.parametrize("option", [[], ["--out"]])
def test_import_then_info_print_the_totals_as_json(folder, edges, check, capsys, option):
    out = str(folder.with_name("new") / "deep")
    for arguments in (["import", str(folder), *option, out], ["info", out]):
        assert main(["brain", *arguments, "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        pairs = edges.drop_duplicates(["pre", "post"])
        assert (facts["edges"], facts["synapses"]) == (len(pairs), edges["weight"].sum())
        assert facts["self_loops"] == (pairs["pre"] == pairs["post"]).sum()
        assert (facts["mute_cells"], facts["transmitters"]["gaba"]) == (20, 10)
    check(brain.load(out))


def test_info_shows_progress_and_dropped_edges(folder, neurons, capsys):
    with (folder / "edges.csv").open("a") as file:
        file.write(f"{neurons['id'][0]},5,7\n")
    assert main(["brain", "info", str(folder)]) == 0
    out, err = capsys.readouterr()
    assert "Reading edges" in err
    assert "dropped 1 of 401 edges" in out


def test_a_refused_import_exits_with_2_and_changes_nothing(folder, stored, capsys):
    before = contents(stored)
    (folder / "edges.csv").write_text("pre,post,weight\n1,2,-3\n")
    for further, cause in [([], "--overwrite"), (["--overwrite"], "edges.csv, row 2")]:
        assert main(["brain", "import", str(folder), str(stored), *further]) == 2
        assert cause in capsys.readouterr().err
    assert contents(stored) == before
    assert {path.name for path in folder.parent.iterdir()} == {"tables", "stored"}
