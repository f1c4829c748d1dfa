"""The annotations that every connectome has, and the spellings that publishers use for their values."""

import re

import numpy as np
import pandas as pd

ANNOTATIONS = ("type", "instance", "superclass", "class", "subclass", "side", "transmitter")

SIGNS = {
    "acetylcholine": 1,
    "dopamine": 1,
    "octopamine": 1,
    "serotonin": 1,
    "tyramine": 1,
    "gaba": -1,
    "glutamate": -1,
    "histamine": -1,
    "nitric oxide": 0,  # A gas: it does not act through the synapses that were counted.
    "unclear": 0,
}

# The keys of the three tables below are case-folded.
TRANSMITTERS = {
    **{name: name for name in SIGNS},
    **dict.fromkeys(["ach", "cholinergic"], "acetylcholine"),
    **dict.fromkeys(["da", "dop", "dopaminergic"], "dopamine"),
    **dict.fromkeys(["oct", "oa", "octopaminergic"], "octopamine"),
    **dict.fromkeys(["ser", "5ht", "5-ht", "serotonergic"], "serotonin"),
    **dict.fromkeys(["tyr", "tyraminergic"], "tyramine"),
    "gabaergic": "gaba",
    **dict.fromkeys(["glut", "glu", "glutamatergic"], "glutamate"),
    **dict.fromkeys(["hist", "his", "histaminergic"], "histamine"),
    **dict.fromkeys(["no", "nitric_oxide", "nitric-oxide", "nitricoxide"], "nitric oxide"),
    **dict.fromkeys(["unknown", "unk", "neither"], "unclear"),
}

SIDES = {
    **dict.fromkeys(["l", "left", "lhs"], "L"),
    **dict.fromkeys(["r", "right", "rhs"], "R"),
    **dict.fromkeys(["m", "mid", "middle", "midline", "c", "center", "centre"], "M"),
}

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "none", "null"}

# MaleCNS has descending_neuron and vnc_motor, FlyWire and BANC descending and motor, MANC "descending neuron"
# and "motor neuron", and the larval brain DN-VNC.
_DESCENDING = re.compile(r"descending( ?neurons?)?|dns?( vnc| sez)?")
_MOTOR = re.compile(r"((?!pre )\w+ )*(motor( ?neurons?)?|motoneurons?|mns?)")


def are_fafb(ids: np.ndarray) -> bool:
    """Whether these are root ids of FlyWire's brain."""
    return bool((ids // 10**9 == 720_575_940).all())


def are_banc(ids: np.ndarray) -> bool:
    """Whether these are root ids of BANC, which Codex has exported in FlyWire's layout."""
    return bool((ids // 10**9 == 720_575_941).any())


def descending_cells(neurons: pd.DataFrame) -> np.ndarray | None:
    """A bool for each row of `Connectome.neurons`: whether it is a descending neuron. None if unknown."""
    return _cells_of_class(neurons, _DESCENDING)


def motor_cells(neurons: pd.DataFrame) -> np.ndarray | None:
    """A bool for each row of `Connectome.neurons`: whether it is a motor neuron. None if unknown."""
    return _cells_of_class(neurons, _MOTOR)


def _cells_of_class(neurons: pd.DataFrame, spelling: re.Pattern[str]) -> np.ndarray | None:
    has_superclass = neurons["superclass"].notna()
    codes, labels = pd.factorize(neurons["superclass"].where(has_superclass, neurons["class"]))
    words = [re.sub(r"[\W_]+", " ", str(label)).casefold() for label in labels]
    # MANC keeps these labels in `class`. Other publishers' classes say nothing on the matter.
    if not has_superclass.any() and not any(_DESCENDING.fullmatch(w) or _MOTOR.fullmatch(w) for w in words):
        return None
    return np.isin(codes, [code for code, word in enumerate(words) if spelling.fullmatch(word)])
