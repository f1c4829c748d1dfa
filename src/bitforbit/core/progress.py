"""The progress callback that long calls take."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of the stage, the work done, and the total work, which is 0 if unknown."""


def quiet(label: str, done: int, total: int) -> None:
    """The progress callback that shows nothing."""
