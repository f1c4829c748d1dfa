"""Reads the inputs of `bitforbit rig calibrate`, and checks that they fit together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from bitforbit.cli.rig import info
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io import Info, clouds, extrinsics, trajectories
from bitforbit.rig.io.errors import flag_names, plain_flag
from bitforbit.rig.io.options import CloudOptions, TrajectoryOptions, reject_unused

_AT_REST = "a rig at rest, which is what no --trajectory means"


@dataclass
class Inputs:
    clouds: dict[str, Cloud] = field(default_factory=dict)
    trajectory: Trajectory | None = None
    guess: np.ndarray | None = None
    found: dict[str, Info] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _parameter(parameters: Mapping[str, Any], role: str, keyword: str) -> str:
    return f"{role}_{keyword}" if f"{role}_{keyword}" in parameters else keyword


def _flags(parameters: Mapping[str, Any], role: str) -> Callable[[str], str]:
    return lambda keyword: plain_flag(_parameter(parameters, role, keyword))


def _options_of(parameters: Mapping[str, Any], role: str, kind: type) -> dict[str, Any]:
    names = {option.name: _parameter(parameters, role, option.name) for option in fields(kind)}
    return {keyword: parameters[name] for keyword, name in names.items() if name in parameters}


def read(parameters: Mapping[str, Any], progress: Progress) -> Inputs:
    """Read what the command's parameters name. The small files come first, so that their errors do too."""
    inputs = Inputs()
    path = parameters["trajectory"] or (parameters["source"] if parameters["trajectory_topic"] else None)
    settings = {}
    for role in ("source", "target"):
        with flag_names(_flags(parameters, role)):
            settings[role] = CloudOptions(
                times=path is not None, **_options_of(parameters, role, CloudOptions)
            )
            if path is None:
                reject_unused(
                    settings[role], ("time_field", "time_unit", "time_base", "scan_time_s"), _AT_REST
                )
    with flag_names(_flags(parameters, "guess")):
        if parameters["guess"] is not None:
            inputs.guess, inputs.found["guess"] = extrinsics.read_transform(
                parameters["guess"], entry=parameters["guess_entry"], inverse=parameters["guess_inverse"]
            )
        elif parameters["guess_entry"] is not None or parameters["guess_inverse"]:
            raise Error("There is no guess to choose or invert. Give one with --guess.")
    with flag_names(_flags(parameters, "trajectory")):
        options = TrajectoryOptions(**_options_of(parameters, "trajectory", TrajectoryOptions))
        if path is None:
            specific = [
                option.name
                for option in fields(options)
                if option.name not in ("utc_offset_h", "allow_coarse")
            ]
            reject_unused(options, specific, _AT_REST)
        else:
            inputs.trajectory, inputs.found["trajectory"] = trajectories.read_trajectory(path, options)
    for role in ("source", "target"):
        with flag_names(_flags(parameters, role)):
            inputs.clouds[role], inputs.found[role] = clouds.read_cloud(
                parameters[role], settings[role], progress
            )
        if path is not None:
            _check_overlap(role, inputs.found[role], inputs.found["trajectory"])
    notes = [note for found in inputs.found.values() for note in found.notes]
    inputs.notes = list(dict.fromkeys([*notes, *_consistency_notes(inputs.found)]))
    return inputs


def report_lines(inputs: Inputs, parameters: Mapping[str, Any]) -> dict[str, str]:
    """Describe the inputs for the saved report. Saving cuts their paths down to names."""
    lines = {role: info.summary(found) for role, found in inputs.found.items()}
    if parameters["guess_inverse"]:
        lines["guess"] = f"the inverse of {lines['guess']}"
    if mount := parameters["mount"]:
        lines["mount"] = f"the inverse of {mount}" if parameters["mount_inverse"] else mount
    return lines | {f"note {number}": note for number, note in enumerate(inputs.notes, 1)}


def _check_overlap(role: str, cloud: Info, trajectory: Info) -> None:
    assert cloud.span_s and trajectory.span_s
    (first, last), (start, end) = cloud.span_s, trajectory.span_s
    if first <= end and last >= start:
        return
    remedy = "Give inputs of one recording, on one clock; `bitforbit rig info` shows how their times are read"
    hours = abs(start + end - first - last) / 7200
    if 0.4 < hours < 26 and "without a zone" in f"{cloud.time_reason} {trajectory.time_reason}":
        remedy = f"They lie {hours:.1f} hours apart: give the zone of the dates with --utc-offset-h"
    raise Error(
        f"The {role}'s points run from {first:.3f} to {last:.3f} s, and the trajectory from {start:.3f} to "
        f"{end:.3f} s, so they share no time. {remedy}."
    )


def _consistency_notes(found: Mapping[str, Info]) -> list[str]:
    notes, source, trajectory, guess = [], found["source"], found.get("trajectory"), found.get("guess")
    if trajectory is None and max(source.scans or 0, found["target"].scans or 0) > 1:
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
