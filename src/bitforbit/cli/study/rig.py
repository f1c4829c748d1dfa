"""`bitforbit study rig`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from bitforbit.cli import console, options
from bitforbit.cli.options import option
from bitforbit.cli.study import common


def command(
    scans: Annotated[
        Path | None,
        option("--scans", "FOLDER", "The car's top.pcd, left.pcd and right.pcd. Skipped if left out."),
    ] = None,
    quick: Annotated[bool, option("--quick", None, "Smaller clouds, and fewer sizes and rounds.")] = False,
    device: common.Devices = "auto",
    parts: Annotated[
        list[str] | None, option("--part", "NAME", "bits, census, offset, sizes or pairs. May be repeated.")
    ] = None,
    seed: common.Seed = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Measure the LiDAR calibration against its targets, beside a published design and small_gicp.

    Exits with 1 only if one of our own results is wrong, never for a rival's or for a missed speed.
    """
    from bitforbit.studies.rig import report as reporting
    from bitforbit.studies.rig import run as running
    from bitforbit.studies.rig import workloads as works

    extent = works.QUICK if quick else works.FULL
    study = partial(
        running.study, extent, scans=scans, device=device, parts=parts or running.PARTS, seed=seed
    )
    common.conduct("rig", study, reporting, out, overwrite, as_json)
