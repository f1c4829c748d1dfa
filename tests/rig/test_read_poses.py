"""Trajectories and transforms, against SciPy's rotations."""

import gzip
import hashlib
import json
from datetime import UTC, datetime

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.rig_files import UNIX_S, drive, quaternions, rows, yaml_bomb

from bitforbit import Error
from bitforbit.rig.io import info, load_trajectory, load_transform

TIMES, POSES = drive()
PLACES, XYZW = POSES[:, :3, 3], quaternions(POSES)
WXYZ = np.roll(XYZW, 1, 1)
ANGLES = Rotation.from_quat(XYZW).as_euler("xyz")
MATRICES = POSES[:, :3].reshape(-1, 12)
MOUNT = np.eye(4)
MOUNT[:3] = np.c_[Rotation.from_euler("xyz", [10, -20, 130], degrees=True).as_matrix(), [0.5, -1, 2.25]]
FLAT = " ".join(map(repr, MOUNT[:3].ravel().tolist()))
TURN = dict(zip("xyzw", quaternions(MOUNT[None])[0].tolist(), strict=True))


def assert_drive(trajectory, times=TIMES, poses=POSES):
    assert np.abs(trajectory.times - times).max() < 1e-6
    assert np.abs(trajectory.poses - poses).max() < 1e-8


def prefixed(prefix, names):
    return ",".join(prefix + name for name in names)


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("", [TIMES, PLACES, XYZW]),
        ("", [TIMES, PLACES, WXYZ]),
        ("", [TIMES * 1e6, MATRICES]),
        ("", [TIMES, POSES.reshape(-1, 16)]),
        ("# ground truth\n# timestamp tx ty tz qx qy qz qw", [TIMES, PLACES, XYZW]),
        ("t,r11,r12,r13,tx,r21,r22,r23,ty,r31,r32,r33,tz", [TIMES, MATRICES]),
        ("qw,qx,qy,qz,speed,Easting,Northing,Height,Time [ms]", [WXYZ, TIMES, PLACES, TIMES * 1e3]),
        ("time,x [mm],y [mm],z [mm],q0,q1,q2,q3", [TIMES, PLACES * 1000, WXYZ]),
        ("sec,nanosec,x,y,z,qx,qy,qz,qw", [TIMES // 1, TIMES % 1 * 1e9, PLACES, XYZW]),
        ("t,x,y,z,roll_deg,pitch_deg,yaw_deg", [TIMES, PLACES, np.degrees(ANGLES)]),
        ("t,x,y,z,Yaw (rad),Pitch (rad),Roll (rad)", [TIMES, PLACES, ANGLES[:, ::-1]]),
        (
            "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z [],"
            "v_RS_R_x [m s^-1]",
            [TIMES * 1e9, PLACES, WXYZ, TIMES],
        ),
        (
            f"%time,field.header.stamp,{prefixed('field.pose.pose.position.', 'xyz')},"
            f"{prefixed('field.pose.pose.orientation.', 'xyzw')},field.twist.twist.linear.x",
            [TIMES * 1e9 + 5e7, TIMES * 1e9, PLACES, XYZW, TIMES],
        ),
    ],
)
def test_layouts_that_need_no_option(tmp_path, header, columns):
    path = rows(tmp_path / "a.txt", *columns, header=header, separator="," if "," in header else " ")
    assert_drive(load_trajectory(path))
    assert info(path).kind == "trajectory"


@pytest.mark.parametrize(
    ("header", "columns", "flag", "options"),
    [
        ("t x y z roll pitch yaw", [TIMES, PLACES, ANGLES], "--angle-unit", {"angle_unit": "rad"}),
        (
            "",
            [TIMES, PLACES, ANGLES],
            "--columns",
            {"columns": "t,x,y,z,roll,pitch,yaw", "angle_unit": "rad"},
        ),
        ("", [TIMES, XYZW, PLACES], "line 1: the quaternion has length", {"columns": "t qx qy qz qw x y z"}),
        (
            "time t x y z qx qy qz qw",
            [TIMES + 1, TIMES, PLACES, XYZW],
            "could each be",
            {"columns": "_ t x y z qx qy qz qw"},
        ),
    ],
)
def test_layouts_that_need_one(tmp_path, header, columns, flag, options):
    path = rows(tmp_path / "a.txt", *columns, header=header)
    with pytest.raises(Error, match=flag):
        load_trajectory(path)
    assert_drive(load_trajectory(path, **options))


