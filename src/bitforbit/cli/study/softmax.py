"""`bitforbit study softmax`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from bitforbit.cli import console, options
from bitforbit.cli.options import option
from bitforbit.cli.study import common

_PARTS = "outputs, rounds, speed, stress, counts, memory, cpu, audit, sanitizers or sweep"


def command(
    quick: Annotated[
        bool, option("--quick", None, "Fewer sizes, rounds and replays, and no Inductor.")
    ] = False,
    device: Annotated[
        str, option("--device", "NAME", "Where the variants run: auto, cuda or cuda:N. cpu leaves them out.")
    ] = "auto",
    parts: Annotated[
        list[str] | None, option("--part", "NAME", f"{_PARTS}; or none, to merge only. May be repeated.")
    ] = None,
    merge: Annotated[
        list[Path] | None,
        option("--merge", "FOLDER", "A saved study, of other parts or another GPU. May be repeated."),
    ] = None,
    seed: common.Seed = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Repeat a published study of 17 softmax kernels, beside ours, PyTorch and Inductor.

    Exits with 1 only if ours or a variant fails a check, never for a rival, a missed speed or a check that
    could not run.
    """
    from bitforbit.studies.softmax import report as reporting
    from bitforbit.studies.softmax import run as running
    from bitforbit.studies.softmax import workloads as cases

    study = partial(
        running.study, cases.QUICK if quick else cases.FULL, device=device, parts=parts or running.PARTS,
        merge=merge or (), seed=seed,
    )  # fmt: skip
    common.conduct("softmax", study, reporting, out, overwrite, as_json)
