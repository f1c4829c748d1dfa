"""`bitforbit brain bench`"""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from bitforbit import Error
from bitforbit.cli import console, options
from bitforbit.cli.options import option

_BRIAN2 = "A Python interpreter that has Brian2; or set BITFORBIT_BRIAN2_PYTHON."
_SCALING = "Time a synthetic brain instead, then for ten times as long, then at ten times the size."


def command(
    connectome: Annotated[
        Path | None,
        typer.Argument(metavar="[CONNECTOME]", help="The full-size synthetic brain if left out."),
    ] = None,
    devices: Annotated[
        list[str] | None, option("--device", "NAME", "cpu, cuda or cuda:N; repeatable. Both if left out.")
    ] = None,
    loads: Annotated[
        list[str] | None, option("--load", "NAME", "ignited, sparse or living; all if left out.")
    ] = None,
    durations_ms: Annotated[
        list[float] | None, option("--duration-ms", "MS", "Simulated time; repeatable. Default: 10000, 1000.")
    ] = None,
    repeats: Annotated[int, option("--repeats", "N", "Timed calls after the warm-up.")] = 5,
    seed: Annotated[int, option("--seed", "N", "The seed of the Poisson input, in every call.")] = 0,
    threads: options.Threads = None,
    all_cells: Annotated[
        bool, option("--all-cells/--no-all-cells", None, "Also time simulating every cell.")
    ] = True,
    baselines: Annotated[
        bool, option("--rivals/--no-rivals", None, "Also time Brian2 and a per-step CUDA graph.")
    ] = True,
    brian2_python: Annotated[
        str | None, option("--brian2-python", "PATH", _BRIAN2, envvar="BITFORBIT_BRIAN2_PYTHON")
    ] = None,
    scaling: Annotated[bool, option("--scaling", None, _SCALING)] = False,
    workflows: Annotated[
        bool, option("--workflows", None, "Time closed loops, threads, other models and more instead.")
    ] = False,
    screens: Annotated[
        bool, option("--screens", None, "Time large screens, a sweep and many busy trials instead.")
    ] = False,
    start_up: Annotated[
        bool, option("--start-up", None, "Time whole processes of brain run and doctor instead.")
    ] = False,
    vision: Annotated[
        bool, option("--vision", None, "Time a movie on the synthetic brain's graded optic lobes instead.")
    ] = False,
    flyvis: Annotated[
        Path | None, option("--flyvis", "FOLDER", "Time this trained network instead, beside flyvis itself.")
    ] = None,
    neurons: Annotated[
        int | None, option("--neurons", "N", "The smaller brain of --scaling; full size if left out.")
    ] = None,
    out: Annotated[Path | None, option("--out", "FILE", "Also write the results there, as JSON.")] = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Time the simulator beside Brian2 (CPU) and a per-step CUDA graph (GPU).

    A time is the median of whole calls, until every spike is on the host. Exits with 1 if devices, options or
    the CUDA graph differ in their digests, or Brian2 by over a tenth in its number of spikes.
    """
    from bitforbit.cli.blocks import show
    from bitforbit.core import files, pool
    from bitforbit.studies.brain.bench import results, run, workloads
    from bitforbit.studies.brain.bench import scaling as growth
    from bitforbit.studies.brain.bench.screens import SCREENS
    from bitforbit.studies.brain.bench.start_up import processes
    from bitforbit.studies.brain.bench.vision import beside_flyvis, whole_brain

    if scaling and connectome:
        raise Error("--scaling generates its own synthetic brains. Leave out the connectome.")
    flags = {"--scaling": scaling, "--workflows": workflows, "--screens": screens, "--start-up": start_up}
    flags |= {"--vision": vision, "--flyvis": flyvis is not None}
    if flyvis and connectome:
        raise Error("--flyvis builds its own lattice. Leave out the connectome.")
    if len(given := [flag for flag, is_given in flags.items() if is_given]) > 1:
        raise Error(f"{given[0]} and {given[1]} are two benchmarks. Choose one.")
    if neurons is not None and not scaling:
        raise Error("--neurons sizes the brains of --scaling. Add --scaling, or leave it out.")
    if out and (out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK)):
        raise Error(f"Cannot write {out}. Name a file in a folder that exists and can be written.")
    if out and out.exists() and not overwrite:
        raise Error(f"{out} exists. Name another file, or add --overwrite.")

    with console.progress_bar() as progress:
        bench = results.Bench(
            devices or (), loads or (), durations_ms or (), repeats, seed, pool.thread_count(threads),
            all_cells, baselines, brian2_python, progress,
        )  # fmt: skip
        if scaling:
            growth.measure(bench, neurons)
        elif vision:
            run.measure(bench, connectome, [whole_brain])
        elif flyvis:
            beside_flyvis(bench, flyvis)
        elif screens:
            run.measure(bench, connectome, SCREENS)
        elif start_up:
            run.measure(bench, connectome, [processes])
        else:
            run.measure(bench, connectome, workloads.WORKFLOWS if workflows else workloads.SIMULATIONS)
    summary = run.summary(bench)
    if as_json:
        console.print_json(summary)
    else:
        show(run.blocks(bench))
    if out:
        files.write_bytes(out, json.dumps(summary, indent=2).encode() + b"\n")
    if not summary["passed"]:
        raise typer.Exit(1)