def test_times_that_do_not_tell_their_unit(tmp_path):
    path = rows(tmp_path / "a.txt", (TIMES - UNIX_S) * 1000, MATRICES)
    with pytest.raises(Error, match=r"--time-unit .*time_unit="):
        load_trajectory(path)
    assert_drive(load_trajectory(path, time_unit="ms"), TIMES - UNIX_S)
    with pytest.raises(Error, match="spreadsheet's days"):
        load_trajectory(rows(path, TIMES / 86400 + 25569, MATRICES))


def test_a_last_line_that_may_be_cut_is_noted(tmp_path):
    path = rows(tmp_path / "a.txt", TIMES, MATRICES)
    assert info(path).notes == ()
    path.write_text(path.read_text()[:-9])
    assert "line 20 has no line break" in info(path).notes[0]


@pytest.mark.parametrize("order", ["xyzw", "wxyz"])
@pytest.mark.slow
def test_a_quaternion_s_order_is_never_misread(tmp_path, order):
    """Whatever the mount and the axis of the turn, the file is read rightly or refused."""
    turned, rejected = Rotation.create_group("O"), 0
    for mount in (*turned, *Rotation.random(10, 0)):
        for turn in (ANGLES, ANGLES / 50, ANGLES[:, [0, 2, 1]]):
            poses = POSES.copy()
            poses[:, :3, :3] = (Rotation.from_euler("xyz", turn) * mount).as_matrix()
            path = rows(tmp_path / "a.txt", TIMES, PLACES, np.roll(quaternions(poses), order == "wxyz", 1))
            try:
                trajectory = load_trajectory(path)
            except Error as error:
                rejected += "--quaternion-order (the loader's quaternion_order=" in str(error)
                trajectory = load_trajectory(path, quaternion_order=order)
            assert_drive(trajectory, poses=poses)
    assert 50 < rejected < 102


def test_a_start_at_the_identity_and_the_ending_tum_settle_the_order(tmp_path):
    poses = POSES.copy()
    poses[:, :3, :3] = Rotation.random(20, 0).as_matrix()
    assert_drive(load_trajectory(rows(tmp_path / "a.tum", TIMES, PLACES, quaternions(poses))), poses=poses)
    poses[0] = np.eye(4)
    path = rows(tmp_path / "a.txt", TIMES, poses[:, :3, 3], np.roll(quaternions(poses), 1, 1))
    assert_drive(load_trajectory(path), poses=poses)


def test_kitti_takes_its_times_from_a_file(tmp_path):
    path = rows(tmp_path / "00.txt", MATRICES)
    with pytest.raises(Error, match="--times-file"):
        load_trajectory(path)
    np.savetxt(tmp_path / "times.txt", TIMES - UNIX_S, "%e")
    assert_drive(load_trajectory(path), TIMES - UNIX_S)
    with pytest.raises(Error, match=r"20 poses and .* 19 times"):
        load_trajectory(path, times_file=rows(tmp_path / "short.txt", TIMES[1:]))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").replace("-", "\N{MINUS SIGN}").encode("utf-16"),
        lambda text: ("sep=;\nFahrt über 2 km\n;;;\n" + text.replace(",", ";").replace(".", ",")).encode(
            "cp1252"
        ),
        lambda text: "".join(f'"{line}",,\n\n'.replace(",", '","', 7) for line in text.split()).encode(),
        lambda text: "\n".join([text.split()[0], *text.split()[:0:-1], text.split()[1]]).encode(),
    ],
)
def test_as_spreadsheets_save_it(tmp_path, save):
    path = rows(tmp_path / "a.csv", TIMES, PLACES, WXYZ, header="Time,X,Y,Z,QW,QX,QY,QZ", separator=",")
    clean = load_trajectory(path)
    path.write_bytes(save(path.read_text()))
    assert np.array_equal(load_trajectory(path).poses, clean.poses)
    assert np.array_equal(load_trajectory(path).times, TIMES)


