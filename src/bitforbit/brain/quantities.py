"""Keeps quantities with units, and masked values, from being read as plain numbers."""

from typing import Any

import numpy as np

from bitforbit.core.errors import Error

_IN_SI = "brian2", "bitforbit"


def check_plain(given: Any, name: str, *, is_rate: bool = False) -> None:
    """NumPy drops a unit without a word, so Brian2's `12 * mV` would be 0.012 mV.

    Brian2, quantities, Pint, Astropy and `brain.shiu` all call their class Quantity. Brian2's and ours hold
    SI units, so their rates are right as they are.
    """
    if isinstance(given, np.ma.MaskedArray) and given.mask.any():
        raise Error(f"{name} has masked values, and the mask would be dropped. Give its .filled(0).")
    first = given[0] if isinstance(given, list | tuple) and given else given
    for cls in type(first).__mro__:
        if cls.__name__ == "Quantity" and not (is_rate and cls.__module__.startswith(_IN_SI)):
            raise Error(
                f"{name} has a unit, which would be dropped. Give plain numbers in the unit that its name "
                "says, as with x / ms or x / mV."
            )
