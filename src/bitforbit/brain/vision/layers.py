"""Layers, by distance from the photoreceptors, and regions, by type."""

import re

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.core.jit import kernel

LAYERS = ("sensory", "first order", "second order", "higher visual", "central brain")
UNREACHABLE = "unreachable"
GROUPS = (*LAYERS, UNREACHABLE)

PREFIXES = {
    "lamina": ("L1", "L2", "L3", "L4", "L5", "C2", "C3", "T1", "Lawf", "Lai"),
    "medulla": ("Mi", "Tm", "Dm", "Pm", "Cm", "Sm"),
    "lobula": ("Li",),
    "lobula plate": ("T4", "T5", "LPi"),
}
REGIONS = (*PREFIXES, "unassigned")


def distances(cns: Connectome, sources: np.ndarray) -> np.ndarray:
    """For each cell, the fewest edges from any of these ids, whatever their signs; -1 if unreachable."""
    distance = np.full(cns.n_neurons, -1, np.int32)
    distance[cns.indices(sources)] = 0
    _breadth_first_search(cns.row_starts, cns.targets, distance, np.empty_like(distance))
    return distance


# SciPy's searches from several sources would copy the graph, with a float64 for each edge.
@kernel
def _breadth_first_search(
    row_starts: np.ndarray, targets: np.ndarray, distance: np.ndarray, queue: np.ndarray
) -> None:
    head = tail = 0
    for cell in range(distance.size):
        if distance[cell] == 0:
            queue[tail] = cell
            tail += 1
    while head < tail < distance.size:
        source = queue[head]
        head += 1
        for edge in range(row_starts[source], row_starts[source + 1]):
            if distance[targets[edge]] < 0:
                distance[targets[edge]] = distance[source] + 1
                queue[tail] = targets[edge]
                tail += 1


def layers_of(distance: np.ndarray, visual: np.ndarray) -> pd.Categorical:
    deep = np.where(visual, GROUPS.index("higher visual"), GROUPS.index("central brain"))
    codes = np.select([distance < 0, distance <= 2], [GROUPS.index(UNREACHABLE), distance], deep)
    return pd.Categorical.from_codes(codes, GROUPS)


def regions_of(types: pd.Series, optic: np.ndarray) -> pd.Categorical:
    """Only optic interneurons have a region."""
    codes, names = pd.factorize(types)
    by_type = np.array([*map(_region, names), REGIONS.index("unassigned")])  # The last is for blanks.
    return pd.Categorical.from_codes(np.where(optic, by_type[codes], -1), REGIONS)


# A prefix that ends in a number matches that whole number: T1 matches T1a, but not T12.
_PATTERNS = [
    re.compile("|".join(prefix + r"(?![0-9])" * prefix[-1].isdigit() for prefix in prefixes))
    for prefixes in PREFIXES.values()
]


def _region(name: str) -> int:
    return next((code for code, pattern in enumerate(_PATTERNS) if pattern.match(name)), len(PREFIXES))
