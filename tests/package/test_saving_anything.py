"""Every kind of result is saved in the same way, and survives the same mishaps."""

import functools
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from package.released.samples import unpacked
from support.mishaps import files_limited_to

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


@pytest.fixture(scope="module", params=RESULTS)
def result(request, tmp_path_factory):
    return RESULTS[request.param](tmp_path_factory.mktemp("sample"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_full_disk_and_a_kill_leave_the_earlier_result(result, tmp_path):
    place = result.save(tmp_path / "out")
    earlier = contents(tmp_path)
    with pytest.raises(Error, match="Cannot write"), files_limited_to(300):
        result.save(place, overwrite=True)
    assert contents(tmp_path) == earlier

    def killed():
        manifest.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        result.save(place, overwrite=True)

    (child := multiprocessing.get_context("fork").Process(target=killed, daemon=True)).start()
    child.join(120)
    assert (child.exitcode, contents(place)) == (-signal.SIGKILL, earlier)


def test_of_two_that_save_into_one_folder_the_second_is_refused(result, tmp_path, monkeypatch):
    both_written, write = threading.Barrier(2, timeout=60), manifest.write

    def together(folder, *more):
        written = write(folder, *more)
        if folder.parent == tmp_path:  # A run holds a connectome, with a manifest of its own.
            both_written.wait()
        return written

    monkeypatch.setattr(manifest, "write", together)
    with ThreadPoolExecutor(2) as threads:
        attempts = [threads.submit(result.save, tmp_path / "out") for _ in range(2)]
    assert [type(each.exception()) for each in attempts if each.exception()] == [Error]
    assert audit.verify(tmp_path / "out").verdicts["files"].status == "pass"
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
