"""Synthetic bags, written by rosbags."""

import sqlite3

import numpy as np
import pytest
from support.rig_files import POINTS, SWEEP_S, UNIX_S, bag, drive, table, yaml_bomb

from bitforbit import Error
from bitforbit.rig.io import info, load_cloud, load_trajectory

STORAGES = ["ros1", "sqlite3", "mcap"]
STAMPS = UNIX_S + np.arange(8) / 8
TIMES = STAMPS[:, None] + SWEEP_S
OFFSETS_NS = (SWEEP_S * 1e9).astype("u4")
LATE_S = 0.0625


def recording(path, storage, compression=None, stamps=STAMPS):
    with bag(path, storage, compression) as out:
        for stamp, pose in zip(stamps, drive()[1], strict=False):
            out.write("/top", stamp + LATE_S, out.cloud(stamp, table(t=OFFSETS_NS), "top"))
            side = table(POINTS + 1, ring=np.zeros(48, "u2"), timestamp=stamp + SWEEP_S)
            out.write("/side", stamp + LATE_S, out.cloud(stamp, side, "/side", 4, 7, big_endian=True))
            out.write("/odom", stamp + LATE_S, out.pose("Odometry", stamp, pose))
            out.write("/chatter", stamp + LATE_S, out.new("std_msgs/String", "hello"))
    return path


def storage_file(path):
    return next(path.glob("*.[dm][bc]*")) if path.is_dir() else path


def assert_whole(path):
    for topic, points in (("/top", POINTS), ("side", POINTS + 1)):
        cloud = load_cloud(path, topic=topic)
        assert np.array_equal(cloud.points, np.tile(points, (8, 1)))
        assert np.array_equal(cloud.times, TIMES.ravel())
    trajectory = load_trajectory(path)
    assert np.array_equal(trajectory.times, STAMPS)
    assert np.abs(trajectory.poses - drive()[1][:8]).max() < 1e-14


@pytest.mark.parametrize(
    ("storage", "compression"),
    [
        *((storage, None) for storage in STORAGES),
        ("ros1", "BZ2"),
        ("ros1", "LZ4"),
        ("sqlite3", "FILE"),
        ("sqlite3", "MESSAGE"),
        ("mcap", "STORAGE"),
    ],
)
def test_every_storage_with_padded_rows_and_both_byte_orders(tmp_path, storage, compression):
    assert_whole(recording(tmp_path / "drive", storage, compression))


@pytest.mark.parametrize("storage", STORAGES[1:])
def test_a_bare_file_and_a_folder_that_lost_its_metadata(tmp_path, storage):
    path = recording(tmp_path / "drive", storage)
    (path / "metadata.yaml").unlink()
    assert_whole(path)
    assert_whole(storage_file(path))


def test_a_bag_without_definitions(tmp_path):
    path = recording(tmp_path / "drive", "sqlite3")
    database = sqlite3.connect(storage_file(path))
    database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3;")
    database.close()
    assert_whole(storage_file(path))


def test_yaml_that_expands_is_rejected_wherever_a_bag_holds_it(tmp_path):
    path, bomb = recording(tmp_path / "drive", "sqlite3"), yaml_bomb("{{<<: [{}]}}")
    with sqlite3.connect(storage_file(path)) as database:
        database.execute("UPDATE topics SET offered_qos_profiles = ?", [bomb])
    database.close()
    (path / "metadata.yaml").write_text(bomb)
    for bag_or_file in (path, storage_file(path)):
        with pytest.raises(Error, match="aliases that expand"):
            info(bag_or_file)


def test_a_recording_split_into_files(tmp_path):
    recording(tmp_path / "drive_9.bag", "ros1", stamps=STAMPS[:3])
    recording(tmp_path / "drive_10.bag", "ros1", stamps=STAMPS[3:])
    assert np.array_equal(load_cloud(tmp_path, topic="/top").times, TIMES.ravel())


@pytest.mark.parametrize("storage", STORAGES)
def test_a_window_and_every_nth_scan(tmp_path, storage):
    path = recording(tmp_path / "drive", storage)
    cloud = load_cloud(path, topic="/top", start_s=0.25, stop_s=0.875, every=2)
    assert np.array_equal(cloud.times, TIMES[2:7:2].ravel())
    with pytest.raises(Error, match=r"lasts 0\.875 s.*--start-s"):
        load_cloud(path, topic="/top", start_s=5)


