"""Opens a connectome from whatever form it is in."""

import os
import warnings
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from bitforbit.brain.connectome import datasets
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import Wiring, digest_of
from bitforbit.brain.connectome.io import discover, malecns, native, shiu
from bitforbit.brain.connectome.io import neurons as cells
from bitforbit.brain.connectome.io.edges import read_edges
from bitforbit.brain.connectome.io.opening import open_table
from bitforbit.brain.connectome.io.table import Table, key
from bitforbit.brain.connectome.provenance import Source
from bitforbit.brain.connectome.transmitters import check_choice
from bitforbit.core.errors import Error, nearest
from bitforbit.core.files import sha256_of
from bitforbit.core.progress import Progress, quiet

PathLike = str | os.PathLike[str]

ALL_MUTE = (
    "No cell has a known transmitter, so all are mute and no spike will spread. Add a column transmitter or "
    "sign to the neurons, or put a transmitters.csv (id, transmitter) beside them, and load them again."
)


def load(
    path: PathLike,
    progress: Progress | None = None,
    *,
    edges: PathLike | None = None,
    transmitters: str | None = None,
) -> Connectome:
    """Read a folder of MaleCNS, FlyWire Codex, neuPrint or Shiu files, two plain tables, or a stored form.

    Where a folder holds several releases, `path` names one file of the release that is wanted. With `edges`,
    `path` is the table of neurons and `edges` the table of edges, whatever they are called.

    The name of a connectome that `fetch` has stored works too, unless a file or folder has that name.
    """
    check_choice(transmitters)
    try:
        if datasets.is_name(path):
            transmitters = transmitters or "best"
            if edges is not None:
                raise Error(
                    f"{path} names a whole connectome. Leave out the edges, or name a table of neurons."
                )
            path = datasets.fetched(os.fspath(path))
        place, edge_file = _existing(path), None if edges is None else _existing(edges)
        if edge_file and edge_file.is_dir():
            raise Error(f"{edge_file} is a folder. Name the file of edges.")
        if not edge_file and (folder := native.folder_of(place)):
            connectome = Connectome(*native.read(folder))
            if transmitters not in (None, connectome.transmitters):
                connectome = connectome._with_transmitters(transmitters)
        else:
            connectome = _imported(place, edge_file, progress or quiet)._with_transmitters(
                transmitters or "best"
            )
    except OSError as error:
        cause = f"{error.filename or path}: {error.strerror or error}"
        raise Error(f"Cannot read {cause}. Check the path and its permissions.") from error
    except Error as error:
        if str(path) in datasets.DATASETS and not datasets.is_name(path):
            raise Error(
                f"{error} If you meant the published {path}, rename this one, or work in another folder."
            ) from error
        raise
    if connectome.n_edges and not connectome.signs.any():
        warnings.warn(f"{path}: {ALL_MUTE}", stacklevel=2)
    return connectome


def reopen(source: Source, progress: Progress | None = None) -> Connectome:
    """Load or generate a connectome again. Its files may have changed since, so compare its digest."""
    if source.format == "synthetic":
        from bitforbit.brain.connectome.synthetic import synthetic

        return synthetic(**source.arguments, progress=progress)
    if source.path is None:
        raise Error(
            "This connectome was built from data frames, so no file holds it. Save it, and name the folder."
        )
    return load(
        _fetched_copy(source, source.path) or source.path,
        progress,
        transmitters=source.transmitters,
        **source.arguments,
    )


def _fetched_copy(source: Source, path: str) -> Path | None:
    """A fetched connectome may have been refreshed since, or have been in another machine's data folder."""
    name = PureWindowsPath(path).name  # It splits at either kind of slash.
    dataset = datasets.DATASETS.get(name)
    if not (dataset and source.origin and dataset.files.keys() <= source.origin.files.keys()):
        return None
    try:
        digest = digest_of(source.files[file] for file in native.ARRAYS)
    except (KeyError, ValueError):
        return None
    folders = [Path(path), datasets.data_folder() / name]
    for folder in [*folders, *(datasets.superseded(each, digest) for each in folders)]:
        with suppress(Error, KeyError, ValueError):
            files = native.FORMAT.read(folder).files
            if digest_of(files[file].sha256 for file in native.ARRAYS) == digest:
                return folder
    return None if os.path.exists(path) else datasets.fetched(name)  # noqa: PTH110 (it never raises)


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
    for name in datasets.DATASETS:
        if key(name) == key(os.fspath(path)) or name.startswith(f"{os.fspath(path).lower()}-"):
            close = [name]
            break
    raise Error(f"{path} does not exist. " + (f"Did you mean {close[0]}?" if close else "Check the path."))


def _imported(path: Path, edge_file: Path | None, progress: Progress) -> Connectome:
    files = discover.find(path, edge_file)
    paths = [files.neurons, *files.further, files.edges]
    progress("Reading neurons", 0, 1)
    tables = [open_table(each) for each in paths]
    neuron_table, *further, edge_table = tables
    kind = "malecns" if discover.is_malecns(files.neurons) else _format(neuron_table, edge_table)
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
    # With Shiu's list of cells, it is the edges that a refusal should name if they are of another kind.
    if shiu.matches(edges) or (neurons.find(["Completed"]) is not None and neurons.find(cells.ID) is None):
        return "shiu"
    if edges.find(["bodyId_pre"]) is not None:
        return "neuprint"
    codex = edges.find(["pre_root_id"]) is not None and neurons.find(["nt_type"]) is not None
    return "flywire" if codex else "tables"
