"""Answers that must not be trusted, deviations that must cover an error, and searches without a guess."""

import functools
import math
import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.rig_files import ROBOT

from bitforbit import Error, rig
from bitforbit.rig import golden as room
from bitforbit.rig.results import summary
from bitforbit.rig.solver import cross_checks, trajectory_check
from bitforbit.rig.solver.gauss_newton import Estimate
from bitforbit.rig.solver.problem import make_problem
from bitforbit.rig.solver.visibility import View
from bitforbit.studies.rig import scenes, workloads

planted = functools.cache(scenes.planted)
RIGHT_0003 = scenes.transform((-0.59, 45.81, -86.40), (-0.050, -0.580, -0.433))


def assert_near(result, truth, degrees, metres):
    angle, distance = scenes.errors(result.transform, truth)
    assert result.converged and not result.unobservable, result.doubt
    assert angle <= degrees and distance <= metres


def straight(speed_m_s):
    return scenes.sampled(lambda t: (Rotation.identity(len(t)), np.outer(t, [speed_m_s, 0, 0])))


def creeping(t):
    return Rotation.from_euler("z", 0.2 * np.sin(t[:, None])), np.outer(t + 0.8 * np.sin(t), [1, 0, 0])


def during(cloud, first_s, last_s):
    inside = (cloud.times >= first_s) & (cloud.times < last_s)
    return rig.Cloud(cloud.points[inside], cloud.times[inside])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "voxel_m"),
    [("0003_right_half.npy", None), *(("0003_right.pcd", voxel_m) for voxel_m in (None, 0.75, 1.0))],
)
def test_a_street_does_not_let_the_answer_slide(shared, target, voxel_m):
    folder, guess = shared / "rig" / "cases", "0 -0.46 -0.47 0 0 -90 deg"
    result = rig.calibrate(folder / "0003_top.pcd", folder / target, None, guess, voxel_m=voxel_m)
    assert_near(result, RIGHT_0003, 0.5, 0.07)


@pytest.mark.slow
def test_a_real_room_needs_no_guess_and_gets_a_fine_voxel(shared):
    result = rig.calibrate(*(shared / "rig" / "cases" / f"room_{role}.npy" for role in ("source", "target")))
    assert_near(result, scenes.transform((0, 0, 180), (0.3, 0.2, -0.1)), 0.05, 0.002)
    assert result.voxel_m == 0.125


@pytest.mark.slow
@pytest.mark.parametrize("side", workloads.CAR_MOUNTS)
def test_the_car_needs_no_guess(shared, side):
    result = rig.calibrate(*(shared / "rig" / "car" / f"{name}.pcd" for name in ("top", side)))
    assert_near(result, workloads.CAR_MOUNTS[side], 0.5, 0.05)


def test_a_sensor_upside_down_is_found_from_a_wrong_guess_which_is_noted():
    scene = planted(10_000, at_rest=True)
    result = rig.calibrate(scene.source, scene.target, None, scene.guess(170))
    assert_near(result, scene.transform, 0.05, 0.005)
    assert "from the guess" in summary.warnings(result, summary.Frames("a", "b"))[0]


@pytest.mark.parametrize("faces", [6, 4], ids=["a bare room", "a corridor"])
def test_a_symmetric_scene_is_ambiguous_without_a_guess(faces):
    source, target, _ = room.scanned(10_000, False, faces)
    result = rig.calibrate(source.points, target.points)
    assert not result.converged and "ambiguous" in result.doubt and "Give a guess" in result.doubt


def test_a_view_tells_occupied_from_empty_from_hidden_space():
    rays = np.random.default_rng(0).normal(size=(3, 60_000))
    view = View(5 * rays / np.linalg.norm(rays, axis=0), 0.25)
    asked = np.outer([0.8, 0.36, 0.48], [2.0, 5.0, 8.0])
    assert view.near(asked).tolist() == [False, True, False]
    assert view.seen_through(asked).tolist() == [True, False, False]


@pytest.mark.parametrize(("late_s", "ahead_m", "words"), [(0.01, 0, "10 ms earlier"), (0, 0.1, "(-0.10, ")])
def test_deviations_cover_an_error_of_the_trajectory_or_its_mount(late_s, ahead_m, words):
    scene, mount = planted(30_000), scenes.transform((0, 0, 0), (ahead_m, 0, 0))
    poses = rig.Trajectory(scene.trajectory.times + late_s, scene.trajectory.poses, mount)
    result = rig.calibrate(scene.source, scene.target, poses, scene.guess())
    errors = np.append((result.transform - scene.transform)[:3, 3], result.offset_s - scene.offset_s)
    assert result.converged and words in result.notes[0] and abs(errors).max() > 0.005
    assert (abs(errors) < 3 * np.array(result.deviations)[[0, 1, 2, 6]]).all()


