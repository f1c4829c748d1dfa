import errno
import hashlib
import itertools
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from support.mishaps import killed_at

from bitforbit import Error
from bitforbit.core import files, folders, manifest
from bitforbit.core.jsonable import jsonable


@pytest.fixture
def saved(tmp_path):
    (folder := tmp_path / "saved" / "inner").mkdir(parents=True)
    (folder / "data").write_bytes(b"old")
    manifest.write(folder.parent, "thing", 1, {"size": 3})
    return folder.parent


def test_a_folder_appears_only_when_it_is_whole(tmp_path):
    with files.atomic_folder(tmp_path / "new") as partial:
        (partial / "a").write_bytes(b"1")
        assert not (tmp_path / "new").exists()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "new", tmp_path / "new" / "a"]


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Full"), Error)]
)
def test_a_failed_write_leaves_the_old_folder_and_nothing_else(saved, failure, raised):
    with pytest.raises(raised), files.atomic_folder(saved, replace=True) as partial:
        (partial / "a").write_bytes(b"1")
        raise failure
    assert list(saved.parent.iterdir()) == [saved]
    assert (saved / "inner" / "data").read_bytes() == b"old"


def test_a_failed_swap_puts_the_old_folder_back(saved, monkeypatch):
    rename = Path.rename

    def failing(path, target):
        if path.suffix == ".partial":
            raise OSError(errno.EIO, "Broken")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(Error, match="Broken"), files.atomic_folder(saved, replace=True):
        pass
    assert (saved / "inner" / "data").read_bytes() == b"old"


def test_a_full_folder_is_replaced_only_on_request(saved):
    with pytest.raises(Error, match="Cannot write"), files.atomic_folder(saved):
        pass
    assert manifest.kind_of(saved) == "thing"
    with files.atomic_folder(saved, replace=True):
        pass
    assert list(saved.parent.rglob("*")) == [saved]


def test_write_bytes_replaces_a_file_and_leaves_nothing_beside_it(tmp_path):
    for data in (b"first", b"second"):
        files.write_bytes(tmp_path / "a", data)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"second"]


def test_a_manifest_describes_and_checks_every_file(saved):
    found = manifest.read(saved, "thing", 2)
    assert (found.body, found.format_version) == ({"size": 3}, 1)
    assert found.files == {"inner/data": manifest.File(3, hashlib.sha256(b"old").hexdigest())}
    (saved / "inner" / "data").write_bytes(b"new")
    manifest.verify(saved, found, hashes=False)
    with pytest.raises(Error, match="inner/data has changed"):
        manifest.verify(saved, found)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"format_version": "1"}, "not a bitforbit manifest"),
        ({"kind": "other"}, "holds a stored other"),
        ({"body": None}, "incomplete"),
        *(({"files": {name: {"size": 1, "sha256": ""}}}, "malformed") for name in ("../a", "/a", "C:\\a")),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_an_error(saved, change, cause):
    path = saved / manifest.NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Error, match=cause):
        manifest.read(saved, "thing", 1)


def test_a_cut_or_missing_manifest_is_an_error(saved):
    (saved / manifest.NAME).write_text('{"kind": "thi')
    for folder, cause in [
        (saved, "not valid JSON"),
        (saved / "inner", "has no manifest"),
        (saved / "x", "not exist"),
    ]:
        assert manifest.kind_of(folder) != "thing"
        with pytest.raises(Error, match=cause):
            manifest.read(folder, "thing", 1)


THING = folders.Format("thing", 1)


def save(path, text, overwrite=False):
    with THING.writing(path, overwrite) as draft:
        (draft.folder / "inner").mkdir()
        for name in "a", "inner/b", text:
            (draft.folder / name).write_text(text)


def load(path):
    """What was saved, after checking that the folder is whole and holds nothing else."""
    folder = THING.at(path)
    manifest.verify(folder, THING.read(folder))
    text = (folder / "a").read_text()
    assert {path.name for path in folder.iterdir() if path.suffix != ".lock"} == {
        "a",
        "inner",
        text,
        manifest.NAME,
    }
    return text


@pytest.fixture(params=["renamed", "in place"])
def out(request, tmp_path, monkeypatch):
    """An empty folder, which may be treated as a mount point."""
    (out := tmp_path / "out").mkdir()
    monkeypatch.setattr(files, "is_pinned", lambda path: path == out and request.param == "in place")
    return out


@pytest.mark.parametrize("recovery_is_killed", [False, True])
@pytest.mark.slow
def test_a_kill_at_any_step_of_an_overwrite_leaves_one_whole_result(out, recovery_is_killed):
    results = []
    for step in itertools.count():
        save(out, "old", overwrite=True)
        if not killed_at(step, lambda: save(out, "new", overwrite=True)):
            break
        if recovery_is_killed:
            killed_at(step % 4, lambda: THING.at(out))
        results.append(load(out))
        assert [path.name for path in out.parent.iterdir() if path.suffix != ".lock"] == ["out"]
    assert load(out) == "new" and set(results) == {"old", "new"} and results == sorted(results, reverse=True)


