"""Works out which files of a folder make one connectome. Where two could, it asks."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bitforbit.brain.connectome.io import headers, matrices
from bitforbit.core.errors import Error
from bitforbit.core.tables import Table, key

MAX_UNNAMED_TABLES = 20
_ENDING = re.compile(r"\.(csv|tsv|tab|txt|parquet|pq|feather|arrow|npz)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)

# What each kind of file is called, as a pattern on its name's letters and digits.
_ANNOTATIONS = "bodyannotations.*"
_TRANSMITTERS = "bodyneurotransmitters.*"
_COMPLETENESS = ".*completeness.*"
_NEURONS = f"{_ANNOTATIONS}|{_COMPLETENESS}|(traced)?neurons[0-9]*|nodes|cells"
_TOTAL, _BY_REGION = (
    "(traced)?totalconnections|tracedconnections",
    "(traced)?roiconnections|.*connectionsperroi",
)
_EDGES = f"connectomeweights.*|.*connectivity.*|{_TOTAL}|(traced)?roiconnections|connections.*|edges.*"
_FURTHER = (
    "classification[0-9]*",
    "consolidatedcelltypes[0-9]*",
    "(neuro)?transmitters",
    "manc.*neuronproperties",
)

_EXPECTED = (
    "A connectome is a folder of a publisher's tables, one with neurons.csv (id, transmitter) and edges.csv "
    "(pre, post, weight), an edge list, an adjacency matrix, or a folder that `bitforbit brain import` wrote."
)


class Files(NamedTuple):
    neurons: Path | None  # None for edges that stand alone
    edges: Path
    further: list[Path]  # more columns for the neurons


def find(path: Path, edge_file: Path | None) -> Files:
    """`path` is a folder, or one of its files, which is then preferred to others of its kind."""
    if path == edge_file:
        return Files(None, path, [])
    folder = path if path.is_dir() else path.parent
    # Names that start so are what systems and spreadsheets leave beside a file.
    tables = sorted(
        file for file in folder.iterdir() if _ENDING.search(file.name) and file.name[0] not in ".~"
    )
    neuron_file = None
    if not path.is_dir():
        if edge_file or _role(path) in ("neurons", "ids"):
            neuron_file = path
        else:
            edge_file = path
    if not neuron_file:
        # A folder may list the cells of two releases, yet hold the edges of only one.
        partners = [edge_file] if edge_file else _named(tables, _EDGES)
        # Bare ids are more often cells to stimulate, unless another table annotates them.
        roles = ["neurons", "ids"] if _named(tables, "|".join(_FURTHER)) else ["neurons"]
        candidates = _candidates([file for file in tables if file != edge_file], _NEURONS, roles)
        if edge_file and len(candidates) > 1 and not _named(candidates, _NEURONS):
            candidates = []  # A supplement has many tables about cells, and none of them is the list.
        if candidates := _of_release(candidates, partners[0] if len(partners) == 1 else None):
            neuron_file = _one(candidates, "neurons", folder)
    if not edge_file:
        candidates = _of_release(_candidates(tables, _EDGES, ["edges"]), neuron_file)
        if _named(candidates, _TOTAL):
            candidates = [file for file in candidates if not _is(file, _BY_REGION)]
        edge_file = _one(candidates, "edges" if neuron_file or candidates else "neurons or edges", folder)
    if is_malecns(neuron_file):
        further = [_one(_named(tables, _TRANSMITTERS), "transmitters (body-neurotransmitters-*)", folder)]
    else:
        further = [_one(files, "annotations", folder) for name in _FURTHER if (files := _named(tables, name))]
    return Files(neuron_file, edge_file, [file for file in further if file != neuron_file])


def is_malecns(neuron_file: Path | None) -> bool:
    return neuron_file is not None and _is(neuron_file, _ANNOTATIONS)


def _stem(path: Path) -> str:
    return key(_ENDING.sub("", path.name))


def _is(path: Path, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, _stem(path)))


def _named(tables: list[Path], pattern: str) -> list[Path]:
    return [file for file in tables if _is(file, pattern)]


def _role(path: Path) -> str:
    """Whether a table holds neurons, edges or bare ids, by its name or else by its columns."""
    if _is(path, _NEURONS):
        return "neurons"
    if (
        _is(path, _EDGES)
        or not isinstance(table := matrices.open_edges(path), Table)
        or headers.lists_edges(table)
    ):
        return "edges"
    if not _is(path, "|".join([_TRANSMITTERS, *_FURTHER])) and headers.id_columns(table):
        return "neurons" if headers.has_annotations(table) else "ids"
    raise Error(
        f"{path} is not a connectome's main table of neurons or of edges. Name its folder. {_EXPECTED}"
    )


def _candidates(tables: list[Path], pattern: str, roles: list[str]) -> list[Path]:
    candidates = _named(tables, pattern)
    if not candidates and len(tables) <= MAX_UNNAMED_TABLES:
        for file in tables:
            with suppress(Error):
                candidates += [file] if _role(file) in roles else []
    return candidates


def _of_release(candidates: list[Path], partner: Path | None) -> list[Path]:
    """Shiu's two files of one release have one name, but for a word."""

    def release(path: Path) -> str:
        return re.sub("completeness|connectivity", "*", _stem(path))

    if partner is None or "*" not in release(partner):
        return candidates
    return [file for file in candidates if release(file) == release(partner)] or candidates


def _one(candidates: list[Path], role: str, folder: Path) -> Path:
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise Error(f"{folder} has no table of {role}. {_EXPECTED}")
    names = ", ".join(file.name for file in candidates[:10])
    if role not in ("neurons", "edges"):
        raise Error(f"{folder} has several tables of {role}: {names}. Move all but one away.")
    several = "releases" if candidates == _named(candidates, _COMPLETENESS) else f"tables of {role}"
    raise Error(
        f"{folder} holds several {several}: {names}. Choose one by naming its file instead of the folder, as "
        f"in {candidates[-1]}. To choose both tables, name the neurons' file and add --edges FILE (edges= in "
        "Python); for edges alone, name their file both times."
    )
