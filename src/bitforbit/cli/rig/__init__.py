"""The commands of `bitforbit rig`."""

import typer

from bitforbit.cli.rig import calibrate, info

app = typer.Typer(help="Find the mount and the clock offset between two LiDARs.", rich_markup_mode=None)
app.command("calibrate")(calibrate.command)
app.command("info")(info.command)
