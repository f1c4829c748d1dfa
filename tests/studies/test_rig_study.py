"""The rig's study at tiny sizes, and each of its checks with a fault planted."""

import contextlib
import json
import math
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import emulation

from bitforbit import Error, audit, rig
from bitforbit.cli.main import main
from bitforbit.studies.harness import report as keeping
from bitforbit.studies.rig import baselines as gicp
from bitforbit.studies.rig import checks as diagnosing
from bitforbit.studies.rig import duelling, isolating, sameness, scenes, targets
from bitforbit.studies.rig import run as running
from bitforbit.studies.rig import workloads as works
from bitforbit.studies.rig.published import cpu, solver
from bitforbit.studies.rig.results import Duel, Findings, Lap, Side, Size
from bitforbit.studies.rig.workloads import Deviation

TINY = works.Extent(8_003, 4_000, 12_000, 1, (8_000,), 2, 2, 20_000, (1, 2))
ON_A_GPU = [
    pytest.param(emulation.gpu, id="emulated"),
    pytest.param(contextlib.nullcontext, marks=pytest.mark.gpu, id="real"),
]


@pytest.fixture
def tiny(monkeypatch):
    """Jobs run in this process, where they see what a test has planted."""
    monkeypatch.setattr(running, "apart", lambda job, *arguments: job(*arguments))
    monkeypatch.setattr(works, "QUICK", TINY)
    monkeypatch.setattr(solver, "_FINEST_S", 0.1)
    monkeypatch.setattr(gicp, "_RESOLUTIONS_M", (1.0, 0.35))
    monkeypatch.setattr(gicp, "_NEIGHBOURS", (10,))
    monkeypatch.setattr(gicp, "_REACHES_M", (0.5,))
    monkeypatch.setattr(gicp, "_FINALISTS", 1)
    monkeypatch.setattr(duelling, "REPEATS", 2)
    # small_gicp's threads spin, and take minutes on a busy machine.
    monkeypatch.setattr(duelling, "pool", SimpleNamespace(thread_count=lambda: 1))
    monkeypatch.setattr(duelling, "PATIENCE", math.inf)


@pytest.fixture(scope="module")
def scene():
    return works.moving(8_000, 0)


def statuses(diagnostic):
    return {name: each.status for name, each in diagnostic.checks.items()}


def test_the_command_saves_what_it_prints(tiny, tmp_path, capsys):
    pytest.importorskip("small_gicp")
    parts = [word for part in running.PARTS[1:] for word in ("--part", part)]
    command = ["study", "rig", "--quick", "--device", "cpu", *parts, "--out", str(tmp_path / "out")]
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((tmp_path / "out" / "study.json").read_text()) | {"path": printed["path"]}
    assert [each["solver"] for each in printed["laps"]] == [works.OURS, works.PUBLISHED]
    assert [each["points"] for each in printed["sizes"]] == [20_000, 40_000]
    assert [(each["judged"], each["ours"]["answers"]) for each in printed["duels"]] == [(True, 1), (False, 1)]
    assert {"the GPU", "the car's scans"} == set(printed["skipped"])
    # Only the pairs have no size of their own to be measured at.
    assert all((each["status"] == "not run") != ("pair" in each["what"]) for each in printed["targets"])
    assert audit.verify(tmp_path / "out").ok
    assert main(command) == 2  # The folder is taken.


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
        running.study(**options)


def test_a_folder_without_scans_is_refused_before_any_work(tmp_path):
    with pytest.raises(Error, match=r"top\.pcd"):
        running.study(scans=tmp_path)


def test_a_job_runs_in_another_process():
    assert isolating.apart(os.getpid) != os.getpid()


def test_the_audit_finds_one_digest(monkeypatch):
    monkeypatch.setattr(sameness, "_THREADS", (1,))
    monkeypatch.setattr(sameness, "_CHECKS", ("values", "inputs"))
    monkeypatch.setattr(keeping, "source_files", lambda *_: [])
    found = Findings({"cpu": ""}, 3, 0, {})
    sameness.run(TINY.audited, found)
    assert found.ok and len(found.sameness) == 3
    assert len({each["digest"] for each in found.sameness.values()}) == 1
    assert found.sameness["CPU, 3 threads"]["values"] == "pass"


@pytest.mark.parametrize("machine", ON_A_GPU)
def test_the_published_diagnostic_holds_on_a_gpu(tiny, scene, machine):
    with machine():
        found = diagnosing.of_published(scene, "cuda:0", 0)
    counts = {each.what: each for each in found.counts}
    assert counts["CPU linearisations"].calls == 0 < counts["uploads of rows"].calls
    assert counts["GPU linearisations"].calls == counts["CPU normal equations"].calls
    assert counts["downloads"].bytes == 56 * counts["GPU linearisations"].rows
    assert "fail" not in statuses(found).values()
    assert statuses(found)[diagnosing.COUNTS] == statuses(found)["equal to the CPU"] == "pass"


def test_the_published_diagnostic_notices_extra_work_and_changed_inputs(tiny, monkeypatch):
    scene, linearise = works.moving(4_000, 0), cpu.Lineariser.linearise

    def faulty(self, mount):
        self.residuals(mount)
        scene.target.points[:, 2] += 1e-5
        return linearise(self, mount)

    monkeypatch.setattr(cpu.Lineariser, "linearise", faulty)
    found = diagnosing.of_published(scene, "cpu", 0)
    assert set(statuses(found).values()) == {"fail"}
    assert "CPU residuals" in found.checks[diagnosing.COUNTS].summary
    assert "the inputs" in found.checks[diagnosing.GUARDS].summary


