"""The rig's study at tiny sizes, and each of its checks with a fault planted."""

import contextlib
import json
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import emulation

from bitforbit import Error, audit, rig
from bitforbit.cli.main import main
from bitforbit.studies.harness import study as harness
from bitforbit.studies.harness.study import OURS, Options
from bitforbit.studies.rig import baselines, checks, corpus, report, run, scenes, speed, verdicts, workloads
from bitforbit.studies.rig.published import cpu, solver
from bitforbit.studies.rig.results import RigStudy
from bitforbit.studies.rig.workloads import Deviation

TINY = workloads.Sizes(8_003, 4_000, 12_000, 1, (8_000,), 2, 2, 20_000, (1, 2))
ON_A_GPU = [
    pytest.param(emulation.gpu, id="emulated"),
    pytest.param(contextlib.nullcontext, marks=pytest.mark.gpu, id="real"),
]


@pytest.fixture
def tiny(monkeypatch):
    """Jobs run in this process, where they see what a test has planted."""
    monkeypatch.setattr(run, "isolated", lambda job, *arguments: job(*arguments))
    monkeypatch.setattr(workloads, "QUICK", TINY)
    monkeypatch.setattr(solver, "_FINEST_S", 0.1)
    monkeypatch.setattr(baselines, "_RESOLUTIONS_M", (1.0, 0.35))
    monkeypatch.setattr(baselines, "_NEIGHBOURS", (10,))
    monkeypatch.setattr(baselines, "_REACHES_M", (0.5,))
    monkeypatch.setattr(baselines, "_FINALISTS", 1)
    monkeypatch.setattr(speed, "REPEATS", 2)
    # small_gicp's threads spin, and take minutes on a busy machine.
    monkeypatch.setattr(speed, "pool", SimpleNamespace(thread_count=lambda: 1))
    monkeypatch.setattr(speed, "PATIENCE", math.inf)


@pytest.fixture(scope="module")
def scene():
    return workloads.moving(8_000, 0)


def statuses(diagnostic):
    return {name: each.status for name, each in diagnostic.checks.items()}


@pytest.mark.slow
def test_the_command_saves_what_it_prints(tiny, tmp_path, capsys):
    pytest.importorskip("small_gicp")
    parts = [word for part in list(run.PARTS)[1:] for word in ("--part", part)]
    command = ["study", "rig", "--quick", "--device", "cpu", *parts, "--out", str(tmp_path / "out")]
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((tmp_path / "out" / "study.json").read_text()) | {"path": printed["path"]}
    assert [each["solver"] for each in printed["laps"]] == [OURS, workloads.PUBLISHED]
    assert [each["points"] for each in printed["sizes"]] == [20_000, 40_000]
    assert [(each["judged"], each["ours"]["answers"]) for each in printed["duels"]] == [(True, 1), (False, 1)]
    assert {"the GPU", "the car's scans", "the corpus"} == set(printed["skipped"])
    assert audit.verify(tmp_path / "out").ok
    assert main(command) == 2  # The folder is taken.


@pytest.mark.slow
def test_a_wrong_answer_of_ours_fails_the_study(tiny, tmp_path, monkeypatch, capsys):
    calibrate = rig.calibrate
    monkeypatch.setattr(rig, "calibrate", lambda *given: replace(calibrate(*given), offset_s=0.03))
    command = [
        "study",
        "rig",
        "--quick",
        "--device",
        "cpu",
        "--part",
        "sizes",
        "--out",
        str(tmp_path / "out"),
    ]
    assert main(command) == 1
    assert "FAILED. 20,000 points on the CPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"parts": ["bit"]}, "no part 'bit'"), ({"device": "reference"}, "always part"), ({"seed": -1}, "seed")],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(Error, match=cause):
        run.run(TINY, Options(**options))


def test_a_folder_without_scans_is_refused_before_any_work(tmp_path):
    with pytest.raises(Error, match=r"top\.pcd"):
        run.run(TINY, Options(), tmp_path)


@pytest.mark.slow
def test_the_audit_finds_one_digest(monkeypatch):
    monkeypatch.setattr(checks, "_THREADS", (1,))
    monkeypatch.setattr(checks, "_CHECKS", ("values", "inputs"))
    monkeypatch.setattr(harness, "source_files", lambda *_: [])
    found = RigStudy(Options("cpu"), TINY, {})
    found.threads = 3
    checks.bits(found)
    assert not found.failures and len(found.determinism) == 3
    assert len({each["digest"] for each in found.determinism.values()}) == 1
    assert found.determinism["CPU, 3 threads"]["values"] == "pass"


@pytest.mark.parametrize("machine", ON_A_GPU)
@pytest.mark.slow
def test_the_published_diagnostic_holds_on_a_gpu(tiny, scene, machine):
    with machine():
        found = checks.of_published(scene, "cuda:0", 0)
    counts = {each.what: each for each in found.counts}
    assert counts["CPU linearisations"].calls == 0 < counts["uploads of rows"].calls
    assert counts["GPU linearisations"].calls == counts["CPU normal equations"].calls
    assert counts["downloads"].bytes == 56 * counts["GPU linearisations"].rows
    assert "fail" not in statuses(found).values()
    assert statuses(found)[checks.COUNTS] == statuses(found)["equal to the CPU"] == "pass"


