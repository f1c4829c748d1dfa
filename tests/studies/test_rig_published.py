"""The baseline must be a real solver, or a speed-up over it would mean nothing."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp
from support import emulation

from bitforbit import Error
from bitforbit.rig import Cloud, Trajectory
from bitforbit.studies.rig import scenes, workloads
from bitforbit.studies.rig.published import cpu, matching, solver

ON_A_GPU = [
    pytest.param(emulation.gpu, marks=pytest.mark.slow, id="emulated"),
    pytest.param(contextlib.nullcontext, marks=pytest.mark.gpu, id="real"),
]


def rows_of(count):
    rng = np.random.default_rng(count)
    points, centres, places = rng.uniform(-30, 30, (3, count, 3))
    normals, turns = (
        each / np.linalg.norm(each, axis=1)[:, None] for each in (rng.normal(size=(count, k)) for k in (3, 4))
    )
    return matching.Rows(points, centres, normals, np.hstack([places, turns]), rng.random(count))


@pytest.mark.parametrize(("offset_s", "outliers"), [(0.0237, 0.0), (-0.131, 0.1)])
@pytest.mark.slow
def test_it_finds_a_planted_mount_and_offset(offset_s, outliers):
    scene = scenes.planted(15_000, offset_s=offset_s, outliers=outliers)
    answer = solver.calibrate(scene.source, scene.target, scene.trajectory, scene.guess())
    error = workloads.deviation(scene, answer.transform, answer.offset_s)
    assert error.over(workloads.Deviation(0.05, 0.003, 0.001)) <= 1
    assert answer.held_out_median_m < 0.02
    # The original made 26 uploads and 129 linearisations. More would flatter our speed-up.
    assert answer.tally.linearisations <= 129 and (outliers or answer.tally.matchings <= 26)


def test_it_needs_times():
    cloud = Cloud(np.ones((5, 3)))
    with pytest.raises(Error, match="each point's time"):
        solver.calibrate(cloud, cloud, scenes.sampled(scenes.weaving), np.eye(4))


def test_its_poses_are_scipys():
    turns, times = Rotation.random(9, 0), np.arange(9.0) ** 1.5
    poses = np.tile(np.eye(4), (9, 1, 1))
    poses[:, :3, :3], poses[:, 0, 3] = turns.as_matrix(), times
    wanted = np.linspace(0, times[-1], 101)
    found = matching.Path(Trajectory(times, poses)).at(wanted)
    assert (Rotation.from_quat(found[3:].T) * Slerp(times, turns)(wanted).inv()).magnitude().max() < 1e-12
    np.testing.assert_allclose(found[0], wanted, atol=1e-12)


def test_its_differences_are_the_analytic_jacobian():
    rows = rows_of(40_001)  # more than one block
    turns, weights = Rotation.from_quat(rows.poses[:, 3:]), rows.sqrt_weights[:, None]
    mounted = rows.points @ scenes.MOUNT[:3, :3].T + scenes.MOUNT[:3, 3]
    local = turns.inv().apply(rows.normals)
    distances = ((turns.apply(mounted) + rows.poses[:, :3] - rows.plane_points) * rows.normals).sum(1)
    expected = weights * np.column_stack([local, np.cross(mounted, local), distances])
    lineariser = cpu.Lineariser(rows, 2)
    np.testing.assert_allclose(lineariser.linearise(scenes.MOUNT), expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(lineariser.residuals(scenes.MOUNT), expected[:, 6], rtol=0, atol=1e-12)


def test_its_sums_are_in_row_order():
    # Products of float32 values are exact, so this holds whether or not NumPy fuses them.
    rng = np.random.default_rng(0)
    rows = (
        (rng.normal(size=(20_011, 7)) * 10 ** rng.uniform(-3, 3, (20_011, 1)))
        .astype(np.float32)
        .astype(float)
    )
    in_order = np.cumsum(rows[:, :, None] * rows[:, None, :], axis=0)[-1]
    assert (cpu.normal_equations(rows) == in_order).all()
    assert (cpu.normal_equations(rows[::-1].copy()) != in_order).any()


@pytest.mark.parametrize("machine", ON_A_GPU)
def test_both_linearisers_give_the_same_bits(machine):
    with machine():
        from bitforbit.studies.rig.published import cuda

        lineariser = cuda.Lineariser(0)
        for count in 1003, 0, 1, 128:
            rows = rows_of(count)
            lineariser.upload(rows)
            expected = cpu.Lineariser(rows, 1).linearise(scenes.MOUNT)
            assert lineariser.linearise(scenes.MOUNT).tobytes() == expected.tobytes()


@pytest.mark.parametrize("capability", [75, 89, 90])
def test_its_kernel_compiles(capability):
    pytest.importorskip("cuda.core")
    from bitforbit.core import nvrtc

    assert b".text.linearise" in nvrtc.cubin(
        Path(cpu.__file__).with_name("linearise.cu").read_text(), capability
    )
