"""Scenes that do not fix the answer, clouds that do not fit, and bad arguments."""

import math

import numpy as np
import pytest

from bitforbit import Error, rig
from bitforbit.core import devices
from bitforbit.rig import golden as room
from bitforbit.studies.rig import scenes


def solved(scene):
    result = rig.calibrate(scene.source, scene.target, scene.trajectory, scene.guess())
    assert result.converged and len(result.free_directions) == len(result.unobservable)
    return result


@pytest.mark.parametrize("rings", [0, 16])
def test_a_floor_fixes_only_height_and_tilt(rings):
    scene = scenes.planted(20_000, at_rest=True, world="floor", rings=rings)
    result, guess = solved(scene), scene.guess()
    assert result.unobservable == ("x", "y", "yaw")
    assert [math.isinf(deviation) for deviation in result.deviations[:6]] == [
        True,
        True,
        False,
        False,
        False,
        True,
    ]
    assert np.allclose(result.transform[2], scene.transform[2], rtol=0, atol=1e-3)
    assert np.allclose(result.transform[:2, 3], guess[:2, 3], rtol=0, atol=1e-3)
    rotation = result.transform[:3, :3] @ guess[:3, :3].T
    assert abs(rotation[1, 0] - rotation[0, 1]) < 1e-4


@pytest.mark.parametrize(("points", "rings"), [(20_000, 0), (20_000, 8), (100_000, 16)])
@pytest.mark.slow
def test_a_corridor_leaves_its_length_at_the_guess(points, rings):
    scene = scenes.planted(points, at_rest=True, world="corridor", rings=rings)
    result = solved(scene)
    assert result.unobservable == ("x",) and result.deviations.x_m == math.inf
    assert np.allclose(
        result.translation_m, [scene.guess()[0, 3], *scene.transform[1:3, 3]], rtol=0, atol=3e-3
    )


def test_a_parked_car_has_no_offset_but_its_mount_is_found():
    scene = scenes.planted(30_000, trajectory=scenes.sampled(scenes.parked))
    result = solved(scene)
    assert result.unobservable == ("offset",) and result.offset_s == 0
    assert [math.isinf(deviation) for deviation in result.deviations] == [False] * 6 + [True]
    assert scenes.errors(result.transform, scene.transform)[1] < 0.002


def test_jitter_in_a_parked_cars_poses_is_no_motion():
    scene = scenes.planted(30_000, trajectory=scenes.sampled(scenes.parked))
    poses = scene.trajectory.poses.copy()
    poses[:, :3, 3] += np.random.default_rng(0).normal(0, 0.002, (len(poses), 3))
    result = rig.calibrate(
        scene.source, scene.target, rig.Trajectory(scene.trajectory.times, poses), scene.guess()
    )
    assert result.unobservable == ("offset",) and result.offset_s == 0


def test_a_constant_twist_trades_the_offset_for_the_mount():
    scene = scenes.planted(30_000, trajectory=scenes.sampled(scenes.circling))
    result = solved(scene)
    assert result.unobservable == ("offset",) and result.offset_s == 0
    assert math.isinf(result.deviations.x_m) and math.isinf(result.deviations.yaw_deg)
    # The truth lies along the free direction.
    along = result.free_directions[0] * scene.offset_s
    assert np.allclose(result.transform[:3, 3] + along[:3], scene.transform[:3, 3], rtol=0, atol=0.002)


@pytest.mark.slow
def test_clouds_that_do_not_meet_are_an_error():
    source, target, _ = room.scanned(5_000, False)
    with pytest.raises(Error, match="do not overlap"):
        rig.calibrate(source, target.points + np.float32(200))
    with pytest.raises(Error, match="do not overlap"):
        rig.calibrate(*np.random.default_rng(0).uniform(-20, 20, (2, 5_000, 3)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_another_scene_on_the_same_ground_is_never_a_confident_answer(seed):
    scene = scenes.planted(20_000, seed, at_rest=True)
    result = rig.calibrate(scene.source, scene.source.points * np.float32([1.3, -0.8, 1]))
    assert not result.converged and "contradict" in result.doubt and "NOT CONVERGED" in repr(result)
    assert set(result.deviations[:6]) == {math.inf}


def test_an_inverted_guess_is_named():
    scene = scenes.planted(20_000, at_rest=True, mount=scenes.transform((3, 12, 90), (0.6, -0.4, -0.3)))
    with pytest.raises(Error, match="near the inverse of the guess"):
        rig.calibrate(scene.source, scene.target, initial=np.linalg.inv(scene.transform))


SOURCE, TARGET, TRAJECTORY = room.scanned(3_000, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": np.zeros((500, 3)), "trajectory": None}, "source has 0 real returns among 500"),
        ({"target": np.empty((0, 3)), "trajectory": None}, "target has 0 real returns"),
        ({"target": np.ones((500, 4))}, r"points has shape \(500, 4\)"),
        ({"target": TARGET.points}, "target has no times"),
        ({"target": rig.Cloud(1000 * TARGET.points, TARGET.times)}, "Give them in metres"),
        ({"target": rig.Cloud(TARGET.points, TARGET.times + 3600)}, "time zone"),
        ({"trajectory": TRAJECTORY.poses}, r"rig\.Trajectory\(times, poses\)"),
        ({"initial": room.NEAR.T}, "Transpose it"),
        ({"initial": np.diag([1, 1, -1, 1])}, "reflection"),
        ({"initial": np.full((4, 4), np.nan)}, "NaN"),
        ({"initial": [1, 2, 3]}, r"shape \(3,\)"),
        ({"voxel_m": 0}, "voxel_m is 0"),
        ({"threads": 0}, "threads is 0"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(Error, match=message):
        rig.calibrate(**{"source": SOURCE, "target": TARGET, "trajectory": TRAJECTORY} | changes)


def test_a_missing_gpu_is_an_error():
    if not devices.cuda_problem():
        pytest.skip("this machine has a GPU")
    with pytest.raises(Error, match=r"NVIDIA|CUDA|GPU"):
        rig.calibrate(SOURCE, TARGET, TRAJECTORY, room.NEAR, "cuda")


def test_the_cost_along_the_offset_is_least_at_the_answer():
    result = rig.calibrate(SOURCE, TARGET, TRAJECTORY, room.NEAR)
    diagnosis = rig.diagnose(result, SOURCE, TARGET, TRAJECTORY)
    assert diagnosis.offsets_s[np.argmin(diagnosis.costs)] == pytest.approx(room.OFFSET_S, abs=1e-3)
    assert (
        np.nanmedian(abs(diagnosis.residuals_after_m))
        < 0.015
        < np.nanmedian(abs(diagnosis.residuals_before_m))
    )
