"""`bitforbit brain import`"""

from pathlib import Path
from typing import Annotated

import typer

from bitforbit.cli import console, options
from bitforbit.cli.brain import info
from bitforbit.core.errors import Error

_WHERE = "The folder to write."


def command(
    connectome: info.Location,
    folder: Annotated[Path | None, typer.Argument(metavar="FOLDER", help=_WHERE)] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="FOLDER", help=_WHERE)] = None,
    edges: info.Edges = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Check a connectome's tables and store them in a form that opens at once."""
    from bitforbit.brain.connectome.io import native

    given = {each.expanduser() for each in (folder, out) if each is not None}
    if len(given) != 1:
        raise Error("Name one folder to write, as in `bitforbit brain import CONNECTOME FOLDER`.")
    target = given.pop()
    native.FORMAT.free(target, overwrite)  # Before the long read, and not only after it.
    with console.progress_bar() as progress:
        found = info.load(connectome, edges, progress)
        progress("Storing", 0, 1)
        found.save(target, overwrite=overwrite)
    info.describe(found, as_json, stored_at=target.absolute())
