"""Elementary functions of float32 and float64 expressions, with the same bits on every target.

Each is within 1 ULP of the true value in float64 and 2 ULP in float32, and has C99's special cases.
Results depend on every operation here and on its order, so golden digests pin them all.
"""

from bitforbit.core.lanes.functions.error_function import erf, erfc
from bitforbit.core.lanes.functions.exponentials import exp, exp2, expm1, sigmoid
from bitforbit.core.lanes.functions.hyperbolic import arccosh, arcsinh, arctanh, cosh, sinh, tanh
from bitforbit.core.lanes.functions.inverse_trig import arccos, arcsin, arctan, arctan2
from bitforbit.core.lanes.functions.logarithms import log, log1p, log2, log10, logaddexp
from bitforbit.core.lanes.functions.powers import cbrt, hypot, power
from bitforbit.core.lanes.functions.trig import cos, sin, tan

__all__ = [
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "cbrt",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "power",
    "sigmoid",
    "sin",
    "sinh",
    "tan",
    "tanh",
]
