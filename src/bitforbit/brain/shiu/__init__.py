"""The interface of Shiu et al.'s Brian2 model (doi:10.1038/s41586-024-07763-9), on our simulator.

The units `second`, `ms`, `us`, `volt`, `mV`, `uV`, `Hz` and `kHz` take the place of Brian2's.
"""

from bitforbit.brain.shiu._run_exp import run_exp
from bitforbit.brain.shiu.params import default_params
from bitforbit.brain.shiu.rates import get_rate
from bitforbit.brain.shiu.results import load_exps
from bitforbit.brain.shiu.units import Hz, kHz, ms, mV, second, us, uV, volt

__all__ = [
    "Hz",
    "default_params",
    "get_rate",
    "kHz",
    "load_exps",
    "mV",
    "ms",
    "run_exp",
    "second",
    "uV",
    "us",
    "volt",
]
