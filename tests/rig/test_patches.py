"""The last fit of a rig at rest: on synthetic surfaces with known gaps, and in a real room."""

import contextlib

import numpy as np
import pytest
from support import emulation

from bitforbit import rig
from bitforbit.rig import golden as room
from bitforbit.rig.solver import patches
from bitforbit.rig.solver.gauss_newton import IDENTITY, Estimate
from bitforbit.rig.solver.patch_fit import PatchFit
from bitforbit.rig.solver.problem import make_problem
from bitforbit.studies.rig import scenes

ROOM = scenes.transform((0, 0, 180), (0.3, 0.2, -0.1))


def rings_on_a_wall(x_m, heights_m):
    y, z = np.meshgrid(np.arange(-3, 3, 0.02), heights_m)
    return np.array([np.full(y.size, x_m), y.ravel(), z.ravel()])


def test_a_gap_does_not_depend_on_where_the_rings_lie():
    heights_m = np.arange(0, 2, 0.2)
    source, target = rings_on_a_wall(5.0, heights_m), rings_on_a_wall(5.03, heights_m + 0.07)
    found = patches.find(source, target, IDENTITY, 0.25, range(2))
    assert len(found.gaps_m) > 50
    assert np.allclose((found.normals * found.gaps_m).T, [0.03, 0, 0], rtol=0, atol=1e-9)


def test_two_rings_around_a_pillar_are_no_surface():
    angles = np.arange(0, 6.28, 0.02)
    ring = np.array([5 + 0.4 * np.cos(angles), 0.4 * np.sin(angles), np.full(len(angles), 0.01)])
    assert not len(patches.find(ring, ring * [[1], [1], [3]], IDENTITY, 0.25, range(4)).gaps_m)


@pytest.mark.slow
@pytest.mark.parametrize("world", ["yard", "corridor"])
def test_a_push_is_pulled_back_unless_the_scene_lets_it_slide(world):
    scene = scenes.planted(20_000, at_rest=True, world=world)
    start = Estimate.from_transform(scene.transform).moved([0, 0.05, 0.05, 0.01, 0, 0.01, 0])
    fit = PatchFit(make_problem(scene.source, scene.target, None, None), start).fit(start)
    assert fit.firm == (world == "yard")
    assert (fit.covariance[0, 0] > 0.15**2) == (world == "corridor")
    assert abs(fit.estimate.matrix() - scene.transform)[1:3].max() < 0.005


@pytest.mark.slow
def test_the_upper_part_of_a_real_room_is_not_pulled_onto_the_lower(shared):
    """Planes alone leave it 3.7 degrees off."""
    source, target = (np.load(shared / "rig" / "cases" / f"room_{role}.npy") for role in ("source", "target"))
    low_m, high_m = np.quantile(target[:, 2], [0.5, 0.9])
    result = rig.calibrate(source[source[:, 2] > low_m - 0.1], target[target[:, 2] < high_m], None, ROOM)
    degrees, metres = scenes.errors(result.transform, ROOM)
    assert result.converged and degrees < 0.1 and metres < 0.005


@pytest.mark.slow
@pytest.mark.parametrize(
    ("points", "rings", "heading_deg", "from_deg"), [(30_000, 16, 70, -10), (10_000, 8, 80, 10)]
)
def test_a_few_patches_do_not_overrule_planes_that_disagree(points, rings, heading_deg, from_deg):
    """Part of a narrow view has moved by 30 cm. The patches follow it, and the planes do not."""
    scene = scenes.planted(points, at_rest=True, rings=rings, noise_m=0.02)
    rotation, translation = scene.transform[:3, :3], scene.transform[:3, 3]
    seen = scene.target.points @ rotation.T + translation
    bearings_deg = (np.degrees(np.arctan2(seen[:, 1], seen[:, 0])) - heading_deg + 180) % 360 - 180
    seen[(bearings_deg > from_deg) & (seen[:, 2] > -1.6), 1] += 0.3
    target = ((seen - translation) @ rotation)[abs(bearings_deg) < 40].astype(np.float32)
    result = rig.calibrate(scene.source, target, None, scene.guess())
    assert not result.converged or scenes.errors(result.transform, scene.transform)[1] < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["reference", "cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_fit_on_patches_has_one_digest(device):
    source, target, _ = room.scanned(5_003, False)
    blurred = target.points + np.float32(0.1) * (np.arange(5_003) % 4 == 0)[:, None]  # So planes disagree.
    with emulation.gpu() if device == "emulated" else contextlib.nullcontext():
        result = rig.calibrate(source.points, blurred, None, room.NEAR, device.replace("emulated", "cuda"))
    assert result.converged and min(result.deviations[:3]) >= 0.005  # Only patches add this much.
    assert result.digest == "a815812712366519"
