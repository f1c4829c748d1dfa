"""Things that go wrong around a program."""

from contextlib import contextmanager

import pytest


@contextmanager
def files_limited_to(size):
    """The system then refuses writes beyond that size, as it does on a disk that fills up."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
