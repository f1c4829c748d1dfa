"""Works out which files of a folder make one connectome. Where two could, it asks."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bitforbit.brain.connectome.io import edges
from bitforbit.brain.connectome.io import neurons as cells
from bitforbit.brain.connectome.io.opening import open_table
from bitforbit.brain.connectome.io.table import key
from bitforbit.core.errors import Error

MAX_UNNAMED_TABLES = 20
_ENDING = re.compile(r"\.(csv|tsv|tab|txt|parquet|pq|feather|arrow)(\.(gz|bz2|xz))?$", re.IGNORECASE)

# What each kind of file is called, as a pattern on its name's letters and digits.
_ANNOTATIONS = "bodyannotations.*"
_TRANSMITTERS = "bodyneurotransmitters.*"
_COMPLETENESS = ".*completeness.*"
_NEURONS = f"{_ANNOTATIONS}|{_COMPLETENESS}|(traced)?neurons[0-9]*|nodes|cells"
_TOTAL, _BY_REGION = "(traced)?totalconnections", "(traced)?roiconnections"
_EDGES = f"connectomeweights.*|.*connectivity.*|{_TOTAL}|{_BY_REGION}|connections.*|edges.*"
_FURTHER = ("classification[0-9]*", "consolidatedcelltypes[0-9]*", "(neuro)?transmitters")

_EXPECTED = (
    "A connectome is a folder of MaleCNS, FlyWire Codex, neuPrint or Shiu files, one with neurons.csv (id, "
    "transmitter) and edges.csv (pre, post, weight), or one that `bitforbit brain import` wrote."
)


class Files(NamedTuple):
    neurons: Path
    edges: Path
    further: list[Path]  # more columns for the neurons


def find(path: Path, edge_file: Path | None) -> Files:
    """`path` is a folder, or one of its files, which is then preferred to any rival."""
    folder = path if path.is_dir() else path.parent
    # Names that start so are what systems and spreadsheets leave beside a file.
    tables = sorted(
        each for each in folder.iterdir() if _ENDING.search(each.name) and each.name[0] not in ".~"
    )
    neuron_file = None
    if not path.is_dir():
        if edge_file or _role(path) == "neurons":
            neuron_file = path
        else:
            edge_file = path
    if not neuron_file:
        # A folder may list the cells of two releases, yet hold the edges of only one.
        partners = [edge_file] if edge_file else _named(tables, _EDGES)
        partner = partners[0] if len(partners) == 1 else None
        neuron_file = _one(_of_release(_candidates(tables, "neurons"), partner), "neurons", folder)
    if not edge_file:
        found = _of_release(_candidates(tables, "edges"), neuron_file)
        if _named(found, _TOTAL):
            found = [each for each in found if not _is(each, _BY_REGION)]
        edge_file = _one(found, "edges", folder)
    if is_malecns(neuron_file):
        further = [_one(_named(tables, _TRANSMITTERS), "transmitters (body-neurotransmitters-*)", folder)]
    else:
        further = [_one(found, "annotations", folder) for name in _FURTHER if (found := _named(tables, name))]
    return Files(neuron_file, edge_file, [each for each in further if each != neuron_file])


def is_malecns(neuron_file: Path) -> bool:
    return _is(neuron_file, _ANNOTATIONS)


def _stem(path: Path) -> str:
    return key(_ENDING.sub("", path.name))


def _is(path: Path, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, _stem(path)))


def _named(tables: list[Path], pattern: str) -> list[Path]:
    return [each for each in tables if _is(each, pattern)]


def _role(path: Path) -> str:
    """What a table holds, by its name or else by its columns."""
    if _is(path, _NEURONS):
        return "neurons"
    if _is(path, _EDGES):
        return "edges"
    table = open_table(path)
    if table.find(edges.PRE) is not None and table.find(edges.POST) is not None:
        return "edges"
    if not _is(path, "|".join([_TRANSMITTERS, *_FURTHER])) and table.find(cells.ID) is not None:
        return "neurons"
    raise Error(
        f"{path} is not a connectome's main table of neurons or of edges. Name its folder. {_EXPECTED}"
    )


def _candidates(tables: list[Path], role: str) -> list[Path]:
    found = _named(tables, _NEURONS if role == "neurons" else _EDGES)
    if not found and len(tables) <= MAX_UNNAMED_TABLES:
        for each in tables:
            with suppress(Error):
                found += [each] if _role(each) == role else []
    return found


def _of_release(found: list[Path], partner: Path | None) -> list[Path]:
    """Shiu's two files of one release have one name, but for a word."""

    def release(path: Path) -> str:
        return re.sub("completeness|connectivity", "*", _stem(path))

    if partner is None or "*" not in release(partner):
        return found
    return [each for each in found if release(each) == release(partner)] or found


def _one(found: list[Path], role: str, folder: Path) -> Path:
    if len(found) == 1:
        return found[0]
    if not found:
        raise Error(f"{folder} has no table of {role}. {_EXPECTED}")
    names = ", ".join(each.name for each in found[:10])
    if role not in ("neurons", "edges"):
        raise Error(f"{folder} has several tables of {role}: {names}. Move all but one away.")
    several = "releases" if found == _named(found, _COMPLETENESS) else f"tables of {role}"
    raise Error(
        f"{folder} holds several {several}: {names}. Choose one by naming its file instead of the folder, as "
        f"in {found[-1]}. To choose both tables, name the neurons' file and add --edges FILE (edges= in "
        "Python)."
    )
