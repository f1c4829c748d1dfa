"""The published runtime study's six PyTorch backends of the `malecns` model. Only `build` imports PyTorch.

They add float32 weights in whatever order the device takes them, as that study's did. So they differ from
the reference, which adds integers, and on a GPU from one run to the next.
"""

from bitforbit.studies.brain.baselines.pytorch.catalogue import NAMES, build, obstacle
from bitforbit.studies.brain.baselines.pytorch.interface import Backend, Outcome

__all__ = ["NAMES", "Backend", "Outcome", "build", "obstacle"]
