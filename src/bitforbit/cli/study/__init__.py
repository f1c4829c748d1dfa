"""`bitforbit study`"""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from bitforbit.cli import console, options
from bitforbit.cli.options import option
from bitforbit.cli.study.common import conduct

app = typer.Typer(help="Audit and time one of our engines beside its baselines.", rich_markup_mode=None)

Quick = Annotated[bool, option("--quick", None, "Smaller inputs, fewer rounds and fewer slow compiles.")]
Device = Annotated[str, option("--device", "NAME", "cpu, cuda or cuda:N; auto is the CPU and the first GPU.")]
Seed = Annotated[int, option("--seed", "N", "The seed of the inputs, and of the order of timing.")]
Names = list[str] | None


def _names(flag: str, names: str) -> Any:
    return option(flag, "NAME", f"Run only this one: {names}. May be repeated; all if left out.")


_BACKENDS = (
    "eager, hybrid-exact, compile-default, compile-reduce-overhead, custom-cuda, cudagraph-custom-state"
)
_FUSE_PARTS = "bits, isoneutral, steps, calls, products, reductions, grids, compile, npbench or groups"
_PARTS = (
    "outputs, rounds, speed, stress, tokens, counts, memory, cpu, audit, sanitizers, sweep, models, "
    "or none to merge"
)


@app.command()
def brain(
    connectome: Annotated[
        Path | None, typer.Argument(metavar="[CONNECTOME]", help="A synthetic brain if left out.")
    ] = None,
    quick: Quick = False,
    device: Device = "auto",
    baselines: Annotated[Names, _names("--rival", f"the PyTorch backend {_BACKENDS}")] = None,
    durations_ms: Annotated[
        list[float] | None,
        option(
            "--duration-ms", "MS", "Simulated time. May be repeated; 10, 100, 1000 and 10000 if left out."
        ),
    ] = None,
    seed: Seed = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Repeat a published runtime study through the audit: six PyTorch backends beside our simulator.

    Our CPU engine always runs. Exits with 1 only if one of our own results is wrong.
    """
    from bitforbit.cli.brain import info
    from bitforbit.studies.brain import report, run
    from bitforbit.studies.brain.baselines.pytorch import NAMES

    sizes = run.QUICK if quick else run.FULL
    sizes = dataclasses.replace(sizes, durations_ms=tuple(sorted(set(durations_ms or sizes.durations_ms))))

    def study(given: Any) -> object:
        cns = info.load(connectome, None, given.progress) if connectome else None
        return run.run(sizes, given, cns, baselines or NAMES)

    conduct("brain", study, report.report, device, None, seed, out, overwrite, as_json)


@app.command()
def fuse(
    graphs: Annotated[
        Path | None,
        option("--groups", "PATH", "TorchScript graphs, as for `fuse bench`. Skipped if left out."),
    ] = None,
    npbench: Annotated[
        Path | None,
        option("--npbench", "FOLDER", "A work tree of spcl/npbench, whose code is run. Skipped if left out."),
    ] = None,
    quick: Quick = False,
    device: Device = "auto",
    parts: Annotated[Names, _names("--part", _FUSE_PARTS)] = None,
    baselines: Annotated[
        Names, _names("--rival", "NumPy, Numba, XLA, eager, NNC, nvFuser or Inductor")
    ] = None,
    seed: Seed = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Check and time the array fuser beside NumPy, Numba, XLA and PyTorch.

    Exits with 1 only if one of our own results is wrong.
    """
    from bitforbit.studies.fuse import report, run, workloads

    sizes = workloads.QUICK if quick else workloads.FULL
    study = partial(run.run, sizes, graphs=graphs, baselines=baselines, npbench=npbench)
    conduct("fuse", study, report.report, device, parts, seed, out, overwrite, as_json)


@app.command()
def rig(
    scans: Annotated[
        Path | None,
        option(
            "--scans",
            "FOLDER",
            "Clones of SensorsCalibration, nebula and small_gicp; or a car's top, left and right.pcd.",
        ),
    ] = None,
    quick: Quick = False,
    device: Device = "auto",
    parts: Annotated[Names, _names("--part", "bits, census, offset, sizes, pairs or verdicts")] = None,
    seed: Seed = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Check and time the LiDAR calibration beside a published design and small_gicp.

    Exits with 1 only if one of our own results is wrong.
    """
    from bitforbit.studies.rig import report, run, workloads

    study = partial(run.run, workloads.QUICK if quick else workloads.FULL, scans=scans)
    conduct("rig", study, report.report, device, parts, seed, out, overwrite, as_json)


@app.command()
def softmax(
    quick: Quick = False,
    device: Device = "auto",
    parts: Annotated[Names, _names("--part", _PARTS)] = None,
    merge: Annotated[
        list[Path] | None,
        option("--merge", "FOLDER", "Add a saved study, of other parts or another GPU. May be repeated."),
    ] = None,
    seed: Seed = 0,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Repeat a published study of 17 softmax kernels, beside ours, PyTorch and Inductor.

    Our CPU engine always runs, and the 17 need a GPU. Exits with 1 only if ours or one of them fails a check.
    """
    from bitforbit.studies.softmax import report, run, workloads

    study = partial(run.run, workloads.QUICK if quick else workloads.FULL, merge=merge or ())
    conduct("softmax", study, report.report, device, parts, seed, out, overwrite, as_json)
