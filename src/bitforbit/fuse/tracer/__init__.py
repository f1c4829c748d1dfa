"""Runs a function on stand-ins for everything that it can reach, and records what it looked at.

The function itself, its globals and its arguments are never touched: it is a copy that runs.
"""
