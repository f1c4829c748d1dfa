"""Closed loops: a simulation that is stepped from Python, and its checkpoints."""

from bitforbit.brain.closed_loop.checkpoint import Checkpoint
from bitforbit.brain.closed_loop.simulation import Simulation

__all__ = ["Checkpoint", "Simulation"]
