"""Opens a connectome from whatever form it is in."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitforbit.brain.connectome import datasets
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.brain.connectome.csr import digest_of
from bitforbit.brain.connectome.io import discover, headers, matrices, native
from bitforbit.brain.connectome.io.arguments import is_by_weights
from bitforbit.brain.connectome.io.assemble import assemble
from bitforbit.brain.connectome.provenance import READER_VERSION, Source
from bitforbit.brain.connectome.transmitters import check_choice
from bitforbit.core.errors import Error, nearest
from bitforbit.core.files import sha256_of, unreadable, user_path
from bitforbit.core.progress import Progress, quiet
from bitforbit.core.tables import key

PathLike = str | os.PathLike[str]

_STORED_AS_LABELLED = (
    "It was stored with FlyWire's transmitters as labelled, so cells with a blank label have no sign and "
    'many photoreceptors excite. Load it with transmitters="best" (--transmitters best), or import it again.'
)


def load(
    path: PathLike,
    progress: Progress | None = None,
    *,
    edges: PathLike | None = None,
    transmitters: str | None = None,
    signs: Any = None,
) -> Connectome:
    """Reads a connectome from a publisher's files, from your own, or from the stored form.

    Args:
        path: A folder of tables, one of its files, an edge list, an adjacency matrix, or a stored connectome.
            Where a folder holds several releases, a file of the one that is wanted. The name of a fetched
            connectome works too, unless a file or folder has that name.
        progress: Called with a label, the work done and the work in all.
        edges: The file of edges. `path` is then the table of neurons, whatever the two are called. To read
            edges alone although other tables lie beside them, give their file as both.
        transmitters: "best" takes a verified transmitter before a predicted one, the highest score where the
            label is blank, and histamine for FlyWire's photoreceptors. "labelled" takes the publisher's
            column as it is. None is "best", except that a stored folder opens as it was stored. MaleCNS's
            flat files and Shiu's files keep their published rules under both.
        signs: 1 or -1 for every cell that has no sign; "weights" if each weight carries its source's sign;
            or signs or transmitters for some cells, as a dict by id or name, a table or a table's path.

    Returns:
        The connectome. `source.notes` says what the import left out or doubted.

    Raises:
        Error: A file is missing, damaged or ambiguous. The message names it, and the row.

    Examples:
        >>> from pathlib import Path
        >>> from bitforbit import brain
        >>> _ = Path("worm.csv").write_text("pre,post,synapses\\nASHL,AVAL,7\\nAVAL,DA1,4\\n")
        >>> cns = brain.load("worm.csv", signs={"ASHL": "glutamate", "AVAL": 1})
        >>> cns
        <Connectome worm: 3 neurons, 2 edges, 11 synapses>
        >>> cns.neurons[["name", "sign"]].values.tolist()
        [['ASHL', -1], ['AVAL', 1], ['DA1', 0]]
    """
    return _load(path, progress or quiet, transmitters, READER_VERSION, edges=edges, signs=signs)


def _load(
    path: PathLike,
    progress: Progress,
    choice: str | None,
    version: int,
    *,
    edges: PathLike | None = None,
    signs: Any = None,
) -> Connectome:
    check_choice(choice)
    try:
        if datasets.is_name(path):
            if edges is not None:
                raise Error(
                    f"{path} names a whole connectome. Leave out the edges, or name a table of neurons."
                )
            path, choice = datasets.fetched(os.fspath(path)), choice or "best"
        place, edge_file = _existing(path), None if edges is None else _existing(edges)
        if edge_file and edge_file.is_dir():
            raise Error(f"{edge_file} is a folder. Name the file of edges.")
        if not edge_file and (folder := native.folder_of(place)):
            connectome = _stored(folder, choice)
        else:
            arguments = {"edges": edge_file and str(edge_file), "signs": is_by_weights(signs) and signs}
            arguments = {name: value for name, value in arguments.items() if value}
            source = Source(
                "tables",
                str(place),
                arguments=arguments,
                transmitters=choice or "best",
                reader_version=version,
            )
            connectome = import_files(discover.find(place, edge_file), source, progress)
    except OSError as error:
        raise unreadable(error.filename or path, error) from error
    except Error as error:
        if str(path) in datasets.DATASETS and not datasets.is_name(path):
            raise Error(
                f"{error} If you meant the published {path}, rename this one, or work in another folder."
            ) from error
        raise
    return connectome._with_signs(signs)


def _stored(folder: Path, choice: str | None) -> Connectome:
    connectome = Connectome(*native.read(folder))
    origin = connectome.source.origin or connectome.source
    if choice is not None and choice != connectome.transmitters:
        return connectome._with_transmitters(choice)
    if choice is None and (origin.format, origin.transmitters, origin.reader_version) == (
        "flywire",
        "labelled",
        1,
    ):
        connectome.source = replace(connectome.source, notes=(*origin.notes, _STORED_AS_LABELLED))
    return connectome


def import_files(
    files: discover.Files, source: Source, progress: Progress, dataset: datasets.Dataset | None = None
) -> Connectome:
    """The connectome in these files, read as `source` says. `dataset` gives the totals to expect."""
    progress("Reading neurons", 0, 1)
    if discover.is_malecns(files.neurons):
        source = replace(source, format="malecns")
    neurons = headers.open_table(files.neurons) if files.neurons else None
    further, edges = [headers.open_table(path) for path in files.further], matrices.open_edges(files.edges)
    wiring, annotations, source = assemble(neurons, edges, further, source, progress)

    notes = [*source.notes, *datasets.notes_on_totals(wiring, source.format, dataset)]
    if source.format == "flywire" and not all(
        annotations[name].null_count < len(annotations) for name in ("type", "superclass")
    ):
        notes.append(
            "Codex's classification or consolidated_cell_types is missing, so its annotations are blank."
        )
    paths, hashes = [path for path in (files.neurons, *files.further, files.edges) if path], {}
    for done, path in enumerate(paths):
        progress("Hashing files", done, len(paths))
        hashes[f"{path.parent.name}/{path.name}" if path.name in hashes else path.name] = sha256_of(path)
    name = files.neurons.parent.name if files.neurons else files.edges.name.partition(".")[0]
    return Connectome(
        wiring, annotations, name or "connectome", replace(source, files=hashes, notes=tuple(notes))
    )


def reopen(source: Source, progress: Progress | None = None) -> Connectome:
    """Loads or generates a connectome again. Its files may have changed since, so compare its digest."""
    if source.format == "synthetic":
        from bitforbit.brain.connectome.synthetic import synthetic

        return synthetic(**source.arguments, progress=progress)
    if source.path is None:
        raise Error("This connectome was built in memory, so no file holds it. Save it, and name the folder.")
    path = _fetched_copy(source, source.path) or source.path
    return _load(path, progress or quiet, source.transmitters, source.reader_version, **source.arguments)


def _fetched_copy(source: Source, path: str) -> Path | None:
    """A fetched connectome may have been refreshed since, or have been in another machine's data folder."""
    dataset = datasets.DATASETS.get(source.file_name or "")
    if not (dataset and source.origin and dataset.files.keys() <= source.origin.files.keys()):
        return None
    try:
        digest = digest_of(source.files[file] for file in native.ARRAYS)
    except (KeyError, ValueError):
        return None
    folders = [Path(path), datasets.data_folder() / dataset.name]
    for folder in [*(datasets.superseded(folder, digest) for folder in folders), *folders]:
        with suppress(Error, KeyError, ValueError):
            files = native.FORMAT.read(folder).files
            if digest_of(files[file].sha256 for file in native.ARRAYS) == digest:
                return folder
    return None if os.path.exists(path) else datasets.fetched(dataset.name)  # noqa: PTH110 (it never raises)


def _existing(path: PathLike) -> Path:
    named = user_path(path, "Name a folder, or pass data frames and matrices to Connectome.from_frames.")
    place = Path(os.path.abspath(native.FORMAT.at(named)))  # noqa: PTH100 (a link keeps its name)
    if place.is_dir() or place.is_file():
        return place
    if place.exists():
        raise Error(f"{path} is not a regular file. Save it to disk first.")
    typed = os.fspath(path).lower()
    close = [name for name in datasets.DATASETS if key(name) == key(typed) or name.startswith(f"{typed}-")]
    if not close and place.parent.is_dir():
        close = nearest(place.name, (entry.name for entry in place.parent.iterdir()), 1)
    raise Error(f"{path} does not exist. " + (f"Did you mean {close[0]}?" if close else "Check the path."))
