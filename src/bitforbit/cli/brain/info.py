"""`bitforbit brain info`"""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitforbit.cli import console

if TYPE_CHECKING:
    from bitforbit.brain.connectome.connectome import Connectome
    from bitforbit.core.progress import Progress

Location = Annotated[
    Path,
    typer.Argument(
        metavar="CONNECTOME",
        help="A folder of MaleCNS, FlyWire, neuPrint or Shiu files or plain tables, or a stored connectome. "
        "Where a folder holds two releases, one file of the release.",
    ),
]
Edges = Annotated[
    Path | None,
    typer.Option("--edges", metavar="FILE", help="The table of edges; CONNECTOME is then that of neurons."),
]


def command(connectome: Location, edges: Edges = None, as_json: console.Json = False) -> None:
    """Print a connectome's totals, transmitters, self loops, and isolated and mute cells."""
    with console.progress_bar() as progress:
        found = load(connectome, edges, progress)
    describe(found, as_json)


def load(path: Path, edges: Path | None, progress: "Progress") -> "Connectome":
    from bitforbit.brain.connectome import load as loading

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{loading.ALL_MUTE[:30]}")  # It is among the notes.
        return loading.load(path, progress, edges=edges)


def describe(connectome: "Connectome", as_json: bool, **further: Any) -> None:
    source, totals = connectome.source, asdict(connectome.summary())
    transmitters = totals.pop("transmitters")
    facts = {
        **further,
        "name": connectome.name,
        "format": source.format,
        **totals,
        "dropped_edges": source.dropped_edges,
        "digest": connectome.digest,
    }
    if as_json:
        console.print_json(
            facts | {"transmitters": transmitters, "notes": source.notes, "source": source.to_dict()}
        )
        return
    if source.origin:
        facts["format"] += f", from {source.origin.format}"
    console.facts({name.replace("_", " "): value for name, value in facts.items()})
    console.say()
    console.table(["transmitter", "cells"], transmitters.items())
    if source.notes:
        console.say()
    for note in source.notes:
        console.say(f"Note: {note}")
