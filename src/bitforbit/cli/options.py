"""Options that several commands share."""

import secrets
import time
from pathlib import Path
from typing import Annotated, Any

import typer

Device = Annotated[
    str, typer.Option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N or reference.")
]
Threads = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", help="CPU threads; all cores if left out. Results do not change."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier output of this kind in the same place.")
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


def option(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **more)


def new_folder(name: str) -> Path:
    """The default of `Out`. Jobs that start in the same second still get a folder each."""
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
