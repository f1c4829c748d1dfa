"""Traced arrays and numbers, which build a graph, and the guards that let a trace be replayed.

A guard checks at each later call that a value which the trace relied on is unchanged.
"""
