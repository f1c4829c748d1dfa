"""Transforms in other tools' files, trees of frames, and the patched URDF."""

from xml.etree import ElementTree

import numpy as np
import pytest
from rig.test_saving import calibration, from_urdf
from scipy.spatial.transform import Rotation
from support.rig_files import ROBOT, UNIX_S, bag

from bitforbit import Error, rig
from bitforbit.studies.rig.scenes import transform

LEFT = transform((0, 45, 90), (0, 0.6, -0.4))
SAVED = transform(np.degrees([-0.073724, 0.786949, 1.607770]), (-0.001327, 0.568703, -0.395786))
GUESSES = {
    "MID360_config.json": ({}, LEFT),
    "apollo.yaml": ({}, LEFT),
    "autoware_sensor_kit.yaml": (
        {"entry": "velodyne_top_base_link:velodyne_left_base_link"},
        transform(np.degrees([-0.02, 0.71, 1.575]), (0, 0.56362, -0.30555)),
    ),
    "fast_lio.yaml": ({}, transform((0, 0, 90), (0, 0.6, -0.4))),
    "kitti_calib_imu_to_velo.txt": ({}, transform((0, 0, 0), (-0.81, 0.32, -0.80))),
    "nuscenes.json": (
        {"quaternion_order": "wxyz"},
        transform((-1.388, 0.338, -89.884), (0.943713, 0, 1.84023)),
    ),
    "own_mount.urdf": ({}, SAVED),
    "own_ros1.launch": ({}, SAVED),
    "static_transform_args.txt": ({}, LEFT),
    "tf_echo.txt": ({}, LEFT),
}


@pytest.mark.parametrize("name", GUESSES)
def test_other_tools_files_serve_as_a_guess_and_as_a_mount(shared, tmp_path, name):
    (options, expected), path = GUESSES[name], shared / "rig" / "cases" / "guesses" / name
    np.testing.assert_allclose(rig.load_transform(path, **options), expected, atol=2e-3)
    assert rig.info(path, **options).kind == "transform"
    (poses := tmp_path / "poses.csv").write_text(
        "t,x,y,z,qx,qy,qz,qw\n0.5,0,0,0,0,0,0,1\n0.6,1,0,0,0,0,0,1\n"
    )
    options = {key.replace("entry", "mount_entry"): value for key, value in options.items()}
    np.testing.assert_allclose(rig.load_trajectory(poses, mount=path, **options).mount, expected, atol=2e-3)


@pytest.mark.parametrize("name", ["mount.urdf", "ros1.launch", "ros2.launch.py", "static_transform.sh"])
def test_our_own_exports_are_read_back(tmp_path, name):
    folder = rig.save(result := calibration(), tmp_path / "out", source_frame="top", target_frame="left")
    np.testing.assert_allclose(
        rig.load_tree(folder / name).between("top", "left"), result.transform, atol=1e-12
    )


def test_kittis_mount_is_turned_to_start_at_the_lidar(tmp_path):
    (mount := tmp_path / "calib_imu_to_velo.txt").write_text("R: 1 0 0 0 1 0 0 0 1\nT: -0.81 0.32 -0.80\n")
    (poses := tmp_path / "poses.tum").write_text("0.5 0 0 0 0 0 0 1\n0.6 1 0 0 0 0 0 1\n")
    assert rig.load_trajectory(poses, mount=mount).mount[:3, 3].tolist() == [0.81, -0.32, 0.8]


def joints(path):
    """Each link's pose in base_link, by other code than the product's."""
    poses = {"base_link": np.eye(4)}
    for joint in ElementTree.parse(path).findall("joint"):
        origin = {} if joint.find("origin") is None else joint.find("origin").attrib
        xyz, rpy = (np.array(origin.get(key, "0 0 0").split(), float) for key in ("xyz", "rpy"))
        poses[joint.find("child").get("link")] = poses[joint.find("parent").get("link")] @ transform(
            np.degrees(rpy), xyz
        )
    return poses


@pytest.fixture
def robot(tmp_path):
    (tmp_path / "robot.urdf").write_text(ROBOT)
    return tmp_path / "robot.urdf"


