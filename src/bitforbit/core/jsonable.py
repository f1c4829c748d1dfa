"""Converts results to the values that `json.dumps` accepts."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any


def finite_or_none(number: float) -> float | None:
    """Strict JSON has neither NaN nor infinity."""
    return number if math.isfinite(number) else None


def jsonable(value: Any, floats: Callable[[float], Any] = finite_or_none) -> Any:
    """Convert dataclasses, mappings, tuples, paths and NumPy values to dicts, lists and scalars.

    Every float goes through `floats`. A dataclass field with `metadata={"json": False}` is left out.
    """
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if field.metadata.get("json", True))
        value = {name: getattr(value, name) for name in names}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): jsonable(item, floats) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item, floats) for item in value]
    if isinstance(value, float):
        return floats(value)
    return str(value) if isinstance(value, PurePath) else value
