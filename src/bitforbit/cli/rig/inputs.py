"""Reads the inputs of `bitforbit rig calibrate`, and checks that they fit together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress
from bitforbit.rig.geometry.cloud import Cloud
from bitforbit.rig.geometry.trajectory import Trajectory
from bitforbit.rig.io import Info, clouds, extrinsics, trajectories
from bitforbit.rig.io.errors import flags_spelt, plain_flag
from bitforbit.rig.io.options import CloudOptions, TrajectoryOptions, refuse_unused

_AT_REST = "a rig at rest, which is what no --trajectory means"


@dataclass
class Inputs:
    clouds: dict[str, Cloud] = field(default_factory=dict)
    trajectory: Trajectory | None = None
    guess: np.ndarray | None = None
    found: dict[str, Info] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _parameter(given: Mapping[str, Any], role: str, keyword: str) -> str:
    return f"{role}_{keyword}" if f"{role}_{keyword}" in given else keyword


def _flags(given: Mapping[str, Any], role: str) -> Callable[[str], str]:
    return lambda keyword: plain_flag(_parameter(given, role, keyword))


def _chosen(given: Mapping[str, Any], role: str, kind: type) -> dict[str, Any]:
    parameters = {each.name: _parameter(given, role, each.name) for each in fields(kind)}
    return {keyword: given[name] for keyword, name in parameters.items() if name in given}


def read(given: Mapping[str, Any], progress: Progress) -> Inputs:
    """`given` holds the command's parameters. The small files come first, so that their refusals do too."""
    inputs = Inputs()
    path = given["trajectory"] or (given["source"] if given["trajectory_topic"] else None)
    settings = {}
    for role in ("source", "target"):
        with flags_spelt(_flags(given, role)):
            settings[role] = CloudOptions(times=path is not None, **_chosen(given, role, CloudOptions))
            if path is None:
                refuse_unused(
                    settings[role], ("time_field", "time_unit", "time_base", "scan_time_s"), _AT_REST
                )
    with flags_spelt(_flags(given, "guess")):
        if given["guess"] is not None:
            inputs.guess, inputs.found["guess"] = extrinsics.read_transform(
                given["guess"], entry=given["guess_entry"], inverse=given["guess_inverse"]
            )
        elif given["guess_entry"] is not None or given["guess_inverse"]:
            raise Error("There is no guess to choose or invert. Give one with --guess.")
    with flags_spelt(_flags(given, "trajectory")):
        options = TrajectoryOptions(**_chosen(given, "trajectory", TrajectoryOptions))
        if path is None:
            own = [each.name for each in fields(options) if each.name not in ("utc_offset_h", "allow_coarse")]
            refuse_unused(options, own, _AT_REST)
        else:
            inputs.trajectory, inputs.found["trajectory"] = trajectories.read_trajectory(path, options)
    for role in ("source", "target"):
        with flags_spelt(_flags(given, role)):
            inputs.clouds[role], inputs.found[role] = clouds.read_cloud(given[role], settings[role], progress)
        if path is not None:
            _check_overlap(role, inputs.found[role], inputs.found["trajectory"])
    notes = [note for found in inputs.found.values() for note in found.notes]
    inputs.notes = list(dict.fromkeys([*notes, *_remarks(inputs.found)]))
    return inputs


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


def _remarks(found: Mapping[str, Info]) -> list[str]:
    remarks, source, trajectory, guess = [], found["source"], found.get("trajectory"), found.get("guess")
    if trajectory is None and max(source.scans or 0, found["target"].scans or 0) > 1:
        remarks.append("There is no --trajectory, so the rig is taken to be at rest during all the scans.")
    if trajectory and trajectory.transform is None and trajectory.frame not in (None, source.frame):
        remarks.append(
            f"The trajectory is that of the frame {trajectory.frame}, and is taken for the source's own. If "
            "that is another place on the rig, give --mount."
        )
    if guess and guess.frame:
        remarks.append(
            f"The guess takes points of {guess.frame} into {guess.parent_frame}. If the target is "
            f"{guess.parent_frame}, change --guess-inverse."
        )
    return remarks