@pytest.mark.slow
def test_poses_that_are_a_sweep_late_are_named():
    scene = planted(60_000)
    poses = rig.Trajectory(scene.trajectory.times + 0.1, scene.trajectory.poses)
    result = rig.calibrate(scene.source, scene.target, poses, scene.guess())
    assert not result.converged and "100 ms earlier" in result.doubt


def checked(scene, poses, plain):
    problem = make_problem(scene.source, scene.target, poses, None)
    return trajectory_check.check(
        problem, Estimate.from_transform(scene.transform, scene.offset_s), slice(0, 7), plain
    )


@pytest.mark.slow
def test_what_exact_poses_seem_to_ask_for_agrees_with_its_deviation():
    checks = [checked(scene := scenes.planted(6_000, seed), scene.trajectory, True) for seed in range(24)]
    ratios = [(each.shift / np.linalg.norm(each.spreads, axis=0))[[0, 1, 5, 6]] for each in checks]
    rms = np.sqrt(np.mean(np.square(ratios), 0))
    assert not any(each.significant for each in checks) and rms.min() > 0.55 and rms.max() < 1.5, rms


@pytest.mark.slow
def test_the_check_foresees_how_other_poses_move_the_answer():
    scene, mount = planted(30_000), scenes.transform((0, 0, 0.05), (0.01, 0, 0))
    poses = rig.Trajectory(scene.trajectory.times + 0.002, scene.trajectory.poses, mount)
    right, wrong = (
        Estimate.from_transform(result.transform, result.offset_s)
        for each in (scene.trajectory, poses)
        for result in [rig.calibrate(scene.source, scene.target, each, scene.guess())]
    )
    off = abs(checked(scene, poses, plain=False).shift - right.step_from(wrong))
    assert wrong.offset_s - right.offset_s > 0.0015
    assert (off < [0.002] * 3 + [0.0002] * 3 + [0.0003]).all(), off


@functools.cache
def cluttered(points=60_000):
    """A slow drive, on which wrong poses smear few planes, and outliers hide it."""
    return scenes.planted(points, trajectory=scenes.sampled(creeping), outliers=0.2, noise_m=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("off_m", [(0, 0, 0), (0.2, 0, 0), (0, 0.2, 0)])
def test_a_mount_that_is_20_cm_off_is_caught_in_clutter(off_m):
    scene = cluttered()
    poses = rig.Trajectory(scene.trajectory.times, scene.trajectory.poses, scenes.transform((0, 0, 0), off_m))
    check = checked(scene, poses, plain=False)
    assert check.significant == any(off_m)
    assert np.allclose(check.correction.translation, np.negative(off_m), atol=0.04)


@pytest.mark.slow
def test_poses_that_are_50_ms_late_are_named_in_clutter():
    scene = cluttered()
    poses = rig.Trajectory(scene.trajectory.times + 0.05, scene.trajectory.poses)
    result = rig.calibrate(scene.source, scene.target, poses, scene.guess())
    assert not result.converged and re.search(r"(49|50|51) ms earlier", result.doubt)


def sector(cloud, mount, middle_deg, width_deg):
    """The points within an angle of some heading in the source's frame."""
    x, y, _ = (cloud.points @ mount[:3, :3].T).T
    inside = abs(np.angle((x + 1j * y) / np.exp(1j * np.radians(middle_deg)), deg=True)) < width_deg / 2
    return rig.Cloud(cloud.points[inside], cloud.times[inside])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("late_s", "left_m"), [(0, 0), (0.002, 0), (0.007, 0), (0.05, 0), (0, 0.05), (0, 0.2)]
)
def test_a_front_and_a_rear_sensor_are_not_sure_of_what_rests_on_the_poses(late_s, left_m):
    scene, mount = cluttered(120_000), scenes.transform((0, 0, 0), (0, left_m, 0))
    front, rear = sector(scene.source, np.eye(4), 0, 200), sector(scene.target, scene.transform, 180, 200)
    poses = rig.Trajectory(scene.trajectory.times + late_s, scene.trajectory.poses, mount)
    result = rig.calibrate(front, rear, poses, scene.guess())
    errors = np.append((result.transform - scene.transform)[:3, 3], result.offset_s - scene.offset_s)
    assert result.converged == (late_s < 0.01), result.doubt
    assert (abs(errors) < 3 * np.array(result.deviations)[[0, 1, 2, 6]]).all()


@pytest.mark.slow
def test_poses_that_are_late_by_too_little_to_be_named_still_widen_the_offset():
    scene = planted(200_000, outliers=0.0)
    poses = rig.Trajectory(scene.trajectory.times + 0.0003, scene.trajectory.poses)
    result = rig.calibrate(scene.source, scene.target, poses, scene.guess())
    assert result.converged and not result.notes
    assert 0.0002 < result.offset_s - scene.offset_s < 3 * result.deviations.offset_s < 0.003


