"""Interpolation against SciPy's, and the analytic Jacobian against central differences."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp

from bitforbit import Error, rig
from bitforbit.studies.rig import scenes


def tumbling(seed, origin=(0, 0, 0), epoch_s=0.0):
    """Poses that are up to half a turn apart."""
    rng = np.random.default_rng(seed)
    poses = np.tile(np.eye(4), (40, 1, 1))
    poses[:, :3, :3] = Rotation.from_quat(rng.normal(size=(40, 4))).as_matrix()
    poses[:, :3, 3] = rng.normal(size=(40, 3)) + origin
    return rig.Trajectory(epoch_s + np.cumsum(rng.uniform(0.1, 0.3, 40)), poses)


def by_scipy(trajectory, times):
    rotations = Slerp(trajectory.times, Rotation.from_matrix(trajectory.poses[:, :3, :3]))(times)
    return rotations, np.stack(
        [np.interp(times, trajectory.times, axis) for axis in trajectory.poses[:, :3, 3].T], 1
    )


@pytest.mark.parametrize(("origin", "epoch_s"), [((0, 0, 0), 0.0), ((6e5, 9e6, 30), 1.7e9)])
def test_poses_are_scipys(origin, epoch_s):
    trajectory = tumbling(0, origin, epoch_s)
    times = np.r_[trajectory.times, np.random.default_rng(1).uniform(*trajectory.times[[0, -1]], 500)]
    poses, (rotations, positions) = rig.interpolate(trajectory, times).poses, by_scipy(trajectory, times)
    assert np.abs(poses[:, :3] - positions).max() < 1e-8
    assert (Rotation.from_quat(poses[:, 3:]) * rotations.inv()).magnitude().max() < 1e-12


def test_a_body_and_its_mount_give_the_sensors_poses():
    body, mount = tumbling(2), scenes.transform((10, -20, 100), (1.0, 0.2, 1.5))
    poses = rig.interpolate(rig.Trajectory(body.times, body.poses, mount), body.times).poses
    assert np.allclose(poses[:, :3], (body.poses @ mount)[:, :3, 3], rtol=0, atol=1e-12)
    assert np.allclose(
        Rotation.from_quat(poses[:, 3:]).as_matrix(), (body.poses @ mount)[:, :3, :3], atol=1e-12
    )


@pytest.mark.parametrize("time", [-1.0, 5.0, 20.0, np.nan])
def test_a_time_outside_the_poses_or_in_a_gap_is_rejected(time):
    whole = scenes.sampled(scenes.weaving)
    known = (whole.times < 4) | (whole.times > 6)
    with pytest.raises(Error, match="has no pose at"):
        rig.interpolate(rig.Trajectory(whole.times[known], whole.poses[known]), [1.0, time])


@pytest.mark.parametrize("seed", range(3))
def test_all_seven_columns_are_central_differences(seed):
    rng, trajectory, mount = np.random.default_rng(seed), tumbling(seed), scenes.MOUNT
    points, centres, normals = rng.normal(size=(3, 700, 3)) * [[[10]], [[10]], [[1]]]
    roots, segments = rng.random(700), rng.integers(0, 39, 700)
    times = trajectory.times[segments] + rng.uniform(0.01, 0.09, 700)

    def residuals(step):
        in_source = Rotation.from_rotvec(step[3:6]).apply(points @ mount[:3, :3].T + mount[:3, 3]) + step[:3]
        rotations, positions = by_scipy(trajectory, times + step[6])
        return roots * np.sum(normals * (rotations.apply(in_source) + positions - centres), 1)

    poses, velocities, rates = rig.interpolate(trajectory, times)
    found = rig.linearize(points, centres, normals, poses, roots, mount, velocities=velocities, rates=rates)
    differences = np.stack([residuals(step) - residuals(-step) for step in 1e-6 * np.eye(7)], 1) / 2e-6
    assert np.allclose(found.residuals, residuals(np.zeros(7)), rtol=0, atol=1e-11)
    assert np.allclose(found.jacobian, differences, rtol=1e-6, atol=1e-6)
    assert np.allclose(found.hessian, found.jacobian.T @ found.jacobian, rtol=1e-11)
    assert np.allclose(found.gradient, found.jacobian.T @ found.residuals, rtol=1e-11)


def five_arrays(count=4):
    up = np.tile([0.0, 0, 1], (count, 1))
    poses = np.tile([0.0, 0, 0, 0, 0, 0, 1], (count, 1))
    return {
        "points": 3 * up,
        "plane_points": up,
        "normals": up,
        "poses": poses,
        "sqrt_weights": np.ones(count),
    }


@pytest.mark.parametrize("count", [0, 4])
def test_five_arrays_are_enough(count):
    found = rig.linearize(**five_arrays(count))
    assert found.residuals.tolist() == [2] * count
    assert found.jacobian.tolist() == [[0, 0, 1, 0, 0, 0, 0]] * count
    assert found.gradient.tolist() == [0, 0, 2 * count, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("normals", np.ones((3, 3)), r"normals has shape \(3, 3\)"),
        ("points", 1.0, "points has shape"),
        ("sqrt_weights", [1, 1, np.nan, 1], "sqrt_weights holds NaN"),
        ("poses", np.ones((4, 7)), "not of unit length"),
        ("transform", 2 * np.eye(4)[:3], "scales or shears"),
    ],
)
def test_bad_arrays_are_named(name, value, message):
    with pytest.raises(Error, match=message):
        rig.linearize(**five_arrays() | {name: value})
