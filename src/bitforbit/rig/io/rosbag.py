"""Scans and poses from ROS 1 bags, ROS 2 bags and MCAP files."""

import struct
import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from bitforbit.core import yaml_text
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress
from bitforbit.rig.geometry.trajectory import MAX_POSES
from bitforbit.rig.io import file_types, ros_messages, rotations, timestamps
from bitforbit.rig.io import scan as scans
from bitforbit.rig.io.errors import listed, option, optional
from bitforbit.rig.io.options import CloudOptions, TrajectoryOptions, reject_unused
from bitforbit.rig.io.pose_tables import Poses
from bitforbit.rig.io.records import Info, Topic

_WORLDS = ("map", "odom", "world", "earth", "utm", "camera_init")
_YAML_LOCK = threading.Lock()
_REPAIRS = {
    ".bag": "Run `rosbag reindex` on it",
    ".mcap": "Run `mcap recover` on it",
    ".db3": "Run `ros2 bag reindex` on its folder",
}


class Bag:
    """One recording, which may be split into several files."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path = path
        files = file_types.list_files(path, file_types.BAGS) if path.is_dir() else [path]
        parts = [path] if (path / "metadata.yaml").is_file() else files
        storages = set(map(_storage, files))
        if len(storages) > 1:
            raise Error(f"{path} mixes {listed(sorted(storages))} files. Give one of them.")
        self._storage = storages.pop()
        self.ros1 = self._storage == ".bag"
        self.format = {".bag": "ROS 1 bag", ".db3": "ROS 2 bag", ".mcap": "MCAP"}[self._storage]
        module = optional("rosbags.rosbag1" if self.ros1 else "rosbags.rosbag2", f"Reading the bag {path}")
        self._readers = []
        with self._library_errors(), nullcontext() if self.ros1 else _limited_yaml(path):
            for part in parts:
                reader = module.Reader(part)
                reader.open()
                stack.callback(_close, reader)
                self._readers.append(reader)
            self._readers.sort(key=lambda reader: reader.start_time)
            self.start_ns = int(self._readers[0].start_time)
            self.end_ns = int(max(reader.end_time for reader in self._readers))
            counts: Counter[tuple[str, str]] = Counter()
            for connection in (connection for reader in self._readers for connection in reader.connections):
                counts[str(connection.topic), str(connection.msgtype)] += int(connection.msgcount)
        self.topics = tuple(Topic(*key, counts[key], ros_messages.holds(key[1])) for key in sorted(counts))

    @contextmanager
    def _library_errors(self) -> Iterator[None]:
        try:
            yield
        except (PermissionError, Error):
            raise
        except Exception as error:  # rosbags, SQLite, YAML and three decompressors each have their own.
            cause = " ".join((str(error) or repr(error)).split()).rstrip(".")[:300]
            raise Error(
                f"{self.path} is truncated or damaged ({cause}). {_REPAIRS[self._storage]}, or copy it again."
            ) from None

    def topic(self, name: str | None, holds: str) -> Topic:
        usable = [topic for topic in self.topics if topic.holds == holds and topic.messages]
        if name is None:
            direct = [topic for topic in usable if topic.type not in (ros_messages.TF, ros_messages.PATH)]
            matching = [topic for topic in direct or usable if topic.name != "/tf_static"]
        else:
            matching = [topic for topic in usable if topic.name.lstrip("/") == str(name).lstrip("/")]
        if len(matching) == 1:
            return matching[0]
        if not usable:
            present = listed(f"{topic.name} ({topic.messages:,} {topic.type})" for topic in self.topics)
            raise Error(
                f"{self.path} has no topic that holds a {holds}; it has {present}. Give a bag with "
                + ("PointCloud2 messages, decoded from any raw packets." if holds == "cloud" else "odometry.")
            )
        problem = f"no {holds} on {name!r:.80}" if name is not None and not matching else f"no single {holds}"
        raise Error(
            f"{self.path} has {problem}. Choose from {listed(topic.name for topic in usable)} with "
            f"{option('topic')}."
        )

    def read(self, topic: Topic, start_ns: int | None, stop_ns: int | None) -> Iterator[tuple[int, bytes]]:
        """Yield each message with the time at which it was recorded."""
        with self._library_errors():
            for reader in self._readers:
                if wanted := [
                    connection
                    for connection in reader.connections
                    if (connection.topic, connection.msgtype) == topic[:2]
                ]:
                    for _, recorded_ns, data in reader.messages(wanted, start_ns, stop_ns):
                        yield int(recorded_ns), bytes(data)


@contextmanager
def _limited_yaml(path: Path) -> Iterator[None]:
    """Check the YAML that rosbags loads, which it has no hook for: the metadata, and each topic's QoS."""
    from ruamel.yaml import YAML

    modules: list[Any] = [optional(f"rosbags.rosbag2.{name}", "A bag") for name in ("reader", "metadata")]
    with _YAML_LOCK, ExitStack() as stack:

        class Limited(YAML):
            def load(self, content: Any) -> Any:
                yaml_text.check_limits(content, str(path))
                return super().load(content)

        for module in filter(lambda module: hasattr(module, "YAML"), modules):
            stack.callback(setattr, module, "YAML", module.YAML)
            module.YAML = Limited
        yield


