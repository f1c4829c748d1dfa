"""No command loses a finished result, and no report shows an absolute path."""

import errno
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from package.released.samples import unpacked
from support.rig_files import pcd

from bitforbit import Error, brain
from bitforbit.cli import demo, saving
from bitforbit.cli.main import main
from bitforbit.core import files, folders, manifest

THING = folders.Format("thing", 1)


def save(path, text="mine"):
    with THING.writing(path, False) as draft:
        (draft.folder / "a").write_text(text)


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The folders that a command tries, in order."""
    places = [tmp_path / name for name in ("results", "current", "data", "temporary")]
    for place in places:
        place.mkdir()
    monkeypatch.chdir(places[1])
    monkeypatch.setattr("platformdirs.user_data_path", lambda _: places[2])
    monkeypatch.setattr(tempfile, "tempdir", str(places[3]))
    return places


def test_a_second_result_is_saved_beside_the_first(places, capsys):
    save(out := places[0] / "out", "first")
    beside = saving.save(out, save)
    assert beside.parent == out.parent and str(beside) in capsys.readouterr().err
    assert [(folder / "a").read_text() for folder in (out, beside)] == ["first", "mine"]


@pytest.mark.parametrize("full", range(1, 4))
def test_a_full_disk_sends_the_result_to_the_next_place_with_room(places, full):
    def write(path):
        with THING.writing(path, False):
            if not path.is_relative_to(places[full]):
                raise OSError(errno.ENOSPC, "No space left on device")

    places[3].chmod(0o1777)
    saved = saving.save(places[0] / "out", write)
    assert THING.is_in(saved) and saved.is_relative_to(places[full])
    assert [path for place in places[:full] for path in place.rglob("*out*")] == []
    assert full < 3 or os.name != "posix" or saved.stat().st_mode & 0o077 == 0


def test_without_room_anywhere_the_first_error_is_raised(places):
    def write(path):
        raise Error(f"Cannot write {path.name}.")

    with pytest.raises(Error, match=r"Cannot write out\.$"):
        saving.save(places[0] / "out", write)


ON_A_MOUNT_POINT = """
import os, pathlib
from bitforbit.cli import saving
from bitforbit.core import folders

def save(path, text, overwrite=False):
    with folders.Format("thing", 1).writing(path, overwrite) as draft:
        (draft.folder / text).write_text(text)

out = pathlib.Path("top/out").absolute()
(out / "lost+found").mkdir()
save(out, "first")
os.chdir(out)
save(".", "second", overwrite=True)
print(*sorted(os.listdir(out)))
print(saving.save(out, lambda path: save(path, "third")).parent == out)
"""


@pytest.mark.parametrize("mount", ["mount -t tmpfs none top/out", "mount --bind volume top/out"])
@pytest.mark.parametrize("parent", ["true", "mount --bind top top && mount -o remount,bind,ro top"])
def test_a_real_mount_point_is_written_and_overwritten(tmp_path, mount, parent):
    """The mounts are in a namespace of the test's own, and end with it."""
    for name in "top/out", "volume":
        (tmp_path / name).mkdir(parents=True)

    def run(command):
        line = ["unshare", "-rm", "sh", "-c", f"{parent} && {mount} && {command}", sys.executable]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CODE": ON_A_MOUNT_POINT}
        return subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)

    if not shutil.which("unshare") or run("true").returncode:
        pytest.skip("this user cannot mount in a namespace")
    done = run('"$0" -c "$CODE"')
    assert done.stdout.splitlines() == ["lost+found manifest.json second", "True"], done.stderr


EXPERIMENT = """
connectome = 'HOME/cns'
duration_ms = 20
trials = 2
readouts = ['HOME/ids.txt']
stimuli = [{ cells = 'HOME/ids.txt', hz = 200 }]
screen = { action = "silence", most_active = 1 }
"""
AUDIT = """
reference = lambda x: x + x
inputs = lambda rng: (rng.standard_normal(9),)
def wrong(x):
    raise ValueError(__file__)
candidates = {"wrong": wrong}
"""
COMMANDS = {
    "import": "brain import HOME/cns",
    "run": "brain run HOME/cns --poisson HOME/ids.txt@100 --duration-ms 20 --device cpu",
    "experiment": "brain experiment HOME/sugar.toml --device cpu",
    "screen": "brain screen HOME/sugar.toml --device cpu",
    "condition": "brain condition HOME/screen 0 --device cpu",
    "ignition": "brain ignition HOME/sugar.toml --no-sweep --device cpu",
    "visual": "brain visual HOME/cns --duration-ms 2 --device cpu",
    "demo": "demo --device cpu",
    "audit": "audit HOME/check.py",
    "calibrate": "rig calibrate HOME/a.pcd HOME/a.pcd --device cpu",
    "study": "study softmax --part none --merge HOME/study",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    (home := tmp_path_factory.mktemp("home") / "Jane Doe").mkdir()
    (cns := brain.synthetic(1500)).save(home / "cns")
    (home / "ids.txt").write_text("\n".join(map(str, cns.ids[:50])))
    (home / "sugar.toml").write_text(EXPERIMENT.replace("HOME", str(home)))
    (home / "check.py").write_text(AUDIT)
    unpacked("study-1", home / "study")
    walls = np.random.default_rng(0).uniform(0, 5, (3, 3000, 3)) * (1 - np.eye(3))[:, None]
    pcd(home / "a.pcd", (walls.reshape(-1, 3) - 2).astype(np.float32))
    brain.screen(home / "sugar.toml", home / "screen", device="cpu")
    return home


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_saves_elsewhere_and_its_report_has_names_only(name, home, monkeypatch, capsys):
    out, flush = home / f"{name}-results" / "out", files._flush

    def full_disk(path):
        """A screen's journal gets through, and its report does not."""
        in_out = path.is_relative_to(out.parent) and not re.search(r"out-[0-9a-f]{6}", str(path))
        if in_out and (name != "screen" or "report" in path.name):
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(path)

    monkeypatch.setattr(files, "_flush", full_disk)
    for constant, value in {"NEURONS": 2000, "EDGES": 100_000, "DURATION_MS": 40, "CHECKED_MS": 20}.items():
        monkeypatch.setattr(demo, constant, value)
    status = main([*(word.replace("HOME", str(home)) for word in COMMANDS[name].split()), "--out", str(out)])
    errors = capsys.readouterr().err
    assert status in (1, 2) and "No space left" in errors, errors
    (saved,) = map(Path, re.findall("The result was saved in (.*) instead", errors))
    assert manifest.kind_of(saved) and main(["verify", str(saved)]) == 0
    reports = [path for path in saved.iterdir() if path.suffix in (".html", ".csv")]
    assert reports or name == "import"
    assert [
        path.name for path in reports if re.search(f"Jane|{home.parent.name}/", path.read_text("utf-8"))
    ] == []
