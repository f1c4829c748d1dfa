"""Rows of a table of edges that must not be added up as one animal's chemical synapses."""

import re
from collections.abc import Collection

import numpy as np

from bitforbit.brain.connectome.io.identities import text
from bitforbit.core.errors import Error
from bitforbit.core.tables import Column, key

# These are patterns on the letters and digits of a column's name or of a value.
KIND = re.compile(r"(syn|synapse|conn|connection|edge|e|link|interaction)?(type|kind)|synclass")
ANIMAL = re.compile(
    r"(dataset|animal|specimen|individual|worm|fly|(em)?series|stage|sex|timepoint)(id|name)?"
)
RECEIVED = "received, since they repeat the sent ones"
LEFT_OUT = {
    "gap junctions": re.compile(r"elec(tric.*)?|gap(junctions?|jn)?|gj|ej"),
    "peptides or contacts": re.compile(r"(neuro)?peptid(e|ergic)|extrasynaptic|contact"),
    RECEIVED: re.compile(r"rp?|receive(joint)?"),  # White et al.'s tables list a synapse from both ends.
}

# neuPrint's regions nest. A name that none of these levels has is that of a primary region.
_LEVELS = [
    re.compile(r"CNS|[Hh]emibrain"),
    re.compile(r"CentralBrain|MB\(\+ACA\).*"),
    re.compile(r"(OL|Optic|MB|CX|LX|VLNP|SNP|INP|VMNP|PENP|VNC)(\([LR]\))?"),
    re.compile(
        r"((g|[ab]'?)[1-5]|NO\d?|GA|R[OU]B|[dlv]ACA)\([LR]\)|FB(l\d|-column\d)|EBr.+|PB\([LR]\d\)|AL-.+"
        r"|.+\(-.+\).*|(ME|LO|LOP)_[LR]_(layer|col)_.+"
    ),
]
_MIN_SYNAPSES, _MIN_COINCIDENCES = 10, 5


def rows_of_kind(column: Column, kind: re.Pattern[str]) -> np.ndarray:
    words = text(column).fill_null("").dictionary_encode()
    matches = [bool(kind.fullmatch(key(word))) for word in words.dictionary.to_pylist()]
    return np.array(matches, bool)[words.indices.to_numpy()]


def check_animals(name: str, column: str, animals: Collection[str]) -> None:
    if len(animals) > 1:
        raise Error(
            f"{name} has {len(animals):,} values of {column}, such as {' and '.join(sorted(animals)[:2])}, "
            "so its rows would add several animals into one. Keep the rows of one, or to pool them, remove "
            "the column."
        )


def check_regions(name: str, regions: Collection[str], sums: np.ndarray, largest: np.ndarray) -> None:
    """`sums` and `largest` are the total and the largest row of each pair that has several rows."""
    levels = {
        next((level for level in _LEVELS if level.fullmatch(region)), None): region
        for region in sorted(regions)
        if region != "NotPrimary"
    }
    # Whatever the regions are called, each whole level repeats the top one's count. Chance seldom does.
    strong = largest >= _MIN_SYNAPSES
    repeated = largest[strong & (sums % largest == 0)]
    if len(levels) > 1:
        evidence = f"such as {', '.join(levels.values())}"
    elif 2 * repeated.size > strong.sum() and np.unique(repeated).size >= _MIN_COINCIDENCES:
        evidence = "for most pairs' rows add up to a multiple of the largest"
    else:
        return
    raise Error(
        f"{name} has regions of several levels of neuPrint's hierarchy, {evidence}, so their sum would count "
        "synapses twice. Use the totals' file, total-connections.csv, or export the primary regions only."
    )
