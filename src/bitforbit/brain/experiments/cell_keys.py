"""How an experiment names cells."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

from bitforbit.brain.experiments.validation import is_list
from bitforbit.brain.stimuli import whole_numbers
from bitforbit.core.errors import Error


def is_mixed_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and not all(type(item) is int for item in value)


def _cells(value: Any) -> list[str | np.ndarray]:
    """Group names, selections, files and ids, which stand for all their cells together."""
    if isinstance(value, str | os.PathLike) and os.fsdecode(value).strip():
        return [os.fsdecode(value)]
    if isinstance(value, Mapping | bool | str) or (is_list(value) and not len(value)):
        raise ValueError(
            f'is {value!r:.80}. Give a group\'s name, a selection such as "type=DNa02", ids or a file of ids.'
        )
    if is_mixed_list(value):
        if any(isinstance(item, list | tuple) and any(map(is_list, item)) for item in value):
            raise ValueError("has lists within lists. Give a list that is less deeply nested.")
        return [part for item in value for part in _cells(item)]
    try:
        return [whole_numbers(value, "")]
    except Error as error:
        raise ValueError(str(error).lstrip()) from None


Cells = Annotated[list[str | np.ndarray], PlainValidator(_cells)]
