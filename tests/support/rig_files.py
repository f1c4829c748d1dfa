"""Writes synthetic clouds, trajectories and bags with other libraries, or by hand from the formats' rules."""

import functools
from contextlib import contextmanager

import numpy as np
from rosbags import rosbag1, rosbag2, typesys
from scipy.spatial.transform import Rotation

UNIX_S = 1_700_000_000
POINTS = np.random.default_rng(0).uniform(-30, 30, (48, 3)).astype(np.float32)
SWEEP_S = np.arange(48) / 512  # Exact in float32, and beside a Unix time.
_FIELD_TYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}
_LIVOX = {
    "livox_ros_driver2/msg/CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
    "uint8 reflectivity\nuint8 tag\nuint8 line",
    "livox_ros_driver2/msg/CustomMsg": "std_msgs/Header header\nuint64 timebase\nuint32 point_num\n"
    "uint8 lidar_id\nuint8[3] rsvd\nCustomPoint[] points",
}


def table(points=POINTS, **more):
    columns = dict(zip("xyz", points.T, strict=True)) | more
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def pcd(path, points=POINTS, encoding="binary", **more):
    """As `binary` or `ascii`."""
    rows = table(points, **more)
    types = [rows.dtype[name] for name in rows.dtype.names]
    header = (
        f"VERSION 0.7\nFIELDS {' '.join(rows.dtype.names)}\n"
        f"SIZE {' '.join(str(dtype.itemsize) for dtype in types)}\n"
        f"TYPE {' '.join(dtype.kind.upper() for dtype in types)}\n"
        f"COUNT{' 1' * len(types)}\nWIDTH {len(rows)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\n"
        f"POINTS {len(rows)}\nDATA {encoding}\n"
    )
    lines = (" ".join(map(repr, row)) + "\n" for row in rows.tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.encode() + (rows.tobytes() if encoding == "binary" else "".join(lines).encode()))
    return path


def drive(count=20):
    """Times and poses of a car that turns on the level, from somewhere other than the origin."""
    t = np.arange(count) / 8
    poses = np.tile(np.eye(4), (count, 1, 1))
    angles = np.stack([0.02 * np.sin(t), 0.03 * np.cos(t), 0.3 + 0.7 * t], 1)
    poses[:, :3, :3] = Rotation.from_euler("xyz", angles).as_matrix()
    poses[:, :3, 3] = np.stack([3 + 5 * np.sin(t), -2 + 4 * np.cos(0.9 * t), 0.1 * np.sin(t) + 1], 1)
    return UNIX_S + t, poses


def quaternions(poses):
    return Rotation.from_matrix(poses[:, :3, :3]).as_quat()


def rows(path, *columns, header="", separator=" "):
    lines = [separator.join(map(repr, row)) for row in np.column_stack(columns).tolist()]
    path.write_text("\n".join([header] * bool(header) + lines) + "\n")
    return path


@functools.cache
def _store(ros1):
    store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if ros1 else typesys.Stores.ROS2_JAZZY)
    extra = _LIVOX | {"tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms"}
    for name, definition in extra.items():
        if name not in store.types:
            store.register(typesys.get_types_from_msg(definition, name))
    return store


