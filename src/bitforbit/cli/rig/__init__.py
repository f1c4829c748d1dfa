"""The commands of `bitforbit rig`."""

import typer

from bitforbit.cli.rig import calibrate, calibrate_all, info

app = typer.Typer(help="Find the mounts of LiDARs, and the offsets of their clocks.", rich_markup_mode=None)
app.command("calibrate")(calibrate.command)
app.command("calibrate-all")(calibrate_all.command)
app.command("info")(info.command)
