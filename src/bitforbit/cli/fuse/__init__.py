"""`bitforbit fuse`"""

import typer

from bitforbit.cli.fuse import bench, show

app = typer.Typer(help="Run TorchScript graphs kernels.", rich_markup_mode=None)
app.command("bench")(bench.command)
app.command("show")(show.command)
