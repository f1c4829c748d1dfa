"""Saved reports: their provenance, their page, and two of them side by side."""

import dataclasses
import importlib
import json
import operator
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from package.released.samples import unpacked
from support.faults import double, normal, twice

from bitforbit import Error, audit
from bitforbit.audit.results import file_names, storage

HOSTILE = "<script>alert(1)</script> $\\frac{$ \ud800"


@pytest.fixture(scope="module")
def report():
    candidates = {
        "good": twice,
        HOSTILE: lambda x: np.where(np.arange(x.size) < 4000, 2 * x, np.nan),
        "dead": lambda x: 1 / 0,
    }
    return audit.check(double, candidates, normal, steps=5)


@pytest.fixture
def saved(report, tmp_path):
    return report.save(tmp_path / "report")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A module of the user's, in a repository, that reads a file of data."""
    home = tmp_path / "project"
    home.mkdir()
    (home / "gain.txt").write_text("2")
    name = f"mine_{abs(hash(str(tmp_path)))}"
    (home / f"{name}.py").write_text(
        "from pathlib import Path\nGAIN = int(Path(__file__).with_name('gain.txt').read_text())\n"
        "def scale(x):\n    return GAIN * x\n"
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]:
        subprocess.run([*git, *command], cwd=home, check=True)
    monkeypatch.syspath_prepend(home)
    module = importlib.import_module(name)
    yield module
    del sys.modules[name]


@pytest.mark.slow
def test_a_saved_report_opens_whole(report, saved):
    loaded = audit.load(saved)
    assert loaded == audit.load(saved / "report.json") == audit.load(loaded.save(saved.with_name("again")))
    assert storage.document(loaded) == storage.document(report)
    assert (loaded["good"], loaded[HOSTILE], loaded.reference) == (
        report["good"],
        report[HOSTILE],
        report.reference,
    )
    assert list(loaded.seal.before.sources.values()) == list(report.seal.before.sources.values())
    body = json.loads((saved / "report.json").read_text())["report"]
    assert body["ok"] is False and body["results"]["good"]["ok"] is True


def test_format_1_still_opens_and_verifies(tmp_path):
    unpacked("report-1", tmp_path)
    old = audit.load(tmp_path)
    assert old["same"].ok and "values" in old["other"].findings[0] and old["same"].speedup.pairs == 20
    assert audit.verify(tmp_path).verdicts["report"].status == "pass"
    new = audit.check(double, {"same": twice}, lambda rng: (rng.integers(1000, size=100),), only=[])
    assert [pair.same_bits for pair in audit.compare(old, new).pairs] == [True, True, None]


def test_the_page_is_one_file_with_plots_and_names_stay_text(saved):
    page = (saved / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    assert (
        page.count("data:image/png") >= 3 and "http" not in page.replace("http-equiv", "").split("base64")[0]
    )


def test_nothing_is_overwritten_unasked(report, saved):
    with pytest.raises(Error, match="already holds a report"):
        report.save(saved)
    report.save(saved, overwrite=True)
    (saved / "notes.txt").write_text("mine")
    with pytest.raises(Error, match=r"notes\.txt"):
        report.save(saved, overwrite=True)


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_an_edit_fails_verification(saved, name):
    assert audit.verify(saved).ok
    path = saved / name
    path.write_bytes(path.read_bytes().replace(b"fail", b"pass"))
    assert not audit.verify(saved).ok


def test_a_damaged_manifest_fails_verification(saved):
    (saved / "manifest.json").write_text("{")
    assert audit.verify(saved).verdicts["files"].status == "fail"


def test_the_json_alone_survives_an_editor_but_not_an_edit(report, saved, tmp_path):
    fields, copy = json.loads((saved / "report.json").read_text()), tmp_path / "copy.json"
    copy.write_text(json.dumps(fields, sort_keys=True, indent=4).replace("\n", "\r\n"), "utf-16")
    assert audit.verify(copy).ok
    assert audit.load(copy).findings and sorted(audit.load(copy).findings) == sorted(report.findings)
    fields["report"]["results"]["good"]["speedup"]["low"] = 99
    copy.write_text(json.dumps(fields))
    assert not audit.verify(copy).ok


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "not an audit's report"),
        ('{"kind": "report", "format_version": 2, "report": {}}', "Upgrade"),
    ],
    ids=["empty", "deep", "list", "newer"],
)
def test_other_files_are_rejected(tmp_path, text, words):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(Error, match=words):
        audit.load(tmp_path / "x.json")


def test_provenance_covers_sources_data_and_commit_and_follows_a_move(project, tmp_path):
    home = Path(project.__file__).parent
    report = audit.check(project.scale, project.scale, operator.methodcaller("random", 9), only=[])
    head = subprocess.run(
        ["git", "rev-parse", "HEAD"], cwd=home, capture_output=True, text=True
    ).stdout.strip()
    assert {project.__file__, str(home / "gain.txt")} <= set(report.seal.before.sources)
    assert report.seal.before.commit == report.seal.after.commit == head
    saved = report.save(tmp_path / "report")
    assert {verdict.status for verdict in audit.verify(saved).verdicts.values()} == {"pass"}

    moved = home.rename(tmp_path / "moved")
    assert audit.verify(saved).verdicts["sources"].status == "inconclusive"
    assert audit.verify(saved, moved).verdicts["sources"].status == "pass"
    (moved / "gain.txt").write_text("3")
    assert "gain.txt" in audit.verify(saved, moved).findings[0]