@pytest.mark.parametrize("machine", ON_A_GPU)
def test_our_points_go_up_once_and_little_comes_down(scene, machine):
    with machine():
        found = diagnosing.of_ours(scene, "cuda:0", 0)
    assert "fail" not in statuses(found).values(), found.checks
    assert statuses(found)[diagnosing.COUNTS] == statuses(found)["equal to the CPU"] == "pass"
    if machine is emulation.gpu:
        assert statuses(found)[diagnosing.TRACE] != "pass"  # Nothing that a driver could see has run.


def test_our_census_notices_points_that_go_up_again_and_rows_that_come_down(scene, monkeypatch):
    with emulation.gpu():
        from bitforbit.core import cuda as core
        from bitforbit.rig.backends.cuda import backend as cuda

        evaluate, gpu, seen = cuda.Engine.evaluate, core.gpu(0), []

        def wasteful(self, *arguments):
            if self not in seen:  # Once is enough.
                seen.append(self)
                memory = core.Memory(gpu)
                memory.upload(scene.target.points)
                gpu.download(memory.zeros(len(scene.target), np.float32))
            return evaluate(self, *arguments)

        monkeypatch.setattr(cuda.Engine, "evaluate", wasteful)
        verdict = diagnosing.of_ours(scene, "cuda:0", 0).checks[diagnosing.COUNTS]
    assert verdict.status == "fail"
    assert "uploads.bytes" in verdict.summary and "downloads.bytes" in verdict.summary


def test_a_longer_drive_has_a_larger_world(scene):
    longer = works.longer(scene, 3)
    assert len(longer.source) == len(longer.target) == 3 * len(scene.target)
    assert np.ptp(longer.trajectory.poses[:, 0, 3]) > 240
    assert longer.trajectory.times[-1] - 1 < longer.target.times[-1] < longer.trajectory.times[-1]


def test_small_gicp_is_held_to_the_bound_and_used_the_right_way_round(tiny):
    pytest.importorskip("small_gicp")
    scene = scenes.planted(8_000, at_rest=True)
    pair = gicp.Pair(scene, scene.guess())
    for method in "GICP", "VGICP", "PLANE_ICP", "ICP":
        found = pair.aligned(gicp.Setting(method, 0.25, 10, 1.0, True, 1))
        assert works.deviation(scene, found).over(Deviation(0.5, 0.05)) <= 1, method
    search = gicp.Search([pair], 1, math.inf)
    setting, within = search.best(Deviation(0.05, 0.005))
    assert within and works.deviation(scene, pair.aligned(setting)).over(Deviation(0.05, 0.005)) <= 1
    nearest, within = search.best(Deviation(1e-6, 1e-6))
    assert not within and "GICP" in nearest.method


def test_the_real_scans_are_raced(tiny, shared, monkeypatch):
    pytest.importorskip("small_gicp")
    monkeypatch.setattr(gicp, "_METHODS", ("GICP",))
    extent = replace(TINY, pair_sizes=(), pair_draws=1)
    found = running.study(extent, scans=shared / "rig" / "car", device="cpu", parts=["pairs"])
    assert found.ok and [each.within for each in found.duels] == [True, True]


def judged(**findings):
    found = Findings({"cpu": ""}, 2, 0, {}, **findings)
    return {each.what: each.status for each in targets.judged(found) if each.where == "CPU"}


@pytest.mark.parametrize(
    ("points", "lead", "right", "status"),
    [
        (960_000, 21, True, "met"),
        (960_000, 19, True, "missed"),
        (960_000, 21, False, "missed"),
        (9, 21, True, "not run"),
    ],
)
def test_a_lead_counts_only_when_right_and_at_the_targets_size(points, lead, right, status):
    ours = Lap(works.OURS, "cpu", points, 1.0, (1.0,), None, Deviation(0, 0), right, ())
    laps = [ours, replace(ours, solver=works.PUBLISHED, our_lead=audit.Speedup(lead))]
    assert judged(laps=laps)["960,000 points with an offset"] == status


@pytest.mark.parametrize(
    ("low", "within", "right", "status"),
    [
        (1.1, True, True, "met"),
        (0.9, True, True, "missed"),
        (0.9, False, True, "met"),
        (1.1, True, False, "missed"),
    ],
)
def test_ahead_means_beyond_the_noise(low, within, right, status):
    side = Side("", 1.0, Deviation(0, 0), 1)
    duel = Duel(
        "x", Deviation(1, 1), True, side, right, side, within, 1, audit.Speedup(1.2, low, 1.5, 0.99, 8)
    )
    assert judged(duels=[duel])["static pair, x"] == status


@pytest.mark.parametrize(
    ("seconds", "held", "expected"),
    [
        (10, 3e9, ["met", "met", "met"]),
        (16, 3.7e9, ["missed", "missed", "met"]),
        (10, 6e9, ["missed", "met", "missed"]),
        (10, None, ["not run", "met", "not run"]),
    ],
)
def test_growth_and_memory_are_judged(seconds, held, expected):
    first = Size("cpu", 10**6, 1.0, 4 * 10**7, 3 * 10**8, None, Deviation(0, 0), True)
    last = Size("cpu", 10**7, seconds, 4 * 10**8, held, None, Deviation(0, 0), True)
    assert list(judged(sizes=[first, last]).values())[2:] == expected
