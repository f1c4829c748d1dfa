"""The settings of a draw, and their checks. Those of numbers must stay traceable by `torch.compile`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bitforbit.core.errors import Error
from bitforbit.softmax import validation
from bitforbit.softmax.sampling.arithmetic import MAX_WIDTH


class Setting(NamedTuple):
    name: str
    whole: bool
    default: float | None
    is_valid: Callable[[Any], Any]  # of a number or an array
    wanted: str

    def wrong(self, value: Any) -> Error:
        return Error(f"{self.name} is {value!r:.80}. Give {self.wanted}, or an array with one for each row.")

    def number(self, value: Any) -> Any:
        """The number that a kernel takes."""
        if value is None and self.default is not None:
            return self.default
        if isinstance(value, np.generic):
            value = value.item()
        is_number = isinstance(value, int if self.whole else (int, float)) and not isinstance(value, bool)
        if not is_number or not self.is_valid(value):
            raise self.wrong(value)
        return (value + 2**63) % 2**64 - 2**63 if self.whole else float(value)


def _has_64_bits(value: Any) -> Any:
    return (value >= -(2**63)) & (value < 2**64)


def _is_fraction(value: Any) -> Any:
    return (value >= 0) & (value <= 1)


# In the order of the kernels' arguments.
SETTINGS = (
    Setting("seed", True, None, _has_64_bits, "a whole number of up to 64 bits"),
    Setting("position", True, 0, _has_64_bits, "a whole number of up to 64 bits"),
    Setting(
        "temperature",
        False,
        1.0,
        lambda value: (value == 0) | validation.is_temperature(value),
        "0 for the largest logit, a number from 2**-100 to 2**100",
    ),
    Setting("top_k", True, 0, lambda value: (value >= 0) & (value < 2**63), "0 for no limit, a count"),
    Setting("top_p", False, 1.0, _is_fraction, "a number from 0 to 1"),
    Setting("min_p", False, 0.0, _is_fraction, "a number from 0 to 1"),
)


def check_width(width: int) -> None:
    if not 0 < width <= MAX_WIDTH:
        raise Error(f"Rows of x have {width} elements. To sample, give rows of 1 to {MAX_WIDTH:,}.")


def check_own_draws(tokens: Any, seed: Any, position: Any, temperature: Any) -> None:
    """Rows that shared a random number would draw alike. Arrays may repeat one, since they say so."""
    pairs, rows = _count(seed) * _count(position), _count(tokens)
    if pairs < rows and not (isinstance(temperature, int | float) and temperature == 0):
        raise Error(
            f"seed and position give random numbers for {pairs} of {rows} rows, so rows would draw alike. "
            "Give each sequence its own seed, and each of its tokens its own position."
        )


def _count(values: Any) -> int:
    if isinstance(values, list | tuple):
        return len(values) and len(values) * _count(values[0])
    return 1 if values is None or isinstance(values, int) else math.prod(values.shape)
