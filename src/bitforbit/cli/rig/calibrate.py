"""The command `bitforbit rig calibrate`."""

import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.options import option
from bitforbit.cli.rig import info
from bitforbit.cli.rig import options as reader

if TYPE_CHECKING:
    from bitforbit.rig.results.calibration import Calibration, Residuals
    from bitforbit.rig.results.summary import Frames

FrameName = Annotated[
    str | None, typer.Option(metavar="NAME", help="This frame's name in the outputs; else a bag's frame_id.")
]


def command(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="The reference LiDAR's cloud, folder of scans or bag.")
    ],
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="The same for the LiDAR to be located.")],
    out: options.Out = None,
    trajectory: Annotated[
        Path | None,
        option("--trajectory", "PATH", "The source's world poses. Without them the rig is at rest."),
    ] = None,
    guess: Annotated[
        str | None,
        option("--guess", "TRANSFORM", "A rough T_source_target: it takes target points to the source."),
    ] = None,
    guess_entry: reader.Entry = None,
    guess_inverse: Annotated[
        bool, option("--guess-inverse", None, "The guess is written the other way round.")
    ] = False,
    mount: reader.Mount = None,
    mount_entry: reader.Entry = None,
    mount_inverse: reader.MountInverse = None,
    source_topic: reader.Topic = None,
    target_topic: reader.Topic = None,
    trajectory_topic: reader.Topic = None,
    start_s: reader.Start = None,
    stop_s: reader.Stop = None,
    every: reader.Every = 1,
    source_frame: FrameName = None,
    target_frame: FrameName = None,
    tree: reader.Tree = None,
    relative_to: Annotated[
        str | None,
        option("--relative-to", "FRAME", "The tree's frame to be the parent in the files for ROS."),
    ] = None,
    odometry: Annotated[
        bool, option("--odometry", None, "Make the trajectory from the source's scans, and save it.")
    ] = False,
    initial_offset_s: Annotated[
        float, option("--initial-offset-s", "S", "A guess of the seconds to add to the target's times.")
    ] = 0.0,
    at_rest: reader.AtRest = False,
    voxel_m: reader.Voxel = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
    source_frame_id: reader.FrameId = None,
    source_columns: reader.Columns = None,
    source_time_field: reader.TimeField = None,
    source_time_unit: reader.TimeUnit = None,
    source_time_base: reader.TimeBase = None,
    source_scan_time_s: reader.ScanTime = None,
    source_times_file: reader.TimesFile = None,
    source_stamp_unit: reader.StampUnit = None,
    source_recorded_time: Annotated[bool, reader.recorded("--source-recorded-time")] = False,
    target_frame_id: reader.FrameId = None,
    target_columns: reader.Columns = None,
    target_time_field: reader.TimeField = None,
    target_time_unit: reader.TimeUnit = None,
    target_time_base: reader.TimeBase = None,
    target_scan_time_s: reader.ScanTime = None,
    target_times_file: reader.TimesFile = None,
    target_stamp_unit: reader.StampUnit = None,
    target_recorded_time: Annotated[bool, reader.recorded("--target-recorded-time")] = False,
    trajectory_frame_id: reader.FrameId = None,
    trajectory_columns: reader.Columns = None,
    trajectory_time_unit: reader.TimeUnit = None,
    trajectory_times_file: reader.TimesFile = None,
    trajectory_recorded_time: Annotated[bool, reader.recorded("--trajectory-recorded-time")] = False,
    quaternion_order: reader.QuaternionOrder = None,
    angle_unit: reader.AngleUnit = None,
    utc_offset_h: reader.UtcOffset = 0.0,
    allow_coarse: reader.AllowCoarse = False,
) -> int:
    """Find the mount and the clock offset between two LiDARs, and save them with a report.

    \b
        bitforbit rig calibrate top.pcd left.pcd --guess '0 0.6 -0.4 0 45 90 deg' --out left
        bitforbit rig calibrate drive.bag drive.bag --source-topic /top --target-topic /left \\
            --trajectory-topic /odom --stop-s 20

    TRANSFORM is a file (text, JSON, YAML, .npy, URDF or launch), a bag with /tf_static, an earlier result's
    folder, or 'x y z roll pitch yaw deg' in metres, with rad for radians. Without a guess, all orientations
    are searched. The options after --json are needed only where a file is ambiguous, and the error then
    names the one to give. --trajectory-topic alone reads the poses from SOURCE.
    If the calibration does not converge, it is still saved, and the exit status is 1.
    """
    parameters = dict(locals())
    from bitforbit import rig
    from bitforbit.cli.rig import inputs as rig_inputs
    from bitforbit.core import devices, pool
    from bitforbit.rig.results import format, storage, summary

    folder = out or options.new_folder("calibration")
    # A bag can take minutes to read, so whatever can be checked without it is checked first.
    summary.Frames(source_frame or "source", target_frame or "target")
    devices.resolve(device)
    pool.thread_count(threads)
    format.FORMAT.free(folder, overwrite)

    with console.progress_bar() as progress:
        inputs = rig_inputs.read(parameters, progress)
        for note in inputs.notes:  # Now, since they often explain an error that follows.
            console.warn(f"Note: {note}")
        frames = summary.Frames(inputs.frame("source"), inputs.frame("target"), inputs.tree, relative_to)
        if odometry:
            inputs.trajectory = rig.odometry(inputs.clouds["source"], threads=threads, progress=progress)
        data = inputs.clouds["source"], inputs.clouds["target"], inputs.trajectory
        progress("Calibrating, and compiling on first use", 0, 0)
        result = rig.calibrate(
            *data,
            inputs.guess,
            device,
            threads,
            voxel_m=voxel_m,
            initial_offset_s=initial_offset_s,
            at_rest=at_rest,
            progress=progress,
        )
        progress("Writing the report", 0, 0)
        save = functools.partial(
            result.save,
            diagnosis=rig.diagnose(result, *data, device=device, threads=threads),
            source_frame=frames.source,
            target_frame=frames.target,
            tree=inputs.tree,
            relative_to=relative_to,
            trajectory=inputs.trajectory if odometry else None,
            inputs=rig_inputs.report_lines(inputs, parameters),
            overwrite=overwrite,
        )
        folder = saving.save(folder, save)
    if as_json:
        described = {role: info.as_dict(found) for role, found in inputs.found.items()}
        paths = {"path": folder.absolute(), "report": folder.absolute() / storage.REPORT}
        console.print_json(
            format.to_document(result, frames) | paths | {"inputs": described, "notes": inputs.notes}
        )
    else:
        _show(result, frames, folder, folder / storage.REPORT)
    for warning in summary.warnings(result, frames):
        console.warn(warning)
    return 0 if result.converged else 1


