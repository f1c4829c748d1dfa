"""Options that several commands share."""

import secrets
import time
from pathlib import Path
from typing import Annotated, Any

import typer

Device = Annotated[
    str,
    typer.Option(
        "--device",
        metavar="NAME",
        help="auto (a GPU if there is one), cpu, cuda, cuda:N, or reference (plain NumPy).",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", help="CPU threads; all cores if left out. Results do not change."),
]
Overwrite = Annotated[
    bool,
    typer.Option(
        "--overwrite",
        help="Replace an earlier output of this kind, unless you have edited it or added to it.",
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(
        "--out", "-o", metavar="FOLDER", help="The folder to write; a new one under runs/ if left out."
    ),
]
SpillDir = Annotated[
    Path | None,
    typer.Option("--spill-dir", metavar="FOLDER", help="Where spikes beyond 256 MB wait until the run ends."),
]


def option(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **settings)


def new_folder(name: str) -> Path:
    """The default of `Out`. Jobs that start in the same second still get a folder each."""
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
