"""Chooses each cell's transmitter, and so its sign, from the evidence in its annotations.

The choice depends on the annotations alone, so a stored connectome of any age can serve both choices.
"""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bitforbit.brain.connectome.annotations import SIGNS, TRANSMITTERS
from bitforbit.core.errors import Error
from bitforbit.core.tables import key

CHOICES = ("best", "labelled")
SOURCE = "transmitter_source"  # verified, photoreceptor, labelled, score, or sign if a sign was given
LABEL = "labelled_transmitter"  # the publisher's column, kept where "best" departs from it

_VERIFIED = re.compile(r"(known|verified)(nt|nttype|(neuro)?transmitter)|(nt|(neuro)?transmitter)verified")
_SCORE = re.compile(r"(?:nt)?(\w+?)(?:avg|score|prob|probability)")
_FAST = ("acetylcholine", "gaba", "glutamate", "histamine")
# Of equal scores the earliest here wins, whatever the order of a file's columns. The first six are Codex's.
_SCORED = (
    "dopamine",
    "serotonin",
    "gaba",
    "glutamate",
    "acetylcholine",
    "octopamine",
    "histamine",
    "tyramine",
)


def check_choice(choice: object) -> None:
    if choice is not None and not (isinstance(choice, str) and choice in CHOICES):
        raise Error(f'transmitters is {choice!r:.60}. Give "best" or "labelled".')


def signs_of(transmitters: pd.Series) -> np.ndarray:
    return transmitters.map(SIGNS).astype(float).fillna(0).to_numpy(np.int8, copy=True)


def has_evidence(annotations: pa.Table) -> bool:
    """Whether any cell was given a transmitter or a sign, be it an unclear one or 0."""
    names = {"transmitter", SOURCE}.intersection(annotations.column_names)
    return any(annotations[name].null_count < annotations.num_rows for name in names)


def marked_as_given(annotations: pa.Table, given: np.ndarray) -> pa.Table:
    """The annotations, saying that these cells' signs were given outright."""
    if SOURCE not in annotations.column_names:
        annotations = annotations.append_column(SOURCE, pa.nulls(given.size, pa.string()))
    sources = pc.if_else(given, "sign", annotations[SOURCE])
    return annotations.set_column(annotations.column_names.index(SOURCE), SOURCE, sources)


def choose(
    annotations: pa.Table, signs: np.ndarray, choice: str, source_format: str
) -> tuple[pa.Table, np.ndarray]:
    """The annotations and signs under `choice`. A cell whose sign was given outright keeps it."""
    current = _text(annotations, "transmitter")
    given = (_text(annotations, SOURCE) == "sign").to_numpy() | (signs != signs_of(current))
    labels = _text(annotations, LABEL) if LABEL in annotations.column_names else current
    chosen, sources = labels.copy(), pd.Series(np.where(labels.notna(), "labelled", None), dtype=object)

    def adopt(candidates: pd.Series, source: str) -> None:
        known = candidates.notna()
        chosen[known], sources[known] = candidates[known], source

    if choice == "best" and source_format not in ("malecns", "shiu"):  # These two have published rules.
        adopt(_highest_scores(annotations).where(labels.isna()), "score")
        if source_format == "flywire":  # Its classifier knows no histamine.
            adopt(_photoreceptors(annotations), "photoreceptor")
        adopt(_verified(annotations, chosen), "verified")
    chosen[given], sources[given] = current[given], "sign"

    columns = dict(zip(annotations.column_names, annotations.columns, strict=True))
    columns |= {"transmitter": _arrow(chosen), SOURCE: _arrow(sources)}
    if not chosen.fillna("").equals(labels.fillna("")):
        columns[LABEL] = _arrow(labels)
    return pa.table(columns), np.where(given, signs, signs_of(chosen))


def _text(annotations: pa.Table, name: str) -> pd.Series:
    if name not in annotations.column_names:
        return pd.Series([None] * annotations.num_rows, dtype=object)
    return pd.Series(annotations[name].to_numpy(), dtype=object)


def _arrow(values: pd.Series) -> pa.Array:
    return pa.array(values, pa.string(), from_pandas=True)


def _highest_scores(annotations: pa.Table) -> pd.Series:
    scores = np.zeros((1 + len(_SCORED), annotations.num_rows))
    for name in annotations.column_names:
        if (match := _SCORE.fullmatch(key(name))) and (transmitter := TRANSMITTERS.get(match[1])) in _SCORED:
            values = annotations[name].to_pandas()
            if not pd.api.types.is_numeric_dtype(values):  # Scores stay below 1,000, so a comma is decimal.
                values = pd.to_numeric(values.astype(str).str.replace(",", "."), errors="coerce")
            scores[1 + _SCORED.index(transmitter)] = values.fillna(0)
    return pd.Series(np.array([None, *_SCORED])[scores.argmax(axis=0)], dtype=object)


def _photoreceptors(annotations: pa.Table) -> pd.Series:
    subclasses = _text(annotations, "subclass")
    spellings = [name for name in subclasses.dropna().unique() if key(name).endswith("photoreceptor")]
    return subclasses.map(dict.fromkeys(spellings, "histamine")).astype(object)


def _verified(annotations: pa.Table, predicted: pd.Series) -> pd.Series:
    verified = pd.Series([None] * annotations.num_rows, dtype=object)
    for name in annotations.column_names:
        if _VERIFIED.fullmatch(key(name)):
            lists = _text(annotations, name).dropna()
            verified[lists.index] = list(map(_main_transmitter, lists, predicted[lists.index]))
    return verified


def _main_transmitter(verified: object, predicted: object) -> object:
    """One of a list such as "sNPF; acetylcholine, gaba-negative": fast ones first, then the predicted."""
    names = [
        TRANSMITTERS.get(word.strip(" '\"[]")) for word in re.split("[,;/|&+]", str(verified).casefold())
    ]
    candidates = [name for name in names if name in _FAST] or [name for name in names if name and SIGNS[name]]
    return predicted if predicted in candidates else next(iter(candidates), None)
