"""`bitforbit brain sweep`"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.brain import experiment as brain_experiment
from bitforbit.cli.brain import screen as brain_screen
from bitforbit.cli.brain.options import Transmitters
from bitforbit.cli.options import option
from bitforbit.core.files import user_path

if TYPE_CHECKING:
    from bitforbit.brain.sweeps.result import Sweep

_MAX_ROWS = 40
_HEADINGS = {
    "readout": "read-out",
    "rate_hz": "rate (Hz)",
    "low_hz": "from",
    "high_hz": "to",
    "ignited": "ignited trials",
    "note": "note",
}


def command(
    experiment: brain_experiment.File,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FOLDER",
            help="The folder to write or resume; runs/sweep-NAME if left out.",
        ),
    ] = None,
    transmitters: Transmitters = None,
    device: brain_screen.Devices = "auto",
    threads: options.Threads = None,
    scheduler: brain_screen.Scheduler = None,
    batch: Annotated[
        int | None, option("--batch", "N", "Points in a job; about half a second's work if left out.")
    ] = None,
    alpha: brain_screen.Alpha = 0.05,
    overwrite: Annotated[
        bool,
        option("--overwrite", None, "Replace the folder's sweep, which stays until the new one is finished."),
    ] = False,
    as_json: console.Json = False,
) -> None:
    """Run an experiment at every point of the grid in its table [sweep].

    \b
        bitforbit brain sweep doses.toml

    Every point is tested for ignition, and stored as it ends. After an interruption, the same command goes on
    from there.
    """
    from bitforbit.brain.sweeps import run

    folder = out or Path("runs", f"sweep-{experiment.stem}")
    with console.progress_bar() as progress:
        result = run.sweep(
            brain_experiment.load(experiment, transmitters), None, folder, device=device, threads=threads,
            scheduler=scheduler, batch=batch, alpha=alpha, overwrite=overwrite, progress=progress,
        )  # fmt: skip
        if result.path and result.path != user_path(folder):
            saving.diverted.append(result.path)
        folder = saving.save(result.path or folder, partial(result.save, progress=progress))
    _show(result, folder, as_json)


def _show(result: "Sweep", folder: Path, as_json: bool) -> None:
    from bitforbit.brain.results.format import REPORT
    from bitforbit.brain.sweeps import storage

    design, table, notes = result.design, result.table, list(result._provenance.notes)
    if result.n_ignited:
        notes.append(
            f"Activity outlasted the stimuli at {result.n_ignited:,} points, whose rates mostly show that "
            "self-sustained state. Lower edits.gain."
        )
    if as_json:
        rows = table.to_dict("records")
        paths = {"path": folder.absolute(), "report": (folder / REPORT).absolute()}
        console.print_json({**result.summary(), "table": rows, **paths, "notes": notes})
        return
    shown = table.head(_MAX_ROWS)[["point", *design.axes, *_HEADINGS]].astype(object)
    shown[["point", *design.axes]] = shown[["point", *design.axes]].map(str)  # exactly, and not rounded
    shown = shown.drop(columns=[name for name in ("ignited", "note") if not shown[name].fillna(0).any()])
    console.table(
        [_HEADINGS.get(name, name) for name in shown],
        shown.where(shown.notna(), None).itertuples(index=False),
    )
    console.say(f"{storage.TABLE} has all {len(table):,} rows.\n" if len(table) > _MAX_ROWS else "")
    resumed = design.count - result.computed
    console.facts(
        {
            "points": f"{design.count:,}, each {design.trials:,} x {design.duration_ms:,.10g} ms"
            + (f"; {resumed:,} were stored already" if resumed else ""),
            "model": ", ".join(design.models),
            "ignited": "not tested" if design.ignition == "none" else f"{result.n_ignited:,} points",
            "devices": ", ".join(result.devices) or "none needed",
            "wall time": f"{result.wall_s:,.3f} s with loading and any compiling",
            "digest": result.digest,
            "saved in": folder,
            "report": folder / REPORT,
        }
    )
    for note in notes:
        console.warn(f"Note: {note}")
