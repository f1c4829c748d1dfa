"""`bitforbit brain experiment`"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit.cli import console, options
from bitforbit.cli.brain import run as brain_run

if TYPE_CHECKING:
    import pandas as pd

    from bitforbit.brain.results.run import Run

File = Annotated[Path, typer.Argument(metavar="EXPERIMENT", help="An experiment's TOML file.")]


class Recorded(StrEnum):
    spikes = "spikes"
    counts = "counts"


Record = Annotated[Recorded, options.option("--record", "WHAT", "spikes, or only counts.")]

_MAX_ROWS = 30


def command(
    experiment: File,
    record: Record = Recorded.spikes,
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Run an experiment without its screen, and save it as an ordinary run."""
    from bitforbit.brain.experiments.experiment import Experiment
    from bitforbit.brain.experiments.ignition import analysis, detect
    from bitforbit.brain.experiments.ignition import report as ignition_report
    from bitforbit.brain.results import format, storage
    from bitforbit.core import pool

    declared = Experiment.load(experiment)
    folder = format.FORMAT.free(out or options.new_folder("run"), overwrite)
    pool.thread_count(threads)
    with console.progress_bar() as progress:
        run = declared.run(device=device, threads=threads, record=record.value, progress=progress)
        setup = declared.setup()
        recorded = {"experiment": declared.text or "", "gain": f"{setup.gain:g}"}
        recorded |= {f"edit {number}": str(each) for number, each in enumerate(setup.changes, 1)}
        notes, more = setup.notes, dict[str, object](ignition=None)
        most_active = int(run.counts["trial"].value_counts().max()) if run.n_spikes else 0
        if detect.is_tested(
            declared.keys.get("ignition", {}).get("test", "suspects"), most_active, run.connectome
        ):
            found = analysis.ignition(declared, device=run.device, threads=threads, progress=progress)
            more["ignition"], recorded["ignition"] = found.summary(), ignition_report.verdict(found)
            notes += [recorded["ignition"]] if found.n_ignited else []
        storage.save(run, folder, overwrite=overwrite, progress=progress, notes=recorded)
    show(run, folder, declared.readouts(run), more, notes, as_json)


def show(
    run: "Run",
    folder: Path,
    readouts: "pd.DataFrame",
    more: Mapping[str, object],
    notes: Sequence[str],
    as_json: bool,
) -> None:
    """`more` goes into the JSON; its texts are also shown."""
    from bitforbit.brain.results import format

    report = folder / format.REPORT
    if as_json:
        result = {
            **run.summary(),
            "digest": run.digests.get("spikes"),
            "readouts": readouts.to_dict("records"),
        }
        console.print_json(
            {**result, **more, "path": folder.absolute(), "report": report.absolute(), "notes": notes}
        )
        return
    if len(readouts):
        top = readouts if len(readouts) <= _MAX_ROWS else readouts.nlargest(_MAX_ROWS, "rate_hz")
        rows = top.astype(object).where(top.notna(), None).itertuples(index=False)
        console.table(["read-out", "cells", "rate (Hz)", "deviation"], rows)
        console.say()
    facts = {name: value for name, value in more.items() if isinstance(value, str | bool)}
    facts = {name.replace("_", " "): value for name, value in facts.items()}
    console.facts(
        {
            **facts,
            "device": brain_run.describe_device(run),
            "spikes": f"{run.n_spikes:,} from {run.n_active:,} cells",
            **brain_run.describe_digests(run),
            "saved in": folder,
            "report": report,
        }
    )
    for note in notes:
        console.warn(f"Note: {note}")