def _close(reader: Any) -> None:
    with suppress(Exception):  # It would hide why the reading stopped.
        reader.close()


def _storage(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"#ROSBAG"):
        return ".bag"
    if start.startswith(b"\x89MCAP") and len(start) > 32:
        profile = start[21:][: struct.unpack_from("<I", start, 17)[0]].decode(errors="replace")
        if profile != "ros2":
            raise Error(
                f"{path} is MCAP with the profile {profile!r}, and only 'ros2' is read. Give the bag that it "
                "was made from, or convert it to a ROS 2 bag."
            )
    named = Path(path.name.removesuffix(".zstd")).suffix
    storage = ".mcap" if start.startswith(b"\x89MCAP") else ".db3" if start.startswith(b"SQLite") else named
    if storage != named or storage not in _REPAIRS:
        raise Error(f"{path} is not named as its kind of bag is. Rename it to end in {storage}.")
    return storage


@contextmanager
def opened(path: Path) -> Iterator[Bag]:
    with ExitStack() as stack:
        yield Bag(path, stack)


def describe(path: Path) -> Info:
    with opened(path) as bag:
        span = (bag.start_ns / 10**9, bag.end_ns / 10**9) if bag.start_ns < bag.end_ns else None
        return Info(str(path), "bag", bag.format, span_s=span, topics=bag.topics)


def _stamps_reason(recorded: bool) -> str:
    return "the times at which the bag recorded them" if recorded else "the stamps in the messages' headers"


def read_scans(
    path: Path, options: CloudOptions, notes: list[str], progress: Progress
) -> tuple[list[scans.Scan], Info]:
    reject_unused(options, ("columns", "scan_time_s", "times_file", "stamp_unit"), f"{path}, which is a bag")
    frames: Counter[str] = Counter()
    with opened(path) as bag:
        topic = bag.topic(options.topic, "cloud")
        kept = scans.collect(_scans(bag, topic, options, frames, progress), path)
    frame = _frame(frames, options.frame_id, f"{path} {topic.name}") if frames else None
    if not kept:
        raise Error(
            f"{path} lasts {(bag.end_ns - bag.start_ns) / 1e9:.3f} s, and {topic.name} has no scan in "
            f"the part that was read. Change {option('start_s')} or the stop."
        )
    if frame in _WORLDS:
        notes.append(f"{topic.name} is in the frame {frame}. A cloud should be in its sensor's own frame.")
    stamps = {scan.stamp_s for scan in kept}
    if stamps == {0} or len(stamps) == 1 < len(kept):  # The driver never set them.
        for scan in kept:
            scan.stamp_s = None
    reason = None if kept[0].stamp_s is None else f"scan times are {_stamps_reason(options.recorded_time)}"
    return kept, Info(
        str(path), "cloud", bag.format, topic.name, frame or None, time_reason=reason, topics=bag.topics
    )


