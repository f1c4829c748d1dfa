"""`bitforbit study`"""

import typer

from bitforbit.cli.study import brain, fuse, rig, softmax

app = typer.Typer(help="Audit one of our engines beside its rivals.", rich_markup_mode=None)
app.command("brain")(brain.command)
app.command("fuse")(fuse.command)
app.command("rig")(rig.command)
app.command("softmax")(softmax.command)
