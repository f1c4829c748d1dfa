import errno
import hashlib
import json
from pathlib import Path

import pytest

from bitforbit import Error
from bitforbit.core import files, manifest


@pytest.fixture
def kept(tmp_path):
    (folder := tmp_path / "kept" / "inner").mkdir(parents=True)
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
def test_a_failed_write_leaves_the_old_folder_and_no_litter(kept, failure, raised):
    with pytest.raises(raised), files.atomic_folder(kept, replace=True) as partial:
        (partial / "a").write_bytes(b"1")
        raise failure
    assert list(kept.parent.iterdir()) == [kept]
    assert (kept / "inner" / "data").read_bytes() == b"old"


def test_a_failed_swap_puts_the_old_folder_back(kept, monkeypatch):
    rename = Path.rename

    def failing(path, target):
        if path.suffix == ".partial":
            raise OSError(errno.EIO, "Broken")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(Error, match="Broken"), files.atomic_folder(kept, replace=True):
        pass
    assert (kept / "inner" / "data").read_bytes() == b"old"


def test_a_full_folder_gives_way_only_on_request(kept):
    with pytest.raises(Error, match="Cannot write"), files.atomic_folder(kept):
        pass
    assert manifest.kind_of(kept) == "thing"
    with files.atomic_folder(kept, replace=True):
        pass
    assert list(kept.parent.rglob("*")) == [kept]


def test_write_bytes_replaces_a_file_and_leaves_nothing_beside_it(tmp_path):
    for data in (b"first", b"second"):
        files.write_bytes(tmp_path / "a", data)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"second"]


def test_a_manifest_describes_and_checks_every_file(kept):
    found = manifest.read(kept, "thing", 2)
    assert (found.body, found.format_version) == ({"size": 3}, 1)
    assert found.files == {"inner/data": manifest.File(3, hashlib.sha256(b"old").hexdigest())}
    (kept / "inner" / "data").write_bytes(b"new")
    manifest.verify(kept, found, hashes=False)
    with pytest.raises(Error, match="inner/data has changed"):
        manifest.verify(kept, found)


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
def test_a_manifest_that_cannot_be_trusted_is_refused(kept, change, cause):
    path = kept / manifest.NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Error, match=cause):
        manifest.read(kept, "thing", 1)


def test_a_cut_or_missing_manifest_is_refused(kept):
    (kept / manifest.NAME).write_text('{"kind": "thi')
    for folder, cause in [
        (kept, "not valid JSON"),
        (kept / "inner", "has no manifest"),
        (kept / "x", "not exist"),
    ]:
        assert manifest.kind_of(folder) != "thing"
        with pytest.raises(Error, match=cause):
            manifest.read(folder, "thing", 1)