@pytest.mark.slow
def test_the_published_diagnostic_notices_extra_work_and_changed_inputs(tiny, monkeypatch):
    scene, linearise = workloads.moving(4_000, 0), cpu.Lineariser.linearise

    def faulty(self, mount):
        self.residuals(mount)
        scene.target.points[:, 2] += 1e-5
        return linearise(self, mount)

    monkeypatch.setattr(cpu.Lineariser, "linearise", faulty)
    found = checks.of_published(scene, "cpu", 0)
    assert set(statuses(found).values()) == {"fail"}
    assert "CPU residuals" in found.checks[checks.COUNTS].summary
    assert "the inputs" in found.checks[checks.GUARDS].summary


@pytest.mark.parametrize("machine", ON_A_GPU)
@pytest.mark.slow
def test_our_points_go_up_once_and_little_comes_down(scene, machine):
    with machine():
        found = checks.of_ours(scene, "cuda:0", 0)
    assert "fail" not in statuses(found).values(), found.checks
    assert statuses(found)[checks.COUNTS] == statuses(found)["equal to the CPU"] == "pass"
    if machine is emulation.gpu:
        assert statuses(found)[checks.TRACE] != "pass"  # Nothing that a driver could see has run.


@pytest.mark.slow
def test_our_census_notices_points_that_go_up_again_and_rows_that_come_down(scene, monkeypatch):
    with emulation.gpu():
        from bitforbit.core import cuda as core
        from bitforbit.rig.backends.cuda import backend as cuda

        evaluate, gpu, seen = cuda.Backend.evaluate, core.gpu(0), []

        def wasteful(self, *arguments):
            if self not in seen:  # Once is enough.
                seen.append(self)
                memory = core.Memory(gpu)
                memory.upload(scene.target.points)
                gpu.download(memory.zeros(len(scene.target), np.float32))
            return evaluate(self, *arguments)

        monkeypatch.setattr(cuda.Backend, "evaluate", wasteful)
        verdict = checks.of_ours(scene, "cuda:0", 0).checks[checks.COUNTS]
    assert verdict.status == "fail"
    assert "uploads.bytes" in verdict.summary and "downloads.bytes" in verdict.summary


def test_a_longer_drive_has_a_larger_world(scene):
    longer = workloads.longer(scene, 3)
    assert len(longer.source) == len(longer.target) == 3 * len(scene.target)
    assert np.ptp(longer.trajectory.poses[:, 0, 3]) > 240
    assert longer.trajectory.times[-1] - 1 < longer.target.times[-1] < longer.trajectory.times[-1]


@pytest.mark.slow
def test_small_gicp_is_held_to_the_bound_and_used_the_right_way_round(tiny):
    pytest.importorskip("small_gicp")
    scene = scenes.planted(8_000, at_rest=True)
    pair = baselines.Pair(scene, scene.guess())
    for method in "GICP", "VGICP", "PLANE_ICP", "ICP":
        found = pair.aligned(baselines.Setting(method, 0.25, 10, 1.0, True, 1))
        assert workloads.deviation(scene, found).over(Deviation(0.5, 0.05)) <= 1, method
    search = baselines.Search([pair], 1, math.inf)
    setting, within = search.best(Deviation(0.05, 0.005))
    assert within and workloads.deviation(scene, pair.aligned(setting)).over(Deviation(0.05, 0.005)) <= 1
    nearest, within = search.best(Deviation(1e-6, 1e-6))
    assert not within and "GICP" in nearest.method


@pytest.mark.slow
def test_the_real_scans_are_timed(tiny, shared, monkeypatch):
    pytest.importorskip("small_gicp")
    monkeypatch.setattr(baselines, "_METHODS", ("GICP",))
    sizes = replace(TINY, pair_points=(), pair_draws=1)
    found = run.run(sizes, Options("cpu", ["pairs"]), shared / "rig" / "car")
    assert not found.failures and [each.within for each in found.comparisons] == [True, True]


@pytest.mark.slow
def test_the_verdicts_are_counted_on_the_recordings_that_are_there(shared, tmp_path):
    shutil.copytree(shared / "rig" / "car", tmp_path / "SensorsCalibration/lidar2lidar/auto_calib/data/0001")
    found = run.run(replace(TINY, every_case=10), Options("cpu", ["verdicts"]), tmp_path)
    assert (
        not found.failures
        and "25 of its 27" in found.skipped["the corpus"]
        and set(found.car) == {"left", "right"}
    )
    figures = verdicts.figures(found.outcomes)
    assert (figures["Cases"], figures["Accepted"], figures["Accepted, but wrong"]) == (4, 4, 0)
    assert (
        verdicts.figures([replace(found.outcomes[0], error=workloads.Deviation(1.1, 0))])[
            "Accepted, but wrong"
        ]
        == 1
    )
    assert report.report(found) and 3 * sum(each.held_out for each in corpus.RECORDINGS) == 27
