"""Reads the inputs of `bitforbit rig calibrate`, and checks that they fit together."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from bitforbit.cli.rig import info
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io import Info, clouds, extrinsics, trajectories
from bitforbit.rig.io.errors import flag_names, listed, plain_flag
from bitforbit.rig.io.frame_tree import FrameTree
from bitforbit.rig.io.options import CloudOptions, TrajectoryOptions, reject_unused
from bitforbit.rig.io.records import rows_of
from bitforbit.rig.solver.problem import clock_remedy

_ROLES = "source", "target"
_AT_REST = "a rig at rest, which is what no --trajectory means"


@dataclass
class Inputs:
    names: dict[str, str | None]  # of the source's and the target's frames, where they are known
    clouds: dict[str, Cloud] = field(default_factory=dict)
    trajectory: Trajectory | None = None
    guess: np.ndarray | None = None
    tree: FrameTree | None = None
    found: dict[str, Info] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def frame(self, role: str) -> str:
        return self.names[role] or role


def _parameter(parameters: Mapping[str, Any], role: str, keyword: str) -> str:
    return f"{role}_{keyword}" if f"{role}_{keyword}" in parameters else keyword


def _flags(parameters: Mapping[str, Any], role: str) -> Callable[[str], str]:
    return lambda keyword: plain_flag(_parameter(parameters, role, keyword))


def _options_of(parameters: Mapping[str, Any], role: str, kind: type) -> dict[str, Any]:
    names = {option.name: _parameter(parameters, role, option.name) for option in fields(kind)}
    return {keyword: parameters[name] for keyword, name in names.items() if name in parameters}


def read(parameters: Mapping[str, Any], progress: Progress) -> Inputs:
    """Read what the command's parameters name. The small files come first, so that their errors do too."""
    inputs = Inputs({role: parameters[f"{role}_frame"] for role in _ROLES})
    path = parameters["trajectory"] or (parameters["source"] if parameters["trajectory_topic"] else None)
    moving = path is not None or parameters["odometry"]
    if (path is not None) + parameters["odometry"] + parameters["at_rest"] > 1:
        raise Error("A trajectory, --odometry and --at-rest exclude each other. Give one of them.")
    settings = {}
    for role in _ROLES:
        with flag_names(_flags(parameters, role)):
            settings[role] = CloudOptions(times=moving, **_options_of(parameters, role, CloudOptions))
            if not moving:
                reject_unused(
                    settings[role], ("time_field", "time_unit", "time_base", "scan_time_s"), _AT_REST
                )
    inputs.tree = extrinsics.load_tree(parameters["tree"]) if parameters["tree"] else None
    with suppress(extrinsics.NeedsFrames):  # The clouds may yet name them.
        _read_guess(parameters, inputs)
    shared = parameters["guess"] is not None or parameters["mount"] is not None
    with flag_names(_flags(parameters, "trajectory")):
        given = _options_of(parameters, "trajectory", TrajectoryOptions)
        options = TrajectoryOptions(**given, shared_conventions=shared)
        if path is None:
            specific = [name for name in given if name not in ("utc_offset_h", "allow_coarse")]
            reject_unused(options, specific, "--odometry" if moving else _AT_REST)
        else:
            if options.mount is not None:
                with suppress(extrinsics.NeedsFrames):
                    extrinsics.read_mount(options)
                options = replace(options, mount=None, mount_entry=None, mount_inverse=None)
            inputs.trajectory, inputs.found["trajectory"] = trajectories.read_trajectory(path, options)
    for role in _ROLES:
        with flag_names(_flags(parameters, role)):
            read_cloud = clouds.read_cloud if moving else clouds.read_at_rest
            inputs.clouds[role], inputs.found[role] = read_cloud(parameters[role], settings[role], progress)
        inputs.names[role] = inputs.names[role] or inputs.found[role].frame
        if inputs.tree and not inputs.names[role] and parameters[role].stem in inputs.tree.frames:
            inputs.names[role] = parameters[role].stem
        if path is not None:
            _check_overlap(role, inputs.found, parameters["initial_offset_s"])
    if inputs.tree and not all(inputs.names.values()):
        raise Error(
            f"{parameters['tree']} has the frames {listed(inputs.tree.frames, 40)}, and the clouds do not "
            "name theirs. Give --source-frame and --target-frame."
        )
    _read_guess(parameters, inputs)
    with flag_names(_flags(parameters, "trajectory")):
        _read_mount(TrajectoryOptions(**given), inputs)
    notes = [note for found in inputs.found.values() for note in found.notes]
    inputs.notes = list(dict.fromkeys([*notes, *_consistency_notes(inputs.found, moving)]))
    return inputs


