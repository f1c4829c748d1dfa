"""Opens a connectome from whatever form it is in."""

import os
import warnings
from pathlib import Path

from bitforbit.brain.connectome import Connectome
from bitforbit.brain.formats import cells, layouts, malecns, shiu, stored
from bitforbit.brain.formats.edges import read_edges
from bitforbit.brain.formats.opening import open_table
from bitforbit.brain.formats.table import Table
from bitforbit.brain.source import Source
from bitforbit.brain.wiring import Wiring
from bitforbit.core.errors import Error, nearest
from bitforbit.core.files import sha256_of
from bitforbit.core.progress import Progress, quiet

PathLike = str | os.PathLike[str]

ALL_MUTE = (
    "No cell has a known transmitter, so all are mute and no spike will spread. Add a column transmitter or "
    "sign to the neurons, or put a transmitters.csv (id, transmitter) beside them, and load them again."
)


def load(path: PathLike, progress: Progress | None = None, *, edges: PathLike | None = None) -> Connectome:
    """Read a folder of MaleCNS, FlyWire Codex, neuPrint or Shiu files, two plain tables, or a stored form.

    Where a folder holds several releases, `path` names one file of the release that is wanted. With `edges`,
    `path` is the table of neurons and `edges` the table of edges, whatever they are called.
    """
    try:
        place, edge_file = _existing(path), None if edges is None else _existing(edges)
        if edge_file and edge_file.is_dir():
            raise Error(f"{edge_file} is a folder. Name the file of edges.")
        if not edge_file and (folder := stored.folder_of(place)):
            connectome = Connectome(*stored.read(folder))
        else:
            connectome = _imported(place, edge_file, progress or quiet)
    except OSError as error:
        cause = f"{error.filename or path}: {error.strerror or error}"
        raise Error(f"Cannot read {cause}. Check the path and its permissions.") from error
    if connectome.n_edges and not connectome.signs.any():
        warnings.warn(f"{path}: {ALL_MUTE}", stacklevel=2)
    return connectome


def reopen(source: Source, progress: Progress | None = None) -> Connectome:
    """Load or generate a connectome again. Its files may have changed since, so compare its digest."""
    if source.format == "synthetic":
        from bitforbit.brain.generator import synthetic

        return synthetic(**source.arguments, progress=progress)
    if source.path is None:
        raise Error(
            "This connectome was built from data frames, so no file holds it. Save it, and name the folder."
        )
    return load(source.path, progress, **source.arguments)


def _existing(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise Error(
            f"{path!r:.60} is not a path. Name a folder, or pass data frames to Connectome.from_frames."
        )
    place = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (a link keeps its name)
    if place.is_dir() or place.is_file():
        return place
    if place.exists():
        raise Error(f"{path} is not a regular file. Save it to disk first.")
    close = (
        nearest(place.name, (each.name for each in place.parent.iterdir()), 1)
        if place.parent.is_dir()
        else []
    )
    raise Error(f"{path} does not exist. " + (f"Did you mean {close[0]}?" if close else "Check the path."))


def _imported(path: Path, edge_file: Path | None, progress: Progress) -> Connectome:
    files = layouts.find(path, edge_file)
    paths = [files.neurons, *files.further, files.edges]
    progress("Reading neurons", 0, 1)
    tables = [open_table(each) for each in paths]
    neuron_table, *further, edge_table = tables
    kind = "malecns" if layouts.is_malecns(files.neurons) else _format(neuron_table, edge_table)
    if kind == "shiu":
        found, rows = shiu.read(neuron_table, edge_table, progress)
    else:
        if kind == "malecns":
            found = malecns.read_cells(neuron_table, *further)
        else:  # The hemibrain was published without transmitters.
            found = cells.read_cells(neuron_table, *further, signed=kind != "neuprint")
        rows = read_edges(edge_table, found.ids, progress)
    wiring = Wiring(found.ids, found.signs, rows.row_starts, rows.targets, rows.counts)

    notes = [note for table in tables for note in dict.fromkeys(table.notes)]
    if kind == "malecns":
        notes += malecns.notes_on_totals(wiring)
    if rows.targets.size and not found.signs.any():
        notes.append(ALL_MUTE)
    if kind == "flywire" and len(further) < 2:
        notes.append(
            "Codex's classification or consolidated_cell_types is missing, so its annotations are blank."
        )
    hashes: dict[str, str] = {}
    for done, each in enumerate(paths):
        progress("Hashing files", done, len(paths))
        hashes[str(each) if each.name in hashes else each.name] = sha256_of(each)
    folder = files.neurons.parent
    short_notes = tuple(note.removeprefix(f"{folder}{os.sep}") for note in notes)
    arguments = {"edges": str(edge_file)} if edge_file else {}
    source = Source(kind, str(path), hashes, rows.dropped, short_notes, arguments)
    return Connectome(wiring, found.annotations, folder.name or "connectome", source)


def _format(neurons: Table, edges: Table) -> str:
    if shiu.matches(edges):
        return "shiu"
    if edges.find(["bodyId_pre"]) is not None:
        return "neuprint"
    codex = edges.find(["pre_root_id"]) is not None and neurons.find(["nt_type"]) is not None
    return "flywire" if codex else "tables"
