"""Failures around a program: a full disk, being killed, and damage to saved files."""

import itertools
import os
import signal
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

from bitforbit.cli.main import main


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


def killed_at(
    step, action, calls=("mkdir", "rename", "replace", "rmdir", "unlink"), counts=lambda path: True
):
    """Run `action` in a forked process, which is killed before its call of `os` with that number.

    Only `calls` on paths for which `counts` holds are numbered. Returns whether the process was killed.
    """
    if not hasattr(os, "fork"):
        pytest.skip("this needs fork")
    numbers = itertools.count()

    def deadly(function):
        def call(path, *arguments, **options):
            if counts(Path(path)) and next(numbers) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(path, *arguments, **options)

        return call

    with warnings.catch_warnings(action="ignore"):  # about forking with threads
        child = os.fork()
    if not child:
        try:
            for name in calls:
                setattr(os, name, deadly(getattr(os, name)))
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), "the action raised"
    return bool(status)


def assert_verify_covers_every_file(folder):
    """Delete, empty and change each file in turn: `bitforbit verify` must exit with 1 each time."""
    command, missed = ["verify", str(folder)], []
    assert main(command) == 0
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        saved = path.read_bytes()
        for damage, data in (
            ("deleted", None),
            ("emptied", b""),
            ("changed", bytes([saved[0] ^ 1]) + saved[1:]),
        ):
            path.unlink() if data is None else path.write_bytes(data)
            if main(command) != 1:
                missed.append(f"{path.name} {damage}")
        path.write_bytes(saved)
    assert missed == []
