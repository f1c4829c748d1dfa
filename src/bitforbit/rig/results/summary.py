"""The frames' names, and the sentences on direction, clock and warnings that every saved file carries."""

import re
from dataclasses import dataclass

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.core.text import counted
from bitforbit.rig.geometry import linalg
from bitforbit.rig.io.frame_tree import FrameTree
from bitforbit.rig.results import urdf
from bitforbit.rig.results.calibration import Calibration

# roslaunch and xacro expand the first two and have no common escape; ROS nodes take the others as options.
_INSTRUCTION = re.compile(r"\$\(|\$\{|:=|^-")
_MOVING = np.repeat([0.05, 0.002], 3)  # m/s and rad/s. A parked rig's poses drift more slowly.


def check_frame_name(role: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise Error(f"The {role} frame is named {name!r:.60}. Give one line of printable text.")
    if match := _INSTRUCTION.search(name):
        raise Error(
            f"The {role} frame is named {name!r:.60}, and ROS would take its {match[0]!r} for an "
            "instruction. Give the frame another name."
        )


@dataclass(frozen=True)
class Frames:
    source: str
    target: str
    tree: FrameTree | None = None
    relative_to: str | None = None  # the parent in the exports to ROS, if it is not the source

    def __post_init__(self) -> None:
        for role, name in (("source", self.source), ("target", self.target), ("parent", self.parent)):
            check_frame_name(role, name)
        if self.tree is None:
            if self.relative_to:
                raise Error("Only a tree of frames can place another parent. Give --tree (tree= in Python).")
            return
        if not isinstance(self.tree, FrameTree):
            raise Error(f"tree is a {type(self.tree).__name__}. Give what rig.load_tree returned.")
        self.tree.between(self.source, self.target)
        self.tree.between(self.parent, self.source)
        (moved,) = urdf.moved_joints(self.tree, self.source, {self.target: np.eye(4)}) or [self.target]
        of_parent, of_source = (moved in self.tree.ancestors(each) for each in (self.parent, self.source))
        if of_parent and not of_source:
            raise Error(f"The frame {self.parent:.80} moves with the target. Choose another parent.")
        if of_source and not of_parent:
            raise Error(
                f"In the tree the source hangs from the target, so it is {self.source:.80} that gets a new "
                f"pose in {self.parent:.80}. Swap source and target, or choose no other parent."
            )

    @property
    def parent(self) -> str:
        return self.relative_to or self.source

    def mount(self, result: Calibration) -> np.ndarray:
        """The target's pose in the parent."""
        if self.tree is None or self.parent == self.source:
            return result.transform
        return linalg.product(self.tree.between(self.parent, self.source), result.transform)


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


def rests_on_clocks(result: Calibration) -> bool:
    """Whether the motion trades the mount for the offset, so that the mount holds the clocks' error."""
    if "offset" not in result.unobservable:
        return False
    rates = result.free_directions[result.unobservable.index("offset"), :6]
    return bool((np.isinf(result.deviations[:6]) & (abs(rates) > _MOVING)).any())


def warnings(result: Calibration, frames: Frames) -> list[str]:
    sentences = []
    if not result.converged:
        sentences.append(f"NOT CONVERGED: do not use this transform. {result.doubt or ''}".strip())
    if result.unobservable:
        affected = result.undetermined if result.converged else result.unobservable
        sentences.append(
            f"UNOBSERVABLE: {', '.join(affected)}. The data leaves "
            f"{counted(len(result.unobservable), 'direction')} free. The result repeats the guess there, and "
            "these parameters share its error."
        )
    if result.converged and rests_on_clocks(result):
        patch = ", so the URDF is not patched" if frames.tree and frames.tree.urdf else ""
        sentences.append(
            f"The mount is right only if the clock offset is {result.offset_s:g} s{patch}. Brake, speed up "
            "and turn while you record, or record at rest."
        )
    sentences += result.notes
    if frames.source == frames.target:
        sentences.append(f"Both frames are named {frames.source}, which ROS forbids. Rename one of them.")
    return sentences
