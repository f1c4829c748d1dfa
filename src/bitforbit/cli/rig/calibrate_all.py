"""The command `bitforbit rig calibrate-all`."""

import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.options import option
from bitforbit.cli.rig import options as reader
from bitforbit.core.errors import Error
from bitforbit.core.progress import Progress

if TYPE_CHECKING:
    from bitforbit.rig import Cloud, RigCalibration

_STAMP = re.compile(r"[-_ ]\d{4}[-_.\dT ]{6,}$")  # A date or a time after a sensor's name.


def command(
    scenes: Annotated[
        list[Path], typer.Argument(metavar="SCENE...", help="A folder or a bag for each place parked in.")
    ],
    out: options.Out = None,
    reference: Annotated[
        str | None, option("--reference", "NAME", "The sensor that the mounts are in; else the densest.")
    ] = None,
    tree: reader.Tree = None,
    guesses: Annotated[
        list[str] | None,
        option("--guess", "NAME=TRANSFORM", "A sensor's rough pose in the reference. May be repeated."),
    ] = None,
    at_rest: reader.AtRest = False,
    start_s: reader.Start = None,
    stop_s: reader.Stop = None,
    every: reader.Every = 1,
    voxel_m: reader.Voxel = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> int:
    """Find the mounts of all LiDARs of a parked rig, and save one URDF and a merged cloud for each scene.

    \b
        bitforbit rig calibrate-all yard street --tree robot.urdf --out mounts

    A SCENE's folder holds a cloud, or a folder of scans, for each sensor, named after it: top.pcd, or
    top-2022-02-15-17-36-04.pcd. In a bag each cloud topic is a sensor, named by its frame_id.
    If the calibration does not converge, it is still saved, and the exit status is 1.
    """
    from bitforbit import rig
    from bitforbit.core import devices
    from bitforbit.rig.results import whole_rig

    folder = out or options.new_folder("rig")
    devices.resolve(device)
    whole_rig.FORMAT.free(folder, overwrite)
    frames, given = rig.load_tree(tree) if tree else None, {}
    for guess in guesses or ():
        name, _, transform = guess.partition("=")
        if not transform:
            raise Error(f"--guess is {guess!r:.80}. Give a sensor's name, =, and a transform.")
        given[name] = rig.load_transform(transform)
    if given and not reference:
        raise Error("A guess is a pose in the reference. Name that sensor with --reference.")
    with console.progress_bar() as progress:
        clouds = [_scene(path, progress, start_s=start_s, stop_s=stop_s, every=every) for path in scenes]
        chosen = reference or max(clouds[0], key=lambda name: len(clouds[0][name]))
        if frames:
            given = {name: frames.between(chosen, name) for scene in clouds for name in scene} | given
        settings: dict[str, Any] = {"voxel_m": voxel_m, "device": device, "threads": threads}
        result = rig.calibrate_all(
            clouds, given, reference=chosen, at_rest=at_rest, progress=progress, **settings
        )
        save = functools.partial(result.save, scenes=clouds, tree=frames, overwrite=overwrite)
        folder = saving.save(folder, save)
    if as_json:
        console.print_json(whole_rig.to_document(result) | {"path": folder.absolute()})
    else:
        _show(result, scenes, folder)
    if not result.converged:
        console.warn(f"NOT CONVERGED: do not use these mounts. {result.doubt}")
    return 0 if result.converged else 1


def _scene(path: Path, progress: Progress, **window: Any) -> "dict[str, Cloud]":
    from bitforbit.rig.io import clouds, file_types, rosbag
    from bitforbit.rig.io.errors import reading
    from bitforbit.rig.io.options import CloudOptions

    places: list[tuple[Path, str | None]]
    with reading(path) as found:
        if file_types.detect(found) == "bag":
            topics = rosbag.describe(found).topics
            places = [(found, topic.name) for topic in topics if topic.holds == "cloud" and topic.messages]
        else:
            inside = sorted(found.iterdir()) if found.is_dir() else []
            folders = [
                each for each in inside if each.is_dir() and file_types.list_files(each, file_types.SCANS)
            ]
            files = file_types.list_files(found, file_types.SCANS) if inside else []
            places = [(each, None) for each in (*files, *folders)]
    if len(places) < 2:
        raise Error(
            f"{path} holds the clouds of {len(places)} sensors. Give a folder or a bag with two or more."
        )
    scene: dict[str, Cloud] = {}
    for place, topic in places:
        cloud, info = clouds.read_at_rest(place, CloudOptions(topic=topic, **window), progress)
        name = info.frame or topic or _STAMP.sub("", place.name if place.is_dir() else place.stem)
        if scene.setdefault(name, cloud) is not cloud:
            raise Error(
                f"{path} holds two clouds of the sensor {name:.80}. Keep one, or give each its own name."
            )
        for note in info.notes:
            console.warn(f"Note: {note}")
    return scene


def _show(result: "RigCalibration", scenes: list[Path], folder: Path) -> None:
    from bitforbit.rig.geometry import se3

    console.say(
        f"Each sensor's pose in {result.reference}, in metres and degrees; R = Rz(yaw) Ry(pitch) Rx(roll)."
    )
    rows = []
    for name, mount in result.mounts.items():
        values = *mount[:3, 3], *se3.roll_pitch_yaw_deg(mount[:3, :3])
        rows.append([name, *(f"{value:.4f}" for value in values)])
        rows.append(["  deviation", *(f"{sigma:.4f}" for sigma in result.deviations[name][:6])])
    console.table(["", "x", "y", "z", "roll", "pitch", "yaw"], rows)
    console.say()
    outcomes = (
        [scenes[pair.scene].name, pair.source, pair.target, (pair.doubt or "used").partition(". ")[0]]
        for pair in result.pairs
    )
    console.table(["scene", "source", "target", "outcome"], outcomes)
    if result.loops:
        console.say()
        gaps = (
            [", ".join(each.sensors), f"{1e3 * each.error_m:.1f}", f"{each.error_deg:.3f}"]
            for each in result.loops
        )
        console.table(["loop", "error (mm)", "error (deg)"], gaps)
    console.say()
    console.facts(
        {"converged": result.converged, "device": result.device, "digest": result.digest, "saved in": folder}
    )
