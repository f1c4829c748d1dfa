"""`bitforbit brain condition`"""

from pathlib import Path
from typing import Annotated

import typer

from bitforbit.cli import console, options
from bitforbit.cli.brain import experiment
from bitforbit.cli.brain.experiment import Record, Recorded
from bitforbit.cli.options import option

Moved = Annotated[Path | None, option("--connectome", "PATH", "Where the screen's is, if it has moved.")]


def command(
    screen: Annotated[Path, typer.Argument(metavar="SCREEN", help="A finished screen's folder.")],
    condition: Annotated[
        str, typer.Argument(metavar="CONDITION", help="Its number, a candidate's name, or control.")
    ],
    hz: Annotated[
        float | None, option("--hz", "NUMBER", "With a name: the rate, if there are several.")
    ] = None,
    gain: Annotated[float | None, option("--gain", "NUMBER", "With a name: the gain, likewise.")] = None,
    connectome: Moved = None,
    record: Record = Recorded.spikes,
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Run one condition of a screen alone, and save it as an ordinary run.

    It exits with 1 if a trial's counts are not those that the screen stored.
    """
    from bitforbit.brain.experiments.experiment import rates_in
    from bitforbit.brain.results import format, storage
    from bitforbit.brain.screens.result import Screen
    from bitforbit.core import pool
    from bitforbit.core.errors import Error

    found = Screen.load(screen, connectome=connectome)
    numbered = condition.isdecimal() and len(condition) < 20
    if numbered and (hz, gain) != (None, None):
        raise Error("A condition's number already gives its level. Leave out --hz and --gain.")
    number = int(condition) if numbered else found.find(condition, hz=hz, gain=gain)
    what = f"{number}: {found.design.describe(found.design.condition(number))}"
    pool.thread_count(threads)
    folder = format.FORMAT.free(out or options.new_folder("run"), overwrite)
    with console.progress_bar() as progress:
        run = found.run(number, device=device, threads=threads, record=record.value, progress=progress)
        notes = {"screen": str(screen.absolute()), "digest of the screen": found.digest, "condition": what}
        storage.save(run, folder, overwrite=overwrite, progress=progress, notes=notes)
    agrees = found.agrees(number, run)
    more = {"condition": what, "agrees_with_the_screen": agrees}
    experiment.show(run, folder, rates_in(run, found.design.readouts), more, (), as_json)
    if not agrees:
        raise typer.Exit(1)
