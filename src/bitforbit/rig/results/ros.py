"""A calibration in the forms that ROS reads. The target is the child frame."""

import shlex
import textwrap
from dataclasses import replace
from xml.sax.saxutils import quoteattr

from bitforbit.rig.geometry import se3
from bitforbit.rig.results import summary, urdf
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
    if frames.parent != frames.source:
        sentences.append(
            f"This file gives the target's pose in {frames.parent}, where the tree puts the source."
        )
    if result.deviations.offset_s is not None:
        sentences.append("This file has no place for a clock offset: apply it in the target's driver.")
    wrapped = (textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False) for text in sentences)
    # Python looks for an encoding in the first two lines, so they hold no user's text.
    return [f"Made by bitforbit, digest {result.digest}.", "", *(line for lines in wrapped for line in lines)]


def _hash_comment(result: Calibration, frames: Frames) -> str:
    return "\n".join(f"# {line}".rstrip() for line in _notes(result, frames))


def _ros1_arguments(result: Calibration, frames: Frames) -> list[str]:
    mount = frames.mount(result)
    numbers = *mount[:3, 3].tolist(), *se3.quaternions(mount[:3, :3]).tolist()
    return [*map(repr, numbers), frames.parent, frames.target]


def _ros2_arguments(result: Calibration, frames: Frames) -> list[tuple[str, str]]:
    return list(zip(_FLAGS, _ros1_arguments(result, frames), strict=True))


def _joint_name(frames: Frames) -> str:
    return urdf.joint_name(frames.parent, frames.target)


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
    return f"""{urdf.xml_head(_notes(result, frames))}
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


def mount_urdf(result: Calibration, frames: Frames) -> str:
    return urdf.of_mounts(frames.parent, {frames.target: frames.mount(result)}, _notes(result, frames))


def robot_urdf(result: Calibration, frames: Frames) -> bytes:
    assert frames.tree is not None
    notes = list(filter(None, _notes(result, replace(frames, relative_to=None))))
    return urdf.patched(frames.tree, frames.source, {frames.target: result.transform}, notes)
