"""`bitforbit brain experiment`"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.brain import run as brain_run
from bitforbit.cli.brain.options import Transmitters
from bitforbit.core.progress import Progress

if TYPE_CHECKING:
    import pandas as pd

    from bitforbit.brain.experiments.experiment import Experiment
    from bitforbit.brain.results.run import Run

File = Annotated[Path, typer.Argument(metavar="EXPERIMENT", help="An experiment's TOML file.")]


class Recorded(StrEnum):
    spikes = "spikes"
    counts = "counts"


Record = Annotated[
    Recorded, options.option("--record", "WHAT", "spikes: keep every spike. counts: keep only their number.")
]

_MAX_ROWS = 30


def command(
    experiment: File,
    record: Record = Recorded.spikes,
    transmitters: Transmitters = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Run an experiment without its screen or sweep, test it for ignition, and save it as an ordinary run.

    It prints each read-out's rate. If a trial ignites, it also names the cell types that sustain that.
    """
    from bitforbit.brain.experiments.ignition import analysis
    from bitforbit.brain.experiments.ignition import report as ignition_report
    from bitforbit.brain.results import format
    from bitforbit.core import pool

    declared = load(experiment, transmitters)
    folder = format.FORMAT.free(out or options.new_folder("run"), overwrite)
    pool.thread_count(threads)
    with console.progress_bar() as progress:
        run = declared.run(
            device=device, threads=threads, record=record.value, progress=progress, test_ignition=True
        )
        setup = declared.setup()
        recorded = {"experiment": declared.text or "", "gain": f"{setup.gain:g}"}
        recorded |= {f"edit {number}": str(change) for number, change in enumerate(setup.changes, 1)}
        notes, extra = setup.notes, dict[str, object](ignition=None)
        if run.ignited.any() and declared.config.ignition.test != "none":
            ignition = analysis.ignition(declared, device=run.device, threads=threads, progress=progress)
            extra["ignition"], recorded["ignition"] = ignition.summary(), ignition_report.verdict(ignition)
            notes.append(recorded["ignition"])
        folder = save(run, folder, overwrite, recorded, progress)
    show(run, folder, declared.readouts(run), extra, notes, as_json)


def load(file: Path, transmitters: str | None) -> "Experiment":
    """The file's experiment, with --transmitters in place of its own key if that is given."""
    from bitforbit.brain.experiments.experiment import Experiment

    experiment = Experiment.load(file)
    if transmitters is None:
        return experiment
    changed = experiment.changed(transmitters=transmitters)
    changed.path = experiment.path
    changed.text = f"# Run with --transmitters {transmitters}\n{experiment.text}"
    return changed


def save(run: "Run", folder: Path, overwrite: bool, notes: Mapping[str, str], progress: Progress) -> Path:
    """Returns the folder that the run went to, which is another if the one named has been taken."""
    from bitforbit.brain.results import storage

    return saving.save(
        folder, partial(storage.save, run, overwrite=overwrite, progress=progress, notes=notes)
    )


def show(
    run: "Run",
    folder: Path,
    readouts: "pd.DataFrame",
    extra: Mapping[str, object],
    notes: Sequence[str],
    as_json: bool,
) -> None:
    """Print a saved run and its read-outs. `extra` goes into the JSON, and its texts are also shown."""
    from bitforbit.brain.results import format

    report, notes = folder / format.REPORT, [*brain_run.remarks_on(run), *notes]
    if as_json:
        result = {
            **run.summary(),
            "digest": run.digests.get("spikes"),
            "readouts": readouts.to_dict("records"),
        }
        console.print_json(
            {**result, **extra, "path": folder.absolute(), "report": report.absolute(), "notes": notes}
        )
        return
    if len(readouts):
        top = readouts if len(readouts) <= _MAX_ROWS else readouts.nlargest(_MAX_ROWS, "rate_hz")
        top = top.set_axis(["read-out", "cells", "rate (Hz)", "deviation", "type", "side"], axis=1)
        top = top.loc[:, (top != "").any()]
        console.table(list(top), top.astype(object).where(top.notna(), None).itertuples(index=False))
        console.say()
    facts = {name: value for name, value in extra.items() if isinstance(value, str | bool)}
    facts = {name.replace("_", " "): value for name, value in facts.items()}
    console.facts(
        {
            **facts,
            "model": run.request.model,
            "device": brain_run.describe_device(run),
            "spikes": f"{run.n_spikes:,} from {run.n_active:,} cells",
            "ignition": brain_run.describe_ignition(run),
            **brain_run.describe_digests(run),
            "saved in": folder,
            "report": report,
        }
    )
    for note in notes:
        console.warn(f"Note: {note}")
