"""Finds the transforms in URDF, launch files, tf's commands and printouts, and a bag's /tf_static."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from bitforbit.core.errors import Error
from bitforbit.core.yaml_text import MAX_NESTING, too_deep
from bitforbit.rig.io import ros_messages, rosbag, text
from bitforbit.rig.io.documents import Conventions, Entry, from_numbers, unusable

_ROS = Conventions("rad", "xyzw")
_PUBLISHER = "static_transform_publisher"
_MAX_ARGUMENTS = 1024  # characters, which bounds what substitution makes of them
_ANGLES = ("roll", "pitch", "yaw")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_FLAG = re.compile(r"--(x|y|z|q[xyzw]|roll|pitch|yaw|frame-id|child-frame-id)\b[\s'\",=]+([^\s'\",\]]+)")
_FRAME = r"(?!(?:deg|rad)(?:rees?|ians?)?\b|xyzw|wxyz)/?[A-Za-z_][\w/.-]*"
_POSITIONAL = re.compile(rf"(?:{_NUMBER}\s+){{6,7}}{_FRAME}\s+{_FRAME}(?:\s+{_NUMBER})?")
_ARGUMENT = re.compile(r"\$\((?:arg|var)\s+([^\s)]+)\s*\)")
_ECHO = re.compile(
    r"Translation:\s*\[([^\]]*)\]\s*-\s*Rotation:\s*in Quaternion(?: \(xyzw\))?\s*\[([^\]]*)\]"
)


def _joint(parent: str, child: str, words: list[str], where: str) -> Entry:
    """Make the entry of x, y, z and then roll, pitch and yaw in radians, or a quaternion x, y, z, w."""
    child, parent = child.lstrip("/"), parent.lstrip("/")
    if wrong := [word for word in words if not re.fullmatch(_NUMBER, word)]:
        remedy = "Write the values out; for xacro, run `xacro` on the file first."
        entry = unusable(child, f"{where}: the pose of {child[:80]} holds {wrong[0][:40]!r}. {remedy}")
    else:
        entry = from_numbers(child, list(map(float, words)), where, _ROS)
    return replace(entry, frame=child, parent_frame=parent, is_joint=True)


def parse_xml(content: bytes, where: str) -> Any:
    """Return the root element of a document."""
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise Error(f"{where} defines XML entities. Write their values out.")
    try:
        root = minidom.parseString(content.lstrip()).documentElement
    except (ExpatError, LookupError, ValueError) as error:
        raise Error(f"{where} is not valid XML ({error}). Correct it.") from None
    level = [root]
    for _ in range(MAX_NESTING):
        level = [child for element in level for child in children(element)]
    if level:
        raise too_deep(where)
    return root


def children(element: Any, tag: str | None = None) -> list[Any]:
    elements = (node for node in element.childNodes if node.nodeType == node.ELEMENT_NODE)
    return [node for node in elements if tag in (None, node.tagName)]


def attribute_of_child(element: Any, tag: str, name: str) -> str:
    return next((child.getAttribute(name) for child in children(element, tag)), "")


def from_xml(content: bytes, where: str) -> Iterator[Entry]:
    """Read a URDF's joints, or the static transforms that a launch file publishes."""
    root = parse_xml(content, where)
    declared = defaultdict[str, set[str]](set)
    for each in (*children(root, "arg"), *children(root, "let")):
        declared[each.getAttribute("name")].add(each.getAttribute("value") or each.getAttribute("default"))
    values = {name: min(given) for name, given in declared.items() if len(given) == 1}
    for node in root.getElementsByTagName("node"):
        if _PUBLISHER in (node.getAttribute("type"), node.getAttribute("exec")):
            arguments = node.getAttribute("args")[:_MAX_ARGUMENTS]
            yield _published(_ARGUMENT.sub(lambda use: values.get(use[1]) or use[0], arguments), where)
    if any(each.tagName.startswith("xacro:") for each in children(root)) and not children(root, "joint"):
        raise Error(
            f"{where} keeps its joints in macros. Run `xacro` on it, and give the URDF that it prints."
        )
    for joint in children(root, "joint"):
        parent, child = (attribute_of_child(joint, role, "link") for role in ("parent", "child"))
        xyz, rpy = (attribute_of_child(joint, "origin", name).split() or ["0"] * 3 for name in ("xyz", "rpy"))
        quaternion = attribute_of_child(joint, "origin", "quat_xyzw").split()
        turn = quaternion or rpy
        entry, name = _joint(parent, child, xyz + turn, where), joint.getAttribute("name")[:80]
        if joint.getAttribute("type") != "fixed":
            problem = f"{where}: the joint {name} moves. Choose frames that only fixed joints connect."
            entry = replace(entry, matrix=unusable(child, problem).matrix)
        elif (len(xyz), len(turn)) != (3, 4 if quaternion else 3) and "$" not in "".join(xyz + turn):
            problem = f"{where}: the joint {name} has a malformed origin. Give three numbers for xyz and rpy."
            entry = replace(entry, matrix=unusable(child, problem).matrix)
        yield entry


