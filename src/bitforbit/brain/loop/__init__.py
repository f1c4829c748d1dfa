"""A simulation that is stepped from Python, with new input between the calls."""

from bitforbit.brain.loop.checkpoints import Checkpoint
from bitforbit.brain.loop.stepping import Simulation

__all__ = ["Checkpoint", "Simulation"]
