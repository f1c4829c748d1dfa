"""`bitforbit brain import`"""

from pathlib import Path
from typing import Annotated

import typer

from bitforbit.cli import console, options, saving
from bitforbit.cli.brain import info
from bitforbit.cli.brain.options import Transmitters
from bitforbit.core.errors import Error
from bitforbit.core.files import user_path


def command(
    connectome: info.Location,
    folder: Annotated[Path | None, typer.Argument(metavar="FOLDER", help="The folder to write.")] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FOLDER", help="The folder to write, in place of FOLDER."),
    ] = None,
    edges: info.Edges = None,
    transmitters: Transmitters = None,
    signs: info.Signs = None,
    overwrite: options.Overwrite = False,
    as_json: console.Json = False,
) -> None:
    """Check a connectome's tables and store them in a form that opens at once."""
    from bitforbit.brain.connectome.io import native

    given = {user_path(path) for path in (folder, out) if path is not None}
    if len(given) != 1:
        raise Error("Name one folder to write, as in `bitforbit brain import CONNECTOME FOLDER`.")
    target = given.pop()
    native.FORMAT.free(target, overwrite)  # Before the long read, and not only after it.
    with console.progress_bar() as progress:
        cns = info.load(connectome, edges, progress, transmitters, signs)
        progress("Storing", 0, 1)
        target = saving.save(target, lambda path: cns.save(path, overwrite=overwrite))
    info.describe(cns, as_json, stored_at=target.absolute())