def from_python(content: str, where: str) -> Iterator[Entry]:
    """Read the static transforms of a ROS 2 launch file, without running it."""
    try:
        nodes = list(ast.walk(ast.parse(content)))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Error(f"{where} is not valid Python ({error!s:.100}). Correct it.") from None
    stores = Counter(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    constants = {
        name.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(name := node.targets[0], ast.Name)
        if stores[name.id] == 1
    }

    def resolved(node: ast.expr) -> ast.expr:
        return constants.get(node.id, node) if isinstance(node, ast.Name) else node

    def word(node: ast.expr | None) -> str:
        value = node and resolved(node)
        return str(value.value)[:_MAX_ARGUMENTS] if isinstance(value, ast.Constant) else "$(computed)"

    for call in (node for node in nodes if isinstance(node, ast.Call)):
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        if word(given.get("executable") or given.get("node_executable")) == _PUBLISHER:
            arguments = resolved(given.get("arguments", call))
            parts = arguments.elts[:64] if isinstance(arguments, ast.List | ast.Tuple) else [arguments]
            yield _published(" ".join(map(word, parts)), where)


def _published(arguments: str, where: str) -> Entry:
    entries = _from_arguments(arguments, where)
    if not entries or "$" in f"{entries[0].parent_frame}{entries[0].frame}":
        raise Error(f"{where}: the arguments {arguments[:80]!r} are no transform. Write their values out.")
    return entries[0]


def _from_arguments(arguments: str, where: str) -> list[Entry]:
    """Read the arguments of one static_transform_publisher, named or by position."""
    named = dict(_FLAG.findall(arguments))
    if {"frame-id", "child-frame-id"} <= named.keys():
        rotation = ("qx", "qy", "qz", "qw") if named.keys() & {"qx", "qy", "qz", "qw"} else _ANGLES
        words = [named.get(name, "1" if name == "qw" else "0") for name in (*"xyz", *rotation)]
        return [_joint(named["frame-id"], named["child-frame-id"], words, where)]
    arguments = " ".join(re.sub(r"[\[\]'\",]", " ", arguments).split())
    if not (match := _POSITIONAL.match(arguments)):
        return []
    given = match[0].split()
    count = 7 if re.fullmatch(_NUMBER, given[6]) else 6
    turn = given[3:7] if count == 7 else given[5:2:-1]  # Here yaw comes first.
    return [_joint(given[count], given[count + 1], [*given[:3], *turn], where)]


def from_text(content: str, where: str) -> list[Entry]:
    """Read what tf_echo printed, or publishers' arguments: bare, or in commands."""
    if printed := _ECHO.findall(content):
        words = [word.strip() for word in ",".join(printed[-1]).split(",")]
        if len(words) == 7 and all(map(text.NUMBER.fullmatch, words)):
            return [from_numbers("", list(map(float, words)), where, _ROS)]
        raise Error(f"{where}: the last transform is not three numbers and then four. Copy it again.")
    parts = content.replace("\\\n", " ").split(_PUBLISHER) if _PUBLISHER in content else content.splitlines()
    entries = [entry for part in parts for entry in _from_arguments(part, where)]
    # Our own script gives one transform twice, for ROS 1 and for ROS 2.
    return list(
        {(entry.parent_frame, entry.frame, entry.matrix().tobytes()): entry for entry in entries}.values()
    )


def from_bag(path: Path) -> list[Entry]:
    """Read /tf_static, in any namespace. As in tf, a frame's last transform replaces those before."""
    latest: dict[str, ros_messages.Pose] = {}
    with rosbag.opened(path) as bag:
        for topic in bag.topics:
            if topic.type == ros_messages.TF and topic.name.endswith("tf_static"):
                for _, data in bag.read(topic, None, None):
                    poses = ros_messages.read_poses(data, topic.type, bag.ros1, f"{path} {topic.name}")
                    latest |= {pose.child: pose for pose in poses}
    if not latest:
        raise Error(f"{path} has no transforms on /tf_static. Give a URDF, or the transform itself.")
    return [
        _joint(pose.parent, child, [repr(float(value)) for value in pose.values], str(path))
        for child, pose in latest.items()
    ]
