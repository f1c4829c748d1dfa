"""`bitforbit brain`"""

import typer

from bitforbit.cli.brain import (
    bench,
    condition,
    experiment,
    fetch,
    ignition,
    import_,
    info,
    replay,
    run,
    screen,
    sweep,
    visual,
)

app = typer.Typer(help="Simulate a whole nervous system, spike for spike.", rich_markup_mode=None)
app.command("fetch")(fetch.command)
app.command("import")(import_.command)
app.command("info")(info.command)
app.command("run")(run.command)
app.command("replay")(replay.command)
app.command("experiment")(experiment.command)
app.command("screen")(screen.command)
app.command("sweep")(sweep.command)
app.command("condition")(condition.command)
app.command("ignition")(ignition.command)
app.command("visual")(visual.command)
app.command("bench")(bench.command)
