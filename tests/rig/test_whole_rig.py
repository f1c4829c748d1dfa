"""Several sensors and scenes at once, and a trajectory from the scans themselves."""

import contextlib
import json

import numpy as np
import pytest
from support import emulation
from support.rig_files import ROBOT

from bitforbit import Error, rig
from bitforbit.studies.rig import scenes

MOUNTS = {
    "left": scenes.transform((2, 20, 80), (0, 0.6, -0.4)),
    "right": scenes.transform((0, 5, -40), (0, -1, 0)),
}
GUESSES = {name: scenes.transform((1, 0, 1), (0.05, 0, 0)) @ mount for name, mount in MOUNTS.items()}


def parked(seed, world="yard", mounts=MOUNTS, points=8_000):
    made = {
        name: scenes.planted(points, seed + at, at_rest=True, world=world, mount=mount)
        for at, (name, mount) in enumerate(mounts.items())
    }
    return {"top": made["left"].source} | {name: scene.target for name, scene in made.items()}


def test_the_joint_solution_its_loops_its_urdf_and_its_merged_cloud(tmp_path):
    both = [parked(0), parked(5)]
    result = rig.calibrate_all(both, GUESSES)
    assert result.converged and len(result.pairs) == 6 and len(result.loops) == 4
    assert {len(loop.sensors) for loop in result.loops} == {2, 3}
    assert all(0 < loop.error_m < 0.01 and loop.error_deg < 0.1 for loop in result.loops)
    (tmp_path / "robot.urdf").write_text(ROBOT)
    folder = result.save(tmp_path / "out", scenes=both, tree=rig.load_tree(tmp_path / "robot.urdf"))
    for name, mount in MOUNTS.items():
        assert (abs(result.mounts[name] - mount)[:3, 3] < 5 * np.array(result.deviations[name][:3])).all()
        for file in ("rig.urdf", "robot.urdf"):
            np.testing.assert_allclose(
                rig.load_transform(folder / file, entry=f"top:{name}"), mount, atol=0.002
            )
    assert json.loads((folder / "rig.json").read_text())["digest"] == result.digest
    merged = rig.load_cloud(folder / "merged-1.ply").points
    assert len(merged) == 24_000 and np.quantile(merged[16_000:, 2], 0.1) == pytest.approx(-1.8, abs=0.03)


@pytest.mark.slow
def test_one_scene_fixes_what_another_leaves_free():
    corridor = parked(0, "corridor")
    alone = rig.calibrate_all(corridor, GUESSES)
    assert not alone.converged and "No scene fixes x of left" in alone.doubt
    together = rig.calibrate_all([corridor, parked(3)], GUESSES)
    assert together.converged and abs(together.mounts["left"] - MOUNTS["left"]).max() < 0.003


def test_a_sensor_that_moved_between_scenes_is_noticed():
    bumped = MOUNTS | {"right": scenes.transform((0, 0, 3), (0, 0, 0)) @ MOUNTS["right"]}
    result = rig.calibrate_all([parked(0), parked(5, mounts=bumped)], GUESSES)
    assert "The pairs disagree" in result.doubt and max(loop.error_deg for loop in result.loops) > 2.5


@pytest.mark.slow
def test_a_sensor_that_shares_nothing_is_named():
    result = rig.calibrate_all(
        parked(0) | {"rear": np.random.default_rng(0).uniform(100, 200, (500, 3))}, GUESSES
    )
    assert "connects rear to top" in result.doubt and set(result.mounts) == set(MOUNTS)


@pytest.mark.parametrize(
    ("device", "context"),
    [
        pytest.param("reference", contextlib.nullcontext, marks=pytest.mark.slow),
        pytest.param("cuda", emulation.gpu, marks=pytest.mark.slow, id="emulated"),
        pytest.param("cuda", contextlib.nullcontext, marks=pytest.mark.gpu, id="cuda"),
    ],
)
def test_a_whole_rig_has_the_same_bits_everywhere(device, context):
    scene = parked(0)
    with context():
        digest = rig.calibrate_all(scene, GUESSES, device=device).digest
    assert digest == rig.calibrate_all(scene, GUESSES, device="cpu").digest


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1], "a dict of names"),
        ({}, "hold 0 sensors"),
        ({"a": np.ones((5, 3))}, "sensor a has 5 real returns"),
    ],
)
def test_bad_scenes_are_named(given, message):
    with pytest.raises(Error, match=message):
        rig.calibrate_all(given)
