"""Experiments as short declarations, and the test of whether one ignites the network."""
