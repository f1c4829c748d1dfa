"""A rigid transform from a file, or typed in."""

import itertools
import os
import re
import string
from dataclasses import replace
from pathlib import Path

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry import se3
from bitforbit.rig.io import array_files, documents, file_types, ros_transforms, rotations, text
from bitforbit.rig.io.documents import Conventions, Entry, from_numbers
from bitforbit.rig.io.errors import Location, check_choice, listed, option, reading
from bitforbit.rig.io.frame_tree import FrameTree
from bitforbit.rig.io.options import TrajectoryOptions
from bitforbit.rig.io.records import Info, rows_of

MAX_CHARACTERS = 1 << 20
_TREE = ", as a tree of frames"
_SAVED = ("calibration.json", "calibration.yaml")
_TITLE = re.compile(r'[\s"]*[^\W\d][^\[]*')
_DEVICE = re.compile(
    r"device_id\s*:\s*(\S+)\s+\(\s*roll,\s*pitch,\s*yaw,\s*tx,\s*ty,\s*tz\s*\)\s*:(.*)", re.I
)


class NeedsFrames(Error):
    """A tree holds several transforms, and the frames that choose one were not known."""


def load_tree(path: Location) -> FrameTree:
    """Read a robot's frames from a URDF, a bag's /tf_static, a launch file or Autoware's YAML.

    Args:
        path: The file or the bag.

    Returns:
        The frames and their joints. Its `between` gives a guess or a mount, and `save` takes it.

    Raises:
        Error: The file is missing or malformed, or names no frames.

    Examples:
        >>> from pathlib import Path
        >>> from bitforbit import rig
        >>> _ = Path("frames.txt").write_text("0 0 2 0 0 0 base top\\n0 1 1.5 0 0 0 base left\\n")
        >>> rig.load_tree("frames.txt").between("top", "left")[:3, 3].tolist()
        [0.0, 1.0, -0.5]
    """
    with reading(path) as file:
        form, entries = _read_file(file, Conventions(None, None))
        if not (joints := [entry for entry in entries if entry.is_joint]):
            raise Error(f"{file} names no parent and child frames. Give a URDF, or a bag with /tf_static.")
        return FrameTree(joints, str(file), file.read_bytes() if form == "URDF" else None)


def load_transform(
    path_or_text: Location,
    *,
    entry: str | int | None = None,
    inverse: bool = False,
    angle_unit: str | None = None,
    quaternion_order: str | None = None,
) -> np.ndarray:
    """Read a rigid transform from a file, a bag's /tf_static or a saved calibration, or parse a typed one.

    A file may be text, JSON, YAML, .npy, a URDF or a launch file.

    Args:
        path_or_text: A file, a saved calibration's folder, or the transform itself, in metres: "x y z roll
            pitch yaw deg" (or "rad"), or "x y z qx qy qz qw xyzw".
        entry: The key or the device, in a file of several transforms. In a tree of frames, such as a URDF,
            "parent:child" gives the transform between any two.
        inverse: Whether to invert what is written.
        angle_unit: "deg" or "rad", for six numbers that are not followed by a unit.
        quaternion_order: "xyzw" or "wxyz", for seven numbers that are not followed by an order.

    Returns:
        The 4 x 4 transform.

    Raises:
        Error: The file is missing or too large, or the transform is malformed or ambiguous.

    Examples:
        >>> from bitforbit import rig
        >>> rig.load_transform("0 0.6 -0.4 0 45 90 deg")[:3, 3].tolist()
        [0.0, 0.6, -0.4]
    """
    return read_transform(path_or_text, entry, inverse, angle_unit, quaternion_order)[0]


def read_transform(
    path_or_text: Location,
    entry: str | int | None = None,
    inverse: bool = False,
    angle_unit: str | None = None,
    quaternion_order: str | None = None,
    entry_keyword: str = "entry",
    frames: tuple[str | None, str | None] = (None, None),
) -> tuple[np.ndarray, Info]:
    """`frames` are the parent and the child that are wanted, if known. They choose within a tree."""
    check_choice("angle_unit", angle_unit, rotations.ANGLE_UNITS)
    check_choice("quaternion_order", quaternion_order, rotations.ORDERS)
    conventions = Conventions(angle_unit, quaternion_order)
    if isinstance(path_or_text, str) and _is_typed(path_or_text):
        where, form = repr(path_or_text[:200]), "typed"
        entries = _parse_text(text.plain(path_or_text), where, conventions)
    else:
        with reading(path_or_text) as path:
            where, (form, entries) = str(path), _read_file(path, conventions)
    chosen = _between(entries, entry, frames, where) or _choose_entry(entries, entry, where, entry_keyword)
    matrix = chosen.matrix()
    info = Info(
        os.fspath(path_or_text),
        "transform",
        form + _TREE * chosen.is_joint,
        frame=chosen.frame,
        parent_frame=chosen.parent_frame,
        fields=(chosen.name,) if chosen.name else (),
        transform=rows_of(matrix),
    )
    return _inverted(matrix, info) if inverse else (matrix, info)


