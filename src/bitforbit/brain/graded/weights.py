"""Reads the weights among graded cells: a number, an array over the edges, or a table by pair of types."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.io import headers
from bitforbit.brain.connectome.io.arguments import as_table
from bitforbit.core import numbers
from bitforbit.core.errors import Error, finite_number
from bitforbit.core.tables import Column, Table

MAX_WEIGHT = 1e6
KINDS = "weight", "strength", "total"
_SOURCE, _TARGET = ("source_type", "pre_type", *headers.PRE), ("target_type", "post_type", *headers.POST)


class PairTable(NamedTuple):
    values: dict[tuple[str, str], float]
    kind: str  # one of KINDS


def texts(column: Column) -> list[str]:
    values = ["" if value is None else str(value).strip() for value in column.values.to_pylist()]
    if "" in values:
        raise column.error(values.index(""), ". Fill it in, or remove the row.")
    return values


def weights_of(given: Any) -> float | PairTable | np.ndarray:
    """A private, checked copy of what a user gave."""
    found: float | PairTable | np.ndarray
    if isinstance(given, PairTable):
        found, values = given, np.array(list(given.values.values()))
    elif isinstance(given, Mapping) and all(isinstance(key, tuple) and len(key) == 2 for key in given):
        pairs = {(str(a), str(b)): finite_number(x, f"weights[{a!r}, {b!r}]") for (a, b), x in given.items()}
        return weights_of(PairTable(pairs, "weight"))
    elif isinstance(given, str | os.PathLike | Mapping | pd.DataFrame) or hasattr(given, "schema"):
        return weights_of(_read(as_table(given, "the weights")))
    else:
        try:
            values = np.asarray(given)
        except (TypeError, ValueError):
            values = np.array(None)
        if values.ndim > 1 or values.dtype.kind not in "iuf":
            raise Error(
                f"weights holds {values.dtype} values of shape {values.shape}. Give one number, one for each "
                "edge among the graded cells, or a table by pair of types."
            )
        with np.errstate(over="ignore"):
            found = values.astype(np.float32) if values.ndim else float(values)
    if not (possible := abs(values) <= MAX_WEIGHT).all():
        raise Error(f"weights holds {values[~possible].flat[0]}. Give finite values within ±{MAX_WEIGHT:g}.")
    return found


def _read(table: Table) -> PairTable:
    kinds = [kind for kind in KINDS if table.find([kind]) is not None]
    if len(kinds) != 1:
        raise Error(
            f"{table.name} has {' and '.join(kinds) or 'none of the columns weight, strength and total'}. "
            "Give one: weight is signed and for each synapse, strength takes its source's sign, and total is "
            "what a cell gets from all cells of the source's type."
        )
    wanted = [table.need(("source", *_SOURCE)), table.need(("target", *_TARGET)), table.need(kinds)]
    sign = table.find(["sign"])
    sources, targets, amounts, *signs = table.whole(wanted + ([] if sign is None else [sign]))
    values, kind = numbers.reals(amounts), kinds[0]
    if signs:
        if (wrong := ~np.isin(factors := numbers.integers(signs[0]), (-1, 0, 1))).any():
            raise signs[0].error(int(wrong.argmax()), ". Give 1, -1 or 0.")
        if (wrong := values < 0).any():
            raise amounts.error(int(wrong.argmax()), ", and the table also has signs. Keep only one of them.")
        values, kind = values * factors, "weight" if kind == "strength" else kind
    pairs = list(zip(texts(sources), texts(targets), strict=True))
    if (repeated := pd.Index(pairs).duplicated()).any():
        row = int(repeated.argmax())
        raise sources.error(row, f", and its pair with {pairs[row][1]!r} came before. Keep one row a pair.")
    return PairTable(dict(zip(pairs, values.tolist(), strict=True)), kind)