@pytest.mark.slow
def test_a_rear_sensor_is_not_turned_to_the_front_where_more_ground_overlaps():
    scene = scenes.planted(90_000, trajectory=scenes.sampled(creeping), outliers=0.1, noise_m=0.03)
    front, rear = sector(scene.source, np.eye(4), 0, 120), sector(scene.target, scene.transform, 180, 120)
    result = rig.calibrate(front, rear, scene.trajectory, scene.guess(12))
    degrees, metres = scenes.errors(result.transform, scene.transform)
    assert degrees < 13 and (metres < 0.15 or not result.converged)


def test_half_a_drive_counts_by_what_it_knows():
    """The half has half of the information on x, and a hundred and first of that on the offset."""
    half, other = np.eye(7), np.diag([1.0] * 6 + [100.0])
    sized = cross_checks.as_error_of_whole(np.array([2.0, 0, 0, 0, 0, 0, 5]), half, half + other, slice(0, 7))
    assert np.allclose(sized, [2, 0, 0, 0, 0, 0, 0.5])


def test_a_brief_recording_cannot_fix_the_offset():
    scene = planted(200_000, outliers=0.0)
    result = rig.calibrate(
        during(scene.source, 2, 2.4), during(scene.target, 2, 2.4), scene.trajectory, scene.guess()
    )
    assert "offset" in result.unobservable and result.deviations.offset_s == math.inf


@pytest.mark.parametrize("speed_m_s", [2, 3, 5])
def test_a_steady_drive_has_no_nan_and_names_all_that_it_leaves_free(tmp_path, speed_m_s):
    scene = scenes.planted(10_000, speed_m_s, trajectory=straight(speed_m_s))
    result = rig.calibrate(scene.source, scene.target, scene.trajectory, scene.guess())
    assert np.isfinite(result.covariance).all() and result.undetermined == ("x", "offset")
    assert rig.load(folder := result.save(tmp_path / "out")).digest == result.digest
    assert "UNOBSERVABLE: x, offset" in (folder / "mount.urdf").read_text()


@pytest.mark.slow
def test_a_mount_that_rests_on_the_clocks_needs_a_guess_and_patches_no_urdf(tmp_path):
    scene = scenes.planted(10_000, 5, trajectory=straight(5))
    (tmp_path / "robot.urdf").write_text(ROBOT)
    names = {"source_frame": "top", "target_frame": "left", "tree": rig.load_tree(tmp_path / "robot.urdf")}
    result = rig.calibrate(scene.source, scene.target, scene.trajectory, scene.guess())
    folder = result.save(tmp_path / "out", **names)
    assert result.converged and not (folder / "robot.urdf").exists()
    assert "only if the clock offset is 0 s, so the URDF is not" in (folder / "calibration.json").read_text()
    result = rig.calibrate(scene.source, scene.target, scene.trajectory)
    assert not result.converged and "too steady or too brief to tell x from the clock offset" in result.doubt


def test_a_parked_cars_mount_does_not_rest_on_the_clocks():
    scene = scenes.planted(10_000, trajectory=scenes.sampled(scenes.parked))
    result = rig.calibrate(scene.source, scene.target, scene.trajectory, scene.guess())
    assert result.unobservable == ("offset",) and not summary.rests_on_clocks(result)


def test_sweeps_taken_one_after_the_other_are_not_assumed_to_be_at_rest():
    scene, sweep_s = planted(10_000, at_rest=True), np.linspace(0, 0.1, 10_000)

    def calibrated(later_s, **options):
        clouds = rig.Cloud(scene.source.points, sweep_s), rig.Cloud(scene.target.points, sweep_s + later_s)
        return rig.calibrate(*clouds, None, scene.guess(), **options)

    assert "0.10 s apart" in calibrated(0.1).doubt
    assert calibrated(0.03).converged and calibrated(0.1, at_rest=True).converged


def test_sweeps_that_show_motion_need_a_trajectory():
    scene = planted(200_000, outliers=0.0)
    result = rig.calibrate(during(scene.source, 2, 2.4), during(scene.target, 2, 2.4), None, scene.guess())
    assert not result.converged and "The source moved" in result.doubt


def test_distant_clocks_get_a_suggestion_that_works():
    scene = planted(30_000)
    given = scene.source, rig.Cloud(scene.target.points, scene.target.times + 37), scene.trajectory
    with pytest.raises(Error, match=r"--initial-offset-s -36\.97"):
        rig.calibrate(*given, scene.guess())
    result = rig.calibrate(*given, scene.guess(), initial_offset_s=-37)
    assert result.converged and result.offset_s == pytest.approx(scene.offset_s - 37, abs=2e-4)
    diagnosis = rig.diagnose(result, *given)
    assert diagnosis.offsets_s[diagnosis.costs.argmin()] == pytest.approx(result.offset_s)