def _inverted(matrix: np.ndarray, info: Info) -> tuple[np.ndarray, Info]:
    matrix = se3.inverted(matrix)
    return matrix, replace(info, frame=info.parent_frame, parent_frame=info.frame, transform=rows_of(matrix))


def read_mount(
    options: TrajectoryOptions, frames: tuple[str | None, str | None] = (None, None)
) -> tuple[np.ndarray, Info]:
    """Read T_body_source. Where the file names two sensors, it is oriented to start at the LiDAR."""
    conventions, inverse = (options.angle_unit, options.quaternion_order), options.mount_inverse
    matrix, info = read_transform(
        options.mount, options.mount_entry, False, *conventions, "mount_entry", frames
    )
    if inverse is None and info.frame and info.parent_frame and not info.format.endswith(_TREE):
        start, end = (bool(re.search("lidar|velo", frame, re.I)) for frame in (info.frame, info.parent_frame))
        if start == end:
            raise Error(
                f"{info.path} takes points of {info.frame} into {info.parent_frame}, and a mount must "
                "take the source's into the body's frame. Say whether to invert it, with "
                f"{option('mount_inverse')} or its opposite."
            )
        if inverse := end:
            note = f"{info.path} takes {info.frame} into {info.parent_frame}, so the mount is its inverse."
            info = replace(info, notes=(note,))
    return _inverted(matrix, info) if inverse else (matrix, info)


def _is_typed(value: str) -> bool:
    numbers = re.findall(r"(?<![^\s,;\[(])[-+\N{MINUS SIGN}]?\.?\d", value)
    return len(numbers) >= 3 and not os.path.lexists(value) and not re.search(r"[/\\]|\.[a-z]{3,4}$", value)


def _read_file(path: Path, conventions: Conventions) -> tuple[str, list[Entry]]:
    if file_types.detect(path) == "bag":
        return "/tf_static", ros_transforms.from_bag(path)
    if path.is_dir():
        if not (saved := next(filter(Path.is_file, (path / name for name in _SAVED)), None)):
            raise Error(f"{path} holds no {_SAVED[0]}. Give a saved calibration's folder, or a file.")
        path = saved
    kind, where = file_types.detect(path), str(path)
    if kind == "npy":
        array = se3.rigid(array_files.read_array(path), where)
        return "NumPy array", [from_numbers("", array.ravel().tolist(), where, conventions)]
    remedy = "not a transform. Give a 4 x 4 as text, JSON, YAML or .npy, or a URDF."
    if kind != "text":
        raise Error(f"{path} is {file_types.NAMES[kind]}, {remedy}")
    content = ""
    for line in text.lines_of(path):  # Counted as it is read, since the file may be compressed.
        content += line + "\n"
        if len(content) > MAX_CHARACTERS:
            raise Error(f"{path} is over {MAX_CHARACTERS:,} characters long, so it is {remedy}")
    suffix = file_types.inner_suffix(path)
    if content.lstrip().startswith("<"):
        return "URDF" if "<robot" in content else "launch file", [
            *ros_transforms.from_xml(path.read_bytes(), where)
        ]
    if suffix == ".py":
        return "launch file", [*ros_transforms.from_python(content, where)]
    if suffix == ".json" or content.lstrip().startswith("{"):
        return "JSON", documents.parse_json(content, where, conventions)
    if suffix in (".yaml", ".yml"):
        return "YAML", documents.parse_yaml(content, where, conventions)
    entries = _parse_text(content, where, conventions)
    if (sensors := re.fullmatch(r"calib_([a-z]+)_to_([a-z]+)", path.stem)) and len(entries) == 1:  # KITTI's
        entries = [replace(entries[0], frame=sensors[1], parent_frame=sensors[2])]
    return "text", entries