def _scans(
    bag: Bag, topic: Topic, options: CloudOptions, frames: Counter[str], progress: Progress
) -> Iterator[scans.Scan]:
    start, stop = (
        None if seconds is None else bag.start_ns + round(seconds * 1e9)
        for seconds in (options.start_s, options.stop_s)
    )
    first, last = start or bag.start_ns, min(stop or bag.end_ns, bag.end_ns)
    for recorded_ns, data in bag.read(topic, start, stop):
        progress(f"Reading {topic.name}", recorded_ns - first, last - first)
        name = f"{bag.path} {topic.name} at {(recorded_ns - bag.start_ns) / 1e9:.3f} s"
        sweep = ros_messages.decode_sweep(data, topic.type, bag.ros1, name)
        frames[frame := sweep.frame.lstrip("/")] += 1
        wanted = options.frame_id is None or frame == str(options.frame_id).lstrip("/")
        # An empty scan often comes without fields.
        if wanted and (frames[frame] - 1) % options.every == 0 and sweep.fields.names:
            scan = scans.make_scan(name, sweep.fields, options)
            scan.stamp_s = (recorded_ns if options.recorded_time else sweep.stamp_ns) / 10**9
            yield scan


def _frame(frames: Counter[str], wanted: str | None, where: str) -> str:
    matching = [frame for frame in frames if wanted is None or frame == str(wanted).lstrip("/")]
    if len(matching) != 1:
        names = listed(frame or "''" for frame in frames)
        raise Error(f"{where} holds the frames {names}. Choose one of them with {option('frame_id')}.")
    return matching[0]


def read_poses(path: Path, options: TrajectoryOptions) -> Poses:
    unused = ("columns", "times_file", "time_unit", "quaternion_order", "angle_unit")
    reject_unused(options, unused, f"{path}, which is a bag")
    poses: list[ros_messages.Pose] = []
    with opened(path) as bag:
        topic = bag.topic(options.topic, "trajectory")
        name, records = f"{path} {topic.name}", bag.read(topic, None, None)
        if topic.type == ros_messages.PATH:  # Each message repeats the ones before.
            reject_unused(options, ["recorded_time"], f"{name}, which is a Path")
            records = iter(deque(records, 1))
        for recorded_ns, data in records:
            for pose in ros_messages.read_poses(data, topic.type, bag.ros1, name):
                poses.append(pose._replace(stamp_ns=recorded_ns) if options.recorded_time else pose)
            if len(poses) > MAX_POSES:
                raise Error(f"{name} has over {MAX_POSES:,} poses. Cut the bag to the part with the scans.")
    if not poses:
        raise Error(f"{name} has no poses. Choose another with {option('topic')}.")
    child = _frame(Counter(pose.child for pose in poses), options.frame_id, name)
    poses = [pose for pose in poses if pose.child == child]
    if len(parents := {pose.parent for pose in poses}) > 1:
        raise Error(f"{name} has poses in the worlds {listed(sorted(parents))}. Give a topic with one.")
    stamps, values = np.array([pose.stamp_ns for pose in poses]), np.array([pose.values for pose in poses])
    if len(poses) > 1 and not np.ptp(stamps):
        raise Error(
            f"{name}: all poses have one stamp. Take the times at which the bag recorded them with "
            f"{option('recorded_time')}."
        )
    notes = []
    if 0 < (unset := ~np.isfinite(values).all(1) | ~values[:, 3:].any(1)).sum() < len(values):
        notes.append(f"{name}: poses left out for being NaN or unset: {int(unset.sum()):,}.")
        stamps, values = stamps[~unset], values[~unset]

    def where(index: int) -> str:
        return f"{name} at {stamps[index] / 1e9:.3f} s"

    rotations.check_lengths(values[:, 3:], where)
    info = Info(
        str(path),
        "trajectory",
        f"{bag.format} of {topic.type.rpartition('/')[2]}",
        topic.name,
        child or None,
        parents.pop() or None,
        time_base="absolute",
        time_reason=_stamps_reason(options.recorded_time),
        quaternion_order="xyzw",
        quaternion_reason="ROS names the parts",
        topics=bag.topics,
        notes=tuple(notes),
    )
    with np.errstate(all="ignore"):
        matrices = rotations.from_quaternions(values[:, 3:], "xyzw", values[:, :3])
    return Poses(timestamps.in_seconds(stamps, "ns"), matrices, where, info)