@pytest.mark.parametrize(
    ("form", "offset_h", "ahead_h"),
    [("%Y-%m-%d-%H-%M-%S-%f", 0, 0), ("%Y-%m-%d %H:%M:%S.%f", 8, 8), ("%Y-%m-%dT%H:%M:%S.%f-03:30", 8, -3.5)],
)
def test_dates(tmp_path, form, offset_h, ahead_h):
    lines = rows(path := tmp_path / "a.txt", MATRICES).read_text().splitlines()
    dates = [datetime.fromtimestamp(time + 3600 * ahead_h, UTC).strftime(form) for time in TIMES]
    path.write_text("".join(f"{date} {line}\n" for date, line in zip(dates, lines, strict=True)))
    assert_drive(load_trajectory(path, utc_offset_h=offset_h))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines[:-1], lines[-1][:60]], "line 20: 8 values are expected"),
        (lambda lines: ["1700000000.0 NaN 0 0 0 0 0 1", *lines[1:]], "line 1: 'NaN' is not a number"),
        (lambda lines: ["1700000000.0 - - - - - - -", *lines[1:]], "line 1"),
        (lambda lines: lines + lines, "line 21: time goes back"),
        (lambda lines: [line[:10] + line[line.index(" ") :] for line in lines], "lost digits"),
        (lambda lines: [*lines, "1700000009.0 1,234 0 0 0 0 0 1"], "thousands"),
        (lambda lines: lines[:1], "one pose|quaternion-order"),
        (lambda lines: ["time lat lon alt qx qy qz qw", *lines], "latitude"),
        (lambda lines: ["time x y z roll pitch heading speed", *lines], "clockwise"),
    ],
)
def test_a_fault_is_rejected_with_its_line(tmp_path, change, message):
    path = rows(tmp_path / "a.txt", TIMES, PLACES, XYZW)
    path.write_text("\n".join(change(path.read_text().splitlines())))
    with pytest.raises(Error, match=message):
        load_trajectory(path)


@pytest.mark.parametrize(
    "lose",
    [np.float32, lambda x: float(str(np.float32(x))), lambda x: float(f"{x:g}"), lambda x: round(x, 1)],
)
@pytest.mark.parametrize("origin", [(500_000, 0, 0), (0, 5_400_000, 0)])
def test_utm_that_lost_its_digits(tmp_path, lose, origin):
    world = 3 * PLACES + origin
    assert len(load_trajectory(rows(tmp_path / "a.tum", TIMES, world.round(3), XYZW))) == 20
    path = rows(tmp_path / "a.tum", TIMES, np.vectorize(lose)(world), XYZW)
    with pytest.raises(Error, match="--allow-coarse"):
        load_trajectory(path)
    assert len(load_trajectory(path, allow_coarse=True)) == 20


@pytest.mark.parametrize("name", ["NovAtel-pose-lidar-time", "top_center_lidar-pose", "top_center_lidar-utm"])
def test_the_real_drive(shared, name):
    path = shared / "rig" / "ins" / f"{name}.txt"
    trajectory = load_trajectory(path)
    assert np.array_equal(trajectory.poses[:, :3].reshape(-1, 12), np.loadtxt(path, usecols=range(1, 13)))
    assert trajectory.times[0] == datetime(2021, 10, 26, 16, 21, 29, 468000, UTC).timestamp()


def test_the_real_mount_is_turned_the_way_that_fits_the_real_drive(shared):
    folder = shared / "rig" / "ins"
    file = folder / "gnss-to-top_center_lidar-extrinsic.json"
    lidar = load_trajectory(folder / "top_center_lidar-pose.txt").poses

    def apart_m(**options):
        body = load_trajectory(folder / "NovAtel-pose-lidar-time.txt", mount=file, **options)
        return np.abs(np.linalg.inv(body.mount) @ body.poses @ body.mount - lidar)[:, :3, 3].max()

    assert apart_m() == apart_m(mount_inverse=True) < 0.5
    assert apart_m(mount_inverse=False) > 50