@pytest.mark.parametrize(
    ("source", "target", "moved"),
    [("top", "left", "left"), ("top", "kit", "top"), ("left", "right", "right")],
)
def test_the_patched_urdf_has_the_mount_and_changes_one_joint(robot, tmp_path, source, target, moved):
    tree, before, result = rig.load_tree(robot), joints(robot), calibration()
    np.testing.assert_allclose(
        tree.between(source, target), np.linalg.inv(before[source]) @ before[target], atol=1e-12
    )
    folder = result.save(tmp_path / "out", source_frame=source, target_frame=target, tree=tree)
    after = joints(folder / "robot.urdf")
    np.testing.assert_allclose(np.linalg.inv(after[source]) @ after[target], result.transform, atol=1e-12)
    assert [name for name in before if not np.array_equal(before[name], after[name])] == [moved]
    assert "<!-- the roof -->" in (folder / "robot.urdf").read_text()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n"), ("iso-8859-1", "\n")])
def test_the_patched_urdf_keeps_every_other_byte(robot, tmp_path, encoding, newline):
    """As CAD exports them, with a tag over several lines; and with markup that only looks like a joint."""
    old = "<origin\n      xyz='0 0.6 0.1'\n      rpy='0 0.7 1.5' />"
    decoys = '<!-- <joint name="é"> --><gazebo a="1 > 0"><![CDATA[<origin/>]]><joint name="port"/></gazebo>'
    content = ROBOT.replace('<origin xyz="0 0.6 0.1" rpy="0 0.7 1.5"/>', old)
    content = f"<?xml version='1.0' encoding='{encoding}'?>\n" + content.replace("<!-- the roof -->", decoys)
    before, after = (part.replace("\n", newline) for part in content.split(old))
    robot.write_bytes(content.replace("\n", newline).encode(encoding))
    for name in ("first", "again"):
        tree = rig.load_tree(robot)
        robot = calibration().save(tmp_path / name, source_frame="top", target_frame="left", tree=tree)
        text = (robot := robot / "robot.urdf").read_bytes().decode(encoding)
        assert text.startswith(before) and text.endswith(after) and text.count("Made by bitforbit") == 1
        assert text.count("\n") == text.count(newline)
        poses = joints(robot)
        assert np.allclose(np.linalg.inv(poses["top"]) @ poses["left"], calibration().transform)


def test_an_origin_may_be_a_quaternion(robot):
    robot.write_text(ROBOT.replace('rpy="0 0.7 1.5"', 'quat_xyzw="0 0 1 0"'))
    assert np.allclose(rig.load_transform(robot, entry="kit:left"), transform((0, 0, 180), (0, 0.6, 0.1)))


XML_LAUNCH = """<launch>
  <arg name="base" default="top"/> <let name="y" value="0.6"/>
  <node pkg="tf" type="static_transform_publisher"
        args="0 $(var y) -0.4 1.5708 0.7854 0 $(arg base) left 10"/>
</launch>"""
PYTHON_LAUNCH = """
PARENT = 'top'
def generate_launch_description():
    return LaunchDescription([
        Node(executable='static_transform_publisher', arguments=['--z', '9', '--frame-id', 'top',
             '--child-frame-id', 'gps']),
        Node(arguments=['--y', '0.6', '--z', '-0.4', '--yaw', '1.5708', '--pitch', '0.7854',
             '--frame-id', PARENT, '--child-frame-id', 'left'], executable='static_transform_publisher'),
        Node(executable='static_transform_publisher', arguments=['1', '0', '0', '0', '0', '0', 'top', 'imu']),
        Node(executable='rviz2', arguments=['-d', 'package://van/van.rviz']),
    ])
"""


@pytest.mark.parametrize(
    ("name", "content", "frames", "computed"),
    [
        ("a.launch", XML_LAUNCH, ("left", "top"), (' default="top"', "")),
        ("a.launch.py", PYTHON_LAUNCH, ("gps", "imu", "left", "top"), ("'top'\n", "name()\n")),
    ],
    ids=["XML", "Python"],
)
def test_launch_files_as_people_write_them(tmp_path, name, content, frames, computed):
    (path := tmp_path / name).write_text(content)
    tree = rig.load_tree(path)
    assert tree.frames == frames
    np.testing.assert_allclose(tree.between("top", "left"), LEFT, atol=1e-4)
    path.write_text(content.replace(*computed))
    with pytest.raises(Error, match="Write their values out"):
        rig.load_tree(path)


