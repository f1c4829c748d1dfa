"""The points and poses in ROS messages.

The standard types are decoded by their published definitions, never by those in the bag, so a bag without
definitions reads as well as any, and a broken definition of some other topic does no harm.
"""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.io import scan
from bitforbit.rig.io.errors import AGAIN, optional

POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
TF = "tf2_msgs/msg/TFMessage"
PATH = "nav_msgs/msg/Path"
_POSES = {
    TF,
    PATH,
    "nav_msgs/msg/Odometry",
    "geometry_msgs/msg/PoseStamped",
    "geometry_msgs/msg/PoseWithCovarianceStamped",
    "geometry_msgs/msg/TransformStamped",
}
_FIELD_TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"], 1))
_LIVOX = {"offset_time": "u4", "x": "f4", "y": "f4", "z": "f4"}
_LIVOX |= {"reflectivity": "u1", "tag": "u1", "line": "u1"}


class Sweep(NamedTuple):
    stamp_ns: int
    frame: str
    fields: scan.Fields


class Pose(NamedTuple):
    stamp_ns: int
    parent: str
    child: str
    values: tuple[float, ...]  # x, y, z, qx, qy, qz, qw


def holds(kind: str) -> str | None:
    if kind == POINT_CLOUD or (kind.startswith("livox") and kind.endswith("/CustomMsg")):
        return "cloud"
    return "trajectory" if kind in _POSES else None


@cache
def _typestore(ros1: bool) -> Any:
    typesys = optional("rosbags.typesys", "Reading a bag")
    store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if ros1 else typesys.Stores.ROS2_HUMBLE)
    if TF not in store.types:
        store.register(typesys.get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TF))
    return store


def _decoded(data: bytes, kind: str, ros1: bool, name: str) -> Any:
    store = _typestore(ros1)
    try:
        return (store.deserialize_ros1 if ros1 else store.deserialize_cdr)(data, kind)
    except Exception as error:  # Generated code, which fails in whatever way the bytes lead it to.
        raise Error(f"{name} is damaged, or not a standard {kind} ({error!r:.200}). {AGAIN}") from None


def _stamp_ns(header: Any) -> int:
    return header.stamp.sec * 10**9 + header.stamp.nanosec


def decode_sweep(data: bytes, kind: str, ros1: bool, name: str) -> Sweep:
    if kind != POINT_CLOUD:
        return _livox(data, ros1, name)
    cloud = _decoded(data, kind, ros1, name)
    height, width, step = cloud.height, cloud.width, cloud.point_step
    scan.check_size(name, height * width, len(cloud.fields), step)
    # Many drivers leave row_step at 0, or stale after filtering; it counts only where rows are padded.
    row_step = cloud.row_step if height > 1 and len(cloud.data) > height * width * step else width * step
    if row_step < width * step:
        raise Error(f"{name} is damaged: its rows of {width:,} points take {row_step:,} bytes. {AGAIN}")
    if height * width:
        scan.check_length(name, (height - 1) * row_step + width * step, len(cloud.data))

    def column(index: int) -> np.ndarray:
        field = cloud.fields[index]
        code = _FIELD_TYPES.get(field.datatype)
        if code is None or field.count > 1 or field.offset + int(code[1]) > step:
            raise Error(f"{name}: the field {field.name[:40]} is not one number within a point. {AGAIN}")
        dtype = np.dtype((">" if cloud.is_bigendian else "<") + code)
        if not height * width:
            return np.empty(0, dtype)
        return np.ndarray((height, width), dtype, cloud.data, field.offset, (row_step, step)).reshape(-1)

    names = [field.name for field in cloud.fields]
    return Sweep(_stamp_ns(cloud.header), cloud.header.frame_id, scan.Fields("PointCloud2", names, column))


def _livox(data: bytes, ros1: bool, name: str) -> Sweep:
    """Decode Livox's CustomMsg by hand, since rosbags would make an object of every point."""
    order = "<" if ros1 or data[1:2] == b"\1" else ">"
    body = bytes(data[4:])  # After ROS 1's sequence number, or CDR's byte order.
    point = np.dtype([(field, order + code) for field, code in _LIVOX.items()])
    try:
        seconds, nanoseconds, length = struct.unpack_from(f"{order}III", body)
        frame, at = body[12 : 12 + length].rstrip(b"\0").decode(errors="replace"), 12 + length
        at += 16 + (0 if ros1 else -at % 8)  # timebase, point_num, lidar_id and three reserved bytes
        (count,) = struct.unpack_from(f"{order}I", body, at)
    except struct.error:
        raise Error(f"{name} is truncated, or not Livox's CustomMsg. {AGAIN}") from None
    step = point.itemsize + (not ros1)  # CDR aligns each point to four bytes.
    if not -1 <= len(body) - at - 4 - count * step <= 3 or len(body) < at + 4 + count * step - (not ros1):
        raise Error(f"{name} is truncated, or not Livox's CustomMsg of {count:,} points. {AGAIN}")
    table = np.ndarray(count, point, body, at + 4, (step,))
    names = list(_LIVOX)
    fields = scan.Fields("Livox CustomMsg", names, lambda index: table[names[index]])
    return Sweep(seconds * 10**9 + nanoseconds, frame, fields)


def read_poses(data: bytes, kind: str, ros1: bool, name: str) -> Iterator[Pose]:
    message = _decoded(data, kind, ros1, name)
    for item in message.transforms if kind == TF else message.poses if kind == PATH else [message]:
        if hasattr(item, "transform"):
            p, q = item.transform.translation, item.transform.rotation
        else:
            pose = getattr(item.pose, "pose", item.pose)
            p, q = pose.position, pose.orientation
        frames = (text.lstrip("/") for text in (item.header.frame_id, getattr(item, "child_frame_id", "")))
        yield Pose(_stamp_ns(item.header), next(frames), next(frames), (p.x, p.y, p.z, q.x, q.y, q.z, q.w))
