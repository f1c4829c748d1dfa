"""Options that several commands share."""

from typing import Annotated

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