def test_a_mount_whose_frames_do_not_show_the_lidar_is_rejected(tmp_path):
    path, file = rows(tmp_path / "a.txt", TIMES, MATRICES), tmp_path / "mount.json"
    file.write_text(json.dumps({"sensor_name": "a", "target_sensor_name": "b", "data": MOUNT.tolist()}))
    with pytest.raises(Error, match="--mount-inverse"):
        load_trajectory(path, mount=file)
    for mount in (file, MOUNT, FLAT):
        assert np.array_equal(load_trajectory(path, mount=mount, mount_inverse=False).mount, MOUNT)


@pytest.mark.parametrize(
    "text",
    [
        "0.5 -1 2.25 10 -20 130 deg",
        "[0.5, -1, 2.25, 10deg, -20deg, 130deg]",
        "0,5 -1 2,25 10° -20° 130°",
        f"0.5,-1,2.25,{np.radians(10)},{np.radians(-20)},{np.radians(130)},rad",
        "0.5 -1 2.25 {x} {y} {z} {w} xyzw".format(**TURN),
        "wxyz 0.5 -1 2.25 {w} {x} {y} {z}".format(**TURN),
        FLAT,
    ],
)
def test_a_typed_transform(text):
    assert np.abs(load_transform(text) - MOUNT).max() < 1e-15
    assert np.abs(load_transform(text, inverse=True) @ MOUNT - np.eye(4)).max() < 1e-14


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"# from CAD, 2 May\nT = {MOUNT!r}"),
        ("a.csv", "\n".join(";".join(map(repr, row)).replace(".", ",") for row in MOUNT[:3].tolist())),
        ("b.csv", "Left LiDAR, 2 May,,\n,,,\n" + "\n".join(str(row)[1:-1] for row in MOUNT.tolist())),
        ("calib.txt", f"calib_time: 15-Mar-2012 11:37:16\nTr: {FLAT}\n"),
        ("a.json", json.dumps(MOUNT.tolist())),
        ("a.json", json.dumps({"T_target_source": np.linalg.inv(MOUNT).tolist()})),
        ("a.json", json.dumps({"initial": np.eye(4).tolist(), "T_source_target": MOUNT.tolist()})),
        ("a.yaml", f"lidar:\n  translation: {{x: 0.5, y: -1, z: 225e-2}}\n  rotation: {TURN}\n"),
        (
            "a.yml",
            f"%YAML:1.0\n---\nT: !!opencv-matrix\n  rows: 4\n  cols: 4\n  data: {MOUNT.ravel().tolist()}",
        ),
    ],
)
def test_a_transform_s_file(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert np.abs(load_transform(path) - MOUNT).max() < 1e-8
    assert info(path).kind == "transform"


def test_a_transform_in_numpy_s_file(tmp_path):
    np.save(path := tmp_path / "a.npy", MOUNT[:3])
    assert np.array_equal(load_transform(path), MOUNT)
    assert info(path).kind == "transform"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0 0 0 0 1.57", "deg or rad"),
        ("0 0 0 0 0 0 1", "xyzw or wxyz"),
        ("0 0 0 0 0 90 deg rad", "Keep one"),
        ("0 (0.5) 0 0 0 90 deg", "may be a negative number"),
        ("roll pitch yaw x y z\n0 0 90 1 2 3 deg", "'roll' is not a number"),
        ("0 0 0 0 90 deg", "has 5 numbers"),
        ("0 0 1mm 0 0 90 deg", "'1mm' is not a number"),
        ("0 0 1e999 0 0 90 deg", "infinity"),
        (" ".join(map(repr, MOUNT.T.ravel().tolist())), "Transpose"),
        ("no such file 1 2 3.txt", "does not exist"),
    ],
)
def test_a_ambiguous_transform_is_rejected(text, message):
    with pytest.raises(Error, match=message):
        load_transform(text)


