"""How long calls tell their caller where they are."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being done, the work finished and the work in all."""


def quiet(label: str, done: int, total: int) -> None:
    """The progress callback that shows nothing."""
