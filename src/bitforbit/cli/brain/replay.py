"""`bitforbit brain replay`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bitforbit.cli import console, options
from bitforbit.cli.brain import run as brain_run
from bitforbit.core.errors import Error


def command(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a saved run.")],
    connectome: Annotated[
        Path | None,
        typer.Option(
            "--connectome", metavar="PATH", help="Where the connectome is, in any format, if it has moved."
        ),
    ] = None,
    edges: Annotated[
        Path | None,
        typer.Option("--edges", metavar="FILE", help="The table of edges, if PATH is that of neurons."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="FILE.py:CLASS", help="The run's model, if it is a user's own."),
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    spill_dir: options.SpillDir = None,
    as_json: console.Json = False,
) -> None:
    """Repeat a saved run on any device, and compare every bit.

    The run's own model and transmitters are used, and nothing is written.
    Exits with 1 if the repeat differs, or if a file of the run has changed since it was saved.
    """
    from bitforbit.brain import _replay
    from bitforbit.brain.models import choice

    if edges and not connectome:
        raise Error("--edges needs the table of neurons too. Name it with --connectome.")
    with console.progress_bar() as progress:
        result = _replay.replay(
            folder, device=device, threads=threads, connectome=connectome, edges=edges, spill_dir=spill_dir,
            model=None if model is None else choice.named(model), progress=progress,
        )  # fmt: skip
    run = result.run
    if as_json:
        console.print_json(
            {
                "identical": result.identical,
                "differences": [asdict(difference) for difference in result.differences],
                "path": result.path.absolute(),
                "saved_device": result.saved_device,
                "saved_digests": result.saved_digests,
                **run.summary(),
                "ignited": run.ignited.tolist(),
                "digest": run.digests.get("spikes"),
                "digests": run.digests,
            }
        )
    else:
        console.facts(
            {
                "saved from": result.saved_device,
                "repeated on": brain_run.describe_device(run),
                "model": run.request.model,
                "spikes": run.n_spikes,
                "ignited": brain_run.describe_ignition(run),
                **brain_run.describe_digests(run),
                "result": "identical" if result else "DIFFERENT",
            }
        )
        if not result:
            console.say("\n" + "\n".join(difference.message for difference in result.differences))
            if run.digests == result.saved_digests:
                console.say("The repeat has the manifest's digests, so only the folder is at fault.")
    if not result:
        raise typer.Exit(1)
