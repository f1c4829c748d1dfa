"""`bitforbit brain screen`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit.cli import console, options
from bitforbit.cli.brain import experiment as brain_experiment
from bitforbit.cli.options import option

if TYPE_CHECKING:
    from bitforbit.brain.experiments.ignition.analysis import Ignition
    from bitforbit.brain.screens.result import Screen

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
    device: Annotated[
        str, option("--device", "NAME", "auto, cpu, cuda (every GPU), cuda:N, cuda:N,cuda:M or reference.")
    ] = "auto",
    threads: options.Threads = None,
    scheduler: Annotated[
        str | None, option("--scheduler", "ADDRESS", "Run on the workers of this Dask scheduler.")
    ] = None,
    batch: Annotated[
        int | None, option("--batch", "N", "Conditions in a job; about five seconds' work if left out.")
    ] = None,
    alpha: Annotated[
        float, option("--alpha", "NUMBER", "The false discovery rate. Intervals cover 1 minus this.")
    ] = 0.05,
    overwrite: Annotated[bool, option("--overwrite", None, "Start afresh instead of resuming.")] = False,
    as_json: console.Json = False,
) -> None:
    """Activate or silence each candidate, and rank the effects.

    \b
        bitforbit brain screen sugar.toml

    Conditions are stored as they end. After an interruption, the same command goes on from there.
    """
    from bitforbit.brain.screens import run, worker

    folder, ignition = out or Path("runs", f"screen-{experiment.stem}"), None
    with console.progress_bar() as progress:
        found = run.screen(
            experiment, folder, device=device, threads=threads, scheduler=scheduler, batch=batch, alpha=alpha,
            overwrite=overwrite, progress=progress,
        )  # fmt: skip
        if (first := found.ignited[2]) is not None:
            own = "auto" if scheduler else worker.devices_of(device)[0]
            ignition = first, found.ignition(first, device=own, threads=threads, progress=progress)
        folder = found.save(ignition=ignition, progress=progress)
    _show(found, folder, ignition, as_json)


def _show(found: "Screen", folder: Path, ignition: "tuple[int, Ignition] | None", as_json: bool) -> None:
    from bitforbit.brain.experiments.ignition import report as ignition_report
    from bitforbit.brain.results import format
    from bitforbit.brain.screens import plots
    from bitforbit.brain.screens import report as reporting

    design, report, notes = found.design, folder / format.REPORT, list(found.origin.notes)
    levels = [plots.strongest_level(rows) for rows in reporting.leading(found)]
    if design.request.trials == 1:
        notes.append("One trial gives no interval and no test. Add trials = 30 to the experiment.")
    if ignition:
        notes += [reporting.ignition_in_words(found)]
        notes += [f"Condition {ignition[0]}: {ignition_report.verdict(ignition[1])}"]
    if as_json:
        top = [row for rows in levels for row in rows.head(_MAX_ROWS).to_dict("records")]
        lit = ignition and {"condition": ignition[0], **ignition[1].summary()}
        places = {"path": folder.absolute(), "report": report.absolute()}
        console.print_json(
            {**found.summary(), "largest_effects": top, "ignition": lit, **places, "notes": notes}
        )
        return
    for rows in levels:
        first = rows.iloc[0]
        level = plots.level_of(design, rows)
        console.say(f"Read-out {first['readout']}, {level}: control {first['control_hz']:.3g} Hz")
        console.table(*reporting.shown(rows, _MAX_ROWS))
        console.say()
        if design.matched or design.shuffles:
            console.table(*reporting.shown(rows, _MAX_ROWS, nulls=True))
            console.say()
    request, resumed = design.request, design.count - found.computed
    significant = found.effects["significant"]
    console.facts(
        {
            "conditions": f"{design.count:,} of {request.trials:,} x {request.duration_ms:,.10g} ms"
            + (f"; {resumed:,} were stored already" if resumed else ""),
            "devices": ", ".join(found.devices) or "none needed",
            "wall time": f"{found.wall_s:,.3f} s with loading and any compiling",
            f"q up to {found.alpha:g}": f"{significant.sum():,} of {len(significant):,} effects",
            "digest": found.digest,
            "saved in": folder,
            "report": report,
        }
    )
    for note in notes:
        console.warn(f"Note: {note}")
