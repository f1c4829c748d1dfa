"""A calibration as one page."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from bitforbit.core import versions
from bitforbit.report import Block, Facts, Page, Section, Table, Text
from bitforbit.rig.geometry import se3
from bitforbit.rig.results import plots, ros, summary, urdf
from bitforbit.rig.results.calibration import PARAMETERS, Calibration, Diagnosis
from bitforbit.rig.results.summary import Frames


def page(result: Calibration, frames: Frames, diagnosis: Diagnosis | None, inputs: Mapping[str, str]) -> Page:
    warnings = [Text(warning) for warning in summary.warnings(result, frames)]
    commands = {
        "ROS 2": ros.ros2_command(result, frames),
        "ROS 1": ros.ros1_command(result, frames),
        "URDF": urdf.origin_element(frames.mount(result)),
    }
    return Page(
        f"Calibration of {frames.target} against {frames.source}",
        f"{result.fitted.points:,} target points against a map of {result.source_points:,}, "
        f"on {result.device}; digest {result.digest}",
        _headline(result),
        [
            *([Section("Warnings", [*warnings, *_free_directions(result)])] if warnings else []),
            Section("Answer", [*_answer(result, frames)]),
            Section("Fit", [*_fit(result, diagnosis)]),
            Section("In ROS", [Facts(commands)]),
            Section("Origin", [*([Facts(inputs)] if inputs else []), Facts(_provenance(result))]),
        ],
    )


def _headline(result: Calibration) -> dict[str, object]:
    offset = "unobservable" if "offset" in result.unobservable else f"{1e3 * result.offset_s:.3f} ms"
    return {
        "converged": "yes" if result.converged else "NO",
        "free directions": len(result.unobservable),
        "inliers": f"{result.inlier_share:.1%}",
        "held-out residual": f"{1e3 * result.held_out.rms_m:.1f} mm" if result.held_out.inliers else "none",
    } | ({} if result.deviations.offset_s is None else {"clock offset": offset})


def _free_directions(result: Calibration) -> Iterator[Block]:
    if result.unobservable:
        rows = [
            (name, *(f"{round(value, 3) + 0.0:.3f}" for value in direction))
            for name, direction in zip(result.unobservable, result.free_directions, strict=True)
        ]
        caption = "The changes that fit the data equally well, in metres, radians and seconds."
        yield Table(["mostly", *PARAMETERS], rows, caption)


def _parameters(transform: np.ndarray, offset_s: float) -> list[str]:
    translation = (f"{value:.5f}" for value in transform[:3, 3])
    angles = (f"{angle:.4f}" for angle in se3.roll_pitch_yaw_deg(transform[:3, :3]))
    return [*translation, *angles, f"{offset_s:.6f}"]


def _answer(result: Calibration, frames: Frames) -> Iterator[Block]:
    yield Text(f"{summary.direction(frames)} {summary.clock(result, frames)}")
    units = ("m", "m", "m", "degrees", "degrees", "degrees", "s")
    values, guess = (
        _parameters(result.transform, result.offset_s),
        _parameters(result.initial, result.initial_offset_s),
    )
    rows = [
        (f"{name} ({unit})", value, _deviation(deviation), start)
        for name, unit, value, deviation, start in zip(
            PARAMETERS, units, values, result.deviations, guess, strict=True
        )
        if deviation is not None
    ]
    yield Table(
        ["parameter", "result", "standard deviation", "guess"],
        rows,
        "R = Rz(yaw) Ry(pitch) Rx(roll). The angles' deviations are about the source's x, y and z axes.",
    )
    matrix = [[f"{value:.9f}" for value in row] for row in result.transform]
    yield Table(["R", "", "", "t (m)"], matrix, "T_source_target")


def _deviation(value: float) -> str:
    if not math.isfinite(value):
        return "not determined"
    return np.format_float_positional(value, 2, fractional=False, trim="-")


def _fit(result: Calibration, diagnosis: Diagnosis | None) -> Iterator[Block]:
    rows = [
        (name, fit.points, fit.matched, fit.inliers, 1e3 * fit.rms_m if fit.inliers else None)
        for name, fit in (("all", result.fitted), ("held out", result.held_out))
    ]
    yield Table(
        ["target frames", "points", "near a plane", "inliers", "their RMS distance (mm)"],
        rows,
        f"An inlier lies within {1e3 * result.gate_m:.0f} mm of its plane. Held-out frames were measured "
        "before any step had used them.",
    )
    if diagnosis is None:
        yield Text("This calibration was saved without a diagnosis, so it has no plots.")
        return
    pictures = plots.clouds(diagnosis), plots.residuals(result, diagnosis), plots.costs(result, diagnosis)
    yield from (picture for picture in pictures if picture)


def _provenance(result: Calibration) -> dict[str, object]:
    return {
        "voxel": f"{result.voxel_m:g} m",
        "iterations": result.iterations,
        "device": f"{result.device}, {result.device_description}",
        "wall time, with any compiling": f"{result.wall_s:,.3f} s",
        "versions": versions.in_words(versions.installed()),
    }
