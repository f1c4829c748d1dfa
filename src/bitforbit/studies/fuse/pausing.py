"""Keeps idle workers off the cores while another is timed."""

import contextlib
from collections.abc import Iterator, Sequence

import psutil


@contextlib.contextmanager
def paused(processes: Sequence[psutil.Process]) -> Iterator[None]:
    """A library's threads spin for a while after a call, and would slow the next implementation's."""
    try:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.resume()
