"""`bitforbit study fuse`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from bitforbit.cli import console, options
from bitforbit.cli.options import option
from bitforbit.cli.study import common


def command(
    graphs: Annotated[
        Path | None,
        option("--groups", "PATH", "TorchScript graphs, as for `fuse bench`. Skipped if left out."),
    ] = None,
    quick: Annotated[
        bool, option("--quick", None, "Fewer sizes and rounds, and no Inductor: under two minutes.")
    ] = False,
    device: common.Devices = "auto",
    parts: Annotated[
        list[str] | None,
        option("--part", "NAME", "bits, isoneutral, steps, calls, compile or groups. May be repeated."),
    ] = None,
    rivals: Annotated[
        list[str] | None,
        option("--rival", "NAME", "NumPy, XLA, eager, NNC, nvFuser or Inductor. May be repeated."),
    ] = None,
    seed: common.Seed = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Measure the fuser against its targets, beside NumPy, XLA and PyTorch.

    Exits with 1 only if one of our own results is wrong, never for a rival's or for a missed speed.
    """
    from bitforbit.studies.fuse import report as reporting
    from bitforbit.studies.fuse import run as running
    from bitforbit.studies.fuse import workloads as works

    study = partial(
        running.study, works.QUICK if quick else works.FULL, graphs=graphs, device=device,
        parts=parts or running.PARTS, rivals=rivals or None, seed=seed,
    )  # fmt: skip
    common.conduct("fuse", study, reporting, out, overwrite, as_json)
