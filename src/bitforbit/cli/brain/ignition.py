"""`bitforbit brain ignition`"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.brain import condition as brain_condition
from bitforbit.cli.brain import experiment as brain_experiment
from bitforbit.cli.brain.options import Transmitters
from bitforbit.cli.options import option
from bitforbit.core.errors import Error

_MAX_TYPES = 10


def command(
    experiment: Annotated[
        Path,
        typer.Argument(metavar="EXPERIMENT", help="A TOML file, or with --condition a screen's folder."),
    ],
    condition: Annotated[
        int | None, option("--condition", "N", "The number of the screen's condition to test.")
    ] = None,
    connectome: brain_condition.Moved = None,
    model: brain_condition.Model = None,
    gains: Annotated[
        list[float] | None,
        option("--gain", "NUMBER", "A gain to start the sweep from; repeat it. 0.1 to 1 if left out."),
    ] = None,
    no_sweep: Annotated[bool, option("--no-sweep", None, "Test only the experiment's own gain.")] = False,
    transmitters: Transmitters = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Show whether activity outlasts the stimuli, which types sustain it, and from which gain on."""
    from bitforbit.brain.experiments.ignition import analysis
    from bitforbit.brain.experiments.ignition import report as ignition_report
    from bitforbit.brain.models import choice
    from bitforbit.brain.results import format
    from bitforbit.brain.screens.result import Screen

    if condition is None and (connectome or model or experiment.is_dir()):
        raise Error(
            "A screen's folder, --connectome and --model need --condition N. Add it, or name a TOML file."
        )
    if condition is not None and transmitters:
        raise Error("A screen's conditions keep its own transmitters. Leave out --transmitters.")
    if gains and no_sweep:
        raise Error("--gain starts a sweep, and --no-sweep leaves it out. Keep one.")
    folder = ignition_report.FORMAT.free(out or options.new_folder("ignition"), overwrite)
    with console.progress_bar() as progress:
        sweep = gains or not no_sweep
        if condition is None:
            test = partial(analysis.ignition, brain_experiment.load(experiment, transmitters))
        else:
            screen = Screen.load(experiment, connectome=connectome, model=model and choice.named(model))
            test = partial(screen.ignition, condition)
        result = test(sweep=sweep, device=device, threads=threads, progress=progress)
        folder = saving.save(folder, partial(result.save, overwrite=overwrite))
    report = folder / format.REPORT
    if as_json:
        console.print_json({**result.summary(), "path": folder.absolute(), "report": report.absolute()})
        return
    console.say(ignition_report.verdict(result))
    if len(result.sustainers):
        console.say()
        console.table(*ignition_report.sustainer_table(result, _MAX_TYPES))
    if result.sweep is not None:
        console.say()
        console.table(ignition_report.SWEEP_HEADER, result.sweep.itertuples(index=False))
        console.say()
        console.say(ignition_report.edge_in_words(result))
    console.say()
    console.facts({"model": result.model, "saved in": folder, "report": report})
