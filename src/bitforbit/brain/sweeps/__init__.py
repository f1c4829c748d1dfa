"""Sweeps: an experiment over a grid of rates, currents, parameters and edits."""
