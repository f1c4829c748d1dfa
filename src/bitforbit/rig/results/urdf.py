"""Writes calibrated mounts as a URDF of their own, or into a copy of the user's."""

import json
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import quoteattr

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.rig.geometry import linalg, se3
from bitforbit.rig.io import ros_transforms
from bitforbit.rig.io.frame_tree import FrameTree

# An opening tag, or something in which a < opens none.
_MARKUP = re.compile(
    r"""<!--.*?-->|<!\[CDATA\[.*?\]\]>|<\?.*?\?>|(?P<tag><[^/!?](?:[^>'"]|'[^']*'|"[^"]*")*+>)""", re.DOTALL
)
_OUR_COMMENT = re.compile(r"<!--\s+Made by bitforbit(?:[^-]|-(?!-))*+-->\s*\Z")
_NEWLINE = re.compile(r"\r?\n")


def origin_element(transform: np.ndarray) -> str:
    angles = (math.radians(angle) for angle in se3.roll_pitch_yaw_deg(transform[:3, :3]))
    xyz, rpy = (" ".join(map(repr, values)) for values in (transform[:3, 3].tolist(), angles))
    return f'<origin xyz="{xyz}" rpy="{rpy}"/>'


def joint_name(parent: str, child: str) -> str:
    """Name a joint. It names a node too, so it holds only letters, digits and underscores."""
    return "mount_" + re.sub("[^A-Za-z0-9]+", "_", f"{parent[:80]}_to_{child[:80]}")


def _comment(notes: Sequence[str]) -> str:
    text = textwrap.indent("\n".join(notes), "  ")
    spaced = re.sub("-(?=-)", "- ", text)  # An XML comment cannot hold two dashes in a row.
    return f"<!--\n{spaced}\n-->"


def xml_head(notes: Sequence[str]) -> str:
    return f'<?xml version="1.0" encoding="utf-8"?>\n{_comment(notes)}'


def of_mounts(parent: str, mounts: Mapping[str, np.ndarray], notes: Sequence[str]) -> str:
    """Return a URDF that holds only these frames."""
    links = "".join(f"  <link name={quoteattr(name)}/>\n" for name in (parent, *mounts))
    joints = "".join(
        f"""  <joint name="{joint_name(parent, child)}" type="fixed">
    <parent link={quoteattr(parent)}/>
    <child link={quoteattr(child)}/>
    <!-- Metres and radians; R = Rz(yaw) Ry(pitch) Rx(roll) -->
    {origin_element(mount)}
  </joint>
"""
        for child, mount in mounts.items()
    )
    return f'{xml_head(notes)}\n<robot name="rig">\n{links}{joints}</robot>\n'


def moved_joints(tree: FrameTree, reference: str, mounts: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the joints, by child frame, that put each frame of `mounts` at its pose in the reference.

    The joint above each frame changes. If the reference hangs from one of them, the reference's joint does.
    """
    poses = {tree.ancestors(frame)[0]: mount for frame, mount in {reference: np.eye(4), **mounts}.items()}
    anchor = [frame for frame in tree.ancestors(reference) if frame in poses][-1]
    joints = {}
    for frame, pose in poses.items():
        if frame != anchor:
            tree.between(anchor, frame)  # It fails unless fixed joints connect them.
            if len(above := tree.ancestors(frame)[1:]) == 0:
                raise Error(f"{frame:.80} is the tree's root, so no joint places it. Make it the reference.")
            placed = next((each for each in above if each in poses), anchor)
            parent = linalg.product(poses[placed], tree.between(placed, above[0]))
            joints[frame] = linalg.product(se3.inverted(parent), pose)
    return joints


def patched(tree: FrameTree, reference: str, mounts: Mapping[str, np.ndarray], notes: Sequence[str]) -> bytes:
    """Return the tree's URDF with the origins of those joints replaced, each below the notes in a comment.

    The text is edited, not written anew, so that every other byte stays and a diff shows only the joints.
    """
    assert tree.urdf is not None
    robot, joints = ros_transforms.parse_xml(tree.urdf, "The URDF"), moved_joints(tree, reference, mounts)
    encoding = json.detect_encoding(tree.urdf)  # XML tells UTF-8 from UTF-16 in the same way.
    text = tree.urdf.decode(encoding, "surrogateescape")
    found = (match for match in _MARKUP.finditer(text) if match["tag"])
    tags = dict(zip(robot.ownerDocument.getElementsByTagName("*"), found, strict=True))
    comment, newline = _comment(notes).encode("ascii", "backslashreplace").decode(), _NEWLINE.search(text)
    for joint in reversed(ros_transforms.children(robot, "joint")):
        if (child := ros_transforms.attribute_of_child(joint, "child", "link").lstrip("/")) in joints:
            element = origin_element(joints[child])
            if origins := ros_transforms.children(joint, "origin"):
                start, end = (old := tags[origins[0]]).span()
                element = element if old[0].endswith("/>") else element.replace("/>", ">")
                if stale := _OUR_COMMENT.search(text, tags[joint].end(), start):
                    start = stale.start()
            else:
                start = end = tags[joint].end()
            line = text[text.rfind("\n", 0, start) + 1 : start]
            margin = (newline[0] if newline else "\n") + line[: len(line) - len(line.lstrip())]
            text = text[:start] + f"{comment}\n{element}".replace("\n", margin) + text[end:]
    return text.encode(encoding, "surrogateescape")
