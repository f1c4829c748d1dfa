"""`bitforbit brain fetch`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitforbit.cli import console
from bitforbit.cli.options import option

if TYPE_CHECKING:
    from bitforbit.brain.connectome.fetch import Fetched

_NAMES = (
    "malecns (MaleCNS v1.0), flywire-783 (FlyWire's pairs of five or more synapses), or shiu-630 or shiu-783 "
    "(all of FlyWire's pairs, as Shiu et al.'s model reads them)."
)


def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help=_NAMES)],
    data_dir: Annotated[
        Path | None,
        option(
            "--data-dir",
            "FOLDER",
            "Where to keep it; BITFORBIT_DATA or your data folder if left out. Other commands look NAME up "
            "in that default.",
        ),
    ] = None,
    mirror: Annotated[
        str | None,
        option(
            "--mirror",
            "PLACE",
            "An address or a folder that holds the files under their published names; or set "
            "BITFORBIT_MIRROR. {name} in it stands for NAME.",
        ),
    ] = None,
    accept_changed: Annotated[
        bool, option("--accept-changed", None, "Import files whose SHA-256 is not the known one.")
    ] = False,
    refresh: Annotated[bool, option("--refresh", None, "Download every file again.")] = False,
    retries: Annotated[
        int, option("--retries", "N", "How often to try again while a download gets no further.")
    ] = 5,
    as_json: console.Json = False,
) -> None:
    """Download, check and import a published connectome.

    Afterwards NAME works wherever a path does. A fetch that was cut short goes on where it stopped.
    """
    from bitforbit.brain.connectome.fetch import fetch

    with console.progress_bar() as progress:
        fetched = fetch(
            name,
            data_dir=data_dir,
            mirror=mirror,
            accept_changed=accept_changed,
            refresh=refresh,
            retries=retries,
            progress=progress,
        )
    _describe(fetched, as_json)


def _describe(fetched: "Fetched", as_json: bool) -> None:
    dataset, cns, notes = fetched.dataset, fetched.connectome, _notes(fetched)
    facts = {
        "name": dataset.name,
        "title": dataset.title,
        "stored_at": fetched.path,
        "downloads": fetched.downloads,
        "neurons": cns.n_neurons,
        "edges": cns.n_edges,
        "synapses": cns.n_synapses,
        "digest": cns.digest,
    }
    if as_json:
        credit = {"licence": dataset.licence, "citations": dataset.citations}
        files = [asdict(file) for file in fetched.files]
        console.print_json(facts | credit | {"imported": fetched.imported, "files": files, "notes": notes})
        return
    console.facts({name.replace("_", " "): value for name, value in facts.items()})
    console.say()
    console.table(["file", "check", "SHA-256"], [(f.name, f.check, f.sha256) for f in fetched.files])
    console.say()
    console.say(f"Licence: {dataset.licence}")
    for citation in dataset.citations:
        console.say(f"Cite: {citation}")
    for note in notes:
        console.say(f"Note: {note}")


def _notes(fetched: "Fetched") -> list[str]:
    from bitforbit.brain.connectome import datasets

    name, notes = fetched.dataset.name, list(fetched.connectome.source.notes)
    for file in fetched.files:
        if file.check == "changed":
            notes.append(f"{file.name} was accepted with another hash, so other people's results may differ.")
    if not fetched.imported:
        notes.append(f"{name} had been fetched already. --refresh downloads it again.")
    if fetched.superseded:
        notes.append(f"The wiring has changed. The earlier one is kept for replays at {fetched.superseded}.")
    if fetched.path.parent.resolve() != datasets.data_folder().resolve():
        notes.append(f"For the name {name} to find it, set BITFORBIT_DATA to {fetched.path.parent}.")
    elif not datasets.is_name(name) and Path(name).resolve() != fetched.path.resolve():
        notes.append(f"The current folder holds a {name} of its own, which the name will mean here.")
    return notes
