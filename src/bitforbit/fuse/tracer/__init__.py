"""Runs a function on proxies of everything that it can reach, and builds a graph and guards.

A guard checks at each later call that a value which the function read is unchanged. The function itself, its
globals and its arguments are never touched: a copy of it runs.
"""
