"""Arithmetic on sizes."""

from typing import Any, TypeVar

Counts = TypeVar("Counts", int, Any)  # an integer, or an array of them


def ceil_div(dividend: Counts, divisor: int) -> Counts:
    """The quotient, rounded up."""
    return -(-dividend // divisor)
