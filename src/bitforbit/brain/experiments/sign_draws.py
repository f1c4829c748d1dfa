"""Draws each predicted transmitter again, by the classifier's confidence in it.

A cell's draw depends only on its id and the draw's number.
"""

import re

import numpy as np
import pandas as pd

from bitforbit.brain.connectome import transmitters
from bitforbit.brain.connectome.annotations import SIGNS
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.core import rng
from bitforbit.core.errors import Error
from bitforbit.core.tables import key

_STREAM = 0x5349_474E_4452_4157  # as the key, so that these draws are unrelated to the stimuli's
_CONFIDENCE = re.compile(r"(predicted|top)?(nt|nttype|(neuro)?transmitter)(conf|confidence|score|prob)")
_NAMES = [name for name, sign in SIGNS.items() if sign]


def drawn(cns: Connectome, number: int) -> np.ndarray:
    """Each cell's transmitter in that draw, or "missing". Draw 0 is the connectome's own."""
    neurons = cns.neurons
    own = neurons["transmitter"].fillna("missing").to_numpy(object)
    if not number:
        return own
    weights = _weights(cns, neurons, own)
    words = (*rng.halves(cns.ids), *(np.full(cns.n_neurons, half) for half in rng.halves(number)))
    uniform = (rng.philox(words, rng.halves(_STREAM))[0] + 0.5) / 2**32
    bounds = np.cumsum(weights, axis=1)  # It adds in order, so every machine gets the same bits.
    picks = (bounds < uniform[:, None] * bounds[:, -1:]).sum(axis=1)
    return np.where(bounds[:, -1] > 0, np.array(_NAMES, object)[picks], own)


def _weights(cns: Connectome, neurons: pd.DataFrame, own: np.ndarray) -> np.ndarray:
    """[cell, transmitter]: in proportion to its chance. A cell that keeps its transmitter has only zeros."""
    is_own = own[:, None] == np.array(_NAMES, object)
    predicted = is_own.any(axis=1) & (cns.signs == is_own @ np.array([SIGNS[name] for name in _NAMES]))
    if transmitters.SOURCE in neurons:
        predicted &= ~neurons[transmitters.SOURCE].isin(["verified", "photoreceptor", "sign"]).to_numpy()
    if "ground_truth" in neurons:  # MaleCNS's name for a verified transmitter
        predicted &= neurons["ground_truth"].isna().to_numpy()

    weights = np.zeros(is_own.shape)
    if len(scores := transmitters.scores_of(cns._annotations)) > 1:
        weights = np.column_stack([scores.get(name, np.zeros(cns.n_neurons)) for name in _NAMES])
    elif column := next((name for name in neurons if _CONFIDENCE.fullmatch(key(name))), None):
        confidence = pd.to_numeric(neurons[column], errors="coerce").to_numpy(float, na_value=np.nan)[:, None]
        if (confidence > 1).any() or (np.isnan(confidence[:, 0]) != neurons[column].isna()).any():
            raise Error(f"The column {column} holds values that are no confidence. Give numbers from 0 to 1.")
        others = np.where(is_own, 0, is_own.sum(axis=0))  # The rest goes by how common each transmitter is.
        rest = (1 - confidence) * others / np.maximum(others.sum(axis=1, keepdims=True), 1)
        weights = np.nan_to_num(np.where(is_own, confidence, rest))
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise Error(f"{cns.name} has a transmitter's score that is negative or infinite. Correct its table.")
    if not weights[predicted].any():
        raise Error(
            f"No cell of {cns.name} has its sign from a predicted transmitter with a confidence, so none can "
            "be drawn. Add a column nt_confidence to its neurons, or a score for each transmitter: "
            "ach_score, gaba_score and so on. Or try each sign of a transmitter with edits.signs."
        )
    return weights * predicted[:, None]
