"""Chooses each cell's transmitter, and so its sign, from the evidence in its annotations.

The choice depends on the annotations alone, so a stored connectome of any age can serve both choices.
"""

import functools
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
_PHOTORECEPTORS = {"subclass": r".*photoreceptor", "type": r"r16|r7|r8|ocellarretinulacell"}
_FAST = ("acetylcholine", "gaba", "glutamate", "histamine")
# Of equal scores the earliest here wins, whatever the order of a file's columns. The first six are Codex's.
_SCORED = (
    *("dopamine", "serotonin", "gaba", "glutamate", "acetylcholine", "octopamine"),
    *("histamine", "tyramine"),
)


def check_choice(choice: object) -> None:
    if choice is not None and not (isinstance(choice, str) and choice in CHOICES):
        raise Error(f'transmitters is {choice!r:.60}. Give "best" or "labelled".')


def signs_of(transmitters: pa.Array) -> np.ndarray:
    indices = pc.index_in(transmitters, pa.array(SIGNS)).fill_null(len(SIGNS))
    return np.array([*SIGNS.values(), 0], np.int8)[indices.to_numpy()]


def has_evidence(annotations: pa.Table) -> bool:
    """Whether any cell was given a transmitter or a sign, be it an unclear one or 0."""
    return any(_text(annotations, name).null_count < len(annotations) for name in ("transmitter", SOURCE))


def marked_as_given(annotations: pa.Table, given: np.ndarray) -> pa.Table:
    """The annotations, saying that these cells' signs were given outright."""
    return _with(annotations, {SOURCE: pc.if_else(given, "sign", _text(annotations, SOURCE))})


def choose(
    annotations: pa.Table, signs: np.ndarray, choice: str, source_format: str
) -> tuple[pa.Table, np.ndarray]:
    """The annotations and signs under `choice`. A cell whose sign was given outright keeps it."""
    current = _text(annotations, "transmitter")
    given = _is_in(_text(annotations, SOURCE), ["sign"]) | (signs != signs_of(current))
    labels = _text(annotations, LABEL) if LABEL in annotations.column_names else current
    evidence = {"labelled": labels}  # the strongest first
    if choice == "best" and source_format not in ("malecns", "shiu"):  # These two have published rules.
        evidence["score"] = _highest_scores(annotations)
        if source_format == "flywire":  # Its classifier knows no histamine.
            evidence = {"photoreceptor": _photoreceptors(annotations), **evidence}
        evidence = {"verified": _verified(annotations, pc.coalesce(*evidence.values())), **evidence}
    chosen = pc.if_else(given, current, pc.coalesce(*evidence.values()))
    sources = pc.coalesce(*(pc.if_else(values.is_valid(), name, None) for name, values in evidence.items()))
    columns = {"transmitter": chosen, SOURCE: pc.if_else(given, "sign", sources)}
    if not chosen.equals(labels):
        columns[LABEL] = labels
    return _with(annotations, columns), np.where(given, signs, signs_of(chosen))


def _text(annotations: pa.Table, name: str) -> pa.Array:
    if name not in annotations.column_names:
        return pa.nulls(len(annotations), pa.string())
    return annotations[name].combine_chunks().cast(pa.string())


def _with(annotations: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    return pa.table(dict(zip(annotations.column_names, annotations.columns, strict=True)) | columns)


def _is_in(values: pa.Array, words: list[str]) -> np.ndarray:
    return np.asarray(pc.is_in(values, pa.array(words, pa.string())))


def scores_of(annotations: pa.Table) -> dict[str, np.ndarray]:
    """The classifier's score of each cell, for each transmitter that has a column of them. A blank is 0."""
    scores = {}
    for name in annotations.column_names:
        if (match := _SCORE.fullmatch(key(name))) and (transmitter := TRANSMITTERS.get(match[1])) in _SCORED:
            values = annotations[name].to_pandas()
            if not pd.api.types.is_numeric_dtype(values):  # Scores stay below 1,000, so a comma is decimal.
                values = pd.to_numeric(values.astype(str).str.replace(",", "."), errors="coerce")
            scores[str(transmitter)] = values.fillna(0).to_numpy(float)
    return scores


def _highest_scores(annotations: pa.Table) -> pa.Array:
    scores = np.zeros((1 + len(_SCORED), len(annotations)))
    for transmitter, values in scores_of(annotations).items():
        scores[1 + _SCORED.index(transmitter)] = values
    return pa.array([None, *_SCORED]).take(scores.argmax(axis=0))


def _photoreceptors(annotations: pa.Table) -> pa.Array:
    """Codex's types and subclasses are of different dates, and each misses some that the other has."""
    found = np.zeros(len(annotations), bool)
    for column, pattern in _PHOTORECEPTORS.items():
        values = _text(annotations, column)
        names = values.drop_null().unique().to_pylist()
        found |= _is_in(values, [name for name in names if re.fullmatch(pattern, key(name))])
    return pc.if_else(found, "histamine", None)


def _verified(annotations: pa.Table, predicted: pa.Array) -> pa.Array:
    verified = pa.nulls(len(annotations), pa.string())
    for name in annotations.column_names:
        if _VERIFIED.fullmatch(key(name)):
            lists = map(str, annotations[name].to_pylist())
            verified = pc.coalesce(
                verified, pa.array(map(_main_transmitter, lists, predicted.to_pylist()), pa.string())
            )
    return verified


@functools.lru_cache(maxsize=4096)
def _main_transmitter(verified: str, predicted: str | None) -> str | None:
    """One of a list such as "sNPF; acetylcholine, gaba-negative": fast ones first, then the predicted."""
    names = [TRANSMITTERS.get(word.strip(" '\"[]")) for word in re.split("[,;/|&+]", verified.casefold())]
    candidates = [name for name in names if name in _FAST] or [name for name in names if name and SIGNS[name]]
    return predicted if predicted in candidates else next(iter(candidates), None)
