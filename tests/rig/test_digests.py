"""One digest on every device, at any thread count, and in every later release."""

import contextlib
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import emulation

from bitforbit import rig
from bitforbit.core import devices, nvrtc
from bitforbit.rig import golden as room
from bitforbit.rig.backends.base import Stage, backend
from bitforbit.rig.backends.cpu import backend as cpu
from bitforbit.rig.backends.cpu import voxel_map
from bitforbit.rig.backends.cuda import source as cuda_source
from bitforbit.rig.backends.reference import Backend as Reference
from bitforbit.rig.solver import multistart
from bitforbit.rig.solver.gauss_newton import Estimate, GaussNewton
from bitforbit.rig.solver.problem import make_problem
from bitforbit.studies.rig import scenes

DEVICES = [
    pytest.param("reference", contextlib.nullcontext, id="reference"),
    pytest.param("cpu", contextlib.nullcontext, id="cpu"),
    pytest.param("cuda", emulation.gpu, id="emulated"),
    pytest.param("cuda", contextlib.nullcontext, marks=pytest.mark.gpu, id="cuda"),
]
GOLDEN = {
    "at rest": ((5_003, False), room.NEAR, "d8819cdab6f954dd"),
    "moving, in float64": ((6_001, True, 6, np.float64), room.NEAR, "1a4ba1d2301e02e6"),
    "from afar": ((3_001, True), room.FAR, "fa9f1eef11690e1f"),
    "a corridor": ((2_500, False, 4), room.NEAR, "d0b3e4ff10bbf87b"),
}


# Float64 points compile a second time, and the corridor's search is long for the reference.
SLOW = ("moving, in float64", "a corridor")
CASES = [pytest.param(case, marks=[pytest.mark.slow] if case in SLOW else []) for case in GOLDEN]


def digest(*given, **options):
    return rig.calibrate(*given, **options).digest


@pytest.mark.parametrize(("device", "context"), DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_golden_digests(case, device, context):
    scene, guess, golden = GOLDEN[case]
    with context():
        result = rig.calibrate(*room.scanned(*scene), guess, device)
    assert result.converged and result.device.startswith(device)
    assert result.unobservable == (("x",) if case == "a corridor" else ())
    assert np.abs(result.transform - room.MOUNT)[1:].max() < 0.003
    assert result.digest == golden


def test_one_point_changes_the_digest():
    source, target, _ = room.scanned(5_003, False)
    moved = target.points.copy()
    moved[77] = np.nextafter(moved[77], np.float32(99))
    assert digest(source, moved, None, room.NEAR, "cpu") != digest(source, target, None, room.NEAR, "cpu")


@pytest.fixture(scope="module")
def untidy():
    """Crowded and empty cells, outliers, no returns, times out of order and a gap in the trajectory."""
    scene, rng = scenes.planted(140_001, 5, outliers=0.1), np.random.default_rng(0)
    clouds = []
    for cloud, count in ((scene.source, None), (scene.target, 9_001)):
        order = rng.permutation(len(cloud))[:count]
        points, times = cloud.points[order], cloud.times[order]
        points[::97], points[1::101, 1], points[2::103, 2], points[3::1007] = 0, np.nan, np.inf, 3e30
        times[4::109], times[5::113], points[6::1009] = np.nan, 99.0, 1e-42
        clouds.append(rig.Cloud(points, times))
    known = (scene.trajectory.times < 4) | (scene.trajectory.times > 5)
    given = (
        *clouds,
        rig.Trajectory(scene.trajectory.times[known], scene.trajectory.poses[known]),
        scene.guess(),
    )
    result = rig.calibrate(*given, "reference")
    assert result.converged and scenes.errors(result.transform, scene.transform)[1] < 0.002
    return given, result.digest


@pytest.mark.parametrize("threads", [1, 2, 3, 7, 16])
@pytest.mark.slow
def test_any_thread_count_gives_the_references_bits(untidy, threads):
    assert digest(*untidy[0], "cpu", threads) == untidy[1]


@pytest.mark.parametrize(("device", "context"), DEVICES[1:])
@pytest.mark.slow
def test_the_size_of_a_launch_changes_nothing(untidy, monkeypatch, device, context):
    def spans(gpu, count, factor=1):
        return [(first, min(count, first + 4096)) for first in range(0, count, 4096)]

    monkeypatch.setattr(cpu, "_POINTS_PER_CALL", 1024)
    with context():
        if device == "cuda":
            monkeypatch.setattr(backend(devices.resolve(device)), "_spans", spans)
        assert digest(*untidy[0], device) == untidy[1]


@pytest.mark.slow
def test_callers_on_several_threads_and_after_a_fork(untidy):
    with ThreadPoolExecutor(3) as callers:
        assert set(callers.map(lambda _: digest(*untidy[0], "cpu", 2), range(6))) == {untidy[1]}
    if "fork" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("fork")
        answers = context.SimpleQueue()
        child = context.Process(target=lambda: answers.put(digest(*untidy[0], "cpu", 2)), daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0 and answers.get() == untidy[1]


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("scatter_m", [0.2, 300.0], ids=["crowded", "scattered"])
@pytest.mark.slow
def test_every_level_of_the_map_gives_the_references_planes(monkeypatch, scatter_m, threads):
    """Scattered points have a block each, and overflow the first table."""
    source, target, _ = room.scanned(30_000, False)
    extra = np.random.default_rng(1).normal(2, scatter_m, (60_000, 3)).astype(np.float32)
    problem = make_problem(np.concatenate([source.points, extra]), target.points[:3000], None, 0.5)
    tables, allocate = [], voxel_map._allocate
    monkeypatch.setattr(voxel_map, "_allocate", lambda *given: tables.append(given[-1]) or allocate(*given))
    engines = cpu.Backend(problem, threads), Reference(problem)
    for stage in (multistart.finest_stage(0.25), *(Stage(level, level, 0.1, 0.25) for level in (1, 2, 3))):
        for engine in engines:
            (solver := GaussNewton(engine, 0.25)).begin(stage, None)
            solver.evaluate(Estimate.from_transform(room.MOUNT), 0.1)
        fast, reference = (engine.planes() for engine in engines)
        assert np.array_equal(fast, reference) and fast.any()
    assert (tables.count(0) > 1) == (scatter_m > 1)


@pytest.mark.parametrize(("device", "context"), DEVICES[1:])
@pytest.mark.parametrize("count", [1, 33, 513, 17_001])
def test_the_linearization_has_the_references_bits(count, device, context):
    rng = np.random.default_rng(count)
    points, centres, normals, velocities, rates = rng.normal(size=(5, count, 3))
    poses = rng.normal(size=(count, 7))
    poses[:, 3:] /= np.linalg.norm(poses[:, 3:], axis=1, keepdims=True)
    given = (
        points,
        centres,
        normals,
        poses,
        rng.random(count) * 10.0 ** rng.integers(-160, 1, count),
        room.MOUNT,
    )
    expected = rig.linearize(*given, velocities=velocities, rates=rates, device="reference")
    with context():
        found = rig.linearize(*given, velocities=velocities, rates=rates, device=device, threads=3)
    for name in ("residuals", "jacobian", "hessian", "gradient"):
        assert getattr(found, name).tobytes() == getattr(expected, name).tobytes()


@pytest.mark.parametrize("capability", [75, 89, 90])
@pytest.mark.slow
def test_the_kernels_compile(capability):
    pytest.importorskip("cuda.core")
    assert nvrtc.cubin(cuda_source.source(), capability)[:4] == b"\x7fELF"
