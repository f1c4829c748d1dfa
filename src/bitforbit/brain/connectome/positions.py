"""Finds where the cells are, among the columns that publishers use for it."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bitforbit.brain.connectome.annotations import are_fafb
from bitforbit.brain.connectome.connectome import Connectome
from bitforbit.core.errors import Error
from bitforbit.core.tables import key

# Each is one column of points, or the start of three that end in x, y and z. Somata come first.
_NAMES = ("soma", "somalocation", "somaposition", "ptposition", "position", "pos", "")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_FAFB_VOXEL_UM, _FAFB_SECTIONS = (0.004, 0.004, 0.04), 7_100
_MALECNS_VOXEL_UM = 0.008


class Positions(NamedTuple):
    points: np.ndarray  # [cell, axis]; NaN for a cell without a position
    in_um: bool  # Otherwise the unit is unknown.


def release_of(cns: Connectome) -> str | None:
    """Which published volume the ids belong to. An edited connectome keeps its origin in its name."""
    origin = cns.source.origin or cns.source
    text = " ".join([cns.name, *origin.files])
    if are_fafb(cns.ids):
        return "flywire-630" if re.search(r"(?<![\d,])630(?!\d| cells)", text) else "flywire-783"
    is_malecns = origin.format == "malecns" or (origin.format == "derived" and "malecns" in key(text))
    return "malecns" if is_malecns else None


def has_positions(cns: Connectome) -> bool:
    try:
        return _points(cns._frame) is not None
    except Error:  # A column of that name holds something else.
        return False


def positions_of(cns: Connectome) -> Positions:
    points = _points(cns._frame)
    if points is None:
        raise Error(
            f"{cns.name} has no soma positions. Add the columns soma_x, soma_y and soma_z, or somaLocation, "
            "with connectome.annotate(table), and simulate that connectome."
        )
    release, (widest, _, deepest) = release_of(cns), np.nanmax(points, axis=0)
    if release == "malecns" and widest > 10_000:
        return Positions(points * _MALECNS_VOXEL_UM, True)
    if release and widest > 10_000:  # FlyWire's tables are in voxels, which are no cubes, or in nm.
        return Positions(points * (_FAFB_VOXEL_UM if deepest < _FAFB_SECTIONS else 0.001), True)
    return Positions(points, False)


def _points(neurons: pd.DataFrame) -> np.ndarray | None:
    columns = {key(name): name for name in neurons.columns}
    for name in _NAMES:
        if all(name + axis in columns for axis in "xyz"):
            points = np.stack([_coordinates(neurons[columns[name + axis]]) for axis in "xyz"], axis=1)
        elif name in columns and not pd.api.types.is_numeric_dtype(values := neurons[columns[name]]):
            points = np.array([_point(value) for value in values.tolist()], np.float64)
        else:
            continue
        points[~np.isfinite(points).all(axis=1) | ~points.any(axis=1)] = np.nan  # Tables put 0 for none.
        if not np.isnan(points).all():
            return points
    return None


def _coordinates(values: pd.Series) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(values):
        numbers = pd.to_numeric(values.astype("string").str.replace(",", "."), errors="coerce")
        if (
            wrong := numbers.isna() & ~values.astype("string").fillna("na").str.lower().isin(["na", "nan"])
        ).any():
            raise Error(f"The column {values.name} holds {values[wrong].iloc[0]!r:.60}. Give numbers.")
        values = numbers
    return values.to_numpy(np.float64, na_value=np.nan)


def _point(value: Any) -> Any:
    """Three numbers from a list, from text such as "[1 2 3]", or from neuPrint's record of a point."""
    if isinstance(value, dict):
        value = value.get("coordinates", [value.get(axis) for axis in "xyz"])
    elif isinstance(value, str):
        value = re.findall(_NUMBER, re.sub(r"srid\W*\d+|int64", "", value))
    return value if np.shape(value) == (3,) else (np.nan,) * 3
