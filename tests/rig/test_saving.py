"""Each export is read by another parser and applied to points, so a confused direction fails."""

import json
import math
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields, replace
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from package.released.samples import unpacked
from scipy.spatial.transform import Rotation

from bitforbit import Error, audit
from bitforbit.core import manifest
from bitforbit.rig.results import plots
from bitforbit.rig.results.calibration import Calibration, Deviations, Diagnosis, Residuals
from bitforbit.rig.results.storage import load, save
from bitforbit.studies.rig.scenes import transform

POINTS = np.random.default_rng(0).uniform(-50, 50, (20, 3))
AWKWARD = "no: #x <b>&amp; --> 'a' \"b\" `id` $HOME; \\ é\U0001f697 coding: rot13"


def calibration(angles=(-4.22, 45.08, 91.85), translation=(1e-5, 0.572, -0.404), **changes):
    result = Calibration(
        transform(angles, translation),
        0.0251234567891,
        True,
        None,
        (),
        np.zeros((0, 7)),
        Deviations(1e-4, 2e-4, 3e-4, 1e-3, 2e-3, 3e-3, 1e-5),
        np.diag(np.arange(1, 8) * 1e-9),
        Residuals(1000, 900, 800, 0.0101),
        Residuals(200, 180, 160, 0.0102),
        0.05,
        17,
        np.eye(4),
        0.5,
        2000,
        "cpu",
        "a processor",
        0.25,
    )
    return replace(result, **changes)


def unconverged():
    return calibration(
        converged=False,
        doubt="The clouds do not overlap.\nGive --initial.",
        unobservable=("z", "offset"),
        free_directions=np.eye(7)[[2, 6]],
        deviations=Deviations(1e-4, 2e-4, math.inf, 1e-3, 2e-3, 3e-3, math.inf),
        held_out=Residuals(0, 0, 0, math.nan),
    )


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def from_document(fields):
    matrix = np.array(fields["T_source_target"])
    assert matrix.dtype == float
    return Rotation.from_matrix(matrix[:3, :3]), matrix[:3, 3], fields["source_frame"], fields["target_frame"]


def from_ros1(words):
    *numbers, parent, child = words
    return Rotation.from_quat(np.array(numbers[3:], float)), np.array(numbers[:3], float), parent, child


def from_ros2(words):
    given = dict(zip(words[::2], words[1::2], strict=True))
    flags = ["x", "y", "z", "qx", "qy", "qz", "qw", "frame-id", "child-frame-id"]
    return from_ros1([given[f"--{flag}"] for flag in flags])


