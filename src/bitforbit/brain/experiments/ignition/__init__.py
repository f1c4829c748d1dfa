"""Ignition: activity that outlasts its stimulus, and the cells that sustain it."""