def test_topics_are_listed_and_never_guessed(tmp_path):
    path = recording(tmp_path / "drive.bag", "ros1")
    topics = [(topic.name, topic.messages, topic.holds) for topic in info(path).topics]
    assert topics == [
        ("/chatter", 8, None),
        ("/odom", 8, "trajectory"),
        ("/side", 8, "cloud"),
        ("/top", 8, "cloud"),
    ]
    assert (info(path, topic="/side").frame, info(path, topic="/odom").frame) == ("side", "base")
    for topic in (None, "/odom", "/nothing"):
        with pytest.raises(Error, match=r"/side, /top with --topic .*topic="):
            load_cloud(path, topic=topic)


@pytest.mark.parametrize(("storage", "little_endian"), [("ros1", True), ("mcap", True), ("mcap", False)])
def test_livox_sensors_that_share_a_topic(tmp_path, storage, little_endian):
    frames = ["livox", "livox_left"]
    with bag(path := tmp_path / "drive", storage) as out:
        out.little_endian = little_endian
        for stamp in STAMPS[:4]:
            for shift, frame in enumerate(frames):
                out.write("/livox", stamp, out.livox(stamp, POINTS + shift, OFFSETS_NS, frame))
    with pytest.raises(Error, match=r"livox, livox_left.*--frame-id"):
        load_cloud(path)
    for shift, frame in enumerate(frames):
        cloud = load_cloud(path, frame_id=frame, every=2)
        assert np.array_equal(cloud.points, np.tile(POINTS + shift, (2, 1)))
        assert np.array_equal(cloud.times, TIMES[:4:2].ravel())


def test_stamps_that_were_never_set(tmp_path):
    with bag(path := tmp_path / "drive.bag", "ros1") as out:
        for stamp, pose in zip(STAMPS, drive()[1], strict=False):
            out.write("/top", stamp, out.cloud(0, table(t=OFFSETS_NS)))
            out.write("/pose", stamp, out.pose("PoseStamped", 0, pose))
    for load, times in ((load_cloud, TIMES.ravel()), (load_trajectory, STAMPS)):
        with pytest.raises(Error, match="--recorded-time"):
            load(path)
        assert np.array_equal(load(path, recorded_time=True).times, times)


@pytest.mark.parametrize("storage", ["ros1", "mcap"])
def test_every_kind_of_pose(tmp_path, storage):
    kinds, (times, poses) = ["PoseStamped", "PoseWithCovarianceStamped", "TransformStamped"], drive(5)
    with bag(path := tmp_path / "drive", storage) as out:
        so_far = []
        for stamp, pose in zip(times, poses, strict=True):
            for kind in kinds:
                out.write(f"/{kind}", stamp, out.pose(kind, stamp, pose))
            so_far.append(out.pose("PoseStamped", stamp, pose))
            out.write("/path", stamp, out.new("nav_msgs/Path", out.header(stamp, "odom"), so_far))
            both = [out.pose(kinds[2], stamp, np.eye(4), "wheel"), out.pose(kinds[2], stamp, pose)]
            out.write("/tf", stamp, out.new("tf2_msgs/TFMessage", both))
    with pytest.raises(Error, match=r"wheel, base.*--frame-id"):
        load_trajectory(path, topic="/tf")
    for topic in [*kinds, "path", "tf"]:
        trajectory = load_trajectory(path, topic=topic, frame_id="base" if topic == "tf" else None)
        assert np.array_equal(trajectory.times, times)
        assert np.abs(trajectory.poses - poses).max() < 1e-14


@pytest.mark.parametrize(("part", "value"), [("width", 49), ("height", 2**31), ("point_step", 8)])
def test_a_message_that_contradicts_itself_is_rejected(tmp_path, part, value):
    with bag(path := tmp_path / "drive.bag", "ros1") as out:
        setattr(message := out.cloud(UNIX_S, table()), part, value)
        out.write("/top", UNIX_S, message)
    with pytest.raises(Error, match=r"/top at 0\.000 s"):
        load_cloud(path)


def test_empty_scans_are_skipped(tmp_path):
    with bag(path := tmp_path / "drive.bag", "ros1") as out:
        nothing = (0, 0, [], False, 0, 0, np.zeros(0, np.uint8), True)
        out.write("/top", UNIX_S, out.new("sensor_msgs/PointCloud2", out.header(UNIX_S, "lidar"), *nothing))
        out.write("/top", STAMPS[1], out.cloud(STAMPS[1], table(t=OFFSETS_NS)))
    assert np.array_equal(load_cloud(path).times, TIMES[1])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_truncated_bag_is_rejected(tmp_path, storage):
    file = storage_file(recording(tmp_path / "drive", storage))
    data = file.read_bytes()
    for size in (20, 100, len(data) // 2, len(data) - 4100):
        file.write_bytes(data[:size])
        with pytest.raises(Error, match="truncated or damaged"):
            load_cloud(tmp_path / "drive", topic="/top")
