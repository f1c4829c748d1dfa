"""The commands of `bitforbit fuse`."""

import typer

from bitforbit.cli.fuse import bench, show

app = typer.Typer(help="Fuse TorchScript graphs: show their kernels, or time them.", rich_markup_mode=None)
app.command("bench")(bench.command)
app.command("show")(show.command)