def _parse_text(content: str, where: str, conventions: Conventions) -> list[Entry]:
    content = re.sub(rf"(^[ \t]*{text.HASH}|\s#\s|//).*", "", content, flags=re.MULTILINE)
    if entries := ros_transforms.from_text(content, where):
        return entries
    if devices := _DEVICE.findall(content):
        if len(devices) != content.lower().count("device_id"):
            raise Error(f"{where}: a device_id lacks its line (Roll,Pitch,Yaw,tx,ty,tz). Complete the file.")
        return [documents.opencalib(name, _numbers(values, where)[0], where) for name, values in devices]
    labelled = re.findall(r"^[ \t]*([A-Za-z]\w*)[ \t]*:(.*\d.*)$", content, re.MULTILINE)
    rows = [(name, values) for name, values in labelled if len(values.split()) in (12, 16)]
    if rows:  # KITTI's calib.txt
        return [from_numbers(name, _numbers(values, where)[0], where, conventions) for name, values in rows]
    if {"R", "T"} <= (parts := dict(labelled)).keys():  # KITTI's raw calibration
        rotation, translation = (_numbers(parts[key], where)[0] for key in "RT")
        return [documents.rotation_and_translation("", rotation, translation, where)]
    lines = [line for line in content.splitlines() if re.search(r"\w", line)]
    rest = list(itertools.dropwhile(_TITLE.fullmatch, lines))
    if len(rest) in (3, 4) and len(text.NUMBER.findall(rest[0].replace(",", " "))) >= 4:
        content = "\n".join(rest)  # Only above a matrix: above six numbers, a title may give their order.
    name = re.match(r"\s*([A-Za-z]\w*)\s*[:=]", content)
    values, stated = _numbers(content[name.end() if name else 0 :], where)
    stated = Conventions(stated.angle_unit or conventions.angle_unit, stated.order or conventions.order)
    return [from_numbers(name[1] if name else "", values, where, stated)]


def _numbers(content: str, where: str) -> tuple[list[float], Conventions]:
    """Parse numbers, and the angle unit or the quaternion order if a word among them gives one."""
    if bracketed := re.search(r"\([\d.]+\)", content):
        raise Error(f"{where}: {bracketed[0][:40]} may be a negative number. Write it with its sign alone.")
    content = re.sub(r"(np\.)?array|[\[\]()\"]", " ", content.replace("\N{DEGREE SIGN}", " deg "))
    spaced = re.split(r"[\s;]+", content.strip())
    # Commas are decimal marks only where the numbers stand apart without them.
    decimal = (
        "." not in content and len(spaced) >= 6 and all(re.fullmatch(r"[^,]+(,[^,]+)?|", x) for x in spaced)
    )
    tokens = [x.replace(",", ".") for x in spaced] if decimal else re.split(r"[\s;,]+", content)
    values, units, orders = [], set(), set()
    for token in filter(None, tokens):
        number = token.lower().rstrip(string.ascii_lowercase)
        word = token.lower()[len(number) :]
        known = not word or word in rotations.ANGLE_UNIT_OF_WORD or word in rotations.ORDERS
        if not known or (number and not text.NUMBER.fullmatch(number)):
            raise Error(f"{where}: {token[:40]!r} is not a number. {documents.FORMS}")
        values += [float(number)] if number else []
        units |= {rotations.ANGLE_UNIT_OF_WORD[word]} if word in rotations.ANGLE_UNIT_OF_WORD else set()
        orders |= {word} & set(rotations.ORDERS)
    if len(units) > 1 or len(orders) > 1:
        raise Error(f"{where} says {listed(sorted(units | orders))}. Keep one.")
    return values, Conventions(next(iter(units), None), next(iter(orders), None))


def _between(
    entries: list[Entry], entry: str | int | None, frames: tuple[str | None, str | None], where: str
) -> Entry | None:
    """Compose a tree's joints between the frames that `entry` names, or else between `frames`."""
    if not (joints := [each for each in entries if each.is_joint]):
        return None
    parent, child = frames
    if entry is not None:
        parent, _, child = str(entry).partition(":")
    if not (parent and child):
        return None
    tree = FrameTree(joints, where)
    if entry is None and len(entries) == 1 and not {parent, child} <= set(tree.frames):
        return None
    return Entry(f"{parent}:{child}", lambda: tree.between(parent, child), child, parent, True)


def _choose_entry(entries: list[Entry], entry: str | int | None, where: str, keyword: str) -> Entry:
    if not entries:
        raise Error(f"{where} holds no transform. {documents.FORMS}")
    names = [entry.name for entry in entries]
    if entry is None:
        matching = [entry for entry in entries if entry.name == documents.DEFAULT_KEY] or entries
    else:
        matching = [item for item in entries if item.name == str(entry)]
        matching = matching or [item for item in entries if f".{entry}." in f".{item.name}."]
        matching = matching or [item for item in entries if item.is_joint and item.frame == entry]
    if len(matching) == 1:
        return matching[0]
    if names == [""]:
        raise Error(f"{where} holds one transform, without a name. Leave out {option(keyword)}.")
    if entry is None and entries[0].is_joint:
        frames = listed(FrameTree([each for each in entries if each.is_joint], where).frames, 40)
        raise NeedsFrames(
            f"{where} holds the frames {frames}. Choose two, as parent:child, with {option(keyword)}."
        )
    asked = "" if entry is None else f", and {entry!r:.80} does not pick one"
    raise Error(f"{where} holds the transforms {listed(names)}{asked}. Choose with {option(keyword)}.")
