"""A program that was written against a release keeps working."""

import pytest
from package.released import interface


def test_nothing_released_is_broken():
    assert list(interface.breaks(interface.recorded(), interface.current())) == []


def test_whatever_is_new_is_recorded():
    assert interface.current() == interface.recorded(), "run `make promises`"


def released(x, y=1, *, z=None): ...


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (lambda x=0, y=1, w=2, *, v=3, z=None: 0, False),
        (lambda x, y=1, z=None: 0, False),
        (lambda x, y=2, *, z=None: 0, True),
        (lambda x, w=0, y=1, *, z=None: 0, True),
        (lambda x, *, y=1, z=None: 0, True),
        (lambda renamed, y=1, *, z=None: 0, True),
        (lambda x, y=1: 0, True),
        (lambda x, y=1, *, z=None, w: 0, True),
        (None, True),
    ],
)
def test_a_break_is_told_from_an_addition(later, broken):
    now = {"f": interface.parameters(later)} if later else {}
    assert any(interface.breaks({"f": interface.parameters(released)}, now)) == broken
