"""Every kind of result is saved in the same way, and survives the same failures."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from package.released.samples import READERS, unpacked
from support.mishaps import assert_verify_covers_every_file, files_limited_to, killed_at

from bitforbit import Error, audit, brain, rig
from bitforbit.core import manifest


@functools.cache
def cns():
    return brain.synthetic(300, 3000)


def experiment(**more):
    return brain.Experiment(
        cns(), duration_ms=20, trials=2, stimuli=[{"cells": "class=gustatory", "hz": 300}], **more
    )


RESULTS = {
    "connectome": lambda _: cns(),
    "run": lambda _: experiment().run(device="cpu"),
    "screen": lambda _: brain.screen(
        experiment(readouts=["class=gustatory"], screen={"action": "silence", "most_active": 1}), device="cpu"
    ),
    "ignition": lambda _: brain.ignition(experiment(), device="cpu"),
    "checkpoint": lambda folder: brain.Checkpoint.load(unpacked("checkpoint-1", folder)),
    "visual audit": lambda _: brain.visual_audit(cns(), duration_ms=2, device="cpu"),
    "report": lambda folder: audit.load(unpacked("report-1", folder)),
    "calibration": lambda folder: rig.load(unpacked("calibration-1", folder)),
}


QUICK = "connectome", "checkpoint", "report"  # The others simulate or draw plots.


@pytest.fixture(
    scope="module",
    params=[kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in RESULTS],
)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def result(kind, tmp_path_factory):
    return RESULTS[kind](tmp_path_factory.mktemp("sample"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_full_disk_and_a_kill_leave_the_earlier_result(kind, result, tmp_path):
    place = result.save(tmp_path / "out")
    earlier = contents(tmp_path)
    with pytest.raises(Error, match="Cannot write"), files_limited_to(300):
        result.save(place, overwrite=True)
    assert contents(tmp_path) == earlier

    # The second of an overwrite's two renames is the first that is called while the place is empty.
    assert killed_at(0, lambda: result.save(place, overwrite=True), ["rename"], lambda _: not place.exists())
    assert not place.exists()
    assert READERS.get(kind, audit.verify)(place) is not None
    assert contents(place) == earlier and not list(tmp_path.glob(".*.partial"))


def test_an_edited_file_is_not_overwritten(result, tmp_path):
    place = result.save(tmp_path / ("脑" * 82))
    for path, saved in contents(place).items():
        if path != place / manifest.NAME:
            path.write_bytes(edited := saved + b"\n")
            with pytest.raises(Error, match="has changed since it was saved"):
                result.save(place, overwrite=True)
            assert path.read_bytes() == edited
            path.write_bytes(saved)
    assert result.save(place, overwrite=True) == place


def test_verify_covers_every_file(result, tmp_path):
    assert_verify_covers_every_file(result.save(tmp_path / "out"))


def test_of_two_that_save_into_one_folder_the_second_gets_an_error(result, tmp_path, monkeypatch):
    both_written, write = threading.Barrier(2, timeout=60), manifest.write

    def together(folder, *more):
        written = write(folder, *more)
        if folder.parent == tmp_path:  # A run holds a connectome, with a manifest of its own.
            both_written.wait()
        return written

    monkeypatch.setattr(manifest, "write", together)
    with ThreadPoolExecutor(2) as threads:
        attempts = [threads.submit(result.save, tmp_path / "out") for _ in range(2)]
    assert [type(attempt.exception()) for attempt in attempts if attempt.exception()] == [Error]
    assert audit.verify(tmp_path / "out").verdicts["files"].status == "pass"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