def test_the_shipped_guess_needs_its_device(shared):
    path = shared / "rig" / "car" / "initial_extrinsic.txt"
    with pytest.raises(Error, match=r"0, 1, 2\. Choose with --entry"):
        load_transform(path)
    expected = [[0, 1, 0, -0.00013], [-1, 0, 0, -0.46328], [0, 0, 1, -0.46603], [0, 0, 0, 1]]
    assert np.abs(load_transform(path, entry=2) - expected).max() < 1e-5


@pytest.mark.parametrize("place", ["{x: , y: 1, z: 2}", "{y: 1, z: 2}", "[n/a, 1, 2]"])
def test_a_broken_transform_is_named_and_not_replaced_by_its_neighbour(tmp_path, place):
    sensor = "{}: {{translation: {}, rotation: {{x: 0, y: 0, z: 0, w: 1}}}}\n"
    (path := tmp_path / "a.yaml").write_text(sensor.format("left", place) + sensor.format("right", [1, 2, 3]))
    with pytest.raises(Error, match=r"left.*right"):
        load_transform(path)
    with pytest.raises(Error, match=r"left has a translation .* missing or no number"):
        load_transform(path, entry="left")
    assert load_transform(path, entry="right")[:3, 3].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("aliases.yaml", yaml_bomb("[{}]"), "aliases that expand to over 500,000"),
        ("merges.yaml", yaml_bomb("{{<<: [{}]}}"), "aliases that expand to over 500,000"),
        ("key.yaml", f"a: &a {'x' * 9999}\n? [{'*a, ' * 9999}]\n: 1", "aliases that expand"),
        ("loop.yaml", "a: &a {<<: *a}", "aliases that expand"),
        ("deep.yaml", "[" * 30_000, "over 64 levels"),
        ("deep.json", "[" * 30_000 + "]" * 30_000, "over 64 levels"),
        ("nested.json", '{"a":' * 65 + "1" + "}" * 65, "over 64 levels"),
        ("key.json", json.dumps({"k" * 2000: [np.eye(4).tolist()]}), "over 1,024 characters"),
        ("entities.urdf", '<!DOCTYPE r [<!ENTITY a "x"><!ENTITY b "&a;&a;">]>\n<r>&b;</r>', "XML entities"),
    ],
    ids=lambda value: value[:12],
)
def test_a_small_file_that_expands_is_rejected_with_the_limit(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(Error, match=message):
        info(tmp_path / name)


def test_compressed_text_is_read_within_the_same_limit(tmp_path):
    (path := tmp_path / "mount.yaml.gz").write_bytes(gzip.compress(f"T: {np.eye(4).tolist()}".encode()))
    assert info(path).transform == tuple(map(tuple, np.eye(4)))
    path.write_bytes(gzip.compress(b"# a comment\n" * 200_000))
    with pytest.raises(Error, match="over 1,048,576 characters"):
        load_transform(path)
    (path := tmp_path / "poses.txt.gz").write_bytes(gzip.compress(b"0.0 0 0 0 0 0 0 1\n0.1 1 0 0 0 0 0 1\n"))
    assert load_trajectory(path).poses[1, 0, 3] == 1


def test_ordinary_aliases_and_merge_keys_are_read(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "level: &level {roll: 0, pitch: 0, yaw: 0}\nleft: {<<: *level, x: 1, y: 2, z: 3}\n"
    )
    assert load_transform(path)[:3, 3].tolist() == [1, 2, 3]


def test_rotations_have_the_same_bits_everywhere():
    typed = ["1 2 3 10 -20 130 deg", "1 2 3 0.1 -0.2 2.3 rad", "1 2 3 0.18 0.37 0.55 0.73 xyzw"]
    found = [load_transform(text, inverse=inverse) for text in typed for inverse in (False, True)]
    assert hashlib.sha256(np.array(found, "<f8").tobytes()).hexdigest()[:16] == "e583f50c5a2906fd"
