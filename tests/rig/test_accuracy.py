"""Planted mounts and offsets in synthetic scenes, and the real scans of a car."""

import functools

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bitforbit import rig
from bitforbit.rig.solver import trajectory_check
from bitforbit.rig.solver.gauss_newton import IDENTITY
from bitforbit.studies.rig import scenes, workloads
from bitforbit.studies.rig.workloads import CAR_BOUND, PLANTED_BOUND, Deviation

planted = functools.cache(scenes.planted)
SHIPPED = {  # initial_extrinsic.txt
    "left": scenes.transform((0, 0, 90), (-0.0676, 0.6258, -0.3515)),
    "right": scenes.transform((0, 0, -90), (-0.0001, -0.4633, -0.4660)),
}


def solved(scene, bound, guess=None):
    result = rig.calibrate(
        scene.source, scene.target, scene.trajectory, scene.guess() if guess is None else guess
    )
    deviation = workloads.deviation(scene, result.transform, result.offset_s)
    assert result.converged and not result.unobservable and deviation.over(bound) <= 1, (
        result,
        str(deviation),
    )
    return result


def twice(cloud, trajectory=None):
    return scenes.Planted(cloud, cloud, trajectory, np.eye(4), 0.0)


def on_another_grid(scene, guess, seed):
    shift = scenes.transform((0, 0, 0), np.random.default_rng(seed).uniform(-1, 1, 3))
    source = rig.Cloud(scene.source.points + shift[:3, 3])
    return scenes.Planted(source, scene.target, None, shift @ scene.transform, 0.0), shift @ guess


@pytest.mark.slow
@pytest.mark.parametrize("outliers", [0.0, 0.2])
def test_a_planted_mount_and_offset(outliers):
    result = solved(planted(outliers=outliers), PLANTED_BOUND)
    for residuals in (result.fitted, result.held_out):
        assert residuals.inlier_share == pytest.approx(1 - outliers, abs=0.04)
        assert residuals.rms_m == pytest.approx(0.01, rel=0.2)
    assert result.fitted.points == result.source_points == 200_000


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_from_45_degrees_off(seed):
    scene = planted(outliers=0.2)
    solved(scene, PLANTED_BOUND, scene.guess(45, 0.5, seed))


@pytest.mark.parametrize("offset_s", [-0.2, 0.0, 0.2])
@pytest.mark.slow
def test_offsets_of_either_sign(offset_s):
    solved(scenes.planted(30_000, offset_s=offset_s), PLANTED_BOUND)


@pytest.mark.slow
@pytest.mark.parametrize("drive", ["pose", "utm"])
def test_semi_synthetic_scans_along_the_real_drive(shared, drive):
    trajectory = rig.load_trajectory(shared / "rig" / "ins" / f"top_center_lidar-{drive}.txt")
    solved(scenes.planted(trajectory=trajectory), PLANTED_BOUND)


@pytest.mark.slow
def test_utm_unix_times_and_a_body_with_a_mount():
    scene, mount = planted(outliers=0.0), scenes.transform((1, 2, 90), (1.2, 0.1, 1.8))
    poses = scenes.transform((0, 0, 70), (6e5, 9e6, 40)) @ scene.trajectory.poses @ np.linalg.inv(mount)
    body = rig.Trajectory(scene.trajectory.times + 1.7e9, poses.round(6), mount)
    clouds = [rig.Cloud(cloud.points, cloud.times + 1.7e9) for cloud in (scene.source, scene.target)]
    solved(scenes.Planted(*clouds, body, scene.transform, scene.offset_s), PLANTED_BOUND)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_one_planted_sensor_given_twice(seed):
    """A point meets a plane averaged over many times, not itself. That leaves noise of 0.04 mm along x and y
    and 0.006 ms, so the bound is five standard deviations or more."""
    scene = scenes.planted(seed=seed)
    solved(twice(scene.source, scene.trajectory), Deviation(0.02, 2.5e-4, 3e-5))


@pytest.mark.slow
def test_errors_agree_with_the_reported_deviations(monkeypatch):
    """These poses are exact, so the share of the deviations that allows for their errors is left out."""
    exact = trajectory_check.Check(IDENTITY, False, np.zeros(7), np.zeros((7, 7)))
    monkeypatch.setattr(trajectory_check, "check", lambda *_: exact)
    ratios = []
    for seed in range(24):
        scene = scenes.planted(30_000, seed)
        result = solved(scene, workloads.planted_bound(30_000), scene.guess(seed=seed))
        rotation = Rotation.from_matrix(result.transform[:3, :3] @ scene.transform[:3, :3].T).as_rotvec(
            degrees=True
        )
        errors = [*(result.transform - scene.transform)[:3, 3], *rotation, result.offset_s - scene.offset_s]
        ratios.append(np.array(errors) / result.deviations)
    rms = np.sqrt(np.mean(np.square(ratios), 0))
    # Chi-square with 24 degrees of freedom puts each between these 999 times in 1,000.
    assert rms.min() > 0.55 and rms.max() < 1.5, rms


@pytest.fixture(scope="module")
def car(shared):
    return workloads.car(shared / "rig" / "car")


@pytest.mark.parametrize("side", SHIPPED)
def test_the_cars_files_from_the_shipped_guess(shared, side):
    folder = shared / "rig" / "car"
    result = rig.calibrate(folder / "top.pcd", folder / f"{side}.pcd", initial=SHIPPED[side])
    assert (
        result.converged
        and Deviation(*scenes.errors(result.transform, workloads.CAR_MOUNTS[side])).over(CAR_BOUND) <= 1
    )
    assert result.offset_s == 0 and result.deviations.offset_s is None


@pytest.mark.slow
@pytest.mark.parametrize("side", SHIPPED)
def test_the_car_wherever_the_grid_begins(car, side):
    for seed in range(20):
        for guess in (SHIPPED[side], car[side].guess(45, 0.5, seed)):
            scene, guess = on_another_grid(car[side], guess, seed)
            solved(scene, CAR_BOUND, guess)


@pytest.mark.parametrize("side", SHIPPED)
@pytest.mark.slow
def test_small_gicp_agrees_on_the_car(car, side):
    small_gicp, scene = pytest.importorskip("small_gicp"), car[side]
    clouds = [cloud.points.astype(np.float64) for cloud in (scene.source, scene.target)]
    from_gicp = small_gicp.align(*clouds, scene.guess(), downsampling_resolution=0.25).T_target_source
    assert (
        Deviation(*scenes.errors(solved(scene, CAR_BOUND, SHIPPED[side]).transform, from_gicp)).over(
            CAR_BOUND
        )
        <= 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("sensor", ["top", "left", "right"])
def test_one_real_scan_given_twice(car, sensor):
    scene = twice(car["left"].source if sensor == "top" else car[sensor].target)
    for seed in range(4):
        solved(scene, Deviation(0.05, 0.005), scene.guess(seed=seed))
