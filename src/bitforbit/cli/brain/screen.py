"""`bitforbit brain screen`"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.brain import experiment as brain_experiment
from bitforbit.cli.brain.options import Transmitters
from bitforbit.cli.options import option
from bitforbit.core.files import user_path

if TYPE_CHECKING:
    from bitforbit.brain.experiments.ignition.analysis import Ignition
    from bitforbit.brain.screens.result import Screen

Devices = Annotated[
    str, option("--device", "NAME", "auto, cpu, cuda (every GPU), cuda:N, cuda:N,cuda:M or reference.")
]
Scheduler = Annotated[
    str | None, option("--scheduler", "ADDRESS", "Run on the workers of this Dask scheduler.")
]
Alpha = Annotated[
    float, option("--alpha", "NUMBER", "The false discovery rate. Intervals cover 1 minus this.")
]

_MAX_ROWS = 10


def command(
    experiment: brain_experiment.File,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FOLDER",
            help="The folder to write or resume; runs/screen-NAME if left out.",
        ),
    ] = None,
    transmitters: Transmitters = None,
    device: Devices = "auto",
    threads: options.Threads = None,
    scheduler: Scheduler = None,
    batch: Annotated[
        int | None, option("--batch", "N", "Conditions in a job; up to five seconds' work if left out.")
    ] = None,
    alpha: Alpha = 0.05,
    overwrite: Annotated[
        bool,
        option(
            "--overwrite", None, "Replace the folder's screen, which stays until the new one is finished."
        ),
    ] = False,
    as_json: console.Json = False,
) -> None:
    """Activate or silence each candidate, and rank the effects on the read-outs.

    \b
        bitforbit brain screen sugar.toml

    Every condition is tested for ignition, and stored as it ends. After an interruption, the same command
    goes on from there.
    """
    from bitforbit.brain.screens import run, worker

    folder, ignition = out or Path("runs", f"screen-{experiment.stem}"), None
    with console.progress_bar() as progress:
        result = run.screen(
            brain_experiment.load(experiment, transmitters), folder, device=device, threads=threads,
            scheduler=scheduler, batch=batch, alpha=alpha, overwrite=overwrite, progress=progress,
        )  # fmt: skip
        if result.path and result.path != user_path(folder):
            saving.diverted.append(result.path)
        if (first := result.ignited[2]) is not None:
            local = "auto" if scheduler else worker.devices_of(device)[0]
            ignition = first, result.ignition(first, device=local, threads=threads, progress=progress)
        folder = saving.save(
            result.path or folder, partial(result.save, ignition=ignition, progress=progress)
        )
    _show(result, folder, ignition, as_json)


def _show(result: "Screen", folder: Path, ignition: "tuple[int, Ignition] | None", as_json: bool) -> None:
    from bitforbit.brain.experiments.ignition import report as ignition_report
    from bitforbit.brain.results import format
    from bitforbit.brain.screens import plots
    from bitforbit.brain.screens import report as screen_report

    design, report = result.design, folder / format.REPORT
    levels = [plots.strongest_level(rows) for rows in screen_report.leading_readouts(result)]
    notes = [*result._provenance.notes, *screen_report.caveats(result)]
    if ignition:
        notes.append(f"Condition {ignition[0]}: {ignition_report.verdict(ignition[1])}")
    if as_json:
        top = [row for rows in levels for row in rows.head(_MAX_ROWS).to_dict("records")]
        analysis = ignition and {"condition": ignition[0], **ignition[1].summary()}
        paths = {"path": folder.absolute(), "report": report.absolute()}
        console.print_json(
            {**result.summary(), "largest_effects": top, "ignition": analysis, **paths, "notes": notes}
        )
        return
    for rows in levels:
        first = rows.iloc[0]
        level = plots.level_of(design, rows)
        console.say(f"Read-out {first['readout']}, {level}: control {first['control_hz']:.3g} Hz")
        console.table(*screen_report.top_table(rows, _MAX_ROWS))
        console.say()
        if design.matched or design.shuffles:
            console.table(*screen_report.top_table(rows, _MAX_ROWS, nulls=True))
            console.say()
    request, resumed = design.request, design.count - result.computed
    significant = result._effects["significant"]
    console.facts(
        {
            "conditions": f"{design.count:,}, each {request.trials:,} x {request.duration_ms:,.10g} ms"
            + (f"; {resumed:,} were stored already" if resumed else ""),
            "model": request.model,
            "ignited": f"{result.ignited[0]:,} of {result.ignited[1]:,} conditions tested",
            "devices": ", ".join(result.devices) or "none needed",
            "wall time": f"{result.wall_s:,.3f} s with loading and any compiling",
            "significant": f"{significant.sum():,} of {len(significant):,} (q up to {result.alpha:g})",
            "digest": result.digest,
            "saved in": folder,
            "report": report,
        }
    )
    for note in notes:
        console.warn(f"Note: {note}")