class Recorder:
    def __init__(self, writer, ros1):
        self._writer, self._ros1, self._connections = writer, ros1, {}
        self.little_endian = True

    def new(self, kind, *values):
        return _store(self._ros1).types[kind.replace("/", "/msg/")](*values)

    def header(self, stamp_s, frame):
        stamp = self.new("builtin_interfaces/Time", int(stamp_s), round(stamp_s % 1 * 1e9))
        return self.new("std_msgs/Header", *[0] * self._ros1, stamp, frame)

    def write(self, topic, recorded_s, message):
        store, kind = _store(self._ros1), message.__msgtype__
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(topic, kind, typestore=store)
        if self._ros1:
            data = store.serialize_ros1(message, kind)
        else:
            data = store.serialize_cdr(message, kind, little_endian=self.little_endian)
        self._writer.write(
            self._connections[topic], int(recorded_s) * 10**9 + round(recorded_s % 1 * 1e9), data
        )

    def cloud(self, stamp_s, points, frame="lidar", height=1, row_padding=0, big_endian=False):
        stored = np.asarray(points).astype(points.dtype.newbyteorder(">" if big_endian else "<"))
        fields = [
            self.new("sensor_msgs/PointField", name, offset, _FIELD_TYPES[dtype.str[1:]], 1)
            for name, (dtype, offset) in stored.dtype.fields.items()
        ]
        data = np.pad(
            stored.view(np.uint8).reshape(height, -1), [(0, 0), (0, row_padding)], constant_values=77
        )
        layout = (height, len(points) // height, fields, big_endian, stored.itemsize, data.shape[1])
        return self.new("sensor_msgs/PointCloud2", self.header(stamp_s, frame), *layout, data.ravel(), False)

    def livox(self, stamp_s, points, offsets_ns, frame):
        parts = zip(offsets_ns.tolist(), points.tolist(), strict=True)
        each = [self.new("livox_ros_driver2/CustomPoint", ns, *xyz, 9, 1, 2) for ns, xyz in parts]
        head = (self.header(stamp_s, frame), round(stamp_s * 1e9), len(each), 0, np.zeros(3, np.uint8))
        return self.new("livox_ros_driver2/CustomMsg", *head, each)

    def pose(self, kind, stamp_s, pose, child="base"):
        new, header = self.new, self.header(stamp_s, "odom")
        turn = new("geometry_msgs/Quaternion", *quaternions(pose[None])[0])
        if kind == "TransformStamped":
            transform = new("geometry_msgs/Transform", new("geometry_msgs/Vector3", *pose[:3, 3]), turn)
            return new("geometry_msgs/TransformStamped", header, child, transform)
        plain = new("geometry_msgs/Pose", new("geometry_msgs/Point", *pose[:3, 3]), turn)
        if kind == "PoseStamped":
            return new("geometry_msgs/PoseStamped", header, plain)
        uncertain = new("geometry_msgs/PoseWithCovariance", plain, np.zeros(36))
        if kind == "PoseWithCovarianceStamped":
            return new("geometry_msgs/PoseWithCovarianceStamped", header, uncertain)
        still = new("geometry_msgs/Twist", *[new("geometry_msgs/Vector3", 0.0, 0.0, 0.0)] * 2)
        twist = new("geometry_msgs/TwistWithCovariance", still, np.zeros(36))
        return new("nav_msgs/Odometry", header, child, uncertain, twist)


@contextmanager
def bag(path, storage, compression=None):
    """`storage` is ros1, sqlite3 or mcap."""
    if storage == "ros1":
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        yield Recorder(writer, storage == "ros1")


def yaml_bomb(template):
    """A few hundred bytes in which each line holds nine aliases of the one before, inside `template`."""
    levels = [f"k{n + 1}: &k{n + 1} {template.format(', '.join([f'*k{n}'] * 9))}" for n in range(9)]
    return "\n".join(["k0: &k0 {a: 1}", *levels])


ROBOT = """<robot name="van">
  <!-- the roof -->
  <link name="base_link"/><link name="kit"/><link name="top"/><link name="left"/><link name="right"/>
  <link name="wheel"/>
  <joint name="rack" type="fixed">
    <parent link="base_link"/><child link="kit"/><origin xyz="1 0 1.5" rpy="0 0.02 0.3"/>
  </joint>
  <joint name="mast" type="fixed"><parent link="kit"/><child link="top"/><origin xyz="0 0 0.5"/></joint>
  <joint name="port" type="fixed">
    <parent link="kit"/><child link="left"/><origin xyz="0 0.6 0.1" rpy="0 0.7 1.5"/>
  </joint>
  <joint name="starboard" type="fixed"><parent link="kit"/><child link="right"/></joint>
  <joint name="axle" type="continuous"><parent link="base_link"/><child link="wheel"/></joint>
</robot>
"""
