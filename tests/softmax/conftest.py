import pytest

from bitforbit.softmax import dispatch


@pytest.fixture
def fresh_plans():
    """For tests that change what a plan would choose."""
    dispatch.clear()
    yield
    dispatch.clear()