def test_joints_in_macros_need_xacro(robot):
    robot.write_text('<robot xmlns:xacro="http://ros.org/wiki/xacro"><xacro:VLP-16 name="top"/></robot>')
    with pytest.raises(Error, match="Run `xacro`"):
        rig.load_tree(robot)


def test_the_result_is_written_relative_to_any_frame(robot, tmp_path):
    result, names = (
        calibration(),
        {"source_frame": "top", "target_frame": "left", "tree": rig.load_tree(robot)},
    )
    rotation, translation, *links = from_urdf(result.save(tmp_path / "out", relative_to="base_link", **names))
    expected = joints(robot)["top"] @ result.transform
    assert links == ["base_link", "left"] and np.allclose(translation, expected[:3, 3])
    assert (rotation * Rotation.from_matrix(expected[:3, :3]).inv()).magnitude() < 1e-12
    with pytest.raises(Error, match="moves with the target"):
        result.save(tmp_path / "other", relative_to="left", **names)
    with pytest.raises(Error, match="the source hangs from the target"):
        result.save(tmp_path / "other", relative_to="base_link", **names | {"target_frame": "kit"})


@pytest.mark.parametrize("storage", ["ros1", "mcap"])
def test_a_bags_static_transforms_are_a_tree(tmp_path, storage):
    with bag(path := tmp_path / ("a.bag" if storage == "ros1" else "a"), storage) as out:
        for child, pose in (("left", np.eye(4)), ("top", transform((0, 0, 30), (1, 0, 2))), ("left", LEFT)):
            out.write(
                "/tf_static",
                UNIX_S,
                out.new("tf2_msgs/TFMessage", [out.pose("TransformStamped", 0, pose, child)]),
            )
    expected = np.linalg.inv(transform((0, 0, 30), (1, 0, 2))) @ LEFT
    np.testing.assert_allclose(rig.load_transform(path, entry="top:left"), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("old", "new", "entry", "message"),
    [
        ("", "", None, "Choose two, as parent:child"),
        ("", "", "top:rear", "has no frame 'rear'"),
        ("", "", "top:wheel", "the joint axle moves"),
        ('xyz="0 0 0.5"', 'xyz="0 0 ${height}"', "top:left", "run `xacro`"),
        ('xyz="0 0 0.5"', 'xyz="0 0.5"', "top:left", "malformed origin"),
        ('"kit"/><child link="top"', '"top"/><child link="top"', "top:left", "form a loop"),
        ('<child link="right"', '<child link="left"', "top:left", "twice"),
        ("</robot>", "", "top:left", "not valid XML"),
        ("<robot", '<!DOCTYPE a [<!ENTITY b "c">]><robot', "top:left", "entities"),
        ("</robot>", "<a>" * 99 + "</a>" * 99 + "</robot>", "top:left", "nested over 64"),
    ],
)
def test_a_tree_that_cannot_answer_says_why(robot, old, new, entry, message):
    robot.write_text(ROBOT.replace(old, new))
    with pytest.raises(Error, match=message):
        rig.load_transform(robot, entry=entry)


def test_poses_nanoseconds_apart_are_one_pose(tmp_path):
    rows = [
        f"{1_700_000_000_000_000_000 + 5000000 * (n // 2) + 4 * (n % 2)},{n // 2 + n % 2 * 4e-8},0,0,0,0,0,1"
        for n in range(8)
    ]
    (path := tmp_path / "poses.csv").write_text("\n".join(["timestamp_ns,x,y,z,qx,qy,qz,qw", *rows, ""]))
    assert rig.load_trajectory(path).poses[:, 0, 3].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#WERT!", "#NAME?", "########"])
def test_a_spreadsheets_error_is_no_comment(tmp_path, cell, row):
    rows = [f"{cell if n == row else 0.5 + n},{n},0,0,0,0,0,1" for n in range(4)]
    (path := tmp_path / "poses.csv").write_text("\n".join(["#time,x,y,z,qx,qy,qz,qw", *rows, ""]))
    with pytest.raises(Error, match=f"line {row + 2}: '{cell[:4]}"):
        rig.load_trajectory(path)
