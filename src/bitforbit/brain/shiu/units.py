"""Units for scripts that were written for Brian2, and the reading of values in any units."""

import math
import numbers
from typing import Any

import numpy as np

from bitforbit.core.errors import Error, finite_number

_BASE_UNITS = ("m", "kg", "s", "A", "K", "mol", "cd")
_DIMENSIONS = {  # the power of each base unit
    "seconds": (0, 0, 1, 0, 0, 0, 0),
    "hertz": (0, 0, -1, 0, 0, 0, 0),
    "volts": (2, 1, -3, -1, 0, 0, 0),
    "": (0, 0, 0, 0, 0, 0, 0),
}


class Quantity(float):
    """A number in SI units, such as `100 * Hz` or `-52 * mV`.

    Its product with a plain number keeps the unit, so that a wrong unit is noticed. Any other arithmetic
    gives a plain number in SI units.

    Attributes:
        unit: "seconds", "volts" or "hertz".
    """

    unit: str

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Quantity):
            return float(self) * float(other)
        product = float(self) * other
        return _quantity(product, self.unit) if isinstance(product, float) else product

    __rmul__ = __mul__


def _quantity(value: float, unit: str) -> Quantity:
    quantity = Quantity(value)
    quantity.unit = unit
    return quantity


second, ms, us = (_quantity(scale, "seconds") for scale in (1, 1e-3, 1e-6))
volt, mV, uV = (_quantity(scale, "volts") for scale in (1, 1e-3, 1e-6))
Hz, kHz = (_quantity(scale, "hertz") for scale in (1, 1e3))


def in_si(value: Any, name: str, unit: str, implausible: float = math.inf) -> float:
    """One of our quantities, one of Brian2's or a plain number, as a number of seconds, volts or hertz.

    A plain number as large as `implausible` was meant in ms or mV, and is an error.
    """
    dimensions = _DIMENSIONS[value.unit] if isinstance(value, Quantity) else None
    # A Brian2 quantity is an array in SI units that knows its dimensions, so Brian2 need not be imported.
    if hasattr(getattr(value, "dim", None), "get_dimension"):
        dimensions = tuple(map(value.dim.get_dimension, _BASE_UNITS))
    wanted = f"a quantity in {unit}, or a plain number of {unit}" if unit else "a plain number"
    if dimensions not in (None, _DIMENSIONS[unit]):
        shown = f"{value:g} {value.unit}" if isinstance(value, Quantity) else value
        raise Error(f"{name} is {shown}, which has the wrong unit. Give {wanted}.")
    # Other libraries' quantities are arrays too, but not in SI units.
    plain = np.asarray(value)[()] if dimensions or type(value) is np.ndarray else value
    if isinstance(plain, bool) or not isinstance(plain, numbers.Real):
        raise Error(f"{name} is {value!r:.60}. Give one value: {wanted}.")
    number = finite_number(float(plain), name)
    if not dimensions and abs(number) >= implausible:
        small, whole = ("mV", "volt") if unit == "volts" else ("ms", "second")
        raise Error(
            f"{name} is {number:g}, and a plain number means {unit}. For {number:g} {small}, give "
            f"{number / 1000:g} or {number:g} * {small}. If you do mean {unit}, give {number:g} * {whole}."
        )
    return number
