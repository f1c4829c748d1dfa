"""`bitforbit brain condition`"""

from pathlib import Path
from typing import Annotated

import typer

from bitforbit.cli import console, options
from bitforbit.cli.brain import experiment
from bitforbit.cli.brain.experiment import Record, Recorded
from bitforbit.cli.options import option

Moved = Annotated[Path | None, option("--connectome", "PATH", "The screen's connectome, if it has moved.")]
Model = Annotated[
    str | None, option("--model", "FILE.py:CLASS", "The screen's neuron model, if it is a class of your own.")
]


def command(
    screen: Annotated[Path, typer.Argument(metavar="SCREEN", help="A finished screen's folder.")],
    condition: Annotated[
        str,
        typer.Argument(metavar="CONDITION", help="The condition's number, a candidate's name, or control."),
    ],
    hz: Annotated[
        float | None, option("--hz", "NUMBER", "With a name: the rate in Hz, if the screen has several.")
    ] = None,
    gain: Annotated[
        float | None, option("--gain", "NUMBER", "With a name: the gain, if the screen has several.")
    ] = None,
    connectome: Moved = None,
    model: Model = None,
    record: Record = Recorded.spikes,
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Run one condition of a screen alone, test it for ignition, and save it as an ordinary run.

    It exits with 1 if a trial's counts are not those that the screen stored.
    """
    from bitforbit.brain.experiments.readouts import readout_rates
    from bitforbit.brain.models import choice
    from bitforbit.brain.results import format
    from bitforbit.brain.screens.effects import MUTE
    from bitforbit.brain.screens.result import Screen
    from bitforbit.core import pool
    from bitforbit.core.errors import Error

    result = Screen.load(screen, connectome=connectome, model=model and choice.named(model))
    numbered = condition.isdecimal() and len(condition) < 20
    if numbered and (hz, gain) != (None, None):
        raise Error("A condition's number already gives its level. Leave out --hz and --gain.")
    number = int(condition) if numbered else result.find(condition, hz=hz, gain=gain)
    what = f"{number}: {result.design.describe(result.design.condition(number))}"
    pool.thread_count(threads)
    folder = format.FORMAT.free(out or options.new_folder("run"), overwrite)
    with console.progress_bar() as progress:
        run = result.run(
            number, device=device, threads=threads, record=record.value, progress=progress, test_ignition=True
        )
        notes = {"screen": screen.resolve().name, "digest of the screen": result.digest, "condition": what}
        folder = experiment.save(run, folder, overwrite, notes, progress)
    agrees = result.agrees(number, run)
    extra = {"condition": what, "agrees_with_the_screen": agrees}
    candidate = result.design.condition(number).candidate
    remarks = (
        [f"The candidate is {MUTE}."] if candidate is not None and result.design.all_mute[candidate] else []
    )
    experiment.show(run, folder, readout_rates(run, result.design.readouts), extra, remarks, as_json)
    if not agrees:
        raise typer.Exit(1)