def _read_guess(parameters: Mapping[str, Any], inputs: Inputs) -> None:
    source, target = (inputs.names[role] for role in _ROLES)
    entry, inverse = parameters["guess_entry"], parameters["guess_inverse"]
    if parameters["guess"] is not None:
        conventions = parameters["angle_unit"], parameters["quaternion_order"]
        frames = (target, source) if inverse else (source, target)
        with flag_names(_flags(parameters, "guess")):
            inputs.guess, inputs.found["guess"] = extrinsics.read_transform(
                parameters["guess"], entry, inverse, *conventions, frames=frames
            )
    elif entry is not None or inverse:
        raise Error("There is no guess to choose or invert. Give one with --guess.")
    elif inputs.tree and source and target:
        inputs.guess = inputs.tree.between(source, target)


def _read_mount(options: TrajectoryOptions, inputs: Inputs) -> None:
    """Give the trajectory its mount: the one that was named, or else the tree's."""
    if inputs.trajectory is None:
        return
    found, source = inputs.found["trajectory"], inputs.names["source"]
    if options.mount is not None:
        frames = (source, found.frame) if options.mount_inverse else (found.frame, source)
        mount, of_mount = extrinsics.read_mount(options, frames)
        found = replace(found, notes=(*found.notes, *of_mount.notes))
    elif inputs.tree and source and found.frame in inputs.tree.frames:
        mount = inputs.tree.between(str(found.frame), source)
    else:
        return
    inputs.trajectory = replace(inputs.trajectory, mount=mount)
    inputs.found["trajectory"] = replace(found, transform=rows_of(mount))


def report_lines(inputs: Inputs, parameters: Mapping[str, Any]) -> dict[str, str]:
    """Describe the inputs for the saved report. Saving cuts their paths down to names."""
    lines = {role: info.summary(found) for role, found in inputs.found.items()}
    if parameters["guess_inverse"]:
        lines["guess"] = f"the inverse of {lines['guess']}"
    if mount := parameters["mount"]:
        lines["mount"] = f"the inverse of {mount}" if parameters["mount_inverse"] else mount
    return lines | {f"note {number}": note for number, note in enumerate(inputs.notes, 1)}


def _check_overlap(role: str, found: Mapping[str, Info], offset_s: float) -> None:
    cloud, trajectory, source_span = found[role], found["trajectory"], found["source"].span_s
    assert cloud.span_s and trajectory.span_s and source_span
    first, last = (time + offset_s * (role == "target") for time in cloud.span_s)
    start, end = trajectory.span_s
    if first <= end and last >= start:
        return
    remedy = "Give inputs of one recording, on one clock; `bitforbit rig info` shows how their times are read"
    if role == "target":
        remedy = (clock_remedy(source_span, (first, last), offset_s) or remedy).rstrip(".")
    hours = abs(start + end - first - last) / 7200
    if 0.4 < hours < 26 and "without a zone" in f"{cloud.time_reason} {trajectory.time_reason}":
        remedy = f"They lie {hours:.1f} hours apart: give the zone of the dates with --utc-offset-h"
    raise Error(
        f"The {role}'s points run from {first:.3f} to {last:.3f} s, and the trajectory from {start:.3f} to "
        f"{end:.3f} s, so they share no time. {remedy}."
    )


def _consistency_notes(found: Mapping[str, Info], moving: bool) -> list[str]:
    notes, source, trajectory, guess = [], found["source"], found.get("trajectory"), found.get("guess")
    if not moving and max(source.scans or 0, found["target"].scans or 0) > 1:
        notes.append("There is no --trajectory, so the rig is taken to be at rest during all the scans.")
    if trajectory and trajectory.transform is None and trajectory.frame not in (None, source.frame):
        notes.append(
            f"The trajectory is that of the frame {trajectory.frame}, and is taken for the source's own. If "
            "that is another place on the rig, give --mount."
        )
    if guess and guess.frame:
        notes.append(
            f"The guess takes points of {guess.frame} into {guess.parent_frame}. If the target is "
            f"{guess.parent_frame}, change --guess-inverse."
        )
    return notes
