"""The frames' names, and the sentences on direction, clock and warnings that every saved file carries."""

import re
from dataclasses import dataclass

from bitforbit.core.errors import Error
from bitforbit.rig.results.calibration import Calibration

# roslaunch and xacro expand the first two and have no common escape; ROS nodes take the others as options.
_INSTRUCTION = re.compile(r"\$\(|\$\{|:=|^-")


@dataclass(frozen=True)
class Frames:
    source: str
    target: str

    def __post_init__(self) -> None:
        for role, name in (("source", self.source), ("target", self.target)):
            if not isinstance(name, str) or not name.strip() or not name.isprintable():
                raise Error(f"The {role} frame is named {name!r:.60}. Give one line of printable text.")
            if match := _INSTRUCTION.search(name):
                raise Error(
                    f"The {role} frame is named {name!r:.60}, and ROS would take its {match[0]!r} for an "
                    "instruction. Give the frame another name."
                )


def direction(frames: Frames) -> str:
    target = "" if frames.target == "target" else f", {frames.target},"
    source = "" if frames.source == "source" else f", {frames.source}"
    return (
        f"T_source_target takes points from the target's frame{target} into the source's frame{source}: "
        "p_source = R p_target + t. It is the pose of the target (the child) in the source (the parent)."
    )


def clock(result: Calibration, frames: Frames) -> str:
    if result.deviations.offset_s is None:
        return "The rig was taken to be at rest, so no clock offset was estimated."
    if "offset" in result.unobservable:
        return "The data does not determine the clock offset."
    return f"Add {result.offset_s:.6f} s to the times of {frames.target} to put them on the source's clock."


def warnings(result: Calibration, frames: Frames) -> list[str]:
    sentences = []
    if not result.converged:
        sentences.append(f"NOT CONVERGED: do not use this transform. {result.doubt or ''}".strip())
    if result.unobservable:
        sentences.append(
            f"UNOBSERVABLE: {', '.join(result.unobservable)}. The data leaves "
            f"{'this direction' if len(result.unobservable) == 1 else 'these directions'} free, so the "
            "result repeats the guess there."
        )
    if frames.source == frames.target:
        sentences.append(f"Both frames are named {frames.source}, which ROS forbids. Rename one of them.")
    return sentences