def test_a_saved_report_holds_no_absolute_path_and_verifies_here_and_elsewhere(
    project, tmp_path, monkeypatch
):
    home = Path(project.__file__).parent
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={home}/dump")
    inputs = operator.methodcaller("random", 9)
    candidates = {"good": project.scale, "raises": operator.methodcaller("tofile", home / "a/b")}
    report = audit.check(project.scale, candidates, inputs, only=[], time_s=0)
    assert str(home) in report["raises"].findings[0]
    saved = report.save(tmp_path / "report")
    for file in saved.iterdir():
        assert not any(str(path) in file.read_text() for path in (tmp_path, Path(audit.__file__).parent))
    assert set(audit.load(saved).seal.after.sources) == {"gain.txt", Path(project.__file__).name}
    assert not audit.compare(report, saved).setting

    def statuses(root=None):
        verdicts = audit.verify(saved, root).verdicts
        return verdicts["sources"].status, verdicts["environment"].status

    assert statuses() == ("pass", "pass")
    monkeypatch.setenv("BITFORBIT_CACHE", str(tmp_path / "another machine"))
    assert statuses()[0] == "inconclusive" and statuses(home) == ("pass", "pass")
    monkeypatch.chdir(home)
    assert statuses() == ("pass", "pass")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clone/src").mkdir(parents=True)
    moved = home.rename(tmp_path / "clone/src/project")
    assert statuses("clone")[0] == "pass"
    shutil.copytree(moved, tmp_path / "clone/build/project")
    (moved / "gain.txt").write_text("3")
    assert (statuses("clone")[0], statuses("clone/src")[0]) == ("inconclusive", "fail")


@pytest.mark.parametrize(
    "names",
    [
        {"/srv/Jane Doe/check.py": "check.py"},
        {
            "/srv/net/main.py": "main.py",
            "/srv/net/a/cpu/k.py": "a/cpu/k.py",
            "short/kept.py": "short/kept.py",
        },
        {
            "/home/Jane Doe/k.py": "k.py",
            "/scratch/alice-1/k.py": "k.py (3)",
            "/opt/x/malice/k.py": "malice/k.py",
        },
        {"C:\\Users\\Jane\\net\\k.py": "net/k.py", "C:\\Users\\Alice\\data.npy": "data.npy"},
        {},
    ],
)
def test_short_names_are_unique_and_name_no_user(names, monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")
    assert file_names.short_names(names) == names


@pytest.mark.slow
@pytest.mark.parametrize("kind", [str, Path])
def test_one_data_file_is_hashed_beside_the_audited_files_own(tmp_path, kind):
    script, own, given = (tmp_path.resolve() / name for name in ("doubling.py", "own.txt", "given.txt"))
    script.write_text(
        "reference = candidate = lambda x: 2 * x\n"
        "inputs = lambda rng: (rng.random(8),)\n"
        f"options = {{'files': {str(own)!r}}}\n"
    )
    own.touch()
    given.touch()
    report = audit.check_files(script, files=kind(given), only=[], time_s=0)
    assert {str(script), str(own), str(given)} <= report.seal.before.sources.keys()


def test_a_source_edited_during_the_audit_fails_it(project):
    path = Path(project.__file__)

    def editing(x):
        path.write_text(path.read_text() + "# edited\n")
        return 2 * x

    report = audit.check(project.scale, editing, normal, only="timing")
    assert path.name in report.findings[0] and report["candidate"].rank is None


@pytest.mark.slow
def test_a_candidates_own_files_do_not_fail_it(tmp_path):
    (tmp_path / "tuning.txt").write_text("0")

    def tuning(x):
        subprocess.run(["touch", tmp_path / "scratch.o"], check=True)
        (tmp_path / "scratch.o").read_bytes(), (tmp_path / "scratch.o").unlink()
        (tmp_path / "tuning.txt").write_text((tmp_path / "tuning.txt").read_text() + "0")
        return 2 * x

    report = audit.check(double, tuning, normal, only=[])
    assert report.ok and report.verdicts["seal"].evidence["changed"] == [str(tmp_path / "tuning.txt")]


@pytest.mark.slow
def test_bytecode_that_is_kept_elsewhere_is_not_hashed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))
    script, helper = tmp_path.resolve() / "doubling.py", tmp_path.resolve() / "gain.py"
    helper.write_text("GAIN = 2\n")
    script.write_text(
        "import py_compile, sys\n"
        "def candidate(x):\n"
        f"    py_compile.compile({str(helper)!r})\n"
        "    return x * __import__('gain').GAIN\n"
        "reference = lambda x: 2 * x\n"
        "inputs = lambda rng: (rng.random(8),)\n"
    )
    report = audit.check_files(script, only=[], time_s=0)
    assert list((tmp_path / "bytecode").rglob("gain.*.pyc"))
    assert report.ok and set(report.seal.before.sources) == {str(script), str(helper)}


def test_comparing_finds_other_bits_new_failures_and_other_settings(report):
    assert audit.compare(report, report).ok
    later = audit.check(double, {"good": lambda x: 2.5 * x, "new": twice}, normal, only=[])
    found = audit.compare(report, later)
    assert found.findings == ["good gave other bits for the same inputs.", "good now fails 'values'."]
    assert [pair.name for pair in found.pairs if pair.first is None] == ["new"]

    before = dataclasses.replace(later.seal.before, inputs="other", commit="abc")
    found = audit.compare(
        later, dataclasses.replace(later, seal=dataclasses.replace(later.seal, before=before))
    )
    assert found.ok and not found.same_inputs and set(found.setting) == {"inputs", "commit"}
    assert {pair.same_bits for pair in found.pairs} == {None}
