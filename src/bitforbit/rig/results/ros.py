"""A calibration in the forms that ROS reads. The source is the parent frame, and the target the child."""

import math
import re
import shlex
import textwrap
from xml.sax.saxutils import quoteattr

from bitforbit.rig.results import summary
from bitforbit.rig.results.calibration import Calibration
from bitforbit.rig.results.summary import Frames

_PUBLISHER = "static_transform_publisher"
_FLAGS = ("--x", "--y", "--z", "--qx", "--qy", "--qz", "--qw", "--frame-id", "--child-frame-id")


def _notes(result: Calibration, frames: Frames) -> list[str]:
    """Return the lines of a file's comment. Wrapping also removes line breaks, which would end it."""
    sentences = [
        *(f"WARNING. {warning}" for warning in summary.warnings(result, frames)),
        summary.direction(frames),
        summary.clock(result, frames),
    ]
    if result.deviations.offset_s is not None:
        sentences.append("This file has no place for a clock offset: apply it in the target's driver.")
    wrapped = (textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False) for text in sentences)
    # Python looks for an encoding in the first two lines, so they hold no user's text.
    return [f"Made by bitforbit, digest {result.digest}.", "", *(line for lines in wrapped for line in lines)]


def _hash_comment(result: Calibration, frames: Frames) -> str:
    return "\n".join(f"# {line}".rstrip() for line in _notes(result, frames))


def _xml_head(result: Calibration, frames: Frames) -> str:
    text = textwrap.indent("\n".join(_notes(result, frames)), "  ")
    spaced = re.sub("-(?=-)", "- ", text)  # An XML comment cannot hold two dashes in a row.
    return f'<?xml version="1.0" encoding="utf-8"?>\n<!--\n{spaced}\n-->'


def _ros1_arguments(result: Calibration, frames: Frames) -> list[str]:
    return [*map(repr, (*result.translation_m, *result.quaternion_xyzw)), frames.source, frames.target]


def _ros2_arguments(result: Calibration, frames: Frames) -> list[tuple[str, str]]:
    return list(zip(_FLAGS, _ros1_arguments(result, frames), strict=True))


def _joint_name(frames: Frames) -> str:
    """Name the joint. It names a node too, so it holds only letters, digits and underscores."""
    return "mount_" + re.sub("[^A-Za-z0-9]+", "_", f"{frames.source[:80]}_to_{frames.target[:80]}")


def ros1_command(result: Calibration, frames: Frames) -> str:
    return shlex.join(["rosrun", "tf2_ros", _PUBLISHER, *_ros1_arguments(result, frames)])


def ros2_command(result: Calibration, frames: Frames) -> str:
    words = (word for pair in _ros2_arguments(result, frames) for word in pair)
    return shlex.join(["ros2", "run", "tf2_ros", _PUBLISHER, *words])


def shell_script(result: Calibration, frames: Frames) -> str:
    return f"""#!/bin/sh
{_hash_comment(result, frames)}

if [ "$ROS_VERSION" = 1 ]; then
  exec {ros1_command(result, frames)}
fi
exec {ros2_command(result, frames)}
"""


def ros1_launch(result: Calibration, frames: Frames) -> str:
    return f"""{_xml_head(result, frames)}
<launch>
  <!-- x y z qx qy qz qw parent child -->
  <node pkg="tf2_ros" type="{_PUBLISHER}" name="{_joint_name(frames)}"
        args={quoteattr(shlex.join(_ros1_arguments(result, frames)))}/>
</launch>
"""


def ros2_launch(result: Calibration, frames: Frames) -> str:
    """Write a Python launch file: the one ROS 2 launch format that passes its arguments on unchanged."""
    arguments = "\n".join(f"        {flag!r}, {value!r}," for flag, value in _ros2_arguments(result, frames))
    return f"""{_hash_comment(result, frames)}

from launch import LaunchDescription
from launch_ros.actions import Node


def generate_launch_description():
    arguments = [
{arguments}
    ]
    node = Node(
        package='tf2_ros',
        executable={_PUBLISHER!r},
        name={_joint_name(frames)!r},
        arguments=arguments,
    )
    return LaunchDescription([node])
"""


def urdf_origin(result: Calibration) -> str:
    angles = (repr(math.radians(angle)) for angle in result.roll_pitch_yaw_deg)
    return f'<origin xyz="{" ".join(map(repr, result.translation_m))}" rpy="{" ".join(angles)}"/>'


def urdf(result: Calibration, frames: Frames) -> str:
    return f"""{_xml_head(result, frames)}
<robot name="rig">
  <link name={quoteattr(frames.source)}/>
  <link name={quoteattr(frames.target)}/>
  <joint name="{_joint_name(frames)}" type="fixed">
    <parent link={quoteattr(frames.source)}/>
    <child link={quoteattr(frames.target)}/>
    <!-- Metres and radians; R = Rz(yaw) Ry(pitch) Rx(roll) -->
    {urdf_origin(result)}
  </joint>
</robot>
"""
