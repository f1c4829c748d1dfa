"""`bitforbit brain info`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitforbit.cli import console
from bitforbit.cli.brain.options import Transmitters

if TYPE_CHECKING:
    from bitforbit.brain.connectome.connectome import Connectome
    from bitforbit.core.progress import Progress

Location = Annotated[
    Path,
    typer.Argument(
        metavar="CONNECTOME",
        help="A fetched name, a folder of a publisher's tables or your own, an edge list, an adjacency "
        "matrix, or a stored connectome. Where a folder holds two releases, one file of the release.",
    ),
]
Edges = Annotated[
    Path | None,
    typer.Option("--edges", metavar="FILE", help="The table of edges; CONNECTOME is then that of neurons."),
]
Signs = Annotated[
    str | None,
    typer.Option(
        "--signs",
        metavar="SIGNS",
        help="1 or -1 for every cell that has no sign; weights, if each weight carries its source's sign; or "
        "a table of id (or name) and transmitter (or sign).",
    ),
]


def command(
    connectome: Location,
    edges: Edges = None,
    transmitters: Transmitters = None,
    signs: Signs = None,
    as_json: console.Json = False,
) -> None:
    """Print a connectome's totals, its transmitters, and what its import left out or doubted."""
    with console.progress_bar() as progress:
        cns = load(connectome, edges, progress, transmitters, signs)
    describe(cns, as_json)


def load(
    path: Path,
    edges: Path | None,
    progress: "Progress",
    transmitters: str | None = None,
    signs: str | None = None,
) -> "Connectome":
    from bitforbit.brain.connectome.load import load

    given = int(signs) if signs in ("1", "+1", "-1") else signs
    return load(path, progress, edges=edges, transmitters=transmitters, signs=given)


def describe(connectome: "Connectome", as_json: bool, **further: Any) -> None:
    source, totals = connectome.source, asdict(connectome.summary())
    transmitters = totals.pop("transmitters")
    notes = [*source.notes, *filter(None, [connectome.why_not_simulable])]
    facts = {
        **further,
        "name": connectome.name,
        "format": source.format,
        "model": connectome.model,
        "transmitter_choice": connectome.transmitters,
        **totals,
        "dropped_edges": source.dropped_edges,
        "digest": connectome.digest,
    }
    if as_json:
        console.print_json(facts | {"transmitters": transmitters, "notes": notes, "source": source.to_dict()})
        return
    if source.origin:
        facts["format"] += f", from {source.origin.format}"
    console.facts({name.replace("_", " "): value for name, value in facts.items()})
    console.say()
    console.table(["transmitter", "cells"], transmitters.items())
    if notes:
        console.say()
    for note in notes:
        console.say(f"Note: {note}")