@pytest.mark.parametrize("use", [load, manifest.kind_of, lambda path: THING.at(path / "a")])
@pytest.mark.parametrize("made_again", [False, True])
def test_what_a_killed_overwrite_of_the_first_release_left_is_restored(tmp_path, use, made_again):
    save(out := tmp_path / "out[1]", "old")
    out.rename(tmp_path / ".out[1].0123abcd.old")
    (tmp_path / ".out[1].4567cdef.partial").mkdir()
    if made_again:  # by a script's `mkdir -p`
        out.mkdir()
    use(out)
    assert list(tmp_path.iterdir()) == [out] and load(out) == "old"


def test_a_hidden_result_is_neither_overwritten_unasked_nor_deleted(tmp_path):
    save(out := tmp_path / "out", "old")
    hidden = out.rename(tmp_path / ".out.0123abcd.old")
    out.mkdir()
    (out / "mine").touch()
    THING.at(out)
    assert load(hidden) == "old"
    shutil.rmtree(out)
    with pytest.raises(Error, match="already holds"):
        save(out, "new")


def test_a_live_writers_folder_is_not_cleared(out):
    with THING.writing(out, False) as draft:
        (draft.folder / "a").write_text("mine")
        assert not killed_at(10**6, lambda: THING.free(out, False))  # in another process
        THING.at(out)
    assert (out / "a").read_text() == "mine"


def test_a_save_clears_what_dead_writers_left_under_other_names(tmp_path):
    (foreign := tmp_path / ".backup.0123abcd.partial").mkdir()
    with THING.writing(tmp_path / "live", False):
        assert killed_at(0, lambda: save(tmp_path / "dead", "lost"), ["replace"])
        assert list(tmp_path.glob(".dead.*"))
        save(tmp_path / "next", "new")
    assert {path.name for path in tmp_path.iterdir()} == {foreign.name, "live", "next"}


def test_saving_works_where_there_are_no_locks(out, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.FileLock.acquire", unsupported)
    with THING.writing(out, False) as draft:
        THING.at(out)
        assert draft.folder.exists()
    save(out, "new", overwrite=True)
    assert load(out) == "new"


@pytest.mark.parametrize("name", ["a", "inner/b"])
def test_only_an_edited_file_stops_an_overwrite(out, name):
    save(out, "old")
    (out / name).write_text("OLD")
    with pytest.raises(Error, match=f"{name} has changed"):
        save(out, "new", overwrite=True)
    assert (out / name).read_text() == "OLD"
    (out / name).write_text("")
    (out / "old").unlink()
    save(out, "new", overwrite=True)
    assert load(out) == "new"


def test_an_edit_during_the_save_is_kept(out):
    save(out, "old")
    with pytest.raises(Error, match="a has changed"), THING.writing(out, True):
        (out / "a").write_text("edited")
    assert (out / "a").read_text() == "edited"


@pytest.mark.skipif(os.name != "posix", reason="this needs POSIX permissions")
def test_a_private_folder_stays_private(out):
    out.chmod(0o700)
    (out / ".DS_Store").touch()
    for text in "old", "new":
        save(out, text, overwrite=text == "new")
        assert out.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("name", ["脑" * 82, "脑" * 85, "a" * 255])
def test_a_name_may_be_as_long_as_the_file_system_allows(tmp_path, name):
    out, neighbour = tmp_path / name, tmp_path / (name[:-1] + "b")
    save(out, "old")
    assert killed_at(1, lambda: save(out, "new", overwrite=True), ["rename"], lambda path: path.exists())
    save(neighbour, "other")
    assert (load(out), load(neighbour)) == ("old", "other")
    with pytest.raises(Error, match="Cannot write"):
        save(tmp_path / (name * 4), "new")


@pytest.mark.parametrize("edit", [('"size": 3\n }', '"size": 4\n }'), ('\n "sha256"', '\n "sha257"')])
def test_a_manifest_checks_itself(saved, edit):
    path = saved / manifest.NAME
    path.write_text(path.read_text().replace(*edit))
    with pytest.raises(Error, match=r"manifest\.json has changed"):
        manifest.verify(saved, manifest.read(saved, "thing", 1))


def test_a_users_path_is_expanded_and_checked():
    assert files.user_path("~/a") == Path.home() / "a"
    assert files.user_path(Path("~no-such-user/a")) == Path("~no-such-user/a")
    for bad in "", None, 3, "a\0b":
        with pytest.raises(Error, match="is not a path"):
            files.user_path(bad)


def test_results_become_plain_json():
    @dataclass
    class Result:
        values: object
        hidden: object = field(metadata={"json": False})

    result = {1: Result((np.array([[0.5, np.inf]]), np.bool_(True), Path("p")), object())}
    assert json.dumps(jsonable(result)) == '{"1": {"values": [[[0.5, null]], true, "p"]}}'
    assert jsonable([np.float32("inf")], str) == ["inf"]
