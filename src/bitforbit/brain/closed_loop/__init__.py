"""A simulation that is stepped from Python, with new input between the calls."""

from bitforbit.brain.closed_loop.checkpoint import Checkpoint
from bitforbit.brain.closed_loop.simulation import Simulation

__all__ = ["Checkpoint", "Simulation"]
