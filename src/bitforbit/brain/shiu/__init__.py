"""The interface of Shiu et al.'s Brian2 model (doi:10.1038/s41586-024-07763-9), on our simulator."""

from bitforbit.brain.shiu._run_exp import run_exp
from bitforbit.brain.shiu.params import default_params
from bitforbit.brain.shiu.results import get_rate, load_exps

__all__ = ["default_params", "get_rate", "load_exps", "run_exp"]
