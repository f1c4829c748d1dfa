"""`bitforbit study brain`"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from bitforbit.cli import console, options
from bitforbit.cli.brain import info
from bitforbit.cli.options import option
from bitforbit.cli.study import common
from bitforbit.core.progress import Progress


def command(
    connectome: Annotated[
        Path | None, typer.Argument(metavar="[CONNECTOME]", help="A synthetic brain if left out.")
    ] = None,
    quick: Annotated[
        bool, option("--quick", None, "A small brain and short runs: under two minutes.")
    ] = False,
    device: Annotated[
        str, option("--device", "NAME", "Where the rivals run: auto, cpu, cuda or cuda:N.")
    ] = "auto",
    rivals: Annotated[
        list[str] | None,
        option("--rival", "NAME", "A PyTorch backend. May be repeated; all six if left out."),
    ] = None,
    durations_ms: Annotated[
        list[float] | None,
        option("--duration-ms", "MS", "May be repeated. 10, 100, 1000 and 10000 if left out."),
    ] = None,
    seed: Annotated[int, option("--seed", "N", "Of the stimuli.")] = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Repeat a published runtime study through the audit: six PyTorch backends beside ours.

    Exits with 1 only if one of our own results fails, never for a rival's.
    """
    from bitforbit.studies.brain import report as reporting
    from bitforbit.studies.brain import run as running
    from bitforbit.studies.brain.baselines import pytorch as torch_backends

    extent = running.QUICK if quick else running.FULL
    if durations_ms:
        extent = dataclasses.replace(extent, durations_ms=tuple(sorted(set(durations_ms))))

    def study(progress: Progress, so_far: Callable[[Any], None]) -> object:
        cns = info.load(connectome, None, progress) if connectome else None
        names = rivals or torch_backends.NAMES
        return running.study(
            cns, extent, device=device, rivals=names, seed=seed, progress=progress, so_far=so_far
        )

    common.conduct("brain", study, reporting, out, overwrite, as_json)
