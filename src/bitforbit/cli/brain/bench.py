"""`bitforbit brain bench`"""

import json
import os
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitforbit import Error
from bitforbit.cli import console, options
from bitforbit.cli.options import option

if TYPE_CHECKING:
    from bitforbit.studies.brain.bench.results import Results, Timing
    from bitforbit.studies.brain.bench.scaling import Scaling
    from bitforbit.studies.brain.workflows import Workflows


def command(
    connectome: Annotated[
        Path | None,
        typer.Argument(metavar="[CONNECTOME]", help="The full-size synthetic brain if left out."),
    ] = None,
    devices: Annotated[
        list[str] | None, option("--device", "NAME", "May be repeated. The CPU and a GPU if left out.")
    ] = None,
    loads: Annotated[
        list[str] | None, option("--load", "NAME", "ignited or sparse; both if left out.")
    ] = None,
    durations_ms: Annotated[
        list[float] | None, option("--duration-ms", "MS", "May be repeated. 10000 and 1000 if left out.")
    ] = None,
    repeats: Annotated[int, option("--repeats", "N", "Timed calls after the warm-up.")] = 5,
    seed: Annotated[int, option("--seed", "N", "Every call uses it.")] = 0,
    threads: options.Threads = None,
    all_cells: Annotated[
        bool, option("--all-cells/--no-all-cells", None, "Also time simulating every cell.")
    ] = True,
    rivals: Annotated[
        bool, option("--rivals/--no-rivals", None, "Also time Brian2 and a per-step CUDA graph.")
    ] = True,
    brian2_python: Annotated[
        str | None,
        option(
            "--brian2-python",
            "PATH",
            "An interpreter that has Brian2; or set BITFORBIT_BRIAN2_PYTHON.",
            envvar="BITFORBIT_BRIAN2_PYTHON",
        ),
    ] = None,
    scaling: Annotated[
        bool,
        option(
            "--scaling",
            None,
            "Measure growth instead: a synthetic brain for the shortest duration, then for ten times as "
            "long, then with ten times the cells and edges.",
        ),
    ] = False,
    workflows: Annotated[
        bool, option("--workflows", None, "Time a screen, a closed loop and Shiu's model instead.")
    ] = False,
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
    from bitforbit.studies.brain import workflows as work
    from bitforbit.studies.brain.bench import scaling as growth
    from bitforbit.studies.brain.bench import workloads as benchmark
    from bitforbit.studies.brain.bench.run import Choices

    if scaling and connectome:
        raise Error("--scaling generates its own synthetic brains. Leave out the connectome.")
    if scaling and workflows:
        raise Error("--scaling and --workflows are two benchmarks. Choose one.")
    if neurons is not None and not scaling:
        raise Error("--neurons sizes the brains of --scaling. Add --scaling, or leave it out.")
    if out:
        _check_free(out, overwrite)
    choices = Choices.checked(devices, loads, durations_ms, repeats, seed, threads)

    found: Results | Scaling | Workflows
    with console.progress_bar() as progress:
        if scaling:
            found = growth.measure(neurons, choices, progress)
        elif workflows:
            found = work.measure(
                connectome, choices, rivals=rivals, brian2_python=brian2_python, progress=progress
            )
        else:
            found = benchmark.measure(
                connectome, choices,
                all_cells=all_cells, rivals=rivals, brian2_python=brian2_python, progress=progress,
            )  # fmt: skip

    if as_json:
        console.print_json(found.summary())
    else:
        if isinstance(found, growth.Scaling):
            _show_scaling(found)
        elif isinstance(found, work.Workflows):
            _show_workflows(found)
        else:
            _show(found)
        for difference in found.differences:
            console.say(f"DIFFERENT. {difference}")
    if out:
        _write(out, found.summary())
    if found.differences:
        raise typer.Exit(1)


def _check_free(out: Path, overwrite: bool) -> None:
    if out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise Error(f"Cannot write {out}. Name a file in a folder that exists and can be written.")
    if out.exists() and not overwrite:
        raise Error(f"{out} exists. Name another file, or add --overwrite.")


def _write(out: Path, summary: Mapping[str, Any]) -> None:
    from bitforbit.core import files

    files.write_bytes(out, json.dumps(summary, indent=2).encode() + b"\n")


def _megabytes(count: int) -> int | None:
    return round(count / 1e6) if count else None


def _name(timing: "Timing") -> str:
    if (threads := timing.settings.get("openmp_threads")) is not None:
        return f"{timing.simulator}, " + (f"OpenMP on {threads}" if threads else "no OpenMP")
    return timing.simulator


def _show(results: "Results") -> None:
    about, timings = results.connectome, results.timings
    threads = {each.device: f", threads: {n}" for each in timings if (n := each.settings.get("threads"))}
    console.facts(
        {
            "connectome": f"{about['name']}: {about['neurons']:,} cells, {about['edges']:,} edges",
            "generated in" if about["generated"] else "loaded in": f"{results.loading_s:.3f} s",
            **{
                name: f"{description}{threads.get(name, '')}; prepared in {results.preparing_s[name]:.3f} s"
                for name, description in results.devices.items()
            },
            "seed": f"{results.seed}, in every call",
        }
    )
    ordered = sorted(timings, key=lambda each: (-each.duration_ms, each.load))
    console.say()
    console.table(
        ["load", "ms", "device", "simulator", "median s", "least", "most", "runs", "x real time", "x rival"],
        (
            (
                *(each.load, each.duration_ms, each.device, _name(each)),
                *(each.wall_s, min(each.walls_s), max(each.walls_s), len(each.walls_s)),
                *(each.realtime_factor, results.over_rival(each)),
            )
            for each in ordered
        ),
    )
    console.say()
    console.table(
        [
            "load",
            "ms",
            "device",
            "simulator",
            "spikes",
            "kept cells",
            "GPU MB",
            "frame s",
            "digest s",
            "digest",
        ],
        (
            (
                *(each.load, each.duration_ms, each.device, each.simulator, each.spikes, each.kept_cells),
                *(_megabytes(each.peak_device_bytes), each.frame_s, each.digest_s, each.digest[:16]),
            )
            for each in ordered
        ),
    )
    for note in results.notes:
        console.say(f"\n{note}")


def _show_scaling(scaling: "Scaling") -> None:
    console.facts({"connectomes": "synthetic", **scaling.devices, "seed": f"{scaling.seed}, in every call"})
    console.say()
    console.table(
        [
            *("load", "device", "cells", "edges", "ms", "spikes", "kept cells"),
            *("median s", "host MB", "GPU MB", "x time", "x host", "x GPU"),
        ],
        (
            (
                *(each.load, each.device, each.neurons, each.edges, each.duration_ms, each.spikes),
                *(each.kept_cells, each.wall_s, _megabytes(each.peak_host_bytes)),
                *(_megabytes(each.peak_device_bytes), *scaling.growth(each).values()),
            )
            for each in scaling.points
        ),
    )


def _show_workflows(found: "Workflows") -> None:
    console.facts({"connectome": found.connectome, **found.devices, "seed": f"{found.seed}, in every call"})
    console.say("\nA silencing screen at the sparse load")
    console.table(
        ["device", "ms", "trials", "median s", "x real time", "x Brian2", "digest"],
        ((*astuple(each)[:-1], each.digest[:16]) for each in found.screens),
    )
    console.say("\nA closed loop at the sparse load, in calls of 2 ms")
    console.table(
        ["device", "ms", "median us", "mean us", "99% us", "most us", "kept cells", "digest"],
        (
            (
                each.device,
                each.duration_ms,
                *(1e6 * s for s in astuple(each)[2:6]),
                each.kept_cells,
                each.digest[:16],
            )
            for each in found.loops
        ),
    )
    console.say("\nShiu's model beside malecns")
    console.table(
        ["device", "load", "ms", "malecns s", "shiu s", "malecns spikes", "shiu spikes", "x time"],
        ((*astuple(each)[:-1], each.shiu_s / each.malecns_s) for each in found.models),
    )
    for note in found.notes:
        console.say(f"\n{note}")
