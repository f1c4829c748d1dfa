"""One long element-wise formula: the density of seawater, by the international equation of state of 1980."""

import numpy as np
from numpy import ndarray

__all__ = ["density", "inputs"]


def polynomial(x: ndarray, *coefficients: float) -> ndarray:
    """Evaluate by Horner's rule. The constant term comes first."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def density(salinity: ndarray, celsius: ndarray, bar: ndarray) -> ndarray:
    """The density of seawater, element by element.

    Args:
        salinity: Practical salinity, from 0 to 42.
        celsius: Temperature in degrees Celsius.
        bar: Pressure in bar, which is zero at the surface.

    Returns:
        Density in kg/m^3.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.studies.fuse.programs import seawater
        >>> seawater.density(np.array([35.0]), np.array([5.0]), np.array([0.0])).round(3)
        array([1027.675])
    """
    s, t, s_and_a_half = salinity, celsius, salinity * np.sqrt(salinity)
    at_surface = (
        polynomial(t, 999.842594, 6.793952e-2, -9.095290e-3, 1.001685e-4, -1.120083e-6, 6.536332e-9)
        + s * polynomial(t, 0.824493, -4.0899e-3, 7.6438e-5, -8.2467e-7, 5.3875e-9)
        + s_and_a_half * polynomial(t, -5.72466e-3, 1.0227e-4, -1.6546e-6)
        + 4.8314e-4 * s**2
    )
    constant = (
        polynomial(t, 19652.21, 148.4206, -2.327105, 1.360477e-2, -5.155288e-5)
        + s * polynomial(t, 54.6746, -0.603459, 1.09987e-2, -6.1670e-5)
        + s_and_a_half * polynomial(t, 7.944e-2, 1.6483e-2, -5.3009e-4)
    )
    linear = (
        polynomial(t, 3.239908, 1.43713e-3, 1.16092e-4, -5.77905e-7)
        + s * polynomial(t, 2.2838e-3, -1.0981e-5, -1.6078e-6)
        + 1.91075e-4 * s_and_a_half
    )
    quadratic = polynomial(t, 8.50935e-5, -6.12293e-6, 5.2787e-8)
    quadratic += s * polynomial(t, -9.9348e-7, 2.0816e-8, 9.1697e-10)
    bulk_modulus = constant + linear * bar + quadratic * bar**2
    return at_surface / (1 - bar / bulk_modulus)


def inputs(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[ndarray, ndarray, ndarray]:
    """Draw synthetic arguments for `density`, uniform over the range of the formula.

    Args:
        rng: The source of random numbers.
        shape: The shape of each array.

    Returns:
        Salinity, temperature and pressure, in float64.

    Examples:
        >>> import numpy as np
        >>> from bitforbit.studies.fuse.programs import seawater
        >>> seawater.density(*seawater.inputs(np.random.default_rng(0), (5,))).shape
        (5,)
    """
    return rng.uniform(0, 42, shape), rng.uniform(-2, 40, shape), rng.uniform(0, 1000, shape)
