"""The visual system of a connectome: its layers, their wiring, and how far activity spreads in it."""

from bitforbit.brain.vision.analysis import visual_audit
from bitforbit.brain.vision.result import VisualAudit

__all__ = ["VisualAudit", "visual_audit"]