def _residuals(fit: "Residuals") -> str:
    if not fit.inliers:
        return f"none of {fit.points:,} points lies near a plane"
    return f"{1e3 * fit.rms_m:.1f} mm RMS; {fit.inlier_share:.0%} of {fit.points:,} points are inliers"


def _show(result: "Calibration", frames: "Frames", folder: Path, report: Path) -> None:
    from bitforbit.rig.results import summary, urdf
    from bitforbit.rig.results.calibration import PARAMETERS

    values = [*result.translation_m, *result.roll_pitch_yaw_deg, 1e3 * result.offset_s]
    origin = urdf.origin_element(frames.mount(result))
    units = ["m"] * 3 + ["deg"] * 3 + ["ms"]
    rows, missing = [], "unobservable" if result.converged else "not converged"
    for name, value, deviation, unit in zip(PARAMETERS, values, result.deviations, units, strict=True):
        if deviation is not None:
            scaled = deviation * (1e3 if unit == "ms" else 1)
            sigma = f"{scaled:.5f}" if math.isfinite(scaled) else missing
            rows.append([name, f"{round(value, 5) + 0.0:10.5f}", sigma, unit])
    console.say(summary.direction(frames))
    console.say(summary.clock(result, frames))
    console.say()
    console.table(["", f"{'value':>10}", "deviation", "unit"], rows)
    console.say(
        "R = Rz(yaw) Ry(pitch) Rx(roll). The angles' deviations are about the source's x, y and z axes."
    )
    console.say()
    console.facts(
        {
            "quaternion xyzw": " ".join(f"{round(value, 9) + 0.0:.9f}" for value in result.quaternion_xyzw),
            **({f"in {frames.parent}": origin} if frames.relative_to else {}),
            "converged": result.converged,
            "voxel": f"{result.voxel_m:g} m",
            "held-out frames": _residuals(result.held_out),
            "all frames": _residuals(result.fitted),
            "device": f"{result.device} ({result.device_description})",
            "wall time": f"{result.wall_s:,.3f} s with any compiling",
            "digest": result.digest,
            "saved in": folder,
            "report": report,
        }
    )