def run_script(folder, version):
    """The arguments that the script gives to a fake ROS command."""
    if not (shell := shutil.which("sh")):
        pytest.skip("no shell")
    program = folder.parent / ("rosrun" if version == "1" else "ros2")
    program.write_text(f"#!{shell}\nprintf '%s\\n' \"$@\"\n")
    program.chmod(0o755)
    environment = {"PATH": str(folder.parent), "ROS_VERSION": version}
    done = subprocess.run([shell, folder / "static_transform.sh"], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    words = done.stdout.decode().splitlines()
    return words[words.index("static_transform_publisher") + 1 :]


def from_ros2_launch(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "launch", SimpleNamespace(LaunchDescription=list))
        patch.setitem(sys.modules, "launch_ros.actions", SimpleNamespace(Node=dict))
        [node] = runpy.run_path(folder / "ros2.launch.py")["generate_launch_description"]()
    assert node["name"].isidentifier() and node["name"].isascii()
    return from_ros2(node["arguments"])


def from_urdf(folder):
    robot = ElementTree.parse(folder / "mount.urdf")
    xyz, rpy = (np.array(robot.find("joint/origin").get(key).split(), float) for key in ("xyz", "rpy"))
    links = [robot.find(f"joint/{role}").get("link") for role in ("parent", "child")]
    assert [link.get("name") for link in robot.findall("link")] == links
    return Rotation.from_euler("xyz", rpy), xyz, *links


READERS = {
    "json": lambda folder: from_document(strict_json(folder / "calibration.json")),
    "yaml": lambda folder: from_document(yaml.safe_load((folder / "calibration.yaml").read_bytes())),
    "rosrun": lambda folder: from_ros1(run_script(folder, "1")),
    "ros2 run": lambda folder: from_ros2(run_script(folder, "2")),
    "ros1 launch": lambda folder: from_ros1(
        shlex.split(ElementTree.parse(folder / "ros1.launch").find("node").get("args"))
    ),
    "ros2 launch": from_ros2_launch,
    "urdf": from_urdf,
}


class Shown(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("angles", [(-4.22, 45.08, 91.85), (20, 90, -30), (10, -90, 70), (180, 0, 0)])
def test_every_export_takes_target_points_into_the_source(tmp_path, reader, angles):
    folder = save(calibration(angles), tmp_path / "out", source_frame="top", target_frame="left")
    rotation, translation, parent, child = READERS[reader](folder)
    expected = Rotation.from_euler("xyz", angles, degrees=True).apply(POINTS) + np.array(
        [1e-5, 0.572, -0.404]
    )
    np.testing.assert_allclose(rotation.apply(POINTS) + translation, expected, rtol=0, atol=1e-12)
    assert (parent, child) == ("top", "left")


@pytest.mark.parametrize("reader", READERS)
def test_frame_names_stay_text(tmp_path, reader):
    folder = save(unconverged(), tmp_path / "out", source_frame=AWKWARD, target_frame="1.0")
    assert READERS[reader](folder)[2:] == (AWKWARD, "1.0")


@pytest.mark.parametrize("name", ["", " ", "a\nb", "a\udcffb", "$(env HOME)", "${x}", "a:=b", "--help", 3])
def test_a_name_that_ros_cannot_carry_is_rejected(tmp_path, name):
    with pytest.raises(Error, match="target frame is named"):
        save(calibration(), tmp_path / "out", target_frame=name)
    assert not any(tmp_path.iterdir())


def test_json_and_yaml_say_the_same_in_full_precision(tmp_path):
    result = calibration()
    folder = save(result, tmp_path / "out")
    stored = strict_json(folder / "calibration.json")
    assert stored == yaml.safe_load((folder / "calibration.yaml").read_bytes())
    assert (stored["T_source_target"], stored["offset_s"]) == (result.transform.tolist(), result.offset_s)
    np.testing.assert_allclose(stored["T_target_source"], np.linalg.inv(result.transform), atol=1e-15)
    for rotation in (
        Rotation.from_quat(stored["quaternion_xyzw"]),
        Rotation.from_euler("xyz", stored["roll_pitch_yaw_deg"], degrees=True),
    ):
        np.testing.assert_allclose(rotation.as_matrix(), result.transform[:3, :3], atol=1e-14)


def test_infinite_deviations_are_valid_json_and_yaml(tmp_path):
    folder = save(unconverged(), tmp_path / "out")
    assert strict_json(folder / "calibration.json")["deviations"]["z_m"] == "Infinity"
    assert yaml.safe_load((folder / "calibration.yaml").read_bytes())["deviations"]["z_m"] == math.inf


@pytest.mark.parametrize(("result", "warned"), [(calibration(), False), (unconverged(), True)])
def test_every_file_states_its_direction_and_its_warnings(tmp_path, result, warned):
    folder = save(result, tmp_path / "out", source_frame="top", target_frame="left")
    files = [file for file in folder.iterdir() if file.name != manifest.NAME]
    assert len(files) == 7
    for file in files:
        text = Shown(folder).text if file.suffix == ".html" else file.read_text()
        text = " ".join(text.replace("#", " ").split())
        assert "from the target's frame, left, into the source's frame, top" in text, file
        for warning in ("NOT CONVERGED", "The clouds do not overlap.", "UNOBSERVABLE: z, offset"):
            assert (warning in text) == warned, file
        assert ("Add 0.025123 s to the times of left" in text) != warned, file


@pytest.mark.parametrize(
    "result",
    [calibration(), unconverged(), calibration(offset_s=0.0, deviations=Deviations(1, 1, 1, 1, 1, 1, None))],
)
def test_loading_gives_back_every_field(tmp_path, result):
    loaded = load(save(result, tmp_path / "out"))
    assert loaded.digest == result.digest == load(tmp_path / "out" / "calibration.json").digest
    for field in fields(result):
        read, written = getattr(loaded, field.name), getattr(result, field.name)
        np.testing.assert_equal(*(getattr(one, "__dict__", one) for one in (read, written)))


def test_format_1_is_still_read(tmp_path):
    unpacked("calibration-1", tmp_path)
    loaded = load(tmp_path)
    assert (loaded.digest, loaded.unobservable) == ("4cf1346a2c8d80e1", ("z", "offset"))
    assert loaded.roll_pitch_yaw_deg == pytest.approx((-4.22, 45.08, 91.85))
    assert loaded.deviations.z_m == math.inf


def test_an_edited_calibration_is_noticed(tmp_path):
    folder = save(calibration(), tmp_path / "out")
    assert audit.verify(folder).ok
    path, body = folder / "calibration.json", manifest.read(folder, "calibration", 1).body
    path.write_text(path.read_text().replace("0.572", "0.573"))
    assert not audit.verify(folder).ok
    with pytest.raises(Error, match="has changed"):
        load(folder)
    manifest.write(folder, "calibration", 1, body)
    with pytest.raises(Error, match="do not have the digest"):
        load(folder)
    path.write_text("{}")
    manifest.write(folder, "calibration", 1, body)
    with pytest.raises(Error, match="incomplete or malformed"):
        load(folder)
    manifest.write(folder, "calibration", 2, body)
    with pytest.raises(Error, match="Upgrade"):
        load(folder)


def test_only_a_calibration_is_overwritten(tmp_path):
    folder = save(calibration(), tmp_path / "out")
    with pytest.raises(Error, match="already holds a calibration"):
        save(unconverged(), folder)
    assert not load(save(unconverged(), folder, overwrite=True)).converged
    (folder / "mine.txt").touch()
    with pytest.raises(Error, match=r"mine\.txt"):
        save(calibration(), folder, overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("wrong", [{"result": np.eye(4)}, {"diagnosis": 1}, {"inputs": ["a"]}])
def test_wrong_arguments_are_named(tmp_path, wrong):
    with pytest.raises(Error, match=f"{next(iter(wrong))} is a"):
        save(**{"result": calibration(), "path": tmp_path / "out"} | wrong)


def diagnosis(points, residuals, offsets=11):
    offsets_s = np.linspace(-0.1, 0.1, offsets)
    return Diagnosis(points, points + 1, points, 10 * residuals, residuals, offsets_s, offsets_s**2)


def test_the_report_has_its_plots_and_escapes_text(tmp_path):
    inputs = {"<i>source": "<script>x</script>\udcff.pcd"}
    seen = diagnosis(POINTS, POINTS[:, 0] / 1e3)
    shown = Shown(save(calibration(), tmp_path / "out", diagnosis=seen, target_frame=AWKWARD, inputs=inputs))
    assert shown.tags.count("img") == 3 and not {"script", "b", "i"} & set(shown.tags)
    assert all(text in shown.text for text in (AWKWARD, "<script>x</script>", "45.0800", "25.123 ms"))


@pytest.mark.parametrize(("count", "pictures"), [(0, 0), (1, 1), (20, 1)])
def test_a_report_is_made_when_nothing_matched(tmp_path, count, pictures):
    seen = diagnosis(POINTS[:count], np.full(count, np.nan), offsets=0)
    assert Shown(save(unconverged(), tmp_path / "out", diagnosis=seen)).tags.count("img") == pictures


@pytest.mark.slow
def test_clouds_in_utm_are_drawn_as_near_the_origin():
    centred = POINTS - np.median(POINTS, axis=0)
    near, far = (
        plots.clouds(diagnosis(np.round(centred * 64) / 64 + origin, POINTS[:, 0]))
        for origin in (0, np.array([412_345, 9_876_543, 20]))
    )
    assert near.png == far.png
    assert "(412345, 9876543, 20)" in far.caption
