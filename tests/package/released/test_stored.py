"""What users have stored opens in every later release. Each engine's own tests check the contents."""

import json
import re
from pathlib import Path

import pytest
from package.released.samples import READERS, STORED, unpacked
from support.mishaps import assert_verify_covers_every_file

import bitforbit
from bitforbit import Error, audit, brain
from bitforbit.cli.main import main
from bitforbit.core import manifest

SAMPLES = sorted(path.stem for path in STORED.iterdir())


def test_every_version_of_every_kind_has_a_sample():
    source = "".join(path.read_text("utf-8") for path in Path(bitforbit.__file__).parent.rglob("*.py"))
    declared = re.findall(r'^FORMAT = \w*Format\("(.*)", (\d+)\b', source, re.MULTILINE)
    wanted = [f"{kind.replace(' ', '-')}-{n + 1}" for kind, newest in declared for n in range(int(newest))]
    assert set(wanted) == {name.partition(".")[0] for name in SAMPLES}
    resumable = source.count("(ResumableFormat[")  # These share one writer.
    assert source.count("FORMAT.writing(") + resumable >= len(declared)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_verifies_and_opens(name, tmp_path):
    assert audit.verify(unpacked(name, tmp_path)).verdicts["files"].status == "pass"
    assert READERS.get(name.rpartition("-")[0], Path)(tmp_path) is not None


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_verify_covers_every_file_of_a_sample(name, tmp_path):
    assert_verify_covers_every_file(unpacked(name, tmp_path))


def test_verify_finds_changed_settings_in_a_manifest_without_a_checksum(tmp_path):
    path = unpacked("run-1", tmp_path) / manifest.NAME
    path.write_text(re.sub(r'"seed": (\d)', r'"seed": 9\1', path.read_text()))
    assert main(["verify", str(tmp_path)]) == 1


def test_the_stored_connectome_is_what_its_seed_still_gives(tmp_path):
    stored, made = brain.load(unpacked("connectome-1", tmp_path)), brain.synthetic(200, 1500)
    assert stored.digest == made.digest
    assert stored.neurons.equals(made.neurons.drop(columns=["soma_x", "soma_y", "soma_z"]))


@pytest.mark.parametrize("kind", READERS)
def test_a_later_format_raises_a_clear_error(kind, tmp_path):
    path = unpacked(f"{kind}-1", tmp_path) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 999}))
    with pytest.raises(Error, match=r"format 999.*Upgrade bitforbit"):
        READERS[kind](tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "old", "new"),
    [
        ("screen", "design.json", r'"shuffles": 1', '"shuffles": null'),
        ("screen", "design.json", r"0\.9", '"high"'),
        ("connectome", "about.json", r'"dropped_edges": 0', '"dropped_edges": 1e999'),
    ],
)
def test_nonsense_under_a_matching_hash_is_refused(name, file, old, new, tmp_path):
    path, body = unpacked(f"{name}-1", tmp_path) / file, manifest.read(tmp_path, name, 1).body
    path.write_text(re.sub(old, new, path.read_text()))
    manifest.write(tmp_path, name, 1, body)
    with pytest.raises(Error, match="damaged"):
        READERS[name](tmp_path)
